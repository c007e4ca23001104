"""The extremes of sizes while loop counters and kernel axes run over their ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from framefuse.backends.c.host import costs
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node
from framefuse.graph.sizes import Apply, Condition, Size, Symbol

Extents = Mapping[Symbol, Size]  # each symbol runs over range(extent)
IsFixed = Callable[[Symbol], bool]  # whether a symbol is bound before the loop

_MOST_STEPS = 16


def counter(loop: Node) -> Symbol:
    assert loop.region is not None
    return loop.region.params[0].size


def last_pass(loop: Node) -> Size:
    """Of a counted loop that has any."""
    count = costs.trips(loop)
    assert count is not None
    return _if_positive(count) - 1


def walk_with_extents(node: Node, extents: Extents) -> Iterator[tuple[Node, Extents]]:
    """The nodes inside one, each with the ranges of the counters around it."""
    assert node.region is not None
    if node.op is ops.LOOP and (count := costs.trips(node)) is not None:
        extents = {**extents, counter(node): count}
    for inner in node.region.nodes:
        yield inner, extents
        if inner.region is not None:
            yield from walk_with_extents(inner, extents)


def least(size: Size, extents: Extents, is_fixed: IsFixed) -> Size | None:
    """A lower bound that mentions only fixed symbols."""

    def varies(atom: sizes.Atom) -> bool:
        return any(symbol in extents or not is_fixed(symbol) for symbol in atom.symbols)

    for _ in range(_MOST_STEPS):
        varying = list(filter(varies, sizes.atoms(size)))
        if not varying:
            return size
        atom = max(varying, key=lambda atom: atom.order)
        if (parts := sizes.split_linear(size, atom)) is None:
            return None
        slope, rest = parts
        rising = sizes.nonnegative(slope)
        if not rising and not sizes.nonnegative(-slope):
            return None
        if (end := _ends(atom, extents)[not rising]) is None:
            return None
        size = slope * end + rest
    return None


def greatest(size: Size, extents: Extents, is_fixed: IsFixed) -> Size | None:
    negated = least(-size, extents, is_fixed)
    return None if negated is None else -negated


def _ends(atom: sizes.Atom, extents: Extents) -> tuple[Size | None, Size | None]:
    if isinstance(atom, Symbol):
        return (0, _if_positive(extents[atom]) - 1) if atom in extents else (atom.lower, atom.upper)
    assert isinstance(atom, Apply)
    simpler = min(atom.left, atom.right, key=lambda side: len(sizes.symbols(side)))
    if atom.function in ("min", "max"):
        return (None, simpler) if atom.function == "min" else (simpler, None)
    is_remainder = atom.function == "%" and sizes.nonnegative(atom.right - 1)
    return (0, atom.right - 1) if is_remainder else (None, None)


def _if_positive(extent: Size) -> Size:
    """Inside its loop, an extent of `max(0, n)` is `n`."""
    if isinstance(extent, Apply) and extent.function == "max" and 0 in (extent.left, extent.right):
        return extent.left + extent.right
    return extent


def is_plausible(condition: Condition) -> bool:
    """Not known to be false, whether always or for the inputs that were traced."""
    hint = sizes.hint(condition.size)
    return (condition if hint is None else Condition(hint, condition.relation)).truth() is not False
