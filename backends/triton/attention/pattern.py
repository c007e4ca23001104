"""Recognises attention in the terms of composed kernels."""

from __future__ import annotations

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.inlining import Composition, NoMatch
from framefuse.backends.triton.products import factors_of
from framefuse.graph import sizes

_FINEST_SCALE = 2.0**-12


@attrs.frozen(eq=False)
class Skipping:
    """Which keys a query can do without, or which queries a key can. See `masking`.

    masked: where the logits are masked out.
    unmasked: the logits, simplified for the other places.
    first, last: of the places that are not masked out.
    solid: as `first` if none is masked out up to `last`, and otherwise the length.
    is_sure: whether the masked places count for nothing. It may depend on the row's peak.
    """

    masked: ir.Term
    unmasked: ir.Term
    first: ir.Term
    last: ir.Term
    solid: ir.Term
    is_sure: ir.Term


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class Attention(ir.Kernel):
    """A kernel whose stores use these reductions over `keys`, and `scores` over `depth`::

        scores = sum(query * key)
        peak = max(logits)
        mass = sum(exp(logits - peak))
        mixed = sum(exp(logits - peak) * value), after which each of `scaling` is applied

    `rows` is the axis of the queries and `columns` that of the values.
    """

    rows: ir.Axis
    columns: ir.Axis
    keys: ir.Axis
    depth: ir.Axis
    query: ir.Term
    key: ir.Term
    value: ir.Term
    scores: ir.Reduce
    peak: ir.Reduce
    mass: ir.Reduce | None
    mixed: ir.Reduce
    scaling: tuple[ir.Compute, ...]  # by their second operand
    is_half: bool  # the weights have 16 bits, so a quicker exponential will do
    is_safe: bool = False  # in a row that is wholly masked, `mass` and `mixed` are 0, not NaN
    skipping: Skipping | None = None

    @property
    def logits(self) -> ir.Term:
        return self.peak.value

    @property
    def batch(self) -> tuple[ir.Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in (self.rows, self.columns))


def recognise(
    composition: Composition, axes: tuple[ir.Axis, ...], stores: list[ir.Store]
) -> Attention:
    keys, depth = composition.keys, composition.depth
    mixed = _only([r for r in _reductions([s.value for s in stores]) if _is_op(r.value, "product")])
    factors = factors_of(composition.origins[mixed])
    if keys is None or factors is None or keys.index not in mixed.value.symbols:
        raise NoMatch("no second product follows")
    weights, value = sorted(mixed.value.operands, key=lambda term: not _reductions([term]))
    weights, scaling = _without_scaling(weights, keys)
    logits, peak = _exponent(weights)
    scores = _only(_reductions([logits]))
    query_and_key = factors_of(scores)
    if query_and_key is None or _reductions([value]):
        raise NoMatch("the logits do not come from the scores alone")
    query, key = sorted(query_and_key, key=lambda term: keys.index in term.symbols)

    after = _reductions([*(s.value for s in stores), *(step.operands[1] for step in scaling)])
    masses = [reduce for reduce in after if reduce not in (mixed, peak)]
    mass = _only(masses) if masses else None
    if mass and (mass.combine.name != "add" or _uncast(mass.value) is not weights):
        raise NoMatch("something else is reduced")

    rows = _longest(axes, query.symbols - key.symbols - value.symbols)
    columns = _longest(axes, value.symbols - logits.symbols)
    value = composition.terms.cast(_uncast(value), factors[0].dtype)
    if keys.index in query.symbols:
        raise NoMatch("the queries vary with the keys")
    inner = ir.Loop((depth,), (scores,))
    loops = (ir.Loop((keys,), (inner, reduce)) for reduce in (peak, mass, mixed) if reduce)
    return Attention(
        axes,
        (*loops, *stores),
        rows=rows,
        columns=columns,
        keys=keys,
        depth=depth,
        query=query,
        key=key,
        value=value,
        scores=scores,
        peak=peak,
        mass=mass,
        mixed=mixed,
        scaling=scaling,
        is_half=composition.origins[peak].value.dtype.itemsize == 2,
    )


