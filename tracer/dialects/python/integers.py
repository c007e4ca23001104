"""Rules for Python ints. Each result has a size, from which later checks are proved needless.

Sizes and their bounds hold for ints of any length, since replay goes on with those. Only the
choice between a checked and a plain primitive relies on the operands fitting 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from framefuse.graph import intervals, ops, python_ops, sizes
from framefuse.graph.builder import Builder, WouldRaise
from framefuse.graph.intervals import ANY, INT64, Interval, interval
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS, Op
from framefuse.graph.sizes import Condition, Expr, Size, Symbol
from framefuse.graph.types import BOOL, INT
from framefuse.tracer.dialects.python.operands import NotLowered, Operand, class_of

_LONGEST_SIZE = 24  # operators in a size; longer ones make proofs slow and prove little
_ROOMY = Interval(-(2**65), 2**65)  # holds a sum of ints, but not a product
_LONGEST_PRODUCT = 4  # the largest constant exponent that is multiplied out


def size_of(operand: Operand) -> Size:
    return operand.size if isinstance(operand, Value) else operand


def held_range(operand: Operand) -> Interval:
    """The range of an operand for as long as compiled code holds it."""
    return interval(size_of(operand), INT64).intersect(INT64)


def to_int(builder: Builder, operand: Operand) -> Operand:
    """From a bool, an int or a word."""
    if isinstance(operand, Value):
        if operand.type == python_ops.WORD:
            return narrow(builder, operand)
        is_bool = class_of(operand) is bool
        return _emit(builder, ops.CAST, Interval(0, 1).symbol(), operand) if is_bool else operand
    if not INT64.low <= operand <= INT64.high:
        raise NotLowered
    return int(operand)


def narrow(builder: Builder, word: Operand) -> Value:
    result = builder.emit(python_ops.NARROW, word, type=INT)
    result.size = Symbol(lower=0)
    return result


def _emit(builder: Builder, op: Op, size: Size, *operands: Operand) -> Operand:
    if not any(isinstance(operand, Value) for operand in operands):
        return to_int(builder, size)
    if not isinstance(size, Expr) and not op.can_fail and not _relates_data(*operands):
        return size
    result = builder.emit(op, *operands, type=INT)
    result.size = size if _is_manageable(size) else interval(size).symbol()
    return result


def _is_manageable(size: Size) -> bool:
    def weigh(leaf: int | Symbol) -> int:
        return 0 if isinstance(leaf, Symbol) or abs(leaf) <= INT64.high else _LONGEST_SIZE

    return sizes.fold(size, weigh, lambda _, left, right: left + right + 1) <= _LONGEST_SIZE


def _relates_data(*operands: Operand) -> bool:
    """Whether two of them depend on data: their symbols agree only while every check passes."""
    symbols = (sizes.symbols(size_of(operand)) for operand in operands)
    return sum(any(symbol.hint is None for symbol in group) for group in symbols) > 1


def _checked_unless_within(
    builder: Builder, name: str, size: Size, reach: Interval, *operands: Operand
) -> Operand:
    fits = reach.within(INT64) or interval(size, INT64).within(INT64)
    return _emit(builder, OPS[name if fits else f"checked_{name}"], size, *operands)


def _require(builder: Builder, condition: Condition, message: str) -> None:
    """Unlike `Builder.require` this adds no guard: a check costs less than a recompilation."""
    holds = condition.truth()
    if holds is None:
        builder.emit(ops.CHECK, condition)
    elif not holds:
        raise WouldRaise(message)


def require_divisor(builder: Builder, divisor: Operand) -> None:
    _require(builder, ~sizes.equal(size_of(divisor), 0), "division by zero")


def add(builder: Builder, a: Operand, b: Operand) -> Operand:
    reach = intervals.combine("+", held_range(a), held_range(b))
    return _checked_unless_within(builder, "add", size_of(a) + size_of(b), reach, a, b)


def subtract(builder: Builder, a: Operand, b: Operand) -> Operand:
    low, high = held_range(b)
    reach = intervals.combine("+", held_range(a), Interval(-high, -low))
    return _checked_unless_within(builder, "subtract", size_of(a) - size_of(b), reach, a, b)


def multiply(builder: Builder, a: Operand, b: Operand) -> Operand:
    reach = intervals.combine("*", held_range(a), held_range(b))
    return _checked_unless_within(builder, "multiply", size_of(a) * size_of(b), reach, a, b)


def negative(builder: Builder, a: Operand) -> Operand:
    return subtract(builder, 0, a)


def absolute(builder: Builder, a: Operand) -> Operand:
    if sizes.nonnegative(size_of(a)):
        return a
    result = _emit(builder, OPS["maximum"], Symbol(), a, negative(builder, a))
    result.size = Interval(0, interval(a.size).magnitude).symbol()
    return result


def _divided(function: str, a: Operand, b: Operand) -> Size:
    if sizes.hint(size_of(b)) == 0:
        return Symbol()  # this call raises, so the result has no value to guard on
    return sizes.FUNCTIONS[function](size_of(a), size_of(b))


def floor_divide(builder: Builder, a: Operand, b: Operand) -> Operand:
    require_divisor(builder, b)
    reach = intervals.combine("//", held_range(a), held_range(b))
    return _checked_unless_within(builder, "floor_divide", _divided("//", a, b), reach, a, b)


def remainder(builder: Builder, a: Operand, b: Operand) -> Operand:
    require_divisor(builder, b)
    size = _divided("%", a, b)
    if sizes.hint(size) is None and not interval(size_of(a), INT64).within(_ROOMY):
        # The backend may compute a large dividend in more bits than sizes have.
        is_positive = sizes.nonnegative(size_of(b) - 1)
        size = Symbol(lower=0, upper=size_of(b) - 1) if is_positive else Symbol()
    return _emit(builder, OPS["remainder"], size, a, b)


def function(builder: Builder, name: str, *operands: Operand) -> Operand:
    result = builder.emit(python_ops.INTEGER_FUNCTION, *operands, type=INT, function=name)
    result.size = Symbol(lower=None if name == "power_mod" else 0)
    return result


def power(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not isinstance(b, Value) and b <= _LONGEST_PRODUCT:
        result = a if b else 1
        for _ in range(b - 1):
            result = multiply(builder, result, a)
        return result
    is_positive = sizes.nonnegative(size_of(a) - 1) and sizes.nonnegative(size_of(b))
    return _emit(builder, python_ops.CHECKED_POWER, Symbol(lower=1 if is_positive else None), a, b)


def left_shift(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not isinstance(b, Value) and 0 <= b < 63:
        return multiply(builder, a, 1 << b)
    counts = interval(size_of(b))
    factors = Interval(1, 1 << int(counts.high) if 0 <= counts.high < 63 else math.inf)
    size = intervals.combine("*", interval(size_of(a)), factors).symbol()
    reach = intervals.combine("*", held_range(a), factors) if counts.low >= 0 else ANY
    return _emit(
        builder, OPS["left_shift" if reach.within(INT64) else "checked_left_shift"], size, a, b
    )


def right_shift(builder: Builder, a: Operand, b: Operand) -> Operand:
    _require(builder, sizes.at_most(0, size_of(b)), "negative shift count")
    if isinstance(b, Value) or b >= 63:
        size: Size = interval(size_of(a)).union(Interval(0, 0)).symbol()
    else:
        size = size_of(a) // (1 << b)
    return _emit(builder, OPS["right_shift"], size, a, b)


def _bit_range(a: Operand, b: Operand) -> Interval:
    """What holds any mixture of the operands' bits."""
    both = interval(size_of(a)).union(interval(size_of(b)))
    limit = math.inf if math.isinf(both.magnitude) else 1 << int(both.magnitude).bit_length()
    return Interval(0 if both.low >= 0 else -limit, limit - 1)


