"""What `compile` accepts and returns, the registry, and the steering functions' marks."""

import copy
import functools
import gc
import inspect
import operator
import pickle
import pkgutil
import tomllib
import weakref
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from scripts import run_python

import framefuse
from framefuse.backends import registry
from framefuse.runtime import directives
from framefuse.runtime.directives import ArraySpec

X = np.arange(4.0)
eager = functools.partial(framefuse.compile, backend="eager", fullgraph=True)


def scale(x, factor: float = 2.0, *, offset=0.0):
    """Scales."""
    return x * factor + offset


@eager
def decorated(x):
    return x * 2.0


class Scaler:
    factor = 2.0

    def __call__(self, x):
        return x * self.factor

    @eager
    def method(self, x):
        return x * self.factor

    @eager
    @classmethod
    def on_class(cls, x):
        return x * cls.factor

    @staticmethod
    @eager
    def static(x):
        return x * 2.0


DOUBLERS = {
    "function": lambda: eager(scale),
    "decorated": lambda: decorated,
    "twice": lambda: eager(eager(scale)),
    "object": lambda: eager(Scaler()),
    "bound method": lambda: eager(Scaler().__call__),
    "method": lambda: Scaler().method,
    "bound compiled method": lambda: eager(Scaler().method),
    "classmethod": lambda: Scaler.on_class,
    "staticmethod": lambda: Scaler().static,
    "partial": lambda: eager(functools.partial(scale, offset=0.0)),
    "partial of a builtin": lambda: eager(functools.partial(operator.mul, 2.0)),
    "partial of a ufunc": lambda: eager(functools.partial(np.multiply, 2.0)),
}


@pytest.mark.parametrize("make", DOUBLERS.values(), ids=DOUBLERS)
def test_every_kind_of_callable_compiles_once(make):
    compiled = make()
    assert compiled(X).tolist() == compiled(X).tolist() == [0, 2, 4, 6]
    assert framefuse.stats().graphs == 1


@pytest.mark.parametrize("kind", sorted(DOUBLERS.keys() - {"bound compiled method"}))
def test_pickle_and_copy(kind):
    compiled = DOUBLERS[kind]()
    for clone in (pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled)):
        assert clone(X).tolist() == [0, 2, 4, 6]
    assert framefuse.stats().graphs >= 1


def test_a_compiled_function_looks_like_the_plain_one():
    compiled = framefuse.compile(scale)
    assert (compiled.__name__, compiled.__doc__) == ("scale", "Scales.")
    assert compiled.__wrapped__ is scale
    assert inspect.signature(compiled) == inspect.signature(scale)
    assert list(inspect.signature(Scaler().method).parameters) == ["x"]
    assert weakref.ref(compiled)() is compiled
    assert inspect.getfullargspec(compiled) == inspect.getfullargspec(scale)
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_attributes_are_those_of_the_plain_callable():
    compiled = eager(scaler := Scaler())
    assert compiled(X)[1] == compiled.factor == 2.0
    compiled.factor = 5.0
    assert compiled(X)[1] == scaler.factor == 5.0
    del compiled.factor
    assert compiled(X)[1] == 2.0

    @eager
    def counted(x):
        counted.calls += 1
        return x * counted.calls

    counted.calls = 0
    assert [counted(X)[1] for _ in range(3)] == [1, 2, 3]
    assert counted.calls == counted.__wrapped__.calls == 3


def test_what_is_returned_unchanged():
    def generator():
        yield

    async def coroutine():
        pass

    assert framefuse.compile(generator) is generator
    assert framefuse.compile(coroutine) is coroutine
    assert framefuse.compile(scale, disable=True) is scale


def test_copies_sent_by_value_share_compiled_code_but_not_globals():

    def make(power):
        def helper(x):
            return x**power

        return eager(lambda x: helper(x) + 1)

    squares, cubes = cloudpickle.dumps(make(2)), cloudpickle.dumps(make(3))
    for _ in range(3):
        assert pickle.loads(squares)(X).tolist() == [1, 2, 5, 10]
    assert framefuse.stats().graphs == 1
    assert pickle.loads(cubes)(X).tolist() == [1, 2, 9, 28]


def test_a_decorated_function_of_the_main_script_travels(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import multiprocessing, subprocess, sys, cloudpickle, numpy, framefuse\n"
        "@framefuse.compile(backend='eager')\n"
        "def f(x, n=2):\n"
        "    return f(x * 2, n - 1) if n else (x.sum(), framefuse.is_compiling())\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(*pool.apply(f, (numpy.ones(3),)), flush=True)\n"
        "    there = 'import pickle, sys, numpy; f = pickle.load(sys.stdin.buffer)\\n'\n"
        "    there += 'print(f.__qualname__, *f(numpy.ones(2)))'\n"
        "    subprocess.run([sys.executable, '-c', there], input=cloudpickle.dumps(f))\n"
    )
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("12.0 True\nf 8.0 True\n", "")


