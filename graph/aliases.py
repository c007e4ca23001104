"""Which values may share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from framefuse.graph import ops
from framefuse.graph.ir import Graph, Label, Node, Value
from framefuse.graph.types import OBJECT, ArrayType, ObjectType

ANYTHING = Value(OBJECT, name="anything")  # the root of memory reached through an opaque object


class Aliases:
    """Maps each array to its roots: the inputs and allocations whose memory it may use.

    Covers expansions too. In a loop one root stands for the allocations of every pass.
    """

    def __init__(self, graph: Graph) -> None:
        self._overlapping = graph.overlapping
        self._flows: dict[Value, list[Value]] = defaultdict(list)
        self._merged: set[Value] = set()
        self._roots: dict[Value, frozenset[Value]] = {}
        self._targets: dict[Label | None, tuple[Value, ...]] = {}
        for node in graph.body.walk():
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node.call is not None and node.call.expansion is not None:
            for primitive in node.call.expansion:
                self._visit(primitive)
        elif node.op is ops.BLOCK:
            self._targets[node.label] = node.results
        elif node.op is ops.LOOP:
            assert node.region is not None
            carried = self._targets[node.label] = node.region.params[1:]
            self._pass(node.args[1:], carried)
            self._pass(carried, node.results)
        elif node.op is ops.JUMP:
            self._pass(node.args, self._targets[node.label])
        else:
            for result in node.results:
                self._flows[result].extend(node.aliases)
            if node.op.kind is ops.Kind.VIEW:
                self._merged.update(node.results)

    def _pass(self, values: Iterable[object], params: Iterable[Value]) -> None:
        for value, param in zip(values, params, strict=False):
            self._merged.add(param)
            if isinstance(value, Value):
                self._flows[param].append(value)

    def roots(self, value: Value) -> frozenset[Value]:
        if value not in self._roots:
            found, seen, work = set(), {value}, [value]
            while work:
                current = work.pop()
                if isinstance(current.type, ObjectType):
                    found.add(ANYTHING)
                elif current in self._roots:
                    found |= self._roots[current]
                elif isinstance(current.type, ArrayType):
                    if current not in self._merged:
                        found.add(current)
                    fresh = [s for s in self._flows.get(current, ()) if s not in seen]
                    seen.update(fresh)
                    work += fresh
            self._roots[value] = frozenset(found)
        return self._roots[value]

    def may_alias(self, a: Value, b: Value) -> bool:
        left, right = self.roots(a), self.roots(b)
        if not left or not right:
            return False
        if ANYTHING in left or ANYTHING in right or not left.isdisjoint(right):
            return True
        return bool(left & self._overlapping) and bool(right & self._overlapping)
