"""Python ints that only count, and so cannot overflow.

A variable that starts small and moves by a few units at a time needs years to reach 2**61. Without
its overflow check, `if x[i] > 0: count += 1` has no branch and may run in vectors.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.intervals import INT64, Interval, interval
from framefuse.graph.ir import Graph, Label, Node, Value, size_of
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import INT, ArrayType

_CHECKED = {
    python_ops.CHECKED_ADD: operator.add,
    python_ops.CHECKED_SUBTRACT: operator.sub,
    python_ops.CHECKED_MULTIPLY: operator.mul,
}
_STEP = Interval(-16, 16)
_EXTENT = Interval(0, 2**56)  # of an array that is walked, or the counter of a loop
_START = Interval(-(2**60), 2**60)
_REACH = Interval(-(2**61), 2**61)


def extents(graph: Graph) -> set[Symbol]:
    """The symbols that are the length of an array that came from outside."""
    arriving = [*graph.inputs, *(v for node in graph.nodes if node.call for v in node.results)]
    shapes = (value.type.shape for value in arriving if isinstance(value.type, ArrayType))
    return {size for shape in shapes for size in shape if isinstance(size, Symbol)}


def cannot_overflow(graph: Graph) -> set[Node]:
    """The checked operations that are on such ints."""
    nodes = graph.nodes
    checked = [node for node in nodes if node.op in _CHECKED]
    if not checked:
        return set()
    known = dict.fromkeys(extents(graph), _EXTENT)
    known |= {n.region.params[0].size: _EXTENT for n in nodes if n.op is ops.LOOP and n.region}
    sources = defaultdict(list)
    for value, source in _merges(nodes):
        if value.type == INT and isinstance(value.size, Symbol) and source is not None:
            sources[value.size].append(size_of(source))
    counting = set(sources)

    def counts(size: Size) -> bool:
        steps = (size - symbol for symbol in sizes.symbols(size) & counting)
        is_step = any(interval(step, INT64).within(_STEP) for step in steps)
        return is_step or interval(size, INT64, known).within(_START)

    while others := {symbol for symbol in counting if not all(map(counts, sources[symbol]))}:
        counting -= others
    known |= dict.fromkeys(counting, _REACH)
    # Not from the result's own size, which may be a mere symbol, and so seem to fit.
    exact = {node: _CHECKED[node.op](*map(size_of, node.args)) for node in checked}
    return {node for node, size in exact.items() if interval(size, INT64, known).within(INT64)}


def _merges(nodes: list[Node]) -> Iterator[tuple[Value, Any]]:
    """Each value that is one of several, with each of those."""
    targets: dict[Label | None, tuple[Value, ...]] = {}
    for node in nodes:
        if node.op in (ops.BLOCK, ops.LOOP):
            targets[node.label] = node.arriving
        if node.op is ops.LOOP:
            yield from zip(node.arriving, node.args[1:])
            yield from zip(node.results, node.arriving)
        elif node.op is ops.JUMP:
            yield from zip(targets[node.label], node.args)
        elif node.op is ops.WHERE:
            yield from ((node.result, operand) for operand in node.args[1:])
