"""Cuts a kernel's axes into tiles: the blocks of elements that one Triton program holds at a time.

Every axis gets a block, a power of two. One whose block is more than 1 is a dimension of the
program's tensors; any other is a scalar, so indices need no division per element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise
from framefuse.graph import sizes
from framefuse.graph.intervals import interval
from framefuse.graph.sizes import Size, Symbol

_WARP, _MOST_WARPS = 32, 16
_SMALLEST_TILE = 128
_SEGMENT = 32  # consecutive elements that make an access efficient
_HELD_ROW_BYTES = 1 << 16  # the longest row that stays in registers between passes
_HEAVY_TERMS = 64  # with more, each thread takes fewer elements, to spare registers
_MOST_CODE = 768  # for all of a thread's elements, in additions; far more and ptxas spills them
_MANY_LOADS = 4  # as in a stencil, which keep memory busy with fewer elements in each thread
_SHORT_COLUMN = 64
_PROGRAMS_PER_MULTIPROCESSOR = 4


@attrs.frozen(eq=False)
class Tile:
    """`index` runs over `range(extent)`, `block` at a time, along dimension `dim` of a tensor."""

    index: Symbol
    extent: Size
    block: int = 1
    dim: int | None = None

    @property
    def steps(self) -> Size:
        return (self.extent + (self.block - 1)) // self.block

    @property
    def is_ragged(self) -> bool:
        return self.extent % self.block != 0


@attrs.frozen(eq=False)
class Nest:
    """The tiles of a kernel's or a loop's axes; `coordinates` gives the axes that were merged."""

    tiles: tuple[Tile, ...]
    coordinates: Mapping[Symbol, Size]

    @property
    def steps(self) -> Size:
        return sizes.product(tile.steps for tile in self.tiles)

    @property
    def elements(self) -> int:
        return math.prod(tile.block for tile in self.tiles)

    def along(self, dim: int) -> Nest:
        """A nest of one tile, laid along another dimension."""
        (tile,) = self.tiles
        return Nest((attrs.evolve(tile, dim=dim),), self.coordinates)


@attrs.frozen(eq=False)
class Tiling:
    """factors: if the kernel is a matrix product, the left and the right one of each reduction."""

    outer: Nest
    loops: Mapping[tuple[ir.Axis, ...], Nest]
    rank: int
    warps: int
    pipeline_stages: int = 1
    factors: Mapping[ir.Reduce, tuple[ir.Term, ir.Term]] = attrs.Factory(dict)
    most_registers: int | None = None


class ProductShape(NamedTuple):
    """The blocks of a matrix product, and how many steps ahead its loads run."""

    rows: int
    columns: int
    inner: int
    warps: int
    pipeline_stages: int


@attrs.frozen
class Tuning:
    """What tiles are chosen for: the GPU's width, and departures from the usual choice.

    tile, warps, parts: factors on the elements of a tile, its warps, and the parts of a split loop.
    """

    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    tile: float = 1
    warps: float = 1
    parts: float = 1
    product: ProductShape | None = None

    @property
    def programs(self) -> int:
        """Enough to fill the GPU."""
        return _PROGRAMS_PER_MULTIPROCESSOR * self.multiprocessors


def new_axis(extent: Size) -> ir.Axis:
    return ir.Axis(Symbol(lower=0, upper=extent - 1), extent)


def loops_of(kernel: ir.Kernel) -> list[ir.Loop]:
    return [statement for statement in kernel.body if isinstance(statement, ir.Loop)]


def scans_of(loop: ir.Loop) -> list[ir.Reduce]:
    """The reductions whose running value is used."""
    used = {term.reduce for term in terms_of(loop.body) if isinstance(term, ir.Running)}
    return [s for s in loop.body if isinstance(s, ir.Reduce) and s in used]


def terms_of(body: Iterable[ir.Statement]) -> list[ir.Term]:
    simple = (s for s in ir.walk_statements(body) if not isinstance(s, ir.Loop))
    return ir.walk_terms(term for statement in simple for term in statement.terms)


def sizes_of(kernel: ir.Kernel) -> list[Size]:
    """Every index expression that the kernel evaluates."""
    found: list[Size] = []
    for item in (*kernel.terms, *kernel.statements):
        match item:
            case ir.Load() | ir.Store():
                found.append(item.offset)
            case ir.Index():
                found.append(item.size)
            case ir.Holds():
                found.append(item.condition.size)
            case ir.Reduce(position=position) if position is not None:
                found.append(position)
    return list(dict.fromkeys(found))


def choose_tiling(
    kernel: ir.Kernel, tuning: Tuning, serial: Sequence[Symbol] = (), *, is_cached: bool = False
) -> Tiling:
    """Tiles for a kernel without nested loops. Each program gets one point of the `serial` axes.

    is_cached: it reads little, and from the cache, so many programs count for more than wide loads.
    """
    used = sizes_of(kernel)
    outer = merge_axes(kernel.axes, used, apart=serial)
    scanned = {loop.axes for loop in loops_of(kernel) if scans_of(loop)}
    loops = {
        axes: merge_axes(axes, used, always=axes in scanned)
        for axes in dict.fromkeys(loop.axes for loop in loops_of(kernel))
    }
    main = max(loops.values(), key=lambda nest: _points(nest.tiles), default=Nest((), {}))
    rows = [tile for tile in outer.tiles if tile.index not in serial]
    pieces = _points([tile for tile in outer.tiles if tile.index in serial])
    fast = _fast_tiles(kernel, [*rows, *main.tiles], {**outer.coordinates, **main.coordinates})
    budget, per_thread = _budget(kernel, rows, main, fast, tuning)

    blocks: dict[Tile, int] = {}
    segment = _SEGMENT * (2 if len(fast) == 1 else 1)
    if is_cached and fast and fast[0] in rows:
        segment = min(segment, _power_below(_points(rows) // tuning.multiprocessors))
    _grow(blocks, fast, budget, most=segment)
    # If there are enough short columns, each thread goes down its own.
    are_columns = bool(fast) and set(fast) <= set(rows) and _points(main.tiles) <= _SHORT_COLUMN
    if not (are_columns and _points(rows) >= tuning.programs * _SMALLEST_TILE):
        _grow(blocks, _fastest_first(main.tiles, fast), budget)
    # Further rows join a tile only as long as enough programs are left.
    held = math.prod(blocks.get(tile, 1) for tile in main.tiles)
    plenty = _power_below(_points(rows) * pieces // tuning.programs) * held
    _grow(blocks, _fastest_first(rows, fast), min(budget, max(plenty, 2 * _SMALLEST_TILE)))

    tiled_outer = _tiled(outer, blocks, 0)
    first_dim = _rank(tiled_outer)
    tiled_loops = {}
    for axes, nest in loops.items():
        own = blocks if nest is main else {}
        if nest is not main:
            _grow(own, nest.tiles[::-1], max(budget // tiled_outer.elements, 1))
        tiled_loops[axes] = _tiled(nest, own, first_dim)
    inner = tiled_loops.values()
    elements = tiled_outer.elements * max((nest.elements for nest in inner), default=1)
    warps = max(elements // (_WARP * per_thread), min(elements // (2 * _WARP), 4), 1)
    warps = min(max(int(min(warps, _MOST_WARPS) * tuning.warps), 1), 2 * _MOST_WARPS)
    return Tiling(tiled_outer, tiled_loops, first_dim + max(map(_rank, inner), default=0), warps)


def _budget(
    kernel: ir.Kernel, rows: Sequence[Tile], main: Nest, fast: Sequence[Tile], tuning: Tuning
) -> tuple[int, int]:
    """How many elements a tile may have, and how many of them a thread should."""
    accessed = [s.array.type.dtype for s in kernel.statements if isinstance(s, ir.Store)]
    loaded = [t.dtype for t in kernel.terms if isinstance(t, ir.Load) and t.symbols]
    accessed += loaded
    itemsize = max((dtype.itemsize for dtype in accessed), default=4)
    per_thread = min(32 // itemsize, 16) // (2 if len(kernel.terms) > _HEAVY_TERMS else 1)
    if len(loaded) >= _MANY_LOADS and not main.tiles:
        per_thread = max(per_thread // 2, 2)
    computed = (t for t in kernel.terms if isinstance(t, ir.Compute) and t.symbols)
    code = sum(elementwise.cost(t.op, [x.dtype for x in t.operands]) for t in computed)
    affordable = _power_below(_MOST_CODE // max(code, 1))
    per_thread = min(per_thread, affordable)
    budget = 4 * _WARP * per_thread
    if main.tiles:
        per_thread = min(2 * per_thread, affordable)
        length = math.prod(covering_block(tile) for tile in main.tiles)
        along_rows = not fast or fast[0] in main.tiles
        # A whole row in one tile spares loading it again, or with few rows a second launch.
        is_precious = len(loops_of(kernel)) > 1 or _points(rows) < tuning.multiprocessors
        is_light = len(loops_of(kernel)) > 1 or len(kernel.terms) <= _HEAVY_TERMS // 4
        longest = _HELD_ROW_BYTES // max(itemsize, 4) // (1 if is_precious and is_light else 4)
        if along_rows and length <= min(longest, _MOST_WARPS * _WARP * 4 * affordable):
            return max(int(budget * tuning.tile), int(length)), per_thread
        budget = 4 * _WARP * per_thread
    return max(int(budget * tuning.tile), _SMALLEST_TILE), per_thread


def merge_axes(
    axes: Sequence[ir.Axis],
    used: Sequence[Size],
    always: bool = False,
    apart: Sequence[Symbol] = (),
) -> Nest:
    """Neighbouring axes become one where no index tells them apart, or `always`."""
    tiles: list[Tile] = []
    coordinates: dict[Symbol, Size] = {}
    for axis in axes:
        tile = Tile(axis.index, axis.extent)
        if tiles and tiles[-1].index not in apart and axis.index not in apart:
            slow, extent = tiles[-1].index, tiles[-1].extent * axis.extent
            flat = Symbol(lower=0, upper=extent - 1)
            rest: dict[Symbol, Size] = {axis.index: flat - slow * axis.extent}
            if always or not any(slow in sizes.symbols(sizes.substitute(s, rest)) for s in used):
                row = flat // (1 if axis.extent == 0 else axis.extent)
                step = {slow: row, axis.index: flat - row * axis.extent}
                used = [sizes.substitute(size, step) for size in used]
                coordinates = {
                    s: sizes.substitute(at, step) for s, at in coordinates.items()
                } | step
                tiles.pop()
                tile = Tile(flat, extent)
        tiles.append(tile)
    return Nest(tuple(tiles), coordinates)


def _fast_tiles(
    kernel: ir.Kernel, tiles: Sequence[Tile], coordinates: Mapping[Symbol, Size]
) -> list[Tile]:
    """The tiles along which the larger arrays are closest to dense, the most important first."""
    traffic: dict[Tile, int] = {}
    for access in (*kernel.terms, *kernel.statements):
        if isinstance(access, ir.Load | ir.Store):
            offset = sizes.substitute(access.offset, coordinates)
            strides = {tile: stride for tile in tiles if (stride := _stride(offset, tile))}
            if strides:
                fastest = min(reversed(strides), key=strides.__getitem__)
                moved = _points(list(strides)) * access.array.type.dtype.itemsize
                traffic[fastest] = traffic.get(fastest, 0) + moved
    ranked = sorted(traffic, key=traffic.__getitem__, reverse=True)
    return [tile for tile in ranked[:2] if 8 * traffic[tile] >= traffic[ranked[0]]]


def _stride(offset: Size, tile: Tile) -> int:
    """How far the offset moves with one step in the middle of the axis."""
    if tile.index not in sizes.symbols(offset):
        return 0
    middle = max(sizes.estimate(tile.extent) // 2, 1)
    here, before = (sizes.substitute(offset, {tile.index: at}) for at in (middle, middle - 1))
    return abs(sizes.estimate(here - before))


def _fastest_first(tiles: Sequence[Tile], fast: Sequence[Tile]) -> list[Tile]:
    return [*(tile for tile in fast[:1] if tile in tiles), *reversed(tiles)]


def _grow(
    blocks: dict[Tile, int], tiles: Iterable[Tile], budget: int, most: float = math.inf
) -> None:
    """Enlarge the blocks of these tiles in turn, while all the blocks together fit the budget."""
    for tile in tiles:
        had = blocks.get(tile, 1)
        room = budget * had // math.prod(blocks.values())
        blocks[tile] = max(had, _fitting_block(tile, int(min(room, most))))


def _fitting_block(tile: Tile, room: int) -> int:
    """The whole axis if there is room; otherwise a large block that leaves few lanes idle."""
    extent, whole = max(sizes.estimate(tile.extent), 1), covering_block(tile)
    if whole <= room:
        return int(whole)
    block = min(_power_below(room), max(power_above(extent), _SEGMENT))
    while block > 2 * _SEGMENT and 8 * (-extent % block) > extent:
        block //= 2
    return block


def covering_block(tile: Tile) -> float:
    """The block that is sure to cover the axis."""
    longest = interval(tile.extent).high
    return longest if math.isinf(longest) else power_above(int(longest))


def _tiled(nest: Nest, blocks: Mapping[Tile, int], dim: int) -> Nest:
    tiles = []
    for tile in nest.tiles:
        block = blocks.get(tile, 1)
        tiles.append(Tile(tile.index, tile.extent, block, dim if block > 1 else None))
        dim += block > 1
    return Nest(tuple(tiles), nest.coordinates)


def _rank(nest: Nest) -> int:
    return sum(tile.dim is not None for tile in nest.tiles)


def _points(tiles: Sequence[Tile]) -> int:
    return math.prod(max(sizes.estimate(tile.extent), 1) for tile in tiles)


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
