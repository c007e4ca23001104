"""Lists that can be reached in more ways than the tracer follows: the rows of a table.

`table[i]` gives a new object for the row each time. So a change to a row is taken to have happened
to any list from the same place in the code, and a change to any such list to its rows and tables.
"""

from __future__ import annotations

from typing import Any

from framefuse.tracer.context import Context
from framefuse.tracer.models import item_types, items
from framefuse.tracer.variables import (
    Compound,
    Const,
    Family,
    Field,
    Nested,
    Object,
    Opened,
    Prefix,
    Suffix,
    Tuple,
    Variable,
)


def row(cx: Context, handle: Variable, kind: Nested) -> Object:
    """For an item that a call has just given out."""
    stored = Tuple(()) if kind.kind is None else Suffix((), kind.kind)
    family = Const(Family(kind.origins, is_row=True))
    return cx.new(list, {Field.REAL: handle, Field.ITEMS: stored, Field.FAMILY: family})


def may_be_same(cx: Context, a: Variable, b: Variable) -> bool:
    """Whether two objects of the tracer's may be one list when the graph runs."""
    if not all(isinstance(x, Object) and x.cls is list and cx.is_real(x) for x in (a, b)):
        return False
    first, second = (item_types.family_of(cx, x) for x in (a, b))  # type: ignore[arg-type]
    if first is None or second is None:
        return False  # `given.guard_rows_apart` sees to those from outside
    return (first.is_row or second.is_row) and bool(first.origins & second.origins)


def store(cx: Context, changed: Object, stored: Compound) -> None:
    """Record new items, and forget all that they may have made untrue of other containers."""
    cx.path.set_field(changed, Field.ITEMS, stored)
    family = item_types.family_of(cx, changed) if cx.has_tables and cx.is_real(changed) else None
    if family is None:
        return
    for table in (origin for origin in family.origins if isinstance(origin, Object)):
        cx.inputs.note_write(table)
        cx.path.set_field(table, Field.ITEMS, items.stored_items(cx, table))
    heap = {other: fields.get(Field.ITEMS) for other, fields in cx.path.heap.items()}
    twins = [other for other in heap if other is not changed and may_be_same(cx, changed, other)]
    holders = {other: held for other, held in heap.items() if _holds(_kind(held), family)}
    if not twins and not holders:
        return
    added = item_types.kind_of(cx, [stored])
    if _holds(added, family):  # it may now contain itself
        added = Prefix.UNKNOWN
    for other, held in holders.items():
        cx.path.set_field(
            other, Field.ITEMS, _with_kind(held, _widened(_kind(held), family, added))
        )
    for other in twins:
        own = item_types.kind_of(cx, [items.stored_items(cx, other)])
        if (kind := item_types.union(own, added)) is not None:
            cx.resize(other)
            cx.path.set_field(other, Field.ITEMS, Suffix((), kind))


def _kind(stored: Variable | None) -> Any:
    if isinstance(stored, Opened):
        return stored.form.values
    return stored.form if isinstance(stored, Suffix) else None


def _with_kind(stored: Any, kind: Any) -> Compound:
    form = stored.form._replace(values=kind) if isinstance(stored, Opened) else kind
    return type(stored)(stored.parts, form)


def _holds(kind: Any, family: Family) -> bool:
    if not isinstance(kind, Nested):
        return False
    return bool(kind.origins & family.origins) or _holds(kind.kind, family)


def _widened(kind: Any, family: Family, added: Any) -> Any:
    if not isinstance(kind, Nested):
        return kind
    inner = _widened(kind.kind, family, added)
    inner = item_types.union(inner, added) if kind.origins & family.origins else inner
    return item_types.nested(inner, kind.origins)
