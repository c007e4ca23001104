"""Subscripts, for reading and for writing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.ir import Node
from framefuse.graph.ops import Op
from framefuse.graph.sizes import AXES, Expr, Size, Symbol
from framefuse.graph.types import ArrayType
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import (
    align,
    as_element,
    assigned,
    fit,
    stretch,
    writable,
)
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import BOOL, INT64, UINT64, Namespace, Shape, Term

_LIMITS = (2**62, 2**63 - 1, 2**31)  # of a slice's start, stop and step


def position(xp: Namespace, index: Size, length: Size) -> Size:
    """An integer subscript, checked and counted from the start."""
    xp.require(sizes.less(index, length))
    xp.require(sizes.at_most(-length, index))
    return sizes.wrap(index, length)


def resolve_slice(xp: Namespace, key: slice, length: Size) -> tuple[Size, Size, Size]:
    """The first position, the step, and the number of elements."""
    start, stop, step = (None if n is None else xp.integer(n) for n in _parts(key))
    if not any(isinstance(n, Expr) for n in (start, stop, step, length)):
        if step == 0:
            raise WouldRaise("a step of zero")
        picked = range(length)[start:stop:step]  # type: ignore[arg-type,index]
        return (picked.start if picked else 0), (picked.step if picked[1:] else 1), len(picked)
    if any(isinstance(n, int) and abs(n) > most for n, most in zip((start, stop, step), _LIMITS)):
        raise NoRule("arithmetic on these bounds could overflow")
    step = 1 if step is None else step
    forward = xp.settle(sizes.less(0, step), expect=sizes.estimate(step) >= 0)
    if not forward:
        xp.require(sizes.less(step, 0))
    low, high = (0, length) if forward else (-1, length - 1)
    first = (low if forward else high) if start is None else sizes.wrap(start, length)
    last = (high if forward else low) if stop is None else sizes.wrap(stop, length)
    plain_first, plain_last = _unwrapped(start, first), _unwrapped(stop, last)
    lesser, greater = (plain_first, plain_last) if forward else (plain_last, plain_first)
    # Bounds that need no clamping now are guarded to need none, which keeps the length affine.
    # Any others get the general expression, so a slice causes at most one recompile.
    floors = [n for n, bound in ((plain_first, start), (plain_last, stop)) if bound is not None]
    margins = [greater - lesser, high - greater, lesser - low, *floors]
    unproved = [margin for margin in margins if not sizes.nonnegative(margin)]
    if all((hint := sizes.hint(margin)) is not None and hint >= 0 for margin in unproved):
        for margin in unproved:
            xp.require(sizes.at_most(0, margin))
        first, span = plain_first, greater - lesser
    else:
        first, last = (sizes.minimum(sizes.maximum(n, low), high) for n in (first, last))
        span = sizes.maximum(last - first if forward else first - last, 0)
    stride = step if forward else -step
    return first, step, (span + stride - 1) // stride


def _parts(key: slice) -> tuple[Any, Any, Any]:
    return key.start, key.stop, key.step


def _unwrapped(bound: Size | None, wrapped: Size) -> Size:
    """A slice's bound, on the guess that one of unknown sign is not negative."""
    return bound if bound is not None and isinstance(wrapped, sizes.Apply) else wrapped


@attrs.define
class Selection:
    """The elements that a subscript picks: element AXES of it is `x[index]`."""

    shape: Shape
    index: list[Any]  # per axis of x: a size over AXES, or an integer array
    array_axes: range = range(0)  # the axes that index arrays span
    arrays: Sequence[Term] = ()
    is_element: bool = False
    checked: bool = False  # whether an index array may be out of range


