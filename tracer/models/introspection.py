"""What libraries ask of the process and of functions on each call."""

from __future__ import annotations

import inspect
import os
import types
import weakref
from typing import Any

from framefuse.runtime.guards import IsObject
from framefuse.runtime.sources import Applied, Attribute, Fixed, InstanceAttribute
from framefuse.tracer.context import Context
from framefuse.tracer.models import tables
from framefuse.tracer.models.registry import MODELS, Outcome, models
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    NONE,
    Const,
    Field,
    Method,
    Object,
    Unread,
    Variable,
    is_absent,
    is_const,
)

_DESCRIBE_PARAMETERS = ("__code__", "__defaults__", "__kwdefaults__")


@models(os.getenv)
def _get_variable(cx: Context, key: Variable, default: Variable = NONE) -> Variable:
    name = cx.constant(key)
    if type(name) is not str:
        raise GraphBreak("the name of an environment variable is not a string")
    found = cx.inputs.read(Applied(os.getenv, Fixed(name), label=f"os.getenv({name!r})"))
    return default if is_const(found, None) else found


@models(type(os.environ).__getitem__)
def _variable(cx: Context, environment: Variable, key: Variable) -> Variable:
    environment = cx.resolve(environment)
    if not isinstance(environment, Object) or environment.example is not os.environ:
        raise GraphBreak("an environment other than os.environ is read")
    cx.inputs.guard(IsObject(environment.source, os.environ))  # type: ignore[arg-type]
    if is_const(found := _get_variable(cx, key), None):
        raise cx.error(KeyError(cx.constant(key)))
    return found


@models(weakref.ref.__call__)
def _referent(cx: Context, reference: Variable) -> Variable:
    source = getattr(cx.resolve(reference), "source", None)
    if source is None:
        raise GraphBreak("a weak reference is not one from outside the compiled code")
    return Unread(Applied(weakref.ref.__call__, source, label=f"{source}()"))


def _plain_function(cx: Context, variable: Variable) -> Any:
    """A function from outside, with guards on all that its parameters follow from."""
    function = cx.resolve(variable)
    if not isinstance(function, Object) or function.cls is not types.FunctionType:
        raise GraphBreak("the signature of something other than a function is asked for")
    if (source := function.source) is None or not all(
        is_absent(cx.inputs.lookup(InstanceAttribute(source, name)))
        for name in ("__wrapped__", "__signature__")
    ):
        raise GraphBreak("the signature of a new or a wrapped function is asked for")
    for name in _DESCRIBE_PARAMETERS:
        cx.inputs.guard(IsObject(Attribute(source, name), getattr(function.example, name)))
    return function.example


@models(inspect.signature)
def _signature(cx: Context, callee: Variable) -> Variable:
    callee = cx.resolve(callee)
    if isinstance(callee, Method):
        signature = inspect.signature(types.MethodType(_plain_function(cx, callee.parts[0]), ...))
    else:
        signature = inspect.signature(_plain_function(cx, callee))
    parameters = {name: Const(each) for name, each in signature.parameters.items()}
    fields = {Field.REAL: Const(signature), Field.CONTENTS: tables.new_dict(cx, parameters)}
    return cx.new(inspect.Signature, fields)  # type: ignore[arg-type]


@models(vars(inspect.Signature)["parameters"].fget)
def _parameters(cx: Context, signature: Variable) -> Variable:
    found = cx.field(cx.resolve(signature), Field.CONTENTS)  # type: ignore[arg-type]
    if found is None:
        raise GraphBreak("a signature from outside is read")
    return found


@models(inspect.isclass)
def _is_class(cx: Context, subject: Variable) -> Outcome:
    return MODELS[isinstance](cx, subject, Const(type))


@models(inspect.isgeneratorfunction)
def _is_generator_function(cx: Context, subject: Variable) -> Variable:
    while isinstance(subject := cx.resolve(subject), Method):
        subject = subject.parts[0]
    if cx.class_of(subject) is not types.FunctionType:
        raise GraphBreak("inspect.isgeneratorfunction is given something other than a function")
    code = cx.constant(MODELS[getattr](cx, subject, Const("__code__")))  # type: ignore[arg-type]
    return Const(bool(code.co_flags & inspect.CO_GENERATOR))
