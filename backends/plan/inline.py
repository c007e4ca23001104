"""Copies a graph, with primitives in place of each call that the target can render."""

from __future__ import annotations

import functools

import attrs
import numpy as np

from framefuse.backends.plan.overlaps import unbuffered_reads
from framefuse.backends.plan.rewriting import Emitter, Origins, dense
from framefuse.backends.plan.target import Target
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import Aliases
from framefuse.graph.builder import can_fail
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.printer import callable_name
from framefuse.graph.sizes import AXES, Size
from framefuse.runtime.logs import log


def inline(graph: Graph, target: Target) -> tuple[Graph, Origins]:
    """The copy has new nodes and regions, but the same values and labels."""
    origins: Origins = {}
    aliases = functools.cache(lambda: Aliases(graph))

    def copy(region: Region) -> Region:
        nodes = []
        for node in region.nodes:
            copies = _primitives(node, target)
            if copies and any(aliases().may_alias(*pair) for pair in unbuffered_reads(node)):
                copies = _refuse(node, "NumPy may overwrite what it has yet to read")
            if copies is None:
                call = node.call and attrs.evolve(node.call, expansion=None)
                inner = node.region and copy(node.region)
                copies = [attrs.evolve(node, call=call, region=inner, on_error=None)]
            origins.update(dict.fromkeys(copies, node))
            nodes += copies
        return Region(region.params, nodes)

    return Graph(copy(graph.body), graph.name, graph.overlapping), origins


def _primitives(node: Node, target: Target) -> list[Node] | None:
    if node.call is None or node.call.expansion is None:
        return None
    primitives: list[Node] = []
    for primitive in node.call.expansion:
        if primitive.op is ops.MATMUL and _is_better_as_reduction(primitive, target):
            reduction = _matmul_as_reduction(primitive, target.matmul_product)
            if all(map(target.supports, reduction)):
                primitives += reduction
                continue
        if not target.supports(primitive):
            return _refuse(node, f"the target cannot render {primitive.op}")
        primitives.append(attrs.evolve(primitive))
    if node.call.writes and _writes_before_failing(primitives):
        return _refuse(node, "it may fail after it has written")
    if node.call.silent and target.warns:
        for primitive in primitives:
            _silence(primitive)
    return primitives


def _silence(primitive: Node) -> None:
    combine = primitive.kwargs.get("combine")
    if combine is not None:
        primitive.kwargs = {**primitive.kwargs, "combine": ops.silenced(combine)}
    elif primitive.op is ops.MATMUL:
        primitive.kwargs = {**primitive.kwargs, "silent": True}
    elif primitive.op.ufunc is not None and primitive.result.type.dtype.kind in "fc":
        primitive.op = ops.silenced(primitive.op)


def _refuse(node: Node, reason: str) -> list[Node] | None:
    assert node.call is not None
    name = callable_name(node.call.target)
    log("fusion", "%s: %s is left to the library, as %s", node.location, name, reason)
    return None


def _writes_before_failing(primitives: list[Node]) -> bool:
    own: set[Value] = set()
    has_written = False
    for primitive in primitives:
        if has_written and can_fail(primitive):
            return True
        if own.issuperset(primitive.aliases):
            own.update(primitive.results)
        has_written |= not own.issuperset(primitive.writes)
    return False


def _is_better_as_reduction(matmul: Node, target: Target) -> bool:
    """Tiny products, vector dots, and the integer products for which there is no BLAS."""
    left, right = (operand.type for operand in matmul.args)
    shape = getattr(matmul.result.type, "shape", ())
    work = sizes.estimate(sizes.product(shape) * left.shape[-1])
    has_no_blas = left.dtype.kind in "biu" and left.device == "cpu"
    is_small = left.ndim == right.ndim == 1 or work <= target.matmul_limit
    return is_small or has_no_blas or target.inlines_matmul(matmul)


def _matmul_as_reduction(matmul: Node, product: ops.Op) -> list[Node]:
    """Multiply over the axes (*batch, row, inner, column), and sum over `inner`."""
    emitter = Emitter(matmul)
    left, right = matmul.args
    result = matmul.result
    shape: list[Size] = list(getattr(result.type, "shape", ()))
    has_row, has_column = left.type.ndim > 1, right.type.ndim > 1
    inner = len(shape) - has_column
    shape.insert(inner, left.type.shape[-1])
    batch = list(range(inner - has_row))

    def spread(operand: Value, own_axes: list[int]) -> Value:
        axes = (batch + own_axes)[-operand.type.ndim :]
        index = [0 if n == 1 else AXES[axis] for axis, n in zip(axes, operand.type.shape)]
        spread_out = emitter.view(operand, shape, index)
        return emitter.elementwise("cast", spread_out, dtype=np.float32) if is_half else spread_out

    is_half, is_bool = left.type.dtype == np.float16, left.type.dtype.kind == "b"
    a = spread(left, [inner - 1] * has_row + [inner])
    b = spread(right, [inner] + [inner + 1] * has_column)
    order = list(range(len(shape)))
    if has_column and right.type.strides[-2] == 1:
        order[-2:] = order[-1], order[-2]
    multiply, add = (ops.OPS["logical_and"], "logical_or") if is_bool else (product, "add")
    products = emitter.emit(multiply, a, b, type=dense(a.type, shape, order=order))
    total = Value(dense(a.type, shape[:inner] + shape[inner + 1 :])) if is_half else result
    emitter.define(total, ops.REDUCE, products, combine=ops.OPS[add], axes=(inner,))
    if is_half:
        emitter.define(result, ops.CAST, total)
    return emitter.nodes
