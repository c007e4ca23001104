"""Broadcasting, and the writing of a result into an existing array."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.ops import Op
from framefuse.graph.sizes import AXES, Expr, Size
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.terms import (
    BOOL,
    FLOAT64,
    DType,
    Namespace,
    Shape,
    Term,
    limits,
)


def broadcast_shapes(xp: Namespace, *shapes: Sequence[Size]) -> Shape:
    longest = max(shapes, key=len)
    if all(not shape or shape == longest for shape in shapes):
        return tuple(longest)
    ndim = len(longest)
    result: list[Size] = [1] * ndim
    for shape in shapes:
        for axis, length in enumerate(shape, ndim - len(shape)):
            result[axis] = _broadcast_length(xp, result[axis], length)
    return tuple(result)


def _broadcast_length(xp: Namespace, a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if xp.same(a, b, expect=True):
        return a if isinstance(b, Expr) else b
    if xp.same(a, 1, expect=True):
        return b
    xp.match(b, 1)
    return a


def fit(x: Term, shape: Sequence[Size]) -> Term:
    """`x` with a literal 1 on each axis that it is stretched along to reach `shape`."""
    if x.ndim > len(shape):
        raise WouldRaise("too many axes to broadcast")
    lengths = [
        own if own == 1 or x.xp.same(own, wanted, expect=True) else x.xp.match(own, 1)
        for own, wanted in zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    ]
    return x if tuple(lengths) == x.shape else x.view(lengths, AXES[: x.ndim])


def align(terms: Sequence[Term], *also: Sequence[Size]) -> tuple[Shape, Sequence[Term]]:
    """The shape that the terms broadcast to, and the terms ready for a primitive."""
    shape = broadcast_shapes(terms[0].xp, *(x.shape for x in terms), *also)
    return shape, [_pin_ones(x, shape) for x in terms]


def _pin_ones(x: Term, shape: Shape) -> Term:
    wanted = shape[len(shape) - x.ndim :]
    if x.shape == wanted:
        return x
    lengths = tuple(
        1 if own != full and x.xp.builder.decide(sizes.equal(own, full)) is False else own
        for own, full in zip(x.shape, wanted, strict=True)
    )
    return x if lengths == x.shape else x.view(lengths, AXES[: x.ndim])


def stretch(x: Term, shape: Sequence[Size], *, writeable: bool = False) -> Term:
    """A view of `x` with exactly that shape."""
    x = fit(x, shape)
    first = len(shape) - x.ndim
    index = [0 if length == 1 else AXES[axis] for axis, length in enumerate(x.shape, first)]
    return x.view(shape, index, writeable=writeable)


def elementwise(op: Op, dtype: DType, *operands: Term, **options: Any) -> Term:
    """A primitive on operands that already have its dtypes."""
    if op.ufunc is not None and not options and all(x.is_constant for x in operands):
        under: Any = "raise" if operands[0].xp.builder.float_errors_raise else "ignore"
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise", under=under):
            return Term(operands[0].xp, op.ufunc(*(x.operand for x in operands)))
    shape, aligned = align(operands)
    order = layout.iteration_order(aligned, len(shape))
    return operands[0].xp.new(op, *aligned, dtype=dtype, shape=shape, order=order, **options)


def choose(xp: Namespace, condition: Any, x: Any, y: Any) -> Term:
    """As `where`, but scalars give a scalar."""
    shape, (mask, x, y) = align([xp.term(item) for item in (condition, x, y)])
    dtype = xp.common_dtype(x, y)
    order = layout.iteration_order([mask, x, y], len(shape))
    operands = mask.to(BOOL), x.to(dtype), y.to(dtype)
    return xp.new(ops.WHERE, *operands, dtype=dtype, shape=shape, order=order)


def writable(target: Any) -> Term:
    if not isinstance(target, Term) or not target.is_array:
        raise NoRule("the target is not an array")
    if not target.writeable:
        raise WouldRaise("the target is read-only")
    if layout.may_overlap_itself(target):
        raise NoRule("what is left in the target depends on NumPy's order and buffers")
    return target


def check_cast(source: DType, target: DType, casting: Any) -> None:
    if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
        raise NoRule("an unusual casting rule")
    if not np.can_cast(source, target, casting):
        raise WouldRaise(f"cannot cast {source} to {target}")


def deliver(result: Term, out: Any) -> Term:
    """The result, or `out` holding it. Only the plain case of a function's `out=` is handled."""
    if out is None:
        return result
    if writable(out).dtype != result.dtype or out.ndim != result.ndim:
        raise NoRule("`out` differs from the result")
    for own, wanted in zip(result.shape, out.shape, strict=True):
        result.xp.assume(sizes.equal(own, wanted))
    result.xp.emit(ops.ASSIGN, out, result.to(out.dtype))
    return out


def as_element(x: Term, dtype: DType) -> Term:
    """A scalar converted as by `a[0] = x`, which raises on some numbers that a cast would wrap."""
    exact = x.cls is int or np.can_cast(x.dtype, dtype)
    if x.is_array or dtype.kind not in "iu" or exact or x.dtype.kind == "c":
        return x.to(dtype)
    if dtype.kind == "u" and not x.is_weak:
        return x.to(dtype)
    low, high = limits(dtype)
    if x.is_constant:
        if not low <= np.asarray(x.operand).item() <= high:
            raise NoRule("a number that does not fit")
    elif x.dtype.kind == "f":
        wide = x.to(FLOAT64)
        x.xp.assume((wide > float(low - 1)) & (wide < float(high + 1)))
    else:
        x.xp.assume(x <= high if x.dtype.kind == "u" else (x >= low) & (x <= high))
    return x.to(dtype)


def assigned(xp: Namespace, value: Any, dtype: DType, shape: Sequence[Size]) -> Term:
    """The right side of an assignment to a selection of that shape."""
    x = xp.array(value, dtype) if type(value) in (list, tuple) else xp.term(value)
    extra = x.ndim - len(shape)
    if extra > 0:
        if type(value) in (list, tuple):
            raise NoRule("a sequence deeper than its target")
        for length in x.shape[:extra]:
            xp.match(length, 1)
        x = x.view(x.shape[extra:], [*[0] * extra, *AXES[: len(shape)]])
    return fit(as_element(x, dtype), shape)
