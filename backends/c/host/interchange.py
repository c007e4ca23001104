"""Turns a loop over planes inside out, when it is the loop that walks along memory.

In `for k in ...: a[:, :, k] = f(a[:, :, k - 1])` each kernel touches one element of every cache
line. If its first axis becomes a loop around the user's, a row stays in the cache for all `k`, and
rows can go to different threads. Each element still sees its operations in the same order.
"""

from __future__ import annotations

import attrs

from framefuse.backends.c.host import dependence, ranges
from framefuse.backends.plan import ops as plan_ops
from framefuse.backends.plan.kernel import Axis, element_offset
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import INT

_CACHED_BYTES = 1 << 19  # arrays up to here stay in the cache in any order


def interchange_loops(graph: Graph) -> None:
    nodes = graph.nodes
    views = {node.result: node for node in nodes if node.op.kind is ops.Kind.VIEW}
    for region in (graph.body, *(node.region for node in nodes if node.region)):
        for loop in [node for node in region.nodes if node.op is ops.LOOP]:
            if (axes := _first_axes(loop)) and _walks_along_memory(loop, views):
                count, outer = _turned(loop, axes)
                proof = dependence.prove_independent(
                    outer, views, Aliases(graph).may_alias, _is_fixed(outer)
                )
                if proof is not None and not proof.conditions and not proof.apart:
                    position = region.nodes.index(loop)
                    region.nodes[position : position + 1] = [count, outer]


def _is_fixed(loop: Node) -> ranges.IsFixed:
    """A symbol that a value inside merely repeats counts as varying too, which is safe."""
    assert loop.region is not None
    scalars = [
        value for node in loop.region.walk() for value in node.results if value.size is not None
    ]
    counters = [ranges.counter(node) for node in (loop, *loop.region.walk()) if node.op is ops.LOOP]
    varying = {*counters, *(value.size for value in scalars)}
    return lambda symbol: symbol not in varying


def _first_axes(loop: Node) -> list[Axis]:
    """Those of the kernels, if the body only prepares and runs kernels that agree on them."""
    assert loop.region is not None
    if not dependence.is_self_contained(loop):
        return []
    axes = []
    for node in loop.region.nodes[:-1]:
        if node.op is plan_ops.KERNEL and node.kwargs["kernel"].axes:
            axes.append(node.kwargs["kernel"].axes[0])
        elif node.on_error or node.op.kind not in (
            ops.Kind.VIEW,
            ops.Kind.SCALAR,
            ops.Kind.ELEMENTWISE,
        ):
            return []
    extents, is_fixed = {axis.extent for axis in axes}, _is_fixed(loop)
    if len(extents) != 1 or not all(map(is_fixed, sizes.symbols(axes[0].extent))):
        return []
    later = {
        a.index
        for n in loop.region.nodes
        if n.op is plan_ops.KERNEL
        for a in n.kwargs["kernel"].axes[1:]
    }
    return axes if {axis.index for axis in axes} == {axes[0].index} - later else []


def _walks_along_memory(loop: Node, views: dict[Value, Node]) -> bool:
    """Whether the arrays written are large, and each has its least stride along the counter."""
    writes = [access for access in dependence.accesses(loop, views) if access.writes]
    for access in writes:
        kind = access.array.type
        if access.index is None or sizes.estimate(kind.size) * kind.dtype.itemsize <= _CACHED_BYTES:
            return False
        offset = element_offset(access.array, access.index)
        steps = {symbol: _step(offset, symbol) for symbol in access.extents}
        own = steps.pop(ranges.counter(loop))
        if not 0 < own < min(filter(None, steps.values()), default=0):
            return False
    return bool(writes)


def _step(offset: sizes.Size, symbol: Symbol) -> int:
    parts = sizes.split_linear(offset, symbol)
    return abs(sizes.estimate(parts[0])) if parts else 0


def _turned(loop: Node, axes: list[Axis]) -> tuple[Node, Node]:
    """The new loop, after the node that gives its trip count. Its counter is the axis's index."""
    assert loop.region is not None

    def without_first_axis(node: Node) -> Node:
        if node.op is not plan_ops.KERNEL:
            return node
        kernel = node.kwargs["kernel"]
        return attrs.evolve(node, kwargs={"kernel": attrs.evolve(kernel, axes=kernel.axes[1:])})

    body = Region(loop.region.params, list(map(without_first_axis, loop.region.nodes)))
    count = Node(ops.SIZE, (), {"size": axes[0].extent}, (Value(INT, axes[0].extent),))
    label = Label()
    rows = Region(
        (Value(INT, axes[0].index),), [attrs.evolve(loop, region=body), Node(ops.JUMP, label=label)]
    )
    return count, Node(ops.LOOP, count.results, region=rows, label=label, location=loop.location)
