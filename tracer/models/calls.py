"""Decides how a call is traced: by a model, by a dialect, inline, or not at all."""

from __future__ import annotations

import enum
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph.printer import callable_name
from framefuse.graph.types import INERT, Type
from framefuse.runtime import directives, hook
from framefuse.runtime.guards import IsObject
from framefuse.runtime.sources import Attribute
from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import NUMPY, PYTHON, dialect_knowing
from framefuse.tracer.libraries import library_knowing
from framefuse.tracer.models import classes, numeric
from framefuse.tracer.models.frames import inline
from framefuse.tracer.models.registry import MODELS, MODELS_BY_NAME, Model, Outcome
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import Const, Data, Method, Object, Unread, Variable, is_absent

_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_GIVING_OBJECTS = ("to_bytes", "hex", "as_integer_ratio", "__format__")  # methods of numbers
_IMMUTABLE = (str, bytes, int, float, complex, frozenset, range, slice, np.dtype)


def call(
    cx: Context, callee: Variable, args: Sequence[Variable], kwargs: Mapping[str, Variable] = {}
) -> Outcome:
    callee = cx.resolve(callee)
    if isinstance(callee, Method):
        return call(cx, callee.parts[0], (callee.parts[1], *args), kwargs)
    if isinstance(callee, Const) and callable(callee.value):
        return _call_constant(cx, callee, args, kwargs)
    if isinstance(callee, Data) and numeric.is_opaque(callee) and callee.value.type.inert:
        return numeric.library_call(cx, _call_method, (callee, *args), kwargs, mutates=True)
    if isinstance(callee, Object) and callee.source is not None:
        example = callee.example
        if directives.custom_op_of(example) is not None:
            return MODELS[directives.CustomOp](cx, cx.constant(callee), *args, **kwargs)
        is_class = issubclass(callee.cls, type) and callee.cls.__hash__ is type.__hash__
        if (is_class or callee.cls is types.FunctionType) and example in MODELS:
            return _run(MODELS[cx.constant(callee)], cx, args, kwargs)
        if callee.cls is types.FunctionType and (model := _named_model(example)) is not None:
            cx.inputs.guard(IsObject(Attribute(callee.source, "__code__"), example.__code__))
            return _run(model, cx, (callee, *args), kwargs)
        if issubclass(callee.cls, directives.Compiled):
            return call(cx, Unread(Attribute(callee.source, "_target")), args, kwargs)
    if isinstance(callee, Object) and callee.cls is types.FunctionType:
        return inline(cx, callee, args, kwargs)
    if isinstance(callee, Object) and callee.cls is types.BuiltinFunctionType:
        raise _opaque(callee.example)
    method = classes.special(cx, callee, "__call__")
    if isinstance(method, Const) and isinstance(method.value, type):  # as for a TypedDict
        return call(cx, method, args, kwargs)
    if is_absent(method):
        raise LeaveToRaise
    return call_special(cx, method, callee, *args, **kwargs)


def _named_model(function: types.FunctionType) -> Model | None:
    name = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    return MODELS_BY_NAME[name] if name in MODELS_BY_NAME and hook.is_library(function) else None


def _call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def call_special(
    cx: Context, method: Variable, instance: Variable, /, *args: Variable, **kwargs: Variable
) -> Outcome:
    """Call what `classes.special` found."""
    if not is_method(cx, method):
        raise GraphBreak(f"a special method of {cx.class_of(instance).__name__} is not a function")
    return call(cx, method, (instance, *args), kwargs)


def is_method(cx: Context, attribute: Variable) -> bool:
    """Whether a class attribute binds to an instance as a plain function does."""
    return issubclass(
        cx.class_of(attribute), (types.FunctionType, directives.Compiled, *_DESCRIPTORS)
    )


