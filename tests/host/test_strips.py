"""Loops whose passes run side by side in lanes, and branches that become selections."""

import math

import numpy as np
import pytest
from checks import check, check_made

import framefuse

LANES = "void0:"


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def products(a, b, c):
    for i in range(len(a)):
        for j in range(b.shape[1]):
            c[i, j] *= 0.5
            for k in range(len(b)):
                c[i, j] += a[i, k] * b[k, j]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_keep_their_order(dtype, dynamic, generated):
    arrays = [noise(*shape).astype(dtype) for shape in ((5, 90), (90, 37), (5, 37))]
    check(products, *arrays, exact=True, dynamic=dynamic)
    assert LANES in generated()


def test_a_result_that_overlaps_an_operand_is_computed_in_order():
    def arrays():
        a = noise(90, 90) / 900
        return a, a.T, a

    check_made(products, arrays, exact=True)


def forces(x, pull):
    energy, nearest = 0, 0.0
    for i in range(len(x)):
        total, least, partner = 0.0, np.inf, -1
        for j in range(len(x)):
            if i != j:
                gap = math.sqrt((x[i, 0] - x[j, 0]) ** 2 + (x[i, 1] - x[j, 1]) ** 2)
                total += (x[j, 0] - x[i, 0]) / gap
                if gap < least:
                    least, partner = gap, j
        pull[i] = total + partner
        energy += total
        nearest = max(nearest, least)
    return energy, nearest


def test_branches_run_under_masks_and_totals_in_order(generated):
    check(forces, noise(43, 2), np.zeros(43), exact=True)
    assert LANES in generated()


def test_lanes_warn_of_exactly_what_numpy_does():
    compiled, x = framefuse.compile(forces, fullgraph=True), noise(43, 2)
    x[3] = np.nan
    compiled(x, np.zeros(43))
    x[3] = x[20]
    with pytest.warns(RuntimeWarning, match="invalid|divide"):
        compiled(x, np.zeros(43))


def test_passes_of_different_lengths(generated):
    def escape(reals, limit):
        counts = np.full(len(reals), -1)
        for position in range(len(reals)):
            z = c = complex(reals[position], 0.6)
            for count in range(limit):
                if abs(z) > 2:
                    counts[position] = count
                    break
                z = z * z + c
        return counts

    def roots(x):
        steps = np.zeros(len(x), np.int32)
        for position, value in enumerate(x):
            root, count = value, 0
            while abs(root * root - value) > 1e-9 * value:
                root, count = (root + value / root) / 2, count + 1
            x[position], steps[position] = -root, count  # on which the loop would never end
        return steps

    check(escape, np.linspace(-2, 1, 101), 70)
    assert LANES in generated()
    check(roots, np.exp(9 * noise(101)), exact=True)
    assert LANES in generated()


@pytest.mark.parametrize("bad", [None, 0, 57, 100])
def test_math_fails_at_its_own_pass(bad, generated):
    def f(x, out):
        for i in range(1, len(x)):
            out[i] = out[i - 1] / 2 + math.log(x[i - 1]) * np.cos(x[i]) + math.exp(-x[i - 2])

    x = np.abs(noise(102))
    x[bad or 0] *= 1 if bad is None else -1
    check(f, x, np.zeros(102), raises=() if bad is None else ValueError)
    assert LANES in generated()


def test_single_precision_roots(generated):
    def f(x, out):
        for i in range(1, len(x)):
            out[i] = math.sqrt(x[i] * x[i] + x[i - 1] * x[i - 1] * 2 + x[i] * x[i - 1])

    check(f, noise(103).astype(np.float32), np.zeros(103, np.float32), exact=True)
    assert "ff_vsqrt_f32" in generated()


def test_a_loop_that_feeds_on_its_own_results_reads_none_early():
    def f(x):
        for i in range(1, len(x)):
            x[i] = math.sin(x[i - 1]) + math.cos(x[i])

    check(f, noise(100))


def test_results_do_not_depend_on_the_number_of_threads():
    @framefuse.compile(fullgraph=True)
    def f(x):
        for i in range(len(x)):
            x[i] = np.exp(np.sin(x[i])) + np.tanh(x[i]) * math.cos(x[i])
        return x

    results = []
    for threads in (1, 3):
        with framefuse.config.patch(num_threads=threads):
            results.append(f(noise(20_003)))
    assert np.array_equal(*results)


@pytest.mark.parametrize("scale", [-1, 1])
def test_a_number_keeps_its_class_in_a_shared_variable(scale):
    def f(x, counts):
        top, low, total, most, flag = 0.0, 9.0, 0.0, 0, False
        for i in range(len(x)):
            top, low, most = max(top, x[i]), min(x[i], low), max(most, counts[i])
            if x[i] > 1:
                total, flag = total + x[i], x[i] > 2
            if i == 60:
                top, low = low, top
        return top, low, total, most, flag

    check(f, scale * np.abs(noise(90)), scale * np.arange(90), exact=True)


def test_rows_of_lengths_from_the_data():
    def f(starts, values, out):
        for row in range(len(out)):
            for at in range(starts[row], starts[row + 1]):
                out[row] += values[at]

    starts = np.array([-3, 0, 0, 4, 2, 9] * 20)
    check(f, starts, noise(9), np.zeros(119), exact=True)
    check(f, starts, noise(8), np.zeros(119), exact=True, raises=IndexError)
