"""NumPy's functions that call the user's code or make a list, in Python for the tracer to inline.

They are real functions too: after a graph break the interpreter finishes them. Whatever they do not
cover goes to NumPy's own function, through `by_numpy`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

_NUMERIC = "biufc"


def by_numpy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that the dialect takes as it is: a library call on plain data, or else a break."""
    return function(*args, **kwargs)


def _is_plain(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype.kind in _NUMERIC


def fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    if like is not None:
        return by_numpy(np.fromfunction, function, shape, dtype=dtype, like=like, **kwargs)
    grid = np.indices(shape, dtype)
    return function(*[grid[axis] for axis in range(len(shape))], **kwargs)


def fromiter(iter: Any, dtype: Any, count: Any = -1, *, like: Any = None) -> Any:
    if like is not None or np.dtype(dtype).kind not in _NUMERIC:
        return by_numpy(np.fromiter, iter, dtype, count, like=like)
    # Each item is converted before the next is asked for, and may fail to be.
    cell, items = np.empty(1, dtype), []
    for item in iter if count < 0 else itertools.islice(iter, count):
        cell[0] = item
        items.append(cell[0])
    if len(items) < count:
        return by_numpy(np.fromiter, items, dtype, count)  # raises
    return np.array(items) if len(items) > 0 else cell[:0].copy()


def mask_indices(n: Any, mask_func: Any, k: Any = 0) -> Any:
    return np.nonzero(mask_func(np.ones((n, n), int), k) != 0)


def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_plain(arr) or arr.size == 0 or not -arr.ndim <= axis < arr.ndim:
        return by_numpy(np.apply_along_axis, func1d, axis, arr, *args, **kwargs)
    axis = axis % arr.ndim
    lines = np.moveaxis(arr, axis, -1)
    outer = lines.shape[:-1]
    places = np.ndindex(outer)
    origin = next(places)
    first = np.asanyarray(func1d(lines[(*origin, ...)], *args, **kwargs))
    # A matrix could not take the added axes.
    like = np.asarray(first) if isinstance(first, np.matrix) else first
    results = np.zeros_like(like, shape=outer + first.shape)
    results[(*origin, ...)] = first
    for place in places:
        results[(*place, ...)] = np.asanyarray(func1d(lines[(*place, ...)], *args, **kwargs))
    added = tuple(range(len(outer), results.ndim))
    return np.moveaxis(results, added, tuple(range(axis, axis + first.ndim)))


def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    if not _is_plain(a) or type(axes) not in (int, list, tuple):
        return by_numpy(np.apply_over_axes, func, a, axes)
    result = a
    for given in [axes] if type(axes) is int else axes:
        axis = given + a.ndim if given < 0 else given
        rank, result = result.ndim, func(result, axis)
        if result.ndim != rank:
            result = np.expand_dims(result, axis)
        if result.ndim != rank:
            raise ValueError("function is not returning an array of the correct shape")
    return result


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    is_listed = type(condlist) in (list, tuple) and type(funclist) in (list, tuple)
    if not (
        _is_plain(x)
        and is_listed
        and 0 < len(condlist) <= len(funclist) <= len(condlist) + 1
        and all(_is_plain(condition) and condition.shape == x.shape for condition in condlist)
    ):
        return by_numpy(np.piecewise, x, condlist, funclist, *args, **kw)
    masks = [condition.astype(bool) for condition in condlist]
    if len(funclist) > len(masks):
        masks.append(~np.any(masks, axis=0))
    result = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := x[mask]).size > 0:
            result[mask] = piece(chosen, *args, **kw)
    return result


def _parts(function: Any, ary: Any, cuts: Any, axis: Any) -> Any:
    """Their number may depend on the data, if an array says where to cut."""
    if not (_is_plain(cuts) and cuts.ndim == 1 and cuts.dtype.kind == "i" and _is_plain(ary)):
        return by_numpy(function, ary, cuts, axis)
    if type(axis) is not int or not -ary.ndim <= axis < ary.ndim:
        return by_numpy(function, ary, cuts, axis)
    before, parts = (slice(None),) * (axis % ary.ndim), []
    for k in range(len(cuts) + 1):
        start = int(cuts[k - 1]) if k > 0 else 0
        stop = int(cuts[k]) if k < len(cuts) else ary.shape[axis]
        parts.append(ary[(*before, slice(start, stop))])
    return parts


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    return _parts(np.split, ary, indices_or_sections, axis)


def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    return _parts(np.array_split, ary, indices_or_sections, axis)


def call_vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A loop over the elements, which the function receives as Python numbers."""
    function, otypes = self.pyfunc, self.otypes
    if (
        kwargs
        or self.excluded
        or self.cache
        or self.signature is not None
        or not callable(function)
        or not all(_is_plain(x) or type(x) in (bool, int, float, complex) for x in args)
        or not any(_is_plain(x) and x.ndim > 0 for x in args)
        or any(np.size(x) == 0 for x in args)
    ):
        return by_numpy(np.vectorize.__call__, self, *args, **kwargs)
    arrays = [np.asarray(x) for x in args]
    like = functools.reduce(np.logical_and, arrays, np.array(True))  # for its shape and layout
    if np.ascontiguousarray(like) is not like:  # NumPy goes through it in memory order
        return by_numpy(np.vectorize.__call__, self, *args)
    if otypes is None:
        trial = function(*[x[(0,) * x.ndim] for x in arrays])
        if not isinstance(trial, int | float | complex | np.number | np.bool_):
            parts = trial if isinstance(trial, tuple) else (trial,)
            typed = np.vectorize(function, [np.asarray(part).dtype.char for part in parts])
            return by_numpy(np.vectorize.__call__, typed, *args)
        dtype = np.asarray(trial).dtype
    elif len(otypes) == 1 and np.dtype(otypes[0]).kind in _NUMERIC:
        dtype = np.dtype(otypes[0])
    else:
        return by_numpy(np.vectorize.__call__, self, *args)
    result = np.empty(like.shape, dtype)
    arrays = [np.broadcast_to(x, result.shape) for x in arrays]
    for place in np.ndindex(result.shape):
        result[place] = function(*[x[place].item() for x in arrays])
    return result


POLYFILLS: dict[Any, Callable[..., Any]] = {
    np.fromfunction: fromfunction,
    np.fromiter: fromiter,
    np.mask_indices: mask_indices,
    np.apply_along_axis: apply_along_axis,
    np.apply_over_axes: apply_over_axes,
    np.piecewise: piecewise,
    np.split: split,
    np.array_split: array_split,
    np.vectorize.__init__: np.vectorize.__init__,  # traced as it is, not called as NumPy's
    np.vectorize.__call__: call_vectorized,
}
