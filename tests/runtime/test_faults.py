"""Whatever goes wrong around the compiler, results are right and one short warning says why."""

import errno
import os
import signal
import threading
import warnings

import numpy as np
import pytest
from scripts import eventually, fake_compiler, finish, processes_in, run_python, start_python

import framefuse
from framefuse.runtime import workers

pytestmark = pytest.mark.usefixtures("cache_dir", "temporary")

X = np.arange(8.0)
PROGRAM = """
    import numpy, framefuse
    x = numpy.arange(8.0)
    result = framefuse.compile(lambda x, y: x * y + 1.0)(x, x)
    print(result.sum(), framefuse.stats().kernels, framefuse.stats().disk_hits)
"""


def warnings_of_two_functions():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with framefuse.config.patch(suppress_errors=True):
            for function in (lambda x: x * x + 1.0, lambda x: x - 2.0 * x):
                compiled = framefuse.compile(function)
                assert compiled(X).tolist() == compiled(X).tolist() == function(X).tolist()
    return [str(warning.message) for warning in caught]


def assert_one_warning(*phrases):
    (message,) = warnings_of_two_functions()
    assert len(message.splitlines()) <= 15
    for phrase in phrases:
        assert phrase in message


@pytest.mark.parametrize("variable", ["CC", "PATH"])
def test_no_c_compiler(variable, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, "/nowhere")
    assert_one_warning("install gcc or clang")


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ("kill -SEGV $$", "Segmentation fault"),
        ("kill -KILL 0", "Killed"),
        ("yes error: no | head -9999; exit 1", "error: no"),
        ("exit 0", "wrote no library"),
        ("sleep 600", "FRAMEFUSE_COMPILE_TIMEOUT"),
    ],
)
def test_a_broken_compiler(commands, cause, tmp_path, temporary, monkeypatch):
    monkeypatch.setenv("CC", str(fake_compiler(tmp_path, commands)))
    with framefuse.config.patch(compile_timeout=0.3 if "sleep" in commands else 60):
        assert_one_warning(cause)
    assert not list(temporary.iterdir())
    assert eventually(lambda: not processes_in(temporary))


def test_a_file_of_the_users_that_hides_a_dependency(tmp_path):
    (tmp_path / "bytecode.py").write_text("raise ImportError('mine')")
    done = run_python("-c", PROGRAM, PYTHONPATH=tmp_path)
    assert done.stdout == "148.0 0 0\n"
    assert done.stderr.count("no file of yours hides a package") == 1


def test_a_killed_worker():
    def backend(graph, inputs):
        workers.run_jobs("signal:raise_signal", [(signal.SIGKILL,)])

    with framefuse.config.patch(backend=backend):
        assert_one_warning("worker was ended by a signal (Killed)", "Remedy: check the free memory")


def test_an_edited_callee_is_never_stale(tmp_path):
    program = "import numpy, framefuse, helper; f = lambda x: helper.g(x).sum()\n"
    program += "print(framefuse.compile(f)(numpy.ones(4)), framefuse.stats().disk_hits)"
    outputs = []
    for body in ("x + x", "x - x", "x + x"):
        (tmp_path / "helper.py").write_text(f"def g(x): return {body}")
        outputs.append(run_python("-B", "-c", program, PYTHONPATH=tmp_path).stdout)
    assert outputs == ["8.0 0\n", "0.0 0\n", "8.0 1\n"]


def test_a_missing_compiler_is_not_fatal_when_warnings_are_errors():
    program = "import numpy; numpy.seterr(all='ignore')" + PROGRAM.replace("\n    ", "\n")
    done = run_python("-W", "error", "-c", program, CC="/nowhere")
    assert done.stdout.startswith("148.0")
    assert done.stderr.count("install gcc") == 1


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "swapped"])
def test_damaged_entries_are_built_again(damage, cache_dir):
    assert not warnings_of_two_functions()
    paths = list(cache_dir.glob("*/*"))
    contents = [path.read_bytes() for path in paths]
    for path, own, other in zip(paths, contents, contents[::-1]):
        flipped = own[:-1] + bytes([own[-1] ^ 1])
        path.write_bytes(
            {"truncated": own[:999], "empty": b"", "flipped": flipped}.get(damage, other)
        )
    for hits in (0, 2):
        framefuse.reset()
        assert not warnings_of_two_functions()
        assert framefuse.stats().disk_hits == hits


