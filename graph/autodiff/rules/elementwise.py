"""Rules for elementwise ops: for each operand, its share of the result's adjoint `g`.

`p.x`, `p.y` and `p.z` are the operands, and `p.result` the result. Where `g` is zero so is every
share, even if the derivative is infinite or NaN: what `where` did not pick has no influence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from framefuse.graph.autodiff.rules import special
from framefuse.graph.autodiff.sweep import Forward
from framefuse.graph.autodiff.terms import Term, Zeros

Partial = Callable[[Term, Forward], Term]

_LN2, _LN10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)


def times(g: Term, factor: Term) -> Term:
    return g * _neutralised(g, factor, 0, lambda: ~g.xp.isfinite(factor))


def over(g: Term, divisor: Term) -> Term:
    return g / _neutralised(g, divisor, 1, lambda: ~(abs(divisor) > 0))


def _neutralised(g: Term, other: Term, neutral: int, is_harmful: Callable[[], Term]) -> Term:
    xp = g.xp
    if g.is_constant or other.is_constant or (g.ndim and not other.ndim) or xp.zeros is Zeros.PLAIN:
        return other
    unused = xp.equal(g, 0)
    return xp.where(unused & is_harmful() if xp.zeros is Zeros.SMOOTH else unused, neutral, other)


def _product(g: Term, p: Forward, other: Term) -> Term:
    return _half_square(g, other) if p.node.args[0] is p.node.args[1] else times(g, other)


def _half_square(g: Term, x: Term) -> Term:
    """Zero at zero, whatever `g` is: a distance between a point and itself has no influence."""
    return times(_neutralised(x, g, 0, lambda: g.xp.isinf(g)), x)


def _or_one(x: Term) -> Term:
    return x.xp.where(x.xp.equal(x, 0), 1, x)


def _absolute(g: Term, p: Forward) -> Term:
    if p.x.dtype.kind == "c":
        return times(g, p.xp.conjugate(p.x) / _or_one(p.result))
    return times(g, p.xp.sign(p.x))


def _sign(g: Term, p: Forward) -> Term:
    """Of a complex number, which it turns into `x / abs(x)`."""
    return (g * p.result).part("imag") * p.xp.conjugate(p.result) * 1j / _or_one(abs(p.x))


def _power_base(g: Term, p: Forward) -> Term:
    xp, exponent = p.xp, p.y
    if exponent.is_constant and exponent.operand == 2:
        return _half_square(g, p.x) * 2
    lowered = xp.where(xp.equal(exponent, 0), 1, exponent - 1)
    return times(g, exponent * xp.power(p.x, lowered))


def _extremum(wins: Callable[[Term, Term], Term], *, skips_nan: bool) -> tuple[Partial, Partial]:
    """Equal operands share evenly."""

    def share(g: Term, own: Term, other: Term) -> Term:
        xp = g.xp
        picked = wins(own, other)
        if not (other if skips_nan else own).is_constant:
            picked = picked | xp.isnan(other if skips_nan else own)
        return xp.where(picked, g, xp.where(xp.equal(own, other), g * 0.5, 0))

    return (lambda g, p: share(g, p.x, p.y)), (lambda g, p: share(g, p.y, p.x))


def _library(function: Callable[..., Any], x: Term) -> Term:
    """One of our own elementwise functions."""
    array = x.copy()
    return Term(x.xp, x.xp.library_call(function, [array.operand], {}, array.type, can_fail=False))


def _digamma(x: Term) -> Term:
    return _library(special.digamma, x)


def _same(g: Term, p: Forward) -> Term:
    return g


# By the name of a primitive. None stands for a share of zero.
PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, lambda g, p: -g),
    "multiply": (lambda g, p: _product(g, p, p.y), lambda g, p: _product(g, p, p.x)),
    "divide": (lambda g, p: over(g, p.y), lambda g, p: -times(over(g, p.y), p.result)),
    "remainder": (_same, lambda g, p: -times(g, p.xp.floor_divide(p.x, p.y))),
    "fmod": (_same, lambda g, p: -times(g, p.xp.rint((p.x - p.result) / p.y))),
    "power": (_power_base, lambda g, p: times(g, p.result * p.xp.log(_or_one(p.x)))),
    "negative": (lambda g, p: -g,),
    "positive": (_same,),
    "absolute": (_absolute,),
    "fabs": (_absolute,),
    "sign": (_sign,),
    "square": (lambda g, p: _half_square(g, p.x) * 2,),
    "reciprocal": (lambda g, p: -times(g, p.result * p.result),),
    "sqrt": (lambda g, p: over(g * 0.5, p.result),),
    "cbrt": (lambda g, p: over(g, 3 * p.result * p.result),),
    "conjugate": (lambda g, p: p.xp.conjugate(g),),
    "minimum": _extremum(Term.__lt__, skips_nan=False),
    "maximum": _extremum(Term.__gt__, skips_nan=False),
    "fmin": _extremum(Term.__lt__, skips_nan=True),
    "fmax": _extremum(Term.__gt__, skips_nan=True),
    "copysign": (lambda g, p: times(g, p.xp.sign(p.x) * p.xp.sign(p.result)), None),
    "heaviside": (None, lambda g, p: p.xp.where(p.xp.equal(p.x, 0), g, 0)),
    "nextafter": (_same, None),
    "mantissa": (lambda g, p: g * p.xp.where(p.xp.equal(p.x, 0), 1, p.result / _or_one(p.x)),),
    "exp": (lambda g, p: times(g, p.result),),
    "exp2": (lambda g, p: times(g, p.result * _LN2),),
    "expm1": (lambda g, p: times(g, p.xp.exp(p.x)),),
    "log": (lambda g, p: over(g, p.x),),
    "log2": (lambda g, p: over(g, p.x * _LN2),),
    "log10": (lambda g, p: over(g, p.x * _LN10),),
    "log1p": (lambda g, p: over(g, 1 + p.x),),
    "logaddexp": (
        lambda g, p: times(g, p.xp.exp(p.x - p.result)),
        lambda g, p: times(g, p.xp.exp(p.y - p.result)),
    ),
    "logaddexp2": (
        lambda g, p: times(g, p.xp.exp2(p.x - p.result)),
        lambda g, p: times(g, p.xp.exp2(p.y - p.result)),
    ),
    "sin": (lambda g, p: times(g, p.xp.cos(p.x)),),
    "cos": (lambda g, p: -times(g, p.xp.sin(p.x)),),
    "tan": (lambda g, p: times(g, 1 + p.result * p.result),),
    "arcsin": (lambda g, p: over(g, p.xp.sqrt((1 - p.x) * (1 + p.x))),),
    "arccos": (lambda g, p: -over(g, p.xp.sqrt((1 - p.x) * (1 + p.x))),),
    "arctan": (lambda g, p: over(g, 1 + p.x * p.x),),
    "arctan2": (
        lambda g, p: times(over(g, p.x * p.x + p.y * p.y), p.y),
        lambda g, p: -times(over(g, p.x * p.x + p.y * p.y), p.x),
    ),
    "hypot": (
        lambda g, p: times(g, p.x / _or_one(p.result)),
        lambda g, p: times(g, p.y / _or_one(p.result)),
    ),
    "sinh": (lambda g, p: times(g, p.xp.cosh(p.x)),),
    "cosh": (lambda g, p: times(g, p.xp.sinh(p.x)),),
    "tanh": (lambda g, p: times(g, 1 - p.result * p.result),),
    "arcsinh": (lambda g, p: over(g, p.xp.cosh(p.result)),),
    "arccosh": (lambda g, p: over(g, p.xp.sinh(p.result)),),
    "arctanh": (lambda g, p: over(g, (1 - p.x) * (1 + p.x)),),
    "deg2rad": (lambda g, p: g * (math.pi / 180),),
    "rad2deg": (lambda g, p: g * (180 / math.pi),),
    "erf": (lambda g, p: times(g, p.xp.exp(-(p.x * p.x)) * (2 / _ROOT_PI)),),
    "erfc": (lambda g, p: times(g, p.xp.exp(-(p.x * p.x)) * (-2 / _ROOT_PI)),),
    "lgamma": (lambda g, p: times(g, _digamma(p.x)),),
    "cast": (_same,),
    "where": (None, lambda g, p: p.xp.where(p.x, g, 0), lambda g, p: p.xp.where(p.x, 0, g)),
    "clip": (
        lambda g, p: p.xp.where((p.x < p.y) | (p.x > p.z) | (p.y > p.z), 0, g),
        lambda g, p: p.xp.where((p.x < p.y) & (p.y <= p.z), g, 0),
        lambda g, p: p.xp.where((p.x > p.z) | (p.y > p.z), g, 0),
    ),
    "real": (_same,),
    "imag": (lambda g, p: p.xp.make_complex(0, -g),),
    "make_complex": (lambda g, p: g.part("real"), lambda g, p: -g.part("imag")),
}
PARTIALS["complex_divide"] = PARTIALS["real_over_complex"] = PARTIALS["divide"]

# By NumPy's name for a call that is not lowered, or whose expansion has corners that it has not.
CALL_PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "ldexp": (lambda g, p: g * p.xp.exp2(p.y.to(g.dtype)), None),
    "fix": (None,),
    "spacing": (None,),
    "math.lgamma": PARTIALS["lgamma"],
    "math.gamma": (lambda g, p: times(g, p.result * _digamma(p.x)),),
    "special.gammaln": PARTIALS["lgamma"],
    "special.loggamma": PARTIALS["lgamma"],
    "special.psi": (lambda g, p: times(g, _library(special.trigamma, p.x)),),
    "special.betaln": (
        lambda g, p: times(g, _digamma(p.x) - _digamma(p.x + p.y)),
        lambda g, p: times(g, _digamma(p.y) - _digamma(p.x + p.y)),
    ),
    "special.expit": (lambda g, p: times(g, p.result * (1 - p.result)),),
    "special.logit": (lambda g, p: over(g, p.x * (1 - p.x)),),
    "special.log_expit": (lambda g, p: times(g, -p.xp.expm1(p.result)),),
    "special.log1p": PARTIALS["log1p"],
    "special.expm1": PARTIALS["expm1"],
    "special.erfcx": (lambda g, p: times(g, 2 * p.x * p.result - 2 / _ROOT_PI),),
    "special.erfinv": (lambda g, p: times(g, p.xp.exp(p.result * p.result) * (_ROOT_PI / 2)),),
    "special.ndtri": (
        lambda g, p: times(g, p.xp.exp(p.result * p.result / 2) * math.sqrt(math.tau)),
    ),
    "special.log_ndtr": (
        lambda g, p: times(g, p.xp.exp(p.x * p.x / -2 - p.result) / math.sqrt(math.tau)),
    ),
    "special.xlogy": (lambda g, p: times(g, p.xp.log(p.y)), lambda g, p: over(g * p.x, p.y)),
    "special.xlog1py": (
        lambda g, p: times(g, p.xp.log1p(p.y)),
        lambda g, p: over(g * p.x, 1 + p.y),
    ),
    "special.entr": (lambda g, p: -times(g, 1 + p.xp.log(p.x)),),
    "special.rel_entr": (
        lambda g, p: times(g, 1 + p.xp.log(p.x / p.y)),
        lambda g, p: -over(g * p.x, p.y),
    ),
}
CALL_PARTIALS["special.gamma"] = CALL_PARTIALS["math.gamma"]
