"""Containers from outside that are data: long, different in length on each call, or tables.

One guard covers the classes of all their items, and the graph calls their methods.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import Any

from framefuse.graph.records import Record
from framefuse.graph.types import STRING, ScalarType, scalar_type_of
from framefuse.runtime.guards import Predicate
from framefuse.tracer.context import Context
from framefuse.tracer.signals import Restart
from framefuse.tracer.variables import Entries, Field, Nested, Object, Prefix

LONG = 64  # a list of numbers with more items is not guarded item by item
SHORT_LISTS = "opening a short list"
_TABLES = "opening tables"
_WIDEST_RECORD = 8


def kind_from_the_start(cx: Context, listed: Object) -> Any:
    """The type of the items of a table, or of a list whose length varies; else None."""
    if listed.cls is not list:
        return None
    if Field.ITEMS not in listed.read:
        kind = None
        if _is_open_table(cx, listed):
            cx.has_tables = True
            kind = Nested(_guarded_kind(cx, listed, _cells), frozenset([listed]))
        elif cx.inputs.shapes.length_varies(listed.source, len(listed.example)):
            if _classes(listed.example) and may_open_short_lists(cx):
                kind = _guarded_kind(cx, listed, _itself)
        listed.read[Field.ITEMS] = kind
    return listed.read[Field.ITEMS]


def kind_if_long(cx: Context, listed: Object) -> Any:
    """For a list of numbers of one class. Its items can still be read one by one."""
    if listed.cls is not list or len(listed.example) <= LONG:
        return None
    if Field.LENGTH not in listed.read:
        is_numbers = scalar_type_of(listed.example[0]) is not None
        listed.read[Field.LENGTH] = _guarded_kind(cx, listed, _itself) if is_numbers else None
    return listed.read[Field.LENGTH]


def may_open_short_lists(cx: Context) -> bool:
    needs_items = cx.path.is_differentiated() or cx.path.is_under_library()
    return not needs_items and cx.may_try(SHORT_LISTS)


def is_growing(cx: Context, table: Object) -> bool:
    """Whether a dict or a set is not yet written to, and its length has changed between calls."""
    if table.source is None or cx.path.field(table, Field.ITEMS) is not None:
        return False
    varies = bool(table.example) and cx.inputs.shapes.length_varies(
        table.source, len(table.example)
    )
    return varies and cx.may_try("opening a dict or a set from outside")


def entries(cx: Context, table: Object) -> Entries:
    keys = _guarded_kind(cx, table, _itself, strings=True) or Prefix.UNKNOWN
    if table.cls is set:
        return Entries(keys, None)
    return Entries(keys, _guarded_kind(cx, table, dict.values) or Prefix.UNKNOWN)


def open_if_table(cx: Context, listed: Object) -> None:
    """Trace again with it open, since a row is needed whose place is not known."""
    may_open = listed.source is not None and listed.cls is list and _TABLES not in cx.opaque
    if may_open and not cx.path.is_differentiated() and _classes(_cells(listed.example)):
        raise Restart((_TABLES, listed.source), "its rows are read at run time")


def guard_rows_apart(cx: Context) -> None:
    """No row of an open table is known to the tracer in another way."""
    lists = cx.inputs.objects_of(list) if cx.has_tables else []
    are_tables = tuple(isinstance(listed.read.get(Field.ITEMS), Nested) for listed in lists)
    if not any(are_tables) or len(lists) < 2:
        return
    are_apart = functools.partial(_are_apart, are_tables)
    if not are_apart(*(listed.example for listed in lists)):
        raise Restart(_TABLES, "a row is given twice")
    sources: Any = [listed.source for listed in lists]
    names = ", ".join(map(str, itertools.compress(sources, are_tables)))
    cx.inputs.guard(Predicate(are_apart, sources, f"no row of {names} is given twice"))


def _is_open_table(cx: Context, listed: Object) -> bool:
    return (_TABLES, listed.source) in cx.opaque and _TABLES not in cx.opaque


def _itself(container: Any) -> Any:
    return container


def _cells(table: list[Any]) -> list[Any] | None:
    return [*itertools.chain.from_iterable(table)] if {*map(type, table)} <= {list} else None


def _classes(found: Collection[Any] | None) -> Any:
    """The one class of some numbers, or the class of each field of some tuples of numbers."""
    classes = {*map(type, found or ())}
    if found is None or len(classes) != 1:
        return None
    if classes != {tuple}:
        return classes.pop() if scalar_type_of(next(iter(found))) else None
    if len(widths := {*map(len, found)}) > 1 or widths.pop() > _WIDEST_RECORD:
        return None
    fields = tuple(map(_classes, zip(*found, strict=True)))
    return fields if all(isinstance(cls, type) for cls in fields) else None


def _guarded_kind(cx: Context, container: Object, select: Any, *, strings: bool = False) -> Any:
    """Of the items that `select` gives for it; None if they have none."""
    found = select(container.example)
    classes = str if strings and {*map(type, found)} == {str} else _classes(found)
    if not classes:
        return None
    names = [cls.__name__ for cls in (classes if isinstance(classes, tuple) else [classes])]
    shown = f"({', '.join(names)})" if isinstance(classes, tuple) else names[0]
    noun = {_itself: "item", _cells: "cell"}.get(select, "value")
    text = f"every {noun} of {container.source} is a {shown}"
    cx.inputs.guard(Predicate(functools.partial(_fits, select, classes), [container.source], text))
    if isinstance(classes, tuple):
        return Record(tuple(frozenset([cls]) for cls in classes), True)
    return STRING if classes is str else ScalarType(classes)


def _fits(select: Any, classes: Any, container: Any) -> bool:
    if (found := select(container)) is None:
        return False
    if isinstance(classes, tuple):
        return not found or _classes(found) == classes
    return {*map(type, found)} <= {classes}


def _are_apart(are_tables: tuple[bool, ...], *lists: list[Any]) -> bool:
    seen = {*map(id, lists)}
    for table in itertools.compress(lists, are_tables):
        if not seen.isdisjoint(rows := {*map(id, table)}):
            return False
        seen |= rows
    return True
