"""Sorting and medians of many short rows, by a fixed network of comparisons.

NumPy works through such rows one at a time. A network has no branch, so it takes a vector of rows
at once, and fuses with what makes and uses them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.reductions import reduced_shape
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

# The time in the C compiler grows faster than the length of a row.
_LONGEST_FOR_MEDIAN, _LONGEST_FOR_SORT = 27, 9


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, less the comparisons with places past the end."""
    for run in (1 << power for power in range((count - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for low in range(gap % run, count - gap):
                is_lower = (low - gap % run) % (2 * gap) < gap
                if is_lower and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


def _ranked(
    items: Sequence[Term], ranks: Sequence[int], pick: Callable[[Term, Term, bool], Term]
) -> list[Term]:
    """The items of those ranks. `pick` gives the smaller of two, or the larger if told to."""
    needed, steps = set(ranks), []
    for pair in reversed([*_comparisons(len(items))]):
        if used := needed.intersection(pair):
            steps.append((pair, sorted(used)))
            needed.update(pair)
    items = list(items)
    for (low, high), places in reversed(steps):
        a, b = items[low], items[high]
        for place in places:
            items[place] = pick(a, b, place == high)
    return [items[rank] for rank in ranks]


def _columns(x: Term, axes: Sequence[int], longest: int) -> list[Term]:
    """For each place along those axes, a view of that element of every row."""
    count = sizes.product(x.shape[k] for k in axes)
    if type(count) is not int or not 1 < count <= longest or len(axes) == x.ndim:
        raise NoRule("not many short rows")
    if x.dtype.kind not in "iuf" or x.dtype.char == "e" or x.xp.library != "numpy":
        raise NoRule("not real numbers on the host")
    kept = [k for k in range(x.ndim) if k not in axes]
    free = {axis: AXES[k] for k, axis in enumerate(kept)}
    places = itertools.product(*(range(x.xp.static(x.shape[k])) for k in axes))
    indices = (free | dict(zip(axes, place, strict=True)) for place in places)
    return [x.view([x.shape[k] for k in kept], [at[k] for k in range(x.ndim)]) for at in indices]


@expands("median")
def median(xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Term:
    x = xp.ndarray(a)
    axes = xp.axes(axis, x.ndim)
    columns = _columns(x, axes, _LONGEST_FOR_MEDIAN)
    order = layout.without_axes(layout.order_like(x), axes)
    if len(axes) > 1 and order != sorted(order):
        raise NoRule("the layout depends on whether NumPy has to copy")
    ranks = sorted({(len(columns) - 1) // 2, len(columns) // 2})
    # A NaN spreads through these to every rank, and the median of its row is NaN too.
    middle = _ranked(columns, ranks, lambda a, b, up: (xp.maximum if up else xp.minimum)(a, b))
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    total = sum((each.to(dtype) for each in middle), xp.term(0))
    result = arranged(total / len(middle), order)
    return xp.reshape(result, reduced_shape(x.shape, axes, True)) if keepdims else result


@expands("sort")
def sort(xp: Namespace, a: Any, axis: Any = -1) -> Term:
    x = xp.ndarray(a)
    axis = xp.axis(axis, x.ndim)
    columns = _columns(x, [axis], _LONGEST_FOR_SORT)

    @functools.cache
    def are_swapped(a: Term, b: Term) -> Term:
        return (b < a) | xp.isnan(a) if x.dtype.kind == "f" else b < a

    def pick(a: Term, b: Term, up: bool) -> Term:
        return choose(xp, are_swapped(a, b), *((a, b) if up else (b, a)))

    ranked = _ranked(columns, range(len(columns)), pick)
    return arranged(xp.stack(ranked, axis), layout.order_like(x))
