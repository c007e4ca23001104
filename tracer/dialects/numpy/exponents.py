"""The ufuncs that work on a float's exponent.

`ldexp` multiplies by exact powers of two, in doubles.
"""

from __future__ import annotations

import math

import numpy as np

from framefuse.graph import ops
from framefuse.tracer.dialects.numpy.broadcasting import choose, elementwise
from framefuse.tracer.dialects.numpy.terms import FLOAT16, FLOAT64, INT64, Namespace, Term

_BITS = [1 << k for k in reversed(range(10))]  # of an exponent's magnitude
_HIGHEST, _LOWEST = 1023, -1022  # exponents of normal doubles
_SAFE_DESCENT = _LOWEST + 53  # what this step makes subnormal ends as zero, so nothing rounds twice


def _power_of_two(xp: Namespace, exponent: Term) -> Term:
    power = xp.strong(1.0)
    for bit in _BITS:
        factor = choose(xp, exponent < 0, 2.0**-bit, 2.0**bit)
        power = power * choose(xp, xp.equal(abs(exponent) & bit, 0), 1.0, factor)
    return power


def ldexp(xp: Namespace, x: Term, exponent: Term) -> Term:
    value, rest = x.to(FLOAT64), xp.clip(exponent.to(INT64), -4000, 4000)
    for _ in range(2):
        up, down = rest > _HIGHEST, rest < _LOWEST
        value = value * choose(xp, up, 2.0**_HIGHEST, choose(xp, down, 2.0**_SAFE_DESCENT, 1.0))
        rest = rest - choose(xp, up, _HIGHEST, choose(xp, down, _SAFE_DESCENT, 0))
    return (value * _power_of_two(xp, xp.clip(rest, _LOWEST, _HIGHEST))).to(x.dtype)


def frexp(xp: Namespace, x: Term) -> tuple[Term, Term]:
    return elementwise(ops.MANTISSA, x.dtype, x), elementwise(ops.EXPONENT, np.dtype(np.intc), x)


def spacing(xp: Namespace, x: Term) -> Term:
    if x.dtype == FLOAT16:  # always upwards, and invalid for what is not finite
        x = choose(xp, xp.isfinite(x), x, math.inf)
        return xp.nextafter(x, math.inf) - x
    x = choose(xp, xp.isinf(x), math.nan, x)
    return xp.nextafter(x, choose(xp, x < 0, x.dtype.type(-math.inf), math.inf)) - x
