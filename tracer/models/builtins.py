"""The builtin functions that no other module covers."""

from __future__ import annotations

import abc
import functools
import math
import operator
import sys
import types
import typing
from typing import Any

from framefuse.graph.types import INERT, STRING, ObjectType, ScalarType
from framefuse.runtime import hook
from framefuse.runtime.sources import Applied, Fixed, InstanceAttribute, Item
from framefuse.tracer import constants
from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import PYTHON
from framefuse.tracer.dialects.numpy import callbacks
from framefuse.tracer.dialects.python import select
from framefuse.tracer.libraries import LIBRARIES
from framefuse.tracer.models import (
    cells,
    classes,
    items,
    iteration,
    numeric,
    open_lists,
    operators,
    polyfills,
    texts,
)
from framefuse.tracer.models.attributes import get_attribute
from framefuse.tracer.models.calls import call, call_special, pure, pure_of_type
from framefuse.tracer.models.frames import inline_in_place_of, inline_ours
from framefuse.tracer.models.registry import Outcome, models, models_each
from framefuse.tracer.models.sequences import collect_first
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    NONE,
    Const,
    Data,
    Field,
    Object,
    Traceback,
    Tuple,
    Unread,
    Variable,
    is_absent,
    is_const,
)

_CONVERSIONS: dict[Any, str] = {int: "__int__", float: "__float__", round: "__round__"}
_REDUCTIONS: dict[Any, Any] = {
    sum: polyfills.total,
    math.prod: polyfills.product,
    any: polyfills.any_of,
    all: polyfills.all_of,
}
_PLAIN_CHECKS = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


