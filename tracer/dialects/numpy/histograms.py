"""Histograms, as one scatter into the bin of each sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import Size
from framefuse.tracer.dialects.numpy import views
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.indexing import Selection, gather, scatter
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.searching import search, table_and_keys
from framefuse.tracer.dialects.numpy.terms import FLOAT32, FLOAT64, INT64, Namespace, Term


def _samples(xp: Namespace, a: Any) -> Term:
    x = views.flat(xp.ndarray(a))
    if x.dtype.char not in "bhilBHILfd" or xp.library != "numpy":
        raise NoRule("not real numbers on the host")
    xp.assume(sizes.less(0, x.size))
    return x


def _amounts(xp: Namespace, weights: Any, a: Any) -> Term:
    """What each sample adds to its bin."""
    if weights is None:
        return xp.strong(1)
    if xp.ndarray(weights).dtype.char not in "fd" or xp.shape(weights) != xp.shape(a):
        raise NoRule("not a float weight for each sample")
    xp.silent = True
    return views.flat(xp.ndarray(weights)).to(FLOAT64)


def _equal_edges(x: Term, count: Size, span: Any) -> Term:
    xp, dtype = x.xp, FLOAT32 if x.dtype == FLOAT32 else FLOAT64
    xp.assume(sizes.less(0, count))
    given = (xp.min(x), xp.max(x)) if span is None else span
    if type(given) not in (tuple, list) or [xp.ndim(end) for end in given] != [0, 0]:
        raise NoRule("not a pair of numbers")
    ends = [xp.term(end) for end in given]
    if not all(end.cls in (int, float) or end.dtype in (dtype, x.dtype) for end in ends):
        raise NoRule("a range in another precision")
    low, high = (end.to(FLOAT64) if end.dtype.kind in "iu" else end for end in ends)
    limit = 2.0**53 if x.dtype.kind in "iu" else 1e37 if dtype == FLOAT32 else 1e307
    xp.assume((low > -limit) & (low < high) & (high < limit))
    if dtype == FLOAT32 and ends[0].is_weak != ends[1].is_weak:
        raise NoRule("ends of two precisions")
    edges = xp.linspace(low, high, count + 1).to(dtype)
    xp.assume(edges[:-1] < edges[1:])
    return edges


def _equal_bin(x: Term, edges: Term) -> Term:
    """For samples between the first edge and the last."""
    xp, count = x.xp, edges.size - 1
    low, high = edges[0].to(FLOAT64), edges[-1].to(FLOAT64)
    # The estimate can be one bin out near an edge, so the edges have the last word.
    slot = xp.minimum(((x.to(FLOAT64) - low) / (high - low) * count).to(INT64), count - 1)
    slot = slot - (x < gather(edges, x.shape, [slot]))
    return xp.minimum(slot + (x >= gather(edges, x.shape, [slot + 1])), count - 1)


def _within(x: Term, edges: Term, amounts: Term) -> tuple[Term, Term]:
    """Samples that lie outside move to the first edge, and add nothing."""
    inside = (x >= edges[0]) & (x <= edges[-1])
    return choose(x.xp, inside, x, edges[0]), choose(x.xp, inside, amounts, 0)


def _given_bin(x: Term, edges: Term, amounts: Term) -> tuple[Term, Term]:
    """The bin of each sample, and what it adds there."""
    xp = x.xp
    table, x = table_and_keys(xp, edges, x)
    xp.assume(table[:-1] <= table[1:])
    x, amounts = _within(x, table, amounts)
    return xp.minimum(search(table, x, right=True), table.size - 1) - 1, amounts


def _count_into(totals: Term, slots: Sequence[Term], amounts: Term) -> None:
    scatter(totals, Selection(slots[0].shape, list(slots)), amounts, ops.OPS["add"])


@expands("histogram")
def histogram(
    xp: Namespace,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Term, Term]:
    x, amounts = _samples(xp, a), _amounts(xp, weights, a)
    if isinstance(bins, str) or xp.ndim(bins) == 0:
        edges = _equal_edges(x, xp.integer(bins), range)
        x = x.to(edges.dtype)
        x, amounts = (x, amounts) if range is None else _within(x, edges, amounts)
        slots = _equal_bin(x, edges)
    elif weights is None:
        edges = xp.ndarray(bins)
        slots, amounts = _given_bin(x, edges, amounts)
    else:
        raise NoRule("NumPy takes differences of running sums")
    totals = xp.zeros(edges.size - 1, amounts.dtype)
    _count_into(totals, [slots], amounts)
    totals = totals if weights is None else totals.to(xp.term(weights).dtype)
    if density:
        xp.silent = False
        totals = totals / xp.diff(edges).to(FLOAT64) / xp.sum(totals)
    return totals, edges


@expands("histogram2d")
def histogram2d(
    xp: Namespace, x: Any, y: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> tuple[Term, Term, Term]:
    samples, amounts = [_samples(xp, x), _samples(xp, y)], _amounts(xp, weights, x).to(FLOAT64)
    if isinstance(bins, Term) and bins.ndim:
        xp.assume(sizes.less(2, bins.size))  # two numbers would be counts
    pair = bins if type(bins) in (list, tuple) else [bins, bins]
    spans = [None, None] if range is None else range
    is_plain = all(xp.ndim(each) == 1 and xp.term(each).dtype == FLOAT64 for each in (x, y))
    if not is_plain or type(spans) not in (list, tuple) or {len(pair), len(spans)} != {2}:
        raise NoRule("not two vectors of doubles, each with a range")
    xp.assume(sizes.equal(samples[0].size, samples[1].size))
    edges, slots = [], []
    for sample, own, span in zip(samples, pair, spans, strict=True):
        if xp.ndim(own):
            edges.append(xp.ndarray(own))
            slot, amounts = _given_bin(sample, edges[-1], amounts)
        else:
            edges.append(_equal_edges(sample, xp.integer(own), span))
            sample, amounts = (
                (sample, amounts) if span is None else _within(sample, edges[-1], amounts)
            )
            slot = _equal_bin(sample, edges[-1])
        slots.append(slot)
    # NumPy's result is the inside of an array that has a border for outliers.
    totals = xp.zeros([each.size + 1 for each in edges])[1:-1, 1:-1]
    _count_into(totals, slots, amounts)
    return totals, edges[0], edges[1]
