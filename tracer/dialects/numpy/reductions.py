"""Reductions and scans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.ops import Op
from framefuse.tracer.dialects.numpy import layout, ufuncs, views
from framefuse.tracer.dialects.numpy.broadcasting import (
    as_element,
    choose,
    deliver,
    elementwise,
    fit,
    writable,
)
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT64,
    DType,
    Namespace,
    Shape,
    Term,
)

ABSENT: Any = np._NoValue  # type: ignore[attr-defined]

COMMUTATIVE = (
    *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin),
    *(np.logical_and, np.logical_or, np.logical_xor),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)
# As commutative, but the identity changes a lone element, as `hypot(0, -1)` does.
NORMALISING = (np.hypot, np.gcd, np.logaddexp, np.logaddexp2)
_ON_BOOLEANS: dict[np.ufunc, np.ufunc] = {
    np.add: np.logical_or,
    np.maximum: np.logical_or,
    np.multiply: np.logical_and,
    np.minimum: np.logical_and,
}


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: Any) -> Shape:
    if keepdims is not ABSENT and keepdims:
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def reduction_axes(xp: Namespace, axis: Any, ndim: int) -> tuple[int, ...]:
    if type(axis) in (list, range):
        raise WouldRaise("axes must be a tuple")
    return tuple(sorted(xp.axes(axis, ndim)))


def combiner(ufunc: np.ufunc, dtype: DType) -> Op:
    name = (_ON_BOOLEANS.get(ufunc, ufunc) if dtype == BOOL else ufunc).__name__
    op = ufuncs.primitive(name)
    if op is None or (op.name == "power" and dtype.kind == "i"):  # whose exponents need a check
        raise NoRule("not one primitive")
    return op


def accumulator(xp: Namespace, ufunc: np.ufunc, x: Term, dtype: Any, out: Any) -> DType:
    if dtype is None and out is not None and writable(out).dtype != x.dtype:
        dtype = out.dtype if np.can_cast(x.dtype, out.dtype) else None
    signature = (None if dtype is None else xp.dtype(dtype), None, None)
    try:
        loop = ufunc.resolve_dtypes(
            (None, x.dtype, None), signature=signature, casting="unsafe", reduction=True
        )
    except TypeError as error:
        raise NoRule(str(error)) from None
    if len(set(loop)) > 1:
        raise NoRule("operands of two dtypes")
    return xp.dtype(loop[0])


def refuse_reversed(xp: Namespace, out: Any) -> None:
    """NumPy 2.0 starts a reduction with no identity at the wrong end of such an `out`."""
    for stride in writable(out).strides if out is not None else ():
        xp.assume(sizes.at_most(0, stride))


def _are_one_row(x: Term, axes: Sequence[int], order: layout.Order) -> bool:
    """Whether one of NumPy's inner loops runs through all of these axes."""
    moving = [axis for axis in order if x.shape[axis] != 1]
    fastest = moving[len(moving) - len({*moving} & {*axes}) :]
    return {*fastest} <= {*axes} and all(
        x.strides[outer] == x.strides[inner] * x.shape[inner]
        for outer, inner in itertools.pairwise(fastest)
    )


