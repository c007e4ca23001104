"""Dicts and sets whose keys are known only at run time.

Such a container is real, and the graph calls its methods. A dict's values have an item type, as
those of an open list do; it is None while there are none.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph.types import BOOL, INT
from framefuse.tracer.context import Context
from framefuse.tracer.models import classes, items, keys, mappings, open_lists, sets, tables  # noqa: F401
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import MODELS, Model, Outcome
from framefuse.tracer.models.sequences import comes_from_data
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    NONE,
    Data,
    Field,
    Object,
    Opened,
    Prefix,
    Tuple,
    Unread,
    Variable,
    is_absent,
)

_CLASSES = (dict, collections.defaultdict, collections.Counter, set)


def is_open(cx: Context, container: Variable) -> bool:
    return isinstance(container, Object) and isinstance(
        cx.path.field(container, Field.ITEMS), Opened
    )


def _is_from_data(cx: Context, key: Variable) -> bool:
    key = cx.resolve(key)
    if isinstance(key, Tuple):
        return any(_is_from_data(cx, part) for part in key.parts)
    return comes_from_data(cx, key)


def _needs_opening(cx: Context, container: Variable, key: Variable, stores: bool) -> bool:
    if not isinstance(container, Object) or container.cls not in _CLASSES:
        return False
    if isinstance(key, Unread) or not _is_from_data(cx, key):
        return False
    known = items.members(cx, container) if container.cls is set else tables.entries(cx, container)
    if any(isinstance(each, Variable) for each in known):
        return False
    may_add = stores or container.cls is collections.defaultdict
    return may_add or not keys.can_be_compared(cx, key, known)


def value_type(cx: Context, container: Object, *added: Variable) -> Any:
    stored = cx.path.field(container, Field.ITEMS)
    if container.cls is set:
        return None
    if not isinstance(stored, Opened):
        stored = Tuple(tuple(tables.entries(cx, container).values()))
    if stored.form is None and not stored.parts and not added:
        return None
    kind = open_lists.common_type(cx, [stored, Tuple(added)])
    if isinstance(kind, Prefix):
        why = "a dict of objects has keys that are known only at run time"
        raise GraphBreak(why, "use an array", needs_constant=True)
    return kind


def _is_found_by_value(cx: Context, key: Variable) -> bool:
    """A NaN is found by its identity, which compiled code does not keep."""
    key = cx.resolve(key)
    if isinstance(key, Tuple):
        return key.form is None and all(_is_found_by_value(cx, part) for part in key.parts)
    if isinstance(key, Data):
        return issubclass(cx.class_of(key), int | str | np.integer | np.bool)
    return items.is_inert(key)


def _call(cx: Context, method: Any, container: Object, args: Any, returns: Any) -> Variable:
    if not _is_found_by_value(cx, args[0]):
        raise GraphBreak("a float or an object is a key among keys from the data")
    return open_lists.call_method(cx, method, container, args, returns)


def _contains(cx: Context, method: Any, container: Object, key: Variable) -> Variable:
    value_type(cx, container)
    return _call(cx, method, container, [key], BOOL)


def _change(
    cx: Context, method: Any, container: Object, key: Variable, *value: Variable
) -> Variable:
    kind = value_type(cx, container, *value)
    _call(cx, method, container, [key, *value], None)
    cx.resize(container)
    if container.source is not None:
        cx.inputs.note_write(container)
    cx.path.set_field(container, Field.ITEMS, Opened((), kind))
    return NONE


def _get_item(cx: Context, method: Any, container: Object, key: Variable) -> Outcome:
    if is_absent(classes.special(cx, container, "__missing__")):
        return _present(cx, container, key)
    return inline_ours(cx, item_or_missing, container, key)


def _get(cx: Context, method: Any, container: Object, key: Variable, *default: Variable) -> Outcome:
    return inline_ours(cx, item_or, container, key, *default)


def _present(cx: Context, container: Variable, key: Variable) -> Variable:
    target: Any = cx.resolve(container)
    if (kind := value_type(cx, target)) is None:
        raise LeaveToRaise
    return _call(cx, dict.__getitem__, target, [key], kind)


def item_or(mapping: Any, key: Any, default: Any = None) -> Any:
    return present(mapping, key) if key in mapping else default


def item_or_missing(mapping: Any, key: Any) -> Any:
    return present(mapping, key) if key in mapping else type(mapping).__missing__(mapping, key)


def present(mapping: Any, key: Any) -> Any:
    return dict.__getitem__(mapping, key)


def _by_key(method: Any, when_open: Callable[..., Outcome], otherwise: Model) -> Model:
    def model(cx: Context, container: Variable, key: Variable, /, *rest: Variable) -> Outcome:
        container = cx.resolve(container)
        if is_open(cx, container) or _needs_opening(cx, container, key, when_open is _change):
            return when_open(cx, method, container, key, *rest)
        return otherwise(cx, container, key, *rest)

    return model


def _sized(otherwise: Model) -> Model:
    def model(cx: Context, container: Variable) -> Outcome:
        if is_open(cx, cx.resolve(container)):
            return cx.effect(len, container, returns=INT, can_fail=False)
        return otherwise(cx, container)

    return model


_BY_KEY: dict[Any, Callable[..., Outcome]] = {
    dict.__getitem__: _get_item,
    dict.get: _get,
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
MODELS[present] = _present
