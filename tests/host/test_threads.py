"""Native code beside signals, other threads and forks."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import check
from scripts import run_python

import framefuse

ENDLESS = {
    "while": "while x[0] >= 0: x[1] += 1",
    "counted": "for i in range(n): x[0] = x[0] * 0.5 + 1",
    "kernels": "for i in range(n): x += 1",
    "stores": "for i in range(n): state['i'] = i",
    "draws": "for i in range(n): x[0] = np.random.random()",
    "threads": "for i in range(len(x)):\n        while x[i] >= i: x[i] += n",
    "lanes": "for i in range(len(x)):\n        while x[i] >= 0: x[i] /= 2",
}


@pytest.mark.parametrize("loop", ENDLESS)
def test_a_signal_handler_stops_a_loop(loop):
    script = f"""
import signal, numpy as np, framefuse
def f(x, n, state):
    {ENDLESS[loop]}
f = framefuse.compile(f, fullgraph=True, dynamic=True)
f(np.full(10_000, -1.0), 30, {{"i": 0}})
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.1)
try:
    f(np.zeros(10_000), 2**60, {{"i": 0}})
except KeyboardInterrupt:
    print("stopped", framefuse.stats().graphs)
"""
    done = run_python("-c", script, FRAMEFUSE_NUM_THREADS=2, FRAMEFUSE_SUPPRESS_ERRORS=0)
    assert (done.stdout, done.stderr) == ("stopped 1\n", "")


@pytest.mark.parametrize("draws", [False, True])
def test_other_threads_run_during_a_loop(draws):
    @framefuse.compile(fullgraph=True)
    def count_until_stopped(flags):
        while not flags[0]:
            flags[1:] += np.random.random() if draws else 1

    count_until_stopped(np.ones(20_000))
    flags = np.zeros(20_000)
    looping = threading.Thread(target=count_until_stopped, args=(flags,), daemon=True)
    looping.start()
    while not flags[1]:
        time.sleep(0.001)
    flags[0] = 1
    looping.join(30)
    assert not looping.is_alive()


def row_sums(a):
    sums = np.zeros(len(a))
    for i in range(len(a)):
        for j in range(a.shape[1]):
            sums[i] += a[i, j]
    return sums


def test_callers_share_the_pool():
    compiled = framefuse.compile(row_sums, fullgraph=True)
    with framefuse.config.patch(num_threads=4), ThreadPoolExecutor(6) as callers:
        sums = callers.map(lambda k: compiled(np.full((300, 300), float(k))), range(300))
        assert all((each == 300 * k).all() for k, each in enumerate(sums))


def test_a_forked_child_has_a_pool_of_its_own():
    script = """
    import os, numpy as np, framefuse
    f, x = framefuse.compile(lambda x: np.exp(x).sum(), fullgraph=True), np.zeros(1_000_000)
    f(x)
    if os.fork() == 0:
        print(f(x), len(os.listdir("/proc/self/task")), flush=True)
        os._exit(0)
    os.wait()
    """
    assert run_python("-c", script, FRAMEFUSE_NUM_THREADS=3).stdout == "1000000.0 3\n"


def test_an_interrupted_stencil_leaves_its_passes_in_the_array():
    script = """
import signal, numpy as np, framefuse
@framefuse.compile(fullgraph=True, dynamic=True)
def f(u, passes, count):
    for _ in range(count):
        u[1:-1] = np.maximum(u[:-2], u[2:]) + 1
        passes += 1
f(np.zeros(5000), np.zeros(9), 100)
u, passes = np.zeros(5000), np.zeros(9)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.1)
try:
    f(u, passes, 10**12)
except KeyboardInterrupt:
    print(u[2500] == passes[0] > 0)
"""
    done = run_python("-c", script, FRAMEFUSE_LOGS="fusion", FRAMEFUSE_SUPPRESS_ERRORS=0)
    assert done.stdout == "True\n" and "alternates between two buffers" in done.stderr


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_new_array_is_saved_before_threads_only_if_a_failure_could_show_it(is_caught, generated):
    def fill(out, table, picks):
        for i in range(len(picks)):
            for j in range(picks.shape[1]):
                out[i, j] = math.sin(table[picks[i, j]]) + math.exp(j / 100)

    def f(table, picks):
        out = np.zeros(picks.shape)
        if not is_caught:
            fill(out, table, picks)
            return out
        try:
            fill(out, table, picks)
        except IndexError:
            pass
        return out

    picks = np.arange(300 * 300).reshape(300, 300) % 7
    picks[20, 5] = 7 if is_caught else -7
    with framefuse.config.patch(num_threads=3):
        check(f, np.arange(7.0), picks)
    assert not is_caught or "parallel_framed(" not in generated() or "= ff_save(" in generated()
    assert is_caught or ("->parallel_framed(" in generated() and "= ff_save(" not in generated())
