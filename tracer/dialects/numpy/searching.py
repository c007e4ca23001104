"""Finding where elements are, or would go, and counting them."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy import views
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.indexing import Selection, gather, scatter, true_positions
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import BOOL, FLOAT64, INT64, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_HALVINGS = 16  # a longer table misses the cache, and then NumPy's search is as fast
# NumPy starts each search where the last ended, which wins on more knots if the keys are in order.
# They are when a signal is resampled. Far more keys than knots suggest a look-up table instead.
_MAX_KNOTS, _KEYS_PER_ENTRY = 127, 32
_MAX_CANDIDATES = 16  # of `isin`, which compares with each


@expands("flatnonzero")
def flatnonzero(xp: Namespace, a: Any) -> Term:
    return true_positions(views.flat(xp.strong(a).to(BOOL)))[0]


def _coordinates(xp: Namespace, a: Any) -> list[Term]:
    if not xp.ndim(a) or xp.library != "numpy":
        raise NoRule("no axes, or a layout of CuPy's choosing")
    return true_positions(xp.strong(a).to(BOOL))


@expands("nonzero", "ndarray.nonzero")
def nonzero(xp: Namespace, a: Any) -> tuple[Term, ...]:
    if xp.ndim(a) == 1:
        return (flatnonzero(xp, a),)
    table = xp.stack(_coordinates(xp, a), 1)  # NumPy's results are the columns of one array
    return tuple(table[:, axis] for axis in range(xp.ndim(a)))


expands("argwhere")(lambda xp, a: xp.transpose(xp.stack(_coordinates(xp, a))))


def _at(table: Term, position: Term) -> Term:
    return gather(table, position.shape, [position])


def search(table: Term, keys: Term, *, right: bool) -> Term:
    """A binary search with no branch, for a table that the caller has checked to be in order."""
    xp, length = table.xp, table.size
    halvings = int(sizes.estimate(length)).bit_length()
    if sizes.hint(length) is None or halvings > _MAX_HALVINGS:
        raise NoRule("a long table")
    xp.assume(sizes.less(length, 1 << halvings))
    found = xp.zeros(keys.shape, INT64)
    for step in reversed(range(halvings)):
        further = xp.minimum(found + (1 << step), length)
        entry = _at(table, further - 1)
        found = choose(xp, keys < entry if right else keys <= entry, found, further)
    return arranged(found, range(found.ndim))


def table_and_keys(xp: Namespace, table: Any, keys: Any, dtype: Any = None) -> tuple[Term, Term]:
    table, keys = xp.ndarray(table), xp.ndarray(keys)
    if {table.dtype.kind, keys.dtype.kind} - set("iuf") or xp.library != "numpy":
        raise NoRule("not real numbers")
    # Checking the order takes a pass over the table, which only many keys repay.
    if table.ndim != 1 or not keys.ndim or sizes.estimate(keys.size) < sizes.estimate(table.size):
        raise NoRule("few keys")
    xp.assume(sizes.less(1, table.size))
    dtype = dtype or xp.common_dtype(table, keys)
    return table.to(dtype), keys.to(dtype)


@expands("searchsorted", "ndarray.searchsorted")
def searchsorted(xp: Namespace, a: Any, v: Any, side: Any = "left") -> Term:
    if side not in ("left", "right"):
        raise NoRule("an unusual side")
    table, keys = table_and_keys(xp, a, v)
    xp.assume(table[:-1] <= table[1:])
    return search(table, keys, right=side == "right")


@expands("digitize")
def digitize(xp: Namespace, x: Any, bins: Any, right: Any = False) -> Term:
    return searchsorted(xp, bins, x, "left" if right else "right")


@expands("interp")
def interp(space: Namespace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Term:
    knots, keys = table_and_keys(space, xp, x, FLOAT64)
    if sizes.estimate(keys.size) < _KEYS_PER_ENTRY * sizes.estimate(knots.size):
        space.assume(sizes.at_most(knots.size, _MAX_KNOTS))
    values = space.ndarray(fp)
    ends = [space.term(end) for end in (left, right) if end is not None]
    if values.ndim != 1 or any(v.dtype.kind == "c" for v in (values, *ends)):
        raise NoRule("not real values")
    if any(end.ndim for end in ends):
        raise NoRule("an array for an end")
    space.match(values.size, knots.size)
    values = values.to(FLOAT64)
    # With these bounds nothing overflows, which NumPy would not warn of.
    tame = [choose(space, abs(v) < 1e100, v, np.nan) for v in (knots, values)]
    widths, rises = (v[1:] - v[:-1] for v in tame)
    space.assume((widths > 1e-100) & ~space.isnan(rises))
    # The slopes may share a kernel with that check, and must not warn where it fails.
    slopes = rises / choose(space, widths > 1e-100, widths, 1)
    inside = space.clip(keys, knots[0], knots[-1])
    piece = space.minimum(search(knots, inside, right=True), knots.size - 1) - 1
    offset, start = inside - _at(knots, piece), _at(values, piece)
    between = choose(space, space.equal(offset, 0), start, _at(slopes, piece) * offset + start)
    result = choose(space, keys >= knots[-1], values[-1], between)
    for beyond, end in ((keys < knots[0], left), (keys > knots[-1], right)):
        result = (
            result if end is None else choose(space, beyond, space.term(end).to(FLOAT64), result)
        )
    return arranged(result, range(result.ndim))


@expands("isin")
def isin(xp: Namespace, element: Any, test_elements: Any, *, invert: Any = False) -> Term:
    x, candidates = xp.ndarray(element), views.flat(xp.ndarray(test_elements))
    few = isinstance(candidates.size, int) and 0 < candidates.size <= _MAX_CANDIDATES
    kinds = {x.dtype.kind, candidates.dtype.kind}
    if not few or not x.ndim or (len(kinds) > 1 and kinds != {"i", "f"}):
        raise NoRule("not a few candidates of a kind like the elements'")
    matches = (xp.equal(x, candidates[k]) for k in range(xp.static(candidates.size)))
    found = functools.reduce(operator.or_, matches)
    return arranged(~found if invert else found, range(x.ndim))


@expands("bincount")
def bincount(xp: Namespace, x: Any, /, weights: Any = None, minlength: Any = 0) -> Term:
    x, (least,) = xp.ndarray(x), xp.lengths([minlength])
    amounts = xp.strong(1) if weights is None else xp.ndarray(weights)
    if x.ndim != 1 or not np.can_cast(x.dtype, INT64):
        raise NoRule("not a vector of positions")
    if weights is not None:
        if amounts.ndim != 1 or amounts.dtype.kind == "c":
            raise NoRule("not a vector of real weights")
        xp.match(amounts.size, x.size)
        amounts = amounts.to(FLOAT64)
    xp.assume(sizes.less(0, x.size))
    slots = x.to(INT64)
    last = xp.max(slots)
    xp.assume((xp.min(slots) >= 0) & (last < 2**31))
    length = xp.python(xp.maximum(last + 1, least), int).operand.size
    length.lower = 0
    totals, xp.silent = xp.zeros(length, amounts.dtype), True
    scatter(totals, Selection(x.shape, [slots]), amounts, ops.OPS["add"])
    return totals
