"""Decides where replay takes over after a failure, and what it is given.

Straight-line code is cut into epochs. An epoch makes all its checks before its first write to
memory that is older than itself, so one checkpoint at its start serves them all, and its writes
end up next to each other, where they can be fused.

While planning, a checkpoint stands among the nodes and uses only the values that replay cannot
compute again. Once it is known what else is in memory anyway, `settle` gives that too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from framefuse.backends.plan.memory import NEVER, Memory, is_array, mentioned_symbols
from framefuse.backends.plan.ops import CHECKPOINT, Checkpoint
from framefuse.backends.plan.rewriting import Origins, regions
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import Liveness

_CHECKED_BEFOREHAND = (ops.GATHER, ops.SCATTER, ops.PLACE)


def can_fail(node: Node) -> bool:
    return node.op.can_fail and node.op not in _CHECKED_BEFOREHAND


class _Epoch:
    """Nodes in their order, and which of them have to wait for the checks."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.nodes: list[Node] = []
        self._waiting: set[Node] = set()
        self._own: set[Value] = set()
        self._awaited: set[object] = set()  # the values and symbols of waiting nodes
        self._read: set[Value] = set()  # by waiting nodes
        self._written: set[Value] = set()

    def admit(self, primitives: list[Node]) -> bool:
        """Add those of one call, unless one that can fail would have to wait."""
        checks = max((i + 1 for i, node in enumerate(primitives) if can_fail(node)), default=0)
        if self._waiting and any(map(self._follows_waiting, primitives[:checks])):
            return False
        for node in primitives:
            self._add(node)
        return True

    def _add(self, node: Node) -> None:
        memory = self._memory
        self.nodes.append(node)
        written = [*map(memory.base, node.writes)]
        if not self._own.issuperset(written) or (self._waiting and self._follows_waiting(node)):
            self._waiting.add(node)
            self._awaited.update(node.results, memory.binds(node))
            self._read.update(self._reads(node))
            self._written.update(written)
        self._own.update(node.results)

    def _reads(self, node: Node) -> list[Value]:
        if node.op.kind is ops.Kind.VIEW:
            return []
        return [self._memory.base(v) for v in self._memory.operands[node] if is_array(v)]

    def _follows_waiting(self, node: Node) -> bool:
        pairs = itertools.chain(
            itertools.product(self._reads(node), self._written),
            itertools.product(node.writes, self._read),
        )
        return (
            not self._awaited.isdisjoint(self._memory.operands[node])
            or any(itertools.starmap(self._memory.may_alias, pairs))
            or not self._awaited.isdisjoint(mentioned_symbols(node))
        )

    def ordered(self) -> list[Node]:
        end = max((i for i, node in enumerate(self.nodes) if can_fail(node)), default=0) + 1
        return sorted(self.nodes[:end], key=self._waiting.__contains__) + self.nodes[end:]