def logits_of(softmax: ir.Term, keys: ir.Axis) -> ir.Term:
    """What the term is the softmax of."""
    weights, scaling = _without_scaling(softmax, keys)
    logits, _ = _exponent(weights)
    if len(scaling) != 1:
        raise NoMatch("the weights are not a softmax")
    mass, divides = _uncast(scaling[0].operands[1]), scaling[0].op.name == "divide"
    if not divides and _is_op(mass, "divide") and _is_one(mass.operands[0]):
        mass, divides = _uncast(mass.operands[1]), True
    is_sum = isinstance(mass, ir.Total) and mass.reduce.combine.name == "add"
    if not (divides and is_sum) or _uncast(_reductions([mass])[0].value) is not weights:
        raise NoMatch("the weights are not divided by their sum")
    return logits


def _exponent(weights: ir.Term) -> tuple[ir.Term, ir.Reduce]:
    """The logits and their peak, from `exp(logits - peak)`."""
    shifted = _uncast(weights.operands[0]) if _is_op(weights, "exp") else None
    if shifted is None or not _is_op(shifted, "subtract"):
        raise NoMatch("the weights are not a softmax")
    logits, top = map(_uncast, shifted.operands)
    is_peak = isinstance(top, ir.Total) and top.reduce.combine.name == "maximum"
    if not isinstance(top, ir.Total) or not is_peak or _uncast(top.reduce.value) is not logits:
        raise NoMatch("the softmax does not subtract the maximum")
    return logits, top.reduce


def unscaled(term: ir.Term) -> tuple[ir.Term, float]:
    """The term as another times a positive constant."""
    if isinstance(term, ir.Compute) and term.op.name in ("multiply", "divide"):
        inner, factor = term.operands
        if term.op.name == "multiply" and isinstance(inner, ir.Constant):
            inner, factor = factor, inner
        number = factor.value.item() if isinstance(factor, ir.Constant) else 0
        if _FINEST_SCALE < number < 1 / _FINEST_SCALE:
            return inner, number if term.op.name == "multiply" else 1 / number
    return term, 1.0


def _is_one(term: ir.Term) -> bool:
    return isinstance(term, ir.Constant) and term.value.item() == 1


def _without_scaling(term: ir.Term, keys: ir.Axis) -> tuple[ir.Term, tuple[ir.Compute, ...]]:
    """Factors that are the same for every key move out of the sum."""
    steps = []
    while isinstance(term := _uncast(term), ir.Compute) and term.op.name in ("multiply", "divide"):
        inner, factor = term.operands
        if term.op.name == "multiply" and keys.index in factor.symbols:
            inner, factor = factor, inner
        if keys.index in factor.symbols:
            break
        steps.append(ir.Compute(term.op, (inner, factor), term.dtype))
        term = inner
    return term, tuple(reversed(steps))


def _reductions(terms: list[ir.Term]) -> list[ir.Reduce]:
    return [term.reduce for term in ir.walk_terms(terms) if isinstance(term, ir.Total)]


def _only(reductions: list[ir.Reduce]) -> ir.Reduce:
    if len(reductions) != 1:
        raise NoMatch("the reductions are not those of attention")
    return reductions[0]


def _is_op(term: ir.Term, name: str) -> bool:
    return isinstance(term, ir.Compute) and term.op.name == name


def _uncast(term: ir.Term) -> ir.Term:
    """Looks through casts between floats. Those that narrow are dropped only after the scores."""
    while _is_op(term, "cast") and term.operands[0].dtype.kind == term.dtype.kind == "f":
        if term.dtype.itemsize < term.operands[0].dtype.itemsize and not _reductions([term]):
            break
        term = term.operands[0]
    return term


def _longest(axes: tuple[ir.Axis, ...], symbols: frozenset[object]) -> ir.Axis:
    candidates = [axis for axis in reversed(axes) if axis.index in symbols]
    if not candidates:
        raise NoMatch("there is only one query, or one column of values")
    return max(candidates, key=lambda axis: sizes.estimate(axis.extent))
