"""A call whose expansion keeps failing its check goes to the library, and the rest stays native."""

import numpy as np
import pytest
from compare import Comparison

import framefuse


def solve_each(matrices):
    total = np.zeros(2)
    for matrix in matrices:
        total += np.linalg.solve(matrix, np.ones(2))
    return total


def most_common(labels, groups):
    sizes = np.zeros((len(groups), 2))
    for k, group in enumerate(groups):
        counts = np.bincount(labels[labels > group])
        sizes[k] = len(counts), counts.sum()
    return sizes


def centres(points, labels, count):
    found = np.zeros((count, 2))
    for k in range(count):
        found[k] = points[labels == k].mean(axis=0)
    return found


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (solve_each, [np.ones((80, 2, 2)) + 1e-6 * np.eye(2)]),
        (most_common, [np.arange(50) % 7, np.arange(80)]),
        (centres, [np.arange(200.0).reshape(100, 2), np.arange(100) % 30, 80]),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_third_call_is_not_handed_over(function, args, hand_overs):
    compiled = framefuse.compile(function, fullgraph=True)
    for expected in (1, 2, 2, 2):
        Comparison().check(function(*args), compiled(*args))
        assert len(hand_overs) == expected
    assert framefuse.stats().library_calls == 1


def test_a_call_that_raises_changes_nothing():
    compiled = framefuse.compile(solve_each, fullgraph=True)
    for _ in range(3):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(np.ones((80, 2, 2)))
    assert framefuse.stats().library_calls == 0


def test_repeated_knots_give_no_warning(recwarn):
    args = np.linspace(-3, 3, 4000), np.array([-1.0, 0, 0, 2]), np.arange(4.0)
    got = framefuse.compile(lambda x, knots, values: np.interp(x, knots, values))(*args)
    np.testing.assert_equal(got, np.interp(*args))
    assert not recwarn.list