@models(operator.call)
def _call(cx: Context, callee: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return call(cx, callee, args, kwargs)


@models(intrinsics.call_with_items)
def _call_with_items(cx: Context, function: Const, found: Variable, /, **named: Any) -> Variable:
    """`function(*found)`, for plain data of unknown length."""
    if function.value not in (zip, min, max):
        raise GraphBreak("the number of a call's arguments is known only at run time")
    return numeric.library_call(cx, intrinsics.call_with_items, [function, found], named)


@models(typing.cast)
def _cast(cx: Context, typ: Variable, val: Variable) -> Variable:
    return val


# Types


@models(type)
def _type(cx: Context, instance: Variable) -> Variable:
    return cx.wrap(_true_class(cx, instance))


def _true_class(cx: Context, instance: Variable) -> type:
    if not cx.path.frame.is_ours:
        cx.require_certain_type(instance)
    cls = cx.class_of(instance)
    iterator: Any = cx.resolve(instance) if cls is type(iter({0})) else None
    is_over_data = iterator is not None and isinstance(cx.field(iterator, Field.CONTENTS), Data)
    if is_over_data or (cls is types.GeneratorType and cx.is_stand_in(instance)):
        raise GraphBreak("the class of a builtin iterator is asked for")
    return cls


@models(callable)
def _callable(cx: Context, instance: Variable) -> Variable:
    return Const(not is_absent(classes.lookup(cx, cx.class_of(instance), "__call__")))


def _plain_classes(cx: Context, variable: Variable) -> Any:
    """Classes whose checks look at the class alone."""
    found, pending = [], [cx.constant(variable)]
    plain = _PLAIN_CHECKS + sum((each.instance_checks for each in LIBRARIES.values()), ())
    while pending:
        each = pending.pop()
        if type(each) in (tuple, types.UnionType):
            pending += getattr(each, "__args__", each)
        elif type(each) is type(typing.Iterable):
            pending.append(typing.get_origin(each))
        elif getattr(type(each), "__instancecheck__", None) not in plain:
            raise GraphBreak(f"{each!r} has an instance check of its own")
        else:
            found.append(each)
    return found


@models(isinstance)
def _isinstance(cx: Context, instance: Variable, wanted: Variable) -> Variable:
    cls = _true_class(cx, instance)
    if not constants.is_frozen_class(cls):
        if not is_const(classes.special(cx, instance, "__class__"), vars(object)["__class__"]):
            raise GraphBreak(f"{cls.__name__} overrides __class__")
    return _derives(cx, cls, wanted)


@models(issubclass)
def _issubclass(cx: Context, cls: Variable, wanted: Variable) -> Variable:
    return _derives(cx, cx.constant(cls), wanted)


def _derives(cx: Context, cls: Any, wanted: Variable) -> Variable:
    """Guarded, since a class may get other bases or be registered with an abstract one."""
    candidates = _plain_classes(cx, wanted)
    if any(type(base) is not type for base in candidates):  # its hook may look at the attributes
        cx.inputs.require_lasting(cls)
    answer = cx.fold(functools.partial(issubclass, cls, cx.constant(wanted)))
    is_mutable = not constants.is_frozen_class(cls)
    for base in candidates:
        is_open = isinstance(base, type) and not constants.is_frozen_class(base)
        if is_open and base is not cls and (is_mutable or type(base) is not type):
            cx.inputs.read(Applied(issubclass, Fixed(cls), Fixed(base)))
    return answer


@models(intrinsics.class_has_flag)
def _class_has_flag(cx: Context, subject: Variable, flag: Variable) -> Variable:
    return Const(bool(cx.class_of(subject).__flags__ & cx.constant(flag)))


# Exceptions


@models(intrinsics.exception_matches)
def _exception_matches(cx: Context, error: Variable, wanted: Variable) -> Variable:
    found = cx.constant(wanted)
    candidates = found if isinstance(found, tuple) else (found,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in candidates):
        raise LeaveToRaise
    return Const(any(each in cx.class_of(error).__mro__ for each in candidates))


@models(sys.exception)
def _current_exception(cx: Context) -> Variable:
    if cx.path.handling is None and cx.inputs.caller_is_handling():
        raise GraphBreak("the exception that a caller is handling is asked for")
    return cx.path.handling or NONE


@models(sys.exc_info)
def _exception_info(cx: Context) -> Variable:
    error = _current_exception(cx)
    return Tuple((NONE,) * 3 if error is NONE else (_type(cx, error), error, Traceback((error,))))


# Numbers


@models_each(*_CONVERSIONS, complex, pow)
def _convert(cx: Context, builtin: Any, /, *args: Variable, **kwargs: Variable) -> Outcome:
    args = tuple(map(cx.resolve, args))
    if builtin is pow and len(args) == 2:
        return operators.binary(cx, operator.pow, *args)
    if args and isinstance(args[0], Object) and builtin in _CONVERSIONS:
        method = classes.special(cx, args[0], _CONVERSIONS[builtin])
        if is_absent(method) or isinstance(method, Const) or kwargs:
            raise GraphBreak(f"{builtin.__name__}() of a {args[0].cls.__name__} is not modelled")
        expected = builtin if builtin is not round else object
        return inline_ours(cx, polyfills.convert_by_method, expected, method, *args)
    if not any(map(numeric.is_numeric, args)):
        return pure(cx, builtin, *args, **kwargs)
    if builtin is complex and len(args) == 2:
        args = tuple(numeric.to_python(cx, arg) for arg in args)
        if all(map(cx.is_static, args)):
            return cx.fold(complex, *args)
    return numeric.apply(cx, builtin, *args, **kwargs)


@models_each(min, max)
def _extreme(cx: Context, builtin: Any, /, *args: Variable, **options: Variable) -> Outcome:
    if not args or (len(args) > 1 and "default" in options):
        raise LeaveToRaise
    if len(args) == 2 and not options:
        return _extreme_of_two(cx, builtin, *map(cx.resolve, args))
    iterable = cx.resolve(args[0]) if len(args) == 1 else Tuple(args)
    if not options and items.known_items(cx, iterable) == ():
        raise LeaveToRaise
    if _is_for_the_library(cx, iterable):
        if isinstance(cx.resolve(options.get("default", NONE)), Object):
            raise GraphBreak("an object is the default for a library call's result")
        return numeric.library_call(cx, builtin, args, options)
    return inline_ours(cx, polyfills.extreme, builtin, iterable, **options)


def _is_for_the_library(cx: Context, iterable: Variable) -> bool:
    """Plain data of unknown type goes through a builtin in one call, not item by item."""
    iterable = cx.resolve(iterable)
    if open_lists.is_open(cx, iterable):
        return open_lists.item_type(cx, iterable) == INERT  # type: ignore[arg-type]
    return not iteration.can_iterate(cx, iterable)


def _extreme_of_two(cx: Context, builtin: Any, a: Variable, b: Variable) -> Outcome:
    if cx.is_static(a) and cx.is_static(b):
        return cx.fold(builtin, a, b)
    kind = numeric.scalar_type(a)
    if kind is None or kind != numeric.scalar_type(b):
        return inline_ours(cx, polyfills.extreme_of_two, builtin, a, b)
    if kind.cls is int:
        return numeric.apply(cx, builtin, a, b)
    beats = numeric.apply(cx, operator.lt if builtin is min else operator.gt, b, a)
    flag = operators.truth(cx, beats)
    if isinstance(flag, Const):
        return b if flag.value else a
    return numeric.call(cx, PYTHON, select, (flag, b, a), {})  # type: ignore[arg-type]


@models_each(*_REDUCTIONS)
def _reduce(cx: Context, builtin: Any, iterable: Variable, /, *args: Any, **kwargs: Any) -> Outcome:
    if _is_for_the_library(cx, iterable):
        return numeric.library_call(cx, builtin, (iterable, *args), kwargs)
    known = items.known_items(cx, iterable)
    if known is not None and builtin not in (any, all):
        operands = (Tuple(tuple(known)), *args)
        if not kwargs and all(cx.is_static(operand) for operand in operands):
            return pure(cx, builtin, *operands)
    return inline_ours(cx, _REDUCTIONS[builtin], iterable, *args, **kwargs)


@models(math.fsum)
def _exact_sum(cx: Context, iterable: Variable) -> Outcome:
    if items.known_items(cx, iterable) is None and not numeric.is_numeric(cx.resolve(iterable)):
        if not open_lists.is_open(cx, cx.resolve(iterable)):
            return collect_first(cx, math.fsum, [iterable], 0)
    return numeric.library_call(cx, math.fsum, [iterable], {}, ScalarType(float))


@models(functools.reduce)
def _fold_left(cx: Context, function: Variable, iterable: Variable, *initial: Variable) -> Outcome:
    iteration.require_iterable(cx, iterable)
    return inline_ours(cx, polyfills.reduce, function, iterable, *initial)


inline_in_place_of(callbacks.POLYFILLS)


# Text


@models_each(str, repr, ascii, format, intrinsics.build_string)
def _text(cx: Context, builtin: Any, /, *args: Variable) -> Outcome:
    if args and isinstance(args[0], Unread) and cx.inputs.is_varying_text(args[0].source):
        if cx.may_try("formatting a string at run time"):
            args = (Data(cx.inputs.handle(args[0].source, STRING)), *args[1:])
    first = cx.resolve(args[0]) if args else NONE
    if isinstance(first, Tuple) and first.form is not None:
        return _text_of_object(cx, builtin, first, args[1:])
    if isinstance(first, Object) and first.cls not in (list, dict, set):
        return _text_of_object(cx, builtin, first, args[1:])
    return pure_of_type(cx, builtin, args, {}, STRING)


def _text_of_object(cx: Context, builtin: Any, instance: Variable, rest: Any) -> Outcome:
    if builtin is format and not any(map(cx.constant, rest)):
        if is_const(classes.special(cx, instance, "__format__"), object.__format__):
            builtin, rest = str, ()
    if builtin is str and is_const(classes.special(cx, instance, "__str__"), object.__str__):
        builtin = repr
    if builtin is ascii:
        return inline_ours(cx, polyfills.escaped, instance)
    method = classes.special(cx, instance, f"__{builtin.__name__}__")
    if is_absent(method):
        raise GraphBreak(
            f"{builtin.__name__}() of a {cx.class_of(instance).__name__} is not modelled"
        )
    if builtin is format and not rest:
        rest = (Const(""),)
    if isinstance(method, Const):
        return call_special(cx, method, instance, *rest)
    return inline_ours(cx, polyfills.convert_by_method, str, method, instance, *rest)


@models(type.__repr__)
def _text_of_class(cx: Context, cls: Variable) -> Variable:
    """A class of the user's can be renamed."""
    cls = cx.resolve(cls)
    if isinstance(cls, Object) and cls.source is not None and issubclass(cls.cls, type):
        return cx.inputs.read(Applied(type.__repr__, cls.source, label=f"repr({cls.source})"))
    return cx.fold(type.__repr__, cls)


@models(BaseException.__repr__)
def _exception_text(cx: Context, error: Variable) -> Outcome:
    return inline_ours(cx, polyfills.exception_text, error)


@models(BaseException.__str__)
def _message(cx: Context, error: Variable) -> Outcome:
    error = cx.resolve(error)
    args = cx.field(error, "args") if isinstance(error, Object) else None
    if not isinstance(args, Tuple) or issubclass(cx.class_of(error), AttributeError):
        raise GraphBreak("the message of this exception is not known while tracing")
    return _text(cx, str, *(args.parts if len(args.parts) < 2 else [args]))


@models(KeyError.__str__)
def _missing_key(cx: Context, error: Variable) -> Outcome:
    return inline_ours(cx, polyfills.key_error_text, error)


@models(str.join)
def _join(cx: Context, separator: Variable, iterable: Variable) -> Outcome:
    found = items.known_items(cx, iterable)
    if open_lists.is_open(cx, cx.resolve(iterable)):
        return numeric.library_call(cx, str.join, (separator, iterable), {}, STRING)
    if found is None:
        return collect_first(cx, str.join, (separator, iterable), 1)
    return pure(cx, str.join, separator, Tuple(tuple(found)))


@models_each(chr, ord, bin, hex, oct, bytes)
def _pure(cx: Context, builtin: Any, /, *args: Variable) -> Variable:
    if builtin is ord and len(args) == 1 and (code := texts.code_of(cx.resolve(*args))):
        return code
    return pure(cx, builtin, *args)


@models(print)
def _print(cx: Context, /, *args: Variable, **options: Variable) -> Variable:
    """Printing plain data runs none of the user's code, so it stays in the graph, in order."""
    file = options.pop("file", NONE)
    stream = cx.excluding(file, NONE) or get_attribute(cx, cx.wrap(sys), Const("stdout"))
    if not _is_plain_stream(cx, stream):
        raise GraphBreak("print() writes to an object of yours")
    shown = [_printable(cx, argument) for argument in args]
    named = {name: numeric.plain_operand(cx, option) for name, option in options.items()}
    if file is not NONE:
        (named["file"],) = cx.make_real([file])
    cx.builder.library_call(print, shown, named, None, effect=True)
    return NONE


def _writes_natively(stream: Any) -> bool:
    write = getattr(type(stream), "write", None)
    return stream is None or not isinstance(write, types.FunctionType) or hook.is_library(write)


def _is_plain_stream(cx: Context, stream: Any) -> bool:
    source = getattr(stream, "source", None)
    return source is not None and cx.constant(cx.inputs.read(Applied(_writes_natively, source)))


def _printable(cx: Context, argument: Variable) -> Any:
    if isinstance(argument, Unread) and cx.class_of(argument) in (str, int):
        return cx.inputs.handle(argument.source, ObjectType(inert=True))
    return numeric.plain_operand(cx, argument)


# Modules


@models(intrinsics.import_name)
def _import(cx: Context, level: Variable, names: Variable, _: Variable, name: Variable) -> Variable:
    module, wanted = cx.constant(name), cx.constant(names)
    if cx.constant(level) or module not in sys.modules:
        raise GraphBreak(f"{module or 'a module'} is imported", "import it at the top of the file")
    modules = InstanceAttribute(Fixed(sys), "modules")
    found = cx.inputs.read(Item(modules, module))
    if wanted and not all(each in vars(sys.modules[module]) for each in wanted):
        raise GraphBreak(f"a submodule of {module} is imported", "import it at the top of the file")
    return found if wanted else cx.inputs.read(Item(modules, module.partition(".")[0]))


@models(globals)
def _globals(cx: Context) -> Variable:
    return cells.globals_of(cx, cx.path.frame.function)
