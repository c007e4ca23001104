"""Passes over primitives: updates become new values, and repeated and unused work goes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan import indexing
from framefuse.backends.plan.indexing import Position
from framefuse.backends.plan.memory import Memory, is_array, mentioned_symbols
from framefuse.backends.plan.ops import CHECKPOINT, KERNEL
from framefuse.backends.plan.rewriting import SELECT, Emitter, dense, regions, rename_operands
from framefuse.graph import ops
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.sizes import AXES, Size, Symbol

_RENEWABLE = (ops.EMPTY, ops.IOTA, ops.GATHER, ops.REDUCE, ops.CONCATENATE, ops.PACK)


def renew_updated_arrays(graph: Graph, memory: Memory) -> None:
    """Make `t[...] = x` define a new `t`, where nothing else has seen the memory of the old one.

    Neither of them then has to be stored.
    """
    renamed: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        while value in renamed:
            value = renamed[value]
        return value

    def visit(region: Region) -> None:
        nodes: list[Node] = []
        views: dict[Value, list[Node]] = {}  # of each array that can still be renewed
        base: dict[Value, Value] = {}
        last_use = memory.last_use

        def add(node: Node) -> None:
            nodes.append(node)
            if node.op.kind is ops.Kind.VIEW:
                source = base[node.result] = base.get(node.args[0], node.args[0])
                views.get(source, []).append(node)
            elif node.op.kind is ops.Kind.ELEMENTWISE or node.op in _RENEWABLE:
                views[node.result] = []
            elif node.region is not None:
                views.clear()
            elif node.op in (ops.CALL, ops.MATMUL, CHECKPOINT):
                for value in node.operands():
                    views.pop(base.get(value, value), None)
            else:
                for value in node.writes:
                    views.pop(base.get(value, value), None)

        def renew(old: Value, op: ops.Op, args: tuple[Any, ...], model: Node) -> None:
            new = Value(old.type)
            kwargs = model.kwargs if op is model.op else {}
            add(Node(op, args, kwargs, (new,), location=model.location))
            renamed[old], last_use[new] = new, last_use.get(old, 0)

        for node in region.nodes:
            position = memory.position[node]
            if not renamed.keys().isdisjoint(memory.operands[node]):
                rename_operands(node, current)
            if node.op is ops.SCATTER and node.args[0] in views:
                *preparation, node = _scatter_as_masked(node, memory) or [node]
                nodes += preparation
            target = base.get(node.args[0], node.args[0]) if node.op is ops.ASSIGN else None
            if target not in views or not _is_whole(node.args[0], target, views[target]):
                add(node)
                if node.region is not None:
                    visit(node.region)
                continue
            if "where" in node.kwargs:
                renew(target, SELECT, (node.kwargs["where"], node.args[1], target), node)
            else:
                renew(target, ops.CAST, node.args[1:], node)
            for view in _still_used(views.pop(target), last_use, position):
                renew(view.result, view.op, (current(view.args[0]),), view)
        region.nodes = nodes

    visit(graph.body)


def _scatter_as_masked(node: Node, memory: Memory) -> list[Node] | None:
    """`t[arange(n), columns] = x`, one element of each row, as an assignment through a mask."""
    target, source, *indices = node.args
    rank, shape = target.type.ndim, target.type.shape
    padded = tuple(node.kwargs["shape"]) + (1,) * (len(node.kwargs["shape"]) < rank)
    if rank < 2 or padded != (*shape[:-1], 1) or node.kwargs.get("combine") is not None:
        return None
    point = tuple(0 if n == 1 else axis for axis, n in zip(AXES, node.kwargs["shape"]))
    rows = [_as_size(index, point, memory) for index in indices[:-1]]
    if rows != list(point[: rank - 1]) or not isinstance(indices[-1], Value):
        return None
    emitter = Emitter(node)

    def by_row(item: Any) -> Any:
        index = indexing.broadcast(item, point)[1]
        return emitter.view(item, padded, index) if is_array(item) else item

    columns = by_row(indices[-1])
    columns = emitter.emit(ops.CAST, columns, type=dense(target.type, padded, np.int64))
    every = emitter.emit(ops.IOTA, size=AXES[0], type=dense(target.type, shape[-1:], np.int64))
    mask = emitter.emit(ops.OPS["equal"], every, columns, type=dense(target.type, shape, np.bool_))
    values = by_row(source)
    chosen = emitter.emit(ops.WHERE, mask, values, target, type=target.type)
    emitter.emit(ops.ASSIGN, target, chosen)
    return emitter.nodes


def _as_size(index: Any, position: Position, memory: Memory) -> Size | None:
    """An index of a scatter at a position, if it is not data."""
    if not isinstance(index, Value):
        return indexing.at([index], position)[0]
    index, position = indexing.broadcast(index, position)
    node = memory.producer.get(index)
    if node is None or not is_array(index) or memory.clobbers(index):
        return None
    if node.op is ops.VIEW:
        return _as_size(*indexing.through_view(node, position), memory)
    return indexing.at([node.kwargs["size"]], position)[0] if node.op is ops.IOTA else None


def _is_whole(array: Value, base: Value, views: list[Node]) -> bool:
    if array is base:
        return True
    node = next(view for view in views if view.result is array)
    if node.op is not ops.VIEW or node.args[0] is not base or array.type.shape != base.type.shape:
        return False
    places = zip(node.kwargs["index"], AXES, base.type.shape)
    return all(index == axis or extent == 1 for index, axis, extent in places)


def _still_used(views: list[Node], last_use: dict[Value, int], position: int) -> list[Node]:
    used: set[Value] = set()
    for view in reversed(views):
        if view.result in used or last_use.get(view.result, 0) > position:
            used.update((view.result, view.args[0]))
    return [view for view in views if view.result in used]


def merge_repeated_work(graph: Graph, memory: Memory) -> None:
    """Let a pure primitive that repeats an earlier one, on unchanged memory, use its result."""
    renamed: dict[Value, Value] = {}
    seen: dict[Hashable, tuple[Node, Region]] = {}
    open_regions: set[Region] = set()

    def is_repeat(node: Node, region: Region) -> bool:
        if node.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL, ops.Kind.WRITE):
            return False
        is_view = node.op.kind is ops.Kind.VIEW
        if node.op is ops.EMPTY or memory.binds(node):
            return False
        if not is_view and any(is_array(v) and memory.clobbers(v) for v in node.results):
            return False
        kinds: list[Any] = [(value.type, value.size) for value in node.results]
        if node.op is ops.REDUCE and is_array(node.result):
            kinds = []  # with or without the reduced axes
        key = _hashable((node.op, node.args, tuple(node.kwargs.items()), kinds))
        earlier, place = seen.get(key, (node, None))
        since = memory.position[earlier]
        sources = [] if is_view else filter(is_array, memory.operands[node])
        if place in open_regions and all(memory.is_unchanged(v, since, node) for v in sources):
            if not passed_on.isdisjoint(node.results):
                return False
            if not is_view and any(map(memory.escapes, node.results)):
                return False
            if node.op is ops.REDUCE and node.result.type != earlier.result.type:
                _read_from(node, earlier.result)
                return False
            renamed.update(zip(node.results, earlier.results))
            return True
        else:
            seen[key] = node, region
        return False

    def visit(region: Region) -> None:
        open_regions.add(region)
        nodes = []
        for node in region.nodes:
            if not renamed.keys().isdisjoint(memory.operands[node]):
                rename_operands(node, lambda value: renamed.get(value, value))
            if not is_repeat(node, region):
                nodes.append(node)
            if node.region is not None:
                visit(node.region)
        region.nodes = nodes
        open_regions.remove(region)

    passed_on = {
        value
        for node, operands in memory.operands.items()
        if node.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL)
        for value in operands
    }
    visit(graph.body)


def _read_from(reduce: Node, result: Value) -> None:
    """Make a reduction a copy of the result of another that keeps or drops the reduced axes."""
    kept = iter(axis for axis, n in zip(AXES, reduce.result.type.shape) if n != 1)
    index = [0 if extent == 1 else next(kept) for extent in result.type.shape]
    reduce.op, reduce.args, reduce.kwargs = ops.GATHER, (result, *index), {}


def _hashable(item: Any) -> Any:
    """Constants are told apart by type and bits, unlike 0.0 and -0.0 or 1 and True by `==`."""
    if type(item) in (tuple, list):
        return tuple(map(_hashable, item))
    if isinstance(item, np.generic | float | complex | bool):
        return type(item), np.asarray(item).tobytes()
    return item


def narrow_sums(graph: Graph, memory: Memory) -> None:
    """Add bytes and short integers in the narrowest dtype that is sure to hold their sum.

    It is exact, as is the int64 or float64 sum that it replaces, and a vector holds more of them.
    """

    def narrowed(node: Node) -> list[Node]:
        cast = memory.producer.get(node.args[0]) if node.op is ops.REDUCE else None
        if cast is None or cast.op is not ops.CAST or node.kwargs["combine"].name != "add":
            return [node]
        source, wide = cast.args[0], cast.result.type
        if not is_array(source) or not is_array(node.result) or "where" in cast.kwargs:
            return [node]
        dtype = _dtype_of_sum(source.type.dtype, interval(indexing.reduced_count(node)).high)
        since = memory.position[cast]
        is_same = memory.is_unchanged(source, since, node) and not memory.clobbers(cast.result)
        if dtype is None or wide.dtype.char not in "lLd" or not is_same:
            return [node]
        emitter = Emitter(node)
        terms = emitter.emit(ops.CAST, source, type=attrs.evolve(wide, dtype=dtype))
        kind = attrs.evolve(node.result.type, dtype=dtype)
        emitter.define(
            node.result, ops.CAST, emitter.emit(node.op, terms, type=kind, **node.kwargs)
        )
        return emitter.nodes

    for region in regions(graph):
        region.nodes = [new for node in region.nodes for new in narrowed(node)]


def _dtype_of_sum(dtype: np.dtype[Any], count: float) -> np.dtype[Any] | None:
    if dtype.kind not in "biu":
        return None
    most = count * (1 if dtype.kind == "b" else 256**dtype.itemsize)
    return next((np.dtype(code) for code in "hi" if most <= np.iinfo(code).max), None)


def remove_unused(graph: Graph, memory: Memory) -> None:
    """Drop pure nodes that nothing uses, and writes to private arrays that nothing reads."""
    used: set[Value | Symbol | Node] = set()

    def is_needed(node: Node) -> bool:
        if node.op is CHECKPOINT:
            return node in used
        if node.op.kind is ops.Kind.WRITE:
            base = memory.base(node.args[0])
            is_read = base in used or memory.enters_loop(node, memory.defined(base))
            return is_read or not memory.is_private(base)
        if node.op.kind is ops.Kind.CONTROL or node.op is KERNEL or node.on_error is not None:
            return True
        return not used.isdisjoint(node.results) or not used.isdisjoint(memory.binds(node))

    def visit(region: Region) -> None:
        nodes = []
        for node in reversed(region.nodes):
            if not is_needed(node):
                continue
            nodes.append(node)
            if node.region is not None:
                visit(node.region)
            operands = node.operands()
            used.update(operands, map(memory.base, operands), mentioned_symbols(node))
            if node.on_error is not None:
                used.add(node.on_error)
            if node.op is KERNEL:
                used.update(node.kwargs["kernel"].symbols)
        region.nodes = nodes[::-1]

    visit(graph.body)
