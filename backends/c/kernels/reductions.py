"""Accumulators: folding values in, merging those of threads and lanes, and pairwise sums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from framefuse.backends.c.kernels import terms
from framefuse.backends.c.kernels.elementwise import BOOL
from framefuse.backends.c.kernels.scope import Scope
from framefuse.backends.c.kernels.spelling import DType, constant
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import INT64, Reduce, Term

_CASCADE_DEPTH = 48


@attrs.frozen
class Tile:
    """Values that outlive a sweep over a tile are arrays of `length` vectors, indexed by `slot`.

    used: how many of them the tile at hand fills.
    """

    length: int
    used: str


class Accumulator:
    """The state of one `Reduce`. It is a vector if `scope`, where it is declared, has lanes.

    With `spans_lanes` those are points of the reduction; else each is a reduction of its own.
    """

    def __init__(self, reduce: Reduce, scope: Scope, tile: Tile | None, spans_lanes: bool) -> None:
        self.reduce, self.scope, self.spans_lanes = reduce, scope, spans_lanes
        self.dtype = reduce.value.dtype
        self._tile, self._is_vector = tile, scope.lanes is not None
        self._dtypes = [self.dtype]
        self._start = [Code(constant(reduce.start, self.dtype))]
        self._partials: list[str] = []
        self._spares: list[Code] = []
        self.state: list[Code] = []

    def declare(self, chains: int) -> None:
        """With several `chains`, values go to as many variables in turn, to hide latency."""
        if self._tile is None:
            self._hold([self._variable(*pair) for pair in zip(self._start, self._dtypes)])
            if self._is_vector and self._dtypes[-1].kind in "fc":
                self._spares = [
                    self._variable(self._start[0], self.dtype) for _ in range(1, chains)
                ]
            return
        self._hold([self._element(self.array(d, self._tile.length), "slot") for d in self._dtypes])
        with self.each_slot():
            self.restart()

    def fold(self, scope: Scope) -> None:
        """Take in the value at the point, or in the lanes that count."""
        if scope.lanes is not None and not self._is_vector:
            self._fold_into_scalar(scope)
            return
        if self.reduce.first is not None:
            self._fold_from_first(scope, self.reduce.first)
            return
        lanes = scope.mask if self.spans_lanes else scope.guard
        if lanes is None and self.reduce.combine.name == "add":
            if fused := scope.add_product(self.state[0], self.reduce.value):
                self._assign([*self.state, *self._spares], [*self._spares, fused])
                return
        new = self._contribution(scope)
        whole = scope.child(guard=None, lanes=self.scope.lanes)
        if lanes is not None:
            choices = zip(new, self._start, self._dtypes)
            new = [whole.where(Code(lanes, True), *choice) for choice in choices]
        self._assign([*self.state, *self._spares], [*self._spares, *self._next(whole, new)])

    def _fold_from_first(self, scope: Scope, first: Term) -> None:
        new = self._contribution(scope)
        with scope.writer.block(f"if ({scope.value(first).text})"):
            self._assign(self.state, new)
        with scope.writer.block("else"):
            self._assign(self.state, self._merge(scope.child(), self.state, new))

    def _contribution(self, scope: Scope) -> list[Code]:
        return [scope.value(self.reduce.value)]

    def _next(self, scope: Scope, new: Sequence[Code]) -> list[Code]:
        # Only the first operand is tested for a NaN, so the state does not wait for that test.
        if self._spares and self.reduce.combine.name in ("maximum", "minimum"):
            return self._merge(scope, new, self.state)
        return self._merge(scope, self.state, new)

    def _merge(self, scope: Scope, first: Sequence[Code], second: Sequence[Code]) -> list[Code]:
        operands = [first[0], second[0]]
        return [scope.apply(self.reduce.combine, operands, [self.dtype] * 2, self.dtype)]

    def _fold_into_scalar(self, scope: Scope) -> None:
        """One lane after another, keeping the running value of each."""
        if (condition := terms.counted_mask(self.reduce)) is not None:
            self._count(scope, condition)
            return
        running = scope.array(self.dtype, False, scope.vectors.count, "running")
        if not terms.is_cheap_by_lane(self.reduce.value):
            scope.value(self.reduce.value)
        with scope.child(guard=None).each_lane() as (inner, lane):
            taken = "1" if scope.guard is None else inner.in_lane(Code(scope.guard, True), BOOL)
            with scope.writer.block(f"if ({taken})"):
                self.fold(inner.child())
            scope.writer.line(f"{running}[{lane}] = {self.state[0].text};")
        scope.shared.scans[self.reduce] = lambda lane: f"{running}[{lane}]"

    def _count(self, scope: Scope, condition: Term) -> None:
        writer, total, mask = scope.writer, self.state[0].text, scope.vector(condition)
        counted = mask if scope.mask is None else f"{mask} & {scope.mask}"
        bits = writer.let("uint64_t", f"ff_vbits_{scope.vectors.signed}({counted})", "bits")
        before = writer.let("int64_t", total, "before")
        writer.line(f"{total} += __builtin_popcountll({bits});")
        scope.shared.counts[self.reduce] = mask, before
        scope.shared.scans[self.reduce] = lambda lane: (
            f"({before} + __builtin_popcountll({bits} << (63 - {lane})))"
        )

    def is_decided(self) -> str:
        """For `terms.can_stop_early`: whether no further value can change the outcome."""
        state, start = self.state[0].text, self._start[0]
        if not self._is_vector:
            return f"{state} != {start.text}"
        return self.scope.vectors.any(f"{state} ^ {self.scope.widen(start, BOOL)}")

    def add(self, other: str) -> None:
        """Take in another state, of a reduction with no position."""
        merged = self._merge(self.scope, [Code(other, self._is_vector)], self.state)
        self._assign(self.state, merged)

    def restart(self) -> None:
        self._assign(self.state, self._start)

    def settle(self) -> None:
        """Bring the chains together in the state."""
        for spare in self._spares:
            self.add(spare.text)
            self._assign([spare], self._start)

    def reserve(self, chunks: int) -> None:
        """Make room for the state of each chunk."""
        length = chunks * (self._tile.length if self._tile else 1)
        self._partials = [self.array(dtype, length, "partial") for dtype in self._dtypes]

    def hand_in(self) -> None:
        with self.each_slot():
            self._assign(self._partial("chunk"), self.state)

    def collect(self, chunks: str) -> None:
        """Merge the chunks pairwise, in an order that depends on their count alone."""
        writer = self.scope.writer
        with (
            writer.block(f"for (int64_t gap = 1; gap < {chunks}; gap *= 2)"),
            writer.block(f"for (int64_t left = 0; left + gap < {chunks}; left += 2 * gap)"),
            self.each_slot(),
        ):
            left, right = self._partial("left"), self._partial("(left + gap)")
            self._assign(left, self._merge(self.scope.child(), left, right))
        self._hold(self._partial("0"))

    def fold_lanes(self) -> None:
        """Leave the scalar outcome of a vector whose lanes were points of the reduction."""
        scope, state, vectors = self.scope, self.state, self.scope.vectors
        if self._dtypes == [BOOL] and terms.is_decisive(self.reduce):
            outcome = [f"{self.is_decided()} != {self._start[0].text}"]
        else:
            for step in reversed(range(vectors.count.bit_length() - 1)):
                across = [self._swapped(*pair, 1 << step) for pair in zip(state, self._dtypes)]
                state = self._merge(scope, state, across)
            outcome = [vectors.extract(code.text, d, 0) for code, d in zip(state, self._dtypes)]
        self._hold([scope.let(text, dtype, False) for text, dtype in zip(outcome, self._dtypes)])

    def _swapped(self, code: Code, dtype: DType, distance: int) -> Code:
        vectors, signed = self.scope.vectors, self.scope.vectors.signed
        order = f"ff_viota_{signed}() ^ {distance}"
        text = f"ff_vpermute_{vectors.suffix(dtype)}({code.text}, {order})"
        if dtype == BOOL:
            ones = f"ff_vpermute_{signed}(ff_vones_{signed}({code.text}), {order})"
            text = f"ff_vnonzero_{signed}({ones})"
        return self.scope.let(text, dtype, True)

    def array(self, dtype: DType, length: int, prefix: str = "total") -> str:
        return self.scope.array(dtype, self._is_vector, length, prefix)

    @contextlib.contextmanager
    def each_slot(self) -> Iterator[None]:
        if self._tile is None:
            yield
            return
        with self.scope.writer.block(f"for (int slot = 0; slot < {self._tile.used}; slot++)"):
            yield

    def _hold(self, state: list[Code]) -> None:
        self.state = self.scope.shared.totals[self.reduce] = state

    def _variable(self, start: Code, dtype: DType) -> Code:
        c_type = self.scope.c_type(dtype, self._is_vector)
        return Code(
            self.scope.writer.let(c_type, self._as_state(start, dtype), "total"), self._is_vector
        )

    def _as_state(self, code: Code, dtype: DType) -> str:
        return self.scope.widen(code, dtype) if self._is_vector else code.text

    def _element(self, array: str, place: str) -> Code:
        return Code(f"{array}[{place}]", self._is_vector)

    def _partial(self, chunk: str) -> list[Code]:
        place = chunk if self._tile is None else f"{chunk} * {self._tile.length} + slot"
        return [self._element(array, place) for array in self._partials]

    def _assign(self, targets: Sequence[Code], values: Sequence[Code]) -> None:
        for target, value, dtype in zip(targets, values, self._dtypes * len(targets)):
            self.scope.writer.line(f"{target.text} = {self._as_state(value, dtype)};")


class Extreme(Accumulator):
    """The greatest or least value, and the least position that has it. A NaN beats any number.

    `in_order` says that positions start at zero and only grow. Then a tie keeps the old position,
    and if no value beats the identity the first one wins.
    """

    def __init__(
        self, reduce: Reduce, scope: Scope, tile: Tile | None, spans_lanes: bool, in_order: bool
    ) -> None:
        super().__init__(reduce, scope, tile, spans_lanes)
        self._in_order = in_order
        bits = 8 * scope.vectors.width if self._is_vector else 64
        self._dtypes.append(INT64)
        self._start.append(Code(constant(0 if in_order else 2 ** (bits - 1) - 1, INT64)))

    def _contribution(self, scope: Scope) -> list[Code]:
        assert self.reduce.position is not None
        return [scope.value(self.reduce.value), scope.index(self.reduce.position)]

    def _next(self, scope: Scope, new: Sequence[Code]) -> list[Code]:
        if not self._in_order or not self._is_vector or self.dtype.kind == "c":
            return self._merge(scope, self.state, new, ties=not self._in_order)
        # The best value does not wait for the comparison, which only the position needs.
        best = super()._merge(scope, new, self.state)[0]
        wins = self._beats(scope, new[0], self.state[0])
        return [best, scope.where(wins, new[1], self.state[1], INT64)]

    def _merge(
        self, scope: Scope, first: Sequence[Code], second: Sequence[Code], ties: bool = True
    ) -> list[Code]:
        wins = self._beats(scope, second[0], first[0])
        if ties:
            earlier = _test(scope, "less", INT64, second[1], first[1])
            unbeaten = _test(
                scope, "greater", BOOL, earlier, self._beats(scope, first[0], second[0])
            )
            wins = _test(scope, "logical_or", BOOL, wins, unbeaten)
        return [scope.where(wins, *choice) for choice in zip(second, first, self._dtypes)]

    def _beats(self, scope: Scope, a: Code, b: Code) -> Code:
        greatest = self.reduce.combine.name == "maximum"
        if self.dtype.kind not in "fc":
            return _test(scope, "greater" if greatest else "less", self.dtype, a, b)
        no_better = _test(scope, "less_equal" if greatest else "greater_equal", self.dtype, a, b)
        return _test(scope, "greater", BOOL, _test(scope, "equal", self.dtype, b, b), no_better)

    def _fold_into_scalar(self, scope: Scope) -> None:
        """Values of one byte improve seldom, so most vectors are just compared."""
        new = Code(scope.vector(self.reduce.value), True)
        wins = self._beats(scope, new, self.state[0]).text
        with scope.writer.block(f"if (FF_RARELY({scope.vectors.any(wins)}))"):
            with scope.child().under(wins).each_lane() as (inner, _):
                self.fold(inner)


def _test(scope: Scope, name: str, dtype: DType, a: Code, b: Code) -> Code:
    return scope.apply(name, [a, b], [dtype, dtype], BOOL)


class Cascade:
    """Pairwise summation of blocks. Like a binary counter, it keeps one sum per power of two."""

    def __init__(self, sums: Sequence[Accumulator]) -> None:
        self._writer = sums[0].scope.writer
        self._stacks = {each: each.array(each.dtype, _CASCADE_DEPTH, "stack") for each in sums}
        self._blocks = self._writer.let("int64_t", "-1", "blocks")

    def start_block(self) -> None:
        writer, blocks = self._writer, self._blocks
        with writer.block(f"if ({blocks} >= 0)"):
            for each in self._stacks:
                each.settle()
            level = writer.let("int", "0", "level")
            with writer.block(f"for (; {blocks} >> {level} & 1; {level}++)"):
                self._add(level)
            for each, stack in self._stacks.items():
                writer.line(f"{stack}[{level}] = {each.state[0].text};")
                each.restart()
        writer.line(f"{blocks}++;")

    def finish(self) -> None:
        writer, blocks = self._writer, self._blocks
        with writer.block(f"for (; {blocks} > 0; {blocks} &= {blocks} - 1)"):
            self._add(f"__builtin_ctzll({blocks})")

    def _add(self, level: str) -> None:
        for each, stack in self._stacks.items():
            each.add(f"{stack}[{level}]")
