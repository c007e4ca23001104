"""Rules for Python floats and complex numbers. Neither ever warns."""

from __future__ import annotations

import functools
import math
import sys

from framefuse.graph import ops, python_ops
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS
from framefuse.graph.types import BOOL, COMPLEX, FLOAT, INT
from framefuse.tracer.dialects.python import integers
from framefuse.tracer.dialects.python.operands import (
    NotLowered,
    Operand,
    class_of,
    require_nonzero,
)

_EXACT_INTS = 2**53  # every int up to this size is a float
_LARGEST_MULTIPLIED_POWER = 100  # as in CPython's complex power
# From 3.14 a real operand is not first given an imaginary zero, which would change signs of zero.
_KEEPS_REALS = sys.version_info >= (3, 14)
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}


def to_float(builder: Builder, operand: Operand) -> Operand:
    if isinstance(operand, Value):
        return operand if operand.type == FLOAT else builder.emit(ops.CAST, operand, type=FLOAT)
    try:
        return float(operand)
    except OverflowError:
        raise NotLowered from None


def to_complex(builder: Builder, operand: Operand) -> Operand:
    if class_of(operand) is complex:
        return operand
    return make_complex(builder, operand, 0.0)


def make_complex(builder: Builder, real: Operand, imaginary: Operand) -> Operand:
    parts = to_float(builder, real), to_float(builder, imaginary)
    if not any(isinstance(part, Value) for part in parts):
        return complex(*parts)
    return builder.emit(ops.MAKE_COMPLEX, *parts, type=COMPLEX)


def parts(builder: Builder, z: Operand) -> tuple[Operand, Operand]:
    if not isinstance(z, Value):
        return z.real, z.imag
    return builder.emit(ops.REAL, z, type=FLOAT), builder.emit(ops.IMAG, z, type=FLOAT)


def elementwise(builder: Builder, name: str, *operands: Operand) -> Operand:
    """For what NumPy and Python compute alike, and that raises nothing but for a zero divisor."""
    floats = [to_float(builder, operand) for operand in operands]
    if name in ("divide", "floor_divide", "remainder"):
        require_nonzero(builder, floats[1])
    return builder.emit(OPS[name], *floats, type=FLOAT)


def predicate(builder: Builder, name: str, x: Operand) -> Operand:
    return builder.emit(OPS[name], to_float(builder, x), type=BOOL)


def libm(builder: Builder, function: str, *operands: Operand) -> Operand:
    floats = [to_float(builder, operand) for operand in operands]
    return builder.emit(python_ops.LIBM, *floats, type=FLOAT, function=function)


