"""Operators, truth and identity: folded, handed to a dialect, or sent to special methods."""

from __future__ import annotations

import operator
from types import NoneType
from typing import Any

import numpy as np

from framefuse.graph import ops
from framefuse.graph.types import BOOL, INT, STRING, ObjectType
from framefuse.tracer.constants import is_annotation
from framefuse.tracer.context import Context
from framefuse.tracer.models import classes, numeric, outside, polyfills, ranges, texts
from framefuse.tracer.models.calls import call, call_special, is_method, pure, pure_of_type
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.identity import identical
from framefuse.tracer.models.registry import MODELS, Outcome, methods, models, models_each
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    FALSE,
    TRUE,
    Address,
    Character,
    Choice,
    Const,
    Data,
    Object,
    Range,
    Slice,
    Tuple,
    Variable,
    View,
    is_absent,
    is_const,
)

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
# For each function: its special method in place, on the left operand and on the right one.
_BINARY: dict[Any, tuple[str | None, str, str]] = {
    **{getattr(operator, f"__{n}__"): (None, f"__{n}__", f"__r{n}__") for n in _ARITHMETIC},
    **{getattr(operator, f"i{n}"): (f"__i{n}__", f"__{n}__", f"__r{n}__") for n in _ARITHMETIC},
    **{getattr(operator, n): (None, f"__{n}__", f"__{m}__") for n, m in _MIRRORED.items()},
    divmod: (None, "__divmod__", "__rdivmod__"),
}
_ON_STRINGS = {
    **dict.fromkeys((operator.add, operator.iadd), STRING),
    **{getattr(operator, name): BOOL for name in _MIRRORED},
}
_ON_SETS = (operator.and_, operator.or_, operator.sub, operator.xor)
_BY_IDENTITY = {operator.eq: operator.is_, operator.ne: operator.is_not}
_UNARY: dict[Any, str] = {
    operator.neg: "__neg__",
    operator.pos: "__pos__",
    operator.invert: "__invert__",
    operator.abs: "__abs__",
    operator.index: "__index__",
    abs: "__abs__",
}
_SUBSCRIPTS: dict[Any, str] = {
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
    operator.contains: "__contains__",
}


def _is_builtin_sequence(cx: Context, variable: Variable) -> bool:
    return not isinstance(variable, Data) and cx.class_of(variable) in (list, tuple, str, bytes)


def _is_in_rolled_loop(cx: Context) -> bool:
    return any(node.op is ops.LOOP for node in cx.regions.enclosing(cx.path.place.region))


