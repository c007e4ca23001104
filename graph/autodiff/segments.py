"""Reverses a long loop a segment at a time, so that its tapes do not grow with every pass.

The forward code saves only the loop's state, once for each segment. For each segment, last first,
the backward code runs a copy of the loop from that state, and then the reverse of the copy.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.copies import Copier
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.preparation import prepare
from framefuse.graph.autodiff.program import Program, symbols_bound_by, trips, walk
from framefuse.graph.autodiff.sweep import Sweep
from framefuse.graph.autodiff.terms import Emitter, Term, Zeros
from framefuse.graph.ir import Label, Node, Region, Value
from framefuse.graph.sizes import AXES, Size, Symbol
from framefuse.graph.types import BOOL, INT, ArrayType, ObjectType, contiguous_strides

MOST_TAPED = 256 << 20  # bytes; above this, fresh pages cost more than a second forward run
_DISTANT = 16 << 20  # a tape of this size goes out to main memory
_NEAR = 4 << 20  # segments that need no more than this stay in the caches
_MOST_ARRAYS = 16  # that a pass is supposed to tape, in deciding whether to count them

Reverse = Callable[[Sweep], None]  # emits all the backward code of a sweep


def segments_of(sweep: Sweep, loop: Node, reverse: Reverse) -> Segments | None:
    """None if the loop is to be taped whole."""
    program = sweep.program
    if program.loops_around(loop) or loop.args[0] is None or sweep.xp.zeros is not Zeros.ABSORBING:
        return None
    passes = sizes.hint(trips(loop)) or 0
    largest = max((_bytes(v) for node in walk([loop]) for v in node.operands()), default=0)
    if passes * largest * _MOST_ARRAYS <= min(MOST_TAPED, _DISTANT) or not _can_run_again(
        sweep, loop
    ):
        return None
    segments = Segments(sweep, loop, reverse)
    with contextlib.suppress(NotDifferentiable):  # which the usual way will report, if it holds
        return segments if segments.is_worthwhile(passes) else None
    return None


def _can_run_again(sweep: Sweep, loop: Node) -> bool:
    """It must take the same path, even if sums are rounded otherwise, and have no effects."""
    program, nodes = sweep.program, [*walk([loop])]
    around = [n for n in walk([_site(program, loop)]) if program.position[n] <= program.end[loop]]
    counters = {n.region.params[0].size for n in around if n.region and n.op is ops.LOOP}
    bound = {symbol for node in around[1:] for symbol in program.bound_at[node]}
    if sweep.sharing.stale_reads or program.escapes(loop) or not bound <= counters:
        return False
    for node in nodes:
        if node.op is ops.EXIT or (node.call is not None and node.call.effect):
            return False
        if node.op is ops.JUMP and node.label not in program.targets:
            return False
        if node.op is ops.IF and not program.is_visible(flag := node.args[0]):
            maker = program.producer.get(flag)
            if maker is None or maker.region or any(v.type != INT for v in maker.operands()):
                return False
    values = [value for node in nodes for value in (*node.operands(), *node.results)]
    roots = {program.root(value) for value in values if _is_older(program, value, loop)}
    return (
        all(node.args[0] is not None for node in nodes if node.op is ops.LOOP)
        and program.optional.isdisjoint([*values, *program.receivers(loop.label)])
        and not any(isinstance(value.type, ObjectType) for value in values)
        and all(_is_dense(root.type) for root in roots if root in program.birth)
    )


class Segments:
    """length: the passes of each segment but the last."""

    def __init__(self, sweep: Sweep, loop: Node, reverse: Reverse) -> None:
        assert loop.region is not None
        self._sweep, self._loop, self._body, self._reverse = sweep, loop, loop.region, reverse
        program, inside = sweep.program, [*loop.region.walk()]
        operands = dict.fromkeys(value for node in inside for value in node.operands())
        used = [value for value in operands if _is_older(program, value, loop)]
        changed = {program.root(value) for node in inside for value in node.writes}
        roots = dict.fromkeys(map(program.root, used))
        self._written = [root for root in roots if root in changed]
        self._read = [root for root in roots if root not in changed]
        self._state = [*loop.region.params[1:], *self._written]
        views = {view for value in used for view in _views_to(program, value)}
        self._views = sorted(views, key=program.position.__getitem__)
        self.length = 0

    @property
    def count(self) -> Size:
        return (trips(self._loop) + self.length - 1) // self.length

    def is_worthwhile(self, passes: int) -> bool:
        """Reverses a copy of the whole loop, to see what that would tape."""
        given = {value: Value(value.type, value.size) for value in (*self._state, *self._read)}
        cotangents = {v: Term(self._sweep.xp, Value(v.type)) for v in self._active(self._state)}
        nodes, _ = self._differentiated(given, 0, trips(self._loop), cotangents)
        taped = sum(_bytes(node.result) for node in nodes if node.op is ops.EMPTY)
        state = sum(map(_bytes, self._state))
        if taped <= min(MOST_TAPED, _DISTANT):
            return False
        self.length = min(max(round(passes * math.sqrt(state / taped)), 2), passes)
        needed = taped * self.length / passes + state * (passes // self.length + 1)
        return needed <= (taped / 2 if taped > MOST_TAPED else _NEAR)

    def reverse(self, segment: Size, arriving: Mapping[Value, Value]) -> list[Term | None]:
        """From the adjoints of carried values at the end of a segment, those at its start."""
        sweep, xp, adjoints = self._sweep, self._sweep.xp, self._sweep.adjoints
        given = {root: sweep.primals.exactly(root, self._loop) for root in self._read}
        for value, tape in zip(self._state, self._record(), strict=True):
            is_array = isinstance(value.type, ArrayType)
            saved = _slot(tape, segment) if is_array else tape.element([segment])
            given[value] = saved.operand if is_array else xp.convert(saved, value.type)
        cotangents = {param: Term(xp, adjoint) for param, adjoint in arriving.items()}
        cotangents |= {root: adjoints.of(root).settled() for root in self._active(self._written)}
        first = segment * self.length
        passes = sizes.minimum(self.length, trips(self._loop) - first)
        nodes, gradients = self._differentiated(given, first, passes, cotangents)
        xp.nodes += nodes
        terms = {value: None if g is None else Term(xp, g) for value, g in gradients.items()}
        for root in self._active(self._written):
            adjoints.of(root).replace(terms[root])
        for root in self._active(self._read):
            if (term := terms[root]) is not None:
                adjoints.add(root, term)
        return [terms[param] for param in arriving]

    def _active(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if self._sweep.adjoints.wants(value)]

    def _record(self) -> list[Term]:
        """Adds to the forward code a tape for each part of the state."""
        xp, recorder, loop = self._sweep.xp, self._sweep.recorder, self._loop
        room = sizes.maximum(trips(loop), 0) // self.length + 1

        def store(carried: Sequence[Any], segment: Size) -> None:
            for tape, operand in zip(tapes, (*carried, *self._written), strict=True):
                term = Term(xp, operand)
                if term.is_array:
                    _slot(tape, segment).assign(term)
                else:
                    tape.store([segment], term.to(tape.dtype))

        with recorder.before(_site(self._sweep.program, loop)):
            kinds = [value.type for value in self._state]
            tapes = [xp.empty(k.dtype, (room, *getattr(k, "shape", ()))) for k in kinds]
        with recorder.before(loop):
            store(loop.args[1:], 0)
        done = self._body.params[0].size + 1
        for jump in self._sweep.program.jumps[loop.label]:
            with recorder.before(jump):
                is_due = xp.emit(ops.OPS["equal"], xp.size_value(done % self.length), 0, type=BOOL)
                block, arms = xp.choice(is_due)
                with xp.into(arms[0]):
                    store(jump.args, done // self.length)
                for arm in arms:
                    arm.append(Node(ops.JUMP, label=block.label))
                xp.nodes.append(block)
        return tapes

    def _differentiated(
        self,
        given: Mapping[Value, Value],
        first: Size,
        passes: Size,
        cotangents: Mapping[Value, Term],
    ) -> tuple[list[Node], dict[Value, Value | None]]:
        """Code for some passes and their reverse, and the adjoint of each active given value."""
        outer = self._sweep
        nodes, ends = self._copy(given, first, passes)
        outputs = [ends[value] for value in cotangents]
        inputs = {value: given[value] for value in self._active([*given])}
        values = [v for node in walk([self._loop]) for v in (*node.operands(), *node.results)]
        bound = set(symbols_bound_by(values)) - outer.program.bound_inside[self._loop]
        end = Node(ops.EXIT, tuple(outputs))
        program = Program([*nodes, end], [*inputs.values()], bound)
        sweep = prepare(program, outputs, (), outer.name_of, outer.xp.zeros)
        for output, cotangent in zip(outputs, cotangents.values(), strict=True):
            sweep.adjoints.add(output, Term(sweep.xp, cotangent.operand))
        self._reverse(sweep)
        found = {value: sweep.adjoints.finish(start) for value, start in inputs.items()}
        gradients: dict[Value, Value | None] = dict.fromkeys(found)
        gradients |= {v: (g.copy() if g.is_array else g).operand for v, g in found.items() if g}
        region = Region(nodes=[*program.nodes])
        sweep.recorder.insert_into(region)
        return [*region.nodes[:-1], *sweep.xp.nodes], gradients

    def _copy(
        self, given: Mapping[Value, Value], first: Size, passes: Size
    ) -> tuple[list[Node], dict[Value, Value]]:
        """Code for some passes, and what stands for each part of the state after them."""
        outer = self._sweep.xp
        xp = Emitter(outer.library, outer.device, outer.zeros)
        xp.location = self._loop.location
        starts = dict(given)
        for value, start in given.items():
            if isinstance(value.type, ArrayType) and (
                value in self._state or start.type != value.type
            ):
                starts[value] = xp.emit(ops.CAST, start, type=value.type)
        counter, *params = self._body.params
        copier = Copier({root: starts[root] for root in (*self._read, *self._written)})
        xp.nodes += copier.nodes(self._views)
        own = Value(INT, Symbol(lower=0, upper=passes - 1))
        body = Region((own, *copier.defined(params)))
        label = copier.labels[self._loop.label] = Label()
        copier.symbols[counter.size] = first + own.size
        with xp.into(body.nodes):
            copier.values[counter] = xp.size_value(first + own.size)
        body.nodes += copier.nodes(self._body.nodes)
        count = passes if isinstance(passes, int) else xp.size_value(passes)
        args = (count, *(starts[param] for param in params))
        results = tuple(Value(param.type) for param in params)
        xp.nodes.append(Node(ops.LOOP, args, {}, results, body, label, location=xp.location))
        return xp.nodes, starts | dict(zip(params, results, strict=True))


def _site(program: Program, loop: Node) -> Node:
    """The loop, or the outermost branch around it."""
    return (*program.owners[loop], loop)[0]


def _is_older(program: Program, value: Value, loop: Node) -> bool:
    birth = program.birth.get(value)
    return birth is None or program.position[birth] <= program.position[loop]


def _views_to(program: Program, value: Value) -> list[Node]:
    view = program.view_of(value)
    return [] if view is None else [view, *_views_to(program, view.args[0])]


def _slot(tape: Term, segment: Size) -> Term:
    return tape.view(tape.shape[1:], [segment, *AXES[: tape.ndim - 1]])


def _bytes(value: Value) -> int:
    kind = value.type
    if isinstance(kind, ObjectType):
        return 0
    return sizes.estimate(getattr(kind, "size", 1)) * kind.dtype.itemsize


def _is_dense(kind: Any) -> bool:
    """Whether a copy can have the same type."""
    if not isinstance(kind, ArrayType):
        return True
    order = sorted(range(kind.ndim), key=lambda axis: -sizes.estimate(kind.strides[axis]))
    return kind.strides in (contiguous_strides(kind.shape), contiguous_strides(kind.shape, order))
