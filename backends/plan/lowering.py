"""Lowers each primitive that stores or reduces to tasks, with its operands as expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs
import numpy as np

from framefuse.backends.plan import indexing, overlap
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Axes, Position, Read
from framefuse.backends.plan.kernel import Term
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.rewriting import SELECT, dense
from framefuse.backends.plan.storage import Storage
from framefuse.backends.plan.tables import Tables
from framefuse.backends.plan.target import Target
from framefuse.backends.plan.tasks import Output, Reshaper, Task
from framefuse.backends.plan.terms import Prefix, Replacer, Terms
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Location, Node, Value
from framefuse.graph.sizes import Size
from framefuse.runtime.logs import log

Step: TypeAlias = Node | Task


class Lowering:
    def __init__(self, memory: Memory, terms: Terms, target: Target) -> None:
        self._memory, self._terms, self._target = memory, terms, target
        self._axes = Axes()
        self._storage = Storage(memory, self._axes, target)
        self._reshape = Reshaper(self._axes, terms, target.scalar_limit)
        self._tables = Tables(self._axes, terms, target.store_cost)
        self._elements: dict[Read, Term] = {}
        self._rules: dict[ops.Op, Callable[[Node], Iterable[Step]]] = {
            ops.LOAD: self._load,
            ops.STORE: self._store,
            ops.PACK: self._pack,
            ops.CONCATENATE: self._concatenate,
            ops.REDUCE: self._reduce,
            ops.ARG_REDUCE: self._reduce,
            ops.SCAN: self._scan,
            ops.COMPRESS: self._compress,
            ops.ASSIGN: self._assign,
            ops.SCATTER: self._scatter,
            ops.PLACE: self._place,
        }

    def steps(self, node: Node) -> list[Step]:
        """What runs in a node's place: nothing if it is an expression in later tasks."""
        if node.op.kind is ops.Kind.VIEW:
            return [node] if node.result in self._storage.real else []
        is_host = node.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL)
        if is_host or node.op in (ops.EMPTY, ops.MATMUL):
            return [node]
        if not any(map(is_array, (*self._memory.operands[node], *node.results))):
            return [node]
        if node.results and self._storage.is_expression(node.result):
            return []
        steps: list[Step] = [_allocate(v, node) for v in node.results if is_array(v)]
        for step in self._rules.get(node.op, self._map)(node):
            if isinstance(step, Task):
                step = attrs.evolve(step, inlined=self._inlined(node))
                fillings, task = self._tables.take_out(self._reshape(step), node)
                for filling in fillings:
                    steps += [_allocate(filling.outputs[0].target, node), filling]
                steps += self._untangle(task, node)
            else:
                steps.append(step)
        return steps

    def _inlined(self, node: Node) -> tuple[Location | None, ...]:
        memory, found, waiting = self._memory, set(), [node]
        while waiting:
            for value in filter(is_array, memory.operands[waiting.pop()]):
                if self._storage.is_expression(value) and memory.producer[value] not in found:
                    found.add(memory.producer[value])
                    waiting.append(memory.producer[value])
        return tuple(n.location for n in sorted(found, key=memory.position.__getitem__))

    def _element(self, item: Any, position: Position) -> Term:
        if not is_array(item):
            return self._terms.scalar(item)
        if (item, position) not in self._elements:
            array, index = self._resolve(item, position)
            if self._storage.is_expression(array):
                term = self._compute(self._memory.producer[array], index)
            else:
                term = self._terms.load(array, index)
            self._elements[item, position] = term
        return self._elements[item, position]

    def _resolve(self, array: Value, position: Position) -> Read:
        """The same element of the array behind any views."""
        while self._memory.base(array) is not array and self._storage.is_expression(array):
            array, position = indexing.through_view(self._memory.producer[array], position)
        return array, tuple(0 if n == 1 else i for i, n in zip(position, array.type.shape))

    def _broadcast(self, item: Any, position: Position) -> Term:
        return self._element(*indexing.broadcast(item, position))

    def _locate(self, read: Read, extent: Size) -> Size:
        return self._terms.as_size(self._element(*read), 0, extent - 1)

    def _mask(self, node: Node, position: Position) -> Term | None:
        return next((self._broadcast(mask, position) for mask in indexing.masks(node)), None)

    def _compute(self, node: Node, position: Position) -> Term:
        terms, dtype = self._terms, node.result.type.dtype
        if node.op is ops.IOTA:
            return terms.index(indexing.at([node.kwargs["size"]], position)[0])
        if node.op is ops.CONCATENATE:
            return self._choose_piece(node, position)
        operands = [self._element(*read) for read in indexing.reads(node, position, self._locate)]
        if node.op is SELECT:
            return terms.select(operands[0], terms.cast(operands[1], dtype), operands[2])
        if node.op.kind is ops.Kind.ELEMENTWISE:
            return terms.compute(node.op, operands, dtype)
        if node.op is ops.REDUCE:
            return self._fold(node, operands)
        return terms.cast(operands[0], dtype)

    def _choose_piece(self, node: Node, position: Position) -> Term:
        """Along the fastest axis only one piece is read; the loop is later cut where they meet.

        Along another, each piece is read at its nearest row, which keeps branches out of the loop.
        """
        terms, axis, kind = self._terms, node.kwargs["axis"], node.result.type
        pieces = [(p, start, p.type.shape[axis]) for p, start in indexing.pieces(node)]
        pieces = [piece for piece in pieces if piece[2] != 0] or pieces[:1]
        clamps = self._target.splits_borders and axis != indexing.memory_order(kind)[-1]
        clamps = clamps and all(sizes.nonnegative(length - 1) for _, _, length in pieces)
        chosen = None
        for piece, start, length in reversed(pieces):
            along = position[axis] - start
            if clamps:
                along = sizes.minimum(sizes.maximum(along, 0), length - 1)
            term = self._element(piece, (*position[:axis], along, *position[axis + 1 :]))
            is_inside = terms.holds(sizes.less(position[axis], start + length))
            if chosen is None:
                chosen = term
            elif clamps and not isinstance(is_inside, ir.Constant):
                chosen = terms.compute(ops.WHERE, (is_inside, term, chosen), kind.dtype)
            else:
                chosen = terms.select(is_inside, term, chosen, in_range=False)
        assert chosen is not None
        return chosen

    def _fold(self, node: Node, operands: list[Term]) -> Term:
        combine, dtype = node.kwargs["combine"], node.args[0].type.dtype
        start = self._terms.constant(ir.identity(combine, dtype))
        if indexing.masks(node):
            pairs = zip(operands[::2], operands[1::2])
            operands = [self._terms.select(mask, value, start) for value, mask in pairs]
        if combine.name == "add" and dtype.kind in "fc" and not any(map(_is_square, operands)):
            operands.insert(0, start)  # a sum is never a negative zero
        fold = functools.partial(self._terms.compute, combine, dtype=dtype)
        return functools.reduce(lambda a, b: fold((a, b)), operands or [start])

    def _map(self, node: Node) -> Iterable[Task]:
        result = node.result
        axes, point = self._axes.for_array(result.type) if is_array(result) else ((), ())
        where = None if node.op is ops.REDUCE else self._mask(node, point)
        output = Output(result, point, self._compute(node, point), where)
        yield Task(axes, (output,), node.location, partial=where is not None)

    def _load(self, node: Node) -> Iterable[Step]:
        term = self._element(node.args[0], tuple(node.kwargs["index"]))
        if isinstance(term, ir.Load) and not term.operands:
            yield attrs.evolve(node, args=(term.array,), kwargs={"index": term.index})
        else:
            yield Task((), (Output(node.result, (), term),), node.location)

    def _store(self, node: Node) -> Iterable[Step]:
        array, index = self._resolve(node.args[0], tuple(node.kwargs["index"]))
        if is_array(node.args[1]):
            yield Task((), (Output(array, index, self._element(node.args[1], ())),), node.location)
        else:
            yield attrs.evolve(node, args=(array, node.args[1]), kwargs={"index": index})

    def _pack(self, node: Node) -> Iterable[Task]:
        points = np.ndindex(node.result.type.shape)
        outputs = tuple(Output(node.result, p, self._compute(node, p)) for p in points)
        if outputs:
            yield Task((), outputs, node.location)

    def _concatenate(self, node: Node) -> Iterable[Task]:
        for piece, start in indexing.pieces(node):
            axes, point = self._axes.for_array(piece.type)
            place = indexing.shift(point, node.kwargs["axis"], start)
            output = Output(node.result, place, self._element(piece, point))
            yield Task(axes, (output,), node.location)

    def _reduce(self, node: Node) -> Iterable[Task]:
        if indexing.is_unrolled(node, self._target):
            yield from self._map(node)
            return
        source, reduced = node.args[0], node.kwargs["axes"]
        axes, point = self._axes.for_node(node)
        inner = frozenset(axis for axis in axes if axis in [point[a] for a in reduced])
        output = Output(
            node.result,
            indexing.reduced_position(node, point),
            self._element(source, point),
            self._mask(node, point),
            node.kwargs["combine"],
        )
        if node.op is ops.ARG_REDUCE:
            lengths = [source.type.shape[axis] for axis in sorted(reduced)]
            position = indexing.flatten((point[axis] for axis in sorted(reduced)), lengths)
            output = attrs.evolve(output, position=position)
            if not inner:
                output = Output(output.target, output.index, self._terms.index(0))
        yield Task(axes, (output,), node.location, inner)

    def _scan(self, node: Node) -> Iterable[Task]:
        axes, point = self._axes.for_node(node)
        inner = frozenset(axis for axis in axes if axis == point[node.kwargs["axis"]])
        value = self._element(node.args[0], point)
        starts = self._terms.holds(sizes.equal(point[node.kwargs["axis"]], 0))
        first = [starts] if node.kwargs.get("from_first") else []
        running = self._terms.prefix(node.kwargs["combine"], value, axes if inner else (), *first)
        yield Task(axes, (Output(node.result, point, running),), node.location, inner, bool(inner))

    def _selection(self, node: Node) -> tuple[Task, Position, Term, Position]:
        """The loops of a compress or place, their point, its mask, and its place among the rest."""
        terms, mask = self._terms, node.args[1]
        axes, point = self._axes.for_node(node)
        rank = mask.type.ndim
        selected = self._element(mask, point[:rank])
        one_more = terms.cast(selected, ir.INT64)
        outer = tuple(axis for axis in axes if axis in point[:rank])
        if not outer or not self._target.nested_loops:
            starts_row = terms.holds(sizes.equal(sum(point[rank:]), 0))
            outer, one_more = axes, terms.select(starts_row, one_more, terms.index(0))
        count = terms.as_size(terms.prefix(ops.OPS["add"], one_more, outer), lower=1)
        loops = Task(outer, (), node.location, frozenset(outer), bool(outer), axes[len(outer) :])
        return loops, point, selected, (count - 1, *point[rank:])

    def _compress(self, node: Node) -> Iterable[Task]:
        loops, point, selected, place = self._selection(node)
        output = Output(node.result, place, self._element(node.args[0], point), selected)
        yield attrs.evolve(loops, outputs=(output,))

    def _place(self, node: Node) -> Iterable[Step]:
        loops, point, selected, place = self._selection(node)
        target, _, source = node.args
        axes, own = self._axes.for_array(source.type)
        element = self._element(source, own)
        loads = (term for term in ir.walk_terms([element]) if isinstance(term, ir.Load))
        if any(self._memory.may_alias(load.array, target) for load in loads):
            source = Value(dense(source.type, source.type.shape))
            yield _allocate(source, node)
            yield Task(axes, (Output(source, own, element),), node.location)
        output = Output(*self._resolve(target, point), self._broadcast(source, place), selected)
        yield attrs.evolve(loops, outputs=(output,))

    def _assign(self, node: Node) -> Iterable[Task]:
        axes, point = self._axes.for_node(node)
        array, index = self._resolve(node.args[0], point)
        value = self._terms.cast(self._broadcast(node.args[1], point), array.type.dtype)
        if value is not self._terms.load(array, index):
            output = Output(array, index, value, self._mask(node, point))
            yield Task(axes, (output,), node.location)

    def _scatter(self, node: Node) -> Iterable[Task]:
        target, source, *indices = node.args
        axes, point = self._axes.for_node(node)
        array, index = self._resolve(*indexing.indexed(target, indices, point, self._locate))
        dtype, combine = array.type.dtype, node.kwargs.get("combine")
        value = self._terms.cast(self._broadcast(source, point), dtype)
        pinned = overlap.pinned_axes(index, index)
        inner = frozenset(
            axes[min((i for i, a in enumerate(axes) if a not in pinned), default=64) :]
        )
        if combine is not None and not inner:
            operands = (self._terms.load(array, index), value)[: combine.arity]
            value = self._terms.compute(combine, operands, dtype)
        output = Output(array, index, value, combine=combine if inner else None)
        yield Task(axes, (output,), node.location, inner, ordered=bool(inner))

    def _untangle(self, task: Task, node: Node) -> list[Step]:
        """If one point writes what another reads, first put what the task reads in temporaries."""
        if not node.writes or not task.axes:
            return [task]
        tangled: set[Term] = {
            term
            for term in task.terms
            if isinstance(term, ir.Load)
            and any(self._collides(term, output, task) for output in task.outputs)
        }
        if not tangled:
            return [task]
        log("fusion", "%s: %s overlaps what it reads, so it needs a copy", node.location, node.op)
        for term in task.terms:
            if not tangled.isdisjoint(term.operands):
                tangled.add(term)
        steps: list[Step] = []
        spill = Replacer(self._terms)
        for output in task.outputs:
            for term in _spillable(output, tangled):
                if term not in spill.replacements:
                    shape = [axis.extent for axis in task.axes]
                    copy = Value(dense(output.target.type, shape, term.dtype))
                    where = output.where if term is output.value else None
                    copying = Output(copy, task.axes, term, where)
                    steps += [_allocate(copy, node), Task(task.axes, (copying,), task.location)]
                    spill.replacements[term] = self._terms.load(copy, task.axes)
        outputs = tuple(output.rewritten(spill) for output in task.outputs)
        return [*steps, attrs.evolve(task, outputs=outputs)]

    def _collides(self, load: ir.Load, output: Output, task: Task) -> bool:
        if load.array is not output.target:
            return self._memory.may_alias(load.array, output.target)
        if load.index == output.index and overlap.is_injective(load.index, task.axes):
            return False
        pinned = overlap.pinned_axes(load.index, output.index)
        is_pointwise = pinned.issuperset(task.axes + task.within)
        return not is_pointwise and not overlap.are_disjoint(load.index, output.index)


def _spillable(output: Output, tangled: set[Term]) -> list[Term]:
    """The tangled terms of an output. A place's value depends on order, and is never tangled."""
    counts_points = any(isinstance(term, Prefix) for term in ir.walk_terms([output.value]))
    return [t for t in output.terms if t in tangled and not (counts_points and t is output.value)]


def _is_square(term: Term) -> bool:
    is_product = isinstance(term, ir.Compute) and term.op.name in ("multiply", "square")
    return is_product and term.operands[0] is term.operands[-1] and term.dtype.kind == "f"


def _allocate(array: Value, node: Node) -> Node:
    return Node(ops.EMPTY, results=(array,), location=node.location)
