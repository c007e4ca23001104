"""When two accesses to one array touch the same element, judged by their index expressions."""

from __future__ import annotations

import functools
import math

from framefuse.backends.plan.indexing import AxisIndex, Position
from framefuse.backends.plan.kernel import Indirect
from framefuse.graph import sizes
from framefuse.graph.sizes import Expr, Size, Symbol


def are_disjoint(a: Position, b: Position) -> bool:
    """Whether no point of one nest touches an element that any point of the other does."""
    return a != b and any(x != y and _differ(x, _elsewhere(y)) for x, y in zip(a, b))


def differ_at_each_point(a: Position, b: Position) -> bool:
    return any(x != y and _differ(x, y) for x, y in zip(a, b))


def pinned_axes(a: Position, b: Position) -> frozenset[AxisIndex]:
    """The loops whose index must be the same for both to touch one element."""
    found = (pinned_axis(x) for x, y in zip(a, b) if x == y)
    return frozenset(axis for axis in found if axis is not None)


def pinned_axis(index: Size) -> AxisIndex | None:
    """The one loop that an index varies with, if it never takes a value twice."""
    if isinstance(index, AxisIndex):
        return index
    varying = [s for s in sizes.symbols(index) if isinstance(s, AxisIndex | Indirect)]
    if len(varying) != 1 or not isinstance(varying[0], AxisIndex):
        return None
    parts = sizes.split_linear(index, varying[0])
    if parts is None or varying[0] in sizes.symbols(parts[0]) | sizes.symbols(parts[1]):
        return None
    return varying[0] if sizes.Condition(parts[0], "!=").truth() else None


def is_injective(index: Position, axes: tuple[AxisIndex, ...]) -> bool:
    """Whether each point has its own element, as it does if the indices count like digits."""
    found: set[Symbol] = set(pinned_axes(index, index))
    for size in index:
        if not found.issuperset(axes) and not any(
            isinstance(atom, sizes.Apply | Indirect) for atom in sizes.atoms(size)
        ):
            found |= _digits(size, axes)
    return found.issuperset(axes)


def _digits(size: Size, axes: tuple[AxisIndex, ...]) -> set[Symbol]:
    present = [axis for axis in reversed(axes) if axis in sizes.symbols(size)]
    step: Size | None = None
    for axis in present:
        parts = sizes.split_linear(size, axis)
        if parts is None or parts[0] != (1 if step is None else step):
            return set()
        step = parts[0] * axis.extent
    return set(present)


def _elsewhere(index: Size) -> Size:
    others: dict[Symbol, Size] = {}
    for symbol in sizes.symbols(index):
        if isinstance(symbol, AxisIndex):
            others[symbol] = symbol.other
        elif isinstance(symbol, Indirect):
            others[symbol] = Symbol(lower=symbol.lower, upper=symbol.upper)
    return sizes.substitute(index, others)


def _differ(x: Size, y: Size) -> bool:
    gap = x - y
    if not isinstance(gap, Expr):
        return gap != 0
    if gap.constant % functools.reduce(math.gcd, gap.terms.values()):
        return True
    return sizes.nonnegative(gap - 1) or sizes.nonnegative(-1 - gap)
