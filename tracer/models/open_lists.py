"""Lists whose length or indices are known only at run time.

Such a list or deque is real, and the graph calls its methods. If all its items have one type, or
are numbers or like tuples of numbers, those that are read back are too; if they are at least plain
data, the library takes over from there.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.records import Record, Take
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import (
    INERT,
    INT,
    ArrayType,
    ObjectType,
    ScalarType,
    TensorType,
    contiguous_strides,
    scalar_type_of,
)
from framefuse.tracer.context import Context
from framefuse.tracer.models import array_items, given, item_types, items, shared_lists
from framefuse.tracer.models.array_items import Row
from framefuse.tracer.models.item_types import ItemType, common_type, holds_numbers, holds_objects
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.variables import (
    NONE,
    Choice,
    Compound,
    Const,
    Data,
    Field,
    Nested,
    Object,
    Prefix,
    Slice,
    Suffix,
    Tuple,
    Variable,
    is_const,
)

_ROWS = "reading rows at run time"
_LONGEST_TABLE = 256
OPENING = (list, deque)
_INDEXED = ("__setitem__", "__delitem__", "insert", "pop", "rotate")
_TAKING = ("pop", "popleft", "heappop", "heapreplace", "heappushpop")


def contents(cx: Context, target: Object) -> Tuple | Suffix:
    """The stored items; a long list of like numbers from outside counts as open from the start."""
    stored = items.stored_items(cx, target)
    kind = given.kind_if_long(cx, target) if stored.form is Prefix.SOURCE else None
    return stored if kind is None else Suffix(stored.parts, kind)


def summary(cx: Context, target: Object) -> Suffix:
    """Contents that tell only the type of the items."""
    return Suffix((), item_types.kind_of(cx, [contents(cx, target)]))


def is_open(cx: Context, variable: Variable) -> bool:
    if not isinstance(variable, Object) or variable.cls not in OPENING:
        return False
    return contents(cx, variable).form not in (None, Prefix.SOURCE)


def readable(cx: Context, kind: Any, why: str) -> Any:
    """The kind, if such items can be taken out of a container when the graph runs."""
    if holds_objects(kind):
        if isinstance(kind, Prefix) or cx.path.is_differentiated():
            raise GraphBreak(why, "use an array", needs_constant=True)
        if not cx.may_try(_ROWS):
            raise GraphBreak(
                f"{why}, and then {cx.opaque[_ROWS]}", "use an array", needs_constant=True
            )
    return kind


def item_type(cx: Context, target: Object, *added: Variable) -> ItemType:
    kind = common_type(cx, [_in_full(cx, target), Tuple(added)])
    return readable(cx, kind, "a list of objects is read at a place that is known only at run time")


def is_searchable(cx: Context, listed: Variable, item: Variable) -> bool:
    """Whether it is open, and comparing its items with this one runs no code of the user's."""
    target: Any = cx.resolve(listed)
    return is_open(cx, target) and holds_numbers(
        common_type(cx, [contents(cx, target), Tuple((item,))])
    )


def length(cx: Context, target: Object) -> Variable:
    count: Any = cx.effect(len, target, returns=INT, can_fail=False)
    count.value.size = Symbol(lower=len(contents(cx, target).parts))
    return count


def new(cx: Context, handle: Variable, kind: ItemType) -> Object:
    """For a list that a call has just made."""
    return cx.new(list, {Field.REAL: handle, Field.ITEMS: Suffix((), kind)})


def made_by(
    cx: Context, method: Any, target: Object, args: Sequence[Variable], kind: Any
) -> Object:
    """The new list that a call gives, with items of this kind."""
    return new(cx, call_method(cx, method, target, args, ObjectType()), kind)


def _stays_typed(cx: Context, kind: ItemType | Prefix) -> bool:
    """Whether a list made from such items is open too. Otherwise it is the library's affair."""
    if holds_numbers(kind):
        return True
    return kind != INERT and not isinstance(kind, Prefix) and not cx.path.is_differentiated()


def copied(cx: Context, target: Any) -> Object | None:
    """`list(target)`, for an open list."""
    if not is_open(cx, target):
        return None
    kind = common_type(cx, [contents(cx, target)])
    is_known = _stays_typed(cx, kind) or (kind == INERT and not cx.path.is_differentiated())
    return made_by(cx, list, target, [], kind) if is_known else None


def joined(cx: Context, first: Object, second: Object) -> Object:
    kind = common_type(cx, [_in_full(cx, first), _in_full(cx, second)])
    return made_by(cx, list.__add__, first, [second], kind)


def _in_full(cx: Context, sequence: Variable) -> Compound:
    is_known = not is_open(cx, sequence)
    return Tuple(items.sequence_items(cx, sequence)) if is_known else contents(cx, sequence)  # type: ignore[arg-type]


