"""One variable for a number that is Python's on some paths and NumPy's on others.

After `best = 0.0` and `best = max(best, x[i])` the tracer carries a tag and a value of each class,
of which one is in use. Both are the same C type, so Python's becomes a cast of NumPy's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.types import ScalarType


@attrs.frozen
class _Pair:
    """Two positions among the values that the jumps to a block or loop pass."""

    merge: Node
    python: int
    numpy: int

    def of(self, values: Sequence[Any]) -> tuple[Any, Any]:
        return values[self.python], values[self.numpy]


def is_copy(node: Node) -> bool:
    """Whether it is a cast that changes at most the class of a number."""
    source = node.args[0] if node.op is ops.CAST else None
    return isinstance(source, Value) and source.type.dtype == node.result.type.dtype


def copy(result: Value, source: Any) -> Node:
    return Node(ops.CAST, (source,), results=(result,))


def _passed(node: Node) -> Sequence[Any]:
    return node.args[1:] if node.op is ops.LOOP else node.args


def share_variables(graph: Graph) -> None:
    nodes = graph.nodes
    senders: dict[Label | None, list[Node]] = {}
    for node in nodes:
        if node.op in (ops.LOOP, ops.JUMP):
            senders.setdefault(node.label, []).append(node)
    pairs = [pair for node in nodes if node.region and node.label for pair in _neighbours(node)]
    originals = {node.result: node.args[0] for node in nodes if is_copy(node)}
    pairs = _exclusive(pairs, senders, originals)
    pairs = _exclusive(_disjoint(pairs), senders, originals)
    if pairs:
        _rewrite(graph.body, pairs, senders)


def _neighbours(merge: Node) -> list[_Pair]:
    """The tracer lists the values of one variable next to each other."""
    kinds = [value.type for value in merge.arriving]
    return [
        _Pair(merge, python, numpy)
        for left in range(len(kinds) - 1)
        for python, numpy in ((left, left + 1), (left + 1, left))
        if all(isinstance(kind, ScalarType) for kind in kinds[left : left + 2])
        if kinds[python].is_python and not kinds[numpy].is_python
        if kinds[python].dtype == kinds[numpy].dtype
    ]


def _exclusive(
    pairs: list[_Pair], senders: dict[Label | None, list[Node]], originals: dict[Value, Value]
) -> list[_Pair]:
    """Those that every jump gives one value at most, or the two of another such pair."""

    def original(value: Any) -> Any:
        return original(originals[value]) if value in originals else value

    while True:
        lists = (
            (pair, values) for pair in pairs for values in (pair.merge.arriving, pair.merge.results)
        )
        shared = {pair.of(values) for pair, values in lists if values}

        def is_one(a: Any, b: Any, shared: set[Any] = shared) -> bool:
            return a is None or b is None or a is b or (a, b) in shared

        kept = [
            pair
            for pair in pairs
            if all(
                is_one(*map(original, pair.of(_passed(sender))))
                for sender in senders.get(pair.merge.label, ())
            )
        ]
        if len(kept) == len(pairs):
            return kept
        pairs = kept


def _disjoint(pairs: list[_Pair]) -> list[_Pair]:
    taken: set[tuple[Node, int]] = set()
    kept = []
    for pair in pairs:
        places = {(pair.merge, pair.python), (pair.merge, pair.numpy)}
        if taken.isdisjoint(places):
            taken |= places
            kept.append(pair)
    return kept


def _rewrite(region: Region, pairs: list[_Pair], senders: dict[Label | None, list[Node]]) -> None:
    nodes = []
    for node in region.nodes:
        nodes.append(node)
        if node.region is None:
            continue
        _rewrite(node.region, pairs, senders)
        own = [pair for pair in pairs if pair.merge is node]
        for sender in senders.get(node.label, ()) if own else ():
            passed = list(_passed(sender))
            for pair in own:
                python, numpy = pair.of(passed)
                passed[pair.numpy] = python if numpy is None else numpy
            sender.args = (*sender.args[: sender.op is ops.LOOP], *_without(own, passed))
        if own and node.op is ops.LOOP:
            counter, *carried = node.region.params
            node.region.nodes[:0] = [copy(*pair.of(carried)) for pair in own]
            node.region.params = (counter, *_without(own, carried))
        if node.results:
            nodes += [copy(*pair.of(node.results)) for pair in own]
            node.results = _without(own, node.results)
    region.nodes = nodes


def _without(pairs: list[_Pair], values: Sequence[Any]) -> tuple[Any, ...]:
    dropped = {pair.python for pair in pairs}
    return tuple(value for position, value in enumerate(values) if position not in dropped)
