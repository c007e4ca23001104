"""Dicts and sets whose keys are known only at run time.

Such a container is real, and the graph calls its methods. Its keys and values have item types, as
the items of an open list do.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph.types import BOOL, INERT, INT, STRING, ObjectType
from framefuse.runtime.sources import Applied
from framefuse.tracer.context import Context
from framefuse.tracer.models import (  # noqa: F401
    classes,
    given,
    item_types,
    items,
    keys,
    mappings,
    numeric,
    open_lists,
    sets,
    tables,
)
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import MODELS, Model, Outcome, methods, models
from framefuse.tracer.models.sequences import comes_from_data
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    NONE,
    Character,
    Const,
    Data,
    Entries,
    Field,
    Object,
    Opened,
    Prefix,
    Tuple,
    Unread,
    Variable,
    View,
    is_absent,
)

_CLASSES = (dict, collections.defaultdict, collections.Counter, set)


def _is_from_data(cx: Context, key: Variable) -> bool:
    key = cx.resolve(key)
    if isinstance(key, Tuple):
        return any(_is_from_data(cx, part) for part in key.parts)
    return comes_from_data(cx, key)


def _varying(cx: Context, container: Variable, key: Variable) -> Variable | None:
    """The key, if it is a step or a name that changes from call to call, for a given dict."""
    if not isinstance(container, Object) or container.cls is not dict or container.source is None:
        return None
    found: Variable
    if isinstance(key, Unread) and cx.inputs.is_varying_text(key.source):
        found = Data(cx.inputs.handle(key.source, STRING))
    else:
        found = cx.resolve(key)
        is_int = isinstance(found, Data) and found.value.type == INT
        if not is_int or not cx.inputs.shapes.has_varied(cx.size_of(found)):
            return None
    return found if cx.may_try("storing under a key that varies") else None


def _needs_opening(cx: Context, container: Variable, key: Variable, stores: bool) -> bool:
    if not isinstance(container, Object) or container.cls not in _CLASSES:
        return False
    if container.cls is set and items.is_inert(key) and given.is_growing(cx, container):
        return True  # unlike a dict, it cannot be guarded key by key
    if isinstance(key, Unread) or not _is_from_data(cx, key):
        return False
    if given.is_growing(cx, container):
        return True
    known = _known_keys(cx, container)
    if any(isinstance(each, Variable) for each in known):
        return False
    may_add = stores or container.cls is collections.defaultdict
    return may_add or not keys.can_be_compared(cx, key, known)


def _known_keys(cx: Context, container: Object) -> Any:
    return items.members(cx, container) if container.cls is set else tables.entries(cx, container)


def entry_types(cx: Context, container: Object) -> Entries:
    stored = cx.path.field(container, Field.ITEMS)
    if isinstance(stored, Opened):
        return stored.form
    if given.is_growing(cx, container):
        return given.entries(cx, container)
    known = _known_keys(cx, container)
    values = () if container.cls is set else tuple(known.values())
    key_types = (_key_type(cx, cx.wrap(key)) for key in known)
    return Entries(
        functools.reduce(item_types.union, key_types, None), item_types.kind_of(cx, [Tuple(values)])
    )


def _key_type(cx: Context, key: Variable) -> Any:
    key = cx.resolve(key)
    is_string = numeric.is_string(key) or isinstance(key, Character)
    return STRING if is_string else item_types.type_of(cx, key)


def _readable(cx: Context, kind: Any) -> Any:
    return open_lists.readable(
        cx, kind, "a dict of objects has keys that are known only at run time"
    )


def _is_found_by_value(cx: Context, key: Variable) -> bool:
    """A NaN is found by its identity, which compiled code does not keep."""
    key = cx.resolve(key)
    if isinstance(key, Tuple):
        return key.form is None and all(_is_found_by_value(cx, part) for part in key.parts)
    if isinstance(key, Data):
        return issubclass(cx.class_of(key), int | str | np.integer | np.bool)
    return items.is_inert(key) or isinstance(key, Character)


def _call(cx: Context, method: Any, container: Object, args: Any, returns: Any) -> Variable:
    if not _is_found_by_value(cx, args[0]):
        raise GraphBreak("a float or an object is a key among keys from the data")
    return open_lists.call_method(cx, method, container, args, returns)


def _contains(cx: Context, method: Any, container: Object, key: Variable) -> Variable:
    _readable(cx, entry_types(cx, container).keys)
    return _call(cx, method, container, [key], BOOL)


def _change(
    cx: Context, method: Any, container: Object, key: Variable, *value: Variable
) -> Variable:
    kinds, key_type = entry_types(cx, container), _key_type(cx, key)
    added = item_types.kind_of(cx, [Tuple(value)])
    kinds = Entries(item_types.union(kinds.keys, key_type), item_types.union(kinds.values, added))
    if not (isinstance(kinds.values, Prefix) and cx.may_try("storing what cannot be read back")):
        _readable(cx, kinds.values)
    _call(cx, method, container, [key, *value], None)
    cx.resize(container)
    if container.source is not None:
        cx.inputs.note_write(container)
    cx.path.set_field(container, Field.ITEMS, Opened((), kinds))
    return NONE


def _get_item(cx: Context, method: Any, container: Object, key: Variable) -> Outcome:
    if is_absent(classes.special(cx, container, "__missing__")):
        return _present(cx, container, key)
    return inline_ours(cx, item_or_missing, container, key)


def _get(cx: Context, method: Any, container: Object, key: Variable, *default: Variable) -> Outcome:
    return inline_ours(cx, item_or, container, key, *default)


def _present(cx: Context, container: Variable, key: Variable) -> Variable:
    target: Any = cx.resolve(container)
    if (kind := _readable(cx, entry_types(cx, target).values)) is None:
        raise LeaveToRaise
    return _call(cx, dict.__getitem__, target, [key], kind)


def _pop(cx: Context, method: Any, container: Object, key: Variable, *default: Variable) -> Outcome:
    return inline_ours(cx, taken_or, container, key, *default)


def _set_default(cx: Context, method: Any, container: Object, *args: Variable) -> Outcome:
    return inline_ours(cx, item_or_stored, container, *args)


@models(Opened)
def _iterate(cx: Context, iterable: Variable) -> Variable:
    """The iterator is real too, so it sees changes as Python's does.

    For plain data of unknown type, its class is only a stand-in.
    """
    cls: type = type(iter(getattr({}, iterable.form)() if isinstance(iterable, View) else set()))
    handle = cx.effect(iter, iterable, returns=ObjectType(), can_fail=isinstance(iterable, Data))
    return cx.new(cls, {Field.REAL: handle, Field.CONTENTS: iterable})


@models(Entries)
def _next(cx: Context, iterator: Object, iterable: Any, *default: Variable) -> Outcome:
    is_view = isinstance(iterable, View)
    table = iterable.parts[0] if is_view else iterable
    kinds = entry_types(cx, table) if isinstance(table, Object) else Entries(INERT, None)
    form = iterable.form if is_view else "keys"
    wanted = kinds if form == "items" else [getattr(kinds, form)]
    wanted = [_readable(cx, kind) or INERT for kind in wanted]
    returns: Any = (ObjectType(),) * len(wanted)
    handles: Any = cx.effect(_take_entry, iterator, Const(len(wanted)), returns=returns)
    columns = [open_lists.new(cx, *each) for each in zip(handles.parts, wanted, strict=True)]
    return inline_ours(cx, entry_or, Tuple(tuple(columns)), *default)


def _take_entry(iterator: Any, width: int) -> tuple[list[Any], ...]:
    """A list for each part of the next entry, which is empty at the end."""
    for entry in iterator:
        return ([entry],) if width == 1 else ([entry[0]], [entry[1]])
    return ([],) * width


# Inlined, as those of `polyfills` are.


def entry_or(columns: tuple[list[Any], ...], *default: Any) -> Any:
    if columns[0]:
        return columns[0][0] if len(columns) == 1 else (columns[0][0], columns[1][0])
    if default:
        return default[0]
    raise StopIteration


def taken_or(mapping: Any, key: Any, *default: Any) -> Any:
    if default and key not in mapping:
        return default[0]
    value = present(mapping, key)
    dict.__delitem__(mapping, key)
    return value


def item_or_stored(mapping: Any, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return present(mapping, key)
    mapping[key] = default
    return default


def item_or(mapping: Any, key: Any, default: Any = None) -> Any:
    return present(mapping, key) if key in mapping else default


def item_or_missing(mapping: Any, key: Any) -> Any:
    return present(mapping, key) if key in mapping else type(mapping).__missing__(mapping, key)


def present(mapping: Any, key: Any) -> Any:
    return dict.__getitem__(mapping, key)


def _by_key(method: Any, when_open: Callable[..., Outcome], otherwise: Model) -> Model:
    def model(cx: Context, container: Variable, key: Variable, /, *rest: Variable) -> Outcome:
        container = cx.resolve(container)
        stores = when_open in (_change, _set_default)
        if method is dict.__setitem__ and (varying := _varying(cx, container, key)) is not None:
            return _change(cx, method, container, varying, *rest)  # type: ignore[arg-type]
        if items.is_open_table(cx, container) or _needs_opening(cx, container, key, stores):
            return when_open(cx, method, container, key, *rest)
        return otherwise(cx, container, key, *rest)

    return model


def _sized(otherwise: Model) -> Model:
    def model(cx: Context, container: Variable) -> Outcome:
        target: Any = cx.resolve(container)
        if getattr(target, "cls", None) in _CLASSES and given.is_growing(cx, target):
            return cx.inputs.read(Applied(len, target.source))
        if items.is_open_table(cx, target):
            return cx.effect(len, container, returns=INT, can_fail=False)
        return otherwise(cx, container)

    return model


def _combine(cx: Context, method: Any, *operands: Object) -> Variable:
    """A method that only reads dicts or sets, one of which is open."""
    columns = zip(*(entry_types(cx, each) for each in operands), strict=True)
    kinds = Entries(*(_readable(cx, functools.reduce(item_types.union, c)) for c in columns))
    if _COMBINING[method] is BOOL:
        return cx.effect(method, *operands, returns=BOOL)
    handle = cx.effect(method, *operands, returns=ObjectType())
    return cx.new(method.__objclass__, {Field.REAL: handle, Field.ITEMS: Opened((), kinds)})


def _as_a_whole(method: Any, otherwise: Model) -> Model:
    def model(cx: Context, /, *args: Variable) -> Outcome:
        operands: list[Any] = [*map(cx.resolve, args)]
        if any(items.is_open_table(cx, each) for each in operands):
            if all(cx.class_of(each) is method.__objclass__ for each in operands):
                return _combine(cx, method, *operands)
        return otherwise(cx, *args)

    return model


# What each gives, if not a new container.
_COMBINING = {
    **dict.fromkeys(methods((dict, set), "copy __or__ __and__ __sub__ __xor__")),
    **dict.fromkeys(methods(set, "union intersection difference symmetric_difference")),
    **dict.fromkeys(methods(set, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"), BOOL),
    **dict.fromkeys(methods(set, "issubset issuperset isdisjoint"), BOOL),
}
_BY_KEY: dict[Any, Callable[..., Outcome]] = {
    dict.__getitem__: _get_item,
    dict.get: _get,
    dict.pop: _pop,
    dict.setdefault: _set_default,
    dict.__contains__: _contains,
    dict.__setitem__: _change,
    dict.__delitem__: _change,
    set.__contains__: _contains,
    set.add: _change,
    set.discard: _change,
    set.remove: _change,
}

# Each stands before the model for containers of known keys.
MODELS.update({m: _by_key(m, when_open, MODELS[m]) for m, when_open in _BY_KEY.items()})
MODELS.update({method: _sized(MODELS[method]) for method in (dict.__len__, set.__len__)})
MODELS.update({method: _as_a_whole(method, MODELS[method]) for method in _COMBINING})
MODELS[present] = _present
