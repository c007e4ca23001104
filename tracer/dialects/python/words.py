"""Rules for Python ints that fill 64 bits without a sign, as in hashes and random generators.

`x & 0xFFFFFFFFFFFFFFFF` is a `WORD`, and so is what bitwise operators make of one. Any other use
narrows it to an ordinary int, which fails from 2**63 unless only low bits of the result are read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.builder import Builder
from framefuse.graph.intervals import Interval, interval
from framefuse.graph.ir import Value, map_leaves
from framefuse.graph.ops import OPS
from framefuse.graph.python_ops import WORD
from framefuse.graph.types import BOOL, INT, ScalarType
from framefuse.tracer.dialects.python import integers
from framefuse.tracer.dialects.python.operands import NotLowered, Operand, class_of

_UINT64 = ScalarType(np.uint64)


def is_wide(operand: Operand) -> bool:
    if isinstance(operand, Value):
        return operand.type == WORD
    return type(operand) is int and 2**63 <= operand <= 2**64


def _constant(number: int) -> np.uint64:
    if not 0 <= number < 2**64:
        raise NotLowered
    return np.uint64(number)


def _require(builder: Builder, condition: sizes.Condition) -> None:
    if (holds := condition.truth()) is None:
        builder.emit(ops.CHECK, condition)
    elif not holds:
        raise NotLowered


def _narrowed(builder: Builder, operand: Operand) -> Operand:
    if isinstance(operand, Value) or not is_wide(operand):
        return integers.to_int(builder, operand)
    return integers.narrow(builder, _constant(operand))


def _low_bits(builder: Builder, operand: Operand) -> Operand:
    """`operand % 2**64`."""
    if not isinstance(operand, Value):
        return _constant(operand % 2**64)
    return builder.emit(python_ops.LOW_WORD, operand, type=WORD)


def _widened(builder: Builder, operand: Operand) -> Operand:
    if not isinstance(operand, Value):
        return _constant(operand)
    if operand.type == INT:
        _require(builder, sizes.at_most(0, operand.size))
    return operand if operand.type == WORD else builder.emit(ops.CAST, operand, type=WORD)


def _bounded(builder: Builder, word: Value, highest: float) -> Value:
    if highest >= 2**63:
        return word
    result = builder.emit(ops.CAST, word, type=INT)
    result.size = Interval(0, highest).symbol()
    return result


def _arithmetic(rule: Callable[..., Operand]) -> Callable[..., Operand]:
    return lambda builder, *operands: rule(builder, *(_narrowed(builder, x) for x in operands))


def _mixing(name: str) -> Callable[..., Operand]:
    def mix(builder: Builder, a: Operand, b: Operand) -> Operand:
        return builder.emit(OPS[name], _widened(builder, a), _widened(builder, b), type=WORD)

    return mix


def _mask(builder: Builder, a: Operand, b: Operand) -> Operand:
    wide, other = (a, b) if is_wide(a) else (b, a)
    operands: tuple[Operand, Operand]
    if isinstance(other, Value) and not isinstance(wide, Value):
        operands = _low_bits(builder, other), _constant(wide)
    elif isinstance(other, Value):
        operands = wide, _low_bits(builder, other) if other.type != WORD else other
    else:
        operands = _low_bits(builder, wide) if other >= 0 else wide, _low_bits(builder, other)
    word = builder.emit(OPS["bitwise_and"], *operands, type=WORD)
    return word if isinstance(other, Value) or other < 0 else _bounded(builder, word, other)


def _remainder(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not isinstance(b, Value) and b > 0 and b.bit_count() == 1:
        return _mask(builder, a, b - 1)
    if is_wide(b) or not isinstance(a, Value):
        raise NotLowered
    b = integers.to_int(builder, b)
    _require(builder, sizes.less(0, integers.size_of(b)))
    word = builder.emit(OPS["remainder"], a, _widened(builder, b), type=WORD)
    result = builder.emit(ops.CAST, word, type=INT)
    result.size = sizes.Symbol(lower=0, upper=integers.size_of(b) - 1)
    return result


def _right_shift(builder: Builder, a: Operand, b: Operand) -> Operand:
    b = integers.to_int(builder, b)
    word = builder.emit(OPS["right_shift"], _widened(builder, a), _widened(builder, b), type=WORD)
    least = min(max(interval(integers.size_of(b)).low, 0), 64)
    return _bounded(builder, word, (2**64 - 1) >> int(least))


def _comparison(name: str) -> Callable[..., Operand]:
    def compare(builder: Builder, a: Operand, b: Operand) -> Operand:
        def held(x: Operand) -> Operand:
            if not is_wide(x):
                return integers.to_int(builder, x)
            return x if isinstance(x, Value) else _constant(x)

        return builder.emit(OPS[name], held(a), held(b), type=BOOL)

    return compare


_BINARY = {
    "add": _arithmetic(integers.add),
    "sub": _arithmetic(integers.subtract),
    "mul": _arithmetic(integers.multiply),
    "xor": _mixing("bitwise_xor"),
    "or": _mixing("bitwise_or"),
    "and": _mask,
    "mod": _remainder,
    "rshift": _right_shift,
}
_COMPARISONS = {
    operator.eq: "equal",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.ne: "not_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
}
_RULES: dict[Any, Callable[..., Operand]] = {
    **{getattr(operator, f"__{name}__"): rule for name, rule in _BINARY.items()},
    **{getattr(operator, f"i{name}"): rule for name, rule in _BINARY.items()},
    **{target: _comparison(name) for target, name in _COMPARISONS.items()},
    **dict.fromkeys([bool, operator.truth], lambda builder, x: _RULES[operator.ne](builder, x, 0)),
    operator.not_: lambda builder, x: _RULES[operator.eq](builder, x, 0),
    int: lambda builder, x: x,
}


def find_rule(target: Any, operands: Sequence[Operand]) -> Callable[..., Operand] | None:
    are_ints = all(operand is not None and class_of(operand) in (bool, int) for operand in operands)
    return _RULES.get(target) if are_ints and any(map(is_wide, operands)) else None


def for_library(builder: Builder, target: Any, operands: Any) -> Any:
    """Positional and named operands for a call on arrays, whose rules know only ordinary ints."""
    args = operands[0]
    first = getattr(args[0], "type", None) if args else None
    is_stored = target is operator.setitem and getattr(first, "dtype", None) == _UINT64.dtype

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, Value) or leaf.type != WORD:
            return leaf
        if (is_stored or target is np.uint64) and leaf is args[-1]:
            return builder.call(
                np.uint64, (leaf,), {}, lambda: builder.emit(ops.CAST, leaf, type=_UINT64)
            )
        return builder.call(operator.index, (leaf,), {}, lambda: integers.to_int(builder, leaf))

    return map_leaves(converted, operands)
