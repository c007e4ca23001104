"""Differences and convolutions: each result combines a few neighbouring elements."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy import layout, views
from framefuse.tracer.dialects.numpy.broadcasting import choose
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import BOOL, FLOAT64, NUMPY_VERSION, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_ORDER = 8  # of a difference, which reads twice as much with each order once it is fused
_MAX_TAPS = 16  # that are written out; more make a sum over each window


@expands("diff")
def diff(
    xp: Namespace, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = ..., append: Any = ...
) -> Term:
    x, n = xp.ndarray(a), xp.static(n)
    if not 0 < n <= _MAX_ORDER:
        raise NoRule("an unusual order")
    axis = xp.axis(axis, x.ndim)
    edge = [1 if k == axis else length for k, length in enumerate(x.shape)]
    parts = [xp.strong(part) for part in (prepend, x, append) if part is not ...]
    if len(parts) > 1:
        x = xp.concatenate([p if p.ndim else xp.broadcast_to(p, edge) for p in parts], axis)
    difference = xp.not_equal if x.dtype == BOOL else xp.subtract
    for _ in range(n):
        x = difference(x.along(axis, slice(1, None)), x.along(axis, slice(-1)))
    return x


@expands("ediff1d")
def ediff1d(xp: Namespace, ary: Any, to_end: Any = None, to_begin: Any = None) -> Term:
    x = views.flat(xp.ndarray(ary))
    before, after = ([] if end is None else [xp.strong(end)] for end in (to_begin, to_end))
    parts = [*before, x[1:] - x[:-1], *after]
    if len(parts) == 1:
        return parts[0]
    return xp.concatenate([views.flat(part) for part in parts], dtype=x.dtype)


@expands("unwrap")
def unwrap(
    xp: Namespace, p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi
) -> Term:
    x = xp.ndarray(p)
    if x.dtype.char not in "fd" or type(period) not in (int, float) or discont is not None:
        raise NoRule("not floats with a constant period")
    axis, half = xp.axis(axis, x.ndim), period / 2
    steps = diff(xp, x, 1, axis)
    nearest = (steps + half) % period - half
    nearest = choose(xp, xp.equal(nearest, -half) & (steps > 0), half, nearest)
    turns = xp.cumsum(choose(xp, abs(steps) < half, 0, nearest - steps), axis)
    parts = [x.along(axis, slice(1)), x.along(axis, slice(1, None)) + turns]
    order = layout.order_like(x)
    if x.ndim > 1 and order[-1] != axis and NUMPY_VERSION >= (2, 6):
        raise NoRule("a generalised ufunc, with a layout of its own")
    return arranged(xp.concatenate(parts, axis), order)


def _slopes_between(x: Term, axis: int, step: Term) -> list[Term]:
    """At the first point, the inner ones and the last, for points that are `step` apart."""

    def rise(upper: slice, lower: slice) -> Term:
        return x.along(axis, upper) - x.along(axis, lower)

    first, last = rise(slice(1, 2), slice(1)), rise(slice(-1, None), slice(-2, -1))
    across = rise(slice(2, None), slice(-2))
    if not step.ndim:
        width = x.xp.python(2.0 * step, float) if step.is_weak else 2.0 * step
        return [first / step, across / width, last / step]
    xp, gaps = x.xp, diff(x.xp, step)
    xp.assume((abs(gaps) > 1e-100) & (abs(gaps) < 1e100))
    before, after = (part.spread([axis], x.ndim) for part in (gaps[:-1], gaps[1:]))
    # NumPy uses the plain formula if all gaps are equal. Neither may warn of the other's values.
    is_even = xp.all(xp.equal(gaps, gaps[0]))
    left, centre, right = (
        choose(xp, is_even, 0, x.along(axis, part))
        for part in (slice(-2), slice(1, -1), slice(2, None))
    )
    uneven = (
        -after / (before * (before + after)) * left
        + (after - before) / (before * after) * centre
        + before / (after * (before + after)) * right
    )
    inner = choose(xp, is_even, across / (2.0 * gaps[0]), uneven)
    return [first / gaps[0], inner, last / gaps[-1]]


@expands("gradient")
def gradient(xp: Namespace, f: Any, *spacings: Any, axis: Any = None) -> Any:
    given = xp.ndarray(f)
    x = given.to(FLOAT64) if given.dtype.kind in "iu" else given
    axes = xp.axes(axis, x.ndim)
    steps = [xp.term(step) for step in spacings or [1.0]]
    steps *= len(axes) if len(steps) == 1 and not steps[0].ndim else 1
    if not axes or len(steps) != len(axes) or any(h.dtype.kind == "c" for h in steps):
        raise NoRule("not one spacing for each axis")
    if any(h.ndim and (h.ndim, h.dtype, x.dtype) != (1, FLOAT64, FLOAT64) for h in steps):
        raise NoRule("coordinates that are not a vector of doubles")

    def slope(k: int, step: Term) -> Term:
        xp.require(sizes.less(1, x.shape[k]))
        if step.ndim:
            xp.match(step.size, x.shape[k])
        parts = _slopes_between(x, k, step)
        joined = xp.concatenate([part.to(x.dtype) for part in parts], k)
        return arranged(joined, layout.order_like(given))

    slopes = tuple(map(slope, axes, steps))
    return slopes[0] if len(slopes) == 1 else slopes


def _slide(xp: Namespace, a: Any, v: Any, mode: Any, *, flipped: bool) -> Term:
    signal, taps = xp.ndarray(a), xp.ndarray(v)
    count, dtype = taps.size, xp.common_dtype(signal, taps)
    if (signal.ndim, taps.ndim) != (1, 1) or dtype.char not in "fdl":
        raise NoRule("not real vectors")
    is_short = count in range(1, _MAX_TAPS + 1)
    if not is_short and (xp.library != "numpy" or sizes.estimate(signal.size - 4 * count) <= 0):
        raise NoRule("much of the work would be on padding")
    xp.assume(sizes.less(0, count))
    margins = {"valid": (0, 0), "same": (count // 2, (count - 1) // 2), "full": (count - 1,) * 2}
    if not isinstance(mode, str) or mode not in margins:
        raise NoRule("an unusual mode")
    xp.assume(sizes.at_most(count, signal.size))
    if dtype.kind == "f" and mode != "valid":
        xp.assume(xp.isfinite(taps))  # or a padded zero would spoil the ends
    xp.silent = True
    padded = xp.pad(signal.to(dtype), margins[mode])
    weights = taps.to(dtype)[:: -1 if flipped else 1]
    if not is_short:
        windows = views.sliding_window_view(xp, padded, [count])
        return xp.sum(windows * weights.copy(), 1)
    length = padded.size - count + 1
    products = (weights[k] * padded[k : k + length] for k in range(xp.static(count)))
    return functools.reduce(operator.add, products)


expands("convolve")(lambda xp, a, v, mode="full": _slide(xp, a, v, mode, flipped=True))
expands("correlate")(lambda xp, a, v, mode="valid": _slide(xp, a, v, mode, flipped=False))
