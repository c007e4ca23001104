"""Lets a kernel write its result over a large temporary that it is the last to read."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan import overlap
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.memory import Memory
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.rewriting import regions
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import uses

_MIN_BYTES = 1 << 17


def reuse_buffers(graph: Graph) -> None:
    """The temporary becomes a view of the result, which is allocated in its place."""
    memory = Memory(graph)
    last_use = {memory.base(value): node for node in graph.body.walk() for value in uses(node)}
    for region in regions(graph):
        makers = {n.result: n for n in region.nodes if n.op in (ops.EMPTY, ops.MATMUL)}
        touched: set[Value] = set()
        for node in list(region.nodes):
            if node.op is KERNEL:
                spare = [
                    array
                    for array in node.kwargs["kernel"].reads
                    if array in makers and last_use[array] is node and not memory.escapes(array)
                ]
                for result in node.kwargs["kernel"].writes:
                    is_new = result not in touched and result in makers
                    if is_new and makers[result].op is ops.EMPTY:
                        _reuse(node, result, spare, makers, region)
            for inner in [node, *(node.region.walk() if node.region else ())]:
                touched.update(uses(inner))


def _reuse(
    node: Node, result: Value, spare: list[Value], makers: dict[Value, Node], region: Region
) -> None:
    kernel: ir.Kernel = node.kwargs["kernel"]
    if (
        kernel.may_overlap
        or sizes.estimate(result.type.size) * result.type.dtype.itemsize < _MIN_BYTES
    ):
        return
    for old in spare:
        if old.type == result.type and _can_overwrite(kernel, old, result):
            spare.remove(old)
            kernel = attrs.evolve(kernel, body=_redirected(kernel.body, result, old))
            node.args, node.kwargs = (
                kernel.arrays + kernel.scalars,
                node.kwargs | {"kernel": kernel},
            )
            region.nodes.remove(makers[result])
            maker = makers[result] = makers.pop(old)
            maker.results = (result,)
            view = Node(ops.RESHAPE, (result,), {}, (old,), location=maker.location)
            region.nodes.insert(region.nodes.index(maker) + 1, view)
            return


def _can_overwrite(kernel: ir.Kernel, old: Value, result: Value) -> bool:
    """Whether each element of `old` is read only where that of `result` is stored, or before."""
    stores = [s for s in kernel.statements if isinstance(s, ir.Store) and s.array is result]
    if len(stores) != 1 or result in kernel.reads or old in kernel.writes:
        return False
    index = stores[0].index
    loads = [term for term in kernel.terms if isinstance(term, ir.Load) and term.array is old]
    loops = [s for s in kernel.statements if isinstance(s, ir.Loop)]
    axes = [*kernel.axes, *(axis for loop in loops for axis in loop.axes)]
    pinned = overlap.pinned_axes(index, index)
    innermost = loops[-1].body if loops else kernel.body
    return (
        stores[0] in innermost
        and all(load.index == index for load in loads)
        and all(isinstance(axis.index, AxisIndex) and axis.index in pinned for axis in axes)
    )


def _redirected(
    body: Iterable[ir.Statement], result: Value, old: Value
) -> tuple[ir.Statement, ...]:
    def redirect(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Loop):
            return attrs.evolve(statement, body=_redirected(statement.body, result, old))
        if isinstance(statement, ir.Store) and statement.array is result:
            return attrs.evolve(statement, array=old)
        return statement

    return tuple(map(redirect, body))
