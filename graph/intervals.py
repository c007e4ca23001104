"""Numeric bounds of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from framefuse.graph import sizes
from framefuse.graph.sizes import Size, Symbol


class Interval(NamedTuple):
    """Inclusive ends, each an int or an infinity."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high

    def intersect(self, other: Interval) -> Interval:
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def union(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def symbol(self) -> Symbol:
        lower, upper = (end if isinstance(end, int) else None for end in self)
        return Symbol(lower=lower, upper=upper)


ANY = Interval(-math.inf, math.inf)
INT64 = Interval(-(2**63), 2**63 - 1)


def interval(
    size: Size, default: Interval = ANY, known: Mapping[Symbol, Interval] | None = None
) -> Interval:
    """Where a size lies, if each symbol is within its bounds and within `known` or `default`."""
    found: dict[Symbol, Interval] = {}

    def bounds(size: Size) -> Interval:
        return sizes.fold(size, leaf, combine)

    def leaf(item: int | Symbol) -> Interval:
        if not isinstance(item, Symbol):
            return Interval(item, item)
        if item not in found:
            low = -math.inf if item.lower is None else bounds(item.lower).low
            high = math.inf if item.upper is None else bounds(item.upper).high
            found[item] = Interval(low, high).intersect((known or {}).get(item, default))
        return found[item]

    return bounds(size)


def combine(function: str, a: Interval, b: Interval) -> Interval:
    """Interval arithmetic, for "+", "*" and the functions of sizes."""
    low, high = _RULES[function](a, b)
    return Interval(-math.inf if low < -_HUGE else low, math.inf if high > _HUGE else high)


_HUGE = 2**200  # beyond this an end becomes infinite, so that it always converts to a float


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Interval(min(min(corners), _HUGE), max(max(corners), -_HUGE))


def _floor_divide(a: Interval, b: Interval) -> Interval:
    if b.low < 0:
        return Interval(-a.magnitude, a.magnitude)
    least = max(b.low, 1)

    def quotient(x: float, y: float) -> float:
        return x if math.isinf(x) else -(x < 0) if math.isinf(y) else x // y

    corners = [quotient(x, y) for x in a for y in (least, max(b.high, least))]
    return Interval(min(corners), max(corners))


def _modulo(a: Interval, b: Interval) -> Interval:
    return Interval(min(b.low + 1, 0), max(b.high - 1, 0))


_RULES: Mapping[str, Callable[[Interval, Interval], Interval]] = {
    "+": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "*": _multiply,
    "//": _floor_divide,
    "%": _modulo,
    "min": lambda a, b: Interval(min(a.low, b.low), min(a.high, b.high)),
    "max": lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)),
    "wrap": lambda a, b: Interval(min(a.low + b.low, a.low), max(a.high, b.high - 1)),
}
