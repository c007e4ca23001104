"""Matrix products and their kin."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.types import PYTHON_SCALARS
from framefuse.tracer.dialects.numpy import layout, views
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes, deliver, fit
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import (
    FLOAT16,
    FLOAT64,
    INT64,
    NUMPY_VERSION,
    Namespace,
    Term,
)
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_DEGREE = 32  # of a power or a polynomial that is written out


def _product(a: Term, b: Term, *, keep_order: bool) -> Term:
    xp, dtype = a.xp, np.promote_types(a.dtype, b.dtype)
    if not a.ndim or not b.ndim:
        raise WouldRaise("a scalar in a matrix product")
    xp.match(a.shape[-1], b.shape[-2 if b.ndim > 1 else 0])
    batch = broadcast_shapes(xp, a.shape[:-2], b.shape[:-2])
    a, b = (fit(x, (*batch, *x.shape[-2:])) for x in (a, b))
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    order = None
    if keep_order and len(batch) > 1:
        corners = [layout.leading_axes(x, x.ndim - 2) for x in (a, b) if x.ndim > 2]
        order = [*layout.iteration_order(corners, len(batch)), *range(len(batch), len(shape))]
    return xp.new(ops.MATMUL, a.to(dtype), b.to(dtype), dtype=dtype, shape=shape, order=order)


@expands("matmul", "linalg.matmul")
def matmul(xp: Namespace, a: Any, b: Any, /, out: Any = None) -> Term:
    return deliver(_product(xp.term(a), xp.term(b), keep_order=True), out)


@expands("dot", "ndarray.dot")
def dot(xp: Namespace, a: Any, b: Any, out: Any = None) -> Term:
    a, b = xp.strong(a), xp.strong(b)
    if not a.ndim and not b.ndim and out is None:
        return a * b
    is_deprecated = a.ndim > 1 and NUMPY_VERSION >= (2, 6)
    if a.ndim and b.ndim > 2 and out is None and not is_deprecated:
        return tensordot(xp, a, b, (-1, -2))
    if not a.ndim or not b.ndim or b.ndim > 2 or (out is not None and not _is_plain(out)):
        raise NoRule("not a matrix product")
    return deliver(_product(a, b, keep_order=False), out)


def _is_plain(out: Any) -> bool:
    return isinstance(out, Term) and layout.is_dense(out)


def _conjugated(x: Term) -> Term:
    return x.xp.conjugate(x) if x.dtype.kind == "c" else x


def _summed_product(a: Term, b: Term, axis: Any) -> Term:
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype == FLOAT16:
        raise NoRule("NumPy multiplies these in float32")
    return a.xp.sum(a * b, axis, dtype)


@expands("vdot")
def vdot(xp: Namespace, a: Any, b: Any, /) -> Term:
    a, b, xp.silent = _conjugated(xp.strong(a)), xp.strong(b), True
    if a.ndim > 1 and a.shape == b.shape:
        return _summed_product(a, b, None)
    return views.flat(a) @ views.flat(b)


@expands("vecdot", "linalg.vecdot")
def vecdot(xp: Namespace, a: Any, b: Any, /, *, axis: Any = -1) -> Term:
    a, b = (xp.moveaxis(x, axis, -1) for x in (a, b))
    xp.match(a.shape[-1], b.shape[-1])
    return _summed_product(_conjugated(a), b, -1)


def _batched(xp: Namespace, matrices: Any, vectors: Any, axis: int) -> Term:
    """Matrices times vectors, summed along that axis of the matrices."""
    a, b = xp.ndarray(matrices), xp.ndarray(vectors)
    if a.ndim < 2 or not b.ndim or not (layout.is_dense(a) and layout.is_dense(b)):
        raise NoRule("not dense matrices and vectors")
    if b.ndim == 1:
        return a @ b if axis == -1 else _conjugated(b) @ a
    xp.match(a.shape[axis], b.shape[-1])
    return _summed_product(a, b[..., None, :] if axis == -1 else _conjugated(b)[..., None], axis)


expands("matvec")(lambda xp, a, b, /: _batched(xp, a, b, -1))
expands("vecmat")(lambda xp, a, b, /: _batched(xp, b, a, -2))


@expands("inner")
def inner(xp: Namespace, a: Any, b: Any, /) -> Term:
    b = xp.strong(b)
    if b.ndim > 2:
        return tensordot(xp, a, b, (-1, -1))
    return dot(xp, a, xp.transpose(b) if b.ndim == 2 else b)


@expands("outer")
def outer(xp: Namespace, a: Any, b: Any, out: Any = None) -> Term:
    a, b = (views.flat(xp.strong(x)) for x in (a, b))
    return xp.multiply(a.spread([0], 2), b, out)


@expands("linalg.outer")
def outer_of_vectors(xp: Namespace, a: Any, b: Any, /) -> Term:
    if (xp.ndim(a), xp.ndim(b)) != (1, 1):
        raise WouldRaise("not vectors")
    return outer(xp, a, b)


@expands("kron")
def kron(xp: Namespace, a: Any, b: Any) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if not a.ndim or not b.ndim:
        raise NoRule("no axes")
    a, b = (xp.array(x, copy=None, ndmin=max(a.ndim, b.ndim)) for x in (a, b))
    ndim = 2 * a.ndim
    blocks = a.spread(range(0, ndim, 2), ndim) * b.spread(range(1, ndim, 2), ndim)
    return xp.reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@expands("cross", "linalg.cross")
def cross(xp: Namespace, a: Any, b: Any) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if not a.ndim or not b.ndim or not all(xp.same(x.shape[-1], 3, expect=True) for x in (a, b)):
        raise NoRule("not vectors in space")

    def component(i: int, j: int) -> Term:
        return a[..., i : i + 1] * b[..., j : j + 1] - a[..., j : j + 1] * b[..., i : i + 1]

    result = xp.concatenate([component(1, 2), component(2, 0), component(0, 1)], -1)
    return arranged(result, range(result.ndim))


@expands("tensordot", "linalg.tensordot")
def tensordot(xp: Namespace, a: Any, b: Any, axes: Any = 2) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if type(axes) not in (tuple, list):
        count = xp.static(axes)
        axes = (range(-count, 0), range(count))
    if len(axes) != 2 or None in axes:
        raise WouldRaise("not a pair of lists of axes")
    left, right = xp.axes(axes[0], a.ndim), xp.axes(axes[1], b.ndim)
    if len(left) != len(right):
        raise WouldRaise("axes differ in number")
    for i, j in zip(left, right, strict=True):
        xp.match(a.shape[i], b.shape[j])
    rows = [k for k in range(a.ndim) if k not in left]
    columns = [k for k in range(b.ndim) if k not in right]
    product = grouped(a, rows, left) @ grouped(b, right, columns)
    return xp.reshape(product, [*(a.shape[k] for k in rows), *(b.shape[k] for k in columns)])


def grouped(x: Term, *groups: Sequence[int]) -> Term:
    """With each group of axes merged into one."""
    shape = [sizes.product(x.shape[k] for k in group) for group in groups]
    x = x.permute([k for group in groups for k in group])
    # A check on a length or a stride from the data could fail, and a copy is never wrong.
    from_data = any(sizes.hint(n) is None for n in (*x.shape, *x.strides))
    if from_data and layout.reshaped_strides(x, shape, asks=False) is None:
        x = x.copy()
    return x.xp.reshape(x, shape)


@expands("linalg.matrix_power")
def matrix_power(xp: Namespace, a: Any, n: Any) -> Term:
    x = xp.ndarray(a)
    if x.ndim != 2 or type(n) is not int or not 1 < n <= _MAX_DEGREE:
        raise NoRule("not a small constant power of one matrix")
    xp.match(*x.shape)
    if n == 3:
        return x @ x @ x
    squares = itertools.accumulate(range(n.bit_length() - 1), lambda z, _: z @ z, initial=x)
    return functools.reduce(operator.matmul, (z for k, z in enumerate(squares) if n >> k & 1))


@expands("linalg.multi_dot")
def multi_dot(xp: Namespace, arrays: Any) -> Term:
    if type(arrays) not in (list, tuple) or [xp.ndim(x) for x in arrays] != [2, 2, 2]:
        raise NoRule("not three matrices")
    a, b, c = map(xp.ndarray, arrays)
    (i, j), (k, m) = a.shape, c.shape
    if len({x.dtype for x in (a, b, c)}) > 1 or a.dtype == FLOAT16:
        raise NoRule("the order of the products would show")
    is_left_cheaper = sizes.estimate(i * k * (j + m)) < sizes.estimate(j * m * (i + k))
    return a @ b @ c if is_left_cheaper else a @ (b @ c)


def _coefficients(xp: Namespace, given: Any) -> list[Term]:
    p = xp.ndarray(given)
    if p.ndim != 1 or not isinstance(p.shape[0], int) or not 0 < p.shape[0] <= _MAX_DEGREE:
        raise NoRule("a polynomial of high or unknown degree")
    return [p[k] for k in range(p.shape[0])]


@expands("polyval")
def polyval(xp: Namespace, p: Any, x: Any) -> Term:
    coefficients, x = _coefficients(xp, p), xp.strong(x)
    return functools.reduce(lambda total, c: total * x + c, coefficients, xp.zeros_like(x))


@expands("polynomial.polynomial.polyval")
def rising_polyval(xp: Namespace, x: Any, c: Any) -> Term:
    x, (*lower, top) = xp.term(x), _coefficients(xp, c)
    if top.dtype.kind in "biu":
        *lower, top = (each.to(FLOAT64) for each in (*lower, top))
    if x.cls in PYTHON_SCALARS or (x.is_array and not x.ndim):
        raise NoRule("Python's own arithmetic, or no axes")
    return functools.reduce(lambda total, c: c + total * x, reversed(lower), top + x * 0)


@expands("vander")
def vander(xp: Namespace, x: Any, N: Any = None, increasing: Any = False) -> Term:
    x = xp.ndarray(x)
    if x.ndim != 1 or type(N) is not int or not 1 < N <= _MAX_DEGREE:
        raise NoRule("not a few powers of a vector")
    x = x.to(np.promote_types(x.dtype, INT64))
    powers = [xp.ones_like(x), *itertools.accumulate([x] * (N - 1), operator.mul)]
    return arranged(xp.stack(powers if increasing else powers[::-1], 1), range(2))
