"""Making instances, and the builtin objects that wrap a call: `super`, `partial`, the getters."""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import operator
import types
from typing import Any

from framefuse.runtime.sources import Applied, Attribute
from framefuse.tracer import constants
from framefuse.tracer.code.opcodes import free_name
from framefuse.tracer.context import Context
from framefuse.tracer.models import cells, classes, items, polyfills, tables
from framefuse.tracer.models.calls import call
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models, models_each
from framefuse.tracer.recipes import container_base, native_base
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    NONE,
    Const,
    Field,
    Object,
    Super,
    Tuple,
    Unread,
    Variable,
    is_absent,
    is_const,
)

_PLAIN_BASES = (object, list, dict, collections.OrderedDict, collections.defaultdict)
# Builtin exceptions that are wholly described by their positional arguments.
_EXCEPTIONS = [
    cls
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and issubclass(cls, BaseException)
    and not issubclass(cls, BaseExceptionGroup | SyntaxError | UnicodeError)
]
_GETTERS: dict[type, Any] = {
    operator.itemgetter: polyfills.get_items,
    operator.attrgetter: polyfills.get_attributes,
}


@models(type.__call__)
def _instantiate(cx: Context, owner: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    cls = cx.constant(owner)
    base = native_base(cls)
    if base not in (*_PLAIN_BASES, tuple, types.SimpleNamespace, *_EXCEPTIONS):
        raise GraphBreak(f"{cls.__qualname__} is a native class that framefuse cannot trace")
    if not is_absent(classes.lookup(cx, cls, "__del__")):
        raise GraphBreak(f"{cls.__qualname__} has a finaliser")
    abstract = NONE if type(cls) is type else classes.lookup_among(cx, [cls], "__abstractmethods__")
    if not is_absent(abstract) and cx.constant(abstract):
        raise LeaveToRaise
    new, init = (cx.resolve(classes.lookup(cx, cls, name)) for name in ("__new__", "__init__"))
    if not isinstance(new, Const) or base is tuple:
        return inline_ours(cx, polyfills.construct, owner, *args, **kwargs)
    if base is object and is_const(init, object.__init__) and (args or kwargs):
        raise LeaveToRaise
    instance = allocate(cx, owner, *args)
    return inline_ours(cx, polyfills.initialise, init, instance, *args, **kwargs)


@models(*(cls.__new__ for cls in (*_PLAIN_BASES, *_EXCEPTIONS)))
def allocate(cx: Context, owner: Variable, /, *args: Variable, **kwargs: Variable) -> Object:
    cls = cx.constant(owner)
    fields: dict[Any, Variable] = {}
    if issubclass(cls, BaseException):
        if issubclass(cls, OSError) and (len(args) > 1 or not constants.is_frozen_class(cls)):
            raise GraphBreak(f"{cls.__name__} chooses its class and fields from its arguments")
        fields["args"] = Tuple(args)
    elif native_base(cls) not in (*_PLAIN_BASES, types.SimpleNamespace):
        raise GraphBreak(f"{cls.__qualname__} is a native class that framefuse cannot trace")
    elif (base := container_base(cls)) is not None:
        fields[Field.ITEMS] = Tuple(()) if base is list else tables.table_of({})
    instance = cx.new(cls, fields)
    classes.add_namespace(cx, instance)
    return instance


@models(object.__init__)
def _initialise_object(cx: Context, instance: Variable, /, *args: Any, **kwargs: Any) -> Variable:
    if args or kwargs:
        cls = cx.class_of(instance)
        if cls.__init__ is not object.__init__ or cls.__new__ is object.__new__:  # type: ignore[misc]
            raise LeaveToRaise
    return NONE


@models(*(cls.__init__ for cls in _EXCEPTIONS))
def _initialise_exception(cx: Context, error: Variable, /, *args: Variable) -> Variable:
    error = cx.resolve(error)
    if not isinstance(error, Object) or cx.is_real(error):
        raise GraphBreak("an exception from outside is initialised again")
    if not constants.is_frozen_class(error.cls) and issubclass(
        error.cls, StopIteration | SystemExit | ImportError
    ):
        raise GraphBreak(f"{error.cls.__name__} keeps fields that are not modelled")
    cx.path.set_field(error, "args", Tuple(args))
    return NONE


@models(types.SimpleNamespace.__init__)
def _initialise_namespace(cx: Context, instance: Variable, /, **named: Variable) -> Variable:
    space = classes.namespace(cx, cx.resolve(instance))  # type: ignore[arg-type]
    assert space is not None
    for name, value in named.items():
        tables.store(cx, space, name, value)
    return NONE


@models(enum.EnumType.__call__)
def _member_by_value(cx: Context, cls: Variable, value: Variable) -> Variable:
    wanted, members = cx.constant(value), cx.constant(cls)._value2member_map_
    if not constants.is_key(wanted) or wanted not in members:
        raise GraphBreak("an enum is asked for a value that none of its members has")
    return cx.wrap(members[wanted])


@models(super)
def _super(cx: Context, *args: Variable) -> Variable:
    if len(args) == 2:
        return Super(args)
    frame = cx.path.frame
    code, class_cell = frame.program.code, frame.variables.get(free_name("__class__"))
    if args or not code.co_argcount or class_cell is None:
        raise GraphBreak("super() is used in a way that is not modelled")
    name = code.co_varnames[0]
    first = frame.variables[name]
    instance = cells.contents(cx, first, name) if name in code.co_cellvars else first
    return Super((cells.contents(cx, class_cell, "__class__"), instance))


@models_each(functools.partial, operator.methodcaller, *_GETTERS)
def _remember_call(
    cx: Context, cls: type, first: Variable, /, *args: Any, **kwargs: Any
) -> Variable:
    if cls is functools.partial and cx.class_of(first) is cls:  # Python flattens these
        (first, *earlier), named = _remembered(cx, first)
        args, kwargs = (*earlier, *args), named | kwargs
    made_from = Tuple((Tuple((first, *args)), tables.new_dict(cx, kwargs)))
    wrapper = cx.new(cls, {Field.ARGUMENTS: made_from})
    classes.add_namespace(cx, wrapper)
    return wrapper


def _getter_arguments(getter: Any) -> tuple[Any, ...]:
    return getter.__reduce__()[1]


def _remembered(cx: Context, wrapper: Variable) -> tuple[tuple[Variable, ...], dict[str, Variable]]:
    wrapper = cx.resolve(wrapper)
    assert isinstance(wrapper, Object)
    source = wrapper.source
    if source is None:
        args, kwargs = cx.path.heap[wrapper][Field.ARGUMENTS].parts  # type: ignore[attr-defined]
        return args.parts, tables.entries(cx, kwargs)
    if wrapper.cls in _GETTERS:
        return items.sequence_items(cx, Unread(Applied(_getter_arguments, source))), {}
    if not issubclass(wrapper.cls, functools.partial):
        raise GraphBreak("a methodcaller from outside is called")
    function, args, kwargs = (Unread(Attribute(source, n)) for n in ("func", "args", "keywords"))
    return (function, *items.sequence_items(cx, args)), tables.entries(cx, cx.resolve(kwargs))  # type: ignore[arg-type]


@models(functools.partial.__call__)
def _call_partial(
    cx: Context, wrapper: Variable, /, *args: Variable, **kwargs: Variable
) -> Outcome:
    (function, *first), named = _remembered(cx, wrapper)
    placeholder = getattr(functools, "Placeholder", None)
    if placeholder is not None and any(cx.class_of(arg) is type(placeholder) for arg in first):
        raise GraphBreak("a partial has placeholders")
    return call(cx, function, (*first, *args), named | kwargs)


@models(*(cls.__call__ for cls in _GETTERS))
def _call_getter(cx: Context, wrapper: Variable, owner: Variable) -> Outcome:
    return inline_ours(
        cx, _GETTERS[cx.class_of(wrapper)], owner, Tuple(_remembered(cx, wrapper)[0])
    )


@models(operator.methodcaller.__call__)
def _call_method(cx: Context, wrapper: Variable, owner: Variable) -> Outcome:
    args, kwargs = _remembered(cx, wrapper)
    return inline_ours(cx, polyfills.call_method, owner, *args, **kwargs)
