"""Grows the graph's nested regions as paths fork and meet.

A fork puts one path in the arm of an `if` while the other goes on below it. Where paths meet, the
nodes from their first fork onwards are wrapped in a block that each of them jumps out of.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Label, Node, Region
from framefuse.graph.sizes import Symbol


@attrs.define(eq=False)
class Place:
    """The open end of a region. It moves along when that end is wrapped in a block."""

    region: Region


@attrs.frozen
class Span:
    """The nodes of a region from `start` on. Symbols made in them have serials above `born`."""

    region: Region
    start: int
    born: int


class Regions:
    def __init__(self) -> None:
        self.body = Region()
        self._ends: dict[Region, Place] = {}
        self._owners: dict[Region, Node] = {}
        self._homes: dict[Node, Region] = {}
        self._born: dict[Node, int] = {}

    def end_of(self, region: Region) -> Place:
        self._ends[region] = Place(region)
        return self._ends[region]

    def open(self, place: Place, node: Node, born: int | None = None) -> Place:
        """Append a node that has a region, and go into that."""
        assert node.region is not None
        place.region.nodes.append(node)
        self._owners[node.region], self._homes[node] = node, place.region
        self._born[node] = next_serial() if born is None else born
        return self.end_of(node.region)

    def enclosing(self, region: Region) -> list[Node]:
        """The nodes that a region lies inside, outermost first."""
        nodes = []
        while region in self._owners:
            nodes.append(self._owners[region])
            region = self._homes[nodes[-1]]
        return nodes[::-1]

    def span_from(self, *nodes: Node) -> Span:
        """From the earliest of some nodes of one region."""
        region = self._homes[nodes[0]]
        # By place and not by birth: a loop is as old as its symbols, which it may have inherited.
        start, unseen = len(region.nodes), set(nodes)
        while unseen:
            start -= 1
            unseen.discard(region.nodes[start])
        return Span(region, start, min(map(self._born.__getitem__, nodes)))

    def span_around(self, places: Sequence[Place]) -> Span:
        """The least that holds two or more places."""
        chains = [self.enclosing(place.region) for place in places]
        depth = 0
        while all(len(chain) > depth and chain[depth] is chains[0][depth] for chain in chains):
            depth += 1
        return self.span_from(*(chain[depth] for chain in chains if len(chain) > depth))

    def wrap(self, span: Span) -> tuple[Node, Place]:
        """Put the span in a new block. Returns the block and the place after it."""
        outer = span.region
        body = Region(nodes=outer.nodes[span.start :])
        del outer.nodes[span.start :]
        self._homes.update((node, body) for node in body.nodes if node.region is not None)
        moved, after = self._ends[outer], self.end_of(outer)
        block = Node(ops.BLOCK, region=body, label=Label())
        self.open(after, block, span.born)
        moved.region, self._ends[body] = body, moved
        return block, after

    def cut(self, region: Region, length: int) -> Place:
        """Take back the nodes after the first `length`."""
        del region.nodes[length:]
        return self.end_of(region)


def next_serial() -> int:
    return Symbol().order[0]
