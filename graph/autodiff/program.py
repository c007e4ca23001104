"""The forward code that is differentiated: its order, nesting, views and symbols."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from framefuse.graph import ops
from framefuse.graph.ir import Label, Node, Value, size_of
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ScalarType


class Program:
    """Primitives, library calls and control flow. A node also names the point just before it.

    nodes: those that run on the way to `nodes[-1]`, where the backward code will go. Their results
    are *visible* there. A jump to a label that is not among them leads away, as an exit does.
    inputs: the values to differentiate by. Like any array that is not a view, each is a *root*.
    """

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Value], bound: set[Symbol]) -> None:
        self.nodes, self.inputs = nodes, inputs
        self.position: dict[Node, int] = {}
        self.end: dict[Node, int] = {}  # the last position inside each node
        self.owners: dict[Node, tuple[Node, ...]] = {}  # outermost first
        self.following: dict[Node, Node] = {}
        self.producer: dict[Value, Node] = {}
        self.birth: dict[Value, Node] = {}  # the first point at which each value exists
        self.uses: Counter[Value] = Counter()
        self.targets: dict[Label | None, Node] = {}
        self.jumps: dict[Label | None, list[Node]] = defaultdict(list)
        self.bound_at: dict[Node, dict[Symbol, Value]] = {}  # the symbols that are new at a point
        self.bound_inside: dict[Node, set[Symbol]] = defaultdict(set)
        self._visit(nodes, (), (), bound)
        self.optional = self._optional()  # what only some jumps give a value

    def _visit(
        self,
        nodes: Sequence[Node],
        owners: tuple[Node, ...],
        born: Sequence[Value],
        bound: set[Symbol],
    ) -> None:
        bound = set(bound)
        self.following.update(zip(nodes, nodes[1:]))
        for node in nodes:
            self.position[node], self.owners[node] = len(self.position), owners
            self.birth.update(dict.fromkeys(born, node))
            new = {s: v for v in reversed(born) for s in symbols_bound_by([v]) if s not in bound}
            self.bound_at[node] = new
            bound.update(new)
            for owner in owners:
                self.bound_inside[owner].update(new)
            self.uses.update(node.operands())
            if node.op is ops.JUMP and node.label in self.targets:
                self.jumps[node.label].append(node)
            elif node.region is not None:
                if node.label is not None:
                    self.targets[node.label] = node
                self._visit(node.region.nodes, (*owners, node), node.region.params, bound)
            self.end[node] = len(self.position) - 1
            self.producer.update(dict.fromkeys(node.results, node))
            born = node.results

    def passed(self) -> Iterator[tuple[Any, Value]]:
        """Each operand that is passed along control flow, with the value that it becomes."""
        for label, node in self.targets.items():
            receivers = self.receivers(label)
            for jump in self.jumps[label]:
                yield from zip(jump.args, receivers, strict=True)
            if node.op is ops.LOOP:
                yield from zip(node.args[1:], receivers, strict=True)
                yield from zip(receivers, node.results)

    def _optional(self) -> set[Value | None]:
        found: set[Value | None] = {None}
        pairs = [pair for pair in self.passed() if pair[0] is None or isinstance(pair[0], Value)]
        while more := {new for old, new in pairs if old in found} - found:
            found |= more
        return found

    def receivers(self, label: Label | None) -> Sequence[Value]:
        """The values that a jump to this label defines."""
        node = self.targets[label]
        assert node.region is not None
        return node.region.params[1:] if node.op is ops.LOOP else node.results

    def is_visible(self, value: Value) -> bool:
        return value not in self.birth or not self.owners[self.birth[value]]

    def view_of(self, value: Value) -> Node | None:
        """The node that makes a value as a view of another."""
        node = self.producer.get(value)
        return node if node is not None and node.op.kind is ops.Kind.VIEW else None

    def root(self, value: Value) -> Value:
        while (view := self.view_of(value)) is not None:
            value = view.args[0]
        return value

    def loops_around(self, node: Node) -> list[Node]:
        return [owner for owner in self.owners[node] if owner.op is ops.LOOP]

    def first_after(self, position: int, sibling: Node) -> Node:
        """The first node past a position, in the region of `sibling`."""
        owners = self.owners[sibling]
        nodes = owners[-1].region.nodes if owners else self.nodes  # type: ignore[union-attr]
        return nodes[bisect.bisect_right(nodes, position, key=self.position.__getitem__)]

    def escapes(self, node: Node) -> list[Node]:
        """The jumps that leave a node for an enclosing one, and so skip what follows it."""
        start = self.position[node]
        return [
            jump
            for owner in self.owners[node]
            for jump in self.jumps.get(owner.label, ())
            if start < self.position[jump] <= self.end[node]
        ]

    def leads_away(self, nodes: Sequence[Node]) -> bool:
        """Whether the backward code is never reached from the start of this end of a region."""
        last = nodes[-1]
        if last is self.nodes[-1] or (last.op is ops.JUMP and last.label in self.targets):
            return False
        return not any(node.region is not None and self.escapes(node) for node in nodes)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if node.region is not None:
            yield from node.region.walk()


def trips(loop: Node) -> Size:
    """Of a counted loop."""
    return size_of(loop.args[0])


def symbols_bound_by(values: Iterable[Value]) -> list[Symbol]:
    """Those that these values bind, unless they are bound already."""
    return [size for value in values for size in value.sizes() if isinstance(size, Symbol)]


def is_complex_part(view: Node) -> bool:
    """Whether a view is `z.real` or `z.imag`."""
    whole, part = view.args[0].type, view.result.type
    is_half = whole.dtype.kind == "c" and whole.dtype.char.lower() == part.dtype.char
    return view.op is ops.REINTERPRET and is_half and whole.shape == part.shape


def is_random_stream(item: object) -> bool:
    cls = getattr(getattr(item, "type", None), "cls", None)
    return cls is not None and cls.__module__.startswith("numpy.random")


def has_memory(item: object) -> bool:
    """Whether it is an array, or an object that may hold one."""
    is_number = not isinstance(item, Value) or isinstance(item.type, ScalarType)
    return not is_number and not is_random_stream(item)
