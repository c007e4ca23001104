"""Writes attention as one pass over the keys, with a softmax that is rescaled as it goes.

Queries lie along dimension 0. The keys lie along 1 for the scores and along 0 for the values.
"""

from __future__ import annotations

import math

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise, indices
from framefuse.backends.triton.attention.pattern import Attention, Skipping
from framefuse.backends.triton.products import SMALLEST_BLOCK, fitted
from framefuse.backends.triton.render import StageWriter
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.terms import Code
from framefuse.backends.triton.tiling import (
    Nest,
    ProductShape,
    Tile,
    Tiling,
    Tuning,
    covering_block,
)
from framefuse.graph.ops import OPS

_LOG2_E = math.log2(math.e)
_REGISTERS = 1 << 16  # of a multiprocessor
_FINEST_SCALE = 2.0**-12

# By itemsize, for heads up to 64 wide: queries, unused, keys, warps and pipeline stages.
_SHAPES = {
    2: ProductShape(128, 0, 64, 8, 3),
    4: ProductShape(32, 0, 64, 4, 2),
    8: ProductShape(32, 0, 32, 4, 2),
}


def attention_stage(kernel: Attention, tuning: Tuning) -> Stage:
    def whole(axis: ir.Axis) -> Tile:
        block = max(int(covering_block(Tile(axis.index, axis.extent))), SMALLEST_BLOCK)
        return Tile(axis.index, axis.extent, block, 1)

    def part(axis: ir.Axis, block: int, dim: int) -> Tile:
        return Tile(axis.index, axis.extent, fitted(block, Tile(axis.index, axis.extent)), dim)

    depth, columns = whole(kernel.depth), whole(kernel.columns)
    shape = tuning.product or _SHAPES[max(kernel.query.dtype.itemsize, kernel.value.dtype.itemsize)]
    width = max(depth.block, columns.block)
    if width > 128:
        shape = shape._replace(rows=64, inner=32, pipeline_stages=2)
    rows = part(kernel.rows, shape.rows, 0)
    batch = [Tile(a.index, a.extent) for a in kernel.axes if a not in (kernel.rows, kernel.columns)]
    loops = {
        (kernel.keys,): Nest((part(kernel.keys, shape.inner, 1),), {}),
        (kernel.depth,): Nest((depth,), {}),
    }
    warps = min(shape.warps, max(rows.block // SMALLEST_BLOCK, 4))
    # The heads of a batch take each block of rows together, so that no long block starts late.
    outer = Nest((*batch[:-1], rows, *batch[-1:], columns), {})
    # With two programs on a multiprocessor, one's softmax overlaps the other's products.
    registers = _REGISTERS // (2 * 32 * warps) if warps == 8 and width <= 64 else None
    tiling = Tiling(outer, loops, 2, warps, shape.pipeline_stages, most_registers=registers)  # type: ignore[arg-type]
    return Stage(kernel, tiling)


class AttentionWriter(StageWriter):
    def __init__(self, stage: Stage, library: str) -> None:
        super().__init__(stage, library)
        assert isinstance(stage.kernel, Attention)
        self._kernel = kernel = stage.kernel
        self._keys, self._depth_nest = (stage.tiling.loops[a,] for a in (kernel.keys, kernel.depth))
        self._rows, self._columns = (t for t in stage.tiling.outer.tiles if t.dim is not None)
        self._dtype = kernel.logits.dtype
        if kernel.skipping:
            self._risky |= indices.risky_terms(ir.walk_terms([kernel.skipping.unmasked]))

    def _kind(self) -> str:
        return "attention"

    def _program(self) -> str:
        """Backwards, since under a causal mask the last rows take the longest."""
        return f"{self._size(self._tiling.outer.steps - 1).text} - {super()._program()}"

    def _body(self) -> None:
        kernel, row = self._kernel, frozenset([self._rows])
        with self._inside(self._depth_nest, None):
            tiles = [self._rows, *self._depth_nest.tiles]
            self._line(f"query = {self._factor(kernel.query, tiles, self._depth_nest)}")
        self._line(f"peak = {self._spread(self._number(-math.inf), row)}")
        self._line(f"mass = {self._spread(self._number(0), row)}")
        zero = elementwise.constant(kernel.mixed.value.dtype.type(0))
        self._line(f"mixed = {self._spread(zero, [self._rows, self._columns])}")
        if kernel.skipping is None:
            self._visit(self._size(self._keys.steps).text, kernel.logits)
        else:
            self._visit_unmasked(kernel.skipping)
        self._finish()
        self._run([s for s in kernel.body if isinstance(s, ir.Store)], {})

    def _number(self, number: float) -> str:
        return elementwise.constant(self._dtype.type(number))

    def _visit_unmasked(self, skipping: Skipping) -> None:
        (tile,) = self._keys.tiles
        length, steps = (self._typed_size(n, ()).text for n in (tile.extent, tile.steps))
        first = self._over_rows("minimum", self._term(skipping.first).text)
        last = self._over_rows("maximum", self._term(skipping.last).text)
        clean = self._over_rows("minimum", self._term(skipping.clean).text)
        self._line(f"clean = tl.minimum({clean}, {length}) // {tile.block}")
        self._line(f"first = tl.minimum({first}, {length}) // {tile.block}")
        self._line(
            f"end = tl.maximum((tl.maximum({last}, -1) + {tile.block}) // {tile.block}, first)"
        )
        self._visit("0, clean", skipping.unmasked, is_ragged=False)
        self._visit("tl.maximum(first, clean), end", self._kernel.logits)
        is_sure = self._over_rows("minimum", f"peak > {self._term(skipping.floor).text}")
        rest = f"tl.where({is_sure} == 1, 0, {steps} - (end - first))"
        self._visit(rest, self._kernel.logits, "tl.where({0} < first, {0}, {0} + (end - first))")

    def _over_rows(self, name: str, text: str) -> str:
        """The least or greatest integer of the program's rows, as a scalar index."""
        reduce = ir.Reduce(OPS[name], ir.Constant(self._index_dtype.type(0)))
        text = f"({text}).to({elementwise.type_name(self._index_dtype)})"
        if mask := self._mask(frozenset([self._rows]), ()):
            neutral = elementwise.constant(ir.identity(reduce.combine, self._index_dtype))
            text = f"tl.where({mask.text}, {text}, {neutral})"
        flat = f"tl.reshape({self._spread(text, [self._rows])}, [{self._rows.block}])"
        return self._name(f"fold({flat}, 0, {self._combiner(reduce)}, keep_dims=False)")

    def _visit(
        self, steps: str, logits: ir.Term, block: str = "{0}", is_ragged: bool = True
    ) -> None:
        """Take in the blocks of keys whose numbers are `block` of each step."""
        kernel, keys, depth = self._kernel, self._keys, self._depth_nest.along(0)
        tiles, total = frozenset([self._rows, *keys.tiles]), kernel.scores.value.dtype
        logits, scale = _unscaled(logits) if kernel.is_half else (logits, 1.0)
        with self._stepping(steps) as step:
            number = self._name(block.format(step))
            with self._inside(keys, number):
                with self._inside(depth, None):
                    key = self._factor(kernel.key, [*depth.tiles, *keys.tiles], depth)
                scores = self._name(self._dot("query", key, "None", total))
                self._outcomes[kernel.scores, False] = Code(
                    scores, tiles | self._tiles - {self._columns}
                )
                text = self._term(logits).text
                if is_ragged and (mask := self._mask(frozenset(keys.tiles), ())):
                    text = f"tl.where({mask.text}, {text}, {self._number(-math.inf)})"
                self._line(f"logits = {text}")
            self._rescale(scale)
            down = keys.along(0)
            with self._inside(down, number):
                value = self._factor(kernel.value, [*down.tiles, self._columns], down)
            dtype = kernel.mixed.value.dtype
            weights = self._cast("weights", self._dtype, kernel.value.dtype)
            kept = f"mixed * {self._cast('fade', self._dtype, dtype)}"
            self._line(f"mixed = {self._dot(weights, value, kept, dtype)}")

    def _rescale(self, scale: float) -> None:
        """The new peak, the block's weights under it, and how much the earlier ones fade.

        `logits` is still to be multiplied by `scale`, which then costs nothing for each element.
        """
        kernel = self._kernel
        (top,) = self._fold(kernel.peak, ["logits"], self._keys)
        self._line(f"top = float_maximum(peak, {top} * {self._number(scale)})")
        self._line(f"shift = tl.where(top == {self._number(-math.inf)}, {self._number(0)}, top)")
        if kernel.is_half:
            slope = self._number(scale * _LOG2_E)
            self._line(f"weights = tl.exp2(tl.fma(logits, {slope}, shift * {-_LOG2_E}))")
            self._line(f"fade = tl.exp2((peak - shift) * {_LOG2_E})")
        else:
            self._line("weights = libdevice.exp(logits - shift)")
            self._line("fade = libdevice.exp(peak - shift)")
        (mass,) = self._fold(ir.Reduce(OPS["add"], kernel.logits), ["weights"], self._keys)
        self._line(f"mass = mass * fade + {mass}")
        self._line("peak = top")

    def _finish(self) -> None:
        kernel, rows = self._kernel, self._tiles - {self._columns}
        self._line("unset = peak - peak")  # NaN in a row that is wholly masked, as in the library
        self._outcomes[kernel.peak, False] = Code("peak", rows)
        if kernel.mass is not None:
            mass = self._cast("(mass + unset)", self._dtype, kernel.mass.value.dtype)
            self._outcomes[kernel.mass, False] = Code(self._name(mass), rows)
        dtype = kernel.mixed.value.dtype
        mixed = self._name(f"mixed + {self._cast('unset', self._dtype, dtype)}")
        for step in kernel.scaling:
            factor = self._cast(self._term(step.operands[1]).text, step.dtype, dtype)
            mixed = self._name(self._combined(step.op, mixed, factor, dtype))
        self._outcomes[kernel.mixed, False] = Code(mixed, self._tiles)


def _unscaled(term: ir.Term) -> tuple[ir.Term, float]:
    """The term as another times a positive constant."""
    if isinstance(term, ir.Compute) and term.op.name in ("multiply", "divide"):
        inner, factor = term.operands
        if term.op.name == "multiply" and isinstance(inner, ir.Constant):
            inner, factor = factor, inner
        if (
            isinstance(factor, ir.Constant)
            and _FINEST_SCALE < factor.value.item() < 1 / _FINEST_SCALE
        ):
            number = factor.value.item()
            return inner, number if term.op.name == "multiply" else 1 / number
    return term, 1.0
