"""Lists whose length or indices are known only at run time.

Such a list or deque is real, and the graph calls its methods. If all its items have one type, or
are numbers or like tuples of numbers, those that are read back are too; if they are at least plain
data, the library takes over from there.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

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
    Type,
    contiguous_strides,
    scalar_type_of,
)
from framefuse.runtime.guards import Predicate
from framefuse.runtime.sources import Fixed
from framefuse.tracer.context import Context
from framefuse.tracer.models import array_items, items
from framefuse.tracer.models.array_items import Nested, Ragged, Row
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    NONE,
    Choice,
    Compound,
    Const,
    Data,
    Field,
    Object,
    Prefix,
    Slice,
    Suffix,
    Tuple,
    Unread,
    Variable,
)

LONG = 64  # a list of numbers from outside with more items is not guarded item by item
_LONGEST_TABLE = 256
_DEEPEST_NEST = 2
OPENING = (list, deque)
_INDEXED = ("__setitem__", "__delitem__", "insert", "pop", "rotate")
_TAKING = ("pop", "popleft", "heappop", "heapreplace", "heappushpop")

ItemType: TypeAlias = Type | Record | Ragged | Row | Nested


def _classes(cx: Context, number: Variable) -> frozenset[type]:
    """Those that it may have; none if it may be anything but a number."""
    number = cx.inputs.read(number.source) if isinstance(number, Unread) else number
    if isinstance(number, Choice):
        found = [_classes(cx, member) for member in number.members.values()]
        return frozenset().union(*found) if all(found) else frozenset()
    kind = number.value.type if isinstance(number, Data) else None
    kind = scalar_type_of(number.value) if isinstance(number, Const) else kind
    return frozenset([kind.cls] if isinstance(kind, ScalarType) else [])


def _type_of(cx: Context, item: Variable, depth: int = 0) -> ItemType | Prefix:
    item = cx.inputs.read(item.source) if isinstance(item, Unread) else item
    is_tuple = isinstance(item, Tuple) and item.form is None
    fields = tuple(_classes(cx, part) for part in (item.parts if is_tuple else [item]))  # type: ignore[attr-defined]
    if fields and all(fields):
        return Record(fields, is_tuple)
    kind = item.value.type if isinstance(item, Data) else None
    if type(kind) is ArrayType:
        return array_items.of_array(kind)
    if isinstance(kind, ArrayType) and None not in map(sizes.hint, kind.shape + kind.strides):
        return kind  # a tensor
    if is_tuple and fields:
        row = tuple(common_type(cx, [Tuple((part,))]) for part in item.parts)  # type: ignore[attr-defined]
        if {*map(type, row)} <= {ArrayType, Ragged, ScalarType}:
            return Row(row)  # type: ignore[arg-type]
    if isinstance(item, Object) and item.cls is list and item.source is None and depth:
        inner = common_type(cx, [contents(cx, item)], depth - 1)
        if holds_numbers(inner) or isinstance(inner, Nested):
            return Nested(inner)
    return INERT if items.is_inert(item) else Prefix.UNKNOWN


def _as_record(kind: Any) -> Any:
    return Record((frozenset([kind.cls]),), False) if isinstance(kind, ScalarType) else kind


def _union(a: Any, b: Any) -> ItemType | Prefix:
    if a == b:
        return a
    if any(kind is Prefix.UNKNOWN or isinstance(kind, TensorType | Nested) for kind in (a, b)):
        return Prefix.UNKNOWN
    are_records = isinstance(a, Record) and isinstance(b, Record)
    return (a.union(b) if are_records else array_items.union(a, b)) or INERT


def common_type(cx: Context, contents: Iterable[Compound], depth: int = 0) -> ItemType | Prefix:
    """What can be said of every item of these lists, looking into lists to some depth."""
    kinds: set[ItemType | Prefix] = set()
    for stored in contents:
        kinds.update(_type_of(cx, part, depth) for part in stored.parts)
        if stored.form is not None:
            kinds.add(Prefix.UNKNOWN if stored.form is Prefix.SOURCE else _as_record(stored.form))
    kind: Any = functools.reduce(_union, kinds) if kinds else INERT
    is_plain = isinstance(kind, Record) and not kind.is_tuple and len(kind.fields[0]) == 1
    return ScalarType(*kind.fields[0]) if is_plain else kind


def holds_numbers(kind: ItemType | Prefix) -> bool:
    return isinstance(kind, ScalarType | Record)


def _all_of_class(numbers: list[Any], cls: type) -> bool:
    return {*map(type, numbers)} == {cls}


def contents(cx: Context, target: Object) -> Tuple | Suffix:
    """The stored items; a long list of like numbers from outside counts as open from the start."""
    stored = items.stored_items(cx, target)
    if stored.form is Prefix.SOURCE and target.cls is list and len(target.example) > LONG:
        kind = scalar_type_of(target.example[0])
        if kind is not None and _all_of_class(target.example, kind.cls):
            assert target.source is not None
            text = f"every item of {target.source} is a {kind.cls.__name__}"
            cx.inputs.guard(Predicate(_all_of_class, (target.source, Fixed(kind.cls)), text))
            return Suffix(stored.parts, kind)
    return stored


def summary(cx: Context, target: Object) -> Suffix:
    """Contents that tell only the type of the items."""
    stored = contents(cx, target)
    is_empty = stored.form is None and not stored.parts
    return Suffix((), None if is_empty else common_type(cx, [stored], _DEEPEST_NEST))


def is_open(cx: Context, variable: Variable) -> bool:
    if not isinstance(variable, Object) or variable.cls not in OPENING:
        return False
    return contents(cx, variable).form not in (None, Prefix.SOURCE)


def item_type(cx: Context, target: Object, *added: Variable) -> ItemType:
    stored = contents(cx, target)
    if stored.form is Prefix.SOURCE:
        stored = Tuple(items.sequence_items(cx, target))
    kind = common_type(cx, [stored, Tuple(added)])
    if isinstance(kind, Prefix | Nested):
        why = "a list of objects is read at a place that is known only at run time"
        raise GraphBreak(why, "use an array", needs_constant=True)
    return kind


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


def copied(cx: Context, target: Any) -> Object | None:
    """`list(target)`, for an open list of numbers."""
    kind: Any = common_type(cx, [contents(cx, target)]) if is_open(cx, target) else None
    return (
        new(cx, call_method(cx, list, target, [], ObjectType()), kind)
        if holds_numbers(kind)
        else None
    )


def forget_items(cx: Context, target: Object) -> bool:
    """Make a list open, if its items have a type, so that a loop over it can be rolled."""
    kind = common_type(cx, [Tuple(items.sequence_items(cx, target))])
    if kind == INERT or isinstance(kind, Prefix | TensorType):
        return False
    cx.make_real([target])
    cx.path.set_field(target, Field.ITEMS, Suffix((), kind))
    return True


def from_vector(cx: Context, array: Any) -> Object | None:
    """`array.tolist()`, for a vector of a large or unknown length."""
    kind = array.value.type
    if kind.library != "numpy" or kind.ndim != 1 or sizes.nonnegative(LONG - kind.size):
        return None
    made = cx.effect(np.ndarray.tolist, array, returns=ObjectType(), can_fail=False)
    return new(cx, made, ScalarType(type(kind.dtype.type().item())))


def repeated(cx: Context, found: Sequence[Variable], times: Variable) -> Object | None:
    """`found * times` as an open list, if it holds numbers and has a large or unknown length."""
    times, kind = cx.resolve(times), common_type(cx, [Tuple(tuple(found))])
    is_short = isinstance(times, Const) and len(found) * times.value <= _LONGEST_TABLE
    if is_short or not holds_numbers(kind) or not issubclass(cx.class_of(times), int | np.integer):
        return None
    operands = [_operand(cx, item) for item in found], _operand(cx, times)
    made = cx.builder.library_call(list.__mul__, operands, {}, ObjectType(), effect=True)
    return new(cx, Data(made), kind)  # type: ignore[arg-type]


def _operand(cx: Context, item: Variable) -> Any:
    """A tuple of numbers is passed as its parts, so it need never be built. None for an object."""
    item = cx.resolve(item)
    if isinstance(item, Tuple) and isinstance(_type_of(cx, item), Record):
        return tuple(_operand(cx, part) for part in item.parts)
    return item.value if isinstance(item, Const | Data) else None


def call_method(
    cx: Context, method: Any, target: Object, args: Sequence[Variable], kind: Any, **flags: Any
) -> Variable:
    given = [_operand(cx, arg) for arg in args]
    handle, *made = cx.make_real([target, *(arg for arg, g in zip(args, given) if g is None)])
    operands = handle, *(made.pop(0) if operand is None else operand for operand in given)
    if isinstance(kind, Record):
        return _take(cx, method, operands, kind)
    shared = () if isinstance(kind, ScalarType) else (handle,)
    call = cx.builder.library_call
    return cx.wrap(
        call(method, operands, {}, array_items.one_of(kind), aliases=shared, effect=True, **flags)
    )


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
    if isinstance(cx.resolve(key), Slice) and holds_numbers(kind):
        return new(cx, call_method(cx, operator.getitem, target, [key], ObjectType()), kind)
    return call_method(cx, operator.getitem, target, [key], INERT)


def append(cx: Context, target: Object, item: Variable) -> None:
    """To a list that is real, leaving the items before it unread."""
    stored = items.stored_items(cx, target)
    call_method(cx, list.append, target, [item], None, can_fail=False)
    _changed(cx, target, stored.with_parts((*stored.parts, item)))


def change(cx: Context, method: Any, target: Object, args: Sequence[Variable]) -> Variable:
    """`pop`, `insert` and the like, after which no position is known."""
    is_indexed = method.__name__ in _INDEXED and bool(args)
    if is_indexed and not issubclass(cx.class_of(args[0]), int | np.integer):
        raise GraphBreak("a slice of a list of unknown length is changed", needs_constant=True)
    kind, takes = item_type(cx, target, *args[is_indexed:]), method.__name__ in _TAKING
    result = call_method(cx, method, target, args, kind if takes else None)
    _changed(cx, target, Suffix((), kind))
    return result if takes else NONE


def extend(cx: Context, method: Any, target: Object, more: Object) -> Variable:
    """By an open list, which may be the target itself."""
    kind = common_type(cx, [contents(cx, target), contents(cx, more)])
    cx.effect(method, target, more)
    _changed(cx, target, Suffix((), kind))
    return NONE


def _changed(cx: Context, target: Object, stored: Compound) -> None:
    if target.source is not None:
        cx.inputs.note_write(target)
    cx.resize(target)
    cx.path.set_field(target, Field.ITEMS, stored)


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
    """`np.array` or `np.stack` of a list that is not empty, if its items have one type."""
    kind: Any = summary(cx, target).form
    lengths = [Symbol(lower=1)]
    while isinstance(kind, Nested):
        kind, lengths = kind.kind, [*lengths, Symbol(lower=0)]
    if holds_numbers(kind):
        kind = _as_array(_as_record(kind))
    if not isinstance(kind, ArrayType) or kind.strides != contiguous_strides(kind.shape):
        return None
    if len(lengths) > 1 and kind.dtype != float:  # a row may have been empty, or changed since
        return None
    shape = (*lengths, *kind.shape)
    result = attrs.evolve(kind, shape=shape, strides=contiguous_strides(shape), writeable=True)
    if kind.library != "numpy":
        return None
    return Data(cx.builder.library_call(function, cx.make_real([target]), {}, result, effect=True))
