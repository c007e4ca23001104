"""A scheduled kernel as a C function."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from framefuse.backends.c.kernels import costs, distant, terms
from framefuse.backends.c.kernels.flags import FlagWatch
from framefuse.backends.c.kernels.hoisting import Hoisting, is_worth_keeping
from framefuse.backends.c.kernels.jam import jam
from framefuse.backends.c.kernels.machine import Machine, this_machine
from framefuse.backends.c.kernels.reductions import Accumulator, Cascade, Extreme, Tile
from framefuse.backends.c.kernels.schedule import (
    CYCLES_PER_CHUNK,
    MAX_CHUNKS,
    MIN_CHUNKS,
    Level,
    Nest,
    Step,
    is_float_sum,
    schedule,
)
from framefuse.backends.c.kernels.scope import Lanes, Scope, Shared
from framefuse.backends.c.kernels.spelling import c_type
from framefuse.backends.c.kernels.statements import RunWriter
from framefuse.backends.c.kernels.sweeps import FIRST_LANE, Sweep
from framefuse.backends.c.kernels.writer import Code, Writer
from framefuse.backends.plan.kernel import (
    Axis,
    Kernel,
    Loop,
    Reduce,
    Store,
    Term,
)
from framefuse.graph import sizes
from framefuse.graph.sizes import Size, Symbol

_SMALL_CYCLES = 2000
_INLINE_CYCLES = 150
_UNROLLED_POINTS = 4
_MOST_COPIES = 32


@attrs.frozen
class KernelCode:
    """A C function that returns a status. Its parameters are pointers to the kernel's arrays, its
    scalars, its symbols, and pointers to its results.

    work: roughly the cycles that one call takes.
    inline: whether it is so small that it belongs in the unit of its caller.
    """

    source: str
    prototype: str
    work: Size
    inline: bool


def render_kernel(
    kernel: Kernel,
    name: str,
    *,
    serial: bool = False,
    exported: bool = False,
    machine: Machine | None = None,
) -> KernelCode:
    """`serial` keeps it off the pool. An `exported` one that is not inline has external linkage."""
    machine = machine or this_machine()
    nest = schedule(kernel, machine, threads=not serial)
    jammed = jam(kernel, nest)
    work = nest.points * math.ceil(8 * nest.cycles_per_point) // 8
    if jammed is not None:
        nest = schedule(jammed, machine, threads=not serial)
    writer = Writer(name)
    watch = FlagWatch(kernel, writer, nest.cost < _SMALL_CYCLES or sizes.hint(nest.points) is None)
    # Inlined, arithmetic could move across the instructions that clear and read the flags.
    inline = nest.cost < _INLINE_CYCLES and isinstance(nest.points, int) and not watch.always_reads
    renderer = _Renderer(kernel, writer, machine, watch)
    signature = f"int {name}({', '.join(renderer.parameters) or 'void'})"
    renderer.kernel(nest, serial)
    if inline:
        header = f"FF_INLINE {signature}"
    else:
        linkage = '__attribute__((visibility("hidden")))' if exported else "static"
        header = f"{linkage} __attribute__((noinline)) {signature}"
    return KernelCode(writer.source(header), f"{header};", work, inline)


@attrs.frozen
class _Place:
    """Where in the loops the renderer is.

    ranges: the ends of each axis that a tile has narrowed.
    tile, tiled: the tile that each run of statements must sweep, and the nest that made it.
    """

    scope: Scope
    ranges: dict[Symbol, tuple[str, str]] = attrs.Factory(dict)
    tile: Tile | None = None
    tiled: Nest | None = None

    def inside(self, symbols: dict[Symbol, str] | None = None, **changes: object) -> _Place:
        return attrs.evolve(self, scope=self.scope.child(symbols, **changes))

    def range(self, axis: Axis) -> tuple[str, str]:
        return self.ranges.get(axis.index) or ("0", self.scope.size(axis.extent))


class _Renderer:
    def __init__(self, kernel: Kernel, writer: Writer, machine: Machine, watch: FlagWatch) -> None:
        self._kernel, self.writer, self._watch = kernel, writer, watch
        self.parameters: list[str] = []
        names = {a: self._parameter(f"{c_type(a.type.dtype)} *", "a") for a in kernel.arrays}
        names |= {s: self._parameter(c_type(s.type.dtype), "s") for s in kernel.scalars}
        symbols = {symbol: self._parameter("int64_t", "n") for symbol in kernel.symbols}
        self._results = [self._parameter(f"{c_type(t.dtype)} *", "out") for t in kernel.results]
        self._shared = Shared(writer, machine, names, terms.rewrites_indices(kernel))
        self._root = Scope(self._shared, symbols)
        self._accumulators: dict[Reduce, Accumulator] = {}
        self._cascades: dict[Nest, Cascade] = {}
        self._stops: dict[Nest, str] = {}
        self._hoisting = Hoisting(self._shared.harmless)
        self._runs = RunWriter(self._accumulators, watch)

    def _parameter(self, type: str, prefix: str) -> str:
        name = self.writer.fresh(prefix, type)
        self.parameters.append(f"{type} {name}".replace("* ", "*"))
        return name

    def kernel(self, nest: Nest, serial: bool) -> None:
        if self._kernel.is_deposit:
            distant.write_deposit(self._kernel, self._root, serial)
            return
        with self._watch.function():
            self._nest(nest, _Place(self._root))

    def _nest(self, nest: Nest, place: _Place) -> None:
        kept = {axis.index for axis in nest.axes}
        place.scope.symbols.update({a.index: "0" for a in nest.loop.axes if a.index not in kept})
        reduces = [statement for statement in nest.body if isinstance(statement, Reduce)]
        accumulators = [_accumulator(reduce, nest, place) for reduce in reduces]
        self._accumulators.update(zip(reduces, accumulators))
        if nest.shared:
            self._on_threads(nest, place, accumulators)
        else:
            with self._accumulating(nest, accumulators), self._unless_empty(nest, place) as inner:
                self._levels(nest, 0, inner)
        for accumulator in accumulators:
            if accumulator.spans_lanes:
                accumulator.fold_lanes()
            self._inspect(accumulator)

    def _inspect(self, accumulator: Accumulator) -> None:
        if self._watch.inspects:
            with accumulator.each_slot():
                self._watch.inspect(
                    accumulator.scope.child(), accumulator.state[0], accumulator.dtype
                )

    @contextlib.contextmanager
    def _accumulating(self, nest: Nest, accumulators: Sequence[Accumulator]) -> Iterator[None]:
        for accumulator in accumulators:
            accumulator.declare(nest.chains)
        if nest.sum_block is not None:
            self._cascades[nest] = Cascade([a for a in accumulators if is_float_sum(a.reduce)])
        if nest.stops_early:
            self._stops[nest] = self.writer.fresh("decided", "label")
        yield
        if nest.stops_early:
            self.writer.line(f"{self._stops[nest]}:;")
        for accumulator in accumulators:
            accumulator.settle()
        if nest.sum_block is not None:
            self._cascades[nest].finish()

    @contextlib.contextmanager
    def _unless_empty(self, nest: Nest, place: _Place) -> Iterator[_Place]:
        """What is moved out of a loop must not run when the loop does not."""
        tests = [f"{place.scope.size(a.extent)} > 0" for a in nest.axes if terms.may_be_empty(a)]
        with self.writer.block(f"if ({' && '.join(tests)})") if tests else contextlib.nullcontext():
            yield place.inside() if tests else place

    def _on_threads(self, nest: Nest, place: _Place, accumulators: Sequence[Accumulator]) -> None:
        """The shared levels are counted as one, and each chunk takes a stretch of that count."""
        writer, scope, levels = self.writer, place.scope, nest.levels[: nest.shared]
        trips = [(level.axis.extent + level.size - 1) // level.size for level in levels]
        most = MAX_CHUNKS // 4 if accumulators and place.tile else MAX_CHUNKS
        units = sizes.product(trips)
        wanted = nest.points // max(int(CYCLES_PER_CHUNK / nest.cycles_per_point), 1)
        wanted = sizes.minimum(wanted, wanted // MIN_CHUNKS * most)
        count = sizes.maximum(sizes.minimum(sizes.minimum(wanted, units), most), 1)
        chunks = writer.let("int64_t", scope.size(count), "chunks")
        for accumulator in accumulators:
            accumulator.reserve(most)
        self._watch.read()
        with writer.task(chunks), self._watch.function():
            with (
                self._accumulating(nest, accumulators),
                self._unless_empty(nest, place.inside()) as at,
            ):
                self._hoist(nest, 0, at)
                total = scope.size(units)
                start, stop = (f"{k} * {total} / {chunks}" for k in ("chunk", "(chunk + 1)"))
                stop = writer.let("int64_t", stop, "stop")
                with writer.count(start, stop, prefix="unit") as unit:
                    for depth, level in enumerate(levels):
                        step = f"(uint64_t){unit} / {scope.size(sizes.product(trips[depth + 1 :]))}"
                        if depth:
                            step += f" % {scope.size(trips[depth])}"
                        at = self._enter(
                            level, writer.let("int64_t", f"{step} * {level.size}", "i"), at
                        )
                    self._levels(nest, len(levels), at)
            for accumulator in accumulators:
                accumulator.hand_in()
                self._inspect(accumulator)
        for accumulator in accumulators:
            accumulator.collect(chunks)

    def _enter(self, level: Level, position: str, place: _Place) -> _Place:
        index = level.axis.index
        if level.step is Step.POINT:
            return place.inside({index: position})
        end = f"ff_size_min({position} + {level.size}, {place.range(level.axis)[1]})"
        ends = position, self.writer.let("int64_t", end, "end")
        return attrs.evolve(place.inside(), ranges=place.ranges | {index: ends})

    def _levels(self, nest: Nest, depth: int, place: _Place) -> None:
        if nest.sum_block is not None and depth == max(nest.sum_block, nest.shared):
            self._cascades[nest].start_block()
        if depth == len(nest.levels):
            self._body(nest, place)
            if nest.stops_early and isinstance(reduce := nest.body[0], Reduce):
                decided = self._accumulators[reduce].is_decided()
                self.writer.line(f"if ({decided}) goto {self._stops[nest]};")
            return
        level = nest.levels[depth]
        self._hoist(nest, depth, place)
        if level.step is Step.VECTOR:
            self._sweep(nest, nest.loop, place, lambda inner: self._levels(nest, depth + 1, inner))
            return
        if _is_unrolled(nest, depth):
            self.writer.line(f'_Pragma("GCC unroll {_UNROLLED_POINTS}")')
        with self.writer.count(*place.range(level.axis), level.size, "i") as position:
            self._levels(nest, depth + 1, self._enter(level, position, place))

    def _sweep(
        self, nest: Nest, loop: Loop, place: _Place, inside: Callable[[_Place], None]
    ) -> None:
        """Vectors over the range of the nest's lanes, for its whole loop or a run in its tile."""
        assert nest.lanes is not None and nest.vectors is not None
        sweep = Sweep(
            place.scope, loop, nest.lanes, nest.vectors, *place.range(nest.lanes), place.tile
        )
        if place.tile is None:
            is_innermost = nest.levels[-1].step is Step.VECTOR and not nest.children
            sweep = attrs.evolve(
                sweep,
                repeatable=not self._kernel.may_overlap and terms.is_repeatable(loop),
                flat=is_innermost and not loop.ordered,
                chains=nest.chains if is_innermost else 1,
            )
        sweep.write(lambda scope: inside(_Place(scope, place.ranges)))

    def _hoist(self, nest: Nest, depth: int, place: _Place) -> None:
        """Evaluate, ahead of a level, what is the same all through it."""
        loop, scope, tiled = nest.loop, place.scope, place.tiled
        inner = {level.axis.index for level in nest.levels[depth:]}
        inner.update(axis.index for each in terms.inner_loops(loop) for axis in each.axes)
        if nest.is_tiled and nest.lanes is not None:
            inner.add(nest.lanes.index)
        along = scope.lanes or (tiled.lanes if tiled else None)
        lanes = along.index if along else None
        scope.evaluate(self._hoisting.scalars(loop, inner, lanes))
        if lanes is None:
            return
        vectors = [t for t in self._hoisting.vectors(loop, inner, lanes) if t not in scope.values]
        if tiled is None or tiled.vectors is None:
            scope.evaluate(vectors)
        elif kept := [term for term in vectors if is_worth_keeping(term, tiled.vectors, lanes)]:
            self._keep_for_tile(kept, loop, place)

    def _keep_for_tile(self, kept: Sequence[Term], loop: Loop, place: _Place) -> None:
        tile, tiled = place.tile, place.tiled
        assert tile and tiled and tiled.lanes and tiled.vectors
        home = place.scope.child(lanes=Lanes(tiled.lanes.index, tiled.vectors, 0))
        arrays = [f"{home.array(t.dtype, True, tile.length, 'kept')}[slot]" for t in kept]

        def fill(inner: _Place) -> None:
            for term, element in zip(kept, arrays):
                self.writer.line(f"{element} = {inner.scope.vector(term)};")

        self._sweep(tiled, loop, place, fill)
        place.scope.values.update({term: Code(text, True) for term, text in zip(kept, arrays)})

    def _body(self, nest: Nest, place: _Place) -> None:
        if nest.is_tiled:
            place = self._open_tile(nest, place)
        self._declare_scratch(nest, place)
        results = self._kernel.results if nest.loop.body is self._kernel.body else ()
        for is_nest, group in itertools.groupby(nest.body, lambda item: isinstance(item, Nest)):
            items: list = list(group)  # type: ignore[type-arg]
            if is_nest:
                for child in items:
                    self._nest(child, place)
            elif place.tiled is not None:
                self._run_over_tile(items, place)
            else:
                if items[-1] is nest.body[-1]:
                    place.scope.evaluate(results)
                self._runs.write(items, place.scope)
        for pointer, term in zip(self._results, results):
            result = place.scope.value(term)
            self._watch.inspect(place.scope, result, term.dtype)
            self.writer.line(f"*{pointer} = {result.text};")

    def _open_tile(self, nest: Nest, place: _Place) -> _Place:
        assert nest.lanes is not None and nest.vectors is not None
        (start, stop), count = place.range(nest.lanes), nest.vectors.count
        used = self.writer.let("int64_t", f"({stop} - {start} + {count - 1}) / {count}", "used")
        tile = Tile(nest.levels[-1].size // count, used)
        return attrs.evolve(place, tile=tile, tiled=nest)

    def _declare_scratch(self, nest: Nest, place: _Place) -> None:
        """Inside vectors, each element of scratch is a row with one copy for each lane."""
        copies = 1
        lane: Size = 0
        if place.tiled is not None and place.tiled.lanes is not None:
            copies, lane = place.tiled.levels[-1].size, place.tiled.lanes.index - FIRST_LANE
        elif place.scope.lanes is not None:
            copies, lane = place.scope.vectors.count, place.scope.lanes.index - FIRST_LANE
        for array in nest.loop.scratch:
            length = array.type.size * copies
            self._shared.names[array] = place.scope.array(
                array.type.dtype, False, length, "scratch"
            )
            self._shared.layouts[array] = lambda offset: offset * copies + lane

    def _run_over_tile(self, run: Sequence[Store | Reduce], place: _Place) -> None:
        assert place.tiled is not None and place.tiled.lanes is not None
        loop = Loop((), tuple(run))
        place.scope.evaluate(self._hoisting.scalars(loop, (), place.tiled.lanes.index))
        self._sweep(place.tiled, loop, place, lambda inner: self._runs.write(run, inner.scope))


def _accumulator(reduce: Reduce, nest: Nest, place: _Place) -> Accumulator:
    scope, owner = place.scope, place.tiled
    if nest.lanes is not None and not terms.keeps_scalar(reduce, nest.loop, nest.axes):
        owner = nest
    if owner is not None and owner.lanes is not None and owner.vectors is not None:
        scope = scope.child(lanes=Lanes(owner.lanes.index, owner.vectors, owner.vectors.count))
    elif scope.lanes is not None:
        scope = scope.child(lanes=Lanes(scope.lanes.index, scope.vectors, scope.vectors.count))
    if reduce.position is None:
        return Accumulator(reduce, scope, place.tile, owner is nest)
    in_order = terms.positions_grow(reduce, nest.loop, nest.axes)
    return Extreme(reduce, scope, place.tile, owner is nest, in_order)


def _is_unrolled(nest: Nest, depth: int) -> bool:
    """Short levels around a light body are, from the inside out, since their copies multiply."""
    extents = [level.axis.extent for level in nest.levels[depth:]]
    short = [n for n in extents if isinstance(n, int) and n <= _UNROLLED_POINTS]
    is_light = not nest.children and nest.cycles_per_point < costs.HEAVY / 2
    return is_light and extents[0] in short and math.prod(short) <= _MOST_COPIES