def _items(xp: Namespace, key: Any) -> list[Any]:
    """Each part of a subscript as None, `...`, a slice, a size or an array."""
    items: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if item is None or item is Ellipsis or type(item) in (slice, int) or isinstance(item, Expr):
            items.append(item)
            continue
        is_empty_list = type(item) in (list, tuple) and not item
        x = xp.array(item, INT64) if is_empty_list else xp.term(item)
        if x.dtype.kind not in "biu":
            raise WouldRaise("not a valid index")
        if x.dtype == BOOL and not x.ndim:
            raise NoRule("a boolean scalar as an index")
        items.append(_brought_over(x) if x.is_array else xp.integer(x))
    return items


def _brought_over(x: Term) -> Term:
    """An index array, where the indexed array lives. A fresh `np.arange` is made there anew."""
    if x.operand.type.library == x.xp.library:
        return x
    for node in _while_unchanged(x):
        if node.call and node.call.expansion and x.operand in node.results:
            last = node.call.expansion[-1]
            if last.op is ops.IOTA and last.result is x.operand:
                return x.xp.iota(x.shape, last.kwargs["size"])
    raise NoRule("the index array has to be copied to the device")


def _while_unchanged(x: Term) -> Iterator[Node]:
    """The calls before this one, latest first, back to the last that may have written to `x`."""
    for node in x.xp.recent_nodes() if x.given else ():
        if node.call is None or node.call.effect:
            return
        for kind in (value.type for value in node.writes):
            if not isinstance(kind, ArrayType) or _may_share(kind, x.operand.type):
                return
        yield node


def refuse_view_of(target: Term, source: Term) -> None:
    """For functions that copy one element after another, and so read what they have written."""
    if _owner(source) is _owner(target):
        raise NoRule("the source is part of the target")


def _owner(x: Term) -> Any:
    """The array that `x` is a view of, as far as the recent calls tell."""
    owner = x.operand
    for node in x.xp.recent_nodes():
        if owner in node.results and node.aliases:
            owner = node.aliases[0]
    return owner


def _may_share(a: ArrayType, b: ArrayType) -> bool:
    return a.library == b.library and a.dtype.itemsize == b.dtype.itemsize


def _axes_taken(item: Any) -> int:
    if isinstance(item, Term) and item.dtype == BOOL:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def select(xp: Namespace, x: Term, items: list[Any]) -> Selection:
    spare = x.ndim - sum(map(_axes_taken, items))
    ellipses = sum(item is Ellipsis for item in items)
    if spare < 0 or ellipses > 1:
        raise WouldRaise("too many indices")
    if len(items) == x.ndim and all(map(_is_integer, items)):
        items = [xp.integer(item) for item in items]
    advanced = any(isinstance(item, Term) for item in items)

    lengths: list[Size] = []  # of the axes that slices and None make
    sliced: dict[int, tuple[Size, Size, int]] = {}
    index: list[Any] = []
    places: list[int] = []  # where among the items the advanced ones are
    first_advanced, checked = 0, False

    def add_slice(start: Size, step: Size, count: Size) -> None:
        sliced[len(index)] = (start, step, len(lengths))
        index.append(None)
        lengths.append(count)

    for place, item in enumerate(items if ellipses else [*items, Ellipsis]):
        if item is None:
            lengths.append(1)
        elif item is Ellipsis:
            for _ in range(spare):
                add_slice(0, 1, x.shape[len(index)])
        elif type(item) is slice:
            add_slice(*resolve_slice(xp, item, x.shape[len(index)]))
        else:
            first_advanced = first_advanced if places else len(lengths)
            places.append(place)
            if not isinstance(item, Term):
                index.append(position(xp, item, x.shape[len(index)]))
            elif item.dtype == BOOL:
                _match_mask(item, x.shape[len(index) :])
                index.extend(true_positions(item))
            else:
                index.append(index_array(item, x.shape[len(index)]))
                checked = checked or xp.library == "numpy"

    array_shape: Shape = ()
    arrays: Sequence[Term] = ()
    if advanced:
        array_shape, arrays = align([item for item in index if isinstance(item, Term)])
    adjacent = bool(places) and places[-1] - places[0] == len(places) - 1
    first = first_advanced if adjacent else 0
    shape = (*lengths[:first], *array_shape, *lengths[first:])
    end = first + len(array_shape)
    for axis, (start, step, k) in sliced.items():
        index[axis] = start + step * AXES[k if k < first else k + len(array_shape)]
    spread = (a.spread(range(end - a.ndim, end), len(shape)) if a.ndim else a for a in arrays)
    index = [next(spread) if isinstance(item, Term) else item for item in index]
    is_element = not shape and not ellipses and not advanced
    return Selection(shape, index, range(first, end), arrays, is_element, checked)


