"""Loops that the user wrote: what is done to them, and that it never changes an answer."""

import math

import numpy as np
import pytest
from checks import check, check_made

import framefuse

THREADS, VECTORS = "->parallel_framed(", "omp simd"


@pytest.fixture(autouse=True)
def several_threads():
    with framefuse.config.patch(num_threads=3):
        yield


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def smooth(source, target, rows, columns):
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            target[i, j] = (source[i - 1, j] + source[i + 1, j] + source[i, j + 1]) / 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_independent_passes_use_threads_and_vectors(dynamic, generated, hand_overs):
    check(smooth, noise(200, 150), np.zeros((200, 150)), 200, 150, exact=True, dynamic=dynamic)
    assert THREADS in generated() and VECTORS in generated()
    assert not hand_overs


@pytest.mark.parametrize("bounds", [(200, 151), (201, 150)])
def test_a_hoisted_check_still_fails_at_its_own_pass(bounds):
    arrays = noise(200, 150), np.zeros((200, 150))
    check(smooth, *arrays, *bounds, exact=True, dynamic=True, raises=IndexError)


@pytest.mark.parametrize("shift", [0, 1, 200])
def test_overlap_is_tested_before_passes_are_reordered(shift):
    def views():
        base = noise(400, 150)
        return base[:200], base[shift : shift + 200], 200, 150

    check_made(smooth, views, exact=True)


def test_swapped_buffers_use_threads(generated):
    def f(a, b, steps):
        for _ in range(steps):
            smooth(a, b, *a.shape)
            a, b = b, a

    check(f, noise(200, 150), np.zeros((200, 150)), 20, exact=True)
    assert THREADS in generated()


def carries_down(a):
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] += 0.25 * (a[i - 1, j] + a[i, j - 1])


def overlapping_windows(a):
    flat = a.reshape(-1)
    for i in range(len(a) - 1):
        for j in range(1, a.shape[1] + 2):
            flat[i * a.shape[1] + j] += flat[i * a.shape[1] + j - 1] / 2


def mirrors(a):
    for i in range(len(a)):
        a[i] += a[-1 - i]


def scatters(a):
    for i in range(len(a)):
        row = a[int(abs(a[i, 0])) % 3]
        row += 0.01 * a[i]


@pytest.mark.parametrize("function", [carries_down, overlapping_windows, mirrors, scatters])
def test_dependent_passes_keep_their_order(function, generated):
    check(function, noise(400, 400), exact=True)
    assert THREADS not in generated() and VECTORS not in generated()


def test_a_failure_among_threads_leaves_only_the_earlier_writes(generated):
    def f(x, total):
        for i in range(len(x)):
            for j in range(x.shape[1]):
                total[i] += math.sqrt(x[i, j])

    x = np.abs(noise(300, 200))
    check(f, x, np.ones(300), exact=True)
    x[100, 7] = x[250, 0] = -1
    check(f, x, np.ones(300), exact=True, raises=ValueError)
    assert THREADS in generated()


def test_tasks_have_temporaries_of_their_own(generated):
    def f(a, out):
        for i in range(len(a)):
            running = np.cumsum(a[i, : i + 2])
            out[i] = running[::-1] @ running

    check(f, noise(1500, 1600), np.zeros(1500))
    assert THREADS in generated()


def test_negative_indices_at_the_edges_of_a_vector_loop(generated):
    def f(x, out, shift):
        for i in range(len(x)):
            out[i] = x[i - shift] - x[i - 1]

    for shift in (0, 3, 100):
        check(f, noise(100), np.zeros(100), shift, exact=True, dynamic=True)
    assert VECTORS in generated()
    check(f, noise(100), np.zeros(100), -4, exact=True, dynamic=True, raises=IndexError)


@pytest.mark.parametrize("shape", [(70, 50, 30), (1003, 90)])
def test_a_sweep_along_the_last_axis_runs_in_bands(shape, generated):
    def f(a, b):
        for k in range(1, a.shape[-1]):
            a[..., k] = (a[..., k - 1] + b[..., k]) / (2 + b[..., k - 1] ** 2)

    check(f, noise(*shape), noise(*shape), exact=True)
    assert THREADS in generated()


def test_a_sweep_that_mixes_rows_is_not_cut_into_bands(generated):
    def f(a):
        for k in range(1, a.shape[-1]):
            a[1:-1, k] = (a[:-2, k - 1] + a[2:, k - 1]) / 2

    check(f, noise(1003, 90), exact=True)
    assert THREADS not in generated()


