"""Parts of the standard library whose own code rests on locks, weak references or native helpers.

Plain functions here are inlined in their place, as those of `polyfills` are.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import operator
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from framefuse.runtime.sources import Applied, Fixed
from framefuse.tracer import constants
from framefuse.tracer.code.intrinsics import NOTHING
from framefuse.tracer.context import Context
from framefuse.tracer.models import cells, classes, frames, polyfills, tables
from framefuse.tracer.models.calls import call
from framefuse.tracer.models.frames import inline_in_place_of, inline_ours
from framefuse.tracer.models.registry import Outcome, models, models_named
from framefuse.tracer.recipes import native_base
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import NONE, Const, Method, Object, Tuple, Variable, is_const

_LEVELS = {"debug": 10, "info": 20}
_COPY_HOOKS = ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__slots__")


# functools


def cached_value(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    if instance is None:
        return descriptor
    value = instance.__dict__.get(descriptor.attrname, NOTHING)
    if value is NOTHING:
        value = instance.__dict__[descriptor.attrname] = descriptor.func(instance)
    return value


@models_named("functools.singledispatch.<locals>.dispatch")
def _implementation(cx: Context, dispatch: Object, cls: Variable) -> Variable:
    assert dispatch.source is not None
    return cx.inputs.lookup(Applied(operator.call, dispatch.source, Fixed(cx.constant(cls))))


@models(types.MethodType)
def _method(cx: Context, function: Variable, instance: Variable) -> Variable:
    if cx.class_of(function) is not types.FunctionType or is_const(cx.resolve(instance), None):
        raise GraphBreak("a method is made of something other than a function and an object")
    return Method((function, instance))


def bind(function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else types.MethodType(function, instance)


# dataclasses, copy and collections


@models_named(
    "dataclasses._recursive_repr.<locals>.wrapper",
    "reprlib.recursive_repr.<locals>.decorating_function.<locals>.wrapper",
)
def _repr_once(cx: Context, wrapper: Object, instance: Variable) -> Outcome:
    """The wrapper only stops at cycles, and those are a break by their depth."""
    code = wrapper.example.__code__
    cell = frames.closure(cx, wrapper, code)[code.co_freevars.index("user_function")]
    return call(cx, cells.contents(cx, cell, "user_function"), [instance])


@models(object.__reduce_ex__)
def _reduce(cx: Context, instance: Variable, protocol: Variable) -> Variable:
    instance, cls = cx.resolve(instance), cx.class_of(instance)
    is_plain = isinstance(instance, Object) and native_base(cls) is object
    for name in _COPY_HOOKS:
        is_plain = is_plain and isinstance(cx.resolve(classes.lookup(cx, cls, name)), Const)
    space = classes.namespace(cx, instance) if is_plain else None  # type: ignore[arg-type]
    if space is None or cx.constant(protocol) < 2:
        raise GraphBreak(f"a {cls.__name__} is copied or pickled in a way that is not modelled")
    state = space if tables.entries(cx, space) else NONE
    return Tuple((cx.wrap(copyreg.__newobj__), Tuple((cx.wrap(cls),)), state, NONE, NONE))  # type: ignore[attr-defined]


def copy_array(array: Any, memo: Any = None) -> Any:
    return np.copy(array) if isinstance(array, np.ndarray) else array


def count_elements(counts: Any, iterable: Iterable[Any]) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


def copy_deque(items: Any) -> Any:
    return type(items)(items, items.maxlen)


def deques_equal(items: Any, other: Any) -> Any:
    return list(items) == list(other) if isinstance(other, collections.deque) else NotImplemented


def ordered_dicts_equal(mapping: Any, other: Any) -> Any:
    is_equal = dict.__eq__(mapping, other)
    if is_equal is True and isinstance(other, collections.OrderedDict):
        return list(collections.OrderedDict.keys(mapping)) == list(
            collections.OrderedDict.keys(other)
        )
    return is_equal


def add_note(error: Any, note: str) -> None:
    if not isinstance(note, str):
        raise TypeError(f"note must be a str, not {type(note).__name__!r}")
    vars(error).setdefault("__notes__", []).append(note)


def count_in(iterable: Iterable[Any], wanted: Any) -> int:
    return polyfills.count_of(list(iterable), wanted)


# logging


@models_named(*(f"logging.Logger.{name}" for name in _LEVELS))
def _log(cx: Context, method: Object, logger: Variable, /, *args: Any, **kwargs: Any) -> Variable:
    """A message below the logger's level costs only a guard."""
    logger, level = cx.resolve(logger), _LEVELS[method.example.__code__.co_name]
    if isinstance(logger, Object) and logger.source and logger.cls.__module__ == "logging":
        label = f"{logger.source}.isEnabledFor({level})"
        is_on = Applied(logger.cls.isEnabledFor, logger.source, Fixed(level), label=label)  # type: ignore[attr-defined]
        if not cx.constant(cx.inputs.read(is_on)):
            return NONE
    raise GraphBreak("a message is logged", "log it outside the compiled code")


def hash_by_method(method: Any, subject: Any) -> int:
    value = method(subject)
    return value if -(2**63) <= value < 2**63 and value != -1 else hash(value)


@models(hash)
def _hash(cx: Context, subject: Variable) -> Outcome:
    if isinstance(method := classes.special(cx, subject, "__hash__"), Object):
        return inline_ours(cx, hash_by_method, method, subject)
    if not constants.is_key(cx.constant(subject)):
        raise GraphBreak(f"the hash of a {cx.class_of(subject).__name__} is not modelled")
    return cx.fold(hash, subject)


inline_in_place_of(
    {
        functools.cached_property.__get__: cached_value,
        types.FunctionType.__get__: bind,
        np.ndarray.__copy__: copy_array,
        np.ndarray.__deepcopy__: copy_array,
        np.generic.__copy__: copy_array,
        np.generic.__deepcopy__: copy_array,
        collections._count_elements: count_elements,  # type: ignore[attr-defined]
        operator.countOf: count_in,
        collections.deque.count: count_in,
        collections.deque.copy: copy_deque,
        collections.deque.__eq__: deques_equal,
        collections.OrderedDict.__eq__: ordered_dicts_equal,
        collections.OrderedDict.__ne__: polyfills.not_equal,
        list.__imul__: polyfills.repeat_in_place,
        BaseException.add_note: add_note,
    }
)
