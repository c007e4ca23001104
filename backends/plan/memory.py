"""Facts about one state of an inlined graph: positions, shared memory, writes and symbols."""

from __future__ import annotations

import bisect
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from framefuse.backends.plan.ops import CHECKPOINT
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value, leaves
from framefuse.graph.sizes import Condition, Expr, Symbol
from framefuse.graph.types import ArrayType, ObjectType, ScalarType

NEVER = sys.maxsize  # the position of what does not happen

_SET_ERROR_STATE = (np.errstate.__enter__, np.errstate.__exit__, np.seterr)
_PASSES_ON = (ops.CALL, ops.JUMP, ops.LOOP, ops.EXIT, CHECKPOINT)


class Memory:
    """A position counts nodes in program order. A base is an array that is not a view."""

    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, int] = {}
        self.producer: dict[Value, Node] = {}
        self.operands: dict[Node, list[Value]] = {}
        self.serial: dict[Value, int] = {}  # in order of definition
        self.last_use: dict[Value, int] = {}
        self._binds: dict[Node | None, list[Symbol]] = defaultdict(list)
        self._overlapping = graph.overlapping
        self._defined: dict[Value, int] = {}
        self._base: dict[Value, Value] = {}
        self._escaping: set[Value] = set()
        self._loops: dict[Node, tuple[Node, ...]] = {}
        self._end: dict[Node, int] = {}
        self._writes: dict[Value, list[int]] = defaultdict(list)
        # Values that are one of several others: for each way in, what arrives, and where they meet.
        self._incoming: dict[Value, list[Any]] = {}
        self._meeting: dict[Value, object] = {}
        self._targets: dict[Label | None, Sequence[Value]] = {}
        self._in_scope: dict[Symbol, None] = {}
        self._aliasing: dict[tuple[Value, Value], bool] = {}
        self._clobbers: dict[Value, list[int]] = {}
        self._error_states: list[int] = []  # the positions at which that changes
        self._visit(graph.body, ())

    def _visit(self, region: Region, loops: tuple[Node, ...], owner: Node | None = None) -> None:
        outer_symbols = len(self._in_scope)
        self._define(region.params, None, owner)
        for node in region.nodes:
            self._loops[node] = loops
            self._record(node)
            if node.region is not None:
                self._visit(node.region, (*loops, node) if node.op is ops.LOOP else loops, node)
                self._end[node] = len(self.position)
            self._define(node.results, node)
        while len(self._in_scope) > outer_symbols:
            self._in_scope.popitem()

    def _record(self, node: Node) -> None:
        position = self.position[node] = len(self.position) + 1
        operands = self.operands[node] = node.operands()
        self.last_use.update(dict.fromkeys(operands, position))
        for value in node.writes:
            self._writes[self.base(value)].append(position)
        if node.call is not None and any(node.call.target is each for each in _SET_ERROR_STATE):
            self._error_states.append(position)
        if node.op in _PASSES_ON:
            self._escaping.update(map(self.base, operands))
        if node.op is ops.BLOCK:
            self._targets[node.label] = node.results
        elif node.op is ops.LOOP:
            assert node.region is not None
            carried = self._targets[node.label] = node.region.params[1:]
            self._pass(node.args[1:], carried, node.label)
            self._pass(carried, node.results, node)
        elif node.op is ops.JUMP:
            self._pass(node.args, self._targets[node.label], node.label)
        elif node.op.kind is ops.Kind.VIEW:
            self._base[node.result] = self.base(node.args[0])
        elif node.aliases:
            self._incoming.update((result, list(node.aliases)) for result in node.results)

    def _pass(self, values: Iterable[Any], params: Iterable[Value], meeting: object) -> None:
        for value, param in zip(values, params):
            self._incoming.setdefault(param, []).append(value)
            self._meeting[param] = meeting

    def _define(
        self, values: Iterable[Value], node: Node | None, owner: Node | None = None
    ) -> None:
        for value in values:
            self._defined[value], self.serial[value] = len(self.position), len(self.serial)
            if node is not None:
                self.producer[value] = node
            for size in value.sizes():
                if isinstance(size, Symbol) and size not in self._in_scope:
                    self._in_scope[size] = None
                    self._binds[node or owner].append(size)

    def base(self, value: Value) -> Value:
        return self._base.get(value, value)

    def defined(self, value: Value) -> int:
        return self._defined.get(value, NEVER)

    def loops_around(self, node: Node) -> tuple[Node, ...]:
        return self._loops[node]

    def binds(self, node: Node) -> list[Symbol]:
        """The symbols that a node binds, through its results or its region's parameters."""
        return self._binds.get(node, [])

    def escapes(self, value: Value) -> bool:
        """Whether its base reaches a library call, a jump, an exit or a checkpoint."""
        return self.base(value) in self._escaping

    def is_allocated(self, value: Value) -> bool:
        """Whether its base is made by a primitive, or by the planner since these facts."""
        base = self.base(value)
        if base not in self.producer:
            return base not in self._defined
        return self.producer[base].op.kind not in (ops.Kind.CALL, ops.Kind.CONTROL)

    def is_private(self, value: Value) -> bool:
        """Whether only primitives touch its memory, and only through its base and views."""
        return self.is_allocated(value) and not self.escapes(value)

    def may_alias(self, a: Value, b: Value) -> bool:
        """Whether two values that are in scope together may share memory."""
        a, b = self.base(a), self.base(b)
        if a is b:
            return True
        if (a, b) not in self._aliasing:
            both_are_shared = not self.is_private(a) and not self.is_private(b)
            self._aliasing[a, b] = both_are_shared and self._meet(a, b)
        return self._aliasing[a, b]

    def _meet(self, first: Value, second: Value) -> bool:
        """Trace the younger of each pair to where it came from: a new array meets nothing older.

        Values that arrive together are traced together, so swapped buffers stay apart.
        """
        work: list[tuple[Any, Any]] = [(first, second)]
        seen = set()
        while work:
            pair = work.pop()
            if not all(isinstance(v, Value) and not isinstance(v.type, ScalarType) for v in pair):
                continue
            old, young = sorted(map(self.base, pair), key=self.defined)
            if old is young or ObjectType in (type(old.type), type(young.type)):
                return True
            if old in self._overlapping and young in self._overlapping:
                return True
            if (old, young) not in seen:
                seen.add((old, young))
                if young in self._meeting and self._meeting[young] is self._meeting.get(old):
                    work += zip(self._incoming[old], self._incoming[young])
                else:
                    work += [(old, source) for source in self._incoming.get(young, ())]
        return False

    def clobbers(self, array: Value) -> list[int]:
        """The positions of the writes that may change an array, in order."""
        base = self.base(array)
        if base not in self._clobbers:
            others = [base] if self.is_private(base) else list(self._writes)
            found = (self._writes.get(other, ()) for other in others if self.may_alias(base, other))
            born = self._defined.get(base, 0)
            self._clobbers[base] = sorted(p for positions in found for p in positions if p > born)
        return self._clobbers[base]

    def version(self, array: Value, position: int) -> int:
        """How many writes that may change an array come before a position."""
        return bisect.bisect_left(self.clobbers(array), position)

    def next_write(self, array: Value, position: int) -> int:
        """The first position after this one at which an array may change.

        A change of NumPy's error state counts too, so that no work on the array moves across it.
        """
        return min(_after(self.clobbers(array), position), _after(self._error_states, position))

    def reach(self, node: Node, since: int) -> int:
        """A position past all that can run between `since` and a node.

        That is the node's own, unless it is in a loop that started after `since`.
        """
        for loop in self._loops[node]:
            if self.position[loop] > since:
                return self._end[loop] + 1
        return self.position[node]

    def is_unchanged(self, array: Value, since: int, node: Node) -> bool:
        """Whether `node` finds in an array what was there just after position `since`."""
        return self.next_write(array, since) >= self.reach(node, since)

    def enters_loop(self, node: Node, since: int) -> bool:
        return self.reach(node, since) != self.position[node]


def _after(positions: list[int], position: int) -> int:
    found = bisect.bisect_right(positions, position)
    return positions[found] if found < len(positions) else NEVER


def is_array(item: object) -> bool:
    return isinstance(item, Value) and isinstance(item.type, ArrayType)


def mentioned_symbols(node: Node) -> set[Symbol]:
    """The symbols in a node's operands that are sizes, and in the types of what it defines."""
    used = [
        leaf.size if isinstance(leaf, Condition) else leaf
        for leaf in leaves((node.args, node.kwargs))
        if isinstance(leaf, Expr | Condition)
    ]
    params = () if node.region is None else node.region.params
    used += [size for value in (*node.results, *params) for size in value.sizes()]
    return set().union(*map(sizes.symbols, used))
