"""Finds the rule for a call on Python numbers, by the widest kind among its operands."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.ops import OPS
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import BOOL, COMPLEX, INT, PYTHON_SCALARS, ScalarType, scalar_type_of
from framefuse.tracer.dialects.python import floats, integers, words
from framefuse.tracer.dialects.python.operands import NotLowered, Operand, class_of

Rule = Callable[..., Any]  # (builder, *operands) -> result


def range_length(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))` for ints of any size."""
    return max(0, -((start - stop) // step))


def select(condition: bool, a: Any, b: Any) -> Any:
    """One of two scalars of the same type."""
    return a if condition else b


def _with(rule: Rule, name: str) -> Rule:
    return lambda builder, *operands: rule(builder, name, *operands)


def _on_ints(rule: Rule) -> Rule:
    def converting(builder: Builder, *operands: Operand) -> Any:
        return rule(builder, *(integers.to_int(builder, operand) for operand in operands))

    return converting


def _same(builder: Builder, x: Operand) -> Operand:
    return x


def _keeping_type(builder: Builder, name: str, *operands: Operand) -> Operand:
    return builder.emit(OPS[name], *operands, type=ScalarType(class_of(operands[0])))


def _against_zero(builder: Builder, name: str, x: Operand) -> Operand:
    if class_of(x) is int:
        return integers.compare(builder, name, x, 0)
    return builder.emit(OPS[name], x, class_of(x)(), type=BOOL)


def _divmod(builder: Builder, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    rules = (_find_rule(part, (a, b)) for part in (operator.floordiv, operator.mod))
    quotient, remainder = (rule(builder, a, b) for rule in rules)
    return quotient, remainder


def _int_power(builder: Builder, a: Operand, b: Operand, modulus: Operand = None) -> Operand:
    if modulus is not None:
        return _on_ints(_with(integers.function, "power_mod"))(builder, a, b, modulus)
    b = integers.to_int(builder, b)
    is_negative = builder.decide(sizes.less(integers.size_of(b), 0))
    return (floats.power if is_negative else _on_ints(integers.power))(builder, a, b)


def _of_two_ints(builder: Builder, name: str, *operands: Operand) -> Operand:
    if len(operands) != 2:
        raise NotLowered
    return _on_ints(_with(integers.function, name))(builder, *operands)


def _round(builder: Builder, x: Operand, digits: Operand = None) -> Operand:
    if digits is not None:
        raise NotLowered
    return floats.rounded(builder, "rint", x)


def _make_complex(builder: Builder, real: Operand, imaginary: Operand = 0.0) -> Operand:
    return floats.make_complex(builder, real, imaginary)


def _only_complex(builder: Builder, *operands: Operand) -> Operand:
    if len(operands) > 1:
        raise NotLowered
    return operands[0]


def _extreme(rule: Rule) -> Rule:
    """`min` or `max` returns one of its operands, so they must all be ints."""

    def extreme(builder: Builder, *operands: Operand) -> Operand:
        if any(class_of(operand) is not int for operand in operands):
            raise NoRule("the type of the result depends on the data")
        return functools.reduce(functools.partial(_on_ints(rule), builder), operands)

    return extreme


def _attribute(builder: Builder, x: Value, name: str) -> Operand:
    if name not in ("real", "imag"):
        raise NoRule(f"{class_of(x).__name__}.{name} is not modelled")
    if x.type == COMPLEX:
        return builder.emit(OPS[name], x, type=ScalarType(float))
    if name == "imag":
        return class_of(x)().imag
    return integers.to_int(builder, x) if x.type == BOOL else x


def _select(builder: Builder, condition: Operand, a: Operand, b: Operand) -> Operand:
    if not isinstance(condition, Value):
        return select(condition, a, b)
    kind, other = (x.type if isinstance(x, Value) else scalar_type_of(x) for x in (a, b))
    if not isinstance(kind, ScalarType) or kind != other:
        raise NoRule("the two sides are not scalars of one type")
    result = builder.emit(ops.WHERE, condition, a, b, type=kind)
    if kind == INT:
        result.size = interval(integers.size_of(a)).union(interval(integers.size_of(b))).symbol()
    return result


def _operator_rules() -> dict[Any, dict[type, Rule]]:
    """For each target, the rule by kind. A kind without one uses that of the next wider kind."""
    rules: dict[Any, dict[type, Rule]] = {}

    def binary(name: str, by_kind: dict[type, Rule]) -> None:
        rules[getattr(operator, name)] = rules[getattr(operator, f"i{name.rstrip('_')}")] = by_kind

    for name, op in {"add": "add", "sub": "subtract", "mul": "multiply"}.items():
        binary(name, {
            int: _on_ints(getattr(integers, op)),
            float: _with(floats.elementwise, op),
            complex: _with(floats.complex_arithmetic, op),
        })  # fmt: skip
    for name, op in {"floordiv": "floor_divide", "mod": "remainder"}.items():
        binary(name, {int: _on_ints(getattr(integers, op)), float: _with(floats.elementwise, op)})
    for name, op in {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"}.items():
        binary(name, {bool: _with(_keeping_type, op), int: _on_ints(getattr(integers, op))})
    binary("lshift", {int: _on_ints(integers.left_shift)})
    binary("rshift", {int: _on_ints(integers.right_shift)})
    binary("pow", {int: _int_power, float: floats.power, complex: floats.complex_power})
    binary("truediv", {
        int: floats.divide_ints,
        float: _with(floats.elementwise, "divide"),
        complex: _with(floats.complex_arithmetic, "divide"),
    })  # fmt: skip
    comparisons = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
    for name, op in (comparisons | {"gt": "greater", "ge": "greater_equal"}).items():
        rules[getattr(operator, name)] = {
            int: _on_ints(_with(integers.compare, op)),
            float: _with(floats.compare, op),
            complex: _with(floats.compare_complex, op),
        }
    return rules


_LIBM = """
    sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc fmod
"""
_TRUTH: dict[type, Rule] = {bool: _same, complex: _with(_against_zero, "not_equal")}
_ITSELF: dict[type, Rule] = {int: integers.to_int, complex: _same}
_ABSOLUTE: dict[type, Rule] = {
    int: _on_ints(integers.absolute),
    float: _with(floats.elementwise, "absolute"),
    complex: floats.complex_absolute,
}
_RULES: dict[Any, dict[type, Rule]] = {
    **_operator_rules(),
    **{getattr(math, name): {float: _with(floats.libm, name)} for name in _LIBM.split()},
    **{
        getattr(math, name): {float: _with(floats.rounded, name)}
        for name in ("floor", "ceil", "trunc")
    },
    **{
        getattr(math, name): {float: _with(floats.elementwise, name)}
        for name in ("fabs", "copysign")
    },
    **{
        getattr(math, name): {float: _with(floats.predicate, name)}
        for name in ("isnan", "isinf", "isfinite")
    },
    **{getattr(math, name): {int: _with(_of_two_ints, name)} for name in ("gcd", "lcm")},
    **{
        target: {int: _on_ints(_with(integers.function, target.__name__))}
        for target in (math.isqrt, int.bit_length, int.bit_count)
    },
    cmath.exp: {complex: floats.complex_exponential},
    cmath.phase: {complex: floats.phase},
    cmath.rect: {float: floats.from_polar},
    math.log: {float: floats.logarithm},
    math.pow: {float: floats.power},
    math.hypot: {float: floats.hypot},
    math.degrees: {float: floats.degrees},
    math.radians: {float: floats.radians},
    operator.neg: {int: _on_ints(integers.negative), complex: _with(_keeping_type, "negative")},
    operator.pos: _ITSELF,
    operator.invert: {int: _on_ints(integers.invert)},
    operator.index: {int: integers.to_int},
    operator.truth: _TRUTH,
    operator.not_: {complex: _with(_against_zero, "equal")},
    operator.abs: _ABSOLUTE,
    abs: _ABSOLUTE,
    bool: _TRUTH,
    int: {float: _with(floats.rounded, "trunc")},
    float: {float: floats.to_float},
    complex: {float: _make_complex, complex: _only_complex},
    divmod: {float: _divmod},
    pow: {int: _int_power, float: floats.power, complex: floats.complex_power},
    round: {float: _round},
    min: {complex: _extreme(integers.minimum)},
    max: {complex: _extreme(integers.maximum)},
    int.conjugate: _ITSELF,
    float.conjugate: _ITSELF,
    complex.conjugate: {complex: _with(_keeping_type, "conjugate")},
    range_length: {int: _on_ints(integers.range_length)},
}
_PURE_METHODS = (int.bit_length, int.bit_count, float.is_integer)


def _find_rule(target: Any, operands: Sequence[Operand]) -> Rule:
    if (rule := words.find_rule(target, operands)) is not None:
        return rule
    by_kind = _RULES.get(target, {})
    classes = [class_of(operand) for operand in operands if operand is not None]
    if all(cls in PYTHON_SCALARS for cls in classes):
        for kind in PYTHON_SCALARS[max(map(PYTHON_SCALARS.index, classes), default=0) :]:
            if kind in by_kind:
                return by_kind[kind]
    raise NotLowered


def _result_types(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The types that the call returns, found by making it on stand-ins for the values."""
    for sample in (1, 0, 2):
        some_args, some_kwargs = map_leaves(functools.partial(_stand_in, sample), (args, kwargs))
        try:
            with warnings.catch_warnings(action="ignore"):
                result = target(*some_args, **some_kwargs)
        except TypeError as error:
            raise WouldRaise(str(error)) from None
        except (ValueError, ArithmeticError, MemoryError):
            continue
        if all(type(leaf) in PYTHON_SCALARS for leaf in leaves(result)):
            return map_leaves(lambda leaf: ScalarType(type(leaf)), result)
    raise NoRule("the type of the result is not known")


def _stand_in(sample: int, leaf: Any) -> Any:
    if (
        leaf is not None
        and getattr(getattr(leaf, "type", None), "cls", type(leaf)) not in PYTHON_SCALARS
    ):
        raise NoRule("an operand is not a Python number")
    return leaf.type.cls(sample) if isinstance(leaf, Value) else leaf


def _hide_inner_symbols(returned: Any, args: Sequence[Any]) -> Any:
    """Symbols bound inside an expansion end with it, so no result's size may mention one."""
    operands = [leaf for leaf in args if isinstance(leaf, Value) and leaf.size is not None]
    visible = frozenset().union(*(sizes.symbols(operand.size) for operand in operands))
    for result in leaves(returned):
        if isinstance(result, Value) and not isinstance(result.size, Symbol):
            if not sizes.symbols(result.size) <= visible:
                result.size = interval(result.size).symbol()
    return returned


class PythonDialect:
    def knows(self, target: object) -> bool:
        if getattr(getattr(target, "__self__", None), "__name__", None) in ("math", "cmath"):
            return isinstance(target, type(math.sqrt))
        return any(target is known for known in (range_length, select, *_PURE_METHODS))

    def call(
        self,
        builder: Builder,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if target is getattr and len(args) == 2:
            return builder.call(target, args, kwargs, lambda: _attribute(builder, *args))
        if target is select:
            return builder.call(target, args, kwargs, lambda: _select(builder, *args))
        if target not in _RULES and not self.knows(target):
            raise NoRule(f"{getattr(target, '__name__', target)} is not modelled on numbers")
        types = _result_types(target, tuple(args), dict(kwargs))

        def expand() -> Any:
            if kwargs:
                raise NotLowered
            return _hide_inner_symbols(_find_rule(target, args)(builder, *args), args)

        try:
            return builder.call(target, args, kwargs, expand)
        except NotLowered:
            if target in (min, max):
                raise NoRule("the type of the result depends on the data") from None
            return builder.library_call(target, args, kwargs, types)


DIALECT = PythonDialect()
