"""Keeps large products with BLAS in a graph that wakes its threads anyway.

After a call to LAPACK those threads spin for about a tenth of a second. Meanwhile they would take
up a product at once, whereas the engine's pool would have to share the cores with them.
"""

from __future__ import annotations

import attrs

from framefuse.backends.plan.memory import is_array
from framefuse.backends.plan.planner import plan
from framefuse.backends.plan.target import Target, has_few_terms, is_thin
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node

_LAPACK = ("numpy.linalg", "scipy.linalg")
_THREADED_MATRIX = 10_000  # elements, from which OpenBLAS factorises on several threads
_THREADED_PRODUCT = 1 << 19  # multiplications


def plan_beside_blas(traced: Graph, target: Target) -> Graph:
    """As `plan`. A MATMUL that must go to BLAS gets `by_blas=True`."""
    if not any(map(_calls_lapack, traced.body.walk())):
        return plan(traced, target)
    planned = plan(traced, attrs.evolve(target, inlines_matmul=_is_still_fused))
    for node in planned.body.walk():
        if node.op is ops.MATMUL and _is_threaded(node):
            node.kwargs = {**node.kwargs, "by_blas": True}
    return planned


def _is_still_fused(matmul: Node) -> bool:
    """A sum of a few terms gains more from fusion than from any threads."""
    return is_thin(matmul) and (not _is_threaded(matmul) or has_few_terms(matmul))


def _calls_lapack(node: Node) -> bool:
    if node.call is None or node.call.expansion is not None:
        return False
    module = getattr(node.call.target, "__module__", None) or ""
    return module.startswith(_LAPACK) and any(
        sizes.estimate(sizes.product(array.type.shape[-2:])) >= _THREADED_MATRIX
        for array in filter(is_array, node.operands())
    )


def _is_threaded(matmul: Node) -> bool:
    left, right = (operand.type for operand in matmul.args)
    columns = right.shape[-1] if right.ndim > 1 else 1
    return sizes.estimate(sizes.product(left.shape[-2:]) * columns) >= _THREADED_PRODUCT
