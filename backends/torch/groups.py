"""A group: calls with expansions that are to run as one."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import attrs
import torch

from framefuse.graph import ops, sizes
from framefuse.graph.builder import can_fail
from framefuse.graph.ir import Graph, Node, Region, Value, leaves
from framefuse.graph.sizes import AXES, Condition, Expr, Symbol
from framefuse.graph.types import TensorType, contiguous_strides
from framefuse.runtime.references import Exactly
from framefuse.runtime.tensors import PLAIN_CLASSES


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, TensorType)


def is_plain_on(value: Value, place: torch.device) -> bool:
    return is_tensor(value) and value.type.place == place and value.type.cls in PLAIN_CLASSES


def needs_gradient(value: Value) -> bool:
    return is_tensor(value) and value.type.requires_grad


def expansion_of(node: Node) -> list[Node]:
    return (node.call and node.call.expansion) or []


def is_view(node: Node) -> bool:
    return bool(node.aliases) and not node.writes


def is_size_query(node: Node) -> bool:
    return {primitive.op for primitive in expansion_of(node)} == {ops.SIZE}


def is_plain_tensor(tensor: Any) -> bool:
    """Whether its address and strides tell its values, so that a kernel can read it.

    They do not for one that is batched, sparse, negated lazily, or symbolic zeros.
    """
    is_stored = type(tensor) in PLAIN_CLASSES and torch._C._has_storage(tensor)
    return is_stored and not tensor.is_neg() and not tensor._is_zerotensor()


def escaping_values(nodes: Sequence[Node]) -> set[Value]:
    """What the user's other code may come to hold."""
    found: set[Value] = set()
    for node in reversed(nodes):
        if node.call is None or (node.call.effect and not any(map(is_tensor, node.results))):
            found.update(node.operands())
        elif found.intersection(node.results):
            found.update(node.aliases)
    return found


def is_recorded(node: Node) -> bool:
    """Whether autograd records it. A view may need a gradient even where none is recorded."""
    return not is_view(node) and any(map(needs_gradient, node.results))


def packed(kind: Any) -> Any:
    """Dense, with the axes in the same order."""
    steps = [sizes.estimate(stride) for stride in kind.strides]
    order = sorted(range(kind.ndim), key=lambda axis: -steps[axis]) if all(steps) else None
    return attrs.evolve(kind, strides=contiguous_strides(kind.shape, order))


def symbols_among(items: Iterable[Any]) -> list[Symbol]:
    measured = (item.size if isinstance(item, Condition) else item for item in items)
    found = {s for size in measured if isinstance(size, Expr) for s in sizes.symbols(size)}
    return sizes.in_order(found.difference(AXES))


@attrs.frozen(eq=False, slots=False)
class Group:
    """outputs: the new tensors that other calls use. None is a view."""

    nodes: list[Node]
    outputs: list[Value]

    @functools.cached_property
    def inputs(self) -> list[Value]:
        made = {result for node in self.nodes for result in node.results}
        used = (value for node in self.nodes for value in node.operands())
        return [value for value in dict.fromkeys(used) if value not in made]

    @functools.cached_property
    def primitives(self) -> list[Node]:
        return [primitive for node in self.nodes for primitive in expansion_of(node)]

    @functools.cached_property
    def written(self) -> list[Value]:
        """The inputs that it changes, themselves or through its own views of them."""
        changed = {value for node in self.nodes for value in node.writes}
        for node in reversed(self.nodes):
            if changed.intersection(node.results):
                changed.update(node.aliases)
        return [value for value in self.inputs if value in changed]

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        values = [*self.inputs, *(result for node in self.primitives for result in node.results)]
        mentioned = leaves([(node.args, node.kwargs) for node in self.primitives])
        return symbols_among([*mentioned, *(size for value in values for size in value.sizes())])

    @property
    def is_recorded(self) -> bool:
        return any(map(needs_gradient, self.outputs))

    @property
    def device(self) -> str:
        return next(v.type.device for v in (*self.outputs, *self.written))

    def as_graph(self) -> Graph:
        """The user's own calls, from the inputs to the outputs."""
        nodes = [attrs.evolve(node, on_error=None) for node in self.nodes]
        leaving = Node(ops.EXIT, tuple(self.outputs), {"index": 0})
        return Graph(Region(tuple(self.inputs), [*nodes, leaving]))

    def key(self) -> Hashable:
        """Equal for groups that do the same, as the layers of a model do."""
        numbers: dict[Value, int] = {}

        def describe(item: Any) -> Hashable:
            if isinstance(item, Value):
                return numbers.setdefault(item, len(numbers)), item.type, item.size
            if type(item) is slice:
                return slice, describe((item.start, item.stop, item.step))
            if type(item) is dict:
                return dict, describe([*item.items()])
            if type(item) in (tuple, list):
                return type(item), *map(describe, item)
            return Exactly(item)

        calls = [(n.call and n.call.target, n.args, n.kwargs, n.results) for n in self.nodes]
        # An error must name the right line.
        places = [node.location for node in self.primitives if can_fail(node)]
        return describe((calls, self.outputs)), *places