def _call_constant(
    cx: Context, callee: Const, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Outcome:
    target = callee.value
    if target in MODELS:
        return _run(MODELS[target], cx, args, kwargs)
    if directives.custom_op_of(target) is not None:
        return MODELS[directives.CustomOp](cx, target, *args, **kwargs)
    dialect = dialect_knowing(target)
    if dialect is PYTHON:
        return numeric.call_math(cx, target, args, kwargs)
    if dialect is not None:
        return numeric.call(cx, dialect, target, args, kwargs)
    if (library := library_knowing(target)) is not None:
        return library.call(cx, target, args, kwargs)
    if isinstance(target, types.FunctionType) and target.__module__.startswith("framefuse."):
        return inline(cx, callee, args, kwargs)
    if isinstance(target, type):
        return MODELS[type.__call__](cx, callee, *args, **kwargs)
    if (
        any(getattr(target, "__self__", None) is cls for cls in _IMMUTABLE)
        or target is str.maketrans
    ):
        return pure(cx, target, *args, **kwargs)
    receiver = cx.resolve(args[0]) if args else None
    if (
        getattr(target, "__objclass__", None) in _IMMUTABLE
        and receiver
        and _is_data_in_an_enum(receiver)
    ):
        return cx.fold(target, *args)
    if receiver is not None and _is_method_of(cx, target, receiver):
        if numeric.is_python_number(receiver) and isinstance(receiver, Data):
            if target.__name__ in _GIVING_OBJECTS:
                return numeric.library_call(cx, target, args, kwargs)
            return numeric.call(cx, PYTHON, target, args, kwargs)
        if issubclass(cx.class_of(receiver), enum.Enum) and isinstance(target, _DESCRIPTORS):
            if target.__objclass__ is str:
                return cx.fold(target, *args, **kwargs)
        if numeric.is_numeric(receiver):
            return numeric.call(cx, NUMPY, target, args, kwargs)
        if issubclass(cx.class_of(receiver), _IMMUTABLE) and not isinstance(receiver, Object):
            return pure(cx, target, *args, **kwargs)
    raise _opaque(target)


def _is_data_in_an_enum(receiver: Variable) -> bool:
    is_member = isinstance(receiver, Object) and issubclass(receiver.cls, enum.Enum)
    return is_member and issubclass(receiver.cls, _IMMUTABLE)  # type: ignore[attr-defined]


def _is_method_of(cx: Context, target: Any, receiver: Variable) -> bool:
    name = getattr(target, "__name__", "")
    return getattr(cx.class_of(receiver), name, None) is target


def pure(cx: Context, target: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    """A builtin that only computes from plain data: now if it can be, else when the graph runs."""
    return pure_of_type(cx, target, args, kwargs, INERT)


def pure_of_type(
    cx: Context,
    target: Any,
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable],
    returns: Type,
) -> Variable:
    structure = [numeric.plain_operand(cx, arg) for arg in (*args, *kwargs.values())]
    leaves = list(_leaves(structure))
    if all(map(_is_constant, leaves)):
        named = dict(zip(kwargs, structure[len(args) :], strict=True))
        folded = cx.fold(lambda: target(*structure[: len(args)], **named))
        # How NumPy's numbers are written depends on its print options at the time.
        if not (numeric.is_string(folded) and any(isinstance(x, np.generic) for x in leaves)):
            return folded
    return numeric.library_call(cx, target, args, kwargs, returns)


def _leaves(structure: Any) -> Iterator[Any]:
    if type(structure) is dict:
        structure = list(structure.values())
    elif type(structure) is slice:
        structure = [structure.start, structure.stop, structure.step]
    if type(structure) in (tuple, list, set):
        yield from itertools.chain.from_iterable(map(_leaves, structure))
    else:
        yield structure


def _is_constant(leaf: Any) -> bool:
    return constants.is_plain_data(leaf) or type(leaf) is range or constants.is_frozen_object(leaf)


def _run(model: Model, cx: Context, args: Sequence[Variable], kwargs: Mapping[str, Any]) -> Outcome:
    try:
        return model(cx, *args, **kwargs)
    except TypeError as error:
        # Raised by the call itself, not in the model's body: the user's arguments do not fit.
        depth, entry = 0, error.__traceback__
        while entry is not None:
            depth += entry.tb_frame.f_code.co_name != "<lambda>"
            entry = entry.tb_next
        if depth > 1:
            raise
        raise GraphBreak("a builtin is called with arguments that are not modelled") from None


def _opaque(target: object) -> GraphBreak:
    return GraphBreak(
        f"{callable_name(target)} is native code that framefuse cannot trace",
        "call it outside the compiled code, or declare it with framefuse.custom_op",
    )
