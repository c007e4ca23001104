"""Plans a graph so that its attention is fused, even where cuBLAS would win each product alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import is_library_call, plan
from framefuse.backends.triton.attention.blocks import widest_head
from framefuse.backends.triton.attention.fusion import fuse_attention
from framefuse.backends.triton.support import target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Value
from framefuse.runtime import stats

_SOFTMAX = {"maximum", "exp"}
_HUGE_BYTES = 1 << 30  # of scores, which it is then worth some time not to store


def plan_with_attention(graph: Graph, library: str, inlines: Callable[[Node], bool]) -> Graph:
    """`inlines` says which other matrix products become kernels."""
    pairs = [pair for pair in _likely_products(graph) if _gains(*pair)]
    forced = {node for pair in pairs for node in pair if not inlines(node)}
    if forced:
        planned = plan(graph, target(library, lambda node: node in forced or inlines(node)))
        if fuse_attention(planned) >= len(pairs):
            return planned
        stats.bump("kernels", -sum(node.op is KERNEL for node in planned.nodes))
        stats.bump("library_calls", -sum(map(is_library_call, planned.nodes)))
    planned = plan(graph, target(library, inlines))
    fuse_attention(planned)
    return planned


def _likely_products(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of products with a maximum and an exponential on the way from one to the other."""
    ways: dict[Value, tuple[Node, set[str]]] = {}
    for node in graph.nodes:
        parts = (node.call and node.call.expansion) or []
        arriving = [ways[value] for value in node.operands() if value in ways]
        product = next((part for part in parts if part.op is ops.MATMUL), None)
        if product is not None:
            yield from ((first, product) for first, seen in arriving if seen >= _SOFTMAX)
            ways.update(dict.fromkeys(node.results, (product, set[str]())))
        elif arriving and parts:
            first, seen = max(arriving, key=lambda way: len(way[1]))
            names = {(part.kwargs.get("combine") or part.op).name for part in parts}
            ways.update(
                dict.fromkeys((*node.results, *node.writes), (first, seen | names & _SOFTMAX))
            )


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