def test_masked_overflow_stays_native_and_other_overflow_does_not(hand_overs):
    def hashed(data, mask):
        state = 0x811C9DC5
        for byte in data:
            state = ((state ^ int(byte)) * 6364136223846793005 + 1) & mask
        return state

    data = np.arange(100, dtype=np.uint8)
    check(lambda data: hashed(data, 0xFFFFFFFF), data)
    assert not hand_overs
    check(lambda data: hashed(data, 2**70 - 1), data)
    assert hand_overs


def test_ints_that_fill_64_bits_stay_native(hand_overs):
    def mixed(state, rows, hashes):
        full, total = 2**64 - 1, 0.0
        for position, row in enumerate(rows):
            state ^= (state << 13) & full
            state ^= state >> 7
            state = (state * 0x9E3779B97F4A7C15 + position) % 2**64
            total += state / 2**64 + state % 10 + (state > 2**63) + (state & 0xFF)
            hashed = 0xCBF29CE484222325
            for byte in row:
                hashed = ((hashed ^ int(byte)) * 0x100000001B3) & full
            hashes[position] = hashed
        return state, total, [state]

    rows = np.arange(2000).reshape(100, 20).astype(np.uint8)
    check(mixed, 2**62 + 1, rows, np.zeros(100, np.uint64), exact=True)
    assert not hand_overs
    check(mixed, -5, rows, np.zeros(100, np.uint64), exact=True, dynamic=True)
    check(mixed, 5, rows, np.zeros(100, np.int64), raises=OverflowError)


def test_a_product_that_is_reduced_at_once_stays_native(hand_overs):
    def f(state, modulus, counts):
        for _ in range(100):
            state = (state * 6364136223846793005 + 7) % modulus
            counts[state * state % 5] += 1
        return state

    for modulus in (2**61 - 1, -(2**62) + 3):
        check(f, 3, modulus, np.zeros(5))
    assert not hand_overs


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_nest_that_walks_down_columns_is_swapped(dynamic, generated):
    def f(a, b, rows):
        for j in range(1, a.shape[1]):
            for i in range(1, rows):
                b[i, j] = b[i - 1, j] / 2 + a[i, j - 1]

    check(f, noise(70, 80), noise(70, 80), 70, exact=True, dynamic=dynamic)
    assert VECTORS in generated()
    check(f, noise(70, 80), noise(70, 80), 71, exact=True, dynamic=dynamic, raises=IndexError)
    check_made(f, lambda: [noise(70, 80)] * 2 + [70], exact=True, dynamic=dynamic)


def test_compile_time_does_not_depend_on_the_trip_count(generated):
    @framefuse.compile(fullgraph=True)
    def f(x, steps):
        for _ in range(steps):
            x[1:] = (x[1:] + x[:-1]) / 2

    for steps in (100, 5000, 3, 0, 70):
        f(noise(50), steps)
    assert framefuse.stats().graphs == 2
    assert generated().count("|= kernel") < 8


def test_a_modulus_is_compared_exactly():
    def f(points, limit):
        inside = np.zeros(len(points), dtype=bool)
        for i in range(len(points)):
            inside[i] = abs(complex(points[i])) <= limit
        return inside

    circle = np.exp(1j * np.linspace(0, 7, 2000))
    for limit in (2.0, 0.3, 1e-200, 1e200):
        check(f, np.concatenate([circle * limit, [0, 1e300 + 1e300j, np.nan]]), limit)


def test_vector_loops_warn_only_of_what_is_computed():
    def guarded(x, out):
        for i in range(len(x)):
            if x[i] > 0:
                out[i] = 1 / x[i]

    def unguarded(x, out):
        for i in range(len(x)):
            out[i] = 1 / x[i]

    x = np.tile([0.0, 2.0, np.nan, np.inf], 20)
    with pytest.warns(RuntimeWarning) as caught:
        framefuse.compile(guarded, fullgraph=True)(x, np.zeros(80))
        framefuse.compile(unguarded, fullgraph=True)(x, np.zeros(80))
    assert [str(warning.message)[:14] for warning in caught] == ["divide by zero"]


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_scalars_leave_no_flag_for_a_kernel_to_report(special, recwarn):
    def f(x, y):
        x[1] = x[0] + x[2] if x[0] > x[2] else x[0] - x[2]
        return y + 1

    x = np.array([special, 0, 1])
    check(f, x, x.copy())
    assert not recwarn.list