class Checkpoints:
    def __init__(self, traced: Graph, origins: Origins) -> None:
        self._traced, self._origins = traced, origins
        self._liveness = Liveness(traced)
        self._following = {
            node: following
            for region in regions(traced)
            for node, following in itertools.pairwise(region.nodes)
        }
        self._calls = {value: node for node in traced.body.walk() for value in node.results}
        self._expiry: dict[Value, int] = {}
        self._places: dict[Node, tuple[Node, list[Value], list[Value]]] = {}

    def place(self, graph: Graph, memory: Memory) -> None:
        """Add checkpoints to the inlined graph, and move its writes below its checks."""
        self._memory = memory
        self._start: dict[Node, int] = {}
        self._end: dict[Node, int] = {}
        self._opaque: set[Node] = set()
        for node, position in memory.position.items():
            origin = self._origins[node]
            self._start.setdefault(origin, position)
            self._end[origin] = position
            if node.op in (ops.CALL, ops.MATMUL):
                self._opaque.add(origin)
        for origin in self._start:
            self._note_expiry(origin)
        self._place_in(graph.body)

    def _note_expiry(self, origin: Node) -> None:
        """For each array that its call could make again, the first write that prevents it."""
        memory, call = self._memory, origin.call
        if call is None or call.writes or origin in self._opaque:
            return
        arrays = list(filter(is_array, origin.results))
        views = [array for array in arrays if memory.base(array) in map(memory.base, call.aliases)]
        if not arrays or (len(origin.results) > 1 and len(views) < len(origin.results)):
            return
        sources = [v for v in origin.operands() if is_array(v) and v not in call.aliases]
        start, end = self._start[origin], self._end[origin]
        limits = [memory.next_write(source, start) for source in sources]
        limits += [self._expiry.get(source, NEVER) for source in sources]
        if not views:
            if memory.escapes(arrays[0]) and not memory.clobbers(arrays[0]):
                return  # it is in memory anyway
            limits.append(memory.next_write(arrays[0], end))
        self._expiry.update(dict.fromkeys(arrays, min(limits, default=NEVER)))

    def _place_in(self, region: Region) -> None:
        nodes: list[Node] = []
        epoch = _Epoch(self._memory)
        for origin, group in itertools.groupby(region.nodes, self._origins.__getitem__):
            primitives = list(group)
            node = primitives[0]
            stands_alone = node.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL)
            if stands_alone or not epoch.admit(primitives):
                nodes += self._close(epoch)
                epoch = _Epoch(self._memory)
                if not stands_alone:
                    epoch.admit(primitives)
            if node.op is ops.CALL:
                live = self._liveness.after[origin].difference(origin.results)
                handler = origin.on_error.operands() if origin.on_error else []
                node.on_error = self._checkpoint(node, live.union(handler), inclusive=True)
                nodes.append(node.on_error)
            if stands_alone:
                nodes.append(node)
            if node.region is not None:
                self._place_in(node.region)
        region.nodes = nodes + self._close(epoch)

    def _close(self, epoch: _Epoch) -> list[Node]:
        fallible = list(filter(can_fail, epoch.nodes))
        if not fallible:
            return epoch.nodes
        first = epoch.nodes[0]
        checkpoint = self._checkpoint(first, self._liveness.before[self._origins[first]])
        for node in fallible:
            node.on_error = checkpoint
        return [checkpoint, *epoch.ordered()]

    def _checkpoint(self, node: Node, live: Iterable[Value], inclusive: bool = False) -> Node:
        """One for replay from `node`; if `inclusive`, the node may have made its writes."""
        memory = self._memory
        roots = sorted(live, key=memory.serial.__getitem__)
        needed: dict[Value, None] = {}
        work, seen = list(roots), set(roots)
        for value in work:
            reach = memory.reach(node, memory.defined(value)) + inclusive
            if self._expiry.get(value, 0) < reach:
                needed[value] = None
            else:
                operands = [v for v in self._calls[value].operands() if v not in seen]
                seen.update(operands)
                work += operands
        checkpoint = Node(CHECKPOINT, tuple(needed), location=node.location)
        self._places[checkpoint] = self._origins[node], roots, list(needed)
        return checkpoint

    def settle(self, graph: Graph) -> None:
        """Take the checkpoints out of the planned graph's regions, and fix what they give."""
        real = {value for node in graph.body.walk() for value in node.results}
        for region in regions(graph):
            for node, following in itertools.pairwise(region.nodes):
                if node.op is CHECKPOINT:
                    self._settle(node, real, following.op is ops.CALL)
            region.nodes = [node for node in region.nodes if node.op is not CHECKPOINT]

    def _settle(self, checkpoint: Node, real: set[Value], is_for_call: bool) -> None:
        origin, roots, needed = self._places[checkpoint]
        standing_for = dict(zip(needed, checkpoint.args, strict=True))
        given: dict[Value, Value] = {}
        work, seen = list(roots), set(roots)
        for value in work:
            if value in standing_for:
                given[value] = standing_for[value]
            elif value in real and self._memory.base(value) is value:
                given[value] = value
            else:
                operands = [v for v in self._calls[value].operands() if v not in seen]
                seen.update(operands)
                work += operands
        following = self._following[origin] if is_for_call else None
        stale = checkpoint.kwargs.get("stale", ())
        place = Checkpoint(self._traced, origin, tuple(given), following, len(stale))
        checkpoint.args = (*itertools.chain(*stale), *given.values())
        checkpoint.kwargs = {"checkpoint": place}
