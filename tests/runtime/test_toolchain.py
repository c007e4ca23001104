"""Building and loading libraries, the disk cache, and compile workers."""

import ctypes
import gc
import os
import signal
from pathlib import Path

import pytest
from scripts import eventually, fake_compiler, finish, processes_in, start_python

import framefuse
from framefuse.runtime import diskcache, workers
from framefuse.runtime.errors import ToolchainError
from framefuse.runtime.toolchain import build_library

pytestmark = pytest.mark.usefixtures("cache_dir")


def returning(number):
    return f"int f(void) {{ return {number}; }}"


def answer(library):
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("f"))()


def test_several_units_make_one_library(temporary):
    units = ["int g(void); int f(void) { return g() + ONE; }", "int g(void) { return 41; }"]
    assert answer(build_library(units, ["-DONE=1"])) == 42
    assert not list(temporary.iterdir())


def test_the_key_covers_source_flags_and_compiler(tmp_path, monkeypatch):
    libraries = [build_library(returning("N"), [f"-DN={n}"]) for n in (1, 2, 1)]
    assert list(map(answer, libraries)) == [1, 2, 1]
    assert framefuse.stats().disk_hits == 1
    for number in (3, 44):
        monkeypatch.setenv("CC", str(fake_compiler(tmp_path, f'exec cc -DN={number} "$@"')))
        assert answer(build_library(returning("N"))) == number


def test_a_library_is_unloaded_with_its_object():
    def resources():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("memfd:framefuse")
        return mappings, len(os.listdir("/proc/self/fd"))

    before = resources()
    libraries = [build_library(returning(7)) for _ in range(20)]
    assert resources()[0] > before[0]
    assert resources()[1] == before[1]
    del libraries
    assert resources() == before


def test_loading_without_memory_files(monkeypatch, temporary):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: object())
    assert answer(build_library(returning(5))) == 5
    assert not list(temporary.iterdir())


def test_a_compile_error_is_short_and_keeps_the_whole_output():
    with pytest.raises(ToolchainError, match="undeclared") as raised:
        build_library(returning("nothing"))
    assert "\n" not in str(raised.value)
    assert "return nothing" in raised.value.output


def test_the_cache_is_private_bounded_and_evicts_the_least_recently_used(cache_dir):
    with framefuse.config.patch(cache_megabytes=1):
        for number in range(200):
            diskcache.get_or_build([str(number)], lambda: bytes(20_000))
            for path in cache_dir.glob("*/*"):  # time passes, however coarse the clock
                os.utime(path, (0, path.stat().st_mtime - 10))
            diskcache.get_or_build(["0"], lambda: pytest.fail("evicted although in use"))
    count, size = diskcache.usage()
    assert count >= 16
    assert size <= 2**20
    assert not any(path.stat().st_mode & 0o077 for path in [cache_dir, *cache_dir.rglob("*")])


def test_a_batch_builds_only_what_is_missing():
    diskcache.get_or_build(["b"], lambda: b"old")
    built = diskcache.get_or_build_many(["a", "b", "c"], lambda at: [b"%d" % i for i in at])
    assert built == [b"0", b"old", b"2"]


def test_clearing_spares_other_files(cache_dir):
    diskcache.get_or_build(["key"], lambda: b"")
    (notes := next(cache_dir.iterdir()) / "notes.txt").write_text("mine")
    diskcache.clear()
    assert diskcache.usage() == (0, 0)
    assert notes.exists()


def test_workers_answer_in_order_and_are_reused():
    assert workers.run_jobs("operator:mul", [(n, n) for n in range(5)]) == [0, 1, 4, 9, 16]
    assert workers.run_jobs("builtins:print", [("noise",)]) == [None]
    (first,), (second,) = (workers.run_jobs("os:getpid", [()]) for _ in range(2))
    assert first == second != os.getpid()
    with pytest.raises(ToolchainError, match="ZeroDivisionError"):
        workers.run_jobs("operator:truediv", [(1, 0)])


def test_prepared_workers_take_the_next_jobs(monkeypatch):
    monkeypatch.setattr(workers, "_idle", [])
    workers.prepare("gc:disable", 1)
    assert workers.run_jobs("gc:isenabled", [()]) == [False]
    workers._idle.pop().stop()


def test_a_worker_killed_while_idle_is_replaced():
    (pid,) = workers.run_jobs("os:getpid", [()])
    os.kill(pid, signal.SIGKILL)
    assert workers.run_jobs("os:getpid", [()]) != [pid]


def test_a_worker_that_dies_or_hangs_costs_one_job():
    with pytest.raises(ToolchainError, match="worker was ended by a signal .Killed"):
        workers.run_jobs("signal:raise_signal", [(signal.SIGKILL,)])
    with framefuse.config.patch(compile_timeout=0.3), pytest.raises(ToolchainError, match="0.3 s"):
        workers.run_jobs("time:sleep", [(600,)])
    assert workers.run_jobs("operator:neg", [(1,)]) == [-1]


def test_workers_never_import_the_main_script_and_leave_nothing(tmp_path, temporary):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os\n"
        "from framefuse.runtime.workers import run_jobs\n"
        "print(run_jobs('operator:neg', [(1,), (2,)]), flush=True)\n"
        "before = run_jobs('os:getpid', [()])\n"
        "if not (child := os.fork()):\n"
        "    raise SystemExit(run_jobs('os:getpid', [()]) == before)\n"
        "print(os.waitpid(child, 0)[1], run_jobs('os:getpid', [()]) == before)\n"
    )
    done = finish(start_python("-X", "dev", "-W", "error", script, OPENBLAS_NUM_THREADS=1))
    assert (done.stdout, done.stderr, done.returncode) == ("[-1, -2]\n0 True\n", "", 0)
    assert not list(temporary.iterdir())
    assert eventually(lambda: not processes_in(temporary))


@pytest.mark.parametrize("call", ["toolchain.build_library('')", "workers.run_jobs(*endless)"])
def test_compilers_end_when_the_program_is_killed(call, tmp_path, temporary):
    script = f"""
        from framefuse.runtime import toolchain, workers
        endless = "builtins:exec", [("open('started', 'w'); sum(range(10**15))",)]
        {call}
    """
    program = start_python("-c", script, CC=fake_compiler(tmp_path, "touch started; sleep 600"))
    assert eventually(lambda: list(temporary.glob("*/started")))
    assert processes_in(temporary)
    program.kill()
    assert finish(program).stderr == ""
    assert eventually(lambda: not processes_in(temporary) and not list(temporary.iterdir()))