@models_each(*_BINARY)
def binary(cx: Context, function: Any, a: Variable, b: Variable) -> Outcome:
    is_growing = function is operator.iadd and isinstance(a, Choice) and _is_in_rolled_loop(cx)
    a, b = cx.resolve(a), cx.resolve(b)
    if isinstance(a, Const) and isinstance(a.value, str | bytes) and function is operator.mod:
        values = Tuple(b.parts) if isinstance(b, Tuple) else b
        return pure_of_type(cx, function, (a, values), {}, ObjectType(type(a.value), inert=True))
    if function in _BY_IDENTITY and any(isinstance(x, View) and x.form == "keys" for x in (a, b)):
        if {cx.class_of(a), cx.class_of(b)} <= {type({}.keys()), set, frozenset}:
            return inline_ours(cx, polyfills.compare_as_sets, function, a, b)
    if Character in (type(a), type(b)):
        codes = texts.code_of(a), texts.code_of(b)
        if _BINARY[function][1][2:-2] in _MIRRORED and all(codes):
            return numeric.apply(cx, function, *codes)  # type: ignore[arg-type]
        a, b = (numeric.as_string(cx, operand) for operand in (a, b))
        return binary(cx, function, a, b)
    if function in _ON_SETS and View in (type(a), type(b)):
        return MODELS[View](cx, function, a, b)
    if isinstance(a, Address) and isinstance(b, Address) and function in _BY_IDENTITY:
        return call(cx, Const(_BY_IDENTITY[function]), (*a.parts, *b.parts))
    if isinstance(a, Address) or isinstance(b, Address):
        return cx.fold(function, a, b)
    if (is_growing or Data in (type(a), type(b))) and numeric.is_string(a) and numeric.is_string(b):
        if function in _ON_STRINGS:
            return numeric.library_call(cx, function, (a, b), {}, _ON_STRINGS[function])
    if isinstance(a, Tuple) and numeric.overrides(cx, a, [*filter(None, _BINARY[function][:2])]):
        return _by_special_methods(cx, function, a, b)
    if numeric.is_numeric(a) or numeric.is_numeric(b):
        arrayed, other = (a, b) if numeric.is_numeric(a) else (b, a)
        if numeric.is_python_number(arrayed) and not numeric.is_numeric(other):
            if numeric.is_python_number(other):
                return numeric.apply(cx, function, a, b)
        elif (
            not isinstance(other, Object)
            or other.cls is list
            or numeric.is_number_in_an_enum(other)
        ):
            if _is_builtin_sequence(cx, other) and not numeric.is_array(arrayed):
                return _with_sequence(cx, function, a, b)
            return numeric.apply(cx, function, a, b)
    elif cx.is_static(a) and cx.is_static(b):
        return cx.fold(function, a, b)
    return _by_special_methods(cx, function, a, b)


def _with_sequence(cx: Context, function: Any, a: Variable, b: Variable) -> Outcome:
    """A builtin sequence, and a NumPy scalar or an object of a library's."""
    if function is operator.iadd and isinstance(a, Object) and numeric.is_opaque(b):
        raise GraphBreak("a list is extended by a library call's result", "use its extend method")
    if function in (operator.mul, operator.imul):
        sequence, count = (a, b) if numeric.is_numeric(b) else (b, a)
        if isinstance(sequence, Object):
            if not issubclass(cx.class_of(count), np.integer):
                raise GraphBreak("a list is multiplied by something other than an integer")
            count = numeric.to_python(cx, count, integral=True)
            return binary(cx, function if sequence is a else operator.mul, sequence, count)
    return numeric.library_call(cx, function, (a, b), {}, mutates=True)


def _by_special_methods(cx: Context, function: Any, a: Variable, b: Variable) -> Outcome:
    in_place, forward, reflected = _BINARY[function]
    left, right = cx.class_of(a), cx.class_of(b)
    is_comparison = forward[2:-2] in _MIRRORED
    attempts = [(forward, a, b)]
    if left is not right or is_comparison:
        goes_first = left is not right and left in right.__mro__
        if goes_first and not is_comparison:
            methods = (classes.special(cx, operand, reflected) for operand in (a, b))
            goes_first = not cx.decide(identical(cx, *methods))
        attempts.insert(0 if goes_first else 1, (reflected, b, a))
    if in_place:
        attempts.insert(0, (in_place, a, b))
    if left in (list, tuple) and right is not left and not is_comparison:
        attempts.sort(key=lambda attempt: attempt[1] is a)  # Python concatenates and repeats last
    candidates = []
    for name, owner, other in attempts:
        method = classes.special(cx, owner, name)
        if is_absent(method) or _declines(cx, name, owner, other):
            continue
        if not is_method(cx, method):
            raise GraphBreak(f"{cx.class_of(owner).__name__}.{name} is not a function")
        candidates.append(Tuple((method, owner, other)))
    if function in _BY_IDENTITY:
        candidates.append(Tuple((Const(_BY_IDENTITY[function]), a, b)))
    if not candidates:
        raise LeaveToRaise
    return inline_ours(cx, polyfills.first_implemented, Tuple(tuple(candidates)), function, a, b)


