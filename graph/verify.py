"""Checks that a graph is well formed, before any backend sees it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value, leaves
from framefuse.graph.printer import Printer
from framefuse.graph.sizes import AXES, Condition, Expr, Size, Symbol
from framefuse.graph.types import BOOL, ArrayType, ObjectType, scalar_type_of


class InvalidGraph(Exception):
    """A fault in framefuse, not in the user's code."""


def verify(graph: Graph) -> None:
    """Every value and symbol is defined before its use, and jumps fit their targets."""
    _Verifier().region(graph.body, None)


class _Verifier:
    def __init__(self) -> None:
        self._visible: dict[object, None] = dict.fromkeys(AXES)  # a stack of values and symbols
        self._defined: set[Value] = set()
        self._targets: dict[Label | None, Sequence[Value]] = {}

    def _leave(self, mark: int) -> None:
        while len(self._visible) > mark:
            self._visible.popitem()

    def region(self, region: Region, owner: Node | None) -> None:
        mark = len(self._visible)
        self._define(region.params, owner)
        _expect(bool(region.nodes), "has an empty region", owner)
        for node in region.nodes:
            last = node is region.nodes[-1]
            _expect(node.ends_region == last, "is out of place at the end of its region", node)
            self._node(node)
        self._leave(mark)

    def _node(self, node: Node) -> None:
        self._uses(node)
        if node.on_error is not None:
            self._uses(node.on_error)
        if node.call is not None and node.call.expansion is not None:
            self._expansion(node, node.call.expansion)
        elif node.op is ops.JUMP:
            _expect(node.label in self._targets, "has no enclosing target", node)
            _pass(node.args, self._targets[node.label], node)
        elif node.op is ops.IF:
            _expect(node.args[0].type == BOOL, "tests something that is not a bool", node)
        if node.region is not None:
            self._targets[node.label] = node.results
            if node.op is ops.LOOP:
                self._targets[node.label] = node.region.params[1:]
                _pass(node.args[1:], node.region.params[1:], node)
            self.region(node.region, node)
            self._targets.pop(node.label, None)
        self._define(node.results, node)

    def _expansion(self, node: Node, expansion: list[Node]) -> None:
        mark = len(self._visible)
        for primitive in expansion:
            _expect(primitive.op.kind is not ops.Kind.CONTROL, "expands to control flow", node)
            self._node(primitive)
        _expect(all(r in self._visible for r in node.results), "leaves a result undefined", node)
        self._leave(mark)
        self._defined.difference_update(node.results)

    def _uses(self, node: Node) -> None:
        for leaf in leaves((node.args, node.kwargs)):
            if isinstance(leaf, Value):
                _expect(leaf in self._visible, "uses a value that is not in scope", node)
            elif isinstance(leaf, Expr | Condition):
                _expect(node.call is None, "passes a symbolic size to the user's call", node)
                self._bound([leaf.size if isinstance(leaf, Condition) else leaf], node)

    def _define(self, values: Sequence[Value], node: Node | None) -> None:
        for value in values:
            _expect(value not in self._defined, "defines a value again", node)
            self._defined.add(value)
            self._visible[value] = None
            self._visible.update((s, None) for s in value.sizes() if isinstance(s, Symbol))
        for value in values:
            self._bound(value.sizes(), node)

    def _bound(self, used: Iterable[Size], node: Node | None) -> None:
        bound = all(symbol in self._visible for size in used for symbol in sizes.symbols(size))
        _expect(bound, "uses a symbol that nothing binds", node)


def _pass(arguments: Sequence[Any], params: Sequence[Value], node: Node) -> None:
    _expect(len(arguments) == len(params), "passes the wrong number of values", node)
    for argument, param in zip(arguments, params, strict=True):
        found = argument.type if isinstance(argument, Value) else scalar_type_of(argument)
        if isinstance(param.type, ArrayType) and isinstance(found, ArrayType):
            fits = (found.dtype, found.ndim) == (param.type.dtype, param.type.ndim)
        elif isinstance(param.type, ObjectType):
            fits = isinstance(found, ObjectType)
        else:
            fits = found == param.type
        _expect(fits or argument is None, "passes a value of the wrong type", node)


def _expect(holds: bool, complaint: str, node: Node | None) -> None:
    if not holds:
        subject = "the graph" if node is None else f"`{Printer().node(node)}` at {node.location}"
        raise InvalidGraph(f"{subject} {complaint}")
