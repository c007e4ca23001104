"""The frame for a call of a Python function, which the tracer then runs inline."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from framefuse.runtime import directives, hook
from framefuse.runtime.guards import IsObject
from framefuse.runtime.sources import Attribute, Item
from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.libraries import is_glue
from framefuse.tracer.models import tables
from framefuse.tracer.models.registry import MODELS
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Restart
from framefuse.tracer.state import Frame
from framefuse.tracer.variables import (
    ABSENT,
    NONE,
    Const,
    Field,
    Object,
    Tuple,
    Unread,
    Variable,
    is_absent,
)

MAX_INLINING_DEPTH = 64
_MOST_RECURSIONS = 16  # calls of a function by itself, each after a new branch on data
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# Library modules that only arrange the user's own code and data. The others are not entered.
_GLUE = frozenset(
    "abc collections collections.abc _collections_abc contextlib copy copyreg dataclasses enum"
    " functools numbers operator types typing".split()
)


def inline_ours(cx: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Frame:
    """Run one of our Python models. Arguments that are not variables are constants."""
    positional = [arg if isinstance(arg, Variable) else Const(arg) for arg in args]
    return inline(cx, Const(function), positional, kwargs)


def inline_in_place_of(functions: Mapping[Any, Callable[..., Any]]) -> None:
    """Model each key by one of our Python functions, which takes the same arguments."""
    for target, function in functions.items():
        MODELS[target] = functools.partial(_inline_for_target, function)


def _inline_for_target(function: Any, cx: Context, /, *args: Variable, **kwargs: Variable) -> Frame:
    return inline(cx, Const(function), args, kwargs)


def inline(
    cx: Context, function: Const | Object, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Frame:
    code = _code(cx, function)
    program = program_of(code)
    if program in cx.opaque:
        raise GraphBreak(f"{code.co_qualname} cannot be inlined, since {cx.opaque[program]}")
    if code.co_flags & _ASYNC:
        raise GraphBreak(f"{code.co_qualname} is asynchronous")
    if len(cx.path.frames) >= MAX_INLINING_DEPTH:
        raise Restart(program, f"calls nest more than {MAX_INLINING_DEPTH} deep")
    if any(frame.program is program for frame in cx.path.frames) and isinstance(function, Object):
        cx.recursions[program].add(cx.forks)
        if len(cx.recursions[program]) > _MOST_RECURSIONS:
            program.recurs_on_data = True
            raise Restart(program, "its recursion depends on the data")
    variables = _bind(cx, function, code, args, kwargs)
    variables.update(zip(program.free_names, closure(cx, function, code), strict=True))
    return Frame(program, function, variables, is_ours=_is_ours(cx, function))


def _is_ours(cx: Context, function: Const | Object) -> bool:
    if isinstance(function, Object) and function.source is None:
        return isinstance(cx.path.heap[function][Field.HOME], Const)
    return isinstance(function, Const)


def _code(cx: Context, function: Const | Object) -> CodeType:
    if isinstance(function, Const):
        return function.value.__code__
    if function.source is None:
        return cx.constant(cx.path.heap[function]["__code__"])
    example = function.example
    cx.inputs.guard(IsObject(Attribute(function.source, "__code__"), example.__code__))
    if directives.is_disabled(example):
        raise GraphBreak(f"{example.__qualname__} is disabled")
    is_entered = example.__globals__.get("__name__") in _GLUE or is_glue(example)
    if hook.is_library(example) and not is_entered:
        raise GraphBreak(
            f"{example.__module__}.{example.__qualname__} is library code that is not traced",
            "move the call out of the hot code, or declare it with framefuse.custom_op",
        )
    return example.__code__


def closure(cx: Context, function: Variable, code: CodeType) -> Sequence[Variable]:
    if not code.co_freevars:
        return ()
    if isinstance(function, Object) and function.source is not None:
        cells = Attribute(function.source, "__closure__")
        return [
            Unread(Item(cells, index, label=f"<cell of {name}>"))
            for index, name in enumerate(code.co_freevars)
        ]
    return _attribute(cx, function, "__closure__").parts


def _attribute(cx: Context, function: Any, name: str) -> Any:
    if isinstance(function, Const):
        return Const(getattr(function.value, name))
    if function.source is None:
        return cx.field(function, name) or NONE
    return cx.inputs.read(Attribute(function.source, name))


def _defaults(cx: Context, function: Variable) -> Sequence[Variable]:
    found = _attribute(cx, function, "__defaults__")
    return found.parts if isinstance(found, Tuple) else [*map(cx.wrap, found.value or ())]


def _keyword_default(cx: Context, function: Variable, name: str) -> Variable:
    found = _attribute(cx, function, "__kwdefaults__")
    if isinstance(found, Object):
        return tables.entry(cx, found, name)
    return Const(found.value[name]) if name in (found.value or ()) else ABSENT


def _bind(
    cx: Context,
    function: Variable,
    code: CodeType,
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable],
) -> dict[str, Variable]:
    count, names = code.co_argcount, code.co_varnames
    end = count + code.co_kwonlyargcount
    has_rest, has_keywords = (
        code.co_flags & f for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    bound = dict(zip(names[:count], args, strict=False))
    if len(args) > count and not has_rest:
        raise LeaveToRaise
    extra = {}
    for name, argument in kwargs.items():
        if name in names[code.co_posonlyargcount : end] and name not in bound:
            bound[name] = argument
        elif name in names[code.co_posonlyargcount : end] or not has_keywords:
            raise LeaveToRaise
        else:
            extra[name] = argument
    for index, name in enumerate(names[:end]):
        if name not in bound:
            if index >= count:
                bound[name] = _keyword_default(cx, function, name)
            else:
                defaults = _defaults(cx, function)
                bound[name] = defaults[index - count] if count - index <= len(defaults) else ABSENT
            if is_absent(bound[name]):
                raise LeaveToRaise
    if has_rest:
        bound[names[end]] = Tuple(tuple(args[count:]))
    if has_keywords:
        bound[names[end + bool(has_rest)]] = tables.new_dict(cx, extra)
    return bound
