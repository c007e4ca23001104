"""dict, OrderedDict and defaultdict."""

from __future__ import annotations

import collections.abc
from typing import Any

from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.models import classes, iteration, keys, polyfills, tables
from framefuse.tracer.models.calls import call, call_special
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, methods, models, models_each
from framefuse.tracer.recipes import container_base
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Raised
from framefuse.tracer.variables import (
    NONE,
    Const,
    Field,
    Object,
    Tuple,
    Variable,
    View,
    is_absent,
)

OrderedDict = collections.OrderedDict
_BOTH = (dict, OrderedDict)


def _mapping(cx: Context, variable: Variable) -> Object:
    variable = cx.resolve(variable)
    if not isinstance(variable, Object) or not issubclass(variable.cls, dict):
        raise GraphBreak(f"a {cx.class_of(variable).__name__} is used as a dict")
    return variable


def _unmodified(cx: Context, variable: Variable) -> Object:
    """The methods of an OrderedDict call those that a subclass overrides."""
    mapping = _mapping(cx, variable)
    if issubclass(mapping.cls, OrderedDict) and mapping.cls is not OrderedDict:
        raise GraphBreak(f"a method of {mapping.cls.__name__} is not modelled")
    return mapping


def _key(cx: Context, mapping: Variable, key: Variable) -> Any:
    return keys.to_find(cx, key, lambda: tables.entries(cx, _mapping(cx, mapping)))


@models(intrinsics.build_dict)
def _build(cx: Context, *alternating: Variable) -> Variable:
    built: dict[Any, Variable] = {}
    for key, value in zip(alternating[::2], alternating[1::2], strict=True):
        built[keys.to_store(cx, key, built.keys)] = value
    return tables.new_dict(cx, built)


@models(intrinsics.build_dict_with_keys)
def _build_with_keys(cx: Context, names: Variable, *values: Variable) -> Variable:
    return tables.new_dict(cx, dict(zip(cx.constant(names), values, strict=True)))


@models(intrinsics.merge_keywords)
def _merge_keywords(cx: Context, keywords: Variable, more: Variable) -> Outcome:
    if (cls := cx.class_of(more)) is not dict and issubclass(cls, collections.abc.Mapping):
        return inline_ours(cx, polyfills.merge_mapping, keywords, more)
    target, added = _mapping(cx, keywords), tables.entries(cx, _unmodified(cx, more))
    present = tables.entries(cx, target)
    if any(type(name) is not str or name in present for name in added):
        raise LeaveToRaise
    cx.path.set_field(target, Field.ITEMS, tables.table_of(present | added))
    return NONE


@models(dict.__getitem__)
def _get_item(cx: Context, mapping: Variable, key: Variable) -> Outcome:
    constant = _key(cx, mapping, key)
    found = tables.entry(cx, _mapping(cx, mapping), constant)
    if not is_absent(found):
        return found
    if is_absent(fallback := classes.special(cx, mapping, "__missing__")):
        raise Raised(cx.new_error(KeyError, [key]))
    return call_special(cx, fallback, mapping, key)


@models(collections.defaultdict.__missing__)
def _make_default(cx: Context, mapping: Variable, key: Variable) -> Outcome:
    return inline_ours(cx, polyfills.make_default, mapping, key)


@models(dict.get)
def _get(cx: Context, mapping: Variable, key: Variable, default: Variable = NONE, /) -> Variable:
    found = tables.entry(cx, _mapping(cx, mapping), _key(cx, mapping, key))
    return default if is_absent(found) else found


@models(dict.__contains__)
def _contains(cx: Context, mapping: Variable, key: Variable) -> Variable:
    return Const(not is_absent(tables.entry(cx, _mapping(cx, mapping), _key(cx, mapping, key))))


@models(*methods(_BOTH, "__setitem__"))
def _set_item(cx: Context, mapping: Variable, key: Variable, value: Variable) -> Variable:
    target = _mapping(cx, mapping)
    tables.store(cx, target, keys.to_store(cx, key, lambda: tables.entries(cx, target)), value)
    return NONE


@models(*methods(_BOTH, "setdefault"))
def _set_default(
    cx: Context, mapping: Variable, key: Variable, default: Variable = NONE
) -> Variable:
    found = tables.entry(cx, _unmodified(cx, mapping), _key(cx, mapping, key))
    if is_absent(found):
        _set_item(cx, mapping, key, default)
    return default if is_absent(found) else found


@models(*methods(_BOTH, "pop __delitem__"))
def _pop(cx: Context, mapping: Variable, key: Variable, *default: Variable) -> Variable:
    target, constant = _unmodified(cx, mapping), _key(cx, mapping, key)
    if not is_absent(tables.entry(cx, target, constant)):
        return tables.remove(cx, target, constant)
    if default:
        return default[0]
    raise Raised(cx.new_error(KeyError, [key]))