def reduce(
    ufunc: np.ufunc,
    xp: Namespace,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Term:
    x = xp.strong(array)
    axes = reduction_axes(xp, axis, x.ndim)
    dtype = accumulator(xp, ufunc, x, dtype, out)
    combine = combiner(ufunc, dtype)
    if ufunc in NORMALISING and (not axes or dtype == FLOAT16):
        raise NoRule("nothing to combine, or rounding that depends on the order")
    if ufunc in (np.maximum, np.minimum, np.fmax, np.fmin) and dtype.kind == "c":
        raise NoRule("which of several complex NaNs is picked depends on the order")
    shape = reduced_shape(x.shape, axes, keepdims)
    order = layout.iteration_order([x], x.ndim)
    is_masked = where is not True and where is not ABSENT
    is_widened = dtype == FLOAT16 and ufunc in (np.add, np.multiply)
    if is_widened and xp.library == "numpy" and (is_masked or not _are_one_row(x, axes, order)):
        raise NoRule("NumPy rounds to float16 after each row")
    if len(shape) < x.ndim:
        order = layout.without_axes(order, axes)
    start = None if initial is ABSENT else as_element(xp.term(initial), dtype)
    if start is not None and start.ndim:
        raise NoRule("`initial` is not a scalar")

    x = x.to(dtype)
    if is_masked:
        if ufunc.identity is None and start is None:
            raise WouldRaise("`where` needs an initial value")
        neutral = start if ufunc.identity is None else np.array(ufunc.identity).astype(dtype)[()]
        x = choose(xp, fit(ufuncs.mask_argument(xp, where), x.shape), x, neutral)
    if ufunc.identity is None:
        refuse_reversed(xp, out)
        nonempty = sizes.less(0, sizes.product(x.shape[k] for k in axes))
        (xp.require if start is None else xp.assume)(nonempty)
    if is_widened:
        x = x.to(FLOAT32)  # as NumPy's inner loops do

    if axes:
        result = xp.new(
            ops.REDUCE, x, dtype=x.dtype, shape=shape, order=order, combine=combine, axes=axes
        )
    else:
        result = xp.new(ops.CAST, x, dtype=x.dtype, shape=shape, order=order)
        if ufunc is np.add and x.dtype.kind in "fc":
            result = result + 0  # the sum of -0.0 alone is 0.0
    if start is not None:
        result = elementwise(combine, x.dtype, start.to(x.dtype), result)
    return deliver(result.to(dtype), out)


def _with_dtype(ufunc: np.ufunc) -> Any:
    def rule(
        xp: Namespace,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Term:
        return reduce(ufunc, xp, a, axis, dtype, out, keepdims, initial, where)

    return rule


def _extremum(ufunc: np.ufunc) -> Any:
    def rule(
        xp: Namespace,
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Term:
        return reduce(ufunc, xp, a, axis, None, out, keepdims, initial, where)

    return rule


def _quantifier(ufunc: np.ufunc) -> Any:
    def rule(
        xp: Namespace,
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        *,
        where: Any = True,
    ) -> Term:
        return reduce(ufunc, xp, a, axis, BOOL, out, keepdims, where=where)

    return rule


expands("sum", "ndarray.sum")(_with_dtype(np.add))
expands("prod", "ndarray.prod")(_with_dtype(np.multiply))
expands("max", "amax", "ndarray.max")(_extremum(np.maximum))
expands("min", "amin", "ndarray.min")(_extremum(np.minimum))
expands("any", "ndarray.any")(_quantifier(np.logical_or))
expands("all", "ndarray.all")(_quantifier(np.logical_and))


def _arg_extremum(
    combine: Op, xp: Namespace, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Term:
    x = xp.ndarray(a)
    if not x.ndim:
        raise NoRule("no axes")
    axes = tuple(range(x.ndim)) if axis is None else (xp.axis(axis, x.ndim),)
    xp.require(sizes.less(0, sizes.product(x.shape[k] for k in axes)))
    shape = reduced_shape(x.shape, axes, keepdims)
    return deliver(
        xp.new(ops.ARG_REDUCE, x, dtype=INT64, shape=shape, combine=combine, axes=axes), out
    )


expands("argmax", "ndarray.argmax")(functools.partial(_arg_extremum, ops.OPS["maximum"]))
expands("argmin", "ndarray.argmin")(functools.partial(_arg_extremum, ops.OPS["minimum"]))


def accumulate(
    ufunc: np.ufunc, xp: Namespace, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Term:
    x = xp.ndarray(array)
    axis = xp.axis(axis, x.ndim)
    dtype = accumulator(xp, ufunc, x, dtype, out)
    order = layout.iteration_order([x], x.ndim)
    options: dict[str, Any] = {"combine": combiner(ufunc, dtype), "axis": axis}
    # A complex one times infinity has a NaN in it, so that is no identity.
    if ufunc not in COMMUTATIVE or (ufunc is np.multiply and dtype.kind == "c"):
        options["from_first"] = True
    return deliver(
        xp.new(ops.SCAN, x.to(dtype), dtype=dtype, shape=x.shape, order=order, **options), out
    )


def _cumulative(
    ufunc: np.ufunc, xp: Namespace, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Term:
    x = xp.strong(a)
    if axis is None:
        x, axis = views.flat(x), 0
    return accumulate(ufunc, xp, x, axis, dtype, out)


expands("cumsum", "ndarray.cumsum")(functools.partial(_cumulative, np.add))
expands("cumprod", "ndarray.cumprod")(functools.partial(_cumulative, np.multiply))


def _cumulative_standard(
    ufunc: np.ufunc,
    xp: Namespace,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: Any = False,
) -> Term:
    if axis is None and xp.ndim(x) != 1:
        raise NoRule("no axis")
    totals = _cumulative(ufunc, xp, x, axis, dtype)
    if not include_initial:
        return totals
    axis = 0 if axis is None else xp.axis(axis, totals.ndim)
    start = xp.full_like(totals, ufunc.identity, shape=reduced_shape(totals.shape, [axis], True))
    return xp.concatenate([start, totals], axis)


expands("cumulative_sum")(functools.partial(_cumulative_standard, np.add))
expands("cumulative_prod")(functools.partial(_cumulative_standard, np.multiply))
