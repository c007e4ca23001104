"""Linear systems so small that calling LAPACK costs far more than solving them.

The elimination is LAPACK's, with partial pivoting, so results agree to rounding. A system close
enough to singular for rounding to show is left to LAPACK.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, Namespace, Term

_MAX_ORDER = 4
_MIN_PIVOT = 1e-4  # relative to the largest entry of its column

Rows = list[list[Term]]


def _entries(xp: Namespace, matrix: Any) -> Rows:
    x = xp.ndarray(matrix)
    small = all(isinstance(length, int) and 0 < length <= _MAX_ORDER for length in x.shape)
    if x.ndim not in (1, 2) or not small or x.dtype != FLOAT64 or xp.library != "numpy":
        raise NoRule("not a small matrix of doubles")
    x = x if x.ndim == 2 else x[:, None]
    height, width = map(xp.static, x.shape)
    return [[x[i, j] for j in range(width)] for i in range(height)]


def _solve(xp: Namespace, matrix: Rows, right: Sequence[Sequence[Term]]) -> Rows:
    order = len(matrix)
    if not order == len(matrix[0]) == len(right):
        raise NoRule("not a square system")
    scales = [functools.reduce(xp.maximum, map(abs, column)) for column in zip(*matrix)]
    rows = [[*left, *rest] for left, rest in zip(matrix, right, strict=True)]
    for k in range(order):
        for other in range(k + 1, order):
            larger = abs(rows[other][k]) > abs(rows[k][k])
            pairs = list(zip(rows[k][k:], rows[other][k:], strict=True))
            rows[k][k:] = [choose(xp, larger, b, a) for a, b in pairs]
            rows[other][k:] = [choose(xp, larger, a, b) for a, b in pairs]
        xp.assume(abs(rows[k][k]) > _MIN_PIVOT * scales[k])
        for row in rows[k + 1 :]:
            factor = row[k] / rows[k][k]
            row[k + 1 :] = [a - factor * b for a, b in zip(row[k + 1 :], rows[k][k + 1 :])]
    solution: Rows = []
    for k in reversed(range(order)):
        remainder = rows[k][order:]
        for coefficient, known in zip(rows[k][k + 1 : order], solution, strict=True):
            remainder = [a - coefficient * b for a, b in zip(remainder, known, strict=True)]
        solution.insert(0, [a / rows[k][k] for a in remainder])
    return solution


@expands("linalg.inv")
def inv(xp: Namespace, a: Any) -> Term:
    if xp.ndim(a) != 2:
        raise NoRule("not one matrix")
    matrix = _entries(xp, a)
    identity = [[xp.strong(float(i == j)) for j in range(len(matrix))] for i in range(len(matrix))]
    return xp.array(_solve(xp, matrix, identity))


@expands("linalg.solve")
def solve(xp: Namespace, a: Any, b: Any) -> Term:
    if xp.ndim(a) != 2:
        raise NoRule("not one matrix")
    solution = _solve(xp, _entries(xp, a), _entries(xp, b))
    return xp.array(solution if xp.ndim(b) == 2 else [x for (x,) in solution])
