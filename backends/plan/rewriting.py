"""What the passes over primitives share: a way to replace nodes, and to write new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph import ops
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Graph, Node, Region, Value, map_leaves
from framefuse.graph.sizes import Size
from framefuse.graph.types import ArrayType, contiguous_strides

# select(bool, x, y): as `where`, but only the chosen operand is computed.
SELECT = ops.define("select", ops.Kind.ELEMENTWISE)

# While planning, three kinds of primitive may also have `where=`, a mask that broadcasts to what
# they run over: ASSIGN and REDUCE skip the other elements, and an ELEMENTWISE result is undefined
# there.

Origins = dict[Node, Node]  # for each node, the one in the traced graph that it comes from


class Emitter(Builder):
    """Collects the primitives that stand for one node."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.location = node.location

    def define(self, result: Value, op: ops.Op, *args: Any, **kwargs: Any) -> Value:
        self.nodes.append(Node(op, args, kwargs, (result,), location=self.location))
        return result

    def elementwise(self, name: str, *args: Any, dtype: Any = None) -> Value:
        """An op whose result is like its first operand."""
        model = args[0].type
        return self.emit(ops.OPS[name], *args, type=dense(model, model.shape, dtype))

    def view(self, array: Value, shape: Sequence[Size], index: Sequence[Size]) -> Value:
        """A view for other primitives to read. Planning looks through it, so strides are moot."""
        return self.emit(ops.VIEW, array, type=dense(array.type, shape), index=tuple(index))


def dense(
    model: ArrayType, shape: Sequence[Size], dtype: Any = None, order: Sequence[int] | None = None
) -> ArrayType:
    """The type of a new array of the model's library and device."""
    dtype = model.dtype if dtype is None else np.dtype(dtype)
    strides = contiguous_strides(shape, order)
    return attrs.evolve(model, dtype=dtype, shape=tuple(shape), strides=strides, writeable=True)


def regions(graph: Graph) -> list[Region]:
    return [graph.body, *(node.region for node in graph.body.walk() if node.region)]


def replace_nodes(
    region: Region, rule: Callable[[Node], Iterable[Node] | None], origins: Origins
) -> None:
    """Put in each node's place what `rule` gives for it, unless that is None."""
    nodes: list[Node] = []
    for node in region.nodes:
        replacement = rule(node)
        if node.region is not None:
            replace_nodes(node.region, rule, origins)
        for new in [node] if replacement is None else replacement:
            origins[new] = origins[node]
            nodes.append(new)
    region.nodes = nodes


def rename_operands(node: Node, rename: Callable[[Value], Value]) -> None:
    def leaf(item: Any) -> Any:
        return rename(item) if isinstance(item, Value) else item

    node.args, node.kwargs = map_leaves(leaf, (node.args, node.kwargs))
    if node.call is not None:
        writes, aliases = map_leaves(leaf, (node.call.writes, node.call.aliases))
        node.call = attrs.evolve(node.call, writes=writes, aliases=aliases)
