"""Linear systems so small that calling LAPACK costs far more than solving them.

The elimination is LAPACK's, with partial pivoting, so results agree to rounding. A system close
enough to singular for rounding to show is left to LAPACK.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_ORDER = 4
_MIN_PIVOT = 1e-4  # relative to the largest entry of its column

Rows = list[list[Term]]


def _entries(x: Term) -> Rows:
    """Numbers, or for a stack of matrices arrays with that entry of each."""
    xp, small = x.xp, all(length in range(1, _MAX_ORDER + 1) for length in x.shape[-2:])
    if x.ndim < 2 or not small or x.dtype.char not in "dl" or xp.library != "numpy":
        raise NoRule("not a small matrix of doubles")
    if x.ndim > 2 and not layout.is_dense(x):
        raise NoRule("the layout is the iterator's choice")
    height, width = map(xp.static, x.shape[-2:])
    stack = [slice(None)] * (x.ndim - 2)
    return [[x[(*stack, i, j)].to(FLOAT64) for j in range(width)] for i in range(height)]


def _eliminate(xp: Namespace, matrix: Rows, right: Sequence[Sequence[Term]]) -> tuple[Rows, Term]:
    """The rows with the matrix made triangular, and its determinant."""
    order, xp.silent = len(matrix), True
    if not order == len(matrix[0]) == len(right):
        raise NoRule("not a square system")
    scales = [functools.reduce(xp.maximum, map(abs, column)) for column in zip(*matrix)]
    rows = [[*left, *rest] for left, rest in zip(matrix, right, strict=True)]
    determinant, are_sound = xp.strong(1.0), []
    for k in range(order):
        for other in range(k + 1, order):
            larger = abs(rows[other][k]) > abs(rows[k][k])
            pairs = list(zip(rows[k][k:], rows[other][k:], strict=True))
            rows[k][k:] = [choose(xp, larger, b, a) for a, b in pairs]
            rows[other][k:] = [choose(xp, larger, a, b) for a, b in pairs]
            determinant = choose(xp, larger, -determinant, determinant)
        # Within these bounds the product of the pivots cannot overflow.
        are_sound.append((abs(rows[k][k]) > _MIN_PIVOT * scales[k] + 1e-70) & (scales[k] < 1e70))
        rows[k][k] = choose(xp, are_sound[-1], rows[k][k], 1)  # so that nothing warns meanwhile
        determinant = determinant * rows[k][k]
        for row in rows[k + 1 :]:
            factor = row[k] / rows[k][k]
            row[k + 1 :] = [a - factor * b for a, b in zip(row[k + 1 :], rows[k][k + 1 :])]
    xp.assume(functools.reduce(operator.and_, are_sound))
    return rows, determinant


def _solve(xp: Namespace, matrix: Rows, right: Sequence[Sequence[Term]]) -> Rows:
    order, (rows, _) = len(matrix), _eliminate(xp, matrix, right)
    solution: Rows = []
    for k in reversed(range(order)):
        remainder = rows[k][order:]
        for coefficient, known in zip(rows[k][k + 1 : order], solution, strict=True):
            remainder = [a - coefficient * b for a, b in zip(remainder, known, strict=True)]
        solution.insert(0, [a / rows[k][k] for a in remainder])
    return solution


def _assembled(xp: Namespace, rows: Rows, shape: Sequence[int]) -> Term:
    entries = [entry for row in rows for entry in row]
    if not entries[0].ndim:
        return xp.array(rows if len(shape) == 2 else entries)
    stacked = arranged(xp.stack(entries, -1), range(entries[0].ndim + 1))
    return xp.reshape(stacked, [*entries[0].shape, *shape])


@expands("linalg.inv")
def inv(xp: Namespace, a: Any) -> Term:
    matrix = _entries(xp.ndarray(a))
    identity = [[xp.strong(float(i == j)) for j in range(len(matrix))] for i in range(len(matrix))]
    return _assembled(xp, _solve(xp, matrix, identity), [len(matrix)] * 2)


@expands("linalg.solve")
def solve(xp: Namespace, a: Any, b: Any) -> Term:
    matrix, right = _entries(xp.ndarray(a)), xp.ndarray(b)
    solution = _solve(xp, matrix, _entries(right[:, None] if right.ndim == 1 else right))
    return _assembled(xp, solution, [len(solution), len(solution[0])][: right.ndim])


@expands("linalg.det")
def det(xp: Namespace, a: Any) -> Term:
    if xp.ndim(a) < 3:
        raise NoRule("one matrix, whose determinant is often wanted because it may be singular")
    matrix = _entries(xp.ndarray(a))
    return _eliminate(xp, matrix, [()] * len(matrix))[1]
