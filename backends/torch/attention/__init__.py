"""Attention on CUDA tensors, by the template of the `triton` backend, forward and backward."""

from __future__ import annotations

from framefuse.backends.torch.groups import expansion_of, is_tensor
from framefuse.graph.ir import Graph, Node
from framefuse.runtime.flex import FlexAttention

LIBRARIES = {"cuda": "torch"}  # by device, whose arrays the kernels get


def fuse_attention(graph: Graph) -> Graph:
    """The graph, or a copy with calls in it whose first arguments are symbols to be measured."""
    if not any(map(_may_attend, graph.nodes)):
        return graph
    from framefuse.backends.torch.attention.fusion import Fuser  # slow to import

    return Graph(Fuser(graph, LIBRARIES).region(graph.body), graph.name, graph.overlapping)


def _may_attend(node: Node) -> bool:
    if not node.call or not any(is_tensor(v) and v.type.device in LIBRARIES for v in node.results):
        return False
    is_flex = isinstance(node.call.target, FlexAttention)
    return is_flex or any(part.op.name == "exp" for part in expansion_of(node))
