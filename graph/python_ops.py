"""Primitives on Python numbers, for what NumPy's elementwise ops do not express.

Compiled code holds a Python int in 64 bits. Where Python would go on with a larger int, return
another type or raise, these fail instead, and replay takes over.
"""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from framefuse.graph.ops import Kind, define
from framefuse.graph.types import ScalarType


@attrs.frozen
class _Word(ScalarType):
    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint64)


WORD = _Word(int)  # a Python int from 0 to 2**64 - 1. Unlike an INT it has no size.

# On two ints. They fail if the result does not fit, or if a count or an exponent is negative.
CHECKED_ADD = define("checked_add", Kind.SCALAR, can_fail=True)
CHECKED_SUBTRACT = define("checked_subtract", Kind.SCALAR, can_fail=True)
CHECKED_MULTIPLY = define("checked_multiply", Kind.SCALAR, can_fail=True)
CHECKED_LEFT_SHIFT = define("checked_left_shift", Kind.SCALAR, can_fail=True)
CHECKED_POWER = define("checked_power", Kind.SCALAR, can_fail=True)
# checked_floor_divide(a, b): b is not zero.
CHECKED_FLOOR_DIVIDE = define("checked_floor_divide", Kind.SCALAR, can_fail=True)
# integer_function(*ints, function=): "gcd", "lcm", "isqrt", "bit_length", "bit_count", or
# "power_mod" for `pow(a, b, m)`.
INTEGER_FUNCTION = define("integer_function", Kind.SCALAR, can_fail=True)
# low_word(n): n % 2**64, as a WORD.
LOW_WORD = define("low_word", Kind.SCALAR)
# narrow(word): the same number as an INT.
NARROW = define("narrow", Kind.SCALAR, can_fail=True)

# float_to_int(x): truncates; fails on NaN and on what does not fit.
FLOAT_TO_INT = define("float_to_int", Kind.SCALAR, can_fail=True)
# exact_float(n): the float that equals an int; fails beyond 2**53.
EXACT_FLOAT = define("exact_float", Kind.SCALAR, can_fail=True)
# exact_difference(n, x): a float that compares with zero as the int n compares with the float x.
EXACT_DIFFERENCE = define("exact_difference", Kind.SCALAR)
# complex_divide(a, b): by Python's algorithm, for b other than zero.
COMPLEX_DIVIDE = define("complex_divide", Kind.SCALAR)
# real_over_complex(x, b): the same for a float, as from Python 3.14.
REAL_OVER_COMPLEX = define("real_over_complex", Kind.SCALAR)
# libm(*floats, function=): that function of C's math library. Like Python's `math`, it fails if
# it makes a NaN of numbers, or an infinity of finite numbers.
LIBM = define("libm", Kind.SCALAR, can_fail=True)
