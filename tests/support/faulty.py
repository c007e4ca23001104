"""Backends with a planted fault, in a module of their own so that a script can import them."""

import attrs
import numpy as np

from framefuse.backends.debug.tape import rewrite
from framefuse.graph.ir import Graph


def tanh_is_sin(graph, example_inputs):
    def replace(node):
        if node.call.target is not np.tanh:
            return node
        return attrs.evolve(node, call=attrs.evolve(node.call, target=np.sin))

    return rewrite(graph, replace)


def cannot_compile_tanh(graph, example_inputs):
    if any(node.call and node.call.target is np.tanh for node in graph.nodes):
        raise NotImplementedError("no tanh here")
    return graph


def cannot_compile_tanh_in_a_loop(graph, example_inputs):
    for node in graph.nodes:
        if node.op.name == "loop":
            cannot_compile_tanh(Graph(node.region), example_inputs)
    return graph
