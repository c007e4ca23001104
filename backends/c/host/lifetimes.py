"""Where each array lives, and where the host function lets go of it.

A value that is *held* owns a reference to a cell from its definition to its last use. An input is
not held, since the engine keeps it for the whole call; nor is a small array on the stack. A view
keeps its owner alive and costs nothing, unless it is passed on and so needs an identity of its own.
"""

from __future__ import annotations

from framefuse.graph import ops
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.types import ArrayType, ScalarType

_LARGEST_ON_STACK = 8 << 10  # bytes
_STACK_BUDGET = 48 << 10

Values = frozenset[Value]


class Lifetimes:
    """`before[node]`, `after[node]` and `at_label[label]` are the held values alive there."""

    def __init__(self, graph: Graph) -> None:
        self.views: dict[Value, Node] = {}
        self.on_stack: dict[Value, int] = {}  # the most elements that each may have
        self.held: dict[Value, int] = {}  # numbered, so that they are released in a fixed order
        self.before: dict[Node, Values] = {}
        self.after: dict[Node, Values] = {}
        self.at_label: dict[Label | None, Values] = {}
        self._place(graph.nodes)
        self._region(graph.body)

    def owner(self, value: Value) -> Value:
        while value in self.views:
            value = self.views[value].args[0]
        return value

    def surround(self, loop: Node, nodes: list[Node]) -> None:
        """For new nodes that stand for a loop in which no array is made, and release nothing."""
        alive = self.at_label[loop.label]
        self.before.update(dict.fromkeys(nodes, alive))
        self.after.update(dict.fromkeys(nodes, alive))

    def _place(self, nodes: list[Node]) -> None:
        self.views = {node.result: node for node in nodes if node.op.kind is ops.Kind.VIEW}
        passing = (node for node in nodes if node.op in (ops.CALL, ops.JUMP, ops.LOOP))
        passed = {value for node in passing for value in node.operands()}
        escaping = set(map(self.owner, passed))
        budget = _STACK_BUDGET
        for node in nodes:
            for value in (*node.results, *(node.region.params if node.region else ())):
                if isinstance(value.type, ScalarType):
                    continue
                if node.op in (ops.EMPTY, ops.MATMUL) and value not in escaping:
                    elements = interval(value.type.size).high
                    size = elements * value.type.dtype.itemsize
                    if size <= min(_LARGEST_ON_STACK, budget):
                        self.on_stack[value] = max(int(elements), 1)
                        budget -= int(size)
                        continue
                if value in passed or value not in self.views:
                    self.held[value] = len(self.held)

    def _uses(self, node: Node) -> Values:
        operands = node.operands() + (node.on_error.operands() if node.on_error else [])
        owners = [self.owner(value) for value in operands if isinstance(value.type, ArrayType)]
        return frozenset(value for value in operands + owners if value in self.held)

    def _region(self, region: Region) -> Values:
        live: Values = frozenset()
        for node in reversed(region.nodes):
            self.after[node] = live
            live = self._going_on(node, live.difference(node.results)) | self._uses(node)
            self.before[node] = live
        return live.difference(region.params)

    def _going_on(self, node: Node, below: Values) -> Values:
        if node.op is ops.JUMP:
            return self.at_label[node.label]
        if node.region is None:
            return below
        if node.op is ops.IF:
            return below | self._region(node.region)
        self.at_label[node.label] = below
        if node.op is ops.BLOCK:
            return self._region(node.region)
        # What one pass needs, every pass needs; a second look carries that round the loop.
        every_pass = self.at_label[node.label] = below | self._region(node.region)
        if every_pass != below:
            self._region(node.region)
        return every_pass
