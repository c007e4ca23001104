"""Hands calls on arrays and numbers to the dialects."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.printer import callable_name
from framefuse.graph.types import (
    BOOL,
    FLOAT,
    INERT,
    INT,
    STRING,
    ArrayType,
    ObjectType,
    ScalarType,
    scalar_type_of,
)
from framefuse.runtime.guards import FloatErrorsRaise, Predicate, float_errors_raise
from framefuse.runtime.sources import MISSING, Applied, Fixed
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import NUMPY, PYTHON
from framefuse.tracer.dialects.numpy import special
from framefuse.tracer.dialects.protocol import Dialect
from framefuse.tracer.dialects.python import for_library, range_length
from framefuse.tracer.libraries import LIBRARIES, library_among
from framefuse.tracer.models import classes, items, open_lists, tables
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    Character,
    Const,
    Data,
    Nested,
    Object,
    Range,
    Slice,
    Tuple,
    Variable,
    is_const,
)

_COMPARISONS: dict[Any, Callable[[Any, Any], sizes.Condition]] = {
    operator.eq: sizes.equal,
    operator.ne: lambda a, b: ~sizes.equal(a, b),
    operator.lt: sizes.less,
    operator.le: sizes.at_most,
    operator.gt: lambda a, b: sizes.less(b, a),
    operator.ge: lambda a, b: sizes.at_most(b, a),
}
_INDIFFERENT_TO_INT_CLASS = (operator.getitem, operator.setitem, *_COMPARISONS)
_ZERO = Const(0)
_POWERS = (pow, operator.pow, operator.ipow)
_STACKERS = (np.array, np.asarray, np.stack)
_ASKED_BY_LIBRARIES = """
    __len__ __iter__ __getitem__ __index__ __float__ __getattr__ __getattribute__ __buffer__
    __array__ __array_interface__ __array_struct__ __array_ufunc__ __array_function__
    __array_priority__ __array_wrap__ __torch_function__
