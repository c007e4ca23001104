"""IPython, the debugger, coverage and the profiler, each the real one."""

import cProfile
import io
import pdb
import pstats

import numpy as np
import pytest
from scripts import run_python

import framefuse

X = np.arange(4.0)


@framefuse.compile(backend="eager")
def function(x):
    doubled = x * 2.0
    return doubled + 1.0, framefuse.is_compiling()


FIRST_LINE = function.__code__.co_firstlineno + 2


def test_a_breakpoint_in_a_compiled_function_is_reached():
    assert function(X)[1]
    commands = f"break {__file__}:{FIRST_LINE + 1}\ncontinue\np doubled\nclear 1\ncontinue\n"
    debugger = pdb.Pdb(
        stdin=io.StringIO(commands), stdout=io.StringIO(), nosigint=True, readrc=False
    )
    debugger.runcall(function, X)
    assert "array([0., 2., 4., 6.])" in debugger.stdout.getvalue()
    assert function(X)[1]


def test_coverage_counts_the_lines_of_a_compiled_function():
    measure = pytest.importorskip("coverage").Coverage(data_file=None, config_file=False)
    assert function(X)[1]
    with measure.collect():
        function(X)
    assert {FIRST_LINE, FIRST_LINE + 1} <= set(measure.get_data().lines(__file__))
    assert function(X)[1]


def test_the_profiler_sees_compiled_code_run():
    def caller():
        return function(X)

    profile = cProfile.Profile()
    assert profile.runcall(caller)[1]
    assert "caller" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_ipython_cells(tmp_path):
    pytest.importorskip("IPython")
    session = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import framefuse, numpy as np",
            "def helper(x): return x * 2",
            "@framefuse.compile(fullgraph=True)\\ndef f(x): return (helper(x) + 1).sum()",
            "print(f(np.ones(3)))",
            "def helper(x): return x * 3",
            "print(f(np.ones(3)), framefuse.stats().kernels)",
            "report = framefuse.explain(f)(np.ones(3))",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
        shown, _ = shell.display_formatter.format(shell.user_ns["report"])
        print("return x * 3" in shown["text/html"], "1 kernel" in shown["text/plain"])
    """
    done = run_python("-c", session, IPYTHONDIR=tmp_path)
    assert (done.stdout, done.stderr) == ("9.0\n12.0 2\nTrue True\n", "")
