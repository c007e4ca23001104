"""Turns a group of tasks into a kernel.

A value that was just stored is passed on instead of being loaded. An array that only this kernel
uses then needs no memory at all, or only one row of scratch.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan import overlap
from framefuse.backends.plan.borders import split_borders
from framefuse.backends.plan.fusion import Level, Loops
from framefuse.backends.plan.indexing import Position, memory_order
from framefuse.backends.plan.kernel import Statement, Term
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.target import Target
from framefuse.backends.plan.tasks import Output, Task
from framefuse.backends.plan.terms import Prefix, Rewriter, Terms
from framefuse.graph.ir import Node, Value

_Known: TypeAlias = dict[Value, dict[Position, Term]]  # what elements hold
_Open: TypeAlias = list[tuple[Task, Output, ir.Reduce]]  # reductions that a loop leaves to finish


@attrs.frozen
class _Scratch:
    """Where a local array is kept: in a row that belongs to a level, or in an output."""

    array: Value
    kept: tuple[int, ...]  # the dimensions of the array that it stands for
    level: Level | None = None
    row: Loops = ()


def assemble(
    root: Level, is_local: Callable[[Value], bool], memory: Memory, terms: Terms, target: Target
) -> list[Node]:
    """The KERNEL nodes: as a rule, one. `is_local`: nothing else uses this array or scalar."""
    written = dict.fromkeys(value for task in root.tasks for value, _ in task.writes)
    local = set(filter(is_local, written))
    results = [value for value in written if not is_array(value) and value not in local]
    kernel = _Assembler(written, {}, memory, terms).kernel(root, results, local)
    scratch: dict[Value, _Scratch] = {}
    outputs = [array for array in kernel.writes if array not in local]
    for array in filter(local.__contains__, kernel.writes):
        if found := _scratch(array, root, target) or _borrowed(array, outputs, root, memory):
            scratch[array] = found
    if scratch:
        kernel = _Assembler(written, scratch, memory, terms).kernel(root, results, local)
    if not kernel.writes and not results:
        return []
    pairs = itertools.product(kernel.writes, kernel.arrays)
    if any(a is not b and memory.may_alias(a, b) for a, b in pairs):
        kernel = attrs.evolve(kernel, may_overlap=True)
    if root.tasks[0].is_deposit:
        kernel = attrs.evolve(kernel, is_deposit=True)
    places = tuple(place for task in root.tasks for place in (*task.inlined, task.location))
    return [
        Node(
            KERNEL,
            k.arrays + k.scalars,
            {"kernel": k, "locations": places},
            tuple(results),
            location=places[-1],
        )
        for k in (split_borders(kernel, terms) if target.splits_borders else [kernel])
    ]


def _scratch(array: Value, root: Level, target: Target) -> _Scratch | None:
    """One row of the array, if each point of some loops uses only its own row."""
    accesses = list(_accesses(array, root, ()))
    shared = itertools.takewhile(
        lambda levels: all(level is levels[0] for level in levels),
        zip(*(path for path, _ in accesses)),
    )
    levels = [same[0] for same in shared]
    row = tuple(axis for level in levels for axis in level.axes)
    pinned = [
        overlap.pinned_axis(indices[0]) if len(set(indices)) == 1 else None
        for indices in zip(*(index for _, index in accesses))
    ]
    if not row or not set(row) <= set(pinned):
        return None
    kept = tuple(axis for axis in memory_order(array.type) if pinned[axis] not in row)
    scratch_type = dense(array.type, [array.type.shape[axis] for axis in kept])
    size = scratch_type.size
    if isinstance(size, int) and 0 < size * array.type.dtype.itemsize <= target.scratch_bytes:
        return _Scratch(Value(scratch_type), kept, levels[-1], row)
    return None


def _borrowed(array: Value, outputs: list[Value], root: Level, memory: Memory) -> _Scratch | None:
    """An output whose elements are stored only once those of the array have served."""
    tasks = root.tasks
    indices = {index for _, index in _accesses(array, root, ())}
    last = max(i for i, task in enumerate(tasks) if array in dict(task.reads + task.writes))
    for output in outputs:
        uses = [
            (i, task)
            for i, task in enumerate(tasks)
            for value, _ in task.reads + task.writes
            if is_array(value) and memory.may_alias(value, output)
        ]
        if output.type != array.type or len(uses) != 1:
            continue
        ((i, task),) = uses
        is_plain = not task.inner and all(each.where is None for each in task.outputs)
        if is_plain and i >= last and indices == {dict(task.writes)[output]}:
            outputs.remove(output)
            return _Scratch(output, tuple(range(array.type.ndim)))
    return None


def _accesses(
    array: Value, level: Level, path: tuple[Level, ...]
) -> Iterator[tuple[tuple[Level, ...], Position]]:
    """Each use of an array, and the parallel loops around it."""
    for item in level.items:
        if isinstance(item, Level):
            yield from _accesses(array, item, (*path, item))
            continue
        yield from ((path, index) for value, index in item.reads if value is array)
        parallel = tuple(around for around in path if item.inner.isdisjoint(around.axes))
        yield from ((parallel, index) for value, index in item.writes if value is array)


class _Forwarder(Rewriter):
    """Rewrites the terms of one task, given what earlier ones have stored."""

    def __init__(self, assembler: _Assembler, known: _Known, run: list[Statement]) -> None:
        super().__init__(assembler.terms)
        self._assembler, self._known, self._run = assembler, known, run

    def load(self, array: Value, index: Position) -> Term:
        return self._assembler.element(array, index, self._known)

    def rebuild(self, term: Term) -> Term:
        if isinstance(term, ir.Scalar):
            return self._known.get(term.value, {}).get((), term)
        if isinstance(term, Prefix):
            return self._assembler.running(term, self._run, *map(self, term.operands))
        return super().rebuild(term)


class _Assembler:
    def __init__(
        self, written: Iterable[Value], scratch: dict[Value, _Scratch], memory: Memory, terms: Terms
    ) -> None:
        self.terms, self._memory, self._scratch = terms, memory, scratch
        self._written = list(filter(is_array, written))
        self._versions: Counter[Value] = Counter()  # how many runs so far have stored to an array
        self._volatile: dict[Term, bool] = {}
        self._running: dict[tuple[Any, ...], Term] = {}

    def kernel(self, root: Level, results: list[Value], local: set[Value]) -> ir.Kernel:
        known: _Known = {}
        body, _ = self._body(root, (), known)
        returned = tuple(self.terms.cast(known[value][()], value.type.dtype) for value in results)
        local = local | {scratch.array for scratch in self._scratch.values() if scratch.level}
        kernel = ir.Kernel((), _without_dead_stores(body, returned, local), returned)
        if len(kernel.body) == 1 and not results:
            (loop,) = kernel.body
            if isinstance(loop, ir.Loop) and not loop.ordered:
                return ir.Kernel(loop.axes, loop.body, scratch=loop.scratch)
        return kernel

    def _body(self, level: Level, row: Loops, known: _Known) -> tuple[list[Statement], _Open]:
        body: list[Statement] = []
        run: list[Statement] = []
        unfinished: _Open = []
        for item in level.items:
            if isinstance(item, Task):
                forward = _Forwarder(self, known, run)
                for output in [output.rewritten(forward) for output in item.outputs]:
                    if item.reduces:
                        unfinished.append((item, output, _reduce(output, run)))
                    else:
                        self._store(output, item.partial, known, run)
                if item.within:
                    stores = tuple(run.pop() for _ in item.outputs)
                    body += [*self._finish(run, known), ir.Loop(_axes(item.within), stores)]
                    run = []
                continue
            body += self._finish(run, known)
            loop, totals = self._loop(item, row, known)
            body.append(loop)
            run = []
            for task, output, reduce in totals:
                total = ir.Total(reduce, row, output.position is not None)
                if task.inner.isdisjoint(row):
                    self._store(Output(output.target, output.index, total), False, known, run)
                else:
                    run.append(outer := ir.Reduce(reduce.combine, total))
                    unfinished.append((task, output, outer))
        return body + self._finish(run, known if row else {}), unfinished

    def _loop(self, level: Level, row: Loops, known: _Known) -> tuple[ir.Loop, _Open]:
        tasks = level.tasks
        for array, index in (write for task in tasks for write in task.writes):
            self._forget(array, index, known, overlap.are_disjoint)
        inside = {array: dict(elements) for array, elements in known.items()}
        body, totals = self._body(level, row + level.axes, inside)
        self._running.clear()
        ordered = any(task.ordered and not task.inner.isdisjoint(level.axes) for task in tasks)
        scratch = tuple(each.array for each in self._scratch.values() if each.level is level)
        return ir.Loop(_axes(level.axes), tuple(body), ordered, scratch), totals

    def element(self, array: Value, index: Position, known: _Known) -> Term:
        if index in known.get(array, ()):
            return known[array][index]
        stored, place = self._place(array, index)
        row = self._scratch[array].row if array in self._scratch else ()
        version = sum(n for v, n in self._versions.items() if self._memory.may_alias(v, stored))
        load = self.terms.load(stored, place, row, version)
        self._volatile[load] = any(self._memory.may_alias(array, v) for v in self._written)
        return load

    def running(
        self, prefix: Prefix, run: list[Statement], value: Term, first: Term | None = None
    ) -> Term:
        key = prefix.combine, value, prefix.row, first
        if key not in self._running:
            run.append(reduce := ir.Reduce(prefix.combine, value, first=first, is_scan=True))
            self._running[key] = ir.Running(reduce, prefix.row)
        return self._running[key]

    def _place(self, array: Value, index: Position) -> tuple[Value, Position]:
        if array not in self._scratch:
            return array, index
        scratch = self._scratch[array]
        return scratch.array, tuple(index[axis] for axis in scratch.kept)

    def _store(self, output: Output, partial: bool, known: _Known, run: list[Statement]) -> None:
        target, index, value, where = output.target, output.index, output.value, output.where
        if not is_array(target):
            known[target] = {(): value}
            return
        holds = value
        if where is not None and not partial:
            holds = self.terms.select(where, value, self.element(target, index, known))
        array, place = self._place(target, index)
        if index in known.get(target, ()) and not partial and output.combine is None:
            same = [
                s for s in run if isinstance(s, ir.Store) and (s.array, s.index) == (array, place)
            ]
            if same:
                run[:] = [statement for statement in run if statement not in same]
                value, where = holds, None
        run.append(ir.Store(array, place, value, where, output.combine))
        self._forget(target, index, known, overlap.differ_at_each_point)
        if output.combine is None:
            known.setdefault(target, {})[index] = holds

    def _forget(
        self,
        array: Value,
        index: Position,
        known: _Known,
        differ: Callable[[Position, Position], bool],
    ) -> None:
        for other, elements in known.items():
            if is_array(other) and is_array(array) and self._memory.may_alias(array, other):
                for place in list(elements):
                    if other is not array or not differ(index, place):
                        del elements[place]

    def _finish(self, run: list[Statement], known: _Known) -> list[Statement]:
        """End a run. What was computed from memory that the kernel writes cannot be used later."""
        self._versions.update({s.array for s in run if isinstance(s, ir.Store)})
        for elements in known.values():
            for place in [place for place, term in elements.items() if self._is_volatile(term)]:
                del elements[place]
        return run

    def _is_volatile(self, root: Term) -> bool:
        if root not in self._volatile:
            for term in ir.walk_terms([root]):
                uses_volatile = any(self._volatile[operand] for operand in term.operands)
                self._volatile[term] = uses_volatile or self._volatile.get(term, False)
        return self._volatile[root]


def _axes(loops: Loops) -> tuple[ir.Axis, ...]:
    return tuple(ir.Axis(index, index.extent) for index in loops)


def _reduce(output: Output, run: list[Statement]) -> ir.Reduce:
    """The statement for an output, which may be there already."""
    wanted = output.combine, output.value, output.where
    for other in run:
        if isinstance(other, ir.Reduce) and (other.combine, other.value, other.where) == wanted:
            if output.position is None or output.position == other.position:
                return other
    assert output.combine is not None
    run.append(reduce := ir.Reduce(output.combine, output.value, output.where, output.position))
    return reduce


def _without_dead_stores(
    body: Iterable[Statement], results: Iterable[Term], local: set[Value]
) -> tuple[Statement, ...]:
    """Keep the stores to arrays that others use, and those that they and the results need."""
    body = tuple(body)
    stores = [s for s in ir.walk_statements(body) if isinstance(s, ir.Store)]
    live: set[Statement] = {store for store in stores if store.array not in local}
    work = [*results, *(term for store in stores if store in live for term in store.terms)]
    seen: set[Term | Value] = set()
    while work:
        term = work.pop()
        if term in seen:
            continue
        seen.add(term)
        needed: list[Any] = []
        if isinstance(term, ir.Total | ir.Running):
            needed = [term.reduce]
        elif isinstance(term, ir.Load) and term.array in local and term.array not in seen:
            seen.add(term.array)
            needed = [store for store in stores if store.array is term.array]
        live.update(needed)
        work += [*term.operands, *(used for statement in needed for used in statement.terms)]

    def keep(statements: Iterable[Statement]) -> Iterator[Statement]:
        for statement in statements:
            if not isinstance(statement, ir.Loop):
                yield from [statement] if statement in live else []
            elif inner := tuple(keep(statement.body)):
                yield attrs.evolve(statement, body=inner)

    return tuple(keep(body))
