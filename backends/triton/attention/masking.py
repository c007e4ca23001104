"""Finds the keys that a mask removes, so that whole blocks of them need never be visited.

A key is masked out where the logit is replaced by, or has added to it, `_MASKED` or less. Small
kernels run first and find each row's range of keys, whatever the mask is computed from.

Skipping is exact. It holds only where a masked key's weight would have been exactly zero and every
value is finite (as zero times infinity is NaN). Rows that cannot be sure of that visit every key.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.attention.inlining import has_total
from framefuse.backends.triton.attention.pattern import Attention, Skipping, unscaled
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS

_MASKED = -10_000
_UNDERFLOW = 750  # the exponential of minus this is zero, even in float64
_FEWEST_KEYS = 1024  # with fewer, the extra launches cost more than they save
_INT32, _FLOAT64 = np.dtype(np.int32), np.dtype(np.float64)


class Masking:
    """Collects `kernels` to run first, whose outputs are still to be allocated.

    sees_biases: whether something that is added to the scores may be a mask.
    """

    def __init__(self, attention: Attention, terms: Terms, *, sees_biases: bool = True) -> None:
        self._attention, self._terms, self._sees_biases = attention, terms, sees_biases
        self.kernels: list[ir.Kernel] = []
        self._slack: ir.Term = terms.constant(0.0)  # how far above `_MASKED` such a logit may be
        self._is_infinite = True  # every masked logit is

    def with_skipping(self) -> Attention:
        attention, terms = self._attention, self._terms
        if sizes.estimate(attention.keys.extent) < _FEWEST_KEYS:
            return attention
        masked, unmasked = self._split(attention.logits)
        if masked is None or attention.keys.index not in masked.symbols:
            self.kernels.clear()
            return attention
        infinity = terms.constant(math.inf)
        is_sure = self._test("less", self._largest(attention.value), infinity)
        if not self._is_infinite:
            floor = self._compute("add", self._slack, terms.constant(float(_MASKED + _UNDERFLOW)))
            peak = ir.Total(attention.peak, attention.logits.symbols - {attention.keys.index})
            is_above = self._test("greater", terms.cast(peak, _FLOAT64), floor)
            is_sure = self._compute("logical_and", is_sure, is_above)
        ranges = self.ranges(masked, attention.rows, attention.keys)
        return attrs.evolve(attention, skipping=Skipping(masked, unmasked, *ranges, is_sure))

    def _compute(self, name: str, *operands: ir.Term) -> ir.Term:
        return self._terms.compute(OPS[name], operands, operands[-1].dtype)

    def _test(self, name: str, *operands: ir.Term) -> ir.Term:
        return self._terms.compute(OPS[name], operands, ir.BOOL)

    def _split(self, term: ir.Term, scale: float = 1) -> tuple[ir.Term | None, ir.Term]:
        """Where `scale` times the term is masked out, and a simpler term for the other places."""
        name = term.op.name if isinstance(term, ir.Compute) else ""
        if name == "where" and not has_total(term.operands[0]):
            condition, *arms = term.operands
            for side, arm in enumerate(arms):
                if isinstance(arm, ir.Constant) and arm.value.item() * scale <= _MASKED:
                    self._is_infinite &= math.isinf(arm.value.item())
                    masked = condition if side == 0 else self._compute("logical_not", condition)
                    further, rest = self._split(arms[1 - side], scale)
                    return self._compute("logical_or", masked, further) if further else masked, rest
        if name == "cast" and np.can_cast(term.operands[0].dtype, term.dtype):
            found, rest = self._split(term.operands[0], scale)
            return found, self._terms.cast(rest, term.dtype)
        inner, factor = unscaled(term)
        if inner is not term and has_total(term):
            found, rest = self._split(inner, scale * factor)
            return found, self._compute(name, *(rest if x is inner else x for x in term.operands))
        if scale != 1:
            return None, term
        if not has_total(term) and self._may_mask(term):
            self._is_infinite = False
            limit = self._terms.constant(term.dtype.type(_MASKED))
            return self._test("less_equal", term, limit), term
        if name == "add":
            bias, scaled = sorted(term.operands, key=has_total)
            may_mask = not has_total(bias) and self._may_mask(bias)
            if may_mask and (bound := self._bound(scaled)) is not None:
                self._slack, self._is_infinite = self._compute("absolute", bound), False
                found, rest = self._split(bias)
                return found, self._compute("add", scaled, rest)
        return None, term

    def _may_mask(self, bias: ir.Term) -> bool:
        """Whether it is worth searching, which a slope times a distance is not."""

        def may_be_huge(term: ir.Term) -> bool:
            if isinstance(term, ir.Constant):
                return abs(term.value.item()) >= -_MASKED
            is_load = isinstance(term, ir.Load) and term.dtype.kind in "fu"  # bfloat16 is unsigned
            return is_load and self._attention.keys.index in term.symbols

        is_eligible = self._sees_biases and bias.dtype.kind == "f"
        return is_eligible and any(map(may_be_huge, ir.walk_terms([bias])))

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
        points = {axis.index for axis in (*attention.axes, attention.keys)}
        if divides_by_scores or any(factor.symbols & points for factor in factors):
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
        (total,) = self.reduce((), [a for a in every if a.index in term.symbols], [reduce])
        return self._terms.cast(total, _FLOAT64)

    def ranges(self, masked: ir.Term, own: ir.Axis, along: ir.Axis) -> tuple[ir.Term, ...]:
        """`first`, `last` and `solid` of `Skipping`, for each place on the axis `own`."""
        terms, kept = self._terms, self._compute("logical_not", masked)
        position, length = (terms.cast(terms.index(n), _INT32) for n in (along.index, along.extent))
        one = terms.constant(np.int32(1))
        wanted = (("minimum", position), ("maximum", position), ("add", one))
        rows = [axis for axis in (*self._attention.batch, own) if axis.index in masked.symbols]
        reductions = [ir.Reduce(OPS[name], term, kept) for name, term in wanted]
        first, last, count = self.reduce(rows, [along], reductions)
        span = self._compute("add", self._compute("subtract", last, first), one)
        is_solid = self._compute(
            "logical_and", self._test("less_equal", first, last), self._test("equal", span, count)
        )
        return first, last, self._compute("where", is_solid, first, length)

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