def lent(cx: Context, target: Object) -> Any:
    """As an operand for a library, which may reorder it, as a shuffle does."""
    if holds_objects(kind := item_type(cx, target)):
        raise GraphBreak("a list of unknown length, of lists or objects, is passed to a library")
    if given.SHORT_LISTS in cx.shortcuts:
        raise Restart(given.SHORT_LISTS, "a library's result is typed by the items")
    handle, returns = cx.make_real([target]), ObjectType(list, inert=True)
    shared_lists.store(cx, target, Suffix((), kind))
    return cx.builder.library_call(as_data, handle, {}, returns, effect=True, can_fail=False)


def as_data(items: list[Any]) -> list[Any]:
    """Marks, in a graph, where a list is known to hold plain data only."""
    return items


def forget_items(cx: Context, target: Object) -> bool:
    """Make a list open, if its items have a type, so that a loop over it can be rolled."""
    kind = common_type(cx, [Tuple(items.sequence_items(cx, target))])
    if kind == INERT or holds_objects(kind) or isinstance(kind, TensorType):
        return False
    cx.make_real([target])
    cx.path.set_field(target, Field.ITEMS, Suffix((), kind))
    return True


def from_array(cx: Context, array: Any) -> Object | None:
    """`array.tolist()`, for a vector or a matrix of a large or unknown length."""
    kind = array.value.type
    if (
        kind.library != "numpy"
        or kind.ndim not in (1, 2)
        or sizes.nonnegative(given.LONG - kind.size)
    ):
        return None
    item: Any = ScalarType(type(kind.dtype.type().item()))
    if kind.ndim == 2:
        if cx.path.is_differentiated() or not cx.may_try("making a table of an array"):
            return None
        item, cx.has_tables = Nested(item, frozenset([(cx.path.site(), "rows")])), True
    return new(cx, cx.effect(np.ndarray.tolist, array, returns=ObjectType(), can_fail=False), item)


def repeated(cx: Context, found: Sequence[Variable], times: Variable) -> Object | None:
    """`found * times` as an open list, if it holds numbers and has a large or unknown length."""
    times, kind = cx.resolve(times), common_type(cx, [Tuple(tuple(found))])
    is_short = isinstance(times, Const) and len(found) * times.value <= _LONGEST_TABLE
    if is_short or not issubclass(cx.class_of(times), int | np.integer):
        return None
    is_blank = isinstance(times, Data) and all(is_const(item, None) for item in found)
    if is_blank and found and (sizes.hint(cx.size_of(times)) or math.inf) > given.LONG:
        return new(cx, cx.effect(_blanks, Const(len(found)), times, returns=ObjectType()), INERT)
    if not holds_numbers(kind):
        return None
    operands = [_operand(cx, item) for item in found], _operand(cx, times)
    made = cx.builder.library_call(list.__mul__, operands, {}, ObjectType(), effect=True)
    return new(cx, Data(made), kind)  # type: ignore[arg-type]


def _blanks(count: int, times: int) -> list[None]:
    return [None] * count * times


def _operand(cx: Context, item: Variable) -> Any:
    """A tuple of numbers is passed as its parts, so it need never be built. None for an object."""
    item = cx.resolve(item)
    if isinstance(item, Tuple) and isinstance(item_types.type_of(cx, item), Record):
        return tuple(_operand(cx, part) for part in item.parts)
    return item.value if isinstance(item, Const | Data) else None


def call_method(
    cx: Context, method: Any, target: Object, args: Sequence[Variable], kind: Any, **flags: Any
) -> Variable:
    known = [_operand(cx, arg) for arg in args]
    handle, *made = cx.make_real([target, *(arg for arg, g in zip(args, known) if g is None)])
    operands = handle, *(made.pop(0) if operand is None else operand for operand in known)
    if isinstance(kind, Record):
        return _take(cx, method, operands, kind)
    shared = () if isinstance(kind, ScalarType) else (handle,)
    returns = ObjectType() if isinstance(kind, Nested) else array_items.one_of(kind)
    item: Any = cx.wrap(
        cx.builder.library_call(method, operands, {}, returns, aliases=shared, effect=True, **flags)
    )
    if isinstance(kind, Nested):
        return shared_lists.row(cx, item, kind)
    return Tuple(item.parts, kind.form) if isinstance(kind, Row) else item


def _take(cx: Context, method: Any, operands: Sequence[Any], kind: Record) -> Variable:
    tags, returns = [], []
    for classes in kind.fields:
        kinds = [ScalarType(cls) for cls in sorted(classes, key=repr)]
        tags.append({each.cls: cx.tags.setdefault(each, len(cx.tags)) for each in kinds})
        returns += [INT] * (len(kinds) > 1) + kinds
    take = Take(method, tags, kind.is_tuple)
    values = iter(cx.builder.library_call(take, operands, {}, returns, effect=True))
    fields = [
        Choice(next(values), {tag: Data(next(values)) for tag in field.values()})
        if len(field) > 1
        else Data(next(values))
        for field in tags
    ]
    return Tuple(tuple(fields)) if kind.is_tuple else fields[0]