def _declines(cx: Context, name: str, owner: Variable, other: Variable) -> bool:
    """Whether a builtin's method is sure to return NotImplemented, or is tried only last."""
    cls, other_cls = cx.class_of(owner), cx.class_of(other)
    if cls in (bool, int, float, complex, str, bytes, type(None)):
        repeats = cls in (str, bytes) and other_cls is int and "mul" in name
        return not repeats and not issubclass(other_cls, int | float | complex | str | bytes)
    if cls in (list, tuple) and name in ("__add__", "__mul__", "__rmul__"):
        return not issubclass(other_cls, cls if name == "__add__" else int)
    return False


@models(*methods((object, NoneType), "__eq__"))
def _object_equals(cx: Context, a: Variable, b: Variable) -> Variable:
    return TRUE if is_const(identical(cx, a, b), True) else Const(NotImplemented)


@models(*methods((object, NoneType), "__ne__"))
def _object_differs(cx: Context, a: Variable, b: Variable) -> Outcome:
    return inline_ours(cx, polyfills.not_equal, a, b)


@models(*methods((object, NoneType), "__lt__ __le__ __gt__ __ge__"))
def _object_is_unordered(cx: Context, a: Variable, b: Variable) -> Variable:
    return Const(NotImplemented)


@models(polyfills.unsupported_operands, polyfills.raising)
def _raising(cx: Context, *_: Variable) -> Variable:
    raise LeaveToRaise


@models_each(*_UNARY)
def unary(cx: Context, function: Any, operand: Variable) -> Outcome:
    operand = cx.resolve(operand)
    if numeric.is_numeric(operand):
        return numeric.apply(cx, function, operand)
    if cx.is_static(operand):
        return cx.fold(function, operand)
    return _by_special_method(cx, _UNARY[function], operand)


def _by_special_method(cx: Context, name: str, owner: Variable, *args: Variable) -> Outcome:
    method = classes.special(cx, owner, name)
    if is_absent(method):
        if isinstance(owner, Object) and issubclass(owner.cls, type):
            if name == "__getitem__" and hasattr(owner.example, "__class_getitem__"):
                return inline_ours(cx, polyfills.call_method, owner, "__class_getitem__", *args)
            raise GraphBreak(f"a class is used through {name}")
        raise LeaveToRaise
    return call_special(cx, method, owner, *args)


@models_each(*_SUBSCRIPTS)
def subscript(
    cx: Context, function: Any, owner: Variable, key: Variable, *value: Variable
) -> Outcome:
    if function is operator.getitem and (text := texts.read(cx, owner)) is not None:
        if texts.is_position(cx, key):
            return texts.item(cx, text, key)
    owner = cx.resolve(owner)
    if numeric.is_array(owner) and function is not operator.contains:
        parts = key.parts if isinstance(key, Tuple) and key.form is None else (key,)
        for at in (at for at, part in enumerate(parts) if _is_int_of_some_class(part)):
            around = Tuple(parts[:at]), parts[at], Tuple(parts[at + 1 :])
            return inline_ours(cx, polyfills.by_plain_int, function, owner, *around, *value)
    is_indexed = numeric.is_array(owner) or _is_builtin_sequence(cx, owner)
    if is_indexed and function is not operator.contains and _has_index_method(cx, key):
        return inline_ours(cx, polyfills.by_index_method, function, owner, key, *value)
    if numeric.is_numeric(owner):
        return numeric.apply(cx, function, owner, key, *value)
    if isinstance(owner, Const) and type(owner.value).__module__.startswith("numpy.lib"):
        return numeric.apply(cx, function, owner, key)  # mgrid and its kin
    if isinstance(owner, Const) and (isinstance(owner.value, type) or is_annotation(owner.value)):
        return cx.fold(function, owner, key, *value)
    if function is operator.contains and numeric.is_string(owner) and isinstance(owner, Const):
        if isinstance(cx.resolve(key), Character):
            return inline_ours(cx, polyfills.contains, cx.wrap(tuple(owner.value)), key)
    if isinstance(owner, Const | Range) and cx.is_static(owner) and cx.is_static(key):
        return cx.fold(function, owner, key, *value)
    if isinstance(owner, Range) and (model := _on_range(cx, function, cx.resolve(key))):
        return inline_ours(cx, model, owner, key)
    if isinstance(owner, Const | Range):
        return pure(cx, function, owner, key, *value)
    if function is operator.getitem and (found := outside.item(cx, owner, key)) is not None:
        return found
    if function is operator.contains:
        if isinstance(owner, View) and owner.form == "keys":
            return subscript(cx, function, owner.parts[0], key)
        if is_absent(classes.special(cx, owner, "__contains__")) or isinstance(owner, View):
            return inline_ours(cx, polyfills.contains, owner, key)
        if not isinstance(classes.special(cx, owner, "__contains__"), Const):
            return inline_ours(cx, polyfills.contains_by_method, owner, key)
    return _by_special_method(cx, _SUBSCRIPTS[function], owner, key, *value)


