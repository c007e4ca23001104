"""Composite rules, through the tracer and the C backend."""

import numpy as np
import pytest
from checks import check

TABLE = np.random.default_rng(0).standard_normal((40, 30))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.hypot(*np.gradient(x, 0.5)),
        lambda x: np.convolve(x[0] * 2, x[1, :5], "same"),
        lambda x: np.histogram(x, 12, weights=x * x),
        lambda x: np.corrcoef(x),
        lambda x: np.einsum("ij,kj,k->i", x, x, x[:, 0]),
        lambda x: np.nanstd(np.where(x > 1, np.nan, x), axis=0),
    ],
)
def test_lowered_whole(function):
    check(function, TABLE, library_calls=0)


def solve_each(matrices, right):
    solutions = np.zeros((len(matrices), 3))
    for k, matrix in enumerate(matrices):
        solutions[k] = np.linalg.solve(matrix, right)
    return solutions


def test_small_systems_are_solved_inside_the_loop():
    check(solve_each, TABLE[:, :9].reshape(-1, 3, 3), np.ones(3), library_calls=0)


def test_a_singular_system_is_left_to_lapack():
    matrices = np.stack([np.eye(3), np.ones((3, 3))])
    check(solve_each, matrices, np.ones(3), raises=np.linalg.LinAlgError)
