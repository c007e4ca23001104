"""NumPy's rules for the order of axes in memory. An order lists axes from slowest to fastest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import Condition, Expr, Size, Symbol
from framefuse.graph.types import contiguous_strides

if TYPE_CHECKING:
    from framefuse.tracer.dialects.numpy.terms import Namespace, Term

Order = Sequence[int]


def c_order(ndim: int) -> Order:
    return tuple(range(ndim))


def fortran_order(ndim: int) -> Order:
    return tuple(reversed(range(ndim)))


def dense_order(x: Term) -> Order | None:
    """The order in which `x` is dense whatever its symbols are, if there is one."""
    remaining = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    found: list[int] = []
    step: Size = 1
    while remaining:
        axis = next((axis for axis in reversed(remaining) if x.strides[axis] == step), None)
        if axis is None:
            return None
        remaining.remove(axis)
        found.append(axis)
        step *= x.shape[axis]
    return [axis if x.shape[axis] == 1 else found.pop() for axis in range(x.ndim)]


def _plainly_c(x: Term) -> bool:
    return x.ndim < 2 or x.strides == contiguous_strides(x.shape)


def _likely(xp: Namespace, condition: Condition) -> bool:
    holds = xp.builder.decide(condition)
    if holds is None:
        holds = Condition(sizes.estimate(condition.size), condition.relation).truth()
    return bool(holds)


def _slower(x: Term) -> Callable[[int, int], bool]:
    """Tells whether one axis of `x` has a larger stride than another."""
    order = dense_order(x)
    if order is not None:
        return lambda a, b: order.index(a) < order.index(b)

    def magnitude(axis: int) -> Size:
        stride = x.strides[axis]
        if type(stride) is Symbol and stride.hint is None and stride not in x.shape:
            # It varies at run time, as a flip in a loop does. Most arrays have one axis of step 1.
            others = [sizes.hint(other) for other in x.strides if other is not stride]
            if all(step is not None and abs(step) > 1 for step in others):
                return 1
        return stride if _likely(x.xp, sizes.at_most(0, stride)) else -stride

    def slower(a: int, b: int) -> bool:
        difference = magnitude(a) - magnitude(b)
        if isinstance(difference, Expr):  # a tie cannot be told from either side cheaply
            return _likely(x.xp, sizes.at_most(0 if a < b else 1, difference))
        return difference > 0

    return slower


def _insertion_sort(axes: Sequence[int], votes: Callable[[int, int], list[bool]]) -> list[int]:
    """An axis moves ahead of another only if every operand with an opinion says so."""
    order: list[int] = []
    for axis in axes:
        place = len(order)
        for position in reversed(range(len(order))):
            opinions = votes(axis, order[position])
            if not all(opinions):
                break
            if opinions:
                place = position
        order.insert(place, axis)
    return order


def iteration_order(operands: Sequence[Term], ndim: int) -> Order:
    """Order "K" of a ufunc's result, for operands that broadcast to `ndim` axes."""
    if all(map(_plainly_c, operands)) or operands[0].xp.library == "cupy":
        return c_order(ndim)
    voters = [(x, ndim - x.ndim, _slower(x)) for x in operands if x.ndim > 1]

    def moves(x: Term, axis: int) -> bool:
        if axis < 0 or x.shape[axis] == 1:
            return False
        return sizes.hint(x.strides[axis]) != 0 or not x.xp.same(x.strides[axis], 0, expect=True)

    def votes(axis: int, other: int) -> list[bool]:
        return [
            slower(other - missing, axis - missing)
            for x, missing, slower in voters
            if moves(x, axis - missing) and moves(x, other - missing)
        ]

    return _insertion_sort(fortran_order(ndim), votes)[::-1]


def joined_order(operands: Sequence[Term]) -> Order:
    """The order of a concatenation."""
    ndim = operands[0].ndim
    if all(map(_plainly_c, operands)) or operands[0].xp.library == "cupy":
        return c_order(ndim)
    voters = [(x.shape, _slower(x)) for x in operands]

    def votes(axis: int, other: int) -> list[bool]:
        return [slower(axis, other) for shape, slower in voters if shape[axis] != 1 != shape[other]]

    return _insertion_sort(c_order(ndim), votes)


def order_like(x: Term) -> Order:
    """Order "K" of a copy."""
    if _plainly_c(x):
        return c_order(x.ndim)
    slower = _slower(x)
    long = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    ranked = iter(_insertion_sort(long, lambda axis, other: [slower(axis, other)]))
    return [axis if x.shape[axis] == 1 else next(ranked) for axis in range(x.ndim)]


