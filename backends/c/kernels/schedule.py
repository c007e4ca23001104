"""From a kernel's loops to a nest of C loops: their order, tiles, vectors and threads.

Every way of making one axis the lanes of the vectors is priced, and the cheapest is taken. If that
axis belongs to a loop with others inside it, those run once for a whole vector of its points; or,
where they stride through much memory, once for a whole tile of vectors.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from framefuse.backends.c.kernels import costs, terms
from framefuse.backends.c.kernels.machine import Machine
from framefuse.backends.c.kernels.vectors import Vectors
from framefuse.backends.plan.kernel import (
    Axis,
    Holds,
    Index,
    Kernel,
    Load,
    Loop,
    Reduce,
    Store,
    Term,
    walk_terms,
)
from framefuse.graph import sizes
from framefuse.graph.intervals import interval
from framefuse.graph.sizes import Size, Symbol, estimate

CYCLES_PER_CHUNK = 16_000
MIN_CHUNKS = 4  # less work than this stays on the calling thread, with its data in that cache
MAX_CHUNKS = 64
STRIP = 32  # vectors that go through one stage of a long body before the next starts

_MIN_UNITS = 8  # a loop with fewer pieces to share out leaves the threads to the loops inside it
_SUM_BLOCK = 32  # additions in a row, between which a float sum goes pairwise
_TILE_BYTES = 4096
_TILE_SCRATCH_BYTES = 1 << 19
_TRANSPOSE_TILE = 32
_CACHE_LINE = 64
_FEW_POINTS = 16
_LIGHT_CYCLES = 10  # a loop that does less in a pass waits for its accumulators
_CHAINS = 4  # in all


class Step(enum.Enum):
    POINT = enum.auto()
    TILE = enum.auto()  # narrows the axis to `size` points, for a later level
    VECTOR = enum.auto()


@attrs.frozen
class Level:
    """One C loop. It advances by `size` points."""

    step: Step
    axis: Axis
    size: int = 1


@attrs.define(eq=False)
class Nest:
    """How one `Loop` runs.

    axes: what is left of its axes. The others have length 1 or were merged, and stay at zero.
    lanes: the axis that `vectors` run along. With no VECTOR level it ends in a tile, and each run
        of statements inside loops over that.
    shared: how many of the first levels are shared out among threads.
    sum_block: the level before which float sums set their accumulators aside.
    chains: how many accumulators take turns for each reduction.
    stops_early: whether it ends as soon as its one reduction is decided.
    cost: cycles in all, with the enclosing loops. `runs` is how often it starts.
    """

    loop: Loop
    axes: list[Axis]
    levels: list[Level]
    body: list[Store | Reduce | Nest] = attrs.Factory(list)
    lanes: Axis | None = None
    vectors: Vectors | None = None
    shared: int = 0
    sum_block: int | None = None
    chains: int = 1
    stops_early: bool = False
    cost: float = 0
    runs: float = 1

    @property
    def children(self) -> list[Nest]:
        return [item for item in self.body if isinstance(item, Nest)]

    @property
    def is_tiled(self) -> bool:
        return self.lanes is not None and all(lv.step is not Step.VECTOR for lv in self.levels)

    @property
    def points(self) -> Size:
        """How often its most costly statement runs, each time that it starts."""
        heaviest = max(self.children, key=lambda child: child.cost, default=None)
        own = sizes.product(axis.extent for axis in self.axes)
        return own if heaviest is None else own * heaviest.points

    @property
    def cycles_per_point(self) -> float:
        return self.cost / self.runs / max(estimate(self.points), 1)


@attrs.frozen
class _Context:
    """The enclosing loops: their indices with their trips, and the vectors that they made."""

    trips: tuple[tuple[Symbol, float], ...] = ()
    index: Symbol | None = None
    vectors: Vectors | None = None
    tile: int = 0  # the vectors that one start of a loop goes through, if they are in a tile

    def evaluations(self, term: Term | None = None) -> float:
        """A term is moved out of the loops that it does not vary with."""
        total = found = 1.0
        for index, count in self.trips:
            total *= count
            if term is None or index in term.symbols:
                found = total
        return found


def schedule(kernel: Kernel, machine: Machine, threads: bool) -> Nest:
    root = Loop(kernel.axes, kernel.body, scratch=kernel.scratch)
    nest = _Scheduler(kernel, machine).best(root, _Context())
    if threads:
        _share_out(nest)
    return nest


def is_float_sum(statement: object) -> bool:
    if not isinstance(statement, Reduce):
        return False
    return statement.combine.name == "add" and statement.value.dtype.kind in "fc"


@attrs.frozen
class _Survey:
    """What every candidate for a loop needs: its axes, its own terms, and all accesses in it."""

    axes: list[Axis]
    own_terms: list[Term]
    accesses: list[Load | Store]


class _Scheduler:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self._kernel, self._machine = kernel, machine
        self._rewrites_indices = terms.rewrites_indices(kernel)
        self._surveys: dict[Loop, _Survey] = {}

    def best(self, loop: Loop, outer: _Context) -> Nest:
        return min(self._candidates(loop, outer), key=lambda nest: nest.cost)

    def _candidates(self, loop: Loop, outer: _Context) -> Iterator[Nest]:
        axes = self._survey(loop).axes
        points = [Level(Step.POINT, axis) for axis in axes]
        yield self._complete(Nest(loop, axes, points), outer)
        if outer.vectors is not None:
            return
        for axis in axes[-1:] if loop.ordered else reversed(axes):
            if not loop.ordered or self._vectors_keep_order(loop, axis):
                if nest := self._vectorised(loop, axis):
                    yield self._complete(nest, outer)

    def _survey(self, loop: Loop) -> _Survey:
        if loop not in self._surveys:
            statements = terms.leaves(loop)
            inside = walk_terms(term for statement in statements for term in statement.terms)
            own = walk_terms(t for s in loop.body if not isinstance(s, Loop) for t in s.terms)
            accesses = [item for item in (*inside, *statements) if isinstance(item, Load | Store)]
            used = [access.offset for access in accesses]
            used += [term.size for term in inside if isinstance(term, Index)]
            used += [term.condition.size for term in inside if isinstance(term, Holds)]
            used += [
                s.position for s in statements if isinstance(s, Reduce) and s.position is not None
            ]
            self._surveys[loop] = _Survey(_merge_axes(loop.axes, used), own, accesses)
        return self._surveys[loop]

    def _vectorised(self, loop: Loop, lanes: Axis) -> Nest | None:
        survey = self._survey(loop)
        vectors = Vectors(
            self._machine, terms.lane_width(loop, survey.axes, lanes.index, self._rewrites_indices)
        )
        place = survey.axes.index(lanes)
        before, after = survey.axes[:place], survey.axes[place + 1 :]
        if not _are_few(after):
            before, after = before + after, []
        levels = [Level(Step.POINT, axis) for axis in before]
        inner = terms.inner_loops(loop)
        scratch = [array.type for each in (loop, *inner) for array in each.scratch]
        scratch_bytes = sum(array.size * array.dtype.itemsize for array in scratch)
        room = _TILE_SCRATCH_BYTES // max(scratch_bytes * vectors.count, 1)
        if room < 1:
            return None
        if not after and room > 1 and self._strides_far(loop, lanes, vectors, inner):
            count = min(room, _TILE_BYTES // self._machine.vector_bytes)
            if any(each.ordered for each in inner):  # only tiles can be shared out
                count = min(count, max(estimate(lanes.extent) // vectors.count // _MIN_UNITS, 8))
            if isinstance(lanes.extent, int):
                count = min(count, -(-lanes.extent // vectors.count))
            levels.append(Level(Step.TILE, lanes, count * vectors.count))
            return Nest(loop, survey.axes, levels, lanes=lanes, vectors=vectors)
        if not inner and not loop.ordered and (across := _transposed_axis(survey, lanes, before)):
            size = max(_TRANSPOSE_TILE, vectors.count)
            levels.remove(Level(Step.POINT, across))
            levels += [Level(Step.TILE, across, 2 * size), Level(Step.TILE, lanes, size)]
            levels.append(Level(Step.POINT, across))
        levels.append(Level(Step.VECTOR, lanes, vectors.count))
        levels += [Level(Step.POINT, axis) for axis in after]
        return Nest(loop, survey.axes, levels, lanes=lanes, vectors=vectors)

    def _strides_far(self, loop: Loop, lanes: Axis, vectors: Vectors, inner: list[Loop]) -> bool:
        """Whether one vector at a time would take a sliver of each of many rows of memory."""
        if estimate(lanes.extent) <= vectors.count:
            return False
        dense = [a for a in self._survey(loop).accesses if terms.slope(a.offset, lanes.index) == 1]
        for each in inner:
            indices = {axis.index for axis in each.axes}
            rows = {(a.array, a.offset) for a in dense if indices & sizes.symbols(a.offset)}
            per_pass = max(Counter(array for array, _ in rows).values(), default=0)
            if per_pass * estimate(sizes.product(a.extent for a in each.axes)) > 2 * _SUM_BLOCK:
                return True
        return False

    def _vectors_keep_order(self, loop: Loop, lanes: Axis) -> bool:
        """Whether a vector's terms may all be evaluated before its folds and stores, in order."""
        if self._kernel.may_overlap or terms.inner_loops(loop):
            return False
        accesses = self._survey(loop).accesses
        for store in (access for access in accesses if isinstance(access, Store)):
            dense = terms.slope(store.offset, lanes.index) == 1
            for other in accesses:
                if other.array is store.array and other is not store:
                    if not dense or other.offset != store.offset:
                        return False
        return all(
            each.position is None and (each.where is None or lanes.index in each.where.symbols)
            for each in loop.body
            if isinstance(each, Reduce)
        )

    def _complete(self, nest: Nest, outer: _Context) -> Nest:
        """Schedule the loops inside, and price it all."""
        loop, inner = nest.loop, _enter(nest, outer)
        nest.runs = outer.evaluations() / (outer.tile or 1)
        nest.body = [self.best(s, inner) if isinstance(s, Loop) else s for s in loop.body]
        own = [item for item in nest.body if not isinstance(item, Nest)]
        points = inner.evaluations()
        nest.cost = costs.LOOP_START * nest.runs + sum(child.cost for child in nest.children)
        in_order = loop.ordered and nest.lanes is not None
        for statement in own:
            nest.cost += points * costs.statement_cost(
                statement, inner.vectors, inner.index, in_order
            )
        own_terms = self._survey(loop).own_terms
        for term in own_terms:
            nest.cost += inner.evaluations(term) * costs.term_cost(term, inner.vectors, inner.index)
        if nest.lanes is not None and nest.vectors is not None:
            nest.cost += nest.runs * costs.ACROSS_LANES * sum(isinstance(s, Reduce) for s in own)
            rows = points / math.ceil(max(estimate(nest.lanes.extent), 1) / nest.vectors.count)
            nest.cost += rows * costs.LOOP_START
            if nest.lanes.extent % nest.vectors.count != 0:
                accesses = sum(isinstance(item, Load | Store) for item in (*own_terms, *own))
                nest.cost += rows * accesses * costs.PARTIAL_ACCESS
        if outer.vectors is None and points / nest.runs >= _FEW_POINTS:
            nest.stops_early = terms.can_stop_early(loop, nest.axes)
        if not loop.ordered and not outer.tile:
            folds = max(sum(isinstance(statement, Reduce) for statement in own), 1)
            if nest.cost / points < _LIGHT_CYCLES and points / nest.runs >= _FEW_POINTS:
                nest.chains = -(-_CHAINS // folds)
            if any(map(is_float_sum, own)):
                _block_sums(nest)
        return nest


def _enter(nest: Nest, outer: _Context) -> _Context:
    trips: dict[Symbol, float] = {}
    for level in nest.levels:
        count = max(estimate(level.axis.extent), 1)
        if level.axis is nest.lanes and nest.vectors is not None:
            count = math.ceil(count / nest.vectors.count)
        trips.pop(level.axis.index, None)
        trips[level.axis.index] = count
    inner = attrs.evolve(outer, trips=(*outer.trips, *trips.items()))
    if nest.lanes is None:
        return inner
    tile = 0
    if nest.is_tiled and nest.vectors is not None:
        tile = min(nest.levels[-1].size // nest.vectors.count, int(trips[nest.lanes.index]))
    return attrs.evolve(inner, index=nest.lanes.index, vectors=nest.vectors, tile=tile)


def _merge_axes(axes: Sequence[Axis], used: Sequence[Size]) -> list[Axis]:
    """Where every size steps along one axis as over a whole row of the next, the two are one."""
    merged: list[Axis] = []
    for axis in reversed([axis for axis in axes if axis.extent != 1]):
        if merged and all(_continues(size, axis, merged[0]) for size in used):
            merged[0] = Axis(merged[0].index, merged[0].extent * axis.extent)
        else:
            merged.insert(0, axis)
    return merged


def _continues(size: Size, outer: Axis, inner: Axis) -> bool:
    # An indirect symbol passes for a constant, since the sizes behind it are checked as well.
    slow, fast = terms.direct_slope(size, outer.index), terms.direct_slope(size, inner.index)
    if slow is None or fast is None or outer.index in sizes.symbols(fast):
        return False
    return slow == fast * inner.extent


def _are_few(axes: Sequence[Axis]) -> bool:
    count = sizes.product(axis.extent for axis in axes)
    return isinstance(count, int) and count <= _FEW_POINTS


def _transposed_axis(survey: _Survey, lanes: Axis, others: Sequence[Axis]) -> Axis | None:
    """An axis along which some array is dense that the lanes cross a cache line at a time."""
    if estimate(lanes.extent) <= 2 * _TRANSPOSE_TILE:
        return None
    for access in survey.accesses:
        step = terms.slope(access.offset, lanes.index)
        if (
            step is not None
            and abs(estimate(step)) * access.array.type.dtype.itemsize >= _CACHE_LINE
        ):
            for axis in others:
                if terms.slope(access.offset, axis.index) in (1, -1):
                    return axis
    return None


def _block_sums(nest: Nest) -> None:
    """Find the place outside of which there are too many additions, and cut a loop there."""
    additions = 1
    for depth in reversed(range(len(nest.levels))):
        level = nest.levels[depth]
        trips = _most_trips(nest.levels, depth)
        if additions * trips > _SUM_BLOCK * nest.chains:
            block = _SUM_BLOCK * nest.chains // additions
            if block > 1 and level.step is not Step.TILE:
                nest.levels.insert(depth, Level(Step.TILE, level.axis, block * level.size))
            nest.sum_block = depth + 1
            return
        additions *= int(trips) or 1


def _span(levels: Sequence[Level], depth: int) -> Size:
    """The most points that a level runs over."""
    axis = levels[depth].axis
    tiles = [level.size for level in levels[:depth] if level.axis is axis]
    return tiles[-1] if tiles else axis.extent


def _most_trips(levels: Sequence[Level], depth: int) -> float:
    most = interval(_span(levels, depth)).high
    return most if math.isinf(most) else math.ceil(most / levels[depth].size)


def _share_out(nest: Nest) -> None:
    """Give threads the first levels of this nest, or those of the nests inside it."""
    if interval(nest.points).high * nest.cycles_per_point < MIN_CHUNKS * CYCLES_PER_CHUNK:
        return
    levels, shared, units = list(nest.levels), 0, 1.0
    while shared < len(levels) and units < MAX_CHUNKS and not nest.loop.ordered:
        level = levels[shared]
        if _span(levels, shared) is not level.axis.extent:
            break
        # Each unit divides to find its indices, which is too much for one point of a scalar loop.
        is_scalar_row = nest.lanes is None and not nest.children and 0 < shared == len(levels) - 1
        if level.step is Step.VECTOR or is_scalar_row:
            cycles = nest.cycles_per_point * estimate(nest.points) / max(units, 1)
            per_step = cycles * level.size / max(estimate(level.axis.extent), 1)
            fewest = 1 if nest.children else STRIP
            count = min(max(int(CYCLES_PER_CHUNK / 8 / max(per_step, 1)), fewest), 256)
            level = Level(Step.TILE, level.axis, level.size << (count.bit_length() - 1))
            if shared and estimate(level.axis.extent) <= level.size:
                break
            levels.insert(shared, level)
        units *= math.ceil(estimate(level.axis.extent) / level.size)
        shared += 1
    in_vectors = nest.lanes is not None and not nest.is_tiled
    divisible = [child for child in nest.children if not child.loop.ordered]
    if shared and (units >= _MIN_UNITS or in_vectors or not divisible):
        if nest.sum_block is not None and nest.sum_block > shared - 1:
            nest.sum_block += len(levels) - len(nest.levels)
        nest.levels, nest.shared = levels, shared
    elif not in_vectors:
        for child in nest.children:
            _share_out(child)
