"""Recognises attention in the terms of composed kernels."""

from __future__ import annotations

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.inlining import Composition, NoMatch
from framefuse.backends.triton.attention.softmax import Softmax, name_of, totals_in, uncast
from framefuse.backends.triton.products import factors_of
from framefuse.graph import sizes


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
        mass = sum(exp((logits - peak) * rate))
        mixed = sum(exp((logits - peak) * rate) * value)

    In a row that is wholly masked, `mass` and `mixed` are 0.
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
    mass: ir.Reduce
    mixed: ir.Reduce
    is_half: bool  # the weights have 16 bits, so a quicker exponential will do
    rate: float = 1.0
    skipping: Skipping | None = None

    @property
    def logits(self) -> ir.Term:
        return self.peak.value

    @property
    def batch(self) -> tuple[ir.Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in (self.rows, self.columns))

    @property
    def row(self) -> tuple[ir.Axis, ...]:
        return tuple(axis for axis in self.axes if axis is not self.columns)


def recognise(
    composition: Composition, axes: tuple[ir.Axis, ...], stores: list[ir.Store]
) -> Attention:
    keys, depth = composition.keys, composition.depth
    values = [store.value for store in stores]
    product = _only([t for t in totals_in(*values) if name_of(t.reduce.value) == "product"])
    factors = factors_of(composition.origins[product.reduce])
    if keys is None or factors is None or keys.index not in product.reduce.value.symbols:
        raise NoMatch("no second product follows")
    softmax = Softmax(composition.terms, product, keys)
    stores = [attrs.evolve(store, value=softmax(store.value)) for store in stores]
    if not softmax.used:
        raise NoMatch("the weights are not a softmax")
    logits, scores = softmax.logits, _only(totals_in(softmax.logits)).reduce
    if (query_and_key := factors_of(scores)) is None:
        raise NoMatch("the logits do not come from the scores alone")
    query, key = sorted(query_and_key, key=lambda term: keys.index in term.symbols)
    if keys.index in query.symbols:
        raise NoMatch("the queries vary with the keys")

    value = composition.terms.cast(uncast(softmax.value), factors[0].dtype)
    peak, mass, mixed = (total.reduce for total in (softmax.peak, softmax.mass, softmax.mixed))
    inner = ir.Loop((depth,), (scores,))
    loops = (ir.Loop((keys,), (inner, reduce)) for reduce in (peak, mass, mixed))
    return Attention(
        axes,
        (*loops, *stores),
        rows=_longest(axes, query.symbols - key.symbols - value.symbols),
        columns=_longest(axes, value.symbols - logits.symbols),
        keys=keys,
        depth=depth,
        query=query,
        key=key,
        value=value,
        scores=scores,
        peak=peak,
        mass=mass,
        mixed=mixed,
        rate=softmax.rate,
        is_half=(value.dtype.itemsize, logits.dtype.itemsize) == (2, 4),
    )


def _only(totals: list[ir.Total]) -> ir.Total:
    if len(totals) != 1:
        raise NoMatch("the reductions are not those of attention")
    return totals[0]


def _longest(axes: tuple[ir.Axis, ...], symbols: frozenset[object]) -> ir.Axis:
    candidates = [axis for axis in reversed(axes) if axis.index in symbols]
    if not candidates:
        raise NoMatch("there is only one query, or one column of values")
    return max(candidates, key=lambda axis: sizes.estimate(axis.extent))
