"""Which roots each write changes, and which version of a root each point sees.

An array that is passed along a jump becomes a new root, with an adjoint of its own. That is right
as long as nothing is written through one root and then read through another.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.program import Program, has_memory, trips
from framefuse.graph.ir import Label, Node, Value
from framefuse.graph.types import ObjectType


@attrs.define
class _State:
    """pairs: roots that may share memory, both ways round. stale: those changed through another."""

    pairs: frozenset[tuple[Value, Value]] = frozenset()
    stale: dict[Value, Node] = attrs.Factory(dict)

    def group(self, root: Value) -> set[Value]:
        return {root, *(other for one, other in self.pairs if one is root)}

    def joined(self, other: _State | None) -> _State:
        return self if other is None else _State(self.pairs | other.pairs, self.stale | other.stale)

    def defined(self, sources: dict[Value, Sequence[Value]]) -> _State:
        """After each of these values has become, all at once, any one of some roots."""
        groups = {new: set().union(*map(self.group, old)) for new, old in sources.items()}
        pairs = {pair for pair in self.pairs if pair[0] not in sources and pair[1] not in sources}
        stale = {root: write for root, write in self.stale.items() if root not in sources}
        for new, group in groups.items():
            partners = group.difference(sources)
            partners.update(o for o in groups if o is not new and not group.isdisjoint(sources[o]))
            pairs.update(pair for other in partners for pair in ((new, other), (other, new)))
            stale.update((new, self.stale[old]) for old in sources[new] if old in self.stale)
        return _State(frozenset(pairs), stale)


class Sharing:
    """changed: for each node that writes, every root that it may change.

    stale_reads: for each root that is used after a write through another, that write.
    """

    def __init__(self, program: Program, is_fresh: Callable[[Node], bool]) -> None:
        self._program, self._is_fresh = program, is_fresh
        self.changed: dict[Node, set[Value]] = defaultdict(set)
        self.stale_reads: dict[Value, Node] = {}
        self._arriving: dict[Label | None, _State | None] = {}
        self._writes: dict[Value, list[int]] = defaultdict(list)
        if any(node.writes for node in program.position):
            self._run(program.nodes, _State())
        for node in sorted(self.changed, key=program.position.__getitem__):
            for root in self.changed[node]:
                self._writes[root].append(program.position[node])

    def _run(self, nodes: Sequence[Node], state: _State | None) -> None:
        for node in nodes:
            if state is None:
                return
            if node.op is ops.IF:
                self._run(node.region.nodes, state)  # type: ignore[union-attr]
            elif node.op is ops.BLOCK:
                self._arriving[node.label] = None
                self._run(node.region.nodes, state)  # type: ignore[union-attr]
                state = self._arriving[node.label]
            elif node.op is ops.LOOP:
                state = self._loop(node, state)
            elif node.op is ops.JUMP and node.label in self._program.targets:
                passed = self._passed(state, node.args, self._program.receivers(node.label))
                self._arriving[node.label] = passed.joined(self._arriving[node.label])
            elif node.op.kind not in (ops.Kind.CONTROL, ops.Kind.VIEW):
                state = self._step(node, state)

    def _loop(self, loop: Node, state: _State) -> _State:
        assert loop.region is not None
        carried = loop.region.params[1:]
        head = self._passed(state, loop.args[1:], carried)
        while True:
            self._arriving[loop.label] = None
            self._run(loop.region.nodes, head)
            before, head = head, head.joined(self._arriving[loop.label])
            if (head.pairs, head.stale.keys()) == (before.pairs, before.stale.keys()):
                is_entered = loop.args[0] is not None and sizes.nonnegative(trips(loop) - 1)
                last = self._arriving[loop.label] if is_entered else head
                return self._passed(last or head, carried, loop.results)

    def _roots(self, items: Iterable[Any]) -> list[Value]:
        return [self._program.root(item) for item in items if has_memory(item)]

    def _passed(self, state: _State, args: Sequence[Any], receivers: Sequence[Value]) -> _State:
        pairs = zip(receivers, args)
        return state.defined({new: self._roots([old]) for new, old in pairs if has_memory(new)})

    def _step(self, node: Node, state: _State) -> _State:
        used = self._roots(node.operands())
        self.stale_reads.update((root, state.stale[root]) for root in used if root in state.stale)
        for root in self._roots(node.writes):
            group = state.group(root)
            self.changed[node] |= group
            if len(group) > 1:
                state = _State(state.pairs, state.stale | dict.fromkeys(group - {root}, node))
        results = list(filter(has_memory, node.results))
        shared = [] if self._is_fresh(node) else self._roots(node.aliases)
        if results and (shared or state.pairs):
            state = state.defined(dict.fromkeys(results, shared))
        if node.call is not None and node.call.effect:  # an object may keep what it is given
            holders = [value for value in (*used, *results) if isinstance(value.type, ObjectType)]
            state = state.defined(dict.fromkeys(holders, used))
        return state

    def version(self, root: Value, reader: Node) -> Node:
        """The earliest point from which `root` stays as `reader` finds it."""
        program, writes = self._program, self._writes.get(root, [])
        earlier = bisect.bisect_left(writes, program.position[reader])
        since = program.position[program.birth[root]] - 1 if root in program.birth else -1
        since = max(since, writes[earlier - 1]) if earlier else since
        for owner in reversed(program.owners[reader]):
            if program.position[owner] <= since:
                break
            if owner.op is ops.LOOP and self._is_written(root, owner, program.end[owner]):
                break
            reader = owner
        return program.first_after(since, reader)

    def is_final(self, root: Value, version: Node) -> bool:
        """Whether the backward code would find the root as it is at that point."""
        program = self._program
        return not program.owners[version] and not self._is_written(root, version, float("inf"))

    def _is_written(self, root: Value, start: Node, end: float) -> bool:
        writes = self._writes.get(root, [])
        first = bisect.bisect_left(writes, self._program.position[start])
        return first < len(writes) and writes[first] <= end
