"""Finds the keys that a mask removes, so that whole blocks of them need never be visited.

A key is masked out where its score is replaced by, or has added to it, `_MASKED` or less. Small
kernels run first and find each row's range of keys, whatever the mask is computed from.

Skipping is exact. It holds only where a masked key's weight would have been exactly zero and every
value is finite (as zero times infinity is NaN). Rows that cannot be sure of that visit every key.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Replacer, Terms
from framefuse.backends.triton.attention.bounds import Bounds, is_conversion
from framefuse.backends.triton.attention.choices import as_choice
from framefuse.backends.triton.attention.inlining import has_total
from framefuse.backends.triton.attention.pattern import Attention, Skipping
from framefuse.backends.triton.attention.softmax import name_of, totals_in, unscaled
from framefuse.graph import sizes
from framefuse.graph.ops import OPS

_MASKED = -9_000  # -10,000 is usual, which bfloat16 rounds up
_FEWEST_KEYS = 1024  # with fewer, the extra launches cost more than they save
_INT32 = np.dtype(np.int32)


class _Split(NamedTuple):
    """masked: where a term is masked out.
    ceiling: a bound on it there, or None if it is certain to be minus infinity.
    rest: a simpler term for the other places.
    """

    masked: ir.Term
    ceiling: ir.Term | None
    rest: ir.Term


class Masking(Bounds):
    """`guesses`: whether what is known only at run time, such as a bias, may be a mask."""

    def __init__(self, attention: Attention, terms: Terms, *, guesses: bool = True) -> None:
        super().__init__(attention, terms)
        self._guesses = guesses

    def with_skipping(self) -> Attention:
        attention, terms = self._attention, self._terms
        is_long = sizes.estimate(attention.keys.extent) >= _FEWEST_KEYS
        found = self._split(attention.logits) if is_long else None
        if found is None:
            self.kernels.clear()
            return attention
        is_sure = self.is_finite(self.largest(attention.value))
        highest = totals_in(found.ceiling) if found.ceiling else []
        first, last, solid, *loads = self.ranges(
            found.masked, attention.rows, attention.keys, *(total.reduce for total in highest)
        )
        if found.ceiling:
            replacer = Replacer(terms)
            replacer.replacements.update(zip(highest, loads))
            peak = ir.Total(attention.peak, attention.logits.symbols - {attention.keys.index})
            gap = self._compute("subtract", peak, replacer(found.ceiling))
            underflow = 1 - math.log(np.finfo(gap.dtype).smallest_subnormal)
            is_above = self._test("greater", gap, self._number(underflow / attention.rate, gap))
            is_sure = self._compute("logical_and", is_sure, is_above)
        used = ir.walk_terms([is_sure, first])
        needed = {term.array for term in used if isinstance(term, ir.Load)}
        self.kernels = [kernel for kernel in self.kernels if needed.intersection(kernel.writes)]
        skipping = Skipping(found.masked, found.rest, first, last, solid, is_sure)
        return attrs.evolve(attention, skipping=skipping)

    def is_finite(self, term: ir.Term) -> ir.Term:
        return self._test("less", self._compute("absolute", term), self._number(math.inf, term))

    def _test(self, name: str, *operands: ir.Term) -> ir.Term:
        return self._terms.compute(OPS[name], operands, ir.BOOL)

    def _number(self, number: float, like: ir.Term) -> ir.Term:
        return self._terms.constant(like.dtype.type(number))

    def _split(self, term: ir.Term) -> _Split | None:
        if self._attention.keys.index not in term.symbols:
            return None
        name, found = name_of(term), None
        choice = as_choice(self._terms, term) if term.dtype.kind == "f" else None
        if choice:
            return self._split_choice(*choice)
        if name == "where":
            found = self._split_choice(*term.operands)
        elif name == "add":
            found = self._split_sum(*term.operands)
        elif name == "subtract" and has_total(term.operands[0]):
            found = self._split(self._as_sum(term))
        elif name in ("multiply", "divide") and has_total(term):
            found = self._split_scaled(term)
        elif is_conversion(term) and (inner := self._split(term.operands[0])):
            ceiling = inner.ceiling and self._like(term, inner.ceiling)
            found = _Split(inner.masked, ceiling, self._like(term, inner.rest))
        return found or self._split_bias(term)

    def _split_choice(self, condition: ir.Term, *arms: ir.Term) -> _Split | None:
        if has_total(condition):
            return None
        for side, (arm, other) in enumerate([arms, arms[::-1]]):
            if isinstance(arm, ir.Constant):
                is_mask, is_infinite = arm.value.item() <= _MASKED, arm.value.item() == -math.inf
            else:
                is_mask = self._guesses and self._is_steady(arm) and has_total(other)
                is_infinite = False
            if not is_mask:
                continue
            further = self._split(other)
            if not further and self._attention.keys.index not in condition.symbols:
                return None
            masked = self._compute("logical_not", condition) if side else condition
            own = _Split(masked, None if is_infinite else arm, other)
            return self._either(own, further) if further else own
        return None

    def _split_sum(self, *operands: ir.Term) -> _Split | None:
        found, rests = [], [*operands]
        for side, operand in enumerate(operands):
            if (part := self._split(operand)) and (upper := self.upper(operands[1 - side])):
                ceiling = part.ceiling or self._number(-math.inf, upper)
                found.append(part._replace(ceiling=self._compute("add", ceiling, upper)))
                rests[side] = part.rest
        if not found:
            return None
        kept = [rest for rest in rests if not _is_zero(rest)] or rests[:1]
        rest = self._compute("add", *kept) if kept[1:] else kept[0]
        return (self._either(*found) if found[1:] else found[0])._replace(rest=rest)

    def _split_scaled(self, term: ir.Term) -> _Split | None:
        inner, factor = term.operands
        if name_of(term) == "multiply" and has_total(factor):
            inner, factor = factor, inner
        if not self._is_steady(factor) or not (found := self._split(inner)):
            return None
        ceiling = found.ceiling and self._like(term, found.ceiling, factor)
        if unscaled(term)[0] is term:
            if not self._guesses:
                return None
            ceiling = ceiling or self._like(term, self._number(-math.inf, term), factor)
            is_positive = self._test("greater", factor, self._number(0, factor))
            ceiling = self._compute("where", is_positive, ceiling, self._number(math.inf, term))
        return _Split(found.masked, ceiling, self._like(term, found.rest, factor))

    def _split_bias(self, bias: ir.Term) -> _Split | None:
        """By its values, if it is worth searching, which a slope times a distance is not."""
        parts = ir.walk_terms([bias])

        def may_be_huge(term: ir.Term) -> bool:
            if isinstance(term, ir.Constant):
                return term.dtype.kind == "f" and abs(term.value.item()) >= -_MASKED
            is_given = isinstance(term, ir.Load | ir.Scalar) and term.dtype.kind in "fu"  # bfloat16
            is_chosen = any(part.dtype == ir.BOOL for part in parts)
            return is_given and (is_chosen or not self._is_steady(term))

        is_eligible = self._guesses and bias.dtype.kind == "f" and not has_total(bias)
        if not is_eligible or not any(map(may_be_huge, parts)):
            return None
        masked = self._test("less_equal", bias, self._number(_MASKED, bias))
        highest = ir.Total(ir.Reduce(OPS["maximum"], self._widened(bias), masked), ())
        return _Split(masked, self._terms.cast(highest, bias.dtype), bias)

    def _either(self, one: _Split, other: _Split) -> _Split:
        ceiling = one.ceiling or other.ceiling
        if one.ceiling and other.ceiling:
            ceiling = self._compute("maximum", one.ceiling, other.ceiling)
        return _Split(self._compute("logical_or", one.masked, other.masked), ceiling, other.rest)

    def ranges(
        self, masked: ir.Term, own: ir.Axis, along: ir.Axis, *more: ir.Reduce
    ) -> tuple[ir.Term, ...]:
        """`first`, `last` and `solid` of `Skipping`, and `more`, for each place on `own`."""
        terms, kept = self._terms, self._compute("logical_not", masked)
        position, length = (terms.cast(terms.index(n), _INT32) for n in (along.index, along.extent))
        one = terms.constant(np.int32(1))
        wanted = (("minimum", position), ("maximum", position), ("add", one))
        rows = [axis for axis in (*self._attention.batch, own) if axis.index in masked.symbols]
        reductions = [ir.Reduce(OPS[name], term, kept) for name, term in wanted]
        first, last, count, *others = self.reduce(rows, [along], [*reductions, *more])
        span = self._compute("add", self._compute("subtract", last, first), one)
        is_solid = self._compute(
            "logical_and", self._test("less_equal", first, last), self._test("equal", span, count)
        )
        return first, last, self._compute("where", is_solid, first, length), *others


def _is_zero(term: ir.Term) -> bool:
    while is_conversion(term):
        term = term.operands[0]
    return isinstance(term, ir.Constant) and term.value.item() == 0
