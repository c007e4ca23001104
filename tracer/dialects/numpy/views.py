"""Functions that give another view of the same memory, where they can."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes, elementwise, stretch
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import Namespace, Shape, Term


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    """For methods that take a sequence or its items."""
    return arguments[0] if len(arguments) == 1 else arguments


@expands("transpose")
def transpose(xp: Namespace, a: Any, axes: Any = None) -> Term:
    a = xp.ndarray(a)
    order = layout.fortran_order(a.ndim) if axes is None else xp.axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise WouldRaise("axes do not match the array")
    return a.permute(order)


@expands("ndarray.transpose")
def transpose_method(xp: Namespace, a: Term, *axes: Any) -> Term:
    return transpose(xp, a, _one_or_many(axes) if axes else None)


@expands("swapaxes", "ndarray.swapaxes")
def swapaxes(xp: Namespace, a: Any, axis1: Any, axis2: Any) -> Term:
    a = xp.ndarray(a)
    first, second = xp.axis(axis1, a.ndim), xp.axis(axis2, a.ndim)
    return a.permute([{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


expands("matrix_transpose", "linalg.matrix_transpose")(lambda xp, x, /: swapaxes(xp, x, -1, -2))


@expands("moveaxis")
def moveaxis(xp: Namespace, a: Any, source: Any, destination: Any) -> Term:
    a = xp.ndarray(a)
    sources, places = xp.axes(source, a.ndim), xp.axes(destination, a.ndim)
    if len(sources) != len(places) or source is None or destination is None:
        raise WouldRaise("sources and destinations differ in number")
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return a.permute([moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@expands("rollaxis")
def rollaxis(xp: Namespace, a: Any, axis: Any, start: Any = 0) -> Term:
    a = xp.ndarray(a)
    axis, start = xp.axis(axis, a.ndim), xp.static(start)
    if not 0 <= start <= a.ndim:
        raise NoRule("an unusual place")
    return moveaxis(xp, a, axis, start - (axis < start))


def _target_shape(xp: Namespace, total: Size, requested: Any) -> Shape:
    shape = xp.integers(requested)
    unknown = [k for k, n in enumerate(shape) if not xp.settle(sizes.at_most(0, n), expect=True)]
    if len(unknown) > 1:
        raise WouldRaise("more than one unknown length")
    if not unknown:
        xp.match(sizes.product(shape), total)
        return tuple(shape)
    known = sizes.product(n for axis, n in enumerate(shape) if axis != unknown[0])
    xp.require(sizes.less(0, known))
    xp.match(total % known, 0)
    shape[unknown[0]] = total // known
    return tuple(shape)


@expands("reshape")
def reshape(xp: Namespace, a: Any, shape: Any, order: Any = "C", *, copy: Any = None) -> Term:
    a = xp.ndarray(a)
    shape = _target_shape(xp, a.size, shape)
    if order == "F":
        return transpose(xp, reshape(xp, transpose(xp, a), shape[::-1], copy=copy))
    if order != "C":
        raise NoRule("an unusual order")
    if a.ndim > 1 and layout.has_foreign_strides(a) and not copy:
        xp.lowered = False  # only NumPy can tell whether it takes a copy
        return a.alias(ops.RESHAPE, shape, [layout.ForeignStride() for _ in shape])
    strides = None if copy else layout.reshaped_strides(a, shape)
    if strides is None:
        if copy is False:
            raise WouldRaise("a copy cannot be avoided")
        a, strides = a.copy(), xp.array_type(a.dtype, shape).strides
    return a.alias(ops.RESHAPE, shape, strides)


@expands("ndarray.reshape")
def reshape_method(xp: Namespace, a: Term, *shape: Any, order: Any = "C", copy: Any = None) -> Term:
    if not shape:
        raise WouldRaise("no shape")
    return reshape(xp, a, _one_or_many(shape), order, copy=copy)


def flat(x: Term) -> Term:
    """The elements in C order on one axis, for reading only: it may be a copy or `x` itself."""
    if x.ndim == 1:
        return x
    dense = x.is_array and x.strides == x.xp.array_type(x.dtype, x.shape).strides
    return (x if dense else x.copy()).alias(ops.RESHAPE, [x.size], [1])


def _in_order(a: Term, order: Any) -> Term:
    if order == "K" and 0 in a.strides:
        raise NoRule("the memory order of a broadcast array")
    axes = layout.named_order(order, a.ndim, a)
    return a if list(axes) == sorted(axes) else a.permute(axes)


@expands("ravel", "ndarray.ravel")
def ravel(xp: Namespace, a: Any, order: Any = "C") -> Term:
    a = _in_order(xp.asarray(a), order)
    return (a if layout.is_dense(a) else a.copy()).alias(ops.RESHAPE, [a.size], [1])


@expands("ndarray.flatten")
def flatten(xp: Namespace, a: Term, order: Any = "C") -> Term:
    return flat(_in_order(xp.asarray(a), order)).copy()


@expands("squeeze", "ndarray.squeeze")
def squeeze(xp: Namespace, a: Any, axis: Any = None) -> Term:
    a = xp.ndarray(a)
    if axis is None:
        if any(sizes.hint(n) is None and sizes.equal(n, 1).truth() is None for n in a.shape):
            raise NoRule("the rank depends on the data")
        dropped: Sequence[int] = [k for k, n in enumerate(a.shape) if xp.same(n, 1, expect=False)]
    else:
        dropped = xp.axes(axis, a.ndim)
        for k in dropped:
            xp.match(a.shape[k], 1)
    if not dropped:
        return a
    kept = [k for k in range(a.ndim) if k not in dropped]
    index = [AXES[kept.index(k)] if k in kept else 0 for k in range(a.ndim)]
    return a.view([a.shape[k] for k in kept], index)


@expands("expand_dims")
def expand_dims(xp: Namespace, a: Any, axis: Any) -> Term:
    a = xp.asarray(a)
    ndim = a.ndim + len(xp.integers(axis))
    added = xp.axes(axis, ndim)
    lengths = iter(a.shape)
    shape = [1 if k in added else next(lengths) for k in range(ndim)]
    return a.view(shape, [AXES[k] for k in range(ndim) if k not in added])


def _at_least(*added_by_rank: tuple[int, ...]) -> Any:
    def rule(xp: Namespace, *arrays: Any) -> Any:
        results = tuple(
            expand_dims(xp, a, added_by_rank[a.ndim]) if a.ndim < len(added_by_rank) else a
            for a in map(xp.asarray, arrays)
        )
        return _one_or_many(results)

    return rule


expands("atleast_1d")(_at_least((0,)))
expands("atleast_2d")(_at_least((0, 1), (0,)))
expands("atleast_3d")(_at_least((0, 1, 2), (0, 2), (2,)))


@expands("broadcast_to")
def broadcast_to(xp: Namespace, array: Any, shape: Any, subok: bool = False) -> Term:
    return stretch(xp.asarray(array), xp.lengths(shape))


@expands("broadcast_shapes")
def broadcast_shapes_rule(xp: Namespace, *shapes: Any) -> Shape:
    return broadcast_shapes(xp, (), *map(xp.lengths, shapes))


@expands("flip")
def flip(xp: Namespace, m: Any, axis: Any = None) -> Term:
    m = xp.ndarray(m)
    axes = xp.axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


expands("flipud")(lambda xp, m: flip(xp, m, 0))
expands("fliplr")(lambda xp, m: flip(xp, m, 1))


@expands("rot90")
def rot90(xp: Namespace, m: Any, k: Any = 1, axes: Any = (0, 1)) -> Term:
    m = xp.ndarray(m)
    plane = xp.axes(axes, m.ndim)
    if len(plane) != 2:
        raise WouldRaise("not a plane")
    turns = xp.static(xp.integer(k) % 4)
    flipped = flip(xp, m, ((), plane[1], plane, plane[0])[turns])
    return swapaxes(xp, flipped, *plane) if turns % 2 else flipped


@expands("diagonal", "ndarray.diagonal")
def diagonal(xp: Namespace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Term:
    a = xp.ndarray(a)
    rows, columns = xp.axes((axis1, axis2), a.ndim)
    offset = xp.offset(offset)
    starts = {rows: sizes.maximum(-offset, 0), columns: sizes.maximum(offset, 0)}
    length = sizes.minimum(*(a.shape[axis] - start for axis, start in starts.items()))
    kept = [axis for axis in range(a.ndim) if axis not in starts]
    index = [
        AXES[len(kept)] + starts[axis] if axis in starts else AXES[kept.index(axis)]
        for axis in range(a.ndim)
    ]
    shape = [*(a.shape[axis] for axis in kept), sizes.maximum(length, 0)]
    return a.view(shape, index, writeable=False)


expands("linalg.diagonal")(lambda xp, x, /, *, offset=0: diagonal(xp, x, offset, -2, -1))


@expands("lib.stride_tricks.sliding_window_view")
def sliding_window_view(
    xp: Namespace, x: Any, window_shape: Any, axis: Any = None, *, writeable: Any = False
) -> Term:
    x = xp.ndarray(x)
    window = xp.lengths(window_shape)
    axes = range(x.ndim) if axis is None else [xp.axis(k, x.ndim) for k in xp.integers(axis)]
    if len(axes) != len(window):
        raise WouldRaise("windows and axes differ in number")
    shape: list[Size] = list(x.shape)
    index: list[Size] = list(AXES[: x.ndim])
    for position, (k, width) in enumerate(zip(axes, window, strict=True), x.ndim):
        xp.require(sizes.at_most(width, shape[k]))
        shape[k] -= width - 1
        index[k] += AXES[position]
    return x.view([*shape, *window], index, writeable=bool(writeable))


def _are_cuts(given: Any) -> bool:
    return type(given) in (list, tuple, range) or (isinstance(given, Term) and given.ndim > 0)


@expands("array_split")
def array_split(xp: Namespace, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Term]:
    ary = xp.ndarray(ary)
    axis = xp.axis(axis, ary.ndim)
    if _are_cuts(indices_or_sections):
        cuts = [None, *xp.integers(indices_or_sections), None]
        return [ary.along(axis, slice(*bounds)) for bounds in itertools.pairwise(cuts)]
    count = xp.static(indices_or_sections)
    if count <= 0:
        raise WouldRaise("no sections")
    each, extra = ary.shape[axis] // count, xp.static(ary.shape[axis] % count)
    return [_section(ary, axis, k * each + min(k, extra), each + (k < extra)) for k in range(count)]


def _section(x: Term, axis: int, start: Size, length: Size) -> Term:
    index = [AXES[k] + (start if k == axis else 0) for k in range(x.ndim)]
    return x.view([length if k == axis else n for k, n in enumerate(x.shape)], index)


@expands("split")
def split(xp: Namespace, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Term]:
    parts = array_split(xp, ary, indices_or_sections, axis)
    if not _are_cuts(indices_or_sections):
        xp.match(xp.size(ary, axis) % len(parts), 0)
    return parts


@expands("hsplit")
def hsplit(xp: Namespace, ary: Any, indices_or_sections: Any) -> list[Term]:
    return split(xp, ary, indices_or_sections, 1 if xp.ndim(ary) > 1 else 0)


@expands("vsplit")
def vsplit(xp: Namespace, ary: Any, indices_or_sections: Any) -> list[Term]:
    xp.axis(1, xp.ndim(ary))
    return split(xp, ary, indices_or_sections, 0)


expands("dsplit")(lambda xp, ary, indices_or_sections: split(xp, ary, indices_or_sections, 2))


@expands("unstack")
def unstack(xp: Namespace, x: Any, /, *, axis: Any = 0) -> tuple[Term, ...]:
    x = xp.ndarray(x)
    axis = xp.axis(axis, x.ndim)
    return tuple(x.along(axis, k) for k in range(xp.static(x.shape[axis])))


def _part(z: Term, imaginary: bool) -> Term:
    dtype = np.dtype(z.dtype.char.lower())
    if not z.is_array:
        part = elementwise(ops.IMAG if imaginary else ops.REAL, dtype, z.to(z.dtype))
        return z.xp.python(part, float) if z.is_weak else part
    strides = [2 * stride for stride in z.strides]
    offset = dtype.itemsize * imaginary
    return z.alias(ops.REINTERPRET, z.shape, strides, dtype=dtype, offset=offset)


@expands("real")
def real(xp: Namespace, val: Any) -> Term:
    x = xp.term(val)
    if x.cls is bool:
        raise NoRule("the real part of a bool is an int")
    return _part(x, imaginary=False) if x.dtype.kind == "c" else x


@expands("imag")
def imag(xp: Namespace, val: Any) -> Term:
    x = xp.term(val)
    if x.dtype.kind != "c":
        raise NoRule("the imaginary part of a real array is a read-only one")
    return _part(x, imaginary=True)


def part(z: Term, name: str) -> Term:
    """The "real" or "imag" part for reading, which fuses with what made `z`."""
    return elementwise(ops.OPS[name], np.dtype(z.dtype.char.lower()), z)


@expands("ndarray.view")
def view(xp: Namespace, x: Term, dtype: Any = ...) -> Term:
    x = xp.ndarray(x)
    if dtype is ... or dtype is np.ndarray:
        return x.view(x.shape, AXES[: x.ndim])
    if dtype is None:
        raise NoRule("an explicit None")
    dtype = xp.dtype(dtype)
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new and (dtype.alignment <= x.dtype.alignment):
        return x.alias(ops.REINTERPRET, x.shape, x.strides, dtype=dtype, offset=0)
    if not x.ndim or dtype.alignment > x.dtype.alignment:
        raise NoRule("the view may be unaligned")
    xp.assume(sizes.equal(x.strides[-1], 1))
    for count in (x.shape[-1], *x.strides[:-1]):
        xp.assume(sizes.equal(count * old % new, 0))
    shape = [*x.shape[:-1], x.shape[-1] * old // new]
    strides = [*(stride * old // new for stride in x.strides[:-1]), 1]
    return x.alias(ops.REINTERPRET, shape, strides, dtype=dtype, offset=0)
