"""Loops that reach into a large array through a table fetch ahead, and nothing else changes."""

import numpy as np
import pytest
from checks import check, check_made

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(40_000, 8))


def pull(points, edges):
    for a, b in edges:
        gap = points[a] - points[b]
        length = np.sqrt(gap @ gap) + 1
        points[a] -= gap / length
        points[b] += gap / length


def fetches(source):
    return "ahead0" in source


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int64])
def test_rows_are_fetched(dtype, dynamic, generated):
    edges = RNG.integers(-30_000, 30_000, (200, 2))
    check(
        pull, POINTS, (abs(edges) if dtype is np.uint16 else edges).astype(dtype), dynamic=dynamic
    )
    assert fetches(generated())


def test_a_small_array_is_not(generated):
    check(pull, POINTS[:100], RNG.integers(0, 100, (200, 2)))
    assert not fetches(generated())


@pytest.mark.parametrize("wild", [40_000, 2**62, -(2**63)])
def test_an_entry_out_of_range_raises_in_its_own_pass(wild, generated):
    edges = RNG.integers(0, 40_000, (200, 2))
    edges[150, 1] = wild
    check(pull, POINTS, edges, raises=IndexError)
    assert fetches(generated())


def test_a_table_that_runs_backwards(generated):
    edges = RNG.integers(0, 40_000, (200, 2))
    check_made(pull, lambda: (POINTS.copy(), edges[::-1]))
    assert fetches(generated())


def test_a_table_that_the_loop_rewrites(generated):
    def walk(points, order):
        for i in range(len(order) - 1):
            row = points[order[i]]
            row[:] = np.sin(row) / (2 + np.sqrt(row @ row))
            order[i + 1] = np.argmax(row) * 999

    check(walk, POINTS, np.full(200, 7))
    assert fetches(generated())


def test_a_loop_that_carries_an_int(generated):
    def select(points, order, out):
        count = 0
        for i in range(len(order)):
            if points[order[i], 0] > 0:
                out[count] = points[order[i], 1]
                count += 1
        return count

    check(select, POINTS, RNG.integers(0, 40_000, 200), np.zeros(200))
    assert fetches(generated())
