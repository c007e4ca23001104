"""Writes the gradients of attention, which compute the weights again from a few numbers a row.

One kernel holds queries and visits keys, and the other holds keys and visits queries. So no two
programs add to one element of the three gradients, which are the same on every run.
"""

from __future__ import annotations

from typing import NamedTuple

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.blocks import LOG2_E, BlockWriter, Shape, Shapes, stage_of
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.softmax import unscaled
from framefuse.backends.triton.render import store_text
from framefuse.backends.triton.tiling import Nest, Tile, Tuning
from framefuse.graph.ops import OPS

_WIDE: Shapes = {
    (2, 512): Shape(64, 32, 8, 2),
    (4, 256): Shape(32, 32, 4, 2),
    (4, 512): Shape(32, 16, 4, 2),
    (8, 512): Shape(32, 16, 4, 2),
}
QUERY_SHAPES: Shapes = {
    (2, 128): Shape(64, 64, 4, 3),
    (2, 256): Shape(128, 64, 8, 3),
    **_WIDE,
}
KEY_SHAPES: Shapes = {
    (2, 128): Shape(64, 64, 4, 3),
    (2, 256): Shape(128, 64, 8, 3),
    **_WIDE,
}


class Saved(NamedTuple):
    """For each row, from the forward pass. A weight is `exp(logit - shift + spread)`.

    `offset` is `spread - shift`, which is too coarse where a mask has made `shift` huge. For
    weights of 16 bits, it and `spread` are logarithms to base 2.
    """

    shift: ir.Term
    spread: ir.Term
    offset: ir.Term
    is_sure: ir.Term  # 1 or 0: as in `Skipping`


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class Gradient(Attention):
    """Its stores use the reductions in `sums`.

    upstream: the gradient of the result.
    mean: for each row, that of the weights' gradients under the weights.
    pull: stands for the gradient of the logits in `slopes`, which are that of the scores where no
        place is masked, and anywhere.
    """

    upstream: ir.Term
    mean: ir.Term
    saved: Saved
    pull: ir.Reduce
    slopes: tuple[ir.Term, ir.Term]
    sums: tuple[ir.Reduce, ...]


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class QueryGradient(Gradient):
    """Sums and stores: the products of `result` and `upstream`, for `mean`; then the gradient.

    Any further stores add the gradients of parts of the logits to arrays, in no fixed order.
    """

    result: ir.Term


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class KeyGradient(Gradient):
    """Sums and stores: the gradients of the keys, and of the values."""


class _GradientWriter(BlockWriter):
    _kernel: Gradient

    def __init__(
        self, kernel: Gradient, own: ir.Axis, shapes: Shapes, tuning: Tuning, library: str
    ) -> None:
        super().__init__(stage_of(kernel, own, shapes, tuning), library)
        self._stores = [s for s in kernel.body if isinstance(s, ir.Store)]
        # A factor that all the slopes share is applied once, at the end.
        slopes, (self._scale, other) = zip(*map(unscaled, kernel.slopes))
        if self._scale != other:
            slopes, self._scale = kernel.slopes, 1.0
        self._slopes = slopes

    def _operands(self, tile: Tile, narrow: ir.Term, wide: ir.Term) -> tuple[str, str]:
        """Blocks of something as wide as the queries, and of something as wide as the values."""
        with self._along(self._heads, 1) as depth:
            first = self._block(narrow, tile, depth)
        with self._along(self._columns, 1) as columns:
            return first, self._block(wide, tile, columns)

    def _weigh(
        self, number: str, held: tuple[str, str], visited: tuple[str, str], is_masked: bool
    ) -> tuple[str, str]:
        """The weights of a block and the gradient of its scores, as operands of products."""
        kernel = self._kernel
        scores, pulled = (
            self._name(self._dot(left, f"tl.trans({right})", "None", self._total))
            for left, right in zip(held, visited)
        )
        with self._along(self._visited, 1, number) as tile:
            self._set(kernel.scores, scores, tile)
            weights = self._weights(self._logits(is_masked))
            weights = self._name(self._bounded(weights, tile, 0) if is_masked else weights)
            self._set(kernel.pull, f"{weights} * ({pulled} - {self._term(kernel.mean).text})", tile)
            slopes = self._term(self._slopes[is_masked]).text
            slopes = self._bounded(slopes, tile, 0) if is_masked else slopes
            for store in self._stores[2:]:
                self._add(store, tile)
        return self._narrowed(weights, kernel.value), self._narrowed(slopes, kernel.query)

    def _add(self, store: ir.Store, visited: Tile) -> None:
        """The block is first summed along the tiles that the element does not vary with."""
        address, tiles = self._address(store.array, store.offset, ()), [self._own, visited]
        share = self._spread(self._term(store.value).text, tiles)
        share = self._name(self._bounded(self._bounded(share, visited, 0), self._own, 0))
        summed = Nest(tuple(tile for tile in tiles if tile not in address.tiles), {})
        (share,) = self._fold(ir.Reduce(OPS["add"], store.value), [share], summed)
        mask = self._mask(address.tiles, ())
        pointer = self._spread(address.text, address.tiles)
        self._line(store_text(store, [pointer, share, *([mask.text] if mask else [])]))

    def _weights(self, logits: ir.Term) -> str:
        saved, is_half = self._kernel.saved, self._kernel.is_half
        scores, scale = unscaled(logits)
        if is_half and isinstance(scores, ir.Total):
            factors = f"{self._term(scores).text}, {self._number(scale * LOG2_E)}"
            return f"quick_exp2(tl.fma({factors}, {self._term(saved.offset).text}))"
        shifted = f"{self._term(logits).text} - {self._term(saved.shift).text}"
        spread = self._term(saved.spread).text
        if is_half:
            return f"quick_exp2(tl.fma({shifted}, {self._number(LOG2_E)}, {spread}))"
        return f"libdevice.exp({shifted} + {spread})"

    def _store_scaled(self, position: int, total: str) -> None:
        with self._along(self._heads, 1) as depth:
            self._set(self._kernel.sums[position], f"{total} * {self._number(self._scale)}", depth)
            self._put(self._stores[position], depth)