def _is_integer(item: Any) -> bool:
    return not item.ndim if isinstance(item, Term) else isinstance(item, int | Expr)


def index_array(indices: Term, length: Size) -> Term:
    if indices.xp.library == "cupy":  # which wraps around any number of times
        indices.xp.assume(sizes.less(0, length))
        return indices.to(INT64) % length
    if indices.dtype == "uint8" and (sizes.hint(length) or 0) >= 256:
        indices.xp.builder.decide(sizes.at_most(256, length))  # a guard is cheaper than the check
    return indices.to(INT64) if indices.dtype == UINT64 else indices


def _match_mask(mask: Term, shape: Sequence[Size]) -> None:
    for own, wanted in zip(mask.shape, shape, strict=False):
        if own == 0 and wanted != 0:
            raise NoRule("an empty mask fits any axis")
        mask.xp.match(own, wanted)


def true_positions(mask: Term) -> list[Term]:
    """As `nonzero`, with each array dense."""
    count = _count(mask)
    return [compress(mask.xp.iota(mask.shape, axis), mask, count) for axis in AXES[: mask.ndim]]


def _count(mask: Term) -> Size:
    """How many are true: the symbol of an earlier selection while the mask cannot have changed."""
    for node in _while_unchanged(mask):
        for primitive in (node.call and node.call.expansion) or ():
            if primitive.op is ops.COMPRESS and primitive.args[1] is mask.operand:
                count = primitive.result.type.shape[0]
                if any(count in result.sizes() for result in node.results):
                    return count
    return Symbol(lower=0, upper=mask.size)


def compress(x: Term, mask: Term, count: Size | None = None) -> Term:
    shape = (_count(mask) if count is None else count, *x.shape[mask.ndim :])
    inner = layout.without_axes(layout.order_like(x), range(mask.ndim))
    order = [0, *(axis + 1 for axis in inner)] if x.xp.library == "numpy" else None
    return x.xp.new(ops.COMPRESS, x, mask, dtype=x.dtype, shape=shape, order=order)


def _is_whole(item: Any) -> bool:
    return type(item) is slice and _parts(item) == (None, None, None)


def _trailing_mask(x: Term, items: list[Any]) -> Term | None:
    """The mask of `x[..., mask]` or `x[:, :, mask]`, if a pass over all of `x` is worth making.

    A vector often picks a few columns, which the host reaches sooner by their positions.
    """
    *before, mask = items or [None]
    if not isinstance(mask, Term) or mask.dtype != BOOL or mask.ndim > x.ndim:
        return None
    is_last = len(before) == x.ndim - mask.ndim and all(map(_is_whole, before))
    if not is_last and not (len(before) == 1 and before[0] is Ellipsis):
        return None
    if mask.ndim == 1 and x.xp.library == "numpy":
        return None
    _match_mask(mask, x.shape[x.ndim - mask.ndim :])
    return mask


def _leading_mask(x: Term, items: list[Any]) -> Term | None:
    """The mask of a subscript such as `x[mask]` or `x[mask, :]`."""
    if not items or not isinstance(mask := items[0], Term) or mask.dtype != BOOL:
        return None
    rest = items[1:]
    if not all(map(_is_whole, rest)) or mask.ndim + len(rest) > x.ndim:
        return None
    _match_mask(mask, x.shape)
    return mask


