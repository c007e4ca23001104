"""Rules for library calls that pick, order or combine the elements of their arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph.autodiff.rules.library import is_real, reverses, shape_of

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


@reverses("sort", by="a", accepts=is_real)
def sort(
    xp: Any, g: Any, result: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Any:
    a = xp.asarray(a)
    order, along = xp.argsort(a, axis, kind="stable"), 0 if axis is None else axis
    return xp.take_along_axis(g, xp.argsort(order, along), along).reshape(a.shape)


@reverses("builtins.sorted", by="numbers")
def sorted_numbers(xp: Any, g: Any, result: Any, numbers: Any, *, reverse: bool = False) -> Any:
    return sort(xp, xp.array(g, ndmin=1)[:: -1 if reverse else 1], None, numbers)


@reverses("partition", by="a", accepts=is_real)
def partition(xp: Any, g: Any, result: Any, a: Any, kth: Any, axis: Any = -1) -> Any:
    along = 0 if axis is None else axis
    return sort(xp, xp.take_along_axis(g, xp.argsort(result, along), along), None, a, axis)


def _quantile(
    scale: int,
    xp: Any,
    g: Any,
    result: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
) -> Any:
    a = xp.asarray(a)
    axes = list(range(a.ndim)) if axis is None else np.atleast_1d(axis).tolist()
    ends = list(range(-len(axes), 0))
    moved = xp.moveaxis(a, axes, ends)
    rows = moved.reshape(-1, math.prod(moved.shape[-len(axes) :]))
    count = (~xp.isnan(rows)).sum(1)  # NaNs are sorted last
    in_order, every = xp.zeros(rows.shape, g.dtype), xp.arange(len(rows))
    for level, share in zip(xp.asarray(q).ravel() / scale, g.reshape(-1, len(rows)), strict=True):
        place = level * xp.maximum(count - 1, 0)
        lower, upper = xp.floor(place).astype(int), xp.ceil(place).astype(int)
        in_order[every, lower] += share * (1 - (place - lower))
        in_order[every, upper] += share * (place - lower)
    return xp.moveaxis(sort(xp, in_order, None, rows).reshape(moved.shape), ends, axes)


for _name, _scale in (("quantile", 1), ("percentile", 100)):
    reverses(_name, f"nan{_name}", by="a")(functools.partial(_quantile, _scale))


@reverses("median", "nanmedian", by="a", accepts=is_real)
def median(
    xp: Any, g: Any, result: Any, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    return _quantile(1, xp, g, result, a, 0.5, axis)


@reverses("bincount", by="weights")
def bincount(xp: Any, g: Any, result: Any, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    return g[x]


@reverses("vander", by="x")
def vander(xp: Any, g: Any, result: Any, x: Any, N: Any = None, increasing: bool = False) -> Any:
    g, result = (g, result) if increasing else (g[:, ::-1], result[:, ::-1])
    return (g[:, 1:] * result[:, :-1] * xp.arange(1, g.shape[1])).sum(1)


@reverses("polyval", by="p x")
def polyval(xp: Any, g: Any, result: Any, p: Any, x: Any) -> Any:
    p, x = xp.asarray(p), xp.asarray(x)
    slopes = p[:-1] * xp.arange(len(p) - 1, 0, -1)
    return lambda: g.ravel() @ xp.vander(x.ravel(), len(p)), lambda: g * xp.polyval(slopes, x)


@reverses(
    "polynomial.polynomial.polyval", by="x c", accepts=lambda given: len(shape_of(given["c"])) == 1
)
def polyval_from_lowest(xp: Any, g: Any, result: Any, x: Any, c: Any) -> Any:
    by_c, by_x = polyval(xp, g, result, c[::-1], x)
    return by_x, lambda: by_c()[::-1]


@reverses("linspace", by="start stop")
def linspace(
    xp: Any, g: Any, result: Any, start: Any, stop: Any, num: int = 50, endpoint: bool = True
) -> Any:
    by_stop = xp.tensordot(xp.linspace(0, 1, num, endpoint), g, 1)
    return g.sum(0) - by_stop, by_stop


@reverses("math.hypot", by="coordinates")
def hypot(xp: Any, g: Any, length: float, *coordinates: float) -> Any:
    return g * np.array(coordinates) / (length or 1)


@reverses("math.dist", by="p q")
def dist(xp: Any, g: Any, length: float, p: Any, q: Any) -> Any:
    by_p = hypot(xp, g, length, *np.subtract(p, q))
    return by_p, -by_p


@reverses("unwrap", by="p", is_linear=True)
def unwrap(xp: Any, g: Any, result: None, p: Any, discont: Any = None, axis: int = -1) -> Any:
    return g


# Library calls where NumPy rounds to float16 after each row.
@reverses("sum", "ndarray.sum", by="a", is_linear=True)
def total(
    xp: Any,
    g: Any,
    result: None,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = 0,
    where: Any = True,
) -> Any:
    g = g if keepdims or axis is None else xp.expand_dims(g, axis)
    return xp.broadcast_to(xp.where(where, g, 0), a)


@reverses("add.reduceat", by="array", is_linear=True)
def reduceat(xp: Any, g: Any, result: None, array: Any, indices: Any, axis: int = 0) -> Any:
    g, starts = xp.moveaxis(g, axis, 0), xp.asarray(indices)
    stops = xp.maximum(xp.append(starts[1:], array[axis]), starts + 1)
    steps = xp.zeros((array[axis] + 1, *g.shape[1:]), g.dtype)
    xp.add.at(steps, starts, g)
    xp.add.at(steps, stops, -g)
    return xp.moveaxis(steps[:-1].cumsum(0), 0, axis)


def _by_numbering(xp: Any, g: Any, move: Callable[..., Any], *arrays: Any) -> Any:
    """For a function that only moves elements: see where it moves their numbers."""
    count = 1  # 0 stands for an element that comes from nowhere

    def numbered(item: Any) -> Any:
        nonlocal count
        if type(item) in (list, tuple):
            return type(item)(map(numbered, item))
        start, count = count, count + math.prod(np.shape(item))
        return xp.arange(start, count).reshape(np.shape(item))

    def shares(item: Any) -> Any:
        return [*map(shares, item)] if type(item) in (list, tuple) else totals[item]

    numbers = numbered(arrays)
    origins = move(*numbers).ravel()
    totals = xp.bincount(origins, g.real.ravel(), count)
    if g.dtype.kind == "c":
        totals = totals + 1j * xp.bincount(origins, g.imag.ravel(), count)
    return shares(numbers)


def _moves_first(name: str, xp: Any, g: Any, result: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return _by_numbering(xp, g, lambda x: getattr(xp, name)(x, *args, **kwargs), a)[0]


for _name in "block delete diagflat repeat resize roll ndarray.repeat".split():
    reverses(_name, by="a")(functools.partial(_moves_first, _name.removeprefix("ndarray.")))


def _joins(name: str, xp: Any, g: Any, result: Any, arrays: Any) -> Any:
    return _moves_first(name, xp, g, result, arrays)


def _joins_along(name: str, xp: Any, g: Any, result: Any, arrays: Any, axis: Any = 0) -> Any:
    return _moves_first(name, xp, g, result, arrays, axis)


# These are library calls where they have very many pieces.
for _name in ("array", "column_stack", "hstack", "vstack"):
    reverses(_name, by="arrays")(functools.partial(_joins, _name))
for _name in ("concatenate", "stack"):
    reverses(_name, by="arrays")(functools.partial(_joins_along, _name))


@reverses("insert", by="arr values")
def insert(xp: Any, g: Any, result: Any, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    return _by_numbering(xp, g, lambda a, b: xp.insert(a, obj, b, axis), arr, values)


@reverses("choose", by="choices")
def choose(xp: Any, g: Any, result: Any, a: Any, choices: Any, *, mode: str = "raise") -> Any:
    return _by_numbering(xp, g, lambda numbers: xp.choose(a, numbers, mode=mode), choices)[0]


@reverses("pad", by="array", accepts=lambda given: given["mode"] in _COPYING_MODES)
def pad(xp: Any, g: Any, result: Any, array: Any, pad_width: Any, mode: Any = "constant") -> Any:
    return _moves_first("pad", xp, g, result, array, pad_width, mode)