class QueryGradientWriter(_GradientWriter):
    _kernel: QueryGradient

    def __init__(self, kernel: QueryGradient, tuning: Tuning, library: str) -> None:
        super().__init__(kernel, kernel.rows, QUERY_SHAPES, tuning, library)

    def _kind(self) -> str:
        return "attention_query_gradient"

    def _program(self) -> str:
        """Backwards, since under a causal mask the last rows take the longest."""
        return f"{self._size(self._tiling.outer.steps - 1).text} - {super()._program()}"

    def _body(self) -> None:
        kernel = self._kernel
        self._mine = self._operands(self._own, kernel.query, kernel.upstream)
        with self._along(self._columns, 1) as columns:
            result = self._block(kernel.result, self._own, columns)
        total = self._name(f"{result}.to(tl.{self._total}) * {self._mine[1]}.to(tl.{self._total})")
        (total,) = self._fold(ir.Reduce(OPS["add"], kernel.mean), [total], self._columns)
        self._set(kernel.sums[0], total)
        self._put(self._stores[0])
        for term in kernel.saved:
            self._term(term)
        self._line(f"queries = {self._zeros([self._own, *self._heads.tiles], self._total)}")
        self._visit_all()
        self._store_scaled(1, "queries")

    def _take(self, number: str, is_masked: bool) -> None:
        with self._along(self._visited, 0, number) as keys:
            visited = self._operands(keys, self._kernel.key, self._kernel.value)
        _, slopes = self._weigh(number, self._mine, visited, is_masked)
        self._line(f"queries = {self._dot(slopes, visited[0], 'queries', self._total)}")


class KeyGradientWriter(_GradientWriter):
    def __init__(self, kernel: KeyGradient, tuning: Tuning, library: str) -> None:
        super().__init__(kernel, kernel.keys, KEY_SHAPES, tuning, library)

    def _kind(self) -> str:
        return "attention_key_gradient"

    def _body(self) -> None:
        kernel = self._kernel
        self._mine = self._operands(self._own, kernel.key, kernel.value)
        self._line(f"keys = {self._zeros([self._own, *self._heads.tiles], self._total)}")
        self._line(f"values = {self._zeros([self._own, *self._columns.tiles], self._total)}")
        self._visit_all()
        self._store_scaled(0, "keys")
        with self._along(self._columns, 1) as columns:
            self._set(kernel.sums[1], "values", columns)
            self._put(self._stores[1], columns)

    def _take(self, number: str, is_masked: bool) -> None:
        with self._along(self._visited, 0, number) as rows:
            visited = self._operands(rows, self._kernel.query, self._kernel.upstream)
        weights, slopes = self._weigh(number, self._mine, visited, is_masked)
        self._line(f"values = {self._dot(weights, visited[1], 'values', self._total)}")
        self._line(f"keys = {self._dot(slopes, visited[0], 'keys', self._total)}")
