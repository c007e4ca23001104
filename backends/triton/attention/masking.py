"""Finds the keys that a mask removes, so that whole blocks of them need never be visited.

A key is masked out where the logit is replaced by, or has added to it, `_MASKED` or less. Small
kernels run first and find each row's range of keys, whatever the mask is computed from.

Skipping is exact. It holds only where a masked key's weight would have been exactly zero and every
value is finite (as zero times infinity is NaN). Rows that cannot be sure of that visit every key.
"""

from __future__ import annotations

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.attention.inlining import has_total
from framefuse.backends.triton.attention.pattern import Attention, Skipping
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS

_MASKED = -10_000
_UNDERFLOW = 750  # the exponential of minus this is zero, even in float64
_FEWEST_KEYS = 1024  # with fewer, the extra launches cost more than they save
_INT32, _FLOAT64 = np.dtype(np.int32), np.dtype(np.float64)


def with_skipping(attention: Attention, terms: Terms) -> tuple[list[ir.Kernel], Attention]:
    """The kernels to run first, whose outputs are still to be allocated, and what uses them."""
    if sizes.estimate(attention.keys.extent) < _FEWEST_KEYS:
        return [], attention
    return _Masking(attention, terms).apply()


class _Masking:
    def __init__(self, attention: Attention, terms: Terms) -> None:
        self._attention, self._terms = attention, terms
        self._kernels: list[ir.Kernel] = []
        self._slack: ir.Term = terms.constant(0.0)  # how far above `_MASKED` such a logit may be

    def apply(self) -> tuple[list[ir.Kernel], Attention]:
        attention = self._attention
        masked, unmasked = self._split(attention.logits)
        if masked is None or attention.keys.index not in masked.symbols:
            return [], attention
        poison = self._compute(
            "multiply", self._largest(attention.value), self._terms.constant(0.0)
        )
        floor = self._compute("add", self._slack, self._terms.constant(float(_MASKED + _UNDERFLOW)))
        first, last, clean = self._ranges(masked)
        skipping = Skipping(first, last, clean, unmasked, self._compute("add", floor, poison))
        return self._kernels, attrs.evolve(attention, skipping=skipping)

    def _compute(self, name: str, *operands: ir.Term) -> ir.Term:
        return self._terms.compute(OPS[name], operands, operands[-1].dtype)

    def _split(self, term: ir.Term) -> tuple[ir.Term | None, ir.Term]:
        """Where the term is masked out, if anywhere, and a simpler term for the other places."""
        name = term.op.name if isinstance(term, ir.Compute) else ""
        if name == "where" and not has_total(term.operands[0]):
            condition, *arms = term.operands
            for side, arm in enumerate(arms):
                if isinstance(arm, ir.Constant) and arm.value.item() <= _MASKED:
                    masked = condition if side == 0 else self._compute("logical_not", condition)
                    further, rest = self._split(arms[1 - side])
                    return self._compute("logical_or", masked, further) if further else masked, rest
        if name == "cast" and np.can_cast(term.operands[0].dtype, term.dtype):
            found, rest = self._split(term.operands[0])
            return found, self._terms.cast(rest, term.dtype)
        if not has_total(term) and term.dtype.kind == "f":
            limit = self._terms.constant(term.dtype.type(_MASKED))
            return self._terms.compute(OPS["less_equal"], (term, limit), ir.BOOL), term
        if name == "add":
            bias, scaled = sorted(term.operands, key=has_total)
            if not has_total(bias) and (bound := self._bound(scaled)) is not None:
                self._slack = self._compute("absolute", bound)
                found, rest = self._split(bias)
                return found, self._compute("add", scaled, rest)
        return None, term

    def _bound(self, term: ir.Term) -> ir.Term | None:
        """As large as the term can be, if it is the scores times numbers that do not vary."""
        attention = self._attention
        if isinstance(term, ir.Total):
            count = self._terms.cast(self._terms.index(2 * attention.depth.extent), _FLOAT64)
            largest = map(self._largest, (attention.query, attention.key))
            return self._compute("multiply", self._compute("multiply", *largest), count)
        if not isinstance(term, ir.Compute) or term.op.name not in ("multiply", "divide", "cast"):
            return None
        scaled, *factors = sorted(term.operands, key=lambda operand: not has_total(operand))
        divides_by_scores = term.op.name == "divide" and scaled is not term.operands[0]
        if divides_by_scores or any(factor.symbols for factor in factors):
            return None
        if (bound := self._bound(scaled)) is None or term.op is ops.CAST:
            return bound
        return self._compute(term.op.name, bound, self._terms.cast(factors[0], _FLOAT64))

    def _largest(self, term: ir.Term) -> ir.Term:
        """The greatest magnitude of any element, or NaN, as a float64."""
        attention = self._attention
        every = (*attention.axes[:-1], attention.keys, attention.axes[-1], attention.depth)
        wide = self._terms.cast(term, np.promote_types(term.dtype, np.float32))
        reduce = ir.Reduce(OPS["maximum"], self._compute("absolute", wide))
        (total,) = self._reduce((), tuple(a for a in every if a.index in term.symbols), [reduce])
        return self._terms.cast(total, _FLOAT64)

    def _ranges(self, masked: ir.Term) -> list[ir.Term]:
        keys = self._attention.keys
        position = self._terms.cast(self._terms.index(keys.index), _INT32)
        kept = self._compute("logical_not", masked)
        wanted = (("minimum", kept), ("maximum", kept), ("minimum", masked))
        rows = tuple(axis for axis in self._attention.axes if axis.index in masked.symbols)
        return self._reduce(rows, (keys,), [ir.Reduce(OPS[op], position, on) for op, on in wanted])

    def _reduce(
        self, rows: tuple[ir.Axis, ...], axes: tuple[ir.Axis, ...], reductions: list[ir.Reduce]
    ) -> list[ir.Term]:
        """Add a kernel for the reductions, and return loads of their results."""
        model, row = self._attention.writes[0].type, tuple(axis.index for axis in rows)
        shape = [axis.extent for axis in rows]
        stores = [
            ir.Store(Value(dense(model, shape, reduce.value.dtype)), row, ir.Total(reduce, row))
            for reduce in reductions
        ]
        self._kernels.append(ir.Kernel(rows, (ir.Loop(axes, tuple(reductions)), *stores)))
        return [self._terms.load(store.array, row) for store in stores]