""".split()
_ON_SEQUENCES = ("dist", "sumprod")
_ON_INTEGERS = (math.comb, math.factorial, math.gcd, math.isqrt, math.lcm, math.perm)


def is_numeric(variable: Variable) -> bool:
    """Whether a resolved variable belongs to a dialect."""
    return isinstance(variable, Data) or (
        isinstance(variable, Const) and isinstance(variable.value, np.generic)
    )


def is_python_number(variable: Variable) -> bool:
    if isinstance(variable, Data):
        return isinstance(variable.value.type, ScalarType) and variable.value.type.is_python
    return isinstance(variable, Const) and type(variable.value) in (bool, int, float, complex)


def scalar_type(variable: Variable) -> ScalarType | None:
    if isinstance(variable, Data) and isinstance(variable.value.type, ScalarType):
        return variable.value.type
    return scalar_type_of(variable.value) if isinstance(variable, Const) else None


def is_number_in_an_enum(variable: Variable) -> bool:
    return isinstance(variable, Object) and issubclass(variable.cls, enum.IntEnum | enum.IntFlag)


def is_array(variable: Variable) -> bool:
    return isinstance(variable, Data) and isinstance(variable.value.type, ArrayType)


def is_opaque(variable: Variable) -> bool:
    return isinstance(variable, Data) and isinstance(variable.value.type, ObjectType)


def is_string(variable: Variable) -> bool:
    if isinstance(variable, Data):
        return variable.value.type == STRING
    return isinstance(variable, Const) and type(variable.value) is str


def as_string(cx: Context, variable: Variable) -> Variable:
    if isinstance(variable, Character):
        return library_call(cx, chr, variable.parts, {}, STRING)
    return variable


def overrides(cx: Context, variable: Tuple, names: Sequence[str]) -> bool:
    """Whether it is of a subclass of tuple that has one of these attributes of its own."""
    if not isinstance(variable.form, Object):
        return False
    found = ((classes.special(cx, variable, name), getattr(tuple, name, MISSING)) for name in names)
    return not all(is_const(own, inherited) for own, inherited in found)


def operand(cx: Context, variable: Variable) -> Any:
    """The values and constants that a dialect takes in place of a variable."""
    variable = as_string(cx, cx.resolve(variable))
    if isinstance(variable, Const | Data):
        return variable.value
    if isinstance(variable, Tuple) and not overrides(cx, variable, _ASKED_BY_LIBRARIES):
        return tuple(operand(cx, part) for part in variable.parts)
    if isinstance(variable, Slice):
        return slice(*(operand(cx, part) for part in variable.parts))
    if isinstance(variable, Range):
        return cx.constant(variable)
    if is_number_in_an_enum(variable):
        return int(cx.constant(variable))
    if isinstance(variable, Object) and variable.cls is list:
        if open_lists.is_open(cx, variable):
            return open_lists.lent(cx, variable)
        return [operand(cx, item) for item in items.sequence_items(cx, variable)]
    raise GraphBreak(
        f"a {cx.class_of(variable).__name__} is used where an array or a number is expected",
        "convert it with numpy.asarray before the compiled code",
    )


def apply(cx: Context, target: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
    """An operator or a conversion, by the dialect that its operands belong to."""
    args = tuple(map(cx.resolve, args))
    is_python = all(map(is_python_number, args[:1] if target is getattr else args))
    if is_python and LIBRARIES and (setting := _test_setting(cx, target, args)) is not None:
        return setting
    if is_python and target in _POWERS and _has_negative_exponent(cx, *args):
        args = (apply(cx, float, args[0]), args[1])
    result = call(cx, PYTHON if is_python else NUMPY, target, args, kwargs)
    if is_python and isinstance(result, Data) and result.value.type == BOOL:
        _note_condition(cx, target, args, result.value)
    return result


def _has_negative_exponent(cx: Context, *args: Variable) -> bool:
    """A power of ints is then a float."""
    if len(args) != 2 or not isinstance(args[1], Data):
        return False
    are_ints = all(issubclass(cx.class_of(arg), int) for arg in args)
    return are_ints and cx.decide(apply(cx, operator.lt, args[1], Const(0)))


def _test_setting(cx: Context, target: Any, args: Sequence[Any]) -> Variable | None:
    """In a module or an optimiser, a test such as `momentum != 0` is guarded, not branched on."""
    if target not in _COMPARISONS and target is not operator.truth:
        return None
    given = [arg.value for arg in args if isinstance(arg, Data)]
    if not all(value.type == FLOAT and value in cx.inputs.inputs for value in given):
        return None
    if not given or not cx.path.is_under_library():
        return None
    sources = (cx.inputs.inputs[a.value] if isinstance(a, Data) else Fixed(a.value) for a in args)
    return cx.inputs.read(Applied(target, *sources))


def _note_condition(cx: Context, target: Any, args: Sequence[Variable], result: Value) -> None:
    first = args[0].value  # type: ignore[attr-defined]
    if target is operator.not_ and first in cx.conditions:
        cx.conditions[result] = ~cx.conditions[first]
    elif all(cx.class_of(arg) is int and cx.size_of(arg) is not None for arg in args):
        measured = [cx.size_of(arg) for arg in args]
        if target in _COMPARISONS:
            cx.conditions[result] = _COMPARISONS[target](*measured)
        elif target in (operator.truth, bool):
            cx.conditions[result] = ~sizes.equal(measured[0], 0)


def call_math(cx: Context, target: Any, args: Sequence[Variable], kwargs: Any) -> Variable:
    """A function of `math` or `cmath`, which reads a NumPy scalar as a Python number."""
    if all(map(cx.is_static, (*args, *kwargs.values()))):
        return cx.fold(target, *args, **kwargs)
    if target.__name__ in _ON_SEQUENCES:
        return library_call(cx, target, args, kwargs, FLOAT if target is math.dist else INERT)
    takes_complex = getattr(target, "__module__", None) == "cmath"
    kinds = {"integral": target in _ON_INTEGERS, "takes_complex": takes_complex}
    converted = [to_python(cx, arg, **kinds) for arg in args]
    if all(map(cx.is_static, (*converted, *kwargs.values()))):
        return cx.fold(target, *converted, **kwargs)
    if target in (math.floor, math.ceil, math.trunc) and not issubclass(
        cx.class_of(args[0]), float | int
    ):
        return library_call(cx, target, args, kwargs, INT)  # these ask the scalar itself
    return call(cx, PYTHON, target, converted, kwargs)


def to_python(
    cx: Context, number: Variable, *, integral: bool = False, takes_complex: bool = False
) -> Variable:
    number = cx.resolve(number)
    if is_python_number(number) or not is_numeric(number):
        return number
    if issubclass(cx.class_of(number), np.complexfloating):
        if takes_complex:
            return apply(cx, complex, number)
        raise GraphBreak("a complex NumPy scalar is passed where a Python number is expected")
    return apply(cx, operator.index if integral else float, number)


def call(
    cx: Context,
    dialect: Dialect,
    target: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable],
) -> Variable:
    if dialect is NUMPY and target not in _INDIFFERENT_TO_INT_CLASS:
        args = [_as_numpy_reads(cx, arg) for arg in args]
        kwargs = {name: _as_numpy_reads(cx, arg) for name, arg in kwargs.items()}
    if dialect is NUMPY and args and _takes_ranges_as_arrays(target, args[0]):
        args = [_ranges_as_arrays(cx, argument) for argument in args]
    if target in _STACKERS and len(args) == 1 and not kwargs:
        if (stacked := _stack_open_list(cx, target, cx.resolve(args[0]))) is not None:
            return stacked
    if dialect is NUMPY and cx.path.is_differentiated() and NUMPY.knows(target):
        # A gradient needs the types that a call on an open list would lose.
        args = [_stack_open_list(cx, np.array, cx.resolve(arg)) or arg for arg in args]
    operands = [operand(cx, arg) for arg in args], {k: operand(cx, v) for k, v in kwargs.items()}
    if LIBRARIES and (library := library_among(leaves(operands))) is not None:
        return library.call(cx, target, args, kwargs)
    if dialect is NUMPY:
        operands = for_library(cx.builder, target, operands)
        cx.builder.float_errors_raise = floats_are_strict(cx) or _scipy_is_strict(cx, target)
    try:
        try:
            result = dialect.call(cx.builder, target, *operands)
            _note_maybe_complex(cx, dialect is PYTHON and target in _POWERS, operands, result)
            return cx.wrap(result)
        except NoRule:
            if not any(_is_settled(cx, leaf) for leaf in leaves(operands)):
                raise
        settled = map_leaves(lambda x: cx.constant(Data(x)) if _is_settled(cx, x) else x, operands)
        if dialect is PYTHON and not any(isinstance(leaf, Value) for leaf in leaves(settled)):
            return cx.fold(target, *args, **kwargs)
        return cx.wrap(dialect.call(cx.builder, target, *settled))
    except NoRule as reason:
        counts = any(isinstance(leaf, Value) and leaf.type == INT for leaf in leaves(operands))
        why = f"{callable_name(target)} cannot stay in the graph: {reason}"
        raise GraphBreak(why, needs_constant=counts) from None
    except WouldRaise:
        raise LeaveToRaise from None


def _note_maybe_complex(cx: Context, is_power: bool, operands: Any, result: Any) -> None:
    if is_power and getattr(result, "type", None) == FLOAT:
        exponent = operands[0][1]
        if type(exponent) is float or getattr(exponent, "type", None) == FLOAT:
            cx.maybe_complex.add(result)
    if cx.maybe_complex and not cx.maybe_complex.isdisjoint(_values(operands)):
        cx.maybe_complex.update(_values(result))


def _values(structure: Any) -> list[Value]:
    return [leaf for leaf in leaves(structure) if isinstance(leaf, Value)]


def _as_numpy_reads(cx: Context, argument: Variable) -> Variable:
    """From NumPy 2.1 a subclass of int is an int64, not a weak scalar."""
    if not is_number_in_an_enum(cx.resolve(argument)):
        return argument
    member = cx.constant(argument)
    is_weak = (np.zeros(1, np.uint8) * type("Sample", (int,), {})(1)).dtype == np.uint8
    return Const(int(member) if is_weak else np.int64(member))


def _stack_open_list(cx: Context, target: Any, listed: Any) -> Variable | None:
    """An empty list gives another dtype and rank, so that case goes its own way."""
    if not open_lists.is_open(cx, listed) or open_lists.summary(cx, listed).form == INERT:
        return None
    level = listed
    while isinstance(level, Object):
        count = open_lists.length(cx, level)
        if not cx.decide(apply(cx, operator.gt, count, Const(0)), nested=False):
            raise LeaveToRaise
        kind = open_lists.summary(cx, level).form
        has_rows = isinstance(kind, Nested) and not cx.path.is_differentiated()
        level = open_lists.get(cx, level, Const(0)) if has_rows else None
    stacked = open_lists.stacked(cx, target, listed)
    if stacked is None and isinstance(open_lists.summary(cx, listed).form, Nested):
        return cx.effect(target, listed, returns=INERT)  # the classes in its rows decide
    return stacked


def _takes_ranges_as_arrays(target: Any, first: Any) -> bool:
    if target in (operator.getitem, operator.setitem):
        return is_array(first) and first.value.type.library == "numpy"
    return target is np.array or target is np.asarray


def _ranges_as_arrays(cx: Context, argument: Variable) -> Variable:
    """So that `x[range(n), labels]` does not fix `n`. An empty range is an array of floats."""
    if isinstance(argument, Tuple) and argument.form is None:
        return Tuple(tuple(_ranges_as_arrays(cx, part) for part in argument.parts))
    if not isinstance(argument, Range) or cx.is_static(argument):
        return argument
    count = call(cx, PYTHON, range_length, argument.parts, {})
    is_filled = cx.decide(apply(cx, operator.gt, count, Const(0)), nested=False)
    return (
        call(cx, NUMPY, np.arange, argument.parts, {})
        if is_filled
        else Range((_ZERO, _ZERO, Const(1)))
    )


def _is_settled(cx: Context, leaf: Any) -> bool:
    """An int or a bool that can be made a constant, for a rule that needs one."""
    return isinstance(leaf, Value) and leaf.type in (INT, BOOL) and cx.can_specialise(leaf)


def floats_are_strict(cx: Context) -> bool:
    if cx.strict_outside is None:
        cx.strict_outside = float_errors_raise()
        cx.inputs.guard(FloatErrorsRaise(cx.strict_outside))
    is_strict = cx.strict_outside or any(cx.path.strict_floats)
    # A gradient needs the expansions that strict code does without.
    return is_strict and not cx.path.is_differentiated()


def _scipy_is_strict(cx: Context, target: Any) -> bool:
    """The ufuncs of `scipy.special` have an error state of their own."""
    if not special.is_lowered_ufunc(target):
        return False
    is_strict = special.reports_errors()
    text = f"scipy.special.errstate {'reports' if is_strict else 'ignores'} errors"
    cx.inputs.guard(Predicate(special.reports_errors if is_strict else special.is_quiet, [], text))
    return is_strict


def library_call(
    cx: Context,
    target: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable],
    returns: Any = INERT,
    *,
    mutates: bool = False,
) -> Variable:
    """A builtin on plain data that exists only at run time, such as `format` or `sum`."""
    positional = [plain_operand(cx, arg) for arg in args]
    named = {name: plain_operand(cx, arg) for name, arg in kwargs.items()}
    shared = [
        leaf
        for leaf in leaves((positional, named))
        if isinstance(leaf, Value) and not isinstance(leaf.type, ScalarType)
    ]
    result = cx.builder.library_call(
        target,
        positional,
        named,
        returns,
        writes=shared if mutates else (),
        aliases=shared if INERT in leaves(returns) else (),
        effect=mutates,
    )
    return cx.wrap(result)


def plain_operand(cx: Context, variable: Variable) -> Any:
    """As `operand`, but refusing what would arrive as another class."""
    variable = cx.resolve(variable)
    if isinstance(variable, Tuple) and isinstance(variable.form, Const):  # such as a torch.Size
        return library_call(cx, variable.form.value, [Tuple(variable.parts)], {}).value  # type: ignore[attr-defined]
    if isinstance(variable, Tuple) and variable.form is not None:
        raise GraphBreak(f"a {cx.class_of(variable).__name__} is passed to a builtin")
    if isinstance(variable, Tuple):
        return tuple(plain_operand(cx, part) for part in variable.parts)
    if (
        isinstance(variable, Object)
        and variable.cls is list
        and not open_lists.is_open(cx, variable)
    ):
        return [plain_operand(cx, item) for item in items.sequence_items(cx, variable)]
    if isinstance(variable, Object) and variable.cls in (dict, set):
        return _plain_table(cx, variable)
    return operand(cx, variable)


def _plain_table(cx: Context, table: Object) -> Any:
    keys = items.known_items(cx, table) or ()
    if not all(map(cx.is_static, keys)) or (table.cls is set and table.source is not None):
        raise GraphBreak(f"a {table.cls.__name__} of objects is passed to a builtin")
    if table.cls is set:
        return items.members(cx, table)
    return {key: plain_operand(cx, value) for key, value in tables.entries(cx, table).items()}
