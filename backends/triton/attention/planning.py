"""Plans a graph so that its attention is fused, even where cuBLAS would win each product alone."""

from __future__ import annotations

from collections.abc import Callable

from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import is_library_call, plan
from framefuse.backends.triton.attention.blocks import widest_head
from framefuse.backends.triton.attention.fusion import fuse_attention
from framefuse.backends.triton.attention.siblings import separate_siblings
from framefuse.backends.triton.support import target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Value
from framefuse.runtime import stats

_EXPONENTIALS = ("exp", "exp2")
_HUGE_BYTES = 1 << 30  # of scores, which it is then worth some time not to store


def plan_with_attention(graph: Graph, library: str, inlines: Callable[[Node], bool]) -> Graph:
    """`inlines` says which other matrix products become kernels."""
    pairs = [pair for pair in _likely_products(graph) if _gains(*pair)]
    if pairs:
        forced = {node for pair in pairs for node in pair}
        planned = plan(graph, target(library, lambda node: node in forced or inlines(node)))
        found = fuse_attention(planned)
        if found < len(pairs):
            separate_siblings(planned)
            found = fuse_attention(planned)
        if found >= len(pairs):
            return planned
        stats.bump("kernels", -sum(node.op is KERNEL for node in planned.nodes))
        stats.bump("library_calls", -sum(map(is_library_call, planned.nodes)))
    planned = plan(graph, target(library, inlines))
    fuse_attention(planned)
    return planned


def _likely_products(graph: Graph) -> list[tuple[Node, Node]]:
    """Pairs of products with an exponential on the way from one to the other, where something
    that follows from the first is also reduced, though perhaps after the second."""
    ways: dict[Value, tuple[Node, bool]] = {}
    pairs: list[tuple[Node, Node]] = []
    reduced: set[Node] = set()
    for node in graph.nodes:
        parts = (node.call and node.call.expansion) or []
        arriving = [ways[value] for value in node.operands() if value in ways]
        product = next((part for part in parts if part.op is ops.MATMUL), None)
        if product is not None:
            pairs += [(first, product) for first, is_raised in arriving if is_raised]
            ways.update(dict.fromkeys(node.results, (product, False)))
        elif arriving and parts:
            first, is_raised = max(arriving, key=lambda way: way[1])
            is_raised |= any(part.op.name in _EXPONENTIALS for part in parts)
            ways.update(dict.fromkeys((*node.results, *node.writes), (first, is_raised)))
            if any(part.op is ops.REDUCE for part in parts):
                reduced.add(first)
    return [pair for pair in pairs if pair[0] in reduced]


def _gains(first: Node, second: Node) -> bool:
    """Heads that a block cannot hold are taken in parts, which is slower than cuBLAS."""
    queries, scores, values = first.args[0].type, first.result.type, second.args[1].type
    if min(getattr(scores, "ndim", 0), values.ndim) < 2 or scores.dtype.kind != "f":
        return False
    width = max(sizes.estimate(kind.shape[-1]) for kind in (queries, values))
    if scores.shape[-1] != values.shape[-2] or sizes.estimate(scores.shape[-1]) <= width:
        return False
    is_huge = sizes.estimate(scores.size) * scores.dtype.itemsize >= _HUGE_BYTES
    return is_huge or width <= widest_head(scores.dtype.itemsize)
