"""Puts faster functions in the place of some of torch's."""

from __future__ import annotations

import attrs

from framefuse.backends.plan.rewriting import regions
from framefuse.backends.torch.cpu import embeddings, products
from framefuse.graph.ir import Graph, Node


def substitute_cpu_calls(graph: Graph) -> None:
    for region in regions(graph):
        region.nodes = [*map(_substituted, region.nodes)]


def _substituted(node: Node) -> Node:
    if node.call and (target := products.substitute(node) or embeddings.substitute(node)):
        return attrs.evolve(node, call=attrs.evolve(node.call, target=target, expansion=None))
    return node