def _on_range(cx: Context, function: Any, key: Variable) -> Any:
    """The function to inline, if the key is made of ints."""
    if function is operator.contains:
        return ranges.contains if _is_int(key) else None
    bounds = [*map(cx.resolve, key.parts)] if isinstance(key, Slice) else []
    is_window = bounds and all(_is_int(bound) or is_const(bound, None) for bound in bounds)
    return ranges.item if function is operator.getitem and (is_window or _is_int(key)) else None


def _is_int(number: Variable) -> bool:
    return numeric.scalar_type(number) == INT


def _is_int_of_some_class(part: Variable) -> bool:
    """The paths for its classes can then meet before the subscript, rather than after it."""
    members = part.members.values() if isinstance(part, Choice) else ()
    kinds = [numeric.scalar_type(member) for member in members]
    return bool(kinds) and all(kind is not None and kind.dtype.kind == "i" for kind in kinds)


def _has_index_method(cx: Context, key: Variable) -> bool:
    key = cx.resolve(key)
    return isinstance(key, Object) and isinstance(classes.special(cx, key, "__index__"), Object)


@models(len)
def length(cx: Context, owner: Variable) -> Outcome:
    if (text := texts.read(cx, owner)) is not None:
        return texts.length(cx, text)
    owner = cx.resolve(owner)
    if isinstance(owner, Data):
        return numeric.apply(cx, len, owner)
    if isinstance(owner, Const):
        return cx.fold(len, owner)
    if (found := outside.length(cx, owner)) is not None:
        return found
    method = classes.special(cx, owner, "__len__")
    if isinstance(method, Object):
        return inline_ours(cx, polyfills.length_by_method, method, owner)
    return _by_special_method(cx, "__len__", owner.parts[0] if isinstance(owner, View) else owner)


@models(operator.truth, bool)
def truth(cx: Context, operand: Variable = FALSE) -> Outcome:
    operand = cx.resolve(operand)
    if isinstance(operand, Const):
        return cx.fold(bool, operand)
    if isinstance(operand, Data):
        return operand if operand.value.type == BOOL else numeric.apply(cx, operator.truth, operand)
    if not isinstance(operand, Range):
        method = classes.special(cx, operand, "__bool__")
        if not is_absent(method):
            return inline_ours(cx, polyfills.truth_by_method, method, operand)
        if is_absent(classes.special(cx, operand, "__len__")):
            return TRUE
    return inline_ours(cx, polyfills.is_not_empty, operand)


@models(operator.not_)
def _not(cx: Context, operand: Variable) -> Outcome:
    operand = cx.resolve(operand)
    if isinstance(operand, Const):
        return cx.fold(operator.not_, operand)
    if isinstance(operand, Data) and operand.value.type == BOOL:
        return numeric.apply(cx, operator.not_, operand)
    return inline_ours(cx, polyfills.is_false, operand)


@models(operator.is_not)
def _is_not(cx: Context, a: Variable, b: Variable) -> Outcome:
    return _not(cx, identical(cx, a, b))
