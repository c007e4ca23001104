"""The C loops that take vectors along an axis: whole ones, then what is left."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import attrs

from framefuse.backends.c.kernels import costs, distant, terms
from framefuse.backends.c.kernels.reductions import Tile
from framefuse.backends.c.kernels.schedule import STRIP
from framefuse.backends.c.kernels.scope import Lanes, Scope
from framefuse.backends.c.kernels.vectors import Vectors, is_approximated
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import (
    BOOL,
    Axis,
    Compute,
    Load,
    Loop,
    Reduce,
    Select,
    Store,
    Term,
    walk_terms,
)
from framefuse.graph import sizes
from framefuse.graph.sizes import Symbol

FIRST_LANE = Symbol("first")  # of the vector or tile that scratch belongs to
_TILE_IN_REGISTERS = 4  # vectors
_LONG = 4  # vectors
_MOST_INLINED = 16  # functions
_STAGE_CYCLES = 36
_MOST_STAGES = 32
_LONG_CHAIN = 50  # cycles

Body = Callable[[Scope], None]


@attrs.frozen(slots=False)
class Sweep:
    """Runs a body, which is written for the statements of `loop`, from `start` to `stop`.

    repeatable: a point may be run twice, so the last vector can step back to be whole.
    flat: the body is one run of independent points, which may be cut into stages.
    chains: how many accumulators take turns.
    """

    scope: Scope
    loop: Loop
    axis: Axis
    vectors: Vectors
    start: str
    stop: str
    tile: Tile | None = None
    repeatable: bool = False
    flat: bool = False
    chains: int = 1

    def write(self, body: Body) -> None:
        writer, extent, count = self.scope.writer, self.axis.extent, self.vectors.count
        start, stop, rest = self.start, self.stop, extent % count
        if isinstance(extent, int) and extent < count:
            with writer.block(f"if ({start} < {stop})"):
                body(self._at(start, extent))
        elif self._steps_back and sizes.nonnegative(extent - count):
            self._whole_vectors(stop, body)
        elif self._steps_back:
            with writer.block(f"if ({self.scope.size(extent)} >= {count})"):
                self._whole_vectors(stop, body)
            with writer.block(f"else if ({start} < {stop})"):
                body(self._at(start, writer.let("int64_t", f"{stop} - {start}", "active")))
        elif rest != 0 and not self._stages and self._masks_are_free():
            with writer.count(start, stop, count, "i") as position:
                active = writer.let("int64_t", f"ff_size_min({stop} - {position}, {count})")
                self._fetch_ahead(scope := self._at(position, active))
                body(scope)
        else:
            self._whole_vectors(f"{stop} - {count - 1}", body)
            if rest != 0:
                left = writer.let("int64_t", f"({stop} - {start}) & {count - 1}", "active")
                with writer.block(f"if ({left})"):
                    position = writer.let("int64_t", f"{stop} - {left}", "i")
                    body(self._at(position, rest if isinstance(rest, int) else left))

    @property
    def _steps_back(self) -> bool:
        return self.repeatable and self.axis.extent % self.vectors.count != 0

    @functools.cached_property
    def _statements(self) -> list[Store | Reduce]:
        return terms.leaves(self.loop)

    @functools.cached_property
    def _terms(self) -> list[Term]:
        return walk_terms(term for statement in self._statements for term in statement.terms)

    @functools.cached_property
    def _functions(self) -> int:
        computed = (term for term in self._terms if isinstance(term, Compute))
        return sum(is_approximated(term.op, term.dtype) for term in computed)

    def _at(self, position: str, active: int | str) -> Scope:
        """The scope of the vector at a position, of which the first `active` lanes are points."""
        writer, vectors, tail = self.scope.writer, self.vectors, None
        if active != vectors.count:
            tail = writer.let(vectors.c_type(BOOL), f"ff_vfirst_{vectors.signed}({active})", "tail")
        if self.tile is not None:
            writer.line(f"int64_t slot = (uint64_t)({position} - {self.start}) / {vectors.count};")
        symbols = {self.axis.index: position, FIRST_LANE: self.start if self.tile else position}
        refills = any(map(terms.signals, self._terms))
        refills = refills or any(map(terms.signals_on_zeros, self._statements))
        is_rare = tail is not None and sizes.estimate(self.axis.extent) >= _LONG * vectors.count
        if (is_rare and not self._masks_are_free()) or self._functions > _MOST_INLINED:
            vectors = attrs.evolve(vectors, compact=True)
        lanes = Lanes(self.axis.index, vectors, active, tail, refills)
        return self.scope.child(symbols, lanes=lanes)

    def _whole_vectors(self, stop: str, body: Body) -> None:
        """Those that start before `stop`."""
        if self._stages:
            self._in_stages(stop, body)
            return
        unrolled = self.chains if any(isinstance(s, Reduce) for s in self.loop.body) else 1
        if self.tile and self.tile.length <= _TILE_IN_REGISTERS:
            unrolled = _TILE_IN_REGISTERS if len(self._terms) < costs.HEAVY / 4 else 1
        if unrolled > 1:
            self.scope.writer.line(f'_Pragma("GCC unroll {unrolled}")')
        with self._each_vector(self.start, stop) as (scope, _):
            self._fetch_ahead(scope)
            body(scope)

    def _fetch_ahead(self, scope: Scope) -> None:
        if self.flat:
            accesses = [a for a in (*self._terms, *self._statements) if isinstance(a, Load | Store)]
            for access in distant.leading_accesses(accesses, self.axis):
                distant.fetch_ahead(scope, access)

    @contextlib.contextmanager
    def _each_vector(self, start: str, stop: str) -> Iterator[tuple[Scope, str]]:
        """Its scope, and how many vectors came before it."""
        writer, count = self.scope.writer, self.vectors.count
        with writer.count(start, stop, count, "i") as position:
            number = f"(uint64_t)({position} - {start}) / {count}"
            if self._steps_back:
                last = f"ff_size_min({position}, {self.stop} - {count})"
                position = writer.let("int64_t", last, "i")
            yield self._at(position, count), number

    @functools.cached_property
    def _stages(self) -> list[list[Term]]:
        """The terms to evaluate ahead of the statements, in groups of about one function each.

        A processor overlaps the passes of a short loop. In a long one it sees only one chain of
        operations at a time, each waiting for the last.
        """
        index = self.axis.index
        if not self.flat or sizes.estimate(self.axis.extent) < _LONG * self.vectors.count:
            return []

        def needs(term: Term) -> Sequence[Term]:
            if isinstance(term, Select) or index not in term.symbols:
                return terms.certain_operands(term)
            return terms.vector_operands(term, index)

        roots = [s.where or terms.counted_mask(s) or s.value for s in self._statements]
        work: dict[Term, float] = {
            term: costs.term_cost(term, self.vectors, index)
            for term in walk_terms(roots, needs, self.scope.values)
            if index in term.symbols and isinstance(term, Compute | Select)
        }
        ready: dict[Term, float] = {}  # the cycles on the longest way to each
        for term, cost in work.items():
            ready[term] = cost + max(ready.get(operand, 0) for operand in term.operands)
        if max(ready.values(), default=0) <= _LONG_CHAIN:
            return []
        stages = _cut(work, self._is_borrowed)
        return stages if self._is_borrowed(stages[-1][-1]) else stages[:-1]

    def _is_borrowed(self, term: Term) -> bool:
        """Whether another library's loop can compute a whole strip of it in one call."""
        fills_lanes = term.dtype.kind == "f" and term.dtype.itemsize == self.vectors.width
        return isinstance(term, Compute) and term.op.borrowed and fills_lanes

    def _in_stages(self, stop: str, body: Body) -> None:
        writer, points = self.scope.writer, STRIP * self.vectors.count
        done: set[Term] = set()
        kept: dict[Term, str] = {}  # the array that carries each term to later stages

        @contextlib.contextmanager
        def stage() -> Iterator[tuple[Scope, str]]:
            with self._each_vector(first, end) as (scope, number):
                scope.values.update({t: Code(f"{a}[{number}]", True) for t, a in kept.items()})
                yield scope, number

        with writer.count(self.start, stop, points, "strip") as first:
            end = writer.let("int64_t", f"ff_size_min({first} + {points}, {stop})", "end")
            for *group, last in self._stages:
                table = None
                with stage() as (scope, number):
                    if self._is_borrowed(last):
                        table = _tabulate_operands(last, scope, number)
                    else:
                        scope.evaluate([*group, last])
                    fresh = [
                        term
                        for term, code in scope.values.maps[0].items()
                        if code.is_vector and term not in done and not _is_dense(term, self.axis)
                    ]
                    done.update(fresh)
                    for term in self._still_needed(fresh, done):
                        kept[term] = scope.array(term.dtype, True, STRIP, "kept")
                        writer.line(f"{kept[term]}[{number}] = {scope.vector(term)};")
                if table is not None:
                    kept[last] = self._call_borrowed(last, table, f"{end} - {first}")
                    done.add(last)
            with stage() as (scope, _):
                self._fetch_ahead(scope)
                body(scope)

    def _call_borrowed(self, term: Term, table: str, points: str) -> str:
        """On whole vectors. Returns the row of the results."""
        assert isinstance(term, Compute)
        count, arity = self.vectors.count, len(term.operands)
        length = f"({points} + {count - 1}) / {count} * {count}"
        loop = f"&ff_{term.op}_{self.vectors.suffix(term.dtype)}"
        rows = f"{table}, {length}, {STRIP * count}, {self.vectors.width}"
        self.scope.writer.line(f"ff_run_inner_loop({loop}, {arity}, {rows});")
        return f"({table} + {arity * STRIP})"

    def _still_needed(self, fresh: Sequence[Term], done: set[Term]) -> list[Term]:
        roots = (term for statement in self._statements for term in statement.terms)
        reached = set(walk_terms(roots, lambda term: () if term in done else term.operands))
        return [term for term in fresh if term in reached]

    def _masks_are_free(self) -> bool:
        """Whether to spare the compiler a second copy of a long body, by masking every vector."""
        index, vectors = self.axis.index, self.vectors
        accesses = [a for a in (*self._terms, *self._statements) if isinstance(a, Load | Store)]
        if not vectors.machine.has_masks or any(
            terms.slope(access.offset, index) not in (0, 1) for access in accesses
        ):
            return False
        work = sum(
            costs.term_cost(t, vectors, index) for t in self._terms if isinstance(t, Compute)
        )
        return work >= costs.HEAVY and work >= 6 * len(accesses)


def _tabulate_operands(term: Term, scope: Scope, number: str) -> str:
    """A table with a strip for each operand, and one more for the result."""
    table = scope.array(term.dtype, True, (len(term.operands) + 1) * STRIP, "table")
    for row, operand in enumerate(term.operands):
        scope.writer.line(f"{table}[{row * STRIP} + {number}] = {scope.vector(operand)};")
    return table


def _cut(work: dict[Term, float], stands_alone: Callable[[Term], bool]) -> list[list[Term]]:
    """Runs of about equal cost. A cheap op stays with the one whose result it is likely to use."""
    shared = sum(cost for term, cost in work.items() if not stands_alone(term))
    length = max(_STAGE_CYCLES, shared / _MOST_STAGES)
    stages: list[list[Term]] = [[]]
    cycles = 0.0
    for term, cost in work.items():
        is_full = cycles + cost > (length if cost > 1 else 1.25 * length)
        if stages[-1] and (is_full or stands_alone(term) or stands_alone(stages[-1][-1])):
            stages.append([])
            cycles = 0
        stages[-1].append(term)
        cycles += cost
    return stages


def _is_dense(term: Term, axis: Axis) -> bool:
    return isinstance(term, Load) and terms.slope(term.offset, axis.index) == 1
