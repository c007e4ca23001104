"""Matrix products as kernels: which ones are taken from the library, and how they are tiled.

The planner makes such a product a sum over one axis, fused with what comes before and after it.
Here its two factors are told apart, so that the renderer can use the GPU's matrix instructions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.backends.triton.tiling import (
    Nest,
    ProductShape,
    Tile,
    Tiling,
    Tuning,
    loops_of,
    merge_axes,
    power_above,
    sizes_of,
)
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node
from framefuse.graph.sizes import Symbol

SMALLEST_BLOCK = 16  # that `tl.dot` takes
_QUICK_WORK = 1 << 26  # multiplications that take less time than a call into the library
_THIN = {2: 128, 4: 64, 8: 32}  # by itemsize: with a side no longer, memory sets the pace
_SMALL_RESULT = 64 * 64  # so the long inner axis has to be split
_NARROW = 32  # a side this short goes on the right, where the matrix instructions allow it

_SHAPES = {
    2: ProductShape(128, 128, 64, 8, 3),
    4: ProductShape(64, 64, 32, 4, 3),
    8: ProductShape(64, 32, 16, 4, 3),
}


def is_quick(matmul: Node) -> bool:
    extents = (*getattr(matmul.result.type, "shape", ()), matmul.args[0].type.shape[-1])
    return math.prod(map(sizes.estimate, extents)) <= _QUICK_WORK


def beats_library(matmul: Node) -> bool:
    """Whether our own kernel should do it: cuBLAS wins only when arithmetic dominates."""
    left, right = (operand.type for operand in matmul.args)
    rows = math.prod(map(sizes.estimate, left.shape[-2 if right.ndim > 2 else 0 : -1]))
    columns = sizes.estimate(right.shape[-1]) if right.ndim > 1 else 1
    inner = sizes.estimate(left.shape[-1])
    thin = _THIN[left.dtype.itemsize] if left.dtype.kind == "f" else 1
    is_small = is_quick(matmul) or (thin > 1 and rows * columns <= _SMALL_RESULT)
    return is_small or min(rows, columns, inner) <= thin


def factors_of(reduce: ir.Statement) -> tuple[ir.Term, ir.Term] | None:
    """The operands of a float matrix product. Products of float16 are exact in float32."""
    if not isinstance(reduce, ir.Reduce) or reduce.where is not None:
        return None
    value = reduce.value
    if not isinstance(value, ir.Compute) or value.op is not PRODUCT or value.dtype.kind != "f":
        return None
    if reduce.combine.name != "add":
        return None
    narrow = [term.operands[0] for term in value.operands if _is_widened_half(term)]
    left, right = narrow if len(narrow) == 2 else value.operands
    return left, right


def _is_widened_half(term: ir.Term) -> bool:
    is_cast = isinstance(term, ir.Compute) and term.op is ops.CAST
    return is_cast and term.operands[0].dtype == np.float16


def tile_product(kernel: ir.Kernel, tuning: Tuning, serial: Sequence[Symbol] = ()) -> Tiling | None:
    """Rows along dimension 0 and columns along 1, if the kernel's one loop is matrix products."""
    loops = loops_of(kernel)
    if len(loops) != 1 or len(loops[0].axes) != 1 or loops[0].ordered:
        return None
    (loop,) = loops
    factors = {s: pair for s in loop.body if isinstance(s, ir.Reduce) and (pair := factors_of(s))}
    if len(factors) < len(loop.body):
        return None
    outer = merge_axes(kernel.axes, sizes_of(kernel), apart=serial)
    lefts, rights = zip(*factors.values())
    rows, columns = own_tile(outer, lefts, rights), own_tile(outer, rights, lefts)
    if rows is None or columns is None:
        return None
    if _length(rows) <= _NARROW < _length(columns):
        rows, columns = columns, rows
        factors = {reduce: (right, left) for reduce, (left, right) in factors.items()}
    inner = Tile(loop.axes[0].index, loop.axes[0].extent)
    itemsize = max(left.dtype.itemsize for left, _ in factors.values())
    others = math.prod(_length(tile) for tile in outer.tiles if tile not in (rows, columns))
    shape = _shape(itemsize, len(factors), rows, columns, inner, others, tuning)
    placed = {rows: (shape.rows, 0), columns: (shape.columns, 1)}
    tiles = tuple(Tile(t.index, t.extent, *placed.get(t, (1, None))) for t in outer.tiles)
    steps = Nest((attrs.evolve(inner, block=shape.inner, dim=1),), {})
    nest = Nest(tiles, outer.coordinates)
    return Tiling(nest, {loop.axes: steps}, 2, shape.warps, shape.pipeline_stages, factors)


def own_tile(nest: Nest, terms: Sequence[ir.Term], others: Sequence[ir.Term]) -> Tile | None:
    """The longest tile that the terms vary with and the others do not."""

    def symbols(group: Sequence[ir.Term]) -> frozenset[Symbol]:
        used = (nest.coordinates.get(symbol, symbol) for term in group for symbol in term.symbols)
        return frozenset().union(*map(sizes.symbols, used))

    own = symbols(terms) - symbols(others)
    return max((t for t in reversed(nest.tiles) if t.index in own), key=_length, default=None)


def _shape(
    itemsize: int, count: int, rows: Tile, columns: Tile, inner: Tile, batch: int, tuning: Tuning
) -> ProductShape:
    """The usual shape for `count` products at once, cut down until the GPU has enough programs."""
    shape = tuning.product or _SHAPES[itemsize]
    height, width = fitted(shape.rows, rows), fitted(shape.columns, columns)
    if tuning.product:
        return shape._replace(rows=height, columns=width, inner=fitted(shape.inner, inner))

    def is_too_large() -> bool:
        programs = batch * -(-_length(rows) // height) * -(-_length(columns) // width)
        is_short = _length(inner) < 32 * shape.inner  # else the inner axis can be split
        has_idle = programs < tuning.multiprocessors and (is_short or height > 64)
        return has_idle or count * height * width > shape.rows * shape.columns

    while max(height, width) > 2 * SMALLEST_BLOCK and is_too_large():
        height, width = (height // 2, width) if height > width else (height, width // 2)
    is_thin = itemsize == 2 and width <= _NARROW and count == 1  # so it streams the left factor
    depth = fitted(shape.inner * (4 if is_thin else 1), inner)
    warps = shape.warps if height * width == shape.rows * shape.columns else 4
    return ProductShape(height, width, depth, warps, shape.pipeline_stages if count <= 2 else 1)


def fitted(block: int, tile: Tile) -> int:
    return max(min(block, power_above(_length(tile))), SMALLEST_BLOCK)


def _length(tile: Tile) -> int:
    return max(sizes.estimate(tile.extent), 1)
