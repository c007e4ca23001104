"""Means, variances, norms and the reductions that skip NaN, written with plain reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.tracer.dialects.numpy import views
from framefuse.tracer.dialects.numpy.broadcasting import choose, deliver, fit, stretch
from framefuse.tracer.dialects.numpy.reductions import (
    ABSENT,
    reduce,
    reduced_shape,
    reduction_axes,
    refuse_reversed,
)
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS, expands
from framefuse.tracer.dialects.numpy.terms import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Namespace,
    Term,
)
from framefuse.tracer.dialects.numpy.ufuncs import mask_argument


def _count(xp: Namespace, x: Term, axis: Any, keepdims: Any, where: Any, above: int = 0) -> Term:
    """How many elements are reduced. NumPy warns unless that is more than `above`."""
    if where is True or where is ABSENT:
        count = sizes.product(x.shape[k] for k in reduction_axes(xp, axis, x.ndim))
        xp.assume(sizes.less(above, count))
        return xp.term(count)
    counts = xp.sum(stretch(mask_argument(xp, where), x.shape), axis, keepdims=keepdims)
    xp.assume(counts > above)
    return xp.maximum(counts, above + 1)  # work fused with a failing check must not warn


def _divide(total: Term, count: Term) -> Term:
    if total.dtype.kind not in "fc":
        raise NoRule("a mean in an integer dtype")
    working = FLOAT32 if total.dtype == FLOAT16 else total.dtype
    return (total.to(working) / count.to(working)).to(total.dtype)


def _inexact(x: Term) -> Term:
    return x if x.dtype.kind in "fc" else x.to(FLOAT64)


def _squared_magnitude(x: Term) -> Term:
    if x.dtype.kind != "c":
        return x * x
    return x.xp.square(views.part(x, "real")) + x.xp.square(views.part(x, "imag"))


@expands("mean", "ndarray.mean")
def mean(
    xp: Namespace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Term:
    x = xp.strong(a)
    result = xp.dtype(dtype, x.dtype if x.dtype.kind in "fc" else FLOAT64)
    working = FLOAT32 if dtype is None and result == FLOAT16 else result
    count = _count(xp, x, axis, keepdims, where)
    total = xp.sum(x, axis, working, keepdims=keepdims, where=where)
    return deliver(_divide(total, count).to(result), out)


@expands("var", "ndarray.var")
def var(
    xp: Namespace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = ABSENT,
) -> Term:
    x, ddof = xp.strong(a), xp.static(ddof)
    if correction is not ABSENT:
        if ddof:
            raise NoRule("two names for one number")
        ddof = xp.static(correction)
    count = _count(xp, x, axis, keepdims, where, max(ddof, 0))
    x = _inexact(x) if dtype is None else x
    centre = mean(xp, x, axis, dtype or x.dtype, keepdims=True, where=where)
    squares = xp.sum(_squared_magnitude(x - centre), axis, dtype, keepdims=keepdims, where=where)
    return deliver(_divide(squares, count - ddof if ddof else count), out)


def _deviation(variance: Any) -> Any:
    def rule(
        xp: Namespace,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        **options: Any,
    ) -> Term:
        return deliver(xp.sqrt(variance(xp, a, axis, dtype, None, ddof, keepdims, **options)), out)

    return rule


expands("std", "ndarray.std")(_deviation(var))


@expands("ptp")
def ptp(xp: Namespace, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Term:
    x = xp.strong(a)
    return deliver(xp.max(x, axis, keepdims=keepdims) - xp.min(x, axis, keepdims=keepdims), out)


@expands("minmax")
def minmax(xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> tuple[Term, Term]:
    return xp.min(a, axis, keepdims=keepdims), xp.max(a, axis, keepdims=keepdims)


@expands("average")
def average(
    xp: Namespace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Term:
    if weights is None:
        return mean(xp, a, axis, keepdims=keepdims)
    x, weights = xp.ndarray(a), xp.ndarray(weights)
    axes = range(x.ndim) if weights.ndim == x.ndim else xp.axes(axis, x.ndim)
    if len(axes) != weights.ndim or (weights.ndim not in (1, x.ndim)):
        raise NoRule("weights along several axes")
    for k, length in zip(axes, weights.shape, strict=True):
        xp.assume(sizes.equal(x.shape[k], length))
    dtype = np.promote_types(_inexact(x).dtype, weights.dtype)
    weights = xp.expand_dims(weights, [k for k in range(x.ndim) if k not in axes]).to(dtype)
    scale = xp.sum(weights, axis, keepdims=keepdims)
    xp.assume(xp.not_equal(scale, 0))
    return xp.sum(x.to(dtype) * weights, axis, keepdims=keepdims) / scale


def _variables(xp: Namespace, table: Any, rowvar: Any) -> Term:
    """With a row for each variable."""
    x = xp.ndarray(table)
    if x.ndim not in (1, 2) or x.dtype.kind == "c":
        raise NoRule("not a real table")
    if x.ndim == 1 or rowvar:
        return xp.atleast_2d(x.to(FLOAT64))
    xp.assume(sizes.less(1, x.shape[0]))  # versions of NumPy differ on a single row
    return xp.transpose(x.to(FLOAT64))


@expands("cov")
def cov(
    xp: Namespace, m: Any, y: Any = None, *, rowvar: Any = True, bias: Any = False, ddof: Any = None
) -> Term:
    x = _variables(xp, m, rowvar)
    if y is not None:
        x = xp.concatenate([x, _variables(xp, y, rowvar)])
    freedom = x.shape[1] - (xp.static(ddof) if ddof is not None else 0 if bias else 1)
    xp.assume(sizes.less(0, freedom))
    xp.assume(sizes.less(1, x.shape[0]))  # or the result loses its axes
    centred = x - mean(xp, x, 1, keepdims=True)
    return (centred @ xp.transpose(centred)) * xp.divide(1, freedom)


@expands("corrcoef")
def corrcoef(xp: Namespace, x: Any, y: Any = None, *, rowvar: Any = True) -> Term:
    covariance = cov(xp, x, y, rowvar=rowvar)
    deviation = xp.sqrt(xp.diagonal(covariance))
    return xp.clip(covariance / deviation[:, None] / deviation, -1, 1)


@expands("count_nonzero")
def count_nonzero(xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Term:
    count = xp.sum(xp.strong(a).to(BOOL), axis, INT64, keepdims=keepdims)
    as_int = axis is None and not keepdims and type(np.count_nonzero(0)) is int
    return xp.python(count, int) if as_int and xp.library == "numpy" else count


@expands("trace", "ndarray.trace")
def trace(
    xp: Namespace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None
) -> Term:
    return xp.sum(xp.diagonal(a, offset, axis1, axis2), -1, dtype)


@expands("linalg.trace")
def batched_trace(xp: Namespace, x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Term:
    return trace(xp, x, offset, -2, -1, dtype)


@expands("trapezoid")
def trapezoid(xp: Namespace, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Term:
    y = xp.ndarray(y)
    axis = xp.axis(axis, y.ndim)
    if x is not None:
        x = xp.ndarray(x)
        dx = xp.diff(x).spread([axis], y.ndim) if x.ndim == 1 else xp.diff(x, axis=axis)
    pairs = y.along(axis, slice(1, None)) + y.along(axis, slice(-1))
    return xp.sum(xp.multiply(dx, pairs) / 2.0, axis)


@expands("linalg.norm")
def norm(xp: Namespace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Term:
    x = _inexact(xp.ndarray(x))
    axes = xp.axes(axis, x.ndim)
    if isinstance(ord, Term):
        ord = xp.static(ord)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise WouldRaise("not a vector or a matrix")
    if ord is None or ord == (2 if len(axes) == 1 else "fro"):
        return xp.sqrt(xp.sum(_squared_magnitude(x), axes, keepdims=keepdims))
    extremum = {math.inf: xp.max, -math.inf: xp.min, 1: xp.max, -1: xp.min}.get(ord)
    if extremum is not None and 0 not in x.shape:
        xp.assume(sizes.less(0, x.size))
        if len(axes) == 2:
            sums = xp.sum(abs(x), axes[0 if abs(ord) == 1 else 1], keepdims=True)
            return extremum(sums, axes, keepdims=keepdims)
        if abs(ord) != 1:
            return extremum(abs(x), axes, keepdims=keepdims)
    if len(axes) != 1 or type(ord) not in (int, float) or math.isinf(ord):
        raise NoRule("a norm that needs a decomposition")
    if ord == 0:
        return xp.sum(xp.not_equal(x, 0).to(abs(x).dtype), axes, keepdims=keepdims)
    if ord == 1:
        return xp.sum(abs(x), axes, keepdims=keepdims)
    return xp.power(xp.sum(xp.power(abs(x), ord), axes, keepdims=keepdims), 1 / ord)


@expands("linalg.vector_norm")
def vector_norm(
    xp: Namespace, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Term:
    x = xp.ndarray(x)
    if axis is not None and type(axis) is not tuple:
        return norm(xp, x, ord, axis, keepdims)
    axes = xp.axes(axis, x.ndim)
    kept = [k for k in range(x.ndim) if k not in axes]
    shape = [sizes.product(x.shape[k] for k in axes), *(x.shape[k] for k in kept)]
    result = norm(xp, xp.reshape(x.permute([*axes, *kept]), shape), ord, 0)
    if keepdims and x.ndim:
        return xp.reshape(xp.asarray(result), reduced_shape(x.shape, axes, True))
    return result


@expands("linalg.matrix_norm")
def matrix_norm(xp: Namespace, x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Term:
    return norm(xp, x, ord, (-2, -1), keepdims)


# Reductions that skip NaN. NumPy warns of a slice with nothing else, so that case is left to it.


def _without_nan(xp: Namespace, a: Any, replacement: float) -> Term:
    x = xp.strong(a)
    return choose(xp, xp.isnan(x), replacement, x) if x.dtype.kind in "fc" else x


def _replacing_nan(
    name: str, replacement: int, xp: Namespace, a: Any, *args: Any, **kw: Any
) -> Any:
    return EXPANSIONS[name](xp, _without_nan(xp, a, replacement), *args, **kw)


for _name, _neutral in (("sum", 0), ("prod", 1), ("cumsum", 0), ("cumprod", 1)):
    expands(f"nan{_name}")(functools.partial(_replacing_nan, _name, _neutral))


def _nan_extremum(
    ufunc: np.ufunc,
    xp: Namespace,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Term:
    refuse_reversed(xp, out)
    result = reduce(ufunc, xp, a, axis, None, None, keepdims, initial, where)
    if result.dtype.kind in "fc" and xp.library == "numpy":
        xp.assume(~xp.isnan(result))
    return deliver(result, out)


expands("nanmax")(functools.partial(_nan_extremum, np.fmax))
expands("nanmin")(functools.partial(_nan_extremum, np.fmin))


def _nan_arg_extremum(
    name: str, loser: float, xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Term:
    x = xp.ndarray(a)
    if x.dtype.kind in "fc":
        xp.assume(xp.any(~xp.isnan(x), axis))
    return EXPANSIONS[name](xp, _without_nan(xp, x, loser), axis, keepdims=keepdims)


expands("nanargmax")(functools.partial(_nan_arg_extremum, "argmax", -math.inf))
expands("nanargmin")(functools.partial(_nan_arg_extremum, "argmin", math.inf))


def _present(xp: Namespace, x: Term, where: Any) -> Any:
    if x.dtype == FLOAT16:
        raise NoRule("NumPy sums these in float16")
    if x.dtype.kind not in "fc":
        return where
    return ~xp.isnan(x) if where is True else ~xp.isnan(x) & fit(mask_argument(xp, where), x.shape)


@expands("nanmean")
def nanmean(
    xp: Namespace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Term:
    x = xp.strong(a)
    return mean(xp, x, axis, dtype, out, keepdims, where=_present(xp, x, where))


@expands("nanvar")
def nanvar(
    xp: Namespace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Term:
    x = xp.strong(a)
    if dtype is not None and xp.dtype(dtype) != x.dtype:
        raise NoRule("deviations are taken in the array's own dtype")
    return var(xp, x, axis, None, out, ddof, keepdims, where=_present(xp, x, where))


expands("nanstd")(_deviation(nanvar))
