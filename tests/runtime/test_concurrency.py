"""Threads, background compilation, forks and clusters; and that nothing piles up."""

import concurrent.futures
import gc
import multiprocessing
import os
import re
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from scripts import run_python

import framefuse
from framefuse.runtime import background

X = np.arange(8.0)
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def square(x):
    return x * x + 1.0, framefuse.is_compiling()


class Gate:
    """A backend that waits until it is let through, in the process that made it."""

    def __init__(self):
        self.reached, self.open, self.pid = threading.Event(), threading.Event(), os.getpid()

    def __call__(self, graph, inputs):
        self.reached.set()
        assert os.getpid() != self.pid or self.open.wait(60)
        return graph


def in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()))
    child.start()
    child.join(15)
    child.kill()
    return child.exitcode == 0


def test_sixteen_threads_compile_once():
    compiled, barrier = framefuse.compile(square), threading.Barrier(16)

    def call(_):
        barrier.wait(60)
        array, was_compiled = compiled(X)
        return array.sum(), was_compiled

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, range(16))) == [(148, True)] * 16
    assert framefuse.stats().graphs == 1


def test_a_compile_holds_up_no_other_function_and_no_fork():
    compiled = framefuse.compile(square, backend=(gate := Gate()))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first_call = pool.submit(compiled, X)
        try:
            assert gate.reached.wait(60)
            assert framefuse.compile(square, backend="eager")(X)[1]
            assert in_a_fork(lambda: compiled(X)[1])
        finally:
            gate.open.set()
        assert first_call.result()[1]


def test_a_fork_while_another_thread_loads_the_compiler():
    program = """
        import os, signal, sys, threading, time, numpy, framefuse
        def first_call():
            framefuse.compile(lambda x: x + 1, backend="eager")(numpy.ones(3))
        def dawdle(event, arguments):
            if event == "import" and arguments[0] == "bytecode" and not importing.is_set():
                importing.set()
                time.sleep(0.1)
        importing = threading.Event()
        sys.addaudithook(dawdle)
        threading.Thread(target=first_call).start()
        importing.wait(60)
        if not os.fork():
            signal.alarm(30)
            first_call()
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python("-c", program).stdout == "7\n"


def test_no_lock_is_held_while_the_users_code_runs():
    barrier = threading.Barrier(4)
    inner = framefuse.compile(square, backend="eager")

    @framefuse.disable
    def meet(x):
        barrier.wait(60)
        return inner(x)

    outer = framefuse.compile(lambda x: meet(x + 1.0), backend="eager")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [(y.sum(), compiled) for y, compiled in pool.map(outer, [X] * 4)] == [
            (212, True)
        ] * 4


def test_threaded_kernels_run_after_a_fork():
    compiled, large = framefuse.compile(lambda x: np.sqrt(x * x + 1.0)), np.ones(2_000_000)
    with framefuse.config.patch(num_threads=2):
        expected = compiled(large)
        assert in_a_fork(lambda: np.array_equal(compiled(large), expected))
        assert in_a_fork(lambda: framefuse.compile(square)(large)[1])


def test_calls_run_plain_until_the_background_compile_is_done():
    compiled = framefuse.compile(square, backend=(gate := Gate()))

    def switches_over():
        compiled(X)
        return background.wait(60) and compiled(X)[1]

    with framefuse.config.patch(background=True):
        try:
            assert [compiled(X)[1] for _ in range(3)] == [False] * 3
            assert gate.reached.wait(60)
            assert in_a_fork(switches_over)
        finally:
            gate.open.set()
        assert switches_over()
    assert compiled(X)[0].sum() == 148
    assert framefuse.stats().graphs == 1


def test_a_failure_in_the_background_warns_once():
    compiled = framefuse.compile(square, backend=lambda graph, inputs: 1 / 0)
    with framefuse.config.patch(background=True), pytest.warns(UserWarning) as caught:
        for _ in range(3):
            assert compiled(X)[0].sum() == 148
            assert background.wait(60)
    assert ["ZeroDivisionError" in str(warning.message) for warning in caught] == [True]


def test_a_reset_during_a_background_compile_holds():
    compiled = framefuse.compile(square, backend=(gate := Gate()))
    with framefuse.config.patch(background=True):
        compiled(X)
        assert gate.reached.wait(60)
        framefuse.reset()
        gate.open.set()
        assert background.wait(60)
    assert compiled(X)[1]
    assert framefuse.stats().graphs == 1


@pytest.fixture
def quick_collections():
    """Leaves out of them all that earlier tests have loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


SOURCES = {
    "straight": "def f(x): return x * 2.0 + 1.0",
    "callee": "def g(x): return np.sin(x)\ndef f(x): return g(x) * table[0]",
    "break": "def f(x):\n y = x * 2.0\n os.getpid()\n return y + 1.0",
    "loop": "def f(x):\n s = 0.0\n for i in range(len(x)): s += x[i]\n return s",
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_dropped_function_takes_everything_with_it(source, quick_collections):
    def mappings():
        gc.collect()  # the function and its code
        gc.collect()  # what the code's caches held
        return Path("/proc/self/maps").read_text().count("memfd:framefuse")

    before = mappings()
    namespace = {"np": np, "os": os, "table": [np.ones(8)]}
    exec(source, namespace)
    argument = X.copy()
    framefuse.compile(namespace["f"])(argument)
    argument = weakref.ref(argument)
    assert mappings() > before
    assert argument() is None
    code, table = weakref.ref(namespace["f"].__code__), weakref.ref(namespace["table"][0])
    del namespace
    assert mappings() <= before
    assert code() is table() is None


def test_warm_calls_leak_no_reference_and_no_block():
    compiled = framefuse.compile(lambda x, *rest, scale=2.0, **named: x * scale + rest[0])
    compiled(X, X, other=X)
    references, blocks = sys.getrefcount(X), sys.getallocatedblocks()
    for _ in range(20_000):
        compiled(X, X, other=X)
    assert sys.getrefcount(X) == references
    assert sys.getallocatedblocks() - blocks < 1000


def test_the_dask_example(cache_dir):
    pytest.importorskip("distributed")
    done = run_python(EXAMPLES / "dask_cluster.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees with NumPy: True") == 2
    graphs, from_disk = map(int, re.findall(r"\d+", done.stdout))
    assert 0 < from_disk < graphs <= 8  # not one for each of the 64 tasks
    assert graphs - from_disk == len(list(cache_dir.glob("*/*")))
