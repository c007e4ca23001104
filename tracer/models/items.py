"""The items of builtin containers, where tracing knows them all."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from framefuse.graph.types import ObjectType, TensorType
from framefuse.runtime.guards import HasKeys
from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.inputs import LONGEST_CONTAINER
from framefuse.tracer.models import given, tables
from framefuse.tracer.recipes import container_base, set_from
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    Choice,
    Const,
    Data,
    Field,
    Members,
    Object,
    Opened,
    Prefix,
    Range,
    Suffix,
    Tuple,
    Variable,
    View,
)


def new_list(cx: Context, items: Sequence[Variable]) -> Object:
    return cx.new(list, {Field.ITEMS: Tuple(tuple(items))})


def stored_items(cx: Context, sequence: Object) -> Tuple | Suffix:
    found: Any = cx.path.field(sequence, Field.ITEMS)
    return found or Suffix((), given.kind_from_the_start(cx, sequence) or Prefix.SOURCE)


def sequence_items(cx: Context, sequence: Variable) -> tuple[Variable, ...]:
    """Of a tuple, a list or a deque."""
    sequence = cx.resolve(sequence)
    if isinstance(sequence, Tuple):
        return sequence.parts
    if not isinstance(sequence, Object) or not is_list_like(sequence.cls):
        raise GraphBreak(f"a {cx.class_of(sequence).__name__} is used as a list or a tuple")
    stored = stored_items(cx, sequence)
    if isinstance(stored, Tuple):
        return stored.parts
    if stored.form is not Prefix.SOURCE:
        raise GraphBreak(
            "the items of a list that grew in a compiled loop are read one by one",
            "collect them in an array",
            needs_constant=True,
        )
    assert sequence.source is not None
    length = container_base(sequence.cls).__len__(sequence.example)  # type: ignore[union-attr]
    return cx.inputs.items(sequence.source, length) + stored.parts


def is_open_table(cx: Context, container: Variable) -> bool:
    return isinstance(container, Object) and isinstance(
        cx.path.field(container, Field.ITEMS), Opened
    )


def is_list_like(cls: type) -> bool:
    return issubclass(cls, list | collections.deque)


def history(cx: Context, target: Object) -> tuple[Any, ...]:
    """The calls that make an empty set into this one."""
    stored = cx.path.field(target, Field.ITEMS)
    tables.require_known_keys(stored)
    if isinstance(stored, Members):
        return stored.form  # type: ignore[return-value]
    assert target.source is not None
    members = tuple(set.__iter__(target.example))
    if len(members) > LONGEST_CONTAINER or not all(map(constants.is_key, members)):
        raise GraphBreak(f"{target.source} has too many members, or some that are not constants")
    cx.inputs.guard(HasKeys(target.source, members))
    cx.inputs.shapes.note_length(target.source, len(members))
    return ((set.update, (members,)),)


def members(cx: Context, target: Object) -> set[Any]:
    return set_from(history(cx, target))


def _ordered_members(cx: Context, target: Object) -> Sequence[Any]:
    found = members(cx, target)
    if target.source is None or len(found) < 2:
        return list(found)
    if cx.path.field(target, Field.ITEMS) is not None:
        raise GraphBreak(f"the order of the set {target.source} is not known once it has changed")
    return list(set.__iter__(target.example))


def view_items(cx: Context, view: View) -> list[Variable]:
    entries = tables.entries(cx, view.parts[0])  # type: ignore[arg-type]
    if view.form == "values":
        return list(entries.values())
    keys = [cx.wrap(key) for key in entries]
    return keys if view.form == "keys" else [*map(Tuple, zip(keys, entries.values(), strict=True))]


def known_items(cx: Context, iterable: Variable) -> Sequence[Variable] | None:
    """What iterating over a plain builtin container would give. None for anything else."""
    iterable = cx.resolve(iterable)
    if isinstance(iterable, Tuple) and cx.class_of(iterable).__iter__ is tuple.__iter__:  # type: ignore[attr-defined]
        return iterable.parts
    if is_open_table(cx, iterable.parts[0] if isinstance(iterable, View) else iterable):
        return None
    if isinstance(iterable, View):
        return view_items(cx, iterable)
    is_constant = isinstance(iterable, Const) and isinstance(
        iterable.value, str | bytes | frozenset
    )
    if is_constant or (isinstance(iterable, Range) and cx.is_static(iterable)):
        constant = cx.constant(iterable)
        first = list(itertools.islice(constant, LONGEST_CONTAINER + 1))
        return [*map(cx.wrap, first)] if len(first) <= LONGEST_CONTAINER else None
    if not isinstance(iterable, Object) or iterable.cls is not container_base(iterable.cls):
        return None
    if issubclass(iterable.cls, dict):
        return view_items(cx, View((iterable,), "keys"))
    if iterable.cls is set:
        return [*map(cx.wrap, _ordered_members(cx, iterable))]
    stored = stored_items(cx, iterable)
    is_long = stored.form is Prefix.SOURCE and len(iterable.example) > LONGEST_CONTAINER
    return (
        None
        if is_long or stored.form not in (None, Prefix.SOURCE)
        else sequence_items(cx, iterable)
    )


def is_inert(variable: Variable) -> bool:
    """Whether it is certain to be plain data, which libraries handle without the user's code."""
    if isinstance(variable, Data):
        kind = variable.value.type
        return kind.inert if isinstance(kind, ObjectType) else not isinstance(kind, TensorType)
    if isinstance(variable, Choice):
        return all(map(is_inert, variable.members.values()))
    if isinstance(variable, Tuple):
        return variable.form is None and all(map(is_inert, variable.parts))
    return isinstance(variable, Const) and constants.is_plain_data(variable.value)
