"""Takes the index checks out of gathers and scatters, so that kernels never fail.

The check becomes a reduction over the index arrays. It is dropped, and so is the wrapping of
negative indices, where the way that they were computed bounds them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.rewriting import Emitter, Origins, dense, replace_nodes
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.sizes import AXES, Size, Symbol
from framefuse.graph.types import BOOL, INT, ScalarType

_DEPTH = 12  # of the search through producers
_ZERO = np.int64(0)


class Range(NamedTuple):
    low: Size
    high: Size

    def is_within(self, other: Range) -> bool:
        return sizes.nonnegative(self.low - other.low) and sizes.nonnegative(other.high - self.high)


def check_indices(graph: Graph, memory: Memory, origins: Origins) -> None:
    def rule(node: Node) -> list[Node] | None:
        return _check(node, memory) if node.op in (ops.GATHER, ops.SCATTER) else None

    replace_nodes(graph.body, rule, origins)


def _check(node: Node, memory: Memory) -> list[Node]:
    emitter = Emitter(node)
    first = 1 if node.op is ops.GATHER else 2
    indices, margins = list(node.args[first:]), []
    for axis, (index, extent) in enumerate(zip(indices, node.args[0].type.shape)):
        if not isinstance(index, Value):
            continue
        known = value_range(index, memory)
        if known.is_within(Range(0, extent - 1)):
            continue
        array_type = dense(node.args[0].type, getattr(index.type, "shape", ()), np.int64)
        index = emitter.emit(ops.CAST, index, type=array_type)
        length = emitter.size_value(extent)
        from_end = emitter.elementwise("add", index, length)
        if node.kwargs.get("checked", True) and not known.is_within(Range(-extent, extent - 1)):
            margins.append(_margin(emitter, index, from_end, extent))
        if not sizes.nonnegative(known.low):
            is_negative = emitter.elementwise("less", index, _ZERO, dtype=np.bool_)
            indices[axis] = emitter.emit(ops.WHERE, is_negative, from_end, index, type=array_type)
    for margin in margins:
        emitter.emit(ops.CHECK, emitter.emit(ops.OPS["greater_equal"], margin, _ZERO, type=BOOL))
    kwargs = node.kwargs | {"checked": False}
    return [*emitter.nodes, attrs.evolve(node, args=(*node.args[:first], *indices), kwargs=kwargs)]


def _margin(emitter: Emitter, index: Value, from_end: Value, extent: Size) -> Value:
    """A scalar that is negative if any index is out of range. Only sign bits matter."""
    room = emitter.emit(ops.OPS["subtract"], emitter.size_value(extent - 1), index, type=index.type)
    signs = emitter.elementwise("bitwise_or", from_end, room)
    axes = tuple(range(index.type.ndim))
    combine = ops.OPS["bitwise_or"]
    return emitter.emit(ops.REDUCE, signs, combine=combine, axes=axes, type=ScalarType(np.int64))


def value_range(item: Any, memory: Memory, depth: int = _DEPTH) -> Range:
    """Bounds on every element of an integer array, scalar or constant."""
    if not isinstance(item, Value):
        return Range(int(item), int(item))
    if item.type == INT:
        return Range(item.size, item.size)
    dtype = item.type.dtype
    whole = Range(0, 1) if dtype.kind == "b" else Range(np.iinfo(dtype).min, np.iinfo(dtype).max)
    node = memory.producer.get(item)
    if not depth or node is None or node.op.name not in _RULES:
        return whole
    if is_array(item) and memory.clobbers(item):
        return whole
    found = _RULES[node.op.name](node, lambda operand: value_range(operand, memory, depth - 1))
    if found is None:
        return whole
    is_symbolic = isinstance(found.low, sizes.Expr) or isinstance(found.high, sizes.Expr)
    cannot_wrap = dtype == np.int64 if is_symbolic else found.is_within(whole)
    return found if cannot_wrap else whole


_Of = Callable[[Any], Range]


def _same(node: Node, of: _Of) -> Range | None:
    source = node.args[0]
    dtype = source.type.dtype if isinstance(source, Value) else np.asarray(source).dtype
    return of(source) if dtype.kind in "biu" and dtype != np.uint64 else None


def _iota(node: Node, of: _Of) -> Range | None:
    shape = node.result.type.shape
    low = high = node.kwargs["size"]
    for axis, extent in zip(AXES, shape):
        ends = [_at_end(low, axis, extent, False), _at_end(high, axis, extent, True)]
        if ends[0] is None or ends[1] is None:
            return None
        low, high = ends
    return Range(low, high)


def _at_end(size: Size, axis: Symbol, extent: Size, highest: bool) -> Size | None:
    parts = sizes.split_linear(size, axis)
    slope, rest = parts or (None, 0)
    if not isinstance(slope, int) or axis in sizes.symbols(rest):
        return None
    return rest + slope * (extent - 1) if (slope > 0) == highest else rest


def _arg_reduce(node: Node, of: _Of) -> Range:
    shape = node.args[0].type.shape
    return Range(0, sizes.product(shape[axis] for axis in node.kwargs["axes"]) - 1)


def _remainder(node: Node, of: _Of) -> Range | None:
    divisor = of(node.args[1])
    return Range(0, divisor.high - 1) if sizes.nonnegative(divisor.low - 1) else None


def _bitwise_and(node: Node, of: _Of) -> Range | None:
    highs = [r.high for r in map(of, node.args) if sizes.nonnegative(r.low)]
    return Range(0, sizes.minimum(highs[0], highs[-1])) if highs else None


def _extreme(pick: Callable[[Size, Size], Size]) -> Callable[[Node, _Of], Range]:
    return lambda node, of: Range(*map(pick, *map(of, node.args)))


def _clip(node: Node, of: _Of) -> Range:
    x, low, high = map(of, node.args)
    return Range(*map(sizes.minimum, map(sizes.maximum, x, low), high))


def _where(node: Node, of: _Of) -> Range:
    a, b = map(of, node.args[1:])
    return Range(sizes.minimum(a.low, b.low), sizes.maximum(a.high, b.high))


_RULES: Mapping[str, Callable[[Node, _Of], Range | None]] = {
    **dict.fromkeys(["cast", "view", "reshape", "gather", "compress"], _same),
    "iota": _iota,
    "arg_reduce": _arg_reduce,
    "remainder": _remainder,
    "bitwise_and": _bitwise_and,
    "minimum": _extreme(sizes.minimum),
    "maximum": _extreme(sizes.maximum),
    "clip": _clip,
    "where": _where,
}
