"""New arrays: from nothing, from numbers, and as copies."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.sizes import AXES
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import (
    as_element,
    assigned,
    check_cast,
    fit,
    writable,
)
from framefuse.tracer.dialects.numpy.indexing import refuse_view_of, true_positions
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import (
    DType,
    Namespace,
    Shape,
    Term,
)
from framefuse.tracer.dialects.numpy.ufuncs import arranged, mask_argument

_MAX_PACKED = 256  # items of a nested list; NumPy converts a longer one
_SEQUENCES = (list, tuple, range)


def _nested(xp: Namespace, data: Any) -> tuple[tuple[int, ...], list[Term]]:
    """The lengths of the levels of a nested sequence, and its items in C order."""
    levels: list[int] = []
    items = [data]
    while items and all(type(item) in _SEQUENCES for item in items):
        if len(items) * len(items[0]) > _MAX_PACKED or len(set(map(len, items))) > 1:
            raise NoRule("a long or ragged sequence")
        levels.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return tuple(levels), [xp.term(item) for item in items]


def _from_sequence(xp: Namespace, data: Any, dtype: DType | None) -> Term:
    levels, items = _nested(xp, data)
    if not items:
        return empty(xp, levels, dtype)
    if dtype is None:
        if any(x.is_constant and x.cls is int and abs(x.operand) >= 2**63 for x in items):
            raise NoRule("an int beyond 64 bits")
        dtype = functools.reduce(np.promote_types, (x.dtype for x in items))
    items = [as_element(x, dtype) for x in items]
    if all(not x.is_array for x in items) or (xp.library == "numpy" and not items[0].ndim):
        if any(x.ndim for x in items):
            raise WouldRaise("a ragged sequence")
        return xp.new(ops.PACK, *(x.element() for x in items), dtype=dtype, shape=levels)
    stacked = arranged(xp.stack(items), range(items[0].ndim + 1))
    return stacked if len(levels) == 1 else xp.reshape(stacked, (*levels, *items[0].shape))


@expands("array")
def array(
    xp: Namespace,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: Any = 0,
) -> Term:
    dtype, order = xp.dtype(dtype, None), order or "K"
    fresh = not (isinstance(object, Term) and object.is_array)
    if type(object) in _SEQUENCES:
        x = _from_sequence(xp, object, dtype)
        x = arranged(x, layout.named_order(order, x.ndim, x))
    elif fresh:
        x = xp.strong(object) if dtype is None else xp.term(object)
        x = (as_element(x, dtype) if dtype is not None and x.is_weak else x).copy(dtype=dtype)
    elif copy or not _satisfies(object, dtype, order):
        x, fresh = object.copy(layout.named_order(order, object.ndim, object), dtype), True
    elif dtype is not None and dtype.char != object.dtype.char:
        raise NoRule("a view under an equivalent dtype")
    else:
        x = object
    if fresh and copy is False:
        raise WouldRaise("a copy cannot be avoided")
    missing = xp.static(ndmin) - x.ndim
    return xp.expand_dims(x, tuple(range(missing))) if missing > 0 else x


def _satisfies(x: Term, dtype: DType | None, order: Any) -> bool:
    if dtype is not None and dtype != x.dtype:
        return False
    return order in ("K", "A") or layout.is_dense(x, layout.named_order(order, x.ndim))


@expands("asarray", "asanyarray")
def asarray(
    xp: Namespace, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None
) -> Term:
    return array(xp, a, dtype, copy=copy, order=order)


@expands("ascontiguousarray")
def ascontiguousarray(xp: Namespace, a: Any, dtype: Any = None) -> Term:
    return array(xp, a, dtype, copy=None, order="C", ndmin=1)


@expands("asfortranarray")
def asfortranarray(xp: Namespace, a: Any, dtype: Any = None) -> Term:
    return array(xp, a, dtype, copy=None, order="F", ndmin=1)


@expands("copy")
def copy(xp: Namespace, a: Any, order: Any = "K", subok: bool = False) -> Term:
    return array(xp, a, order=order)


@expands("ndarray.copy")
def copy_method(xp: Namespace, a: Term, order: Any = "C") -> Term:
    return a.copy(layout.named_order(order, a.ndim, a)) if a.is_array else a


@expands("ndarray.astype")
def astype(
    xp: Namespace,
    x: Term,
    dtype: Any,
    order: Any = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: Any = True,
) -> Term:
    dtype = xp.dtype(dtype)
    check_cast(x.dtype, dtype, casting)
    if not x.is_array:
        return x.to(dtype)
    return array(xp, x, dtype, copy=True if copy or order == "A" else None, order=order)


@expands("astype")
def astype_function(xp: Namespace, x: Any, dtype: Any, /, *, copy: Any = True) -> Term:
    return astype(xp, xp.ndarray(x), dtype, copy=copy)


def _allocate(xp: Namespace, shape: Shape, dtype: DType, order: layout.Order, fill: Any) -> Term:
    if fill is None:
        return xp.new(ops.EMPTY, dtype=dtype, shape=shape, order=order, array=True)
    x = xp.term(fill)
    source = fit((x if x.cls is int else xp.strong(x)).to(dtype), shape)
    return xp.new(ops.CAST, source, dtype=dtype, shape=shape, order=order, array=True)


def _filled(fill: Any, xp: Namespace, shape: Any, dtype: Any = None, order: Any = "C") -> Term:
    shape = xp.lengths(shape)
    return _allocate(xp, shape, xp.dtype(dtype), layout.named_order(order, len(shape)), fill)


def _filled_like(
    fill: Any,
    xp: Namespace,
    a: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> Term:
    a = xp.strong(a)
    shape = a.shape if shape is None else xp.lengths(shape)
    axes = layout.named_order(order, len(shape), a)
    return _allocate(xp, shape, xp.dtype(dtype, a.dtype), axes, fill)


empty = functools.partial(_filled, None)
for _name, _fill in (("empty", None), ("zeros", 0), ("ones", 1)):
    expands(_name)(functools.partial(_filled, _fill))
    expands(f"{_name}_like")(functools.partial(_filled_like, _fill))


@expands("ndarray")
def uninitialised(xp: Namespace, shape: Any, dtype: Any = None, *, order: Any = None) -> Term:
    return empty(xp, shape, dtype, order or "C")


@expands("full")
def full(xp: Namespace, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Term:
    value = xp.strong(fill_value) if dtype is None else xp.term(fill_value)
    return _filled(value, xp, shape, xp.dtype(dtype, value.dtype), order)


@expands("full_like")
def full_like(
    xp: Namespace,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> Term:
    return _filled_like(xp.term(fill_value), xp, a, dtype, order, subok, shape)


@expands("ndarray.fill")
def fill(xp: Namespace, a: Term, value: Any) -> None:
    if xp.term(value).ndim:
        raise NoRule("not a scalar")
    xp.emit(ops.ASSIGN, writable(a), as_element(xp.term(value), a.dtype))


@expands("copyto")
def copyto(
    xp: Namespace, dst: Any, src: Any, casting: str = "same_kind", where: Any = True
) -> None:
    target, source = writable(dst), xp.term(src)
    given = xp.common_dtype(target, source) if source.is_weak else source.dtype
    check_cast(given, target.dtype, casting)
    value = assigned(xp, source.to(given).to(target.dtype), target.dtype, target.shape)
    if where is not True:
        value = xp.where(fit(mask_argument(xp, where), target.shape), value, target)
    xp.emit(ops.ASSIGN, target, value)


def _diagonal_offsets(xp: Namespace, rows: Any, columns: Any) -> Term:
    return xp.iota(xp.lengths((rows, rows if columns is None else columns)), AXES[1] - AXES[0])


@expands("eye")
def eye(
    xp: Namespace, N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: Any = "C"
) -> Term:
    on_diagonal = xp.equal(_diagonal_offsets(xp, N, M), xp.offset(k))
    return on_diagonal.copy(layout.named_order(order, 2), xp.dtype(dtype))


expands("identity")(lambda xp, n, dtype=None: eye(xp, n, dtype=dtype))


@expands("tri")
def tri(xp: Namespace, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Term:
    return (_diagonal_offsets(xp, N, M) <= xp.offset(k)).to(xp.dtype(dtype))


@expands("tril")
def tril(xp: Namespace, m: Any, k: Any = 0) -> Term:
    m = _matrices(xp, m)
    return xp.where(xp.tri(*m.shape[-2:], k, bool), m, m.dtype.type(0))


@expands("triu")
def triu(xp: Namespace, m: Any, k: Any = 0) -> Term:
    m = _matrices(xp, m)
    return xp.where(xp.tri(*m.shape[-2:], xp.offset(k) - 1, bool), m.dtype.type(0), m)


def _triangle_indices(is_upper: bool, xp: Namespace, n: Any, k: Any = 0, m: Any = None) -> Any:
    for length in xp.integers([n, n if m is None else m]):
        xp.assume(sizes.at_most(0, length))  # NumPy takes a negative one for 0
    offsets, k = _diagonal_offsets(xp, n, m), xp.offset(k)
    if xp.library != "numpy":
        raise NoRule("a layout of CuPy's choosing")
    return tuple(true_positions(offsets >= k if is_upper else offsets <= k))


def _triangle_indices_from(is_upper: bool, xp: Namespace, arr: Any, k: Any = 0) -> Any:
    if xp.ndarray(arr).ndim != 2:
        raise NoRule("not a matrix")
    rows, columns = xp.shape(arr)
    return _triangle_indices(is_upper, xp, rows, k, columns)


for _name, _is_upper in (("tril", False), ("triu", True)):
    expands(f"{_name}_indices")(functools.partial(_triangle_indices, _is_upper))
    expands(f"{_name}_indices_from")(functools.partial(_triangle_indices_from, _is_upper))


def _matrices(xp: Namespace, m: Any) -> Term:
    m = xp.term(m)
    if m.ndim < 2:
        raise NoRule("not a matrix")
    return m


@expands("diag")
def diag(xp: Namespace, v: Any, k: Any = 0) -> Term:
    v = xp.ndarray(v)
    if v.ndim == 2:
        return xp.diagonal(v, k)
    if v.ndim != 1:
        raise NoRule("not a vector or a matrix")
    k = xp.static(k)
    columns = xp.pad(v, (max(k, 0), max(-k, 0))) if k else v
    return xp.where(eye(xp, columns.size, k=k, dtype=bool), columns, v.dtype.type(0))


@expands("diag_indices")
def diag_indices(xp: Namespace, n: Any, ndim: Any = 2) -> tuple[Term, ...]:
    return (xp.arange(n),) * xp.static(ndim)


@expands("diag_indices_from")
def diag_indices_from(xp: Namespace, arr: Any) -> tuple[Term, ...]:
    x = xp.ndarray(arr)
    if x.ndim < 2:
        raise NoRule("not a matrix")
    return diag_indices(xp, functools.reduce(xp.match, x.shape), x.ndim)


expands("diagflat")(lambda xp, v, k=0: diag(xp, xp.ravel(v), k))


@expands("fill_diagonal")
def fill_diagonal(xp: Namespace, a: Any, val: Any) -> None:
    target, value = writable(a), xp.term(val)
    if target.ndim != 2 or value.ndim > 1:
        raise NoRule("not a scalar or a vector, on a matrix")
    diagonal = target.view([sizes.minimum(*target.shape)], [AXES[0], AXES[0]])
    if value.ndim:  # which NumPy would repeat or cut short
        xp.assume(sizes.equal(value.size, diagonal.size))
        refuse_view_of(target, value)
    xp.emit(ops.ASSIGN, diagonal, as_element(value, target.dtype))
