"""Choices between numbers and between their classes, which become straight code."""

import itertools
import math
import operator

import numpy as np
import pytest
from checks import check

import framefuse

SPECIAL = [0.0, -0.0, 1.5, -2.0, math.inf, math.nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_choice_by_a_comparison_of_floats_has_no_branch(dtype, generated):
    def choose(pairs, out):
        last = pairs[0, 0]
        for row, (x, y) in enumerate(pairs):
            for column, compare in enumerate((operator.lt, operator.le, operator.gt, operator.ge)):
                last = out[row, column] = -last if compare(x, y) else y

    pairs = np.array([*itertools.product(SPECIAL, repeat=2)], dtype)
    check(choose, pairs, np.zeros((len(pairs), 4), dtype), exact=True)
    assert "ff_if_less" in generated() and "ff_if_at_most" in generated()


def follow(links, table, steps):
    at = 0
    for step in range(steps):
        at = links[at] if step % 3 else -step % 4
        table[at, at] += 1
    return at


def test_an_index_that_is_an_int_or_an_int64_is_used_once():
    graphs = []

    def keep(graph, example_inputs):
        graphs.append(graph)
        return graph

    args = np.array([2, -1, 1, 0]), np.zeros((4, 4)), 50
    check(follow, *args, library_calls=0)
    check(follow, *args, backend=keep)
    stores = [n for n in graphs[0].nodes if n.call and n.call.target is operator.setitem]
    assert len(stores) == 1


def test_such_an_index_is_still_checked():
    check(follow, np.array([2, 7, 1, 0]), np.zeros((4, 4)), 50, raises=IndexError)


def window_order(x, reverse):
    out = np.empty((len(x) - 4, 5), x.dtype)
    for i in range(len(out)):
        ordered = sorted([x[i], x[i + 1], x[i + 2], x[i + 3], x[i + 4]], reverse=reverse)
        for j in range(5):
            out[i, j] = ordered[j]
    return out


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_few_numbers_are_sorted_natively_and_stably(dtype, reverse, generated, hand_overs):
    x = np.random.default_rng(0).choice([0.0, -0.0, 1, -3, 2], 60).astype(dtype)
    found = check(window_order, x, reverse, exact=True)
    assert found.tobytes() == window_order(x, reverse).tobytes()
    assert "->call(" not in generated() and not hand_overs


def test_python_places_a_nan_among_them(hand_overs, caplog):
    caplog.set_level("DEBUG", "framefuse.fusion")
    check(window_order, np.array([3, 1, 2, 5, 4, 0, np.nan, 1, 7, -1]), False, exact=True)
    assert hand_overs and "the rest of this call runs op by op" in caplog.text


@pytest.mark.parametrize(
    ("x", "raises"), [(-3.9, ()), (2.0**63, ()), (np.inf, OverflowError), (np.nan, ValueError)]
)
def test_int_of_an_element(x, raises):
    def total(a):
        return sum(int(item) for item in a)

    check(total, np.array([1.5] * 30 + [x]), raises=raises)
    assert framefuse.stats().library_calls == 0


def test_a_stored_element_is_read_back_as_the_array_holds_it():
    def settle(a, b, at):
        change = 0.0
        for i in range(len(a)):
            a[i] = b[i] * 0.1
            change = max(change, abs(a[i] - b[i]))
            a[i] = a[i] + 1
            a[at[i]] = 7
            change += a[i]
        return change

    rng = np.random.default_rng(0)
    check(settle, np.zeros(80, np.float32), rng.random(80), np.arange(80) // 2 * 2, exact=True)


def test_a_table_that_any_byte_fits_is_guarded_and_not_checked():
    look_up = framefuse.compile(lambda table, codes: table[codes], dynamic=True, fullgraph=True)
    codes = np.arange(256, dtype=np.uint8).repeat(3)
    for length in (256, 300):
        assert np.array_equal(look_up(np.arange(length), codes), codes)
    assert (framefuse.stats().graphs, framefuse.stats().kernels) == (1, 1)
    with pytest.raises(IndexError):
        look_up(np.arange(255), codes)