def power(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not isinstance(b, Value) and b == 0.5:
        return libm(builder, "sqrt", elementwise(builder, "add", a, 0.0))  # -0.0 ** 0.5 is 0.0
    return libm(builder, "pow", a, b)


def logarithm(builder: Builder, x: Operand, base: Operand = None) -> Operand:
    if base is None:
        return libm(builder, "log", x)
    return elementwise(builder, "divide", libm(builder, "log", x), libm(builder, "log", base))


def rounded(builder: Builder, name: str, x: Operand) -> Operand:
    """An int, by "floor", "ceil", "rint" or "trunc"."""
    if class_of(x) is not float:
        return integers.to_int(builder, x)
    whole = x if name == "trunc" else elementwise(builder, name, x)
    return builder.emit(python_ops.FLOAT_TO_INT, whole, type=INT)


def _converts_exactly(n: Operand) -> bool:
    if isinstance(n, Value):
        if n.type != INT:
            return n.type != python_ops.WORD
        return integers.held_range(n).magnitude <= _EXACT_INTS
    return isinstance(n, float) or (abs(n) <= sys.float_info.max and float(n) == n)


def divide_ints(builder: Builder, a: Operand, b: Operand) -> Operand:
    """Python rounds the exact quotient once, so the operands must not be rounded before."""
    only_scales = not isinstance(b, Value) and abs(b).bit_count() == 1 and abs(b) < 2**512

    def exact(n: Operand) -> Operand:
        if only_scales or _converts_exactly(n):
            return to_float(builder, n)
        return builder.emit(python_ops.EXACT_FLOAT, integers.to_int(builder, n), type=FLOAT)

    integers.require_divisor(builder, integers.to_int(builder, b) if isinstance(b, Value) else b)
    return builder.emit(OPS["divide"], exact(a), exact(b), type=FLOAT)


def compare(builder: Builder, name: str, a: Operand, b: Operand) -> Operand:
    if not _converts_exactly(b):
        a, b, name = b, a, _MIRRORED.get(name, name)
    if not _converts_exactly(a):
        n = integers.to_int(builder, a)
        a, b = builder.emit(python_ops.EXACT_DIFFERENCE, n, b, type=FLOAT), 0.0
    return builder.emit(OPS[name], to_float(builder, a), to_float(builder, b), type=BOOL)


def compare_complex(builder: Builder, name: str, a: Operand, b: Operand) -> Operand:
    if any(class_of(x) is int and not _converts_exactly(x) for x in (a, b)):
        raise NotLowered
    return builder.emit(OPS[name], to_complex(builder, a), to_complex(builder, b), type=BOOL)


def complex_arithmetic(builder: Builder, name: str, a: Operand, b: Operand) -> Operand:
    """By "add", "subtract", "multiply" or "divide"."""
    if _KEEPS_REALS and class_of(a) is not complex:
        if name == "divide":
            require_nonzero(builder, b)
            return builder.emit(python_ops.REAL_OVER_COMPLEX, to_float(builder, a), b, type=COMPLEX)
        real, imaginary = parts(builder, b)
        if name != "add":
            scale = a if name == "multiply" else -1.0
            imaginary = elementwise(builder, "multiply", scale, imaginary)
        return make_complex(builder, elementwise(builder, name, a, real), imaginary)
    if _KEEPS_REALS and class_of(b) is not complex:
        real, imaginary = parts(builder, a)
        if name in ("multiply", "divide"):
            imaginary = elementwise(builder, name, imaginary, b)
        return make_complex(builder, elementwise(builder, name, real, b), imaginary)
    a, b = to_complex(builder, a), to_complex(builder, b)
    if name != "divide":
        return builder.emit(OPS[name], a, b, type=COMPLEX)
    require_nonzero(builder, b)
    return builder.emit(python_ops.COMPLEX_DIVIDE, a, b, type=COMPLEX)


def complex_power(builder: Builder, z: Operand, exponent: Operand) -> Operand:
    """By squaring, for a small whole exponent."""
    if exponent not in range(1, _LARGEST_MULTIPLIED_POWER + 1) or type(exponent) is complex:
        raise NotLowered
    result, remaining = 1 + 0j, int(exponent)
    while remaining:
        if remaining & 1:
            result = builder.emit(OPS["multiply"], result, z, type=COMPLEX)
        if remaining := remaining >> 1:
            z = builder.emit(OPS["multiply"], z, z, type=COMPLEX)
    overflowed = builder.emit(OPS["isinf"], result, type=BOOL)
    builder.emit(ops.CHECK, builder.emit(OPS["logical_not"], overflowed, type=BOOL))
    return result


def complex_absolute(builder: Builder, z: Operand) -> Operand:
    return libm(builder, "hypot", *parts(builder, z))


def hypot(builder: Builder, *coordinates: Operand) -> Operand:
    if len(coordinates) not in (2, 3):
        raise NotLowered
    return functools.reduce(functools.partial(libm, builder, "hypot"), coordinates)


def from_polar(builder: Builder, modulus: Operand, angle: Operand) -> Operand:
    modulus, angle = to_float(builder, modulus), to_float(builder, angle)
    for part in (modulus, angle):  # `cmath` has a table of results for the others
        builder.emit(ops.CHECK, predicate(builder, "isfinite", part))
    sides = (libm(builder, function, angle) for function in ("cos", "sin"))
    return make_complex(builder, *(elementwise(builder, "multiply", modulus, x) for x in sides))


def complex_exponential(builder: Builder, z: Operand) -> Operand:
    real, imaginary = parts(builder, to_complex(builder, z))
    return from_polar(builder, libm(builder, "exp", real), imaginary)


def phase(builder: Builder, z: Operand) -> Operand:
    return libm(builder, "atan2", *reversed(parts(builder, to_complex(builder, z))))


def degrees(builder: Builder, x: Operand) -> Operand:
    return elementwise(builder, "multiply", x, 180 / math.pi)


def radians(builder: Builder, x: Operand) -> Operand:
    return elementwise(builder, "multiply", x, math.pi / 180)