def get(cx: Context, target: Object, key: Variable) -> Variable:
    kind = item_type(cx, target)
    if issubclass(cx.class_of(key), int | np.integer):
        return call_method(cx, operator.getitem, target, [key], kind)
    if isinstance(cx.resolve(key), Slice) and _stays_typed(cx, kind):
        _require_plain(cx, key)
        return made_by(cx, operator.getitem, target, [key], kind)
    if holds_objects(kind):
        raise GraphBreak("a list of objects is indexed by something other than an int or a slice")
    return call_method(cx, operator.getitem, target, [key], INERT)


def append(cx: Context, target: Object, item: Variable) -> None:
    """To a list that is real, leaving the items before it unread."""
    stored = items.stored_items(cx, target)
    call_method(cx, list.append, target, [item], None, can_fail=False)
    _changed(cx, target, stored.with_parts((*stored.parts, item)))


def change(cx: Context, method: Any, target: Object, args: Sequence[Variable]) -> Variable:
    """`pop`, `insert` and the like, after which no position is known."""
    is_indexed = method.__name__ in _INDEXED and bool(args)
    allowed = (int, np.integer, slice) if method is list.__delitem__ else (int, np.integer)
    if is_indexed and not issubclass(cx.class_of(args[0]), allowed):
        raise GraphBreak("a list of unknown length is changed at no index", needs_constant=True)
    if is_indexed and cx.class_of(args[0]) is slice:
        _require_plain(cx, args[0])
    kind, takes = item_type(cx, target, *args[is_indexed:]), method.__name__ in _TAKING
    result = call_method(cx, method, target, args, kind if takes else None)
    _changed(cx, target, Suffix((), kind))
    return result if takes else NONE


def splice(cx: Context, method: Any, target: Object, args: Sequence[Variable]) -> Variable:
    """`extend`, or a store to a slice, where either list is open. They may be the same."""
    *place, more = args
    for key in place:
        _require_plain(cx, key)
    kind = common_type(cx, [contents(cx, target), _in_full(cx, more)])
    cx.effect(method, target, *args)
    _changed(cx, target, Suffix((), kind))
    return NONE


def _require_plain(cx: Context, key: Variable) -> None:
    bounds = cx.resolve(key).parts  # type: ignore[attr-defined]
    if not all(items.is_inert(cx.resolve(bound)) for bound in bounds):
        raise GraphBreak("an object is a bound of a slice")


def _changed(cx: Context, target: Object, stored: Compound) -> None:
    if target.source is not None:
        cx.inputs.note_write(target)
    cx.resize(target)
    shared_lists.store(cx, target, stored)


def look_up(cx: Context, table: Sequence[Variable], cls: type, index: Data) -> Variable | None:
    """An item of a short tuple or list of like numbers, by an int, with no call at run time."""
    kind = common_type(cx, [Tuple(tuple(table))])
    if not isinstance(kind, ScalarType) or len(table) > _LONGEST_TABLE:
        return None
    numbers = cls(cx.resolve(item).value for item in table)  # type: ignore[attr-defined]
    builder, count, position = cx.builder, len(table), index.value.size
    element = ScalarType(kind.dtype.type)

    def expand() -> Any:
        for condition in (sizes.at_most(-count, position), sizes.less(position, count)):
            if not condition.truth():
                builder.emit(ops.CHECK, condition)
        typed = [
            element.cls(n) if scalar_type_of(n) else builder.emit(ops.CAST, n, type=element)
            for n in numbers
        ]
        packed = builder.emit(ops.PACK, *typed, type=ArrayType(kind.dtype, (count,), (1,)))
        loaded = builder.emit(ops.LOAD, packed, type=element, index=(sizes.wrap(position, count),))
        return builder.emit(ops.CAST, loaded, type=kind)

    return Data(builder.call(operator.getitem, (numbers, index.value), {}, expand))


def _as_array(kind: Record) -> ArrayType | None:
    """What NumPy makes of an item, unless that depends on which classes turn up."""
    dtypes = {np.result_type(*map(np.dtype, each)) for each in itertools.product(*kind.fields)}
    shape = (len(kind.fields),) * kind.is_tuple
    return ArrayType(dtypes.pop(), shape, contiguous_strides(shape)) if len(dtypes) == 1 else None


def stacked(cx: Context, function: Any, target: Object) -> Variable | None:
    """`np.array` or `np.stack` of a list that has some items, if they have one type."""
    kind: Any = summary(cx, target).form
    lengths = [Symbol(lower=1)]
    while isinstance(kind, Nested):
        kind, lengths = kind.kind, [*lengths, Symbol(lower=0)]
    if holds_numbers(kind):
        kind = _as_array(item_types.as_record(kind))
    if not isinstance(kind, ArrayType) or kind.strides != contiguous_strides(kind.shape):
        return None
    shape = (*lengths, *kind.shape)
    result = attrs.evolve(kind, shape=shape, strides=contiguous_strides(shape), writeable=True)
    if kind.library != "numpy":
        return None
    return Data(cx.builder.library_call(function, cx.make_real([target]), {}, result, effect=True))
