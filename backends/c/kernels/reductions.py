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
from framefuse.backends.plan.kernel import INT64, Axis, Reduce, Term, identity
from framefuse.graph import sizes

_CASCADE_DEPTH = 48


@attrs.frozen
class Tile:
    """Values that outlive a sweep over a tile are arrays of `length` vectors, indexed by `slot`.

    used: how many of them the tile at hand fills.
    """

    slot: str
    length: int
    used: str


class Accumulator:
    """The state of one `Reduce`: its value and, if that is asked for, its position.

    The state is a vector if `scope`, where it is declared, has lanes. With `spans_lanes` those are
    points of the reduction; else each is a reduction of its own.
    """

    def __init__(
        self,
        reduce: Reduce,
        axes: Sequence[Axis],
        scope: Scope,
        tile: Tile | None,
        spans_lanes: bool,
    ) -> None:
        self.reduce, self.scope, self._tile, self.spans_lanes = reduce, scope, tile, spans_lanes
        self.dtype = reduce.value.dtype
        self._dtypes = [self.dtype] if reduce.position is None else [self.dtype, INT64]
        self._is_vector = scope.lanes is not None
        self._names: list[str] = []
        self._partials: list[str] = []
        self._in_order = False
        if reduce.position is not None and reduce.where is None and len(axes) == 1:
            step = terms.slope(reduce.position, axes[0].index)
            self._in_order = step is not None and reduce.position == axes[0].index * step
            self._in_order &= step is not None and sizes.nonnegative(step)

    @property
    def state(self) -> list[Code]:
        slot = "" if self._tile is None else f"[{self._tile.slot}]"
        return [Code(name + slot, self._is_vector) for name in self._names]

    def declare(self) -> None:
        scope, length = self.scope, self._tile.length if self._tile else 0
        self._names = [
            self._array(dtype, length, "total")
            if length
            else scope.writer.let(self._c_type(dtype), start, "total")
            for dtype, start in zip(self._dtypes, self._start())
        ]
        if length:
            with self.each_slot():
                self._assign(self.state, [Code(start) for start in self._start()])
        scope.shared.totals[self.reduce] = self.state

    def _start(self) -> list[str]:
        """If no value beats the identity, positions that only grow leave the first the winner."""
        width = self.scope.vectors.width if self._is_vector else 8
        position = 0 if self._in_order else 2 ** (8 * width - 1) - 1
        values = [identity(self.reduce.combine, self.dtype), position]
        starts: list[str] = [constant(value, dtype) for value, dtype in zip(values, self._dtypes)]
        if self._is_vector:
            return [self.scope.vectors.splat(*pair) for pair in zip(starts, self._dtypes)]
        return starts

    def fold(self, scope: Scope) -> None:
        """Take in the value at the point, or in the lanes that count."""
        reduce, state = self.reduce, self.state
        if scope.lanes is not None and not self._is_vector:
            condition = terms.counted_mask(reduce)
            return self._scan(scope) if condition is None else self._count(scope, condition)
        new = [scope.value(reduce.value)]
        if reduce.position is not None:
            new.append(scope.index(reduce.position))
        lanes = scope.mask if self.spans_lanes else scope.guard
        mask = None if lanes is None else Code(lanes, True)
        whole = scope.child(guard=None, lanes=self.scope.lanes)
        if mask is not None and reduce.position is None:
            new[0] = whole.where(mask, new[0], Code(self._start()[0], True), self.dtype)
        self._assign(state, self._combine(whole, state, new, self._in_order, mask))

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

    def _scan(self, scope: Scope) -> None:
        """One lane after another, keeping the running value of each."""
        running = scope.array(self.dtype, False, scope.vectors.count, "running")
        scope.evaluate([term for term in [self.reduce.value] if not terms.is_cheap_by_lane(term)])
        with scope.child(guard=None).each_lane() as (inner, lane):
            taken = "1" if scope.guard is None else inner.in_lane(Code(scope.guard, True), BOOL)
            with scope.writer.block(f"if ({taken})"):
                self.fold(inner.child())
            scope.writer.line(f"{running}[{lane}] = {self.state[0].text};")
        scope.shared.scans[self.reduce] = lambda lane: f"{running}[{lane}]"

    def _combine(
        self,
        scope: Scope,
        old: Sequence[Code],
        new: Sequence[Code],
        in_order: bool = False,
        mask: Code | None = None,
    ) -> list[Code]:
        dtype, combine = self.dtype, self.reduce.combine
        if self.reduce.position is None:
            return [scope.apply(combine, [old[0], new[0]], [dtype, dtype], dtype)]

        def test(name: str, *operands: Code, of: DType = BOOL) -> Code:
            return scope.apply(name, operands, [of] * len(operands), BOOL)

        def beats(a: Code, b: Code) -> Code:
            """A NaN beats all but a NaN."""
            no_better = "less_equal" if combine.name == "maximum" else "greater_equal"
            settled = test(no_better, a, b, of=dtype)
            return test("logical_not", test("logical_or", settled, test("isnan", b, of=dtype)))

        wins = beats(new[0], old[0])
        if not in_order:
            holds = test("logical_not", beats(old[0], new[0]))
            earlier = test("less", new[1], old[1], of=INT64)
            wins = test("logical_or", wins, test("logical_and", holds, earlier))
        if mask is not None:
            wins = test("logical_and", wins, mask)
        return [scope.where(wins, b, a, each) for a, b, each in zip(old, new, self._dtypes)]

    def add(self, other: str) -> None:
        """Take in another state, of a reduction with no position."""
        self._assign(
            self.state, self._combine(self.scope, [Code(other, self._is_vector)], self.state)
        )

    def restart(self) -> None:
        self._assign(self.state, [Code(start) for start in self._start()])

    def reserve(self, chunks: int) -> None:
        """Make room for the state of each chunk."""
        length = chunks * (self._tile.length if self._tile else 1)
        self._partials = [self._array(dtype, length, "partial") for dtype in self._dtypes]

    def hand_in(self) -> None:
        with self.each_slot():
            self._assign(self._partial("chunk"), self.state)

    def collect(self, chunks: str) -> None:
        """Merge the chunks pairwise, in an order that depends on their count alone."""
        writer = self.scope.writer
        gap, first = writer.fresh("gap", "int64_t"), writer.fresh("k", "int64_t")
        with (
            writer.block(f"for (int64_t {gap} = 1; {gap} < {chunks}; {gap} *= 2)"),
            writer.block(
                f"for (int64_t {first} = 0; {first} + {gap} < {chunks}; {first} += 2 * {gap})"
            ),
            self.each_slot(),
        ):
            left, right = self._partial(first), self._partial(f"({first} + {gap})")
            self._assign(left, self._combine(self.scope.child(), left, right))
        self._names = self._partials
        if self._tile is None:
            self._names = [f"{name}[0]" for name in self._partials]
        self.scope.shared.totals[self.reduce] = self.state

    def fold_lanes(self) -> None:
        """Leave the scalar outcome of a vector whose lanes were points of the reduction."""
        scope, state = self.scope, self.state
        vectors = scope.vectors
        if self._dtypes == [BOOL]:
            bits = f"ff_vbits_{vectors.signed}({state[0].text})"
            if self.reduce.combine.name.endswith("xor") or self.reduce.combine.name == "not_equal":
                outcome = [f"__builtin_parityll({bits})"]
            elif identity(self.reduce.combine, BOOL):
                outcome = [f"{bits} == {2**vectors.count - 1}u"]
            else:
                outcome = [f"{bits} != 0"]
        else:
            for step in range(vectors.count.bit_length() - 2, -1, -1):
                across = [self._swapped(*pair, 1 << step) for pair in zip(state, self._dtypes)]
                state = self._combine(scope, state, across)
            outcome = [
                vectors.extract(code.text, each, 0) for code, each in zip(state, self._dtypes)
            ]
        totals = [scope.let(text, dtype, False) for text, dtype in zip(outcome, self._dtypes)]
        scope.shared.totals[self.reduce] = totals

    def _swapped(self, code: Code, dtype: DType, distance: int) -> Code:
        vectors = self.scope.vectors
        order = f"ff_viota_{vectors.signed}() ^ {distance}"
        if dtype != BOOL:
            return self.scope.let(
                f"ff_vpermute_{vectors.suffix(dtype)}({code.text}, {order})", dtype, True
            )
        ones = f"ff_vpermute_{vectors.signed}(ff_vones_{vectors.signed}({code.text}), {order})"
        return self.scope.let(f"ff_vnonzero_{vectors.signed}({ones})", dtype, True)

    def _c_type(self, dtype: DType) -> str:
        return self.scope.c_type(dtype, self._is_vector)

    def _array(self, dtype: DType, length: int, prefix: str) -> str:
        return self.scope.array(dtype, self._is_vector, length, prefix)

    def stack(self) -> str:
        return self._array(self.dtype, _CASCADE_DEPTH, "stack")

    def _partial(self, chunk: str) -> list[Code]:
        tile = self._tile
        place = chunk if tile is None else f"{chunk} * {tile.length} + {tile.slot}"
        return [Code(f"{name}[{place}]", self._is_vector) for name in self._partials]

    def _assign(self, targets: Sequence[Code], values: Sequence[Code]) -> None:
        for target, value in zip(targets, values):
            self.scope.writer.line(f"{target.text} = {value.text};")

    @contextlib.contextmanager
    def each_slot(self) -> Iterator[None]:
        if self._tile is None:
            yield
            return
        slot = self._tile.slot
        with self.scope.writer.block(f"for (int {slot} = 0; {slot} < {self._tile.used}; {slot}++)"):
            yield


class Cascade:
    """Pairwise summation of blocks. Like a binary counter, it keeps one sum per power of two."""

    def __init__(self, sums: Sequence[Accumulator]) -> None:
        self._writer = sums[0].scope.writer
        self._stacks = {each: each.stack() for each in sums}
        self._blocks = self._writer.let("int64_t", "-1", "blocks")

    def start_block(self) -> None:
        writer, blocks = self._writer, self._blocks
        with writer.block(f"if ({blocks} >= 0)"):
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
