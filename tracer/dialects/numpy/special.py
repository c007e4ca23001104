"""The common functions of `scipy.special`. Its ufuncs signal no float errors, so nor do these."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy.broadcasting import choose, elementwise
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, Namespace, Term


def _quiet_log(logarithm: Callable[[Term], Term], pole: int, x: Term) -> Term:
    xp = x.xp
    inside = logarithm(choose(xp, x > pole, x, 1))
    return choose(xp, x > pole, inside, _either(x, xp.equal(x, pole), -math.inf, math.nan))


def _either(like: Term, condition: Term, a: float, b: float) -> Term:
    return choose(like.xp, condition, like.dtype.type(a), b)


def _times_logarithm(x: Term, y: Term, logarithm: Term) -> Term:
    """Zero where `x` is, whatever the logarithm of `y` is, unless `y` is NaN."""
    xp = x.xp
    vanishes = xp.equal(x, 0) & ~xp.isnan(y)
    undefined = xp.isinf(x) & xp.equal(logarithm, 0)
    product = choose(xp, undefined, math.nan, x) * choose(xp, vanishes, 0, logarithm)
    return choose(xp, vanishes, 0, product)


def _expit(xp: Namespace, x: Term) -> Term:
    small = xp.exp(-abs(x))
    return choose(xp, x >= 0, 1, small) / (1 + small)


def _log_expit(xp: Namespace, x: Term) -> Term:
    excess = xp.log1p(xp.exp(-abs(x)))
    return choose(xp, x < 0, x - excess, -excess)


def _logit(xp: Namespace, x: Term) -> Term:
    inside = (x > 0) & (x < 1)
    p = choose(xp, inside, x, 0.5).to(FLOAT64)
    # The odds less one are exact near a half, where the logarithm of the odds would cancel.
    nearer = xp.minimum(p, 1 - p)
    tiny = nearer < 1e-300  # or the odds would overflow
    size = choose(
        xp, tiny, -xp.log(nearer), xp.log1p((1 - 2 * nearer) / choose(xp, tiny, 1, nearer))
    )
    edge = choose(xp, xp.equal(x, 1), math.inf, _either(x, xp.equal(x, 0), -math.inf, math.nan))
    return choose(xp, inside, xp.copysign(size, p - 0.5).to(x.dtype), edge)


def _ndtr(xp: Namespace, x: Term) -> Term:
    tail = elementwise(ops.OPS["erfc"], FLOAT64, x.to(FLOAT64) * -math.sqrt(0.5))
    return (0.5 * tail).to(x.dtype)


def _gammaln(xp: Namespace, x: Term) -> Term:
    if xp.library == "numpy":  # near its zeros, SciPy's is thousands of ulp from C's
        return elementwise(ops.borrow(sys.modules["scipy.special"].gammaln), x.dtype, x)
    pole = (x <= 0) & xp.equal(x, xp.floor(x))
    value = elementwise(ops.OPS["lgamma"], x.dtype, choose(xp, pole, 1, x))
    return choose(xp, xp.isinf(x), x, choose(xp, pole, math.inf, value))


def _entr(xp: Namespace, x: Term) -> Term:
    value = -x * xp.log(choose(xp, x > 0, x, 2))
    return choose(xp, x < 0, -math.inf, choose(xp, xp.equal(x, 0), 0, value))


# Each takes floats of one dtype.
UFUNCS: dict[str, Callable[..., Term]] = {
    "entr": _entr,
    "expit": _expit,
    "gammaln": _gammaln,
    "log1p": lambda xp, x: _quiet_log(xp.log1p, -1, x),
    "log_expit": _log_expit,
    "logit": _logit,
    "ndtr": _ndtr,
    "xlog1py": lambda xp, x, y: _times_logarithm(x, y, _quiet_log(xp.log1p, -1, y)),
    "xlogy": lambda xp, x, y: _times_logarithm(x, y, _quiet_log(xp.log, 0, y)),
}


# Kernels call SciPy's own loops for these, and for the complex numbers of those above. None of them
# issues a Python warning, which another thread could not do.
_BORROWED = """
    gamma rgamma loggamma gammasgn psi beta betaln binom poch gammainc gammaincc gammaincinv
    gammainccinv betainc erf erfc erfcx erfi erfinv erfcinv dawsn wofz voigt_profile ndtr ndtri
    log_ndtr owens_t chdtr chdtrc i0 i1 i0e i1e j0 j1 y0 y1 k0 k1 k0e k1e jv yv iv kv ive kve exp1
    expi exprel expm1 cosm1 exp2 exp10 log1p xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox
    boxcox1p inv_boxcox inv_boxcox1p ellipk ellipe ellipkinc ellipeinc spence sindg cosdg tandg
"""
BORROWED = frozenset(f"special.{name}" for name in _BORROWED.split())


def is_lowered_ufunc(target: Any) -> bool:
    if type(target) is not np.ufunc:
        return False
    name = target.__name__
    if getattr(sys.modules.get("scipy.special"), name, None) is not target:
        return False
    return name in UFUNCS or f"special.{name}" in BORROWED


def is_quiet() -> bool:
    """Whether `scipy.special.errstate` asks for no warning or exception. Kernels give neither."""
    actions = sys.modules["scipy.special"].geterr()
    actions.pop("memory", None)
    return set(actions.values()) == {"ignore"}


def reports_errors() -> bool:
    return not is_quiet()


def _scores(xp: Namespace, scores: Any) -> Term:
    x = xp.ndarray(scores)
    if x.dtype.char not in "fd" or not x.ndim or xp.library != "numpy":
        raise NoRule("not an array of real scores")
    xp.assume(sizes.less(0, x.size))
    return x


@expands("special.softmax")
def softmax(xp: Namespace, x: Any, axis: Any = None) -> Term:
    x = _scores(xp, x)
    weights = xp.exp(x - xp.max(x, axis, keepdims=True))
    return weights / xp.sum(weights, axis, keepdims=True)


@expands("special.log_softmax")
def log_softmax(xp: Namespace, x: Any, axis: Any = None) -> Term:
    x = _scores(xp, x)
    top = xp.max(x, axis, keepdims=True)
    shifted = x - choose(xp, xp.isfinite(top), top, 0)
    return shifted - _quiet_log(xp.log, 0, xp.sum(xp.exp(shifted), axis, keepdims=True))


@expands("special.logsumexp")
def logsumexp(xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Term:
    x = _scores(xp, a)
    top = xp.max(x, axis, keepdims=True)
    finite = xp.isfinite(top)
    shifted = choose(xp, finite, x, 0) - choose(xp, finite, top, 0)
    # The greatest terms are counted apart, so that a small remainder keeps its digits.
    lesser = shifted < 0
    ties = xp.sum(~lesser, axis, x.dtype, keepdims=True)
    rest = xp.sum(choose(xp, lesser, xp.exp(shifted), 0), axis, keepdims=True)
    total = xp.log1p(rest / ties) + xp.log(ties) + top
    if keepdims:
        return total
    total = xp.squeeze(total, xp.axes(axis, x.ndim))
    return total if total.ndim else total.element()