def test_equal_settings_share_code_and_others_do_not():
    calls = []

    def backend(graph, inputs, **given):
        calls.append(given)
        return graph

    for given in [{}, {"mode": "max-autotune"}, {"options": {"a": [1]}}, {"options": {"a": 2}}] * 2:
        framefuse.compile(scale, backend=backend, **given)(X)
    assert calls == [{}, {"mode": "max-autotune"}, {"options": {"a": [1]}}, {"options": {"a": 2}}]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": "eager"}, TypeError, "backend='eager'"),
        ({"backend": "inductor"}, ValueError, "auto, c, debug, eager.*triton"),
        ({"backend": 3}, TypeError, "a name or a callable"),
        ({"mode": "fast"}, ValueError, "max-autotune"),
        ({"dynamic": "auto"}, TypeError, "True, False or None"),
        ({"options": ["fastmath"]}, TypeError, "dict"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        framefuse.compile(**arguments)


def test_a_misspelt_option_is_named():
    with pytest.warns(framefuse.FramefuseWarning, match="'fastmth'.*fastmath"):
        framefuse.compile(scale, options={"fastmth": True})


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_registering(own_registry):
    @framefuse.register_backend
    def mine(graph, inputs):
        return lambda *_: (0, "mine")

    framefuse.register_backend("first", mine)
    framefuse.register_backend(name="second")(mine)
    assert {"first", "second", "mine", "c"} <= set(framefuse.list_backends())
    assert framefuse.get_backend("second") is mine
    with framefuse.config.patch(backend="first"):
        assert framefuse.compile(scale)(X) == "mine"
    with pytest.raises(ValueError, match="built-in"):
        framefuse.register_backend(mine, "c")


def test_entry_points(own_registry, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[framefuse.backends]\ngood = operator:add\nbroken = no_such_module:backend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"good", "broken"} <= set(framefuse.list_backends())
    assert framefuse.get_backend("good") is operator.add
    with pytest.raises(framefuse.FramefuseError, match="'broken'.*no_such_module"):
        framefuse.get_backend("broken")


@pytest.mark.parametrize("backend", [lambda graph, inputs: 1 / 0, lambda graph, inputs: None])
def test_a_failing_backend(backend):
    with pytest.raises(framefuse.BackendCompilerFailed) as raised:
        framefuse.compile(scale, backend=backend)(X)
    assert isinstance(raised.value.__cause__, ZeroDivisionError | TypeError)
    with framefuse.config.patch(suppress_errors=True), pytest.warns(UserWarning) as caught:
        for x in (X, X, X[:2].astype("f4")):
            assert framefuse.compile(scale, backend=backend)(x).tolist() == scale(x).tolist()
    assert len(caught) == 1


@pytest.mark.parametrize("recursive", [True, False])
def test_disable(recursive):
    def beneath(x):
        return x + 1, framefuse.is_compiling()

    @framefuse.disable(recursive=recursive)
    def disabled(x):
        return (x * 2 is x or framefuse.is_compiling()), beneath(x)[1]

    compiled = framefuse.compile(lambda x: disabled(x * 3), backend="eager")
    assert compiled(X) == (False, not recursive)
    assert framefuse.compile(disabled) is disabled


def test_marks_on_an_array_go_with_it():
    array = np.zeros((2, 3, 4))
    framefuse.mark_dynamic(array, -1)
    framefuse.mark_dynamic(array, [0])
    assert directives.dynamic_axes(array) == {0, 2}
    with pytest.raises(IndexError):
        framefuse.mark_dynamic(array, 3)
    del array
    gc.collect()
    assert not any(directives.dynamic_axes(np.zeros(1)) for _ in range(20))


def test_a_custom_ops_rule_and_writes():
    @framefuse.custom_op(result=lambda a, out: (a, (a.shape[:1], "i4"), float), writes="out")
    def op(a, out):
        pass

    marks, a = directives.custom_op_of(op), ArraySpec((2, 3), X.dtype)
    assert marks.result([a], {"out": a}) == (a, ArraySpec((2,), np.dtype("i4")), float)
    assert marks.written(["a", "b"], {}) == marks.written(["a"], {"out": "b"}) == ["b"]
    with pytest.raises(ValueError, match="'uot'.*a, out"):
        framefuse.custom_op(op, result=print, writes=["uot"])
    with pytest.raises(TypeError, match="shape, dtype"):
        directives.CustomOp(lambda: "float").result([], {})


def test_the_example_plugin(monkeypatch, capsys):
    plugin = Path(__file__).resolve().parents[2] / "examples" / "backend_plugin"
    project = tomllib.loads((plugin / "pyproject.toml").read_text())["project"]
    monkeypatch.syspath_prepend(plugin)
    backend = pkgutil.resolve_name(project["entry-points"][registry.ENTRY_POINT_GROUP]["census"])
    compiled = framefuse.compile(lambda x: np.fft.fft(x * 2.0), backend=backend)
    assert compiled(X)[0] == 12
    assert capsys.readouterr().out.endswith(": 2 calls, of which 1 can be fused\n")


@pytest.mark.parametrize("verbose", [False, True])
def test_tracebacks_leave_out_our_frames(verbose):
    @framefuse.disable
    def fail():
        raise KeyError

    def function(x):
        return x * 2.0, fail()

    with framefuse.config.patch(verbose=verbose), pytest.raises(KeyError) as raised:
        framefuse.compile(function, backend="eager")(X)
    names = [entry.name for entry in raised.traceback[1:]]
    assert (names == ["function", "fail"]) != verbose