@models_each(*methods(_BOTH, "popitem clear move_to_end"))
def _rearrange(
    cx: Context, method: Any, mapping: Variable, /, *args: Any, **kwargs: Any
) -> Variable:
    target = _unmodified(cx, mapping)
    scratch = method.__objclass__(tables.entries(cx, target))
    positional = [_key(cx, mapping, argument) for argument in args]
    named = {name: _key(cx, mapping, argument) for name, argument in kwargs.items()}
    try:
        result = method(scratch, *positional, **named)
    except (KeyError, TypeError) as error:
        raise cx.error(error) from None
    cx.resize(target)
    cx.write(target, method, *map(cx.wrap, (*positional, *named.values())))
    cx.path.set_field(target, Field.ITEMS, tables.table_of(scratch))
    return NONE if result is None else Tuple((cx.wrap(result[0]), result[1]))


@models(dict.__len__)
def _length(cx: Context, mapping: Variable) -> Variable:
    return Const(len(tables.entries(cx, _mapping(cx, mapping))))


@models_each(*methods(_BOTH, "keys values items"))
def _view(cx: Context, method: Any, mapping: Variable) -> Variable:
    if issubclass(cx.class_of(mapping), OrderedDict) and method.__objclass__ is dict:
        raise GraphBreak("an OrderedDict is read as a plain dict, which has an order of its own")
    return View((_mapping(cx, mapping),), method.__name__)


@models(*methods(_BOTH, "update __init__"))
def _update(cx: Context, mapping: Variable, /, *other: Variable, **named: Variable) -> Outcome:
    if not other and not named:
        return NONE
    setter = container_base(_unmodified(cx, mapping).cls).__setitem__  # type: ignore[union-attr]
    iteration.require_iterable(cx, *other)
    if len(other) == 1 and not named and cx.is_stand_in(*other):  # whose class cannot be asked for
        return inline_ours(cx, polyfills.update_from_pairs, setter, mapping, *other)
    return inline_ours(cx, polyfills.update, setter, mapping, *other, **named)


@models(collections.defaultdict.__init__)
def _initialise_defaults(
    cx: Context, mapping: Variable, factory: Variable = NONE, /, *other: Variable, **named: Variable
) -> Outcome:
    target = _mapping(cx, mapping)
    if cx.is_real(target) or not (cx.resolve(factory) is NONE or callable_class(cx, factory)):
        raise GraphBreak("a defaultdict is initialised in a way that is not modelled")
    filling = _update(cx, mapping, *other, **named)
    cx.path.set_field(target, "default_factory", factory)
    return filling


def callable_class(cx: Context, variable: Variable) -> bool:
    return not is_absent(classes.lookup(cx, cx.class_of(variable), "__call__"))


@models(*methods(_BOTH, "__ior__"))
def _update_in_place(cx: Context, mapping: Variable, other: Variable) -> Outcome:
    return inline_ours(cx, polyfills.update_in_place, _unmodified(cx, mapping), other)


@models(dict.copy)
def _copy(cx: Context, mapping: Variable) -> Variable:
    return tables.new_dict(cx, tables.entries(cx, _mapping(cx, mapping)))


@models(OrderedDict.copy)
def _copy_ordered(cx: Context, mapping: Variable) -> Outcome:
    return call(cx, Const(OrderedDict), [_unmodified(cx, mapping)])


@models(dict.__or__)
def _union(cx: Context, mapping: Variable, other: Variable) -> Variable:
    if not issubclass(cx.class_of(other), dict):
        return Const(NotImplemented)
    if cx.class_of(other) is not dict:
        raise GraphBreak(f"a dict is joined with a {cx.class_of(other).__name__}")
    left, right = (tables.entries(cx, _mapping(cx, each)) for each in (mapping, other))
    return tables.new_dict(cx, left | right)


@models(dict.fromkeys)
def _from_keys(cx: Context, iterable: Variable, *value: Variable) -> Outcome:
    iteration.require_iterable(cx, iterable)
    return inline_ours(cx, polyfills.from_keys, iterable, *value)


@models_each(dict.__eq__, dict.__ne__)
def _compare(cx: Context, method: Any, mapping: Variable, other: Variable) -> Outcome:
    if not issubclass(cx.class_of(other), dict):
        return Const(NotImplemented)
    left, right = (tables.entries(cx, _mapping(cx, each)) for each in (mapping, other))
    if left.keys() != right.keys():
        return Const(method is dict.__ne__)
    values = (Tuple(tuple(entries[key] for key in left)) for entries in (left, right))
    return call_special(cx, Const(getattr(tuple, method.__name__)), *values)
