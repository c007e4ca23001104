"""What holds of every item of a container, once the items themselves are no longer known.

The kind of the items of an empty container is None.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

from framefuse.graph import sizes
from framefuse.graph.records import Record
from framefuse.graph.types import INERT, ArrayType, ScalarType, TensorType, Type, scalar_type_of
from framefuse.tracer.context import Context
from framefuse.tracer.models import array_items, classes, items
from framefuse.tracer.models.array_items import Ragged, Row
from framefuse.tracer.variables import (
    Choice,
    Compound,
    Const,
    Data,
    Family,
    Field,
    Nested,
    Object,
    Prefix,
    Tuple,
    Unread,
    Variable,
    is_const,
)

_DEEPEST_NEST = 2
ItemType: TypeAlias = Type | Record | Ragged | Row | Nested


def holds_numbers(kind: ItemType | Prefix | None) -> bool:
    return isinstance(kind, ScalarType | Record)


def holds_objects(kind: ItemType | Prefix | None) -> bool:
    """Whether a library that is given the items may run the user's code, or keep a row."""
    return isinstance(kind, Prefix | Nested) or (isinstance(kind, Row) and kind.form is not None)


def family_of(cx: Context, listed: Object) -> Family | None:
    """For a list that was made here or read out of a table."""
    found: Any = cx.path.field(listed, Field.FAMILY)
    return found and found.value


def common_type(cx: Context, contents: Iterable[Compound]) -> ItemType | Prefix:
    """What can be said of every item of these lists."""
    return kind_of(cx, contents) or INERT


def kind_of(cx: Context, contents: Iterable[Compound], depth: int = _DEEPEST_NEST) -> Any:
    kinds: set[ItemType | Prefix] = set()
    for stored in contents:
        kinds.update(type_of(cx, part, depth) for part in stored.parts)
        if stored.form is not None:
            kinds.add(Prefix.UNKNOWN if stored.form is Prefix.SOURCE else stored.form)
    return functools.reduce(union, kinds, None)


def union(a: Any, b: Any) -> Any:
    if a is None or b is None or a == b:
        return a or b
    if isinstance(a, Nested) and isinstance(b, Nested):
        return nested(union(a.kind, b.kind), a.origins | b.origins)
    if holds_numbers(a) and holds_numbers(b):
        return simplest(as_record(a).union(as_record(b)) or INERT)
    if (common := array_items.union(a, b)) is not None:
        return common
    is_plain = not any(holds_objects(kind) or isinstance(kind, TensorType) for kind in (a, b))
    return INERT if is_plain else Prefix.UNKNOWN


def nested(kind: Any, origins: frozenset[Any]) -> Nested | Prefix:
    inner, depth = kind, 1
    while isinstance(inner, Nested):
        inner, depth = inner.kind, depth + 1
    fits = depth <= _DEEPEST_NEST and (inner is None or holds_numbers(inner))
    return Nested(kind, origins) if fits else Prefix.UNKNOWN


def as_record(kind: Any) -> Any:
    return Record((frozenset([kind.cls]),), False) if isinstance(kind, ScalarType) else kind


def simplest(kind: Any) -> Any:
    is_plain = isinstance(kind, Record) and not kind.is_tuple and len(kind.fields[0]) == 1
    return ScalarType(*kind.fields[0]) if is_plain else kind


def type_of(cx: Context, item: Variable, depth: int = 0) -> ItemType | Prefix:
    """depth: how far to look into lists."""
    item = cx.inputs.read(item.source) if isinstance(item, Unread) else item
    is_tuple = isinstance(item, Tuple) and item.form is None
    fields = tuple(_classes(cx, part) for part in (item.parts if is_tuple else [item]))  # type: ignore[attr-defined]
    if fields and all(fields):
        return simplest(Record(fields, is_tuple))
    kind = item.value.type if isinstance(item, Data) else None
    if type(kind) is ArrayType:
        return array_items.of_array(kind)
    if isinstance(kind, ArrayType) and None not in map(sizes.hint, kind.shape + kind.strides):
        return kind  # a tensor
    if isinstance(item, Tuple) and item.parts and _is_indexed_plainly(cx, item):
        row = tuple(type_of(cx, part) for part in item.parts)
        if {*map(type, row)} <= {ArrayType, Ragged, ScalarType}:
            return Row(row, item.form)  # type: ignore[arg-type]
    if depth and isinstance(item, Object) and (family := family_of(cx, item)) is not None:
        cx.has_tables = True
        return nested(kind_of(cx, [items.stored_items(cx, item)], depth - 1), family.origins)
    return INERT if items.is_inert(item) else Prefix.UNKNOWN


def _is_indexed_plainly(cx: Context, row: Tuple) -> bool:
    if not isinstance(row.form, Object):
        return row.form is None
    return is_const(classes.special(cx, row, "__getitem__"), tuple.__getitem__)


def _classes(cx: Context, number: Variable) -> frozenset[type]:
    """Those that it may have; none if it may be anything but a number."""
    number = cx.inputs.read(number.source) if isinstance(number, Unread) else number
    if isinstance(number, Choice):
        found = [_classes(cx, member) for member in number.members.values()]
        return frozenset().union(*found) if all(found) else frozenset()
    kind = number.value.type if isinstance(number, Data) else None
    kind = scalar_type_of(number.value) if isinstance(number, Const) else kind
    return frozenset([kind.cls] if isinstance(kind, ScalarType) else [])
