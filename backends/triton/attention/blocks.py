"""What the forward and backward kernels share: their tiles, their products, and the blocks skipped.

A program holds a block of one axis, its own, along dimension 0. It visits the blocks of the other
axis, which lies along dimension 1 in the scores.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise, indices
from framefuse.backends.triton.attention.inlining import has_total
from framefuse.backends.triton.attention.pattern import Attention, Skipping
from framefuse.backends.triton.products import SMALLEST_BLOCK, fitted
from framefuse.backends.triton.render import StageWriter
from framefuse.backends.triton.source import function_text
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.terms import Code, Guard
from framefuse.backends.triton.tiling import (
    Nest,
    Tile,
    Tiling,
    Tuning,
    covering_block,
    power_above,
)
from framefuse.graph import ops, sizes
from framefuse.graph.ops import OPS

LOG2_E = math.log2(math.e)
_WIDEST_BYTES = 512  # of a head that one block holds
_FEW_BLOCKS = 8  # for which a second loop, with no ragged end, is not worth compiling


class Shape(NamedTuple):
    """`registers`: for each thread, so that one program's softmax overlaps another's products."""

    own: int
    visited: int
    warps: int
    pipeline_stages: int
    registers: int | None = None


Shapes = Mapping[tuple[int, int], Shape]  # by the itemsize, and the most bytes in a head


def is_bfloat16(term: ir.Term) -> bool:
    return isinstance(term, ir.Compute) and term.op is ops.FROM_BFLOAT16


def itemsize_of(term: ir.Term) -> int:
    return 2 if is_bfloat16(term) else term.dtype.itemsize


def widest_head(itemsize: int) -> int:
    return _WIDEST_BYTES // itemsize


def pinned(size: sizes.Size) -> sizes.Size:
    """With constants for the symbols that guards have left only one value."""
    known = (s for s in sizes.symbols(size) if s.hint is not None and s.lower == s.upper == s.hint)
    return sizes.substitute(size, {symbol: symbol.lower or 0 for symbol in known})


def head_block(width: sizes.Size, itemsize: int) -> int:
    """It covers the head if that is not too wide, and no wider than it was when compiled."""
    covering = covering_block(Tile(sizes.AXES[0], width))
    block = power_above(sizes.estimate(width)) if math.isinf(covering) else int(covering)
    return max(min(block, widest_head(itemsize)), SMALLEST_BLOCK)


def stage_of(
    kernel: Attention,
    own: ir.Axis,
    shapes: Shapes,
    tuning: Tuning,
    *,
    splits_columns: bool = False,
) -> Stage:
    other = kernel.keys if own is kernel.rows else kernel.rows
    itemsize = max(itemsize_of(kernel.query), itemsize_of(kernel.value))
    depth, columns = (
        Tile(axis.index, pinned(axis.extent), head_block(axis.extent, itemsize), 1)
        for axis in (kernel.depth, kernel.columns)
    )
    width = max(depth.block, columns.block) * itemsize
    fitting = (
        shape for (size, most), shape in shapes.items() if size == itemsize and width <= most
    )
    shape = next(fitting)
    held, visited = (
        Tile(axis.index, axis.extent, fitted(block, Tile(axis.index, axis.extent)), dim)
        for dim, (axis, block) in enumerate([(own, shape.own), (other, shape.visited)])
    )
    loops = {(other,): visited, (kernel.depth,): depth, (kernel.columns,): columns}
    nests = {axes: Nest((tile,), {}) for axes, tile in loops.items()}
    # The heads of a batch take each block together, so that no long block starts late.
    batch = [Tile(axis.index, axis.extent) for axis in kernel.batch]
    outer = Nest((*batch[:-1], held, *batch[-1:], *[columns] * splits_columns), {})
    warps = min(shape.warps, max(held.block // SMALLEST_BLOCK, 4))

    loads = (term for term in ir.walk_terms([kernel.logits]) if isinstance(term, ir.Load))
    biases = sum(x.dtype.itemsize for x in loads if x.symbols >= {own.index, other.index})
    heads = (depth.block + columns.block) * itemsize
    room = tuning.shared_bytes - held.block * (heads + visited.block * 4)
    depth_ahead = room // (visited.block * (heads + held.block * biases))
    stages = max(min(shape.pipeline_stages, depth_ahead), 1)
    registers = shape.registers if warps == shape.warps and not biases else None
    return Stage(kernel, Tiling(outer, nests, 2, warps, stages, most_registers=registers))  # type: ignore[arg-type]


class BlockWriter(StageWriter):
    """Subclasses write `_body`, and `_take` for one block of the other axis."""

    def __init__(self, stage: Stage, library: str) -> None:
        super().__init__(stage, library)
        assert isinstance(stage.kernel, Attention)
        self.stage = stage
        self._kernel = kernel = stage.kernel
        self._visited, self._heads, self._columns = stage.tiling.loops.values()
        self._own = next(tile for tile in stage.tiling.outer.tiles if tile.dim == 0)
        self._dtype, self._total = kernel.logits.dtype, kernel.mixed.value.dtype
        self._is_inside = False  # the block that is visited ends before its axis does
        if kernel.skipping:
            self._risky |= indices.risky_terms(ir.walk_terms([kernel.skipping.unmasked]))

    def _take(self, number: str, is_masked: bool) -> None:
        """Unless `is_masked`, the block has no masked place and no ragged end."""
        raise NotImplementedError

    def _logits(self, is_masked: bool) -> ir.Term:
        skipping = self._kernel.skipping
        return skipping.unmasked if skipping and not is_masked else self._kernel.logits

    def _number(self, number: float) -> str:
        return elementwise.constant(self._dtype.type(number))

    def _zeros(self, tiles: Sequence[Tile], dtype: np.dtype[np.generic]) -> str:
        return self._spread(elementwise.constant(dtype.type(0)), tiles)

    # Blocks

    @contextlib.contextmanager
    def _along(self, nest: Nest, dim: int, number: str | None = None) -> Iterator[Tile]:
        laid = nest.along(dim)
        with self._inside(laid, number):
            yield laid.tiles[0]

    def _block(self, term: ir.Term, *tiles: Tile) -> str:
        """An operand of a product, which is zero past the ends of the tiles.

        A plain load is left as one, so that it goes straight to the matrix instructions.
        """
        load = term.operands[0] if is_bfloat16(term) else term
        if not isinstance(load, ir.Load):
            text = self._factor(term, tiles, Nest(tiles, {}))
            return self._name(f"{text}.to(tl.bfloat16)" if is_bfloat16(term) else text)
        pointer = self._parameter(load.array, "a")
        pointer += ".to(tl.pointer_type(tl.bfloat16))" * is_bfloat16(term)
        address = self._spread(f"{pointer} + {self._typed_size(load.offset, ()).text}", tiles)
        mask = self._mask(frozenset(tiles), ())
        return self._name(
            f"tl.load({address}, {mask.text}, 0.0)" if mask else f"tl.load({address})"
        )

    def _size(self, size: sizes.Size, guard: Guard = ()) -> Code:
        return super()._size(pinned(size), guard)

    def _place(self, tile: Tile, scope: Any, number: str | None) -> None:
        super()._place(tile, scope, number)
        if self._is_inside and tile.index is self._visited.tiles[0].index:
            scope.bounds.pop(tile, None)
        if tile.dim is not None:
            lanes = f"tl.arange(0, {tile.block}).to({elementwise.type_name(self._index_dtype)})"
            start = f"{number} * {tile.block} + " if number else ""
            self._line(f"{scope.indices[tile.index].text}_flat = {start}{lanes}")

    def _load(self, load: ir.Load, guard: Guard) -> Code:
        """One row or column is loaded as a vector, which the threads then share."""
        if guard or load.operands:
            return super()._load(load, guard)
        address = self._address(load.array, load.offset, ())
        tiles = [tile for tile in address.tiles if tile.dim is not None]
        if len(tiles) != 1:
            return super()._load(load, guard)
        (tile,), index = tiles, self._symbol(tiles[0].index, ()).text
        arguments = re.sub(rf"\b{index}\b", f"{index}_flat", address.text)
        if self._mask(frozenset(tiles), ()):
            arguments += f", {index}_flat < {self._size(tile.extent).text}"
        text = f"tl.load({arguments})[{'None, :' if tile.dim else ':, None'}]"
        return self._derive(text + " != 0" * (load.dtype == ir.BOOL), address)

    def _narrowed(self, text: str, like: ir.Term) -> str:
        if is_bfloat16(like):
            return f"{text}.to(tl.bfloat16)"
        text = self._cast(text, self._dtype, like.dtype)
        return f"opaque({text})" if like.dtype == np.float64 else text

    def _dot(self, left: str, right: str, total: str, dtype: np.dtype[np.generic]) -> str:
        if not is_bfloat16(self._kernel.query):
            return super()._dot(left, right, total, dtype)
        lines = [
            "if not COMPILED:  # the interpreter has no arithmetic on bfloat16",
            "    a, b = a.to(tl.float32), b.to(tl.float32)",
            "return tl.dot(a, b, total)",
        ]
        self._helpers["multiply"] = function_text("multiply", ("a", "b", "total"), lines)
        return f"multiply({left}, {right}, {total})"

    def _set(self, reduce: ir.Reduce, text: str, *tiles: Tile) -> None:
        """Give a reduction's outcome, for the program's own block and these tiles."""
        own = (tile for tile in self._tiling.outer.tiles if tile.dim != 1)
        self._outcomes[reduce, False] = Code(self._name(text), frozenset([*own, *tiles]))

    def _put(self, store: ir.Store, *tiles: Tile) -> None:
        """A store over the program's own block and these tiles."""
        tiles = (self._own, *tiles)
        address = self._spread(self._address(store.array, store.offset, ()).text, tiles)
        value, mask = self._term(store.value).text, self._mask(frozenset(tiles), ())
        self._line(f"tl.store({address}, {value}{f', {mask.text}' if mask else ''})")

    def _bounded(self, text: str, tile: Tile, otherwise: float) -> str:
        mask = self._mask(frozenset([tile]), ())
        return f"tl.where({mask.text}, {text}, {self._number(otherwise)})" if mask else text

    # The blocks that are visited

    def _visit_all(self) -> None:
        (tile,), skipping = self._visited.tiles, self._kernel.skipping
        self._hoist_from(self._kernel.logits)
        steps = self._typed_size(tile.steps, ()).text
        if skipping is None:
            if tile.is_ragged and sizes.estimate(tile.steps) > _FEW_BLOCKS:
                whole = self._size(tile.extent // tile.block).text
                self._visit(whole, is_masked=False)
                self._visit(f"{whole}, {self._size(tile.steps).text}")
            else:
                self._visit(self._size(tile.steps).text)
            return
        self._find_ranges(skipping)
        if not has_total(skipping.is_sure):
            is_sure = self._over_own("minimum", skipping.is_sure)
            self._line(f"first = tl.where({is_sure} == 1, first, 0)")
            self._line(f"end = tl.where({is_sure} == 1, end, {steps})")
        self._visit("start, stop", is_masked=False)
        self._visit("first, end - (stop - start)", ("start", "stop"))
        if has_total(skipping.is_sure):
            self._set(self._kernel.peak, "peak")
            with self._inside(Nest((), {}), "0"):  # the peak may yet change
                is_sure = self._over_own("minimum", skipping.is_sure)
            self._visit(f"tl.where({is_sure} == 1, 0, {steps} - (end - first))", ("first", "end"))

    def _hoist_from(self, logits: ir.Term) -> None:
        terms, (tile,) = ir.walk_terms([logits]), self._visited.tiles
        is_guarded = any(isinstance(term, ir.Select) for term in terms)
        for term in terms:
            if tile.index not in term.symbols and not (is_guarded and term in self._risky):
                self._term(term)

    def _find_ranges(self, skipping: Skipping) -> None:
        """Blocks `first` to `end` are needed, and those from `start` to `stop` have no mask."""
        (tile,) = self._visited.tiles
        length, block = self._typed_size(tile.extent, ()).text, tile.block
        first, solid = map(self._over_own, ("minimum", "maximum"), (skipping.first, skipping.solid))
        soonest, last = (self._over_own(name, skipping.last) for name in ("minimum", "maximum"))
        self._line(f"first = tl.minimum({first}, {length}) // {block}")
        self._line(f"end = tl.maximum((tl.maximum({last}, -1) + {block}) // {block}, first)")
        self._line(f"start = tl.minimum(({solid} + {block - 1}) // {block}, end)")
        self._line(f"stop = tl.maximum((tl.maximum({soonest}, -1) + 1) // {block}, start)")

    def _over_own(self, name: str, term: ir.Term) -> str:
        """The least or greatest integer of the program's own block, as a scalar index."""
        reduce = ir.Reduce(OPS[name], ir.Constant(self._index_dtype.type(0)))
        text = f"{self._term(term).text}.to({elementwise.type_name(self._index_dtype)})"
        if mask := self._mask(frozenset([self._own]), ()):
            neutral = elementwise.constant(ir.identity(reduce.combine, self._index_dtype))
            text = f"tl.where({mask.text}, {text}, {neutral})"
        flat = f"tl.reshape({self._spread(text, [self._own])}, [{self._own.block}])"
        return self._name(f"fold({flat}, 0, {self._combiner(reduce)}, keep_dims=False)")

    def _visit(
        self, steps: str, gap: tuple[str, str] | None = None, is_masked: bool = True
    ) -> None:
        """Take in a range of blocks, which jumps from one end of the `gap` to the other."""
        self._is_inside = not is_masked
        with self._stepping(steps) as step:
            jumped = gap and f"tl.where({step} < {gap[0]}, {step}, {step} + ({gap[1]} - {gap[0]}))"
            self._take(self._name(str(jumped or step)), is_masked)
        self._is_inside = False
