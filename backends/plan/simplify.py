"""Passes over primitives: updates become new values, and repeated and unused work goes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from framefuse.backends.plan.memory import Memory, is_array, mentioned_symbols
from framefuse.backends.plan.ops import CHECKPOINT, KERNEL
from framefuse.backends.plan.rewriting import SELECT, rename_operands
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.sizes import AXES, Symbol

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
            if not renamed.keys().isdisjoint(memory.operands[node]):
                rename_operands(node, current)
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
            for view in _still_used(views.pop(target), last_use, memory.position[node]):
                renew(view.result, view.op, (current(view.args[0]),), view)
        region.nodes = nodes

    visit(graph.body)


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
        kinds = [(value.type, value.size) for value in node.results]
        key = _hashable((node.op, node.args, tuple(node.kwargs.items()), kinds))
        earlier, place = seen.get(key, (node, None))
        since = memory.position[earlier]
        sources = [] if is_view else filter(is_array, memory.operands[node])
        if place in open_regions and all(memory.is_unchanged(v, since, node) for v in sources):
            if not any(map(memory.escapes, node.results)) or (is_view and _is_internal(node)):
                renamed.update(zip(node.results, earlier.results))
                return True
        else:
            seen[key] = node, region
        return False

    def _is_internal(view: Node) -> bool:
        return view.result not in passed_on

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


def _hashable(item: Any) -> Hashable:
    """Constants are told apart by type and bits, unlike 0.0 and -0.0 or 1 and True by `==`."""
    if type(item) in (tuple, list):
        return tuple(map(_hashable, item))
    if isinstance(item, np.generic | float | complex | bool):
        return type(item), np.asarray(item).tobytes()
    return item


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
