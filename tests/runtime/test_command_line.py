"""``python -m framefuse``."""

import argparse
import json
import os
import textwrap

import pytest
from scripts import run_python

import framefuse
from framefuse.__main__ import main
from framefuse._cli import run
from framefuse.backends import registry
from framefuse.runtime import _dispatch, diskcache


def test_cache_shows_and_clears(cache_dir, capsys):
    diskcache.get_or_build(["key"], lambda: bytes(2**20))
    assert [main(["cache"]), main(["cache", "clear"]), main(["cache", "show"])] == [0, 0, 0]
    assert capsys.readouterr().out.splitlines() == [
        f"{cache_dir}: 1 entry, 1.0 MB of at most 256 MB",
        f"removed 1 entry, 1.0 MB from {cache_dir}",
        f"{cache_dir}: 0 entries, 0.0 MB of at most 256 MB",
    ]


def doctor(capsys):
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    return {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}


def test_doctor_runs_a_kernel(capsys, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"chatty": lambda graph, _: print(graph) or graph})
    checks = doctor(capsys)
    assert checks["backend c"][0] == checks["backend chatty"][0] == "ok"
    assert "fault" not in [status for status, _ in checks.values()]


def test_doctor_checks_the_settings(capsys, monkeypatch):
    monkeypatch.setattr(framefuse, "list_backends", list)
    with framefuse.config.patch(backend="fast"):
        status, detail = doctor(capsys)["settings"]
    assert status == "fault" and "unknown backend 'fast'" in detail


def test_doctor_gives_remedies(cache_dir, capsys, monkeypatch):
    monkeypatch.setenv("CC", "/nowhere")
    cache_dir.mkdir()
    cache_dir.chmod(0o777)
    faults = {name: text for name, (status, text) in doctor(capsys).items() if status == "fault"}
    assert faults.keys() == {"c compiler", "backend c", "cache"}
    assert "install gcc" in faults["backend c"]
    assert "chmod" in faults["cache"]


SURROUNDINGS = "import sys; print(sys.argv, sys.path[0], __name__, __file__, __package__)"


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (f"{SURROUNDINGS}; sys.exit(3)", ["program.py"]),
        (f"{SURROUNDINGS}; 1 / 0", ["-m", "program"]),
        ("def f(): raise ValueError('mine')\nf()", ["program.py"]),
        ("raise KeyboardInterrupt", ["program.py"]),
        ("def f(:", ["program.py"]),
    ],
)
def test_run_is_like_python(source, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(source)
    plain, ours = (
        run_python(*command, *start, "--summary", "-m", "--", "a b")
        for command in ([], ["-m", "framefuse", "run"])
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_run_compiles_a_hot_function_and_keeps_its_traceback(tmp_path):
    script = tmp_path / "hot.py"
    source = """
        import time
        import framefuse
        import numpy as np

        def total(x, n):
            s = 0.0
            for i in range(n):
                s += x[i] * x[i]
            return s, framefuse.is_compiling()

        x, deadline, compiled_calls = np.ones(20_000), time.time() + 60, 0
        while compiled_calls < 100 and time.time() < deadline:
            s, was_compiled = total(x, 20_000)
            assert s == 20_000
            compiled_calls += was_compiled
        print(compiled_calls)
        total(x[:5], 20_000)
    """
    script.write_text(textwrap.dedent(source))
    done = run_python("-m", "framefuse", "run", "--summary", script)
    assert (done.stdout, done.returncode) == ("100\n", 1)
    assert "1 of 1 hot functions ran compiled" in done.stderr
    assert "IndexError: index 5" in done.stderr
    files = [line for line in done.stderr.splitlines() if line.startswith("  File")]
    assert [str(script) in line for line in files] == [True, True]


def test_run_serves_a_hot_function_beneath_a_hot_loop_that_breaks(tmp_path):
    script = tmp_path / "hot.py"
    source = """
        import time
        import framefuse
        import numpy as np

        def total(x):
            return np.sqrt(x * x + 1.0).sum(), framefuse.is_compiling()

        def epoch(x):
            for _ in range(100):
                time.time()
                _, was_compiled = total(x)
            return was_compiled

        x, deadline = np.ones(100_000), time.time() + 60
        while not epoch(x):
            assert time.time() < deadline
        print(all(epoch(x) for _ in range(5)))
    """
    script.write_text(textwrap.dedent(source))
    assert run_python("-m", "framefuse", "run", script).stdout == "True\n"


def test_run_serves_a_forked_child(tmp_path):
    script = tmp_path / "hot.py"
    source = """
        import os, time
        import framefuse
        import numpy as np

        def total(x):
            return np.sqrt(x * x + 1.0).sum(), framefuse.is_compiling()

        if not os.fork():
            x, deadline = np.ones(20_000), time.time() + 60
            while not total(x)[1]:
                assert time.time() < deadline
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    script.write_text(textwrap.dedent(source))
    assert run_python("-m", "framefuse", "run", script).stdout == "7\n"


@pytest.mark.parametrize("imports", ["sys", "sys, numpy"])
def test_run_leaves_a_program_without_array_work_alone(imports, tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(
        f"import {imports}\n"
        "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "fib(30), __import__('time').sleep(0.6), fib(30)\n"
        "print('numpy' in sys.modules, 'framefuse._session' in sys.modules)\n"
    )
    assert run_python("-m", "framefuse", "run", script).stdout == f"{'numpy' in imports} False\n"


def test_run_loads_next_to_nothing_without_numpy(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("FRAMEFUSE_")]:
        monkeypatch.delenv(name)
    (tmp_path / "listed.py").write_text("import sys, _thread as t; print(t._count(), *sys.modules)")
    monkeypatch.chdir(tmp_path)
    plain, ours = (
        set(run_python(*command, "-m", "listed").stdout.split())
        for command in ([], ["-m", "framefuse", "run"])
    )
    assert {name for name in ours - plain if "framefuse" not in name} <= {"__future__", "atexit"}
    assert len(ours - plain) < 10


@pytest.mark.parametrize("words", ["-m a -m", "--summary -m a b", f"{__file__} --summary"])
def test_run_reads_its_line_as_argparse_does(words):
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    assert vars(run.plain_arguments(words.split())) == vars(parser.parse_args(words.split()))


def test_the_hook_leaves_when_its_allowance_is_spent():
    _dispatch.serve_adopted(5)
    assert [(lambda: _dispatch.hook_is_installed())() for _ in range(8)][3::4] == [True, False]
