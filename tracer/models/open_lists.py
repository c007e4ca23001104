"""Lists whose length or indices are known only at run time.

Such a list is real, and the graph calls its methods. If all its items have one type, those that are
read back have it too; if they are at least plain data, the library takes over from there.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import (
    INERT,
    INT,
    ArrayType,
    ScalarType,
    TensorType,
    Type,
    contiguous_strides,
    scalar_type_of,
)
from framefuse.runtime.guards import Predicate
from framefuse.runtime.sources import Fixed
from framefuse.tracer.context import Context
from framefuse.tracer.models import items
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    NONE,
    Compound,
    Const,
    Data,
    Field,
    Object,
    Prefix,
    Suffix,
    Tuple,
    Unread,
    Variable,
)

LONG = 64  # a list of numbers from outside with more items is not guarded item by item
_LONGEST_TABLE = 256


def _type_of(cx: Context, item: Variable) -> Type | Prefix:
    item = cx.inputs.read(item.source) if isinstance(item, Unread) else item
    kind = item.value.type if isinstance(item, Data) else None
    if isinstance(item, Const):
        kind = scalar_type_of(item.value)
    if isinstance(kind, ArrayType):  # sizes that the data decides may differ from item to item
        kind = kind if None not in map(sizes.hint, kind.shape + kind.strides) else None
    if isinstance(kind, ScalarType | ArrayType):
        return kind
    return INERT if items.is_inert(item) else Prefix.UNKNOWN


def common_type(cx: Context, contents: Iterable[Compound]) -> Type | Prefix:
    """What can be said of every item of these lists."""
    kinds: set[Type | Prefix] = set()
    for stored in contents:
        kinds.update(_type_of(cx, part) for part in stored.parts)
        if stored.form is not None:
            kinds.add(Prefix.UNKNOWN if stored.form is Prefix.SOURCE else stored.form)
    is_mixed = len(kinds) > 1 and any(isinstance(kind, TensorType) for kind in kinds)
    if is_mixed or Prefix.UNKNOWN in kinds:
        return Prefix.UNKNOWN
    return kinds.pop() if len(kinds) == 1 else INERT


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


def is_open(cx: Context, variable: Variable) -> bool:
    if not isinstance(variable, Object) or variable.cls is not list:
        return False
    return contents(cx, variable).form not in (None, Prefix.SOURCE)


def item_type(cx: Context, target: Object, *added: Variable) -> Type:
    stored = contents(cx, target)
    if stored.form is Prefix.SOURCE:
        stored = Tuple(items.sequence_items(cx, target))
    kind = common_type(cx, [stored, Tuple(added)])
    if isinstance(kind, Prefix):
        why = "a list of objects is read at a place that is known only at run time"
        raise GraphBreak(why, "use an array", needs_constant=True)
    return kind


def length(cx: Context, target: Object) -> Variable:
    count: Any = cx.effect(len, target, returns=INT, can_fail=False)
    count.value.size = Symbol(lower=len(contents(cx, target).parts))
    return count


def _call(
    cx: Context, method: Any, target: Object, args: Sequence[Variable], kind: Any
) -> Variable:
    handle, *rest = cx.make_real([target, *args])
    shared = () if isinstance(kind, ScalarType) else (handle,)
    result = cx.builder.library_call(method, (handle, *rest), {}, kind, aliases=shared, effect=True)
    return cx.wrap(result)


def get(cx: Context, target: Object, key: Variable) -> Variable:
    kind = item_type(cx, target)
    is_one = issubclass(cx.class_of(key), int | np.integer)
    return _call(cx, operator.getitem, target, [key], kind if is_one else INERT)


def change(cx: Context, method: Any, target: Object, args: Sequence[Variable]) -> Variable:
    """`pop`, `insert` and the like, after which no position is known."""
    is_indexed = method.__name__ in ("__setitem__", "__delitem__", "insert", "pop")
    if is_indexed and args and not issubclass(cx.class_of(args[0]), int | np.integer):
        raise GraphBreak("a slice of a list of unknown length is changed", needs_constant=True)
    kind = item_type(cx, target, *args[1:])
    result = _call(cx, method, target, args, kind if method is list.pop else None)
    if target.source is not None:
        cx.inputs.note_write(target)
    cx.path.set_field(target, Field.ITEMS, Suffix((), kind))
    return result if method is list.pop else NONE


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


def stacked(cx: Context, function: Any, target: Object) -> Variable | None:
    """`np.array` or `np.stack` of a list that is not empty, if its items have one type."""
    kind = common_type(cx, [contents(cx, target)])
    if isinstance(kind, ScalarType):
        kind = ArrayType(kind.dtype, (), ())
    if not isinstance(kind, ArrayType) or kind.strides != contiguous_strides(kind.shape):
        return None
    shape = (Symbol(lower=1), *kind.shape)
    result = attrs.evolve(kind, shape=shape, strides=contiguous_strides(shape), writeable=True)
    if kind.library != "numpy":
        return None
    return Data(cx.builder.library_call(function, cx.make_real([target]), {}, result, effect=True))
