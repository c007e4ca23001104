"""Functions that work element by element but are not ufuncs."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy import layout, views
from framefuse.tracer.dialects.numpy.broadcasting import choose, deliver, elementwise
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import (
    BOOL,
    FLOAT64,
    NUMPY_VERSION,
    Namespace,
    Term,
    limits,
)
from framefuse.tracer.dialects.numpy.ufuncs import arranged, resolve

_CLIP: np.ufunc = np._core.umath.clip  # type: ignore[attr-defined]


@expands("where")
def where(xp: Namespace, condition: Any, /, *branches: Any) -> Any:
    if not branches:
        return xp.nonzero(condition)
    if len(branches) != 2:
        raise NoRule("one branch")
    x, y = map(xp.term, branches)
    dtype = xp.common_dtype(x, y)
    if dtype.kind in "iu" and NUMPY_VERSION < (2, 5):  # a Python int wraps here
        x, y = (xp.strong(item).to(dtype) for item in (x, y))
    return xp.asarray(choose(xp, condition, x, y))


@expands("select")
def select(xp: Namespace, condlist: Any, choicelist: Any, default: Any = 0) -> Term:
    plain = {type(condlist), type(choicelist)} <= {list, tuple}
    if not plain or not condlist or len(condlist) != len(choicelist):
        raise NoRule("not two lists of one length")
    conditions = [xp.term(x) for x in condlist]
    *choices, result = (xp.term(x) for x in (*choicelist, default))
    if any(x.dtype != BOOL for x in conditions):
        raise NoRule("conditions that are not boolean")
    dtype = xp.common_dtype(*choices, result)
    if dtype.kind in "iu" and any(x.is_weak and x.dtype != dtype for x in (*choices, result)):
        raise NoRule("versions of NumPy differ on Python ints here")
    for condition, choice in zip(reversed(conditions), reversed(choices), strict=True):
        result = choose(xp, condition, choice.to(dtype), result.to(dtype))
    return arranged(xp.asarray(result), range(result.ndim))


def _binds(x: Term, bound: Any, side: int) -> bool:
    """Whether a bound matters. NumPy drops a Python int that lies beyond an integer dtype."""
    if bound is None:
        return False
    bound = x.xp.term(bound)
    if bound.cls is not int or x.dtype.kind not in "iu" or NUMPY_VERSION < (2, 1):
        return True
    extreme = limits(x.dtype)[side]
    if not bound.is_constant and x.dtype.itemsize == 8 and extreme:
        return True
    size = x.xp.integer(bound)
    inside = sizes.at_most(size, extreme) if side else sizes.at_most(extreme, size)
    return x.xp.settle(inside, expect=True)


@expands("ndarray.clip")
def clip_method(xp: Namespace, a: Any, min: Any = None, max: Any = None, out: Any = None) -> Term:
    x = xp.strong(a)
    low, high = _binds(x, min, 0), _binds(x, max, 1)
    if not (low and high):
        if low or high:
            return xp.maximum(x, min, out) if low else xp.minimum(x, max, out)
        return xp.positive(x, out)
    operands = [x, xp.term(min), xp.term(max)]
    dtype = resolve(xp, _CLIP, operands)[0]
    return deliver(elementwise(ops.CLIP, dtype, *(item.to(dtype) for item in operands)), out)


@expands("clip")
def clip(xp: Namespace, a: Any, *args: Any, **kwargs: Any) -> Term:
    if {"a_min", "a_max"} & set(kwargs) or args:
        return _clip_by_position(xp, a, *args, **kwargs)
    if NUMPY_VERSION < (2, 1):
        raise NoRule("bounds are required")
    return clip_method(xp, a, **kwargs)


def _clip_by_position(xp: Namespace, a: Any, a_min: Any, a_max: Any, out: Any = None) -> Term:
    return clip_method(xp, a, a_min, a_max, out)


@expands("round", "around", "ndarray.round")
def round_(xp: Namespace, a: Any, decimals: Any = 0, out: Any = None) -> Term:
    x, decimals = xp.strong(a), xp.static(decimals)
    if x.dtype.kind != "f" or abs(decimals) > 22:  # beyond which ten's powers are not exact
        raise NoRule("not a plain rounding of floats")
    if decimals == 0:
        return xp.rint(x, out)
    scale = 10.0 ** abs(decimals)
    rounded = xp.rint(x * scale) / scale if decimals > 0 else xp.rint(x / scale) * scale
    return deliver(arranged(rounded, layout.named_order("A", x.ndim, x)), out)


def fix(xp: Namespace, x: Any) -> Term:
    if xp.ndarray(x).dtype.kind != "f" or not xp.ndim(x):
        raise NoRule("not an array of floats")
    return xp.trunc(x)


if NUMPY_VERSION < (2, 5):  # which deprecates it
    expands("fix")(fix)


@expands("ndarray.conj", "ndarray.conjugate")
def conjugate(xp: Namespace, x: Term) -> Term:
    if x.dtype.kind == "c":
        return xp.conjugate(x)
    if xp.library == "cupy":
        raise NoRule("CuPy's own choice between a copy and the array")
    return x


@expands("angle")
def angle(xp: Namespace, z: Any, deg: Any = False) -> Term:
    z = xp.strong(z)
    parts = (views.part(z, "imag"), views.part(z, "real")) if z.dtype.kind == "c" else (0, z)
    return xp.arctan2(*parts) * (180 / math.pi) if deg else xp.arctan2(*parts)


@expands("sinc")
def sinc(xp: Namespace, x: Any) -> Term:
    x = xp.strong(x)
    if x.dtype.char not in "fd":
        raise NoRule("not a float")
    turn = choose(xp, xp.equal(x, 0), 1e-20, math.pi * x)
    return xp.sin(turn) / turn


def _infinite(sign: float, xp: Namespace, x: Any) -> Term:
    if xp.term(x).dtype.kind != "f":
        raise NoRule("not a float")
    return xp.equal(x, sign)


expands("isposinf")(functools.partial(_infinite, math.inf))
expands("isneginf")(functools.partial(_infinite, -math.inf))


@expands("nan_to_num")
def nan_to_num(
    xp: Namespace,
    x: Any,
    copy: Any = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Term:
    if not copy:
        if not xp.ndarray(x).ndim or not xp.ndarray(x).given:
            raise NoRule("nothing to change in place")
        return deliver(nan_to_num(xp, x, True, nan, posinf, neginf), x)
    x = xp.strong(x)
    info = np.finfo(x.dtype) if x.dtype.kind == "f" else None
    if info is None or any(xp.term(n).ndim for n in (nan, posinf, neginf) if n is not None):
        raise NoRule("not floats replaced by numbers")
    high, low = (info.max if posinf is None else posinf), (info.min if neginf is None else neginf)
    result = x
    for found, number in ((xp.isnan(x), nan), (xp.isposinf(x), high), (xp.isneginf(x), low)):
        result = choose(xp, found, xp.term(number).to(x.dtype), result)
    return result


@expands("isclose")
def isclose(
    xp: Namespace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Term:
    x, y = xp.term(a), xp.term(b)
    if y.dtype.kind in "biu":
        y = xp.python(y.to(FLOAT64), float) if y.is_weak else y.to(FLOAT64)
    if not all(type(n) in (int, float) and math.isfinite(n) for n in (rtol, atol)):
        xp.assume(xp.isfinite(rtol) & xp.isfinite(atol))  # NumPy warns otherwise
    finite = xp.isfinite(y)
    reference = choose(xp, finite, y, 0)  # NumPy silences `inf - inf`
    tolerance = xp.add(atol, xp.multiply(rtol, abs(reference)))
    if y.is_weak:
        reference, tolerance = xp.python(reference, y.cls), xp.python(tolerance, float)  # type: ignore[arg-type]
    close = (abs(x - reference) <= tolerance) & finite | xp.equal(x, y)
    return close | xp.isnan(x) & xp.isnan(y) if equal_nan else close


def _verdict(xp: Namespace, agreement: Term) -> Term:
    every = xp.all(agreement)
    return every if xp.library == "cupy" else xp.python(every, bool)


@expands("allclose")
def allclose(
    xp: Namespace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Term:
    return _verdict(xp, isclose(xp, a, b, rtol, atol, equal_nan))


@expands("array_equal")
def array_equal(xp: Namespace, a1: Any, a2: Any) -> Term:
    x, y = xp.strong(a1), xp.strong(a2)
    decided = (xp.builder.decide(sizes.equal(m, n)) for m, n in zip(x.shape, y.shape, strict=False))
    if x.ndim != y.ndim or not all(decided):
        raise NoRule("shapes that may differ")
    return _verdict(xp, xp.equal(x, y))
