"""Indices that move on by at most so much a pass, as in `out[count] = x; count += 1`.

Where the array has room for every pass, the index needs no check.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from framefuse.backends.c.host import costs, ranges
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Graph, Node, size_of
from framefuse.graph.sizes import Condition, Size, Symbol
from framefuse.graph.types import INT

Options = Sequence["Size | None"]  # what the jumps to a merge pass for one int


def cannot_fail(graph: Graph) -> set[Node]:
    """The checks that follow from the count of passes."""
    nodes, found = graph.nodes, set()
    jumps = defaultdict(list)
    for node in nodes:
        if node.op is ops.JUMP:
            jumps[node.label].append(node)

    def passed(merge: Node) -> Iterator[tuple[int, Symbol, Options]]:
        for k, value in enumerate(merge.arriving):
            if value.type == INT and isinstance(value.size, Symbol):
                yield k, value.size, [size_of(jump.args[k]) for jump in jumps[merge.label]]

    chosen = {s: options for n in nodes if n.op is ops.BLOCK for _, s, options in passed(n)}
    for loop in (n for n in nodes if n.op is ops.LOOP and costs.trips(n) is not None):
        assert loop.region is not None
        checks = [node for node in loop.region.walk() if node.op is ops.CHECK]
        for k, cursor, options in passed(loop) if checks else ():
            start, step = size_of(loop.args[1 + k]), _excess(options, cursor, chosen, {})
            if start is None or not isinstance(step, int):
                continue
            for first in (start, _excess([start], 0, chosen, {})):
                if not isinstance(first, float):
                    furthest = first + max(step, 0) * ranges.counter(loop)
                    found |= {node for node in checks if _holds(node.args[0], cursor, furthest)}
    return found


def _holds(condition: Any, cursor: Symbol, furthest: Size) -> bool:
    if not isinstance(condition, Condition) or condition.relation != ">=":
        return False
    slope, rest = sizes.split_linear(condition.size, cursor) or (0, 0)
    return isinstance(slope, int) and slope < 0 and sizes.nonnegative(slope * furthest + rest)


def _excess(
    options: Options, base: Size, chosen: Mapping[Symbol, Options], known: dict[Symbol, float]
) -> float:
    """By how much any option may exceed `base`. `known` holds that for the ints blocks choose."""

    def excess(size: Size | None) -> float:
        if size is None:
            return math.inf
        merged = sizes.in_order(symbol for symbol in sizes.symbols(size) if symbol in chosen)
        if not merged or sizes.symbols(base) & sizes.symbols(size):
            return interval(size - base).high
        if (first := merged[0]) not in known:
            known[first] = math.inf  # while it is being worked out
            known[first] = _excess(chosen[first], base, chosen, known)
        return interval(size - first).high + known[first]

    return max(map(excess, options), default=0)
