"""Writes attention as one pass over the keys, with a softmax that is rescaled as it goes."""

from __future__ import annotations

import math

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.blocks import LOG2_E, BlockWriter, Shape, Shapes, stage_of
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.softmax import unscaled
from framefuse.backends.triton.tiling import Nest, Tile, Tuning
from framefuse.graph import sizes
from framefuse.graph.ops import OPS

SHAPES: Shapes = {
    (2, 128): Shape(128, 64, 8, 3, 128),
    (2, 256): Shape(128, 64, 8, 3),
    (2, 512): Shape(64, 32, 4, 2),
    (4, 256): Shape(32, 64, 4, 2),
    (4, 512): Shape(32, 32, 4, 2),
    (8, 512): Shape(32, 32, 4, 2),
}


class AttentionWriter(BlockWriter):
    """A head that is wider than a block is taken in parts: a program for each part of the values,
    and a loop over those of the queries and keys."""

    def __init__(self, kernel: Attention, tuning: Tuning, library: str) -> None:
        stage = stage_of(kernel, kernel.rows, SHAPES, tuning, splits_columns=True)
        super().__init__(stage, library)
        self._query: str | None = None  # if one block holds it

    def _kind(self) -> str:
        return "attention"

    def _program(self) -> str:
        """Backwards, since under a causal mask the last rows take the longest."""
        return f"{self._size(self._tiling.outer.steps - 1).text} - {super()._program()}"

    def _body(self) -> None:
        (depth,) = self._heads.tiles
        is_narrow = sizes.at_most(depth.extent, depth.block).truth()
        if is_narrow is not None:
            self._attend(is_narrow)
            return
        for is_narrow in (True, False):
            self._line(
                f"if {self._size(depth.extent).text} <= {depth.block}:" * is_narrow or "else:"
            )
            self._depth += 1
            with self._inside(Nest((), {}), "0"):
                self._attend(is_narrow)
            self._depth -= 1

    def _attend(self, is_narrow: bool) -> None:
        kernel, (columns,) = self._kernel, self._columns.tiles
        self._query = self._queries(None) if is_narrow else None
        self._line(f"peak = {self._spread(self._number(-math.inf), [self._own])}")
        self._line(f"mass = {self._zeros([self._own], self._dtype)}")
        self._line(f"mixed = {self._zeros([self._own, columns], self._total)}")
        self._visit_all()
        self._finish()
        stores = [s for s in kernel.body if isinstance(s, ir.Store)]
        by_row = [store for store in stores if columns.index not in sizes.symbols(store.offset)]
        for store in by_row if columns.extent != 1 else ():
            self._put(store)
            stores.remove(store)
        self._run(stores, {})

    def _queries(self, part: str | None) -> str:
        with self._along(self._heads, 1, part) as depth:
            return self._block(self._kernel.query, self._own, depth)

    def _scores(self, keys: Tile) -> str:
        kernel, dtype = self._kernel, self._kernel.scores.value.dtype
        scores = self._name(self._zeros([self._own, keys], dtype))
        with self._stepping(None if self._query else self._size(self._heads.steps).text) as part:
            query = self._query or self._queries(part)
            with self._along(self._heads, 0, part) as depth:
                key = self._block(kernel.key, depth, keys)
            self._line(f"{scores} = {self._dot(query, key, scores, dtype)}")
        return scores

    def _take(self, number: str, is_masked: bool) -> None:
        kernel, logits = self._kernel, self._logits(is_masked)
        scores, scale = unscaled(logits)
        is_plain = kernel.is_half and isinstance(scores, ir.Total)
        with self._along(self._visited, 1, number) as keys:
            self._set(kernel.scores, self._scores(keys), keys)
            text = self._term(scores if is_plain else logits).text
            self._line(f"logits = {self._bounded(text, keys, -math.inf) if is_masked else text}")
        self._rescale(scale if is_plain else None)
        with self._along(self._visited, 0, number) as keys:
            value = self._block(kernel.value, keys, *self._columns.tiles)
        weights = self._narrowed("weights", kernel.value)
        kept = f"mixed * {self._cast('fade', self._dtype, self._total)}"
        self._line(f"mixed = {self._dot(weights, value, kept, self._total)}")

    def _rescale(self, scale: float | None) -> None:
        """The new peak, the block's weights under it, and how much the earlier ones fade.

        With a `scale`, `logits` is still to be multiplied by it, which then costs nothing for each
        element. That rounds the peak, so it will not do where a mask may have made that huge.
        """
        kernel = self._kernel
        (top,) = self._fold(kernel.peak, ["logits"], self._visited)
        self._line(f"top = float_maximum(peak, {top} * {self._number(scale or 1)})")
        self._line(f"shift = tl.where(top == {self._number(-math.inf)}, {self._number(0)}, top)")
        rate = kernel.rate * (LOG2_E if kernel.is_half else 1)
        exp = "quick_exp2" if kernel.is_half else "libdevice.exp"
        exp += "({})" if rate == 1 else f"(({{}}) * {self._number(rate)})"
        if scale:
            slope, drop = self._number(scale * rate), self._number(-rate)
            self._line(f"weights = quick_exp2(tl.fma(logits, {slope}, shift * {drop}))")
        else:
            self._line(f"weights = {exp.format('logits - shift')}")
        self._line(f"fade = {exp.format('peak - shift')}")
        (mass,) = self._fold(ir.Reduce(OPS["add"], kernel.logits), ["weights"], self._visited)
        self._line(f"mass = mass * fade + {mass}")
        self._line("peak = top")

    def _finish(self) -> None:
        kernel = self._kernel
        self._set(kernel.peak, "peak")
        self._set(kernel.mass, "mass")
        self._set(kernel.mixed, "mixed", *self._columns.tiles)