@pytest.mark.parametrize(
    ("call", "number"), [("replace", errno.ENOSPC), ("open", errno.EROFS), ("mkdir", errno.EACCES)]
)
def test_a_full_or_read_only_cache(call, number, cache_dir, monkeypatch):
    real = getattr(os, call)

    def failing(path, *args, **kwargs):
        if str(path).startswith(str(cache_dir)):
            raise OSError(number, os.strerror(number))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, call, failing)
    assert_one_warning(os.strerror(number), "FRAMEFUSE_CACHE_DIR")
    assert (framefuse.stats().kernels, framefuse.stats().fallbacks) == (2, 0)
    assert not list(cache_dir.glob("*/*"))


def test_a_noexec_cache_does_not_matter_since_nothing_is_mapped_from_it(tmp_path):
    for _ in ("cold", "warm"):
        framefuse.reset()
        compiled = framefuse.compile(lambda x: x * x + 1.0)
        assert compiled(X).sum() == 148
        with open("/proc/self/maps", encoding="utf-8") as maps:
            assert str(tmp_path) not in maps.read()
    assert framefuse.stats().disk_hits == 1


def test_a_cache_that_others_can_write_is_refused(cache_dir):
    assert not warnings_of_two_functions()
    cache_dir.chmod(0o777)
    framefuse.reset()
    assert_one_warning("other users can write", "chmod")
    assert (framefuse.stats().kernels, framefuse.stats().disk_hits) == (2, 0)


def test_eight_processes_on_a_cold_cache_and_a_ninth_run_one_compiler(tmp_path):
    compiler = fake_compiler(tmp_path, 'echo >> "$0.runs"; exec cc "$@"')
    started = [start_python("-c", PROGRAM, CC=compiler) for _ in range(8)]
    outputs = sorted((done.stdout, done.stderr) for done in list(map(finish, started)))
    assert outputs == [("148.0 1 0\n", "")] + [("148.0 1 1\n", "")] * 7
    assert run_python("-c", PROGRAM, CC=compiler).stdout == "148.0 1 1\n"
    assert compiler.with_suffix(".runs").read_text() == "\n"


def test_ctrl_c_while_compiling(tmp_path, temporary, monkeypatch):
    def interrupt():
        eventually(lambda: list(temporary.glob("*/started")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    compiled = framefuse.compile(lambda x: x * x + 1.0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CC", str(fake_compiler(tmp_path, "touch started; sleep 600")))
        threading.Thread(target=interrupt).start()
        compiled(X)
    signal.signal(signal.SIGINT, before)
    assert not list(temporary.iterdir())
    assert eventually(lambda: not processes_in(temporary))
    assert compiled(X).sum() == 148
    assert framefuse.stats().fallbacks == 0
    assert len(list(framefuse.runtime.diskcache.folder().glob("*/*"))) == 1


def test_a_failed_allocation_raises_memory_error():
    compiled = framefuse.compile(lambda x: x * 2.0 + 1.0, fullgraph=True)
    with pytest.raises(MemoryError):
        compiled(np.broadcast_to(1.0, (2**28, 2**28)))
    assert compiled(X).sum() == 64


@pytest.mark.parametrize("background", [0, 1])
def test_a_program_leaves_nothing_behind(background, temporary):
    program = "import numpy; numpy.seterr(all='ignore')" + PROGRAM.replace("\n    ", "\n")
    done = run_python("-X", "dev", "-W", "error", "-c", program, FRAMEFUSE_BACKGROUND=background)
    assert (done.stdout.split()[0], done.stderr, done.returncode) == ("148.0", "", 0)
    assert background or done.stdout == "148.0 1 0\n"
    assert not list(temporary.iterdir())
    assert eventually(lambda: not processes_in(temporary))


@pytest.mark.parametrize(
    "name", ["a\"b'c", "a\n#error", "*/ x /*", "é\\", "??/", "%s{0}", "\udc80"]
)
@pytest.mark.parametrize("backend", ["c", "eager"])
def test_odd_names_stay_text(name, backend):
    def function(x, table):
        scaled = x * table[name]
        return scaled + 1.0, name

    code = function.__code__
    function.__name__ = function.__qualname__ = name
    function.__code__ = code.replace(
        co_name=name,
        co_qualname=name,
        co_filename=name,
        co_varnames=tuple(variable + name for variable in code.co_varnames),
    )
    array, text = framefuse.compile(function, backend=backend, fullgraph=True)(X, {name: X})
    assert (array.sum(), text, framefuse.stats().graphs) == (148, name, 1)
