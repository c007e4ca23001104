"""Loops over arrays run in native code, with Python's own arithmetic, exits and signals."""

import contextlib
import logging
import math
import signal
import sys

import numpy as np
import pytest
from gpu_machines import WITH_GPU, WITHOUT_GPU, machines

import framefuse

machine = machines(*WITHOUT_GPU, *WITH_GPU)
numpy_machine = machines("interpreter", "gpu numpy")
cupy_machine = machines("simulated cupy", "gpu cupy")
gpu = machines("gpu cupy")


@pytest.fixture
def host_code(caplog):
    """Gives the text of the last host function that was written."""
    with caplog.at_level(logging.DEBUG, "framefuse.output_code"):
        yield lambda: [text for text in caplog.messages if "open_queue" in text][-1]


def ramp(length=40):
    return np.arange(float(length))


def leapfrog(now, steps, dt):
    before, elapsed = np.zeros_like(now), 0.0
    for step in range(steps):
        for shift in range(step % 3):
            before += now[::-1] * dt - shift
        if step % 2 == 0 and elapsed < 1:
            now, before = before, now
        elapsed += dt / (step + 1)
    return now, elapsed


def fade(x, floor):
    passes = 0
    while len(x) > 3:
        x = x[x > floor] / 2
        passes += 1
        if passes == 9:
            return x, "unfinished"
    return x, passes


def spin(x, turn):
    z = 1j
    for step in range(20):
        z = z * turn + math.cos(step)
        x = x[::-1] * z
        z = complex(x.sum()) / 1024
    return x, z


@pytest.mark.parametrize(
    "fn, args",
    [
        (leapfrog, (ramp(), 20, 0.375)),
        (fade, (ramp(), 2.0)),
        (fade, (ramp(), 0.0)),
        (spin, (ramp() + 0j, 0.5 - 0.25j)),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_a_loop_without_library_calls_is_native(machine, host_code, fn, args):
    machine.check(fn, *args)
    assert "way = " in host_code() and " for " not in host_code()


def test_a_loop_inside_one_that_calls_the_library_is_native(machine, host_code):
    def f(x):
        for outer in range(5):
            x = np.sort(x)
            for inner in range(outer + 5):
                x = x[::-1] - inner
        return x

    machine.check(f, ramp(), exact=True, library_calls=None)
    assert "way = " in host_code() and host_code().count(" for ") == 1


def test_simple_arithmetic_runs_no_python(cupy_machine):
    def frames(steps):
        seen, x = [], cupy_machine.place(ramp().astype(np.float32))
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_globals["__name__"]))
        try:
            compiled(x, steps, 0.375)
        finally:
            sys.setprofile(None)
        return sum(name.startswith("framefuse.") and "interpreter" not in name for name in seen)

    compiled = cupy_machine.compile(leapfrog)
    frames(20), frames(21)
    assert frames(22) == frames(30)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "u8", "f2", "f4", "c8"])
def test_scalars_of_any_dtype_are_read(numpy_machine, host_code, dtype):
    def f(x, y):
        for step in range(len(y)):
            last = y[step]
            x = x[::-1] + last
            if last != y[0]:
                break
        return x, last

    y = (-3 * (np.arange(20) == 2)).astype(dtype)
    numpy_machine.check(f, np.arange(40).astype(dtype), y, exact=True)
    assert "way = " in host_code()


@pytest.mark.parametrize("factor", [3, -3, 2**31, 1e200, np.float32(0.1), np.int8(100)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_numbers_keep_their_own_rules(machine, host_code, factor):
    def f(x, factor):
        number = factor
        for step in range(18):
            if step % 8 == 0:
                x = x[::-1] + step
            number = number * factor - step // -2 + step % -4
        return x, number

    machine.check(f, ramp(), factor, exact=True, library_calls=None)
    assert "way = " in host_code()


def test_a_failure_leaves_the_passes_before_it(machine):
    def f(x):
        for step in range(20):
            x += 1
            x *= 6 / (3 - step)

    x, expected = machine.place(ramp()), ramp()
    for function, array in [(f, expected), (machine.compile(f), x)]:
        with pytest.raises(ZeroDivisionError):
            function(array)
    assert np.array_equal(x.get() if machine.cupy else x, expected)


@contextlib.contextmanager
def interrupted_after(seconds):
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            yield
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_an_endless_loop_answers_signals(cupy_machine):
    def f(x, passes, odd):
        x += 1
        for step in range(passes):
            if step == odd:
                x += 1

    compiled, x = cupy_machine.compile(f, dynamic=True), cupy_machine.place(ramp())
    compiled(x, 5, 2)
    with interrupted_after(0.2):
        compiled(x, 2**60, 2)
    assert framefuse.stats().graphs == 1 and x.get()[0] == 4


def test_an_interrupted_stencil_leaves_its_passes_in_the_array(gpu):
    def f(u, passes, count):
        for _ in range(count):
            u[1:-1] = np.maximum(u[:-2], u[2:]) + 1
            passes += 1

    compiled, start = gpu.compile(f, dynamic=True), (np.zeros(2_000_000), np.zeros(9))
    compiled(*gpu.place(start), 100)
    u, passes = gpu.place(start)
    with interrupted_after(0.05):
        compiled(u, passes, 10**12)
    assert u.get()[1_000_000] == passes.get()[0] > 0
