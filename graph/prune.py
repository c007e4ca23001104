"""Removes the calls, blocks, carried values and inputs that nothing needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value, leaves
from framefuse.graph.liveness import uses
from framefuse.graph.sizes import Condition, Expr, Symbol
from framefuse.graph.types import INT


def prune(graph: Graph) -> None:
    while True:
        needed = _Needs(graph).found
        graph.body.params = tuple(value for value in graph.inputs if value in needed)
        if not _sweep(graph.body, needed, {}):
            return


def _is_observable(node: Node) -> bool:
    call = node.call
    if call is None:
        return False
    return call.effect or call.can_fail or bool(call.writes) or _may_meet_a_big_int(node)


def _may_meet_a_big_int(node: Node) -> bool:
    """Replay goes on with ints of any size, and one that a dtype cannot hold raises here."""
    ints = [value.size for value in node.operands() if value.type == INT]
    if not any(s.hint is None and s.upper is None for size in ints for s in sizes.symbols(size)):
        return False
    kinds = (getattr(result.type, "dtype", None) for result in node.results if result.type != INT)
    return any(dtype is not None and dtype.kind in "iufc" for dtype in kinds)


class _Needs:
    """Marks values and nodes, from those that have an effect or steer control."""

    def __init__(self, graph: Graph) -> None:
        self._reasons: dict[object, list[Any]] = defaultdict(list)  # what each one needs
        self._targets: dict[Label | None, Sequence[Value]] = {}
        self._binders: dict[Symbol, Value] = {}
        self._define(graph.inputs)
        work = [root for node in graph.body.walk() for root in self._visit(node)]
        self.found: set[object] = set()
        while work:
            item = work.pop()
            if isinstance(item, Value | Node) and item not in self.found:
                self.found.add(item)
                work += self._reasons.get(item, ())

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            for size in value.sizes():
                if isinstance(size, Symbol):
                    self._binders.setdefault(size, value)
        if self._binders:
            for value in values:
                self._reasons[value] += self._binding(value.sizes())

    def _binding(self, items: Sequence[Any]) -> Iterator[Value]:
        for item in items:
            size = item.size if isinstance(item, Condition) else item
            if isinstance(size, Expr):
                yield from filter(None, map(self._binders.get, sizes.symbols(size)))

    def _visit(self, node: Node) -> Sequence[Any]:
        """Records what the node needs, and returns what is needed whatever else is."""
        if node.op is ops.JUMP:
            for param, passed in zip(self._targets[node.label], node.args, strict=True):
                self._reasons[param].append(passed)
            return ()
        if node.op is ops.LOOP:
            assert node.region is not None
            carried = self._targets[node.label] = node.region.params[1:]
            self._define(node.region.params)
            for index, param in enumerate(carried):
                for result in node.results[index : index + 1]:
                    self._reasons[param] += [node.args[index + 1], result]
                    self._reasons[result].append(param)
                self._reasons[param].append(node.args[index + 1])
        elif node.op is ops.BLOCK:
            self._targets[node.label] = node.results
        self._define(node.results)
        if node.call is None:
            return node.args[:1] if node.op is ops.LOOP else node.args
        self._reasons[node] += [*uses(node), *node.results]
        for result in node.results:
            self._reasons[result].append(node)
        for primitive in (node.call.expansion or ()) if self._binders else ():
            described = [size for result in primitive.results for size in result.sizes()]
            found = leaves((primitive.args, primitive.kwargs))
            self._reasons[node] += self._binding([*found, *described])
        return [node] if _is_observable(node) else ()


def _sweep(region: Region, needed: set[object], kept: dict[Label | None, list[bool]]) -> bool:
    """Returns whether a block went, in which case its conditions may be dead too."""
    nodes, dropped_block = [], False
    for node in region.nodes:
        if node.call is not None and node not in needed:
            continue
        if node.op is ops.JUMP:
            node.args = _select(node.args, kept[node.label])
        elif node.region is not None:
            if node.op is ops.LOOP:
                mask = [param in needed for param in node.region.params[1:]]
                node.args = _select(node.args, [True, *mask])
                node.region.params = _select(node.region.params, [True, *mask])
            else:
                mask = [result in needed for result in node.results]
            kept[node.label], node.results = mask, _select(node.results, mask)
            dropped_block |= _sweep(node.region, needed, kept)
            if node.op is ops.BLOCK and not node.results and _does_nothing(node):
                dropped_block = True
                continue
        nodes.append(node)
    region.nodes = nodes
    return dropped_block


def _select(items: Sequence[Any], mask: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(item for item, keep in zip(items, mask, strict=False) if keep)


def _does_nothing(block: Node) -> bool:
    assert block.region is not None
    labels = {block.label}
    for node in block.region.walk():
        if node.op is ops.BLOCK:
            labels.add(node.label)
        elif node.op in (ops.EXIT, ops.LOOP) or _is_observable(node):
            return False
        elif node.op is ops.JUMP and node.label not in labels:
            return False
    return True
