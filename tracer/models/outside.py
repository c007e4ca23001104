"""Reads from containers from outside that guard no more than they need.

A history that grows, or a list of batches indexed by the step, then costs no recompile.
"""

from __future__ import annotations

import operator

from framefuse.graph import sizes
from framefuse.graph.types import INT
from framefuse.runtime.sources import MISSING, Applied, Item, Source
from framefuse.tracer.context import Context
from framefuse.tracer.models import items
from framefuse.tracer.variables import Const, Data, Field, Object, Prefix, Tuple, Unread, Variable


def _appended(cx: Context, owner: Variable) -> tuple[Variable, ...] | None:
    """If it is a list from outside that has at most been appended to, the items added."""
    if not isinstance(owner, Object) or owner.cls is not list:
        return None
    stored = items.stored_items(cx, owner)
    return stored.parts if stored.form is Prefix.SOURCE else None


def length(cx: Context, owner: Variable) -> Variable | None:
    if (appended := _appended(cx, owner)) is None:
        return None
    assert isinstance(owner, Object) and owner.source is not None
    before = cx.inputs.read(Applied(len, owner.source))
    return cx.count(operator.add, before, Const(len(appended)))


def item(cx: Context, owner: Variable, key: Variable) -> Variable | None:
    """None where the container must be read in full, and for a key that it lacks."""
    appended, source = _appended(cx, owner), getattr(owner, "source", None)
    if source is None:
        return None
    is_untouched = appended == () or (isinstance(owner, Tuple) and owner.form is None)
    if isinstance(owner, Object) and owner.cls is dict:
        is_untouched = cx.path.field(owner, Field.ITEMS) is None
    found: Source
    if is_untouched and (place := _varying(cx, key)) is not None:
        found = Applied(operator.getitem, source, place, label=f"{source}[{place}]")
    elif appended is not None and isinstance(key := cx.resolve(key), Const):
        if type(key.value) is not int or -len(appended) <= key.value < 0:
            return None
        found = Item(source, key.value + len(appended) * (key.value < 0))
    else:
        return None
    return None if cx.inputs.example(found) is MISSING else cx.inputs.lookup(found)


def _varying(cx: Context, key: Variable) -> Source | None:
    """Where to find a string or an int that changes from call to call."""
    if isinstance(key, Unread) and cx.inputs.is_varying_text(key.source):
        return key.source
    key = cx.resolve(key)
    if isinstance(key, Data) and key.value.type == INT and sizes.hint(key.value.size) is not None:
        return cx.inputs.shapes.source_of(key.value.size)
    return None
