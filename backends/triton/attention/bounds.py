"""Bounds on the parts of the logits, from small kernels that run before attention.

A bound does not vary with the keys. It is computed by the term's own operations, whose rounding
keeps order, and is NaN or infinite wherever the term may be.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.attention.inlining import has_total
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.softmax import name_of
from framefuse.graph import ops
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS


def is_conversion(term: ir.Term) -> bool:
    """Between kinds of float."""
    if not isinstance(term, ir.Compute):
        return False
    is_cast = term.op is ops.CAST and term.operands[0].dtype.kind == term.dtype.kind == "f"
    return is_cast or term.op in (ops.TO_BFLOAT16, ops.FROM_BFLOAT16)


class Bounds:
    """Collects `kernels` to run first, whose outputs are still to be allocated."""

    def __init__(self, attention: Attention, terms: Terms) -> None:
        self._attention, self._terms = attention, terms
        self.kernels: list[ir.Kernel] = []
        self._greatest: dict[ir.Term, ir.Term] = {}

    def _compute(self, name: str, *operands: ir.Term) -> ir.Term:
        return self._terms.compute(OPS[name], operands, operands[-1].dtype)

    def _like(self, term: ir.Term, *operands: ir.Term) -> ir.Term:
        assert isinstance(term, ir.Compute)
        return self._terms.compute(term.op, operands, term.dtype)

    def _is_steady(self, term: ir.Term) -> bool:
        return self._attention.keys.index not in term.symbols and not has_total(term)

    def upper(self, term: ir.Term) -> ir.Term | None:
        name = name_of(term)
        if self._is_steady(term):
            return term
        if name in ("add", "where") or (name == "cast" and is_conversion(term)):
            parts = [*filter(None, map(self.upper, term.operands[name == "where" :]))]
            if len(parts) != len(term.operands) - (name == "where"):
                return None
            return self._compute("maximum", *parts) if name == "where" else self._like(term, *parts)
        if name == "subtract":
            return self.upper(self._as_sum(term))
        if has_total(term) or self._is_outer_product(term):
            return self.magnitude(term)
        return self.greatest(term)

    def _as_sum(self, difference: ir.Term) -> ir.Term:
        left, right = difference.operands
        return self._compute("add", left, self._compute("negative", right))

    def _is_outer_product(self, term: ir.Term) -> bool:
        """As ALiBi is, whose factors have far fewer elements than it has."""
        return name_of(term) == "multiply" and all(x.symbols < term.symbols for x in term.operands)

    def magnitude(self, term: ir.Term) -> ir.Term | None:
        attention, name = self._attention, name_of(term)
        if self._is_steady(term):
            return self._compute("absolute", term)
        if isinstance(term, ir.Total):  # twice the exact bound leaves room for rounding
            factors = self.largest(attention.query), self.largest(attention.key)
            count = self._terms.index(2 * attention.depth.extent)
            query, key, count = (self._terms.cast(x, term.dtype) for x in (*factors, count))
            return self._compute("multiply", self._compute("multiply", query, key), count)
        if not has_total(term) and not self._is_outer_product(term):
            return self.largest(term)
        is_rising = name in ("multiply", "add", "subtract", "tanh", "negative", "absolute")
        is_scaled = name == "divide" and self._is_steady(term.operands[1])
        if not (is_rising or is_scaled or (name == "cast" and is_conversion(term))):
            return None
        parts = [*filter(None, map(self.magnitude, term.operands))]
        if len(parts) != len(term.operands):
            return None
        if len(parts) == 1:
            return self._terms.cast(parts[0], term.dtype)
        return self._compute("add" if name == "subtract" else name, *parts)

    def largest(self, term: ir.Term) -> ir.Term:
        return self.greatest(self._compute("absolute", term))

    def greatest(self, term: ir.Term) -> ir.Term:
        """Of all its elements."""
        if term not in self._greatest:
            attention = self._attention
            every = (*attention.axes[:-1], attention.keys, attention.axes[-1], attention.depth)
            axes = [axis for axis in every if axis.index in term.symbols]
            (total,) = self.reduce((), axes, [ir.Reduce(OPS["maximum"], self._widened(term))])
            self._greatest[term] = self._terms.cast(total, term.dtype)
        return self._greatest[term]

    def _widened(self, term: ir.Term) -> ir.Term:
        return self._terms.cast(term, np.promote_types(term.dtype, np.float32))

    def reduce(
        self, rows: Sequence[ir.Axis], axes: Sequence[ir.Axis], reductions: list[ir.Reduce]
    ) -> list[ir.Term]:
        """Add a kernel for the reductions, and return loads of their results."""
        model, row = self._attention.writes[0].type, tuple(axis.index for axis in rows)
        shape = [axis.extent for axis in rows]
        stores = [
            ir.Store(Value(dense(model, shape, reduce.value.dtype)), row, ir.Total(reduce, row))
            for reduce in reductions
        ]
        loop = ir.Loop(tuple(axes), tuple(reductions))
        self.kernels.append(ir.Kernel(tuple(rows), (loop, *stores)))
        return [self._terms.load(store.array, row) for store in stores]
