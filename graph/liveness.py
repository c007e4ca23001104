"""Which values replay still needs at each node."""

from __future__ import annotations

from framefuse.graph import ops
from framefuse.graph.ir import Graph, Label, Node, Region, Value

Values = frozenset[Value]


class Liveness:
    """`before[node]` holds what replay needs to start at a node, `after[node]` to go on past it.

    Inside a loop that includes its counter and trip count.
    """

    def __init__(self, graph: Graph) -> None:
        self.before: dict[Node, Values] = {}
        self.after: dict[Node, Values] = {}
        self.at_label: dict[Label | None, Values] = {}
        self._region(graph.body)

    def _region(self, region: Region) -> Values:
        live: Values = frozenset()
        for node in reversed(region.nodes):
            self.after[node] = live
            live = self.before[node] = self._node(node, live.difference(node.results))
        return live.difference(region.params)

    def _node(self, node: Node, below: Values) -> Values:
        used = uses(node)
        if node.op is ops.JUMP:
            return self.at_label[node.label].union(used)
        if node.region is None:
            return below.union(used)
        if node.op is ops.IF:
            return below.union(used, self._region(node.region))
        self.at_label[node.label] = below
        if node.op is ops.LOOP:
            trips = [node.args[0]] if isinstance(node.args[0], Value) else []
            every_pass = self._needed_by(node.region).union(below, trips, node.region.params[:1])
            self.at_label[node.label] = every_pass
        return self._region(node.region).union(used)

    def _needed_by(self, body: Region) -> Values:
        """What a loop body reads from outside, itself or by jumping out."""
        needed: set[Value] = set()
        defined = set(body.params)
        inner_labels = set()
        for node in body.walk():
            needed.update(uses(node))
            defined.update(node.results, node.region.params if node.region else ())
            if node.op is not ops.JUMP:
                inner_labels.add(node.label)
            elif node.label not in inner_labels:
                needed |= self.at_label[node.label]
        return frozenset(needed - defined)


def uses(node: Node) -> list[Value]:
    return node.operands() + (node.on_error.operands() if node.on_error else [])
