"""Turns a loop over planes inside out, when it is the loop that walks along memory.

In `for k in ...: a[:, :, k] = f(a[:, :, k - 1])` each kernel touches one element of every cache
line. Cut into bands of rows, with the user's loop inside each band, the lines stay in the cache for
all `k`, and bands can go to different threads. Each element sees its operations in the same order.
"""

from __future__ import annotations

import attrs

from framefuse.backends.c.host import dependence, ranges
from framefuse.backends.plan.kernel import Axis, Holds, Index, Kernel, Loop, element_offset
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.sizes import AXES, Size, Symbol
from framefuse.graph.types import INT

_CACHED_BYTES = 1 << 19  # arrays up to here stay in the cache in any order
_BAND_POINTS = 16  # enough to hide the latency of a recurrence
_PREPARING = (ops.Kind.VIEW, ops.Kind.SCALAR, ops.Kind.ELEMENTWISE)


def interchange_loops(graph: Graph) -> None:
    nodes = graph.nodes
    views = _views(nodes)
    for region in (graph.body, *(node.region for node in nodes if node.region)):
        for loop in [node for node in region.nodes if node.op is ops.LOOP]:
            if _only_runs_kernels(loop) and _walks_along_memory(loop, views):
                turned = _in_bands(loop)
                if turned and _bands_are_independent(turned[-1], views, Aliases(graph)):
                    position = region.nodes.index(loop)
                    region.nodes[position : position + 1] = turned


def _views(nodes: list[Node]) -> dict[Value, Node]:
    return {node.result: node for node in nodes if node.op.kind is ops.Kind.VIEW}


def _varying_symbols(loop: Node) -> set[Size]:
    """A symbol that a value inside merely repeats is among them too, which is safe."""
    assert loop.region is not None
    nodes = [loop, *loop.region.walk()]
    counters = {ranges.counter(node) for node in nodes if node.op is ops.LOOP}
    return counters | {value.size for node in nodes for value in node.results}


def _only_runs_kernels(loop: Node) -> bool:
    """Whether the body just prepares and runs kernels, whose first axes are equally long."""
    assert loop.region is not None
    extents = set()
    for node in loop.region.nodes[:-1]:
        if node.op is KERNEL and node.kwargs["kernel"].axes:
            extents.add(node.kwargs["kernel"].axes[0].extent)
        elif node.on_error or node.op.kind not in _PREPARING:
            return False
    if len(extents) != 1 or not dependence.is_self_contained(loop):
        return False
    return _varying_symbols(loop).isdisjoint(sizes.symbols(extents.pop()))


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


def _step(offset: Size, symbol: Symbol) -> int:
    parts = sizes.split_linear(offset, symbol)
    return abs(sizes.estimate(parts[0])) if parts else 0


def _bands_are_independent(bands: Node, views: dict[Value, Node], aliases: Aliases) -> bool:
    assert bands.region is not None
    varying, views = _varying_symbols(bands), views | _views(list(bands.region.walk()))
    proof = dependence.prove_independent(
        bands, views, aliases.may_alias, lambda s: s not in varying
    )
    return proof is not None and not proof.conditions and not proof.apart


def _in_bands(loop: Node) -> list[Node]:
    """The number of bands, and a loop over them; nothing if a kernel cannot be cut."""
    assert loop.region is not None
    first, *others = next(n.kwargs["kernel"].axes for n in loop.region.nodes if n.op is KERNEL)
    height = max(_BAND_POINTS // max(sizes.estimate(sizes.product(a.extent for a in others)), 1), 1)
    count = (first.extent + height - 1) // height
    band = Symbol(lower=0, upper=count - 1)
    rows = sizes.minimum(height, first.extent - height * band)
    nodes = []
    for node in loop.region.nodes:
        cut = _cut(node, height * band, rows) if node.op is KERNEL else [node]
        if not cut:
            return []
        nodes += cut
    label, trips = Label(), Value(INT, count)
    inner = attrs.evolve(loop, region=Region(loop.region.params, nodes))
    body = Region((Value(INT, band),), [inner, Node(ops.JUMP, label=label)])
    bands = Node(ops.LOOP, (trips,), region=body, label=label, location=loop.location)
    return [Node(ops.SIZE, (), {"size": count}, (trips,)), bands]


def _cut(node: Node, start: Size, rows: Size) -> list[Node]:
    """Views that begin at row `start`, and the kernel over `rows` rows of them."""
    kernel: Kernel = node.kwargs["kernel"]
    row = kernel.axes[0].index
    loops = [statement for statement in kernel.statements if isinstance(statement, Loop)]
    counts_rows = any(isinstance(t, Index | Holds) and row in t.symbols for t in kernel.terms)
    if counts_rows or any(loop.ordered for loop in loops):
        return []
    slopes: dict[Value, list[Size]] = {}
    for item in dependence.loads_and_stores(kernel):
        parts = [sizes.split_linear(position, row) for position in item.index]
        found: list[Size] = [
            p[0] for p in parts if p and isinstance(p[0], int) and row not in sizes.symbols(p[1])
        ]
        if len(found) < len(parts) or slopes.setdefault(item.array, found) != found:
            return []
    views = []
    for array in kernel.arrays:
        index = tuple(axis + slope * start for axis, slope in zip(AXES, slopes[array]))
        views.append(Node(ops.VIEW, (array,), {"index": index}, (Value(array.type),)))
    shorter = attrs.evolve(kernel, axes=(Axis(row, rows), *kernel.axes[1:]))
    args = (*(view.result for view in views), *kernel.scalars)
    return [*views, attrs.evolve(node, args=args, kwargs=node.kwargs | {"kernel": shorter})]
