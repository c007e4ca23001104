"""Replaces a branch by straight code, if its arms do the same but for a few harmless operations.

That removes the forks on a number's class that `unions.py` has made pointless, and turns
`if x > best: best, where = x, i` into selections, which cannot be mispredicted and run in vectors.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import attrs

from framefuse.backends.c.host.float_checks import may_signal
from framefuse.backends.c.host.unions import copy, is_copy
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.types import INT, ScalarType

_MOST_WASTED = 4  # operations of an arm that are done whether or not it is taken
_MOST_SELECTIONS = 8
_ADD = ops.OPS["add"]
_HARMLESS = frozenset(
    """
    add subtract multiply negative absolute fabs cast where minimum maximum logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    equal not_equal less less_equal greater greater_equal
    """.split()
)


def straighten(graph: Graph) -> None:
    _Straightener().region(graph.body)


class _Straightener:
    def __init__(self) -> None:
        self._originals: dict[Value, Any] = {}  # of the values that are copies
        self._arriving: dict[Label | None, tuple[Value, ...]] = {}

    def region(self, region: Region) -> None:
        nodes = []
        for node in region.nodes:
            if is_copy(node):
                self._originals[node.result] = self._original(node.args[0])
            if node.region is not None:
                self._arriving[node.label] = node.arriving
                self.region(node.region)
            nodes += self._opened(node) if node.op is ops.BLOCK else [node]
        for position in reversed(range(len(nodes))):
            if nodes[position].op is ops.IF:
                if (joined := self._joined(nodes[position], nodes[position + 1 :])) is None:
                    break
                nodes[position:] = joined
        region.nodes = nodes

    def _original(self, operand: Any) -> Any:
        return self._originals.get(operand, operand) if isinstance(operand, Value) else operand

    def _identity(self, operand: Any) -> Hashable:
        original = self._original(operand)
        return original if isinstance(original, Value) else repr(original)

    def _copy(self, result: Value, source: Any) -> Node:
        self._originals[result] = self._original(source)
        return copy(result, source)

    def _opened(self, block: Node) -> list[Node]:
        """The nodes of a block that is left only at its end."""
        assert block.region is not None
        *inside, last = block.region.nodes
        jumps = [node for node in block.region.walk() if node.label is block.label]
        if jumps != [last] or not all(isinstance(v.type, ScalarType) for v in block.results):
            return [block]
        passed = (v.type.cls() if arg is None else arg for v, arg in zip(block.results, last.args))
        return inside + list(map(self._copy, block.results, passed))

    def _joined(self, test: Node, rest: list[Node]) -> list[Node] | None:
        assert test.region is not None
        arms = (test.region.nodes, rest) if test.kwargs["expected"] else (rest, test.region.nodes)
        ends = [arm[-1] for arm in arms]
        if any(end.op is not ops.JUMP or end.label is not ends[0].label for end in ends):
            return None
        bodies = [arm[:-1] for arm in arms]
        if any(node.on_error or not _is_scalar(node) for body in bodies for node in body):
            return None
        stores = [_take_last_store(body) for body in bodies]
        if len({store and (store.args[0], tuple(store.kwargs["index"])) for store in stores}) > 1:
            return None
        before = dict(self._originals)
        nodes = self._overlaid(*bodies)
        if nodes is not None and self._select(test.args[0], nodes, stores, ends):
            return nodes
        self._originals = before
        return None

    def _overlaid(self, first: list[Node], second: list[Node]) -> list[Node] | None:
        """Both, with what they have in common done once."""
        if any(node.op is ops.STORE for node in (*first, *second)):
            return None
        made = {self._key(node): node for node in first if not is_copy(node)}
        nodes, common = list(first), set()
        for node in second:
            if is_copy(node):
                nodes.append(self._copy(node.result, node.args[0]))
            elif (same := made.get(self._key(node))) is not None:
                common |= {node, same}
                nodes.append(self._copy(node.result, same.result))
            else:
                nodes.append(node)
        for arm in (first, second):
            wasted = [node for node in arm if node not in common and not is_copy(node)]
            if len(wasted) > _MOST_WASTED or not all(map(_is_harmless, wasted)):
                return None
        return nodes

    def _key(self, node: Node) -> Hashable:
        kind, operands = node.result.type, tuple(map(self._identity, node.args))
        if node.op is ops.WHERE:
            kind = kind.dtype
        elif kind == INT:  # how it is written depends on the bounds of these very operands
            operands = (*operands, *node.operands())
        named = {name: tuple(x) if type(x) is list else x for name, x in node.kwargs.items()}
        return node.op, kind, operands, frozenset(named.items())

    def _select(
        self, condition: Any, nodes: list[Node], stores: list[Any], ends: list[Node]
    ) -> bool:
        """Add the nodes that choose between what the arms store and pass, unless they are many."""
        count = len(nodes)

        def emit(op: ops.Op, kind: Any, *args: Any) -> Value:
            nodes.append(Node(op, args, results=(Value(kind),)))
            return nodes[-1].result

        def chosen(kind: Any, then: Any, otherwise: Any) -> Any:
            if then is None or self._identity(then) == self._identity(otherwise):
                return otherwise
            if otherwise is None:
                return then
            steps = [self._step(nodes, *pair) for pair in ((then, otherwise), (otherwise, then))]
            if kind != INT or not any(steps):
                return emit(ops.WHERE, kind, condition, then, otherwise)
            # The C compiler keeps a branch to choose a sum, but not to choose a term.
            return emit(
                _ADD, INT, otherwise if steps[0] else then, emit(ops.WHERE, INT, condition, *steps)
            )

        kinds = [value.type for value in self._arriving[ends[0].label]]
        passed = tuple(map(chosen, kinds, ends[0].args, ends[1].args))
        selected = [node.result.type for node in nodes[count:]]
        if stores[0] is not None:
            array = stores[0].args[0]
            element = array.type.dtype.type
            given = [
                s.args[1] if isinstance(s.args[1], Value) else element(s.args[1]) for s in stores
            ]
            nodes.append(attrs.evolve(stores[0], args=(array, chosen(ScalarType(element), *given))))
        nodes.append(attrs.evolve(ends[0], args=passed))
        return len(selected) <= _MOST_SELECTIONS and all(
            isinstance(k, ScalarType) for k in selected
        )

    def _step(self, nodes: list[Node], total: Any, start: Any) -> int:
        """The constant by which one of the nodes makes `total` of `start`; else 0."""
        for node in nodes:
            if node.op is _ADD and node.result is self._original(total):
                if (
                    self._identity(node.args[0]) is self._identity(start)
                    and type(node.args[1]) is int
                ):
                    return node.args[1]
        return 0


def _is_scalar(node: Node) -> bool:
    return node.op.kind is ops.Kind.ELEMENTWISE or node.op in (ops.LOAD, ops.STORE, ops.SIZE)


def _take_last_store(body: list[Node]) -> Node | None:
    """Remove a store after which no memory is touched."""
    touching = [node for node in body if node.op in (ops.LOAD, ops.STORE)]
    if not touching or touching[-1].op is not ops.STORE:
        return None
    body.remove(touching[-1])
    return touching[-1]


def _is_harmless(node: Node) -> bool:
    if node.op.name in ("floor_divide", "remainder"):
        divisor = node.args[1]
        return node.result.type == INT and isinstance(divisor, int) and divisor > 0
    return (
        node.op.name in _HARMLESS and not may_signal(node) and not node.kwargs.get("warn_overflow")
    )
