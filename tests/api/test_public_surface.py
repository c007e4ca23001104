"""All that users may rely on, spelt out. A line here may be added, but never changed or removed."""

import inspect
import pickle
import re
import zlib

import attrs
import numpy as np
import pytest

import framefuse
from framefuse.__main__ import main
from framefuse.runtime.logs import TOPICS

FUNCTIONS = {
    "allow_in_graph": "(fn=None, *, result=None)",
    "compile": "(fn=None, *, backend='auto', fullgraph=False, dynamic=None, mode=None, "
    "options=None, disable=False)",
    "custom_op": "(fn=None, *, result, writes=())",
    "disable": "(fn=None, *, recursive=True)",
    "explain": "(fn)",
    "get_backend": "(backend)",
    "grad": "(fn, argnums=0, has_aux=False)",
    "graph_break": "(message='')",
    "is_compiling": "()",
    "list_backends": "()",
    "mark_dynamic": "(array, axis)",
    "register_backend": "(backend=None, name=None)",
    "reset": "()",
    "set_logs": "(*topics, **switches)",
    "stats": "()",
    "value_and_grad": "(fn, argnums=0, has_aux=False)",
}
EXCEPTIONS = {
    "FramefuseError": (Exception,),
    "Unsupported": (framefuse.FramefuseError,),
    "GradientError": (framefuse.Unsupported, TypeError),
    "BackendCompilerFailed": (framefuse.FramefuseError,),
    "FramefuseWarning": (UserWarning,),
}
FLAGS = {"run": "--summary -m", "explain": "--all --html -m", "doctor": "--json", "cache": ""}


def public(item):
    return " ".join(name for name in dir(item) if not name.startswith("_"))


def test_names():
    assert {*dir(framefuse)} == {*FUNCTIONS, *EXCEPTIONS, "config", "__version__"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    function = getattr(framefuse, name)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == FUNCTIONS[name]
    assert function.__doc__


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_exceptions(name):
    cls = getattr(framefuse, name)
    assert (cls.__module__, cls.__bases__) == ("framefuse", EXCEPTIONS[name])
    assert repr(pickle.loads(pickle.dumps(cls("why")))) == f"{name}('why')"


def test_settings_counters_topics_and_backends():
    assert public(framefuse.config) == (
        "backend background cache_dir cache_megabytes compile_timeout disable disk_cache "
        "num_threads patch recompile_limit suppress_errors verbose"
    )
    assert " ".join(attrs.asdict(framefuse.stats())) == (
        "graphs graph_breaks recompiles fallbacks kernels library_calls disk_hits compile_seconds"
    )
    assert " ".join(TOPICS) == (
        "guards recompiles graph_breaks graph bytecode dynamic fusion output_code cache"
    )
    assert {"auto", "c", "debug", "eager", "triton"} <= {*framefuse.list_backends()}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = re.findall(r"^  (-[-\w]+)", capsys.readouterr().out, re.MULTILINE)
    assert {*flags} == {"-h", *FLAGS[command].split()}


def test_the_fields_of_a_report():
    report = framefuse.explain(lambda x: zlib.crc32(np.fft.fft(x * 2)))(np.ones(3))
    graph, note = report.graphs[0], report.breaks[0]
    assert public(report) == "breaks graphs html recompiles result"
    assert public(graph) == "code graph guards kernels library_calls remarks"
    assert public(graph.kernels[0]) == public(graph.library_calls[0]) == "locations name seconds"
    assert public(note) == "location text"
    assert public(note.location) == "caller filename function line"


def test_what_a_backend_may_read():
    def function(x, n):
        for _ in range(n):
            x += 1.0
        return np.fft.fft(x, axis=0)

    graphs = []
    framefuse.compile(function, backend=lambda g, _: graphs.append(g) or g)(np.ones((2, 3)), 100)
    (graph,) = graphs
    (x,) = graph.inputs
    assert graph.name.endswith("function")
    assert (x.name, x.type.dtype, x.type.shape, x.type.strides) == ("x", np.float64, (2, 3), (3, 1))
    assert [node.op.name for node in graph.nodes] == ["loop", "call", "jump", "call", "exit"]
    loop, add, _, fft, end = graph.nodes
    assert loop.call is None
    assert (len(add.call.writes), add.call.expansion is not None) == (1, True)
    assert (fft.call.target, fft.kwargs, fft.call.expansion) == (np.fft.fft, {"axis": 0}, None)
    assert fft.operands() == [*fft.args]
    assert (fft.location.filename, fft.location.line) == (__file__, loop.location.line + 2)
    assert (end.args, end.kwargs) == (fft.results, {"index": 0})


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("compile(abs, mode=[], backend=print)", TypeError, "mode must be a string"),
        ("compile(abs, dynamic=np.ones(2))", TypeError, "True, False or None"),
        ("compile(abs, options={'fastmath': 'no'})", TypeError, "'fastmath' must be True or False"),
        ("compile(abs, backend='debug', options={'backend': 'x'})", ValueError, "unknown backend"),
        ("custom_op(lambda x: x, result=abs, writes=1)", ValueError, "the function takes 1"),
        ("custom_op(lambda x: x, result=abs, writes=-1)", TypeError, "positions from 0"),
        ("custom_op(lambda x: x, result=abs, writes=True)", TypeError, "names of parameters"),
        ("allow_in_graph(lambda x: x, result=3)", TypeError, "expects a callable, not int"),
        ("config.patch(cache_dir='').__enter__()", ValueError, "must be a path"),
        ("explain(3)", TypeError, "expects a callable, not int"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        eval(f"framefuse.{call}")
