"""Recognises attention in the terms of composed kernels."""

from __future__ import annotations

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.inlining import Composition, NoMatch
from framefuse.backends.triton.products import factors_of
from framefuse.graph.intervals import interval

_WIDEST_HEAD_BYTES = 512


@attrs.frozen(eq=False)
class Skipping:
    """Which keys a row can do without. See `masking`.

    first, last: of the row's keys that are not masked out.
    clean: how many keys come before its first masked one.
    unmasked: the logits, simplified for those.
    floor: masked keys count for nothing in a row whose greatest logit is above this.
    """

    first: ir.Term
    last: ir.Term
    clean: ir.Term
    unmasked: ir.Term
    floor: ir.Term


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
    is_half: bool  # the logits were float16, so they are small and coarse
    skipping: Skipping | None = None

    @property
    def logits(self) -> ir.Term:
        return self.peak.value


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
    shifted = _uncast(weights.operands[0]) if _is_op(weights, "exp") else weights
    if not _is_op(shifted, "subtract"):
        raise NoMatch("the weights are not a softmax")
    logits, top = map(_uncast, shifted.operands)
    is_peak = isinstance(top, ir.Total) and top.reduce.combine.name == "maximum"
    if not isinstance(top, ir.Total) or not is_peak or _uncast(top.reduce.value) is not logits:
        raise NoMatch("the softmax does not subtract the maximum")
    scores = _only(_reductions([logits]))
    query_and_key = factors_of(scores)
    if query_and_key is None or _reductions([value]):
        raise NoMatch("the logits do not come from the scores alone")
    query, key = sorted(query_and_key, key=lambda term: keys.index in term.symbols)

    after = _reductions([*(s.value for s in stores), *(step.operands[1] for step in scaling)])
    masses = [reduce for reduce in after if reduce not in (mixed, top.reduce)]
    mass = _only(masses) if masses else None
    if mass and (mass.combine.name != "add" or _uncast(mass.value) is not weights):
        raise NoMatch("something else is reduced")

    rows = _longest(axes, query.symbols - key.symbols - value.symbols)
    columns = _longest(axes, value.symbols - logits.symbols)
    value = composition.terms.cast(_uncast(value), factors[0].dtype)
    for axis, term in ((depth, query), (columns, value)):
        if interval(axis.extent).high * term.dtype.itemsize > _WIDEST_HEAD_BYTES:
            raise NoMatch("a head is too wide, or of no fixed width")
    if keys.index in query.symbols:
        raise NoMatch("the queries vary with the keys")
    inner = ir.Loop((depth,), (scores,))
    loops = (ir.Loop((keys,), (inner, reduce)) for reduce in (top.reduce, mass, mixed) if reduce)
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
        peak=top.reduce,
        mass=mass,
        mixed=mixed,
        scaling=scaling,
        is_half=composition.origins[top.reduce].value.dtype.itemsize == 2,
    )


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
    return max(candidates, key=lambda axis: interval(axis.extent).high)
