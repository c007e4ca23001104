"""Rewrites of the user's loops: work that does not change is hoisted, and buffers alternate."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from framefuse.backends.plan import indexing, overlap
from framefuse.backends.plan.indexing import Axes, Position
from framefuse.backends.plan.memory import Memory, is_array, mentioned_symbols
from framefuse.backends.plan.ops import CHECKPOINT, Substitute
from framefuse.backends.plan.rewriting import Emitter, dense, rename_operands
from framefuse.backends.plan.storage import cost_of
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.sizes import AXES, Condition, Size
from framefuse.runtime.logs import log

_MIN_TRIPS = 4  # to pay for a copy before the loop and one after it
_MIN_ELEMENTS = 2048  # a smaller array is copied in the first-level cache
_WORTH_HOISTING = 16  # the cost of an op, in additions
_MAX_READS = 512  # followed in search of an overlap

_Box = list[tuple[Size, Size]]  # for each axis, where a view starts and stops


def _loops(region: Region) -> Iterator[tuple[Region, Node]]:
    """Inner loops first."""
    for node in region.nodes:
        if node.region is not None:
            yield from _loops(node.region)
        if node.op is ops.LOOP:
            yield region, node


def _trips(loop: Node) -> Size:
    trips = loop.args[0]
    return trips.size if isinstance(trips, Value) else 2**62 if trips is None else trips


def hoist_invariants(graph: Graph, memory: Memory) -> None:
    """Move costly array work out of a loop whose first pass is sure to do it."""
    for region, loop in list(_loops(graph.body)):
        assert loop.region is not None
        if not sizes.nonnegative(_trips(loop) - 1):
            continue
        hoisted: set[Node] = set()
        needed: set[Value | sizes.Symbol] = set()
        for node in reversed(list(_invariants(loop, memory))):
            if _is_costly(node, memory) or needed & {*node.results, *memory.binds(node)}:
                hoisted.add(node)
                needed.update(node.operands(), mentioned_symbols(node))
        if hoisted:
            log(
                "fusion", "%s: %d primitives are moved out of the loop", loop.location, len(hoisted)
            )
            place = region.nodes.index(loop)
            region.nodes[place:place] = [node for node in loop.region.nodes if node in hoisted]
            loop.region.nodes = [node for node in loop.region.nodes if node not in hoisted]


def _invariants(loop: Node, memory: Memory) -> Iterator[Node]:
    """The pure nodes, ahead of any branch, that give the same at each pass."""
    assert loop.region is not None
    start, last = memory.position[loop], loop.region.nodes[-1]
    varying: set[Any] = {*loop.region.params, *memory.binds(loop)}
    is_data_checked = False

    def is_invariant(node: Node) -> bool:
        if not node.results or node.on_error is not None or node.op is ops.EMPTY:
            return False
        if is_data_checked and node.op.name in ("gather", "power"):
            return False
        operands = node.operands()
        described = (sizes.symbols(size) for value in operands for size in value.sizes())
        if not varying.isdisjoint(mentioned_symbols(node).union(operands, *described)):
            return False
        if node.op.kind is ops.Kind.VIEW:
            return True
        if is_array(node.result) and (memory.clobbers(node.result) or memory.escapes(node.result)):
            return False
        return all(memory.is_unchanged(v, start - 1, last) for v in operands if is_array(v))

    for node in loop.region.nodes:
        if node.op.kind is ops.Kind.CONTROL and node.op is not CHECKPOINT:
            return
        if node.op is ops.CHECK and isinstance(node.args[0], Condition):
            varying.update(sizes.symbols(node.args[0].size))  # what it guards stays behind it
        elif node.op is ops.CHECK:
            is_data_checked = True
        elif is_invariant(node):
            yield node
        else:
            varying.update(node.results, memory.binds(node))


def _is_costly(node: Node, memory: Memory) -> bool:
    if node.op in (ops.REDUCE, ops.ARG_REDUCE, ops.MATMUL, ops.SCAN, ops.COMPRESS):
        return True
    return is_array(node.result) and cost_of(node.op) >= _WORTH_HOISTING


def alternate_buffers(graph: Graph) -> None:
    """Let each pass of a stencil that updates its own input make a new array instead.

    In place it would need a temporary and a copy back at every pass. Now the loop carries the
    array, which is copied back only where the loop is left, also by way of a checkpoint.
    """
    memory = Memory(graph)
    for region, loop in list(_loops(graph.body)):
        while sizes.estimate(_trips(loop)) >= _MIN_TRIPS and (found := _stencil(loop, memory)):
            log("fusion", "%s: the array alternates between two buffers", found[0].location)
            _Alternation(loop, *found, memory).apply(region)
            memory = Memory(graph)


def _stencil(loop: Node, memory: Memory) -> tuple[Node, _Box] | None:
    assert loop.region is not None
    for node in loop.region.nodes:
        if node.op is not ops.ASSIGN or "where" in node.kwargs:
            continue
        base = memory.base(node.args[0])
        count = sizes.estimate(base.type.size)
        is_worthwhile = 2 * sizes.estimate(node.args[0].type.size) > count >= _MIN_ELEMENTS
        if not is_worthwhile or memory.defined(base) >= memory.position[loop]:
            continue
        box = _box(node.args[0], memory)
        if box and _reads_other_points(node, memory) and _is_confined(base, loop, memory):
            return node, box
    return None


def _through_views(array: Value, position: Position, memory: Memory) -> Position | None:
    while memory.base(array) is not array:
        if memory.producer[array].op is not ops.VIEW:
            return None
        array, position = indexing.through_view(memory.producer[array], position)
    return position


def _box(view: Value, memory: Memory) -> _Box | None:
    """Where a view lies in a dense base, if it is a plain slice of each axis."""
    base = memory.base(view).type
    index = _through_views(view, AXES[: view.type.ndim], memory)
    is_dense = base == dense(base, base.shape, order=indexing.memory_order(base))
    if index is None or not is_dense or view.type.ndim != base.ndim:
        return None
    starts = [position - axis for position, axis in zip(index, AXES)]
    if not all(isinstance(start, int) for start in starts):
        return None
    return [(start, start + extent) for start, extent in zip(starts, view.type.shape)]


def _reads_other_points(assign: Node, memory: Memory) -> bool:
    target, source = assign.args
    _, point = Axes().for_node(assign)
    written = _through_views(target, point, memory)
    assert written is not None
    work = [indexing.broadcast(source, point)]
    seen: set[indexing.Read] = set()
    while work and len(seen) < _MAX_READS:
        array, position = read = work.pop()
        if not is_array(array) or read in seen:
            continue
        seen.add(read)
        node = memory.producer.get(array)
        if array is memory.base(target):
            if position != written and not overlap.are_disjoint(position, written):
                return True
        elif node is not None and node.op is ops.VIEW:
            work.append(indexing.through_view(node, position))
        elif node is None or memory.enters_loop(assign, memory.position[node]):
            continue
        elif node.op.kind is ops.Kind.ELEMENTWISE or node.op in (ops.GATHER, ops.CONCATENATE):
            work += indexing.reads(node, position, lambda read, extent: sizes.Symbol())
    return False


def _is_confined(base: Value, loop: Node, memory: Memory) -> bool:
    """Whether only primitives reach this memory during the loop, and only through this base."""
    assert loop.region is not None
    for node in [loop, *loop.region.walk()]:
        if node.op is ops.CALL or (node is not loop and _is_endless(node)):
            return False
        if node.op is CHECKPOINT or node.op is ops.EXIT:
            continue  # these see the original, once it has been brought up to date
        for array in filter(is_array, node.operands()):
            is_passed_on = node.op.kind is ops.Kind.CONTROL
            if (is_passed_on or memory.base(array) is not base) and memory.may_alias(array, base):
                return False
    return True


def _is_endless(node: Node) -> bool:
    """A signal could not wait for the end of a pass that holds it."""
    return node.op is ops.LOOP and node.args[0] is None


class _Alternation:
    def __init__(self, loop: Node, assign: Node, box: _Box, memory: Memory) -> None:
        self._loop, self._assign, self._box, self._memory = loop, assign, box, memory
        self._original = memory.base(assign.args[0])
        self._current = Value(self._original.type)
        self._inner_labels: set[Label | None] = set()

    def apply(self, region: Region) -> None:
        loop, original = self._loop, self._original
        assert loop.region is not None
        before, after = Emitter(loop), Emitter(loop)
        loop.args += (before.emit(ops.CAST, original, type=original.type),)
        loop.region.params += (self._current,)
        earlier = loop.kwargs.get("substitutes", ())
        loop.kwargs = {"substitutes": (*earlier, Substitute(self._current, original))}
        if not loop.ends_region:
            loop.results += (Value(original.type),)
            after.emit(ops.ASSIGN, original, loop.results[-1])
        self._visit(loop.region)
        place = region.nodes.index(loop)
        region.nodes[place : place + 1] = [*before.nodes, loop, *after.nodes]

    def _visit(self, region: Region) -> None:
        nodes: list[Node] = []
        for node in region.nodes:
            emitter = Emitter(node)
            if node.op is CHECKPOINT:
                stale = node.kwargs.get("stale", ())
                node.kwargs = {"stale": ((self._original, self._current), *stale)}
            elif node.op is ops.JUMP and node.label is self._loop.label:
                node.args += (self._current,)
            elif node.op in (ops.JUMP, ops.EXIT):
                if node.op is ops.EXIT or node.label not in self._inner_labels:
                    emitter.emit(ops.ASSIGN, self._original, self._current)
            elif node.op.kind is not ops.Kind.VIEW:
                rename_operands(node, functools.partial(self._moved, emitter=emitter))
            if node.region is not None:
                self._inner_labels.add(node.label)
                self._visit(node.region)
            if node is self._assign:
                self._current = self._updated(node.args[1], emitter)
            nodes += emitter.nodes if node is self._assign else [*emitter.nodes, node]
        region.nodes = nodes

    def _moved(self, value: Value, emitter: Emitter) -> Value:
        """The same view of the current buffer."""
        if self._memory.base(value) is not self._original:
            return value
        if value is self._original:
            return self._current
        view = self._memory.producer[value]
        source = self._moved(view.args[0], emitter)
        emitter.nodes.append(attrs.evolve(view, args=(source,), results=(Value(value.type),)))
        return emitter.nodes[-1].result

    def _updated(self, source: Any, emitter: Emitter) -> Value:
        """The assigned values, framed along each axis by what stays as it is."""
        kind = self._original.type
        order = indexing.memory_order(kind)
        box = list(self._box)

        def part(bounds: _Box) -> Value:
            index = [axis + start for axis, (start, _) in zip(AXES, bounds)]
            return emitter.view(self._current, [stop - start for start, stop in bounds], index)

        def spanned() -> Any:
            return dense(kind, [stop - start for start, stop in box], order=order)

        block = emitter.emit(ops.CAST, source, type=spanned())
        for axis in reversed(order):
            (start, stop), extent = box[axis], kind.shape[axis]
            before, after = (
                [] if low == high else [part([*box[:axis], (low, high), *box[axis + 1 :]])]
                for low, high in ((0, start), (stop, extent))
            )
            box[axis] = 0, extent
            block = emitter.emit(ops.CONCATENATE, *before, block, *after, type=spanned(), axis=axis)
        return emitter.emit(ops.CAST, block, type=kind)
