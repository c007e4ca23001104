"""Primitives on Python numbers, for what NumPy's elementwise ops do not express.

Compiled code holds a Python int in 64 bits. Where Python would go on with a larger int, return
another type or raise, these fail instead, and replay takes over.
"""

from __future__ import annotations

from framefuse.graph.ops import Kind, define

# On two ints. They fail if the result does not fit, or if a count or an exponent is negative.
CHECKED_ADD = define("checked_add", Kind.SCALAR, can_fail=True)
CHECKED_SUBTRACT = define("checked_subtract", Kind.SCALAR, can_fail=True)
CHECKED_MULTIPLY = define("checked_multiply", Kind.SCALAR, can_fail=True)
CHECKED_LEFT_SHIFT = define("checked_left_shift", Kind.SCALAR, can_fail=True)
CHECKED_POWER = define("checked_power", Kind.SCALAR, can_fail=True)
# checked_floor_divide(a, b): b is not zero.
CHECKED_FLOOR_DIVIDE = define("checked_floor_divide", Kind.SCALAR, can_fail=True)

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
