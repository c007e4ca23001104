"""Joining arrays, and copying their elements to other places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import indexing, layout, views
from framefuse.tracer.dialects.numpy.broadcasting import (
    align,
    as_element,
    assigned,
    check_cast,
    deliver,
    writable,
)
from framefuse.tracer.dialects.numpy.indexing import gather
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import BOOL, INT64, NUMPY_VERSION, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

_MAX_PARTS = 64  # beyond which one kernel is slower to build than NumPy is to copy
_LAST_AXIS = -1 if NUMPY_VERSION >= (2, 3) else None  # before, `take_along_axis` had no default


def _parts(xp: Namespace, arrays: Any) -> list[Term]:
    if isinstance(arrays, Term) and arrays.ndim > 1 and arrays.shape[0] in range(_MAX_PARTS):
        arrays = xp.unstack(arrays)
    if type(arrays) not in (list, tuple) or not arrays:
        raise NoRule("not a list of arrays")
    return [xp.strong(x) for x in arrays]


@expands("concatenate")
def concatenate(
    xp: Namespace,
    arrays: Any,
    /,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Term:
    parts = _parts(xp, arrays)
    if out is not None:
        raise NoRule("NumPy writes each part before it reads the next, which may be in `out`")
    if axis is None:
        if not isinstance(arrays, Term) and any(xp.term(x).is_weak for x in arrays):
            raise NoRule("a Python number among flattened arrays")
        parts, axis = [views.flat(x) for x in parts], 0
    if len({x.ndim for x in parts}) > 1 or not parts[0].ndim:
        raise WouldRaise("ranks differ")
    axis = xp.axis(axis, parts[0].ndim)
    shape = [
        sum(lengths) if k == axis else functools.reduce(xp.match, lengths)
        for k, lengths in enumerate(zip(*(x.shape for x in parts), strict=True))
    ]
    dtype = xp.dtype(dtype, xp.common_dtype(*parts))
    for x in parts:
        check_cast(x.dtype, dtype, casting)
    order = layout.joined_order(parts)
    if len(parts) > _MAX_PARTS:
        return xp.stand_in(dtype, tuple(shape), order)
    parts = [x.to(dtype) for x in parts]
    return xp.new(ops.CONCATENATE, *parts, dtype=dtype, shape=shape, order=order, axis=axis)


@expands("stack")
def stack(xp: Namespace, arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Term:
    parts = _parts(xp, arrays)
    if len({x.ndim for x in parts}) > 1:
        raise WouldRaise("ranks differ")
    if all(not x.is_array for x in parts) and not options and xp.axis(axis, 1) == 0:
        return deliver(xp.array(parts), out)
    axis = xp.static(axis)
    return concatenate(xp, [xp.expand_dims(x, axis) for x in parts], axis, out, **options)


@expands("vstack")
def vstack(xp: Namespace, tup: Any, **options: Any) -> Term:
    return concatenate(xp, [xp.atleast_2d(x) for x in _parts(xp, tup)], 0, None, **options)


@expands("hstack")
def hstack(xp: Namespace, tup: Any, **options: Any) -> Term:
    parts = [xp.atleast_1d(x) for x in _parts(xp, tup)]
    return concatenate(xp, parts, 0 if parts[0].ndim == 1 else 1, None, **options)


@expands("dstack")
def dstack(xp: Namespace, tup: Any) -> Term:
    return concatenate(xp, [xp.atleast_3d(x) for x in _parts(xp, tup)], 2)


@expands("column_stack")
def column_stack(xp: Namespace, tup: Any) -> Term:
    parts = _parts(xp, tup)
    return concatenate(xp, [x if x.ndim > 1 else xp.transpose(xp.atleast_2d(x)) for x in parts], 1)


@expands("append")
def append(xp: Namespace, arr: Any, values: Any, axis: Any = None) -> Term:
    given = [xp.term(arr), xp.term(values)]
    parts = _parts(xp, given)
    if NUMPY_VERSION >= (2, 6) and xp.common_dtype(*parts) != xp.common_dtype(*given):
        raise NoRule("NumPy warns that this promotion will change")
    return concatenate(xp, parts, axis)


@expands("block")
def block(xp: Namespace, arrays: Any) -> Term:
    def depths(item: Any) -> set[int]:
        return {n + 1 for part in item for n in depths(part)} if type(item) is list else {0}

    def blocks(item: Any) -> list[Term]:
        if type(item) is tuple or (type(item) is list and not item):
            raise NoRule("not a block")
        return (
            [x for part in item for x in blocks(part)] if type(item) is list else [xp.strong(item)]
        )

    parts = blocks(arrays)
    depth, *others = depths(arrays)
    if others or not depth or not all(map(layout.is_dense, parts)):
        raise NoRule("not evenly nested lists of dense blocks")
    ndim, dtype = max(depth, *(x.ndim for x in parts)), xp.common_dtype(*parts)

    def joined(item: Any, axis: int) -> Term:
        if type(item) is list:
            return concatenate(xp, [joined(part, axis + 1) for part in item], axis)
        return xp.array(xp.strong(item).to(dtype), copy=None, ndmin=ndim)

    return arranged(joined(arrays, ndim - depth), range(ndim))


def _counted(xp: Namespace, part: slice) -> Term:
    return xp.arange(0 if part.start is None else part.start, xp.term(part.stop), part.step)


def _shorthand(xp: Namespace, key: Any) -> list[Term]:
    """The items of `r_[...]` or `c_[...]`, among which Python numbers are weak."""
    items = key if type(key) is tuple else (key,)
    parts = [_counted(xp, x) if type(x) is slice else xp.term(x) for x in items]
    if not parts or any(x.ndim > 2 for x in parts):
        raise NoRule("not vectors and matrices")
    dtype = xp.common_dtype(*parts)
    return [x.to(dtype) for x in parts]


expands("r_")(lambda xp, _, key: concatenate(xp, [xp.atleast_1d(x) for x in _shorthand(xp, key)]))
expands("c_")(lambda xp, _, key: column_stack(xp, _shorthand(xp, key)))


@expands("roll")
def roll(xp: Namespace, a: Any, shift: Any, axis: Any = None) -> Term:
    x = xp.ndarray(a)
    if axis is None:
        rolled = roll(xp, views.flat(x), shift, 0)
        return rolled if x.ndim == 1 else xp.reshape(rolled, x.shape)
    shifts = [xp.offset(each) for each in xp.integers(shift)]
    axes = [xp.axis(k, x.ndim) for k in xp.integers(axis)]
    shifts, axes = (
        shifts * (len(axes) if len(shifts) == 1 else 1),
        axes * (len(shifts) if len(axes) == 1 else 1),
    )
    if len(shifts) != len(axes):
        raise WouldRaise("shifts and axes differ in number")
    index: list[Size] = list(AXES[: x.ndim])
    for k in set(axes):
        xp.assume(sizes.less(0, x.shape[k]))
        total = sum(n for n, other in zip(shifts, axes, strict=True) if other == k)
        if total != 0:
            index[k] = (AXES[k] - total) % x.shape[k]
    return gather(x, x.shape, index, layout.order_like(x))


def _fftshift(sign: int, xp: Namespace, x: Any, axes: Any = None) -> Term:
    x = xp.ndarray(x)
    axes = xp.axes(axes, x.ndim)
    return roll(xp, x, [sign * (x.shape[k] // 2) for k in axes], axes)


expands("fft.fftshift")(functools.partial(_fftshift, 1))
expands("fft.ifftshift")(functools.partial(_fftshift, -1))


@expands("tile")
def tile(xp: Namespace, A: Any, reps: Any) -> Term:
    x, counts = xp.asarray(A), xp.lengths(reps)
    if not layout.is_dense(x) and all(xp.same(count, 1, expect=False) for count in counts):
        raise NoRule("a plain copy, which keeps the layout")
    ndim = max(x.ndim, len(counts))
    counts = (1,) * (ndim - len(counts)) + counts
    lengths = (1,) * (ndim - x.ndim) + x.shape
    xp.assume(sizes.less(0, x.size))
    index = [
        AXES[k] if counts[k] == 1 else AXES[k] % lengths[k] for k in range(ndim - x.ndim, ndim)
    ]
    return gather(x, [m * n for m, n in zip(counts, lengths, strict=True)], index)


@expands("resize")
def resize(xp: Namespace, a: Any, new_shape: Any) -> Term:
    x, shape = views.flat(xp.ndarray(a)), xp.lengths(new_shape)
    xp.assume(sizes.less(0, x.size))
    return xp.reshape(gather(x, [sizes.product(shape)], [AXES[0] % x.size]), shape)


def _sources_of_repeats(xp: Namespace, repeats: Any, length: Size) -> Term:
    """Which element each place of the result has: the number of runs that end at or before it."""
    counts = _positions(xp, repeats).to(INT64)
    if counts.ndim != 1 or xp.library != "numpy":
        raise NoRule("not a vector of counts on the host")
    xp.assume(sizes.equal(counts.size, length))
    xp.assume(sizes.less(0, length))
    xp.assume(sizes.less(length, 2**31))
    xp.assume((counts >= 0) & (counts < 2**31))
    if type(repeats) in (list, tuple) and all(type(count) is int for count in repeats):
        total: Size = max(sum(repeats), 0)
    else:
        total = xp.python(xp.sum(counts), int).operand.size
        total.lower = 0  # type: ignore[union-attr]
    ends = xp.zeros(total + 1, np.int32)
    where_runs_end = indexing.Selection(counts.shape, [xp.cumsum(counts)])
    indexing.scatter(ends, where_runs_end, xp.term(np.int32(1)), ops.OPS["add"])
    return xp.cumsum(ends.view([total], [AXES[0]]), dtype=np.int32)


@expands("repeat", "ndarray.repeat")
def repeat(xp: Namespace, a: Any, repeats: Any, axis: Any = None) -> Term:
    x = xp.strong(a)
    x, axis = (views.flat(x), 0) if axis is None else (x, xp.axis(axis, x.ndim))
    if xp.ndim(repeats):
        sources = _sources_of_repeats(xp, repeats, x.shape[axis])
        selection = indexing.subscript(xp, x, (*[slice(None)] * axis, sources))
        return gather(x, selection.shape, selection.index)
    count = xp.integer(repeats)
    xp.assume(sizes.less(0, count))
    shape = [n * count if k == axis else n for k, n in enumerate(x.shape)]
    return gather(x, shape, [AXES[k] // count if k == axis else AXES[k] for k in range(x.ndim)])


def _pairs(given: Any, ndim: int) -> list[Sequence[Any]]:
    """A `(before, after)` pair for each axis, from any of the short forms that `pad` takes."""

    def stretched(items: Any, count: int) -> list[Any]:
        items = list(items) if type(items) in (list, tuple) else [items]
        if len(items) not in (1, count):
            raise NoRule("does not broadcast to a pair per axis")
        return items * (count // len(items))

    nested = type(given) in (list, tuple) and all(type(item) in (list, tuple) for item in given)
    return [stretched(pair, 2) for pair in stretched(given if nested else [given], ndim)]


def _mirrored(position: Size, period: Size, last: Size) -> Size:
    return sizes.minimum(position % period, last - position % period)


# Where each mode reads, for a position that may lie outside an axis of length n.
_PADDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "edge": lambda i, n: sizes.minimum(sizes.maximum(i, 0), n - 1),
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: _mirrored(i, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda i, n: _mirrored(i, 2 * n, 2 * n - 1),
}


@expands("pad")
def pad(
    xp: Namespace,
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
) -> Term:
    x = xp.ndarray(array)
    if not x.ndim or (
        mode != "constant" and (mode not in _PADDINGS or constant_values is not None)
    ):
        raise NoRule("an unusual mode")
    widths = [xp.lengths(pair) for pair in _pairs(pad_width, x.ndim)]
    order = layout.named_order("A", x.ndim, x)
    if mode == "constant":
        values = _pairs(0 if constant_values is None else constant_values, x.ndim)
        return _pad_with_constants(x, widths, values, order)
    index: list[Size] = list(AXES[: x.ndim])
    for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if before != 0 or after != 0:
            xp.assume(sizes.less(1 if mode == "reflect" else 0, length))
            index[axis] = _PADDINGS[mode](AXES[axis] - before, length)
    return gather(x, [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], index, order)


def _pad_with_constants(
    x: Term, widths: Sequence[Sequence[Size]], values: Sequence[Sequence[Any]], order: layout.Order
) -> Term:
    xp, padded = x.xp, x

    def border(axis: int, width: Size, value: Any) -> list[Term]:
        if xp.term(value).ndim:
            raise NoRule("constants given as an array")
        shape = [width if k == axis else n for k, n in enumerate(padded.shape)]
        return [] if width == 0 else [xp.full(shape, as_element(xp.strong(value), x.dtype))]

    for axis in range(x.ndim):
        before, after = map(functools.partial(border, axis), widths[axis], values[axis])
        if before or after:
            padded = concatenate(xp, [*before, padded, *after], axis)
    return x.copy(order) if padded is x else arranged(padded, order)


def _positions(xp: Namespace, indices: Any) -> Term:
    positions = xp.strong(indices)
    if positions.dtype.kind not in "iu" or not np.can_cast(positions.dtype, INT64):
        raise NoRule("indices that are not integers")
    return positions


@expands("take", "ndarray.take")
def take(
    xp: Namespace, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise"
) -> Term:
    x, positions = xp.ndarray(a), _positions(xp, indices)
    x, axis = (views.flat(x), 0) if axis is None else (x, xp.axis(axis, x.ndim))
    if mode not in ("raise", "wrap", "clip"):
        raise NoRule("an unusual mode")
    if mode != "raise":
        xp.assume(sizes.less(0, x.shape[axis]))
        wide, length = positions.to(INT64), x.shape[axis]
        positions = wide % length if mode == "wrap" else xp.clip(wide, 0, length - 1)
    key = (*[slice(None)] * axis, positions if positions.is_array else positions.copy(), ...)
    selection = indexing.subscript(xp, x, key)
    checked = selection.checked and mode == "raise"
    taken = gather(x, selection.shape, selection.index, checked=checked)
    return deliver(taken if taken.ndim else taken.element(), out)


def _along_axis(xp: Namespace, x: Term, indices: Any, axis: Any) -> indexing.Selection:
    positions = _positions(xp, indices)
    axis = xp.axis(axis, x.ndim)
    if positions.ndim != x.ndim:
        raise WouldRaise("ranks differ")
    shape, (positions,) = align([positions], [1 if k == axis else n for k, n in enumerate(x.shape)])
    index: list[Any] = [
        AXES[k] if xp.same(n, shape[k], expect=True) else 0
        for k, n in enumerate(x.shape)
        if k != axis
    ]
    index.insert(axis, indexing.index_array(positions, x.shape[axis]))
    return indexing.Selection(shape, index, range(x.ndim), [positions], checked=True)


@expands("take_along_axis")
def take_along_axis(xp: Namespace, arr: Any, indices: Any, axis: Any = _LAST_AXIS) -> Term:
    x = xp.ndarray(arr)
    selection = _along_axis(xp, x, indices, axis)
    order = layout.iteration_order(selection.arrays, x.ndim)
    return gather(x, selection.shape, selection.index, order, checked=True)


@expands("put_along_axis")
def put_along_axis(xp: Namespace, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    selection = _along_axis(xp, writable(arr), indices, axis)
    indexing.scatter(arr, selection, assigned(xp, values, arr.dtype, selection.shape))


@expands("compress")
def compress(xp: Namespace, condition: Any, a: Any, axis: Any = None) -> Term:
    x, mask = xp.ndarray(a), xp.ndarray(condition)
    x, axis = (views.flat(x), 0) if axis is None else (x, xp.axis(axis, x.ndim))
    if mask.ndim != 1:
        raise NoRule("not a vector of conditions")
    xp.assume(sizes.equal(mask.size, x.shape[axis]))
    return arranged(x.along(axis, mask.to(BOOL)), range(x.ndim))


expands("ndarray.compress")(lambda xp, a, condition, axis=None: compress(xp, condition, a, axis))
expands("extract")(lambda xp, condition, arr: compress(xp, xp.ravel(condition), arr))


@expands("putmask")
def putmask(xp: Namespace, a: Any, /, mask: Any, values: Any) -> None:
    target, mask, values = writable(a), xp.ndarray(mask), xp.term(values)
    if mask.shape != target.shape or values.shape not in ((), target.shape):
        raise NoRule("values that NumPy repeats")
    if xp.common_dtype(target, values) != target.dtype:
        raise NoRule("values of a wider dtype")
    xp.copyto(target, values, where=mask.to(BOOL))


@expands("put", "ndarray.put")
def put(xp: Namespace, a: Any, indices: Any, values: Any, /) -> None:
    target, positions, values = writable(a), views.flat(_positions(xp, indices)), xp.term(values)
    if not layout.is_dense(target) or values.ndim > 1 or values.dtype != target.dtype:
        raise NoRule("not a dense array, and values of its dtype")
    if values.ndim:  # which NumPy would repeat or cut short
        xp.assume(sizes.equal(values.size, positions.size))
    xp.reshape(target, -1)[positions] = values


@expands("ix_")
def open_mesh(xp: Namespace, *vectors: Any) -> tuple[Term, ...]:
    parts = [xp.ndarray(x) for x in vectors]
    if any(x.ndim != 1 or (x.size == 0) for x in parts):
        raise NoRule("not vectors")
    parts = [xp.flatnonzero(x) if x.dtype == BOOL else x for x in parts]
    return tuple(
        x.view([x.size if k == axis else 1 for k in range(len(parts))], [AXES[axis]])
        for axis, x in enumerate(parts)
    )


@expands("flat.getitem")
def flat_getitem(xp: Namespace, x: Term, key: Any) -> Term:
    if type(key) is not slice:
        key = _positions(xp, key) if isinstance(key, Term) and key.ndim == 1 else xp.integer(key)
    picked = views.flat(x)[key]
    return picked.copy() if picked.is_array else picked


@expands("flat.setitem")
def flat_setitem(xp: Namespace, x: Term, key: Any, value: Any) -> None:
    elements = xp.reshape(writable(x), -1) if layout.is_dense(x) else None
    if elements is None or xp.ndim(value) > 1:
        raise NoRule("not a run of elements")
    key = key if type(key) is slice else xp.integer(key)
    if xp.ndim(value):  # which NumPy would repeat or cut short
        xp.assume(sizes.equal(xp.size(value), elements[key].size))
        indexing.refuse_view_of(x, xp.term(value))
    elements[key] = value
