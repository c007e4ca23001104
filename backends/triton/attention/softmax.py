"""Restates a softmax, however it is written, by the reductions that one pass over the keys gives.

A weight is a factor of the row's times the exponential of its logit plus a shift of the row's. So
it is `exp(logit - peak)` times the weight of the row's greatest logit, and that is the user's own
expression with the peak in place of the logit. Overflow and NaN thus come out as they did.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Rewriter, Terms
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.graph.ops import OPS

_FINEST_SCALE = 2.0**-12
_RATES = {"exp": 1.0, "exp2": math.log(2)}
_SUMS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
_PRODUCTS = {"multiply": (1, 1), "divide": (1, -1), "reciprocal": (-1,)}


class Softmax(Rewriter):
    """Rewrites terms that follow from `product`, the sum of weights times values, into terms of::

        peak = max(logits)
        mass = sum(exp((logits - peak) * rate))
        mixed = sum(exp((logits - peak) * rate) * value)

    used: the user's other reductions over the keys, as far as they have been rewritten.
    """

    def __init__(self, terms: Terms, product: ir.Total, keys: ir.Axis) -> None:
        super().__init__(terms)
        self._product, self._keys = product, keys
        self.used: list[ir.Total] = []
        self._weights, self.value = sorted(product.reduce.value.operands, key=_is_given)
        self.logits, self.rate = self._exponent(self._weights)
        if _is_given(self.logits) or not _is_given(self.value):
            raise NoMatch("the weights are not a softmax")
        row, dtype = self._weights.symbols - {keys.index}, self.logits.dtype
        self.peak = ir.Total(ir.Reduce(OPS["maximum"], self.logits), row)
        shifted = terms.compute(OPS["subtract"], (self.logits, self.peak), dtype)
        exponent = self._times(shifted, terms.constant(dtype.type(self.rate)))
        weights = terms.compute(OPS["exp"], [exponent], dtype)
        self.mass = ir.Total(ir.Reduce(OPS["add"], weights), row)
        factors = terms.cast(weights, product.dtype), self.value
        mixing = ir.Reduce(OPS["add"], terms.compute(PRODUCT, factors, product.dtype))
        self.mixed = ir.Total(mixing, product.symbols)
        self._done[self.logits] = self.peak

    def rebuild(self, term: ir.Term) -> ir.Term:
        if term is self._product:
            return self._times(self.mixed, self(self._weights))
        if not isinstance(term, ir.Total):
            return super().rebuild(term)
        name, value = term.reduce.combine.name, term.reduce.value
        self.used.append(term)
        if name == "maximum" and self._line(value)[0] is self.logits:
            return self(value)
        if name == "add" and self._exponent(value) == (self.logits, self.rate):
            return self._times(self.terms.cast(self.mass, term.dtype), self(value))
        raise NoMatch("something else is reduced")

    def check_plain(self, result: ir.Term) -> None:
        """That the term is `mixed / mass`, by way of nothing that overflows."""
        if self._logarithm(self(result)) != Counter({self.mixed: 1, self.mass: -1}):
            raise NoMatch("the weights are not divided by their sum")

    def _times(self, term: ir.Term, factor: ir.Term) -> ir.Term:
        operands = term, self.terms.cast(factor, term.dtype)
        return self.terms.compute(OPS["multiply"], operands, term.dtype)

    def _varying(self, term: ir.Term, *names: str) -> ir.Term | None:
        """The one operand that varies with the keys. Only in a sum or a product may it be last."""
        if name_of(term) not in names:
            return None
        found = [operand for operand in term.operands if self._keys.index in operand.symbols]
        is_free = name_of(term) in ("add", "multiply")
        return found[0] if len(found) == 1 and (is_free or found[0] is term.operands[0]) else None

    def _exponent(self, weights: ir.Term) -> tuple[ir.Term, float]:
        """As `_line`, for the logarithm of the weights."""
        while inner := self._varying(weights := uncast(weights), "multiply", "divide"):
            weights = inner
        if name_of(weights) not in _RATES:
            raise NoMatch("the weights are not a softmax")
        core, slope = self._line(weights.operands[0])
        return core, slope * _RATES[name_of(weights)]

    def _line(self, term: ir.Term) -> tuple[ir.Term, float]:
        """The term as a shift of the row's, plus another times a positive constant."""
        term, slope = uncast(term), 1.0
        while any(self._keys.index not in total.symbols for total in totals_in(term)):
            inner, factor = unscaled(term)
            if inner is term and not (inner := self._varying(term, "add", "subtract")):  # type: ignore[assignment]
                raise NoMatch("the logits do not come from the scores alone")
            term, slope = uncast(inner), slope * factor
        return term, slope

    def _logarithm(self, term: ir.Term) -> Counter[ir.Term]:
        """How many times it holds the logarithms of `mixed` and `mass`."""
        term = uncast(term)
        if signs := _PRODUCTS.get(name_of(term)):
            return _combined(signs, map(self._logarithm, term.operands))
        if name_of(term) == "exp" and not (exponent := self._sum(term.operands[0]))[self.peak]:
            return exponent
        if isinstance(term, ir.Constant) and term.value == 1:
            return Counter()
        if term not in (self.mixed, self.mass):
            raise NoMatch("the weights are not a plain softmax that subtracts the maximum")
        return Counter([term])

    def _sum(self, term: ir.Term) -> Counter[ir.Term]:
        """How many times it holds those logarithms, and `peak`."""
        term = uncast(term)
        if signs := _SUMS.get(name_of(term)):
            return _combined(signs, map(self._sum, term.operands))
        if name_of(term) == "log":
            return self._logarithm(term.operands[0])
        if term is not self.peak:
            raise NoMatch("the weights are not a plain softmax that subtracts the maximum")
        return Counter([term])


def _combined(signs: Iterable[int], counts: Iterable[Counter[ir.Term]]) -> Counter[ir.Term]:
    total: Counter[ir.Term] = Counter()
    for sign, count in zip(signs, counts):
        total.update({term: sign * n for term, n in count.items()})
    return total


def name_of(term: ir.Term) -> str:
    return term.op.name if isinstance(term, ir.Compute) else ""


def totals_in(*terms: ir.Term) -> list[ir.Total]:
    return [term for term in ir.walk_terms(terms) if isinstance(term, ir.Total)]


def _is_given(term: ir.Term) -> bool:
    return not totals_in(term)


def unscaled(term: ir.Term) -> tuple[ir.Term, float]:
    """The term as another times a positive constant."""
    if name_of(term) in ("multiply", "divide"):
        inner, factor = term.operands
        if name_of(term) == "multiply" and isinstance(inner, ir.Constant):
            inner, factor = factor, inner
        number = factor.value.item() if isinstance(factor, ir.Constant) else 0
        if _FINEST_SCALE < number < 1 / _FINEST_SCALE:
            return inner, number if name_of(term) == "multiply" else 1 / number
    return term, 1.0


def uncast(term: ir.Term) -> ir.Term:
    """Looks through casts between floats. Those that narrow are dropped only after the scores."""
    while name_of(term) == "cast" and term.operands[0].dtype.kind == term.dtype.kind == "f":
        if term.dtype.itemsize < term.operands[0].dtype.itemsize and _is_given(term):
            break
        term = term.operands[0]
    return term