def named_order(name: Any, ndim: int, like: Term | None = None) -> Order:
    """The meaning of an `order=` argument."""
    if name == "A" and like is not None:
        only_fortran = not is_dense(like) and is_dense(like, fortran_order(like.ndim))
        name = "F" if only_fortran else "C"
    if name == "K" and like is not None:
        return order_like(like) if like.ndim == ndim else c_order(ndim)
    if name not in ("C", "F"):
        raise NoRule("an unusual order")
    return c_order(ndim) if name == "C" else fortran_order(ndim)


def without_axes(order: Order, dropped: Sequence[int]) -> Order:
    kept = sorted(set(order).difference(dropped))
    return [kept.index(axis) for axis in order if axis in kept]


class ForeignStride(Symbol):
    """A stride of a view that the library made. Nothing says that it keeps elements apart."""

    __slots__ = ()


def has_foreign_strides(x: Term) -> bool:
    return any(isinstance(symbol, ForeignStride) for n in x.strides for symbol in sizes.symbols(n))


def may_overlap_itself(x: Term) -> bool:
    """Whether two elements may be one in memory, as far as the lengths of this call tell."""
    if _plainly_c(x) and x.strides[-1:] in ((), (1,)):
        return False
    if has_foreign_strides(x):
        return True
    axes = [(sizes.hint(stride), sizes.hint(n)) for stride, n in zip(x.strides, x.shape)]
    reach = 0
    for step, length in sorted(
        (abs(s), n or 2) for s, n in axes if s is not None and n not in (0, 1)
    ):
        if step <= reach:
            return True
        reach += step * (length - 1)
    return False


def is_dense(x: Term, order: Order | None = None) -> bool:
    """NumPy's contiguity flags, exactly."""
    xp = x.xp
    if x.ndim > 1 and has_foreign_strides(x):
        raise NoRule("any guess at these strides is likely to fail its check")
    step: Size = 1
    for axis in reversed(c_order(x.ndim) if order is None else order):
        length, stride = x.shape[axis], x.strides[axis]
        if stride != step and not xp.same(length, 1, expect=False):
            is_unknown = isinstance(stride, Symbol) and stride not in x.shape
            if not xp.same(stride, step, expect=is_unknown):
                return xp.same(x.size, 0, expect=False)
        step *= length
    return True


def reshaped_strides(x: Term, shape: Sequence[Size], *, asks: bool = True) -> Sequence[Size] | None:
    """Strides that show the elements of `x`, in C order, under `shape`; None if it takes a copy.

    Unless it `asks` about the lengths, that is also the answer wherever they would decide.
    """
    xp = x.xp
    runs: list[tuple[Size, Size]] = []  # evenly spaced stretches, fastest first: length and stride
    for length, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length != 1:
            runs.append((length, stride))
    strides = _fit(runs, shape, lambda a, b: a == b)
    if strides is not None or not asks:
        return strides
    if is_dense(x) or xp.same(x.size, 0, expect=False):
        return contiguous_strides(shape)
    merged: list[tuple[Size, Size]] = []
    for length, stride in runs:
        if xp.same(length, 1, expect=False):
            continue
        if merged and xp.same(merged[-1][0] * merged[-1][1], stride, expect=False):
            merged[-1] = (merged[-1][0] * length, merged[-1][1])
        else:
            merged.append((length, stride))
    return _fit(merged, shape, lambda a, b: xp.same(a, b, expect=False))


def _fit(
    runs: list[tuple[Size, Size]], shape: Sequence[Size], same: Callable[[Size, Size], bool]
) -> list[Size] | None:
    """Deal out the axes of `shape` to the runs, if none has to straddle two."""
    pending = (runs or [(1, 1)])[::-1]
    strides: list[Size] = []
    covered: Size = 1
    for length in reversed(shape):
        strides.append(covered * pending[-1][1])
        covered *= length
        if len(pending) > 1 and same(covered, pending[-1][0]):
            pending.pop()
            covered = 1
    return strides[::-1] if len(pending) == 1 else None


def leading_axes(x: Term, count: int) -> Term:
    """A stand-in with the first axes of `x`, for asking about their order."""
    corner = copy.copy(x)
    corner.shape, corner.strides = x.shape[:count], x.strides[:count]
    return corner
