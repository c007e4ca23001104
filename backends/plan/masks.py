"""Turns work on the elements that a mask selects into predicated work on the whole array.

Each selection, `x[mask]` or something computed from selections, gets a twin of the full shape that
is defined where the mask is true. Assignments through the same mask, and reductions, use the twin.
Whichever of the two nothing uses is removed later.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.rewriting import Emitter, Origins, dense, regions, replace_nodes
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.sizes import AXES, Condition, Size, Symbol
from framefuse.graph.types import INT

_KEY_DEPTH = 4  # how far two masks are compared by the way that they were computed


@attrs.frozen(eq=False)
class _Mask:
    snapshot: Value  # a copy, so that later writes to the mask do not matter
    count: Size
    made_at: Node


@attrs.frozen
class _Twin:
    full: Value
    mask: _Mask
    made_at: Node


def predicate_masks(graph: Graph, memory: Memory, origins: Origins) -> None:
    """Afterwards each COMPRESS has its length bound beforehand, and no PLACE can fail."""
    replace_nodes(graph.body, _Predicator(graph, memory).rewrite, origins)


class _Predicator:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self._memory = memory
        self._masks: dict[Hashable, _Mask] = {}
        self._twins: dict[Value, _Twin] = {}
        self._equal_counts: dict[Symbol, Size] = {}
        self._region_end = {
            node: memory.position[region.nodes[-1]]
            for region in regions(graph)
            for node in region.nodes
        }
        self._rules: dict[ops.Op, Callable[[Node, Emitter], bool]] = {
            ops.COMPRESS: self._compress,
            ops.PLACE: self._place,
            ops.VIEW: self._view,
            ops.ASSIGN: self._assign,
            ops.REDUCE: self._reduce,
            ops.CHECK: self._check,
        }

    def rewrite(self, node: Node) -> list[Node] | None:
        """Each rule adds primitives, and says whether they replace the node."""
        is_elementwise = node.op.kind is ops.Kind.ELEMENTWISE
        rule = self._elementwise if is_elementwise else self._rules.get(node.op)
        if rule is None:
            return None
        emitter = Emitter(node)
        is_replaced = rule(node, emitter)
        return emitter.nodes if is_replaced else [*emitter.nodes, node]

    def _is_usable(self, made_at: Node, node: Node) -> bool:
        """In scope, and not in a loop that would go over the whole array at each pass."""
        in_scope = self._memory.position[node] <= self._region_end[made_at]
        return in_scope and not self._memory.enters_loop(node, self._memory.position[made_at])

    def _key(self, item: Any, position: int, depth: int = _KEY_DEPTH) -> Hashable:
        """Equal for operands that hold the same when they are read at their positions."""
        if not isinstance(item, Value):
            return repr(item)
        version = self._memory.version(item, position) if is_array(item) else 0
        node = self._memory.producer.get(item)
        if version or not depth or node is None or node.op.kind is not ops.Kind.ELEMENTWISE:
            return item, version
        operands = (self._key(arg, self._memory.position[node], depth - 1) for arg in node.args)
        return node.op, item.type, *operands

    def _mask(self, value: Value, node: Node, emitter: Emitter, count: Size | None) -> _Mask:
        key = self._key(value, self._memory.position[node])
        known = self._masks.get(key)
        is_new_count = count is None or count in self._memory.binds(node)
        if known is not None and self._is_usable(known.made_at, node):
            if isinstance(count, Symbol) and is_new_count:
                emitter.define(Value(INT, count), ops.SIZE, size=known.count)
                self._equal_counts[count] = known.count
            return known
        snapshot = emitter.emit(ops.CAST, value, type=dense(value.type, value.type.shape))
        if is_new_count:
            total = Value(INT, count)
            ones = emitter.elementwise("cast", snapshot, dtype=np.int64)
            axes = tuple(range(value.type.ndim))
            count = emitter.define(total, ops.REDUCE, ones, combine=ops.OPS["add"], axes=axes).size
        assert count is not None
        self._masks[key] = _Mask(snapshot, count, node)
        return self._masks[key]

    def _twin(self, item: Any, node: Node) -> _Twin | None:
        twin = self._twins.get(item) if isinstance(item, Value) else None
        if twin is None or not self._is_usable(twin.made_at, node):
            return None
        since = self._memory.position[twin.made_at]
        return twin if self._memory.is_unchanged(item, since, node) else None

    def _lift(self, item: Any, rank: int, mask: _Mask, node: Node, emitter: Emitter) -> Any:
        """What stands for an operand that broadcasts to a selection of this rank, or None."""
        if not is_array(item) or item.type.ndim < rank:
            return item
        twin = self._twin(item, node)
        if twin is not None and twin.mask is mask and item.type.ndim == rank:
            return twin.full
        if item.type.shape[0] != 1:
            return None
        return emitter.view(item, item.type.shape[1:], (0, *AXES[: item.type.ndim - 1]))

    def _spread(self, mask: _Mask, rank: int, emitter: Emitter) -> Value:
        """The mask, made to broadcast against the twin of a selection of this rank."""
        shape = mask.snapshot.type.shape
        if rank == 1:
            return mask.snapshot
        return emitter.view(mask.snapshot, shape + (1,) * (rank - 1), AXES[: len(shape)])

    def _derive(
        self, value: Value, mask: _Mask, op: ops.Op, args: list[Any], node: Node, emitter: Emitter
    ) -> None:
        full_type = dense(value.type, mask.snapshot.type.shape + value.type.shape[1:])
        where = self._spread(mask, value.type.ndim, emitter)
        self._twins[value] = _Twin(emitter.emit(op, *args, type=full_type, where=where), mask, node)

    def _compress(self, node: Node, emitter: Emitter) -> bool:
        source, selector = node.args
        mask = self._mask(selector, node, emitter, node.result.type.shape[0])
        self._derive(node.result, mask, ops.CAST, [source], node, emitter)
        return False

    def _elementwise(self, node: Node, emitter: Emitter) -> bool:
        twin = next(filter(None, (self._twin(arg, node) for arg in node.args)), None)
        if twin is not None:
            rank = node.result.type.ndim
            args = [self._lift(arg, rank, twin.mask, node, emitter) for arg in node.args]
            if not any(arg is None for arg in args):
                self._derive(node.result, twin.mask, node.op, args, node, emitter)
        return False

    def _view(self, node: Node, emitter: Emitter) -> bool:
        twin = self._twin(node.args[0], node)
        if twin is None:
            return False
        first, *others = node.kwargs["index"]
        shape = node.result.type.shape
        keeps_selection = first == AXES[0] and shape[0] == node.args[0].type.shape[0]
        if keeps_selection and not any(AXES[0] in sizes.symbols(index) for index in others):
            outer = twin.mask.snapshot.type.shape
            moved = dict(zip(AXES[1 : len(shape)], AXES[len(outer) :]))
            index = [*AXES[: len(outer)], *(sizes.substitute(size, moved) for size in others)]
            full = emitter.view(twin.full, outer + shape[1:], index)
            self._twins[node.result] = _Twin(full, twin.mask, node)
        return False

    def _assign(self, node: Node, emitter: Emitter) -> bool:
        target, source = node.args
        if (twin := self._twin(target, node)) is not None:
            lifted = self._lift(source, target.type.ndim, twin.mask, node, emitter)
            if lifted is not None:
                self._derive(target, twin.mask, ops.CAST, [lifted], node, emitter)
        return False

    def _reduce(self, node: Node, emitter: Emitter) -> bool:
        source, axes = node.args[0], node.kwargs["axes"]
        twin = self._twin(source, node)
        if twin is None or 0 not in axes:
            return False
        outer = twin.mask.snapshot.type.ndim
        if outer != 1 and getattr(node.result.type, "ndim", 0) == source.type.ndim:
            return False
        axes = (*range(outer), *(axis + outer - 1 for axis in axes if axis))
        where = self._spread(twin.mask, source.type.ndim, emitter)
        combine = node.kwargs["combine"]
        emitter.define(node.result, ops.REDUCE, twin.full, combine=combine, axes=axes, where=where)
        return True

    def _place(self, node: Node, emitter: Emitter) -> bool:
        target, selector, source = node.args
        mask = self._mask(selector, node, emitter, None)
        rank = target.type.ndim - selector.type.ndim + 1
        lifted = self._lift(source, rank, mask, node, emitter)
        if lifted is not None:
            emitter.emit(ops.ASSIGN, target, lifted, where=self._spread(mask, rank, emitter))
            return True
        counts_agree = sizes.equal(mask.count, source.type.shape[0])
        if not self._is_implied(counts_agree):
            emitter.emit(ops.CHECK, counts_agree)
        return False

    def _check(self, node: Node, emitter: Emitter) -> bool:
        condition = node.args[0]
        return bool(self._equal_counts) and self._is_implied(condition)

    def _is_implied(self, condition: object) -> bool:
        if not isinstance(condition, Condition):
            return False
        size = sizes.substitute(condition.size, self._equal_counts)
        return bool(Condition(size, condition.relation).truth())
