"""Copies with elements put in or taken out, choices by index, and flat positions."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import indexing, layout, views
from framefuse.tracer.dialects.numpy.broadcasting import align, as_element, choose, stretch
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import INT64, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_CHOICES = 16  # each is read for every element


def _along(xp: Namespace, arr: Any, axis: Any) -> tuple[Term, int]:
    x = xp.ndarray(arr)
    if xp.library != "numpy":
        raise NoRule("CuPy has rules of its own")
    return (views.flat(x), 0) if axis is None else (x, xp.axis(axis, x.ndim))


def _spliced(x: Term, axis: int, start: Size, stop: Size, *middle: Term) -> Term:
    """A copy with other parts in place of those from `start` to `stop`."""

    def part(first: Size, length: Size) -> Term:
        shape = [length if k == axis else n for k, n in enumerate(x.shape)]
        return x.view(shape, [AXES[k] + first * (k == axis) for k in range(x.ndim)])

    joined = x.xp.concatenate([part(0, start), *middle, part(stop, x.shape[axis] - stop)], axis)
    return arranged(joined, layout.named_order("A", x.ndim, x))


def _without(x: Term, axis: int, key: Any) -> Term:
    xp = x.xp
    if type(key) is slice or xp.ndim(key) != 1 or (x.ndim > 1 and axis):
        raise NoRule("not a vector of positions along the first axis")
    if not layout.is_dense(x) and x.ndim > 1:
        raise NoRule("the layout depends on the number of positions")
    kept = xp.ones(x.shape[axis], bool)
    kept[list(key) if type(key) is tuple else key] = False
    return x[kept]


@expands("delete")
def delete(xp: Namespace, arr: Any, obj: Any, axis: Any = None) -> Term:
    x, axis = _along(xp, arr, axis)
    if type(obj) is slice or xp.ndim(obj):
        return _without(x, axis, obj)
    position = indexing.position(xp, xp.integer(obj), x.shape[axis])
    if (dtype := getattr(obj, "dtype", INT64)).itemsize < 8:  # in which NumPy adds the length
        xp.assume(sizes.at_most(x.shape[axis], int(np.iinfo(dtype).max)))
    return _spliced(x, axis, position, position + 1)


@expands("insert")
def insert(xp: Namespace, arr: Any, obj: Any, values: Any, axis: Any = None) -> Term:
    (x, axis), index = _along(xp, arr, axis), xp.integer(obj)
    xp.require(sizes.at_most(index, x.shape[axis]))
    xp.require(sizes.at_most(-x.shape[axis], index))
    new = xp.array(values, x.dtype) if type(values) in (list, tuple) else xp.term(values)
    if new.ndim > x.ndim:
        raise NoRule("more axes than the array has")
    new = xp.moveaxis(xp.array(as_element(new, x.dtype), copy=None, ndmin=x.ndim), 0, axis)
    shape = [new.shape[k] if k == axis else n for k, n in enumerate(x.shape)]
    position = sizes.wrap(index, x.shape[axis])
    return _spliced(x, axis, position, position, stretch(new, shape))


def _indices(xp: Namespace, given: Any) -> Term:
    indices = xp.strong(given)
    if not np.can_cast(indices.dtype, INT64) or xp.library != "numpy":
        raise NoRule("not integers on the host")
    return indices.to(INT64)


def _confined(indices: Term, length: Size, mode: Any) -> Term:
    xp = indices.xp
    if not isinstance(mode, str) or mode not in ("raise", "wrap", "clip"):
        raise NoRule("an unusual mode")
    xp.assume(sizes.less(0, length))
    if mode == "raise":
        xp.assume((indices >= 0) & (indices < length))
        return indices
    return indices % length if mode == "wrap" else xp.clip(indices, 0, length - 1)


@expands("choose", "ndarray.choose")
def choose_by_index(xp: Namespace, a: Any, choices: Any, *, mode: Any = "raise") -> Term:
    if isinstance(choices, Term) and choices.ndim and choices.shape[0] in range(_MAX_CHOICES + 1):
        choices = [choices[k] for k in range(xp.static(choices.shape[0]))]
    if type(choices) not in (list, tuple) or not 0 < len(choices) <= _MAX_CHOICES:
        raise NoRule("not a few choices")
    options = [xp.strong(choice) for choice in choices]
    dtype = xp.common_dtype(*options)
    if dtype != xp.common_dtype(*map(xp.term, choices)):
        raise NoRule("versions of NumPy differ on Python numbers here")
    shape, (indices, *options) = align([_indices(xp, a), *options])
    if not shape:
        raise NoRule("no axes")
    indices, result = _confined(indices, len(options), mode), stretch(options[0].to(dtype), shape)
    for number, option in enumerate(options[1:], 1):
        result = choose(xp, xp.equal(indices, number), option.to(dtype), result)
    return result.copy()


@expands("ravel_multi_index")
def ravel_multi_index(xp: Namespace, multi_index: Any, dims: Any, mode: Any = "raise") -> Term:
    lengths = xp.lengths(dims)
    if isinstance(multi_index, Term) and multi_index.shape[:1] == (len(lengths),):
        multi_index = xp.unstack(multi_index)
    if type(multi_index) not in (list, tuple) or not lengths or len(multi_index) != len(lengths):
        raise NoRule("not one index for each axis")
    for length in lengths:  # so that their product cannot overflow
        xp.assume(sizes.less(length, 2 ** (62 // len(lengths))))
    shape, given = align([_indices(xp, each) for each in multi_index])
    if len(shape) > 1 and not all(map(layout.is_dense, given)):
        raise NoRule("the layout is the iterator's choice")
    first, *others = (_confined(each, n, mode) for each, n in zip(given, lengths, strict=True))
    total = functools.reduce(lambda t, pair: t * pair[1] + pair[0], zip(others, lengths[1:]), first)
    return total.copy() if shape else total.element()


@expands("unravel_index")
def unravel_index(xp: Namespace, indices: Any, shape: Any) -> tuple[Term, ...]:
    given, lengths = xp.strong(indices), xp.lengths(shape)
    if given.dtype.kind not in "iu" or not np.can_cast(given.dtype, INT64) or not lengths:
        raise NoRule("not integers, or no axes")
    if given.ndim and xp.library != "numpy":
        raise NoRule("a layout of CuPy's choosing")
    position = _confined(given.to(INT64), sizes.product(lengths), "raise")
    found = [position // sizes.product(lengths[k + 1 :]) % n for k, n in enumerate(lengths)]
    if not position.ndim:
        return tuple(found)
    table = xp.stack(found, -1)  # NumPy's results are the columns of one array
    table = arranged(table, [*layout.iteration_order([given], given.ndim), given.ndim])
    return tuple(table[..., axis] for axis in range(len(lengths)))