def bitwise_and(builder: Builder, a: Operand, b: Operand) -> Operand:
    masks = [mask for x in (a, b) if (mask := interval(size_of(x))).low >= 0]
    bounds = Interval(0, min(mask.high for mask in masks)) if masks else _bit_range(a, b)
    return _emit(builder, OPS["bitwise_and"], bounds.symbol(), a, b)


def bitwise_or(builder: Builder, a: Operand, b: Operand) -> Operand:
    return _emit(builder, OPS["bitwise_or"], _bit_range(a, b).symbol(), a, b)


def bitwise_xor(builder: Builder, a: Operand, b: Operand) -> Operand:
    return _emit(builder, OPS["bitwise_xor"], _bit_range(a, b).symbol(), a, b)


def invert(builder: Builder, a: Operand) -> Operand:
    return _emit(builder, OPS["invert"], -1 - size_of(a), a)


def minimum(builder: Builder, a: Operand, b: Operand) -> Operand:
    return _emit(builder, OPS["minimum"], sizes.minimum(size_of(a), size_of(b)), a, b)


def maximum(builder: Builder, a: Operand, b: Operand) -> Operand:
    return _emit(builder, OPS["maximum"], sizes.maximum(size_of(a), size_of(b)), a, b)


_CONDITIONS: Mapping[str, Callable[[Size, Size], Condition]] = {
    "equal": sizes.equal,
    "not_equal": lambda a, b: ~sizes.equal(a, b),
    "less": sizes.less,
    "less_equal": sizes.at_most,
    "greater": lambda a, b: sizes.less(b, a),
    "greater_equal": lambda a, b: sizes.at_most(b, a),
}


def compare(builder: Builder, name: str, a: Operand, b: Operand) -> Operand:
    known = None if _relates_data(a, b) else _CONDITIONS[name](size_of(a), size_of(b)).truth()
    return builder.emit(OPS[name], a, b, type=BOOL) if known is None else known


def range_length(builder: Builder, start: Operand, stop: Operand, step: Operand) -> Operand:
    if isinstance(step, Value):
        # Rounding up is rounding down with the signs turned, whatever the sign of the step.
        count = negative(builder, floor_divide(builder, subtract(builder, start, stop), step))
    else:
        count = subtract(builder, stop, start) if step > 0 else subtract(builder, start, stop)
        if abs(step) != 1:
            count = floor_divide(builder, add(builder, count, abs(step) - 1), abs(step))
    return maximum(builder, count, 0)
