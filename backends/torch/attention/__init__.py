"""Attention on CUDA tensors, by the template of the `triton` backend, forward and backward."""

from __future__ import annotations

import torch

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
    values = node.results or node.writes
    if not node.call or not any(is_tensor(v) and v.type.device in LIBRARIES for v in values):
        return False
    return isinstance(node.call.target, FlexAttention) or is_exponential(node)


def is_exponential(node: Node) -> bool:
    is_in_place = node.call is not None and node.call.target is torch.Tensor.exp_
    return is_in_place or any(part.op.name == "exp" for part in expansion_of(node))