def _gathered_order(x: Term, selection: Selection) -> layout.Order | None:
    """Index arrays make the slowest axes; the others keep the order that they have in `x`."""
    if x.xp.library == "cupy":
        return None
    spanned = selection.array_axes
    others = [axis for axis in range(len(selection.shape)) if axis not in spanned]
    if all(selection.shape[axis] == 1 for axis in others):
        outer = layout.iteration_order(selection.arrays, len(spanned))
        return [*(spanned[axis] for axis in outer), *others]
    source = {
        axis: k
        for k, item in enumerate(selection.index)
        for axis in others
        if isinstance(item, Expr) and AXES[axis] in item.symbols
    }
    ranks = list(layout.order_like(x))
    return [*spanned, *sorted(others, key=lambda k: ranks.index(source[k]) if k in source else 0)]


def gather(
    x: Term,
    shape: Sequence[Size],
    index: Sequence[Any],
    order: layout.Order | None = None,
    *,
    checked: bool = False,
) -> Term:
    options = {} if checked else {"checked": False}
    return x.xp.new(
        ops.GATHER, x, *index, dtype=x.dtype, shape=shape, order=order, array=True, **options
    )


def _refuse_empty(selection: Selection) -> None:
    sliced = (n for axis, n in enumerate(selection.shape) if axis not in selection.array_axes)
    if selection.checked and any(sizes.hint(n) == 0 for n in sliced):
        raise NoRule("indices are checked although nothing is selected")


@expands("operator.getitem")
def getitem(xp: Namespace, x: Any, key: Any) -> Term:
    if not isinstance(x, Term) or not x.is_array:
        raise NoRule("not an array")
    items = _items(xp, key)
    mask = _leading_mask(x, items)
    if mask is not None:
        return compress(x, mask)
    selection = select(xp, x, items)
    if selection.arrays:
        _refuse_empty(selection)
        order = _gathered_order(x, selection)
        return gather(x, selection.shape, selection.index, order, checked=selection.checked)
    if selection.is_element and xp.library == "numpy":
        return xp.new(ops.LOAD, x, dtype=x.dtype, index=tuple(selection.index))
    return x.view(selection.shape, selection.index)


@expands("operator.setitem")
def setitem(xp: Namespace, x: Any, key: Any, value: Any) -> None:
    x = writable(x)
    items = _items(xp, key)
    mask = _leading_mask(x, items)
    if mask is not None:
        _place(x, mask, value)
        return
    if (mask := _trailing_mask(x, items)) is not None and not xp.ndim(value):
        _place(x, stretch(mask, x.shape), value)
        return
    selection = select(xp, x, items)
    if selection.arrays:
        scatter(x, selection, assigned(xp, value, x.dtype, selection.shape))
    elif selection.is_element and xp.library == "numpy":
        if xp.term(value).ndim:
            raise NoRule("a sequence is assigned to an element")
        element = as_element(xp.term(value), x.dtype).element()
        xp.emit(ops.STORE, x, element, index=tuple(selection.index))
    else:
        source = assigned(xp, value, x.dtype, selection.shape)
        whole = selection.shape == x.shape and selection.index == list(AXES[: x.ndim])
        xp.emit(ops.ASSIGN, x if whole else x.view(selection.shape, selection.index), source)


def scatter(x: Term, selection: Selection, values: Term, combine: Op | None = None) -> None:
    _refuse_empty(selection)
    options = {} if selection.checked else {"checked": False}
    x.xp.emit(
        ops.SCATTER, x, values, *selection.index, shape=selection.shape, combine=combine, **options
    )


def _place(x: Term, mask: Term, value: Any) -> None:
    xp = x.xp
    values = xp.array(value, x.dtype) if type(value) in (list, tuple) else xp.term(value)
    row = x.shape[mask.ndim :]
    if values.ndim > len(row) + 1:
        raise NoRule("more axes than the selection has")
    shape = (values.shape[0], *row) if values.ndim > len(row) else row
    xp.emit(ops.PLACE, x, mask, fit(as_element(values, x.dtype), shape))


def subscript(xp: Namespace, x: Term, key: Any) -> Selection:
    return select(xp, x, _items(xp, key))
