"""The entries of a dict. One from outside is guarded key by key, until its whole order matters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from framefuse.runtime.guards import HasKeys
from framefuse.runtime.sources import (
    MISSING,
    Applied,
    Attribute,
    Fixed,
    InstanceAttribute,
    Item,
    Source,
)
from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.inputs import LONGEST_CONTAINER
from framefuse.tracer.recipes import container_base
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import ABSENT, Field, Object, Opened, Table, Unread, Variable

UNTOUCHED = Table((), ((), False))


def table_of(entries: Mapping[Any, Variable], *, complete: bool = True) -> Table:
    return Table(tuple(entries.values()), (tuple(entries), complete))


def new_dict(cx: Context, entries: Mapping[Any, Variable]) -> Object:
    return cx.new(dict, {Field.ITEMS: table_of(entries)})


def written(cx: Context, mapping: Object) -> tuple[dict[Any, Variable], bool]:
    """The entries in the heap, and whether they are all that the dict has."""
    table: Any = cx.path.field(mapping, Field.ITEMS) or UNTOUCHED
    require_known_keys(table)
    keys, complete = table.form
    return dict(zip(keys, table.parts, strict=True)), complete


def require_known_keys(stored: Variable | None) -> None:
    if isinstance(stored, Opened):
        why = "the keys of a dict or a set are needed, and some come from the data"
        raise GraphBreak(why, "use an array", needs_constant=True)


def source_of(mapping: Object, key: Any) -> Source:
    source = mapping.source
    assert source is not None
    if isinstance(source, Attribute) and source.name == "__dict__" and type(key) is str:
        return InstanceAttribute(source.owner, key)
    if isinstance(key, Unread):
        return Applied(
            dict.get, source, key.source, Fixed(MISSING), label=f"{source}[{key.source}]"
        )
    return Item(source, key)


def entry(cx: Context, mapping: Object, key: Any, source: Source | None = None) -> Variable:
    """The value under a key, or ABSENT. `source` is a way to it that does not need the dict."""
    overlay, complete = written(cx, mapping)
    if key in overlay:
        return overlay[key]
    if complete or (isinstance(key, Variable) and not isinstance(key, Unread)):
        return ABSENT
    return cx.inputs.lookup(source or source_of(mapping, key))


def entries(cx: Context, mapping: Object) -> dict[Any, Variable]:
    """A copy of all of them, in order."""
    overlay, complete = written(cx, mapping)
    if complete:
        return overlay
    assert mapping.source is not None
    keys = list(container_base(mapping.cls).keys(mapping.example))  # type: ignore[union-attr]
    if len(keys) > LONGEST_CONTAINER or not all(map(constants.is_key, keys)):
        raise GraphBreak(f"{mapping.source} has too many keys, or keys that are not constants")
    cx.inputs.guard(HasKeys(mapping.source, keys))
    cx.inputs.shapes.note_length(mapping.source, len(keys))
    return {key: Unread(source_of(mapping, key)) for key in keys} | overlay


def store(cx: Context, mapping: Object, key: Any, value: Variable) -> None:
    setter = container_base(mapping.cls).__setitem__  # type: ignore[union-attr]
    cx.write(mapping, setter, cx.wrap(key), value)
    if mapping in cx.iterators and key not in entries(cx, mapping):
        cx.resize(mapping)
    overlay, complete = written(cx, mapping)
    overlay[key] = value
    cx.path.set_field(mapping, Field.ITEMS, table_of(overlay, complete=complete))


def remove(cx: Context, mapping: Object, key: Any) -> Variable:
    """Delete an entry and return its value, or ABSENT if there is none."""
    remaining = entries(cx, mapping)
    if key not in remaining:
        return ABSENT
    value = remaining.pop(key)
    cx.resize(mapping)
    cx.write(mapping, container_base(mapping.cls).__delitem__, cx.wrap(key))  # type: ignore[union-attr]
    cx.path.set_field(mapping, Field.ITEMS, table_of(remaining))
    return value
