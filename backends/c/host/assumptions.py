"""Checks in a loop that a few tests ahead of it can stand in for.

The loop is then written twice. The version without the checks runs only where the tests hold, so
the other still finds a failure at exactly the pass that has it.
"""

from __future__ import annotations

from framefuse.backends.c.host import ranges
from framefuse.backends.c.host.ranges import Extents, IsFixed
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.intervals import INT64, Interval, interval
from framefuse.graph.ir import Node
from framefuse.graph.sizes import Apply, Condition, Expr, Size, Symbol

_OVERFLOWING = (python_ops.CHECKED_ADD, python_ops.CHECKED_SUBTRACT, python_ops.CHECKED_MULTIPLY)
_ROOMY = Interval(-(2**62), 2**62)
_MAGNITUDES = (2**48, 2**29, 2**19)  # of symbols, for sizes of degree one, two and three


class Assumptions:
    """What the fast version of a loop takes for granted.

    conditions: on fixed symbols. If `by_pass`, also linear in the loop's counter, which then limit
    the fast version to some passes; that suits only a loop with no other inside.
    settled: the checks that these make needless, with those of the `given` enclosing loop.
    """

    def __init__(
        self, loop: Node, is_fixed: IsFixed, *, by_pass: bool, given: Assumptions | None = None
    ) -> None:
        self.conditions: dict[Condition, None] = {}
        self.settled: set[Node] = set(given.settled if given else ())
        self._counter = ranges.counter(loop) if by_pass else None
        self._is_fixed = is_fixed
        self._unwrapped: dict[Size, Size] = dict(given._unwrapped if given else {})
        for node, extents in ranges.walk_with_extents(loop, {}):
            for size in node.kwargs.get("index", ()) if node.op is not ops.EXIT else ():
                self._unwrap(size, extents)
            if node not in self.settled and self._settles(node, extents):
                self.settled.add(node)

    def simplify(self, size: Size) -> Size:
        """Without the wrapping of indices whose sign is assumed."""
        for atom in dict.fromkeys(sizes.atoms(size)):
            if atom in self._unwrapped and (parts := sizes.split_linear(size, atom)):
                size = parts[0] * self._unwrapped[atom] + parts[1]
        return size

    def _unwrap(self, size: Size, extents: Extents) -> None:
        for atom in sizes.atoms(size):
            if isinstance(atom, Apply) and atom.function == "wrap" and atom not in self._unwrapped:
                index, counts_back = atom.left, sizes.estimate(atom.left) < 0
                if self._assume(Condition(-1 - index if counts_back else index, ">="), extents):
                    self._unwrapped[atom] = index + atom.right if counts_back else index

    def _settles(self, node: Node, extents: Extents) -> bool:
        if node.op in _OVERFLOWING:
            return self._adopt(self._keeping_small(node.result.size, extents))
        is_on_sizes = node.op is ops.CHECK and isinstance(node.args[0], Condition)
        return is_on_sizes and self._assume(node.args[0], extents)

    def _assume(self, condition: Condition, extents: Extents) -> bool:
        size = self.simplify(condition.size)
        if all(map(self._is_fixed, sizes.symbols(size))):
            return self._adopt([Condition(size, condition.relation)])
        small = self._keeping_small(size, extents)
        worst = self._at_worst(size, extents) if condition.relation == ">=" else None
        return small is not None and worst is not None and self._adopt([*small, worst])

    def _at_worst(self, size: Size, extents: Extents) -> Condition | None:
        """What makes the size non-negative."""
        parts = sizes.split_linear(size, self._counter) if self._counter is not None else None
        if (
            parts
            and isinstance(parts[0], int)
            and all(map(self._is_fixed, sizes.symbols(parts[1])))
        ):
            return Condition(size, ">=")
        bound = ranges.least(size, extents, self._is_fixed)
        return None if bound is None else Condition(bound, ">=")

    def _keeping_small(self, size: Size, extents: Extents) -> list[Condition] | None:
        """What keeps the size from overflowing, so that reasoning about it holds in 64 bits."""
        symbols = sizes.in_order(sizes.symbols(size))
        if not all(symbol in extents or self._is_fixed(symbol) for symbol in symbols):
            return None
        for magnitude in _MAGNITUDES:
            small = Interval(-magnitude, magnitude)
            if interval(size, INT64, dict.fromkeys(symbols, small)).within(_ROOMY):
                sides = [side for symbol in symbols for side in _sides(symbol, small)]
                found = [self._at_worst(side, extents) for side in sides]
                return None if None in found else found  # type: ignore[return-value]
        return None

    def _adopt(self, conditions: list[Condition] | None) -> bool:
        if conditions is None or not all(map(ranges.is_plausible, conditions)):
            return False
        self.conditions.update((each, None) for each in conditions if each.truth() is None)
        return True


def _sides(symbol: Symbol, wanted: Interval) -> list[Size]:
    """Sizes that are non-negative if the symbol is in the interval, less those always so."""
    known = interval(symbol)
    below = [symbol - int(wanted.low)] if known.low < wanted.low else []
    return below + ([int(wanted.high) - symbol] if known.high > wanted.high else [])


def strongest(conditions: list[Condition]) -> list[Condition]:
    """Of inequalities that differ by a constant, the one that implies the rest."""
    kept: dict[object, Condition] = {}
    for condition in conditions:
        size = condition.size
        if condition.relation != ">=" or not isinstance(size, Expr):
            kept[condition] = condition
        elif (other := kept.get(key := size - size.constant)) is None or sizes.nonnegative(
            other.size - size
        ):
            kept[key] = condition
    return list(kept.values())
