"""Programs that reach each way of running a loop, at lengths that leave every kind of remainder."""

import numpy as np
import pytest
from checks import check
from native_kernels import RUNNABLE, ulp_errors

import framefuse
from framefuse.backends.c.kernels import helpers, interleaving, memory, render, sweeps
from framefuse.backends.c.kernels.machine import Machine

RNG = np.random.default_rng(0)
# Vectors as wide as AVX-512's, from the portable definitions, so that any processor runs them.
WIDE = Machine("wide", frozenset(), 64, has_fma=False)
needs_shuffles = pytest.mark.skipif(not RUNNABLE[0].picks_bytes, reason="no byte shuffles")


def integers(dtype, *shape):
    return RNG.integers(-128, 128, shape).astype(dtype)


@pytest.fixture
def results_of(monkeypatch):
    """`results_of(owner, name)` is a list that collects what that function returns."""

    def watch(owner, name):
        results, function = [], getattr(owner, name)

        def recording(*args, **kwargs):
            results.append(function(*args, **kwargs))
            return results[-1]

        monkeypatch.setattr(owner, name, recording)
        return results

    return watch


@pytest.fixture(params=[RUNNABLE[0], WIDE], ids=lambda machine: machine.name)
def machine(request, monkeypatch):
    for module in (render, helpers):
        monkeypatch.setattr(module, "this_machine", lambda: request.param)


def channels(image, wider):
    planes = [image[:, k].astype(wider) for k in range(image.shape[1])]
    mixed = [(plane * 3 + planes[0]).astype(image.dtype) for plane in planes]
    return np.stack(mixed[::-1], axis=-1), image.ravel()[::-3].astype(wider) + 1


@needs_shuffles
@pytest.mark.parametrize(
    ("dtype", "wider", "count"),
    [("u1", "u1", 3), ("i1", "i2", 2), ("u1", "f4", 4), ("i1", "i8", 3), ("i2", "f4", 3)],
)
def test_interleaved_channels(machine, results_of, dtype, wider, count):
    loads, stores = results_of(interleaving, "load"), results_of(interleaving, "store")
    image = integers(dtype, 203, count)
    check(channels, image // 4 if wider == "f4" else image, np.dtype(wider), exact=True)
    assert loads and stores


@pytest.mark.parametrize("length", [5, 37, 70_001])
@pytest.mark.parametrize("dynamic", [None, True])
def test_no_point_is_updated_twice_at_the_end_of_a_loop(length, dynamic):
    def f(x, y):
        x += 1
        return y[1:] - y[:-1], y[2:].max(), y[3:].sum()

    check(f, integers("u1", length), integers("i2", length), dynamic=dynamic)


@pytest.mark.skipif(not RUNNABLE[0].has_fma, reason="functions are left to libm")
@pytest.mark.parametrize("length", [131, 9001])
def test_a_long_body_runs_in_stages(results_of, length):
    def f(x, y):
        near, wave = x > y, np.sin(x * y)
        x[...] = np.where(near, np.exp(wave), np.log(y)) / np.hypot(wave, y)
        return near, np.tanh(wave + y), (wave * wave).sum()

    staged = results_of(sweeps.Sweep, "_in_stages")
    check(f, RNG.random(length), RNG.random(length), kernels=1)
    assert staged


def matrix_and_vectors(a, x, y):
    y += 2 * a @ x
    return y @ a, a.min(axis=0)


def distances(a, x, y):
    return np.abs(a[:9, None] - a).sum(axis=-1), (a[:7, :, None] + a.T).min(axis=1)


@pytest.mark.parametrize("f", [matrix_and_vectors, distances])
@pytest.mark.parametrize("dynamic", [None, True])
def test_rows_are_reduced_side_by_side(results_of, f, dynamic):
    jammed = results_of(render, "jam")
    a, x, y = (integers("f8", *shape) for shape in [(203, 151), (151,), (203,)])
    check(f, a, x, y, dynamic=dynamic, exact=True, library_calls=0)
    assert sum(kernel is not None for kernel in jammed) == 2


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_with_a_constant(dtype):
    exponents = (-12, -3, -2, -1.5, -0.5, 1.5, 2.5, 5, 6, 15.5)

    def f(x):
        return [x**exponent for exponent in exponents] + [base**x for base in (2, 10, 0.75)]

    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e30, 2, -3, 38, 308, -320]
    x = np.concatenate([special, RNG.uniform(-9, 9, 999), np.exp(RNG.uniform(-80, 80, 999))])
    x = x.astype(dtype)
    with np.errstate(all="ignore"):
        for found, exact in zip(check(f, x), f(x.astype(np.longdouble)), strict=True):
            assert ulp_errors(found, exact).max() <= 3


@pytest.mark.parametrize("dtype", ["u1", "f4", "i2"])
def test_rolls_by_amounts_known_only_at_run_time(results_of, dtype):
    def f(image):
        total = np.zeros_like(image)
        for shift in range(-40, 41, 4):
            total += np.roll(image, (shift, shift + 1), (0, 1)) - np.roll(image, 3 * shift, 1)
        return total

    loads = results_of(memory, "_load_mostly_even")
    check(f, integers(dtype, 9, 150), exact=True)
    assert loads


def test_more_elements_than_32_bits_can_count():
    """Pages that are only read take no memory."""

    def f(x, picks):
        x[-3:] += 2
        rows = x[: 2**31 + 2**16].reshape(-1, 2**16)
        return x.argmax(), np.flatnonzero(x[:: 2**20]), rows.max(axis=1)[-2:], x[picks]

    x = np.zeros(2**31 + 2**17, np.uint8)
    x[2**31] = x[2**31 + 9] = 1
    x[-2] = 7
    found = framefuse.compile(f, fullgraph=True)(x, np.array([2**31 + 9, -2, 9]))
    assert [each.tolist() for each in found] == [len(x) - 2, [2**11], [0, 1], [1, 9, 0]]


@pytest.mark.parametrize(("dtype", "bits"), [("i4", 21), ("u4", 21), ("i8", 50), ("u8", 50)])
def test_integers_are_divided_exactly_on_either_side_of_what_floats_hold(dtype, bits):
    limits = np.repeat([9, 2**bits - 1, 2**bits, 2 ** (bits + 1), 2 ** (bits + 4)], 400)
    a = RNG.integers(-limits * (dtype[0] == "i"), limits).astype(dtype)
    b = (RNG.integers(0, limits) >> RNG.integers(0, bits, len(a))).astype(dtype) + 1
    a[::3] -= a[::3] % b[::3] + 1
    check(lambda a, b: (a // b, a % b), a, b)


def test_many_short_loops_are_not_all_unrolled(results_of):
    def reverse_bits(a):
        return a.reshape((2,) * 12).transpose().copy()

    unrolled = results_of(render, "_is_unrolled")
    check(reverse_bits, RNG.random(2**12), kernels=1, library_calls=0, exact=True)
    assert len(unrolled) > 5 >= sum(unrolled) > 0


@pytest.mark.parametrize("length", [40_000, 40_001])
def test_threads_take_stretches_of_a_few_long_scalar_rows(length, results_of):
    def pick(a, rows):
        return a[rows]

    nests = results_of(render, "schedule")
    a = RNG.random((3, 2 * length), np.float32).view(np.complex64)
    check(pick, a, np.array([2, 0, 2]), library_calls=0, exact=True)
    (nest,) = [each for each in nests if each.shared]
    assert nest.lanes is None and nest.levels[nest.shared - 1].size > 1
