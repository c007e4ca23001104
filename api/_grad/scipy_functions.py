"""NumPy versions of SciPy's functions, traced in their place where a gradient is taken.

Elsewhere SciPy's own are graph breaks, which a gradient cannot have. The results agree to rounding.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from typing import Any

import numpy as np

from framefuse.tracer.context import Context
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import MODELS
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.state import Frame
from framefuse.tracer.variables import Variable


def _peak(x: Any, axis: Any) -> Any:
    """Near the largest element, and piecewise constant, so that it needs no gradient."""
    peak = np.max(x, axis, keepdims=True)
    return np.floor(np.where(np.isfinite(peak), peak, 0))


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    peak = _peak(a, axis)
    terms = np.exp(a - peak) if b is None else b * np.exp(a - peak)
    total = np.log(np.sum(terms, axis, keepdims=True)) + peak
    return total if keepdims else np.sum(total, axis)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = np.asarray(x) - _peak(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(np.asarray(x) - _peak(x, axis))
    return terms / np.sum(terms, axis, keepdims=True)


def solve(a: Any, b: Any, *, check_finite: bool = True) -> Any:
    return np.linalg.solve(a, b)


def inv(a: Any, *, check_finite: bool = True) -> Any:
    return np.linalg.inv(a)


def det(a: Any, *, check_finite: bool = True) -> Any:
    return np.linalg.det(a)


def cholesky(a: Any, lower: bool = False, *, check_finite: bool = True) -> Any:
    return np.linalg.cholesky(a, upper=not lower)


def cho_factor(a: Any, lower: bool = False, *, check_finite: bool = True) -> Any:
    return cholesky(a, lower), lower


def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, *, check_finite: bool = True
) -> Any:
    triangle = np.tril(a) if lower else np.triu(a)
    if trans in (2, "C"):
        triangle = triangle.conj()
    return np.linalg.solve(triangle if trans in (0, "N") else triangle.mT, b)


def cho_solve(c_and_lower: Any, b: Any, *, check_finite: bool = True) -> Any:
    factor, lower = c_and_lower
    half = solve_triangular(factor, b, 0 if lower else 2, lower)
    return solve_triangular(factor, half, 2 if lower else 0, lower)


# For each of SciPy's ways to go on past the edge, that of `np.pad`.
_EDGES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
_EDGES |= {"constant": "constant", "fill": "constant", "symm": "symmetric"}


def _filtered(x: Any, weights: Any, widths: Any, edge: str, fill: Any) -> Any:
    """A sum of shifted slices, which is reversed as any other stencil is."""
    mode: Any = _EDGES[edge]
    x = np.pad(x, widths, constant_values=fill) if mode == "constant" else np.pad(x, widths, mode)
    lengths = [n - k + 1 for n, k in zip(x.shape, weights.shape)]
    total = 0
    for tap in itertools.product(*[range(k) for k in weights.shape]):
        total = total + weights[tap] * x[tuple([slice(i, i + n) for i, n in zip(tap, lengths)])]
    return total


def correlate(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    x, weights = np.asarray(input), np.asarray(weights)
    widths = [(k // 2, (k - 1) // 2) for k in weights.shape]
    return _filtered(x, weights, widths, mode, cval).astype(x.dtype)


def convolve(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    x, weights = np.asarray(input), np.flip(np.asarray(weights))
    widths = [((k - 1) // 2, k // 2) for k in weights.shape]
    return _filtered(x, weights, widths, mode, cval).astype(x.dtype)


def laplace(input: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    x, total = np.asarray(input), 0
    for axis in range(x.ndim):
        shape = [3 if k == axis else 1 for k in range(x.ndim)]
        second = np.array([1, -2, 1], x.dtype).reshape(shape)
        total = total + correlate(x, second, mode=mode, cval=cval)
    return total


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    x, weights = np.asarray(in1), np.asarray(in2)
    if mode == "valid" and x.size < weights.size:
        x, weights = weights, x
    ends = [
        {"full": (k - 1, k - 1), "same": (k // 2, (k - 1) // 2), "valid": (0, 0)}[mode]
        for k in weights.shape
    ]
    return _filtered(x, np.flip(weights), ends, boundary, fillvalue)


VERSIONS: dict[str, list[Any]] = {
    "scipy.special": [logsumexp, log_softmax, softmax],
    "scipy.linalg": [solve, inv, det, cholesky, cho_factor, solve_triangular, cho_solve],
    "scipy.ndimage": [correlate, convolve, laplace],
    "scipy.signal": [convolve2d],
}


def register() -> None:
    """Add models for the modules that the user has imported."""
    for module, versions in VERSIONS.items():
        for version in versions:
            target = getattr(sys.modules.get(module), version.__name__, None)
            if inspect.isfunction(target):
                MODELS.setdefault(target, functools.partial(_model, module, version))


def _model(module: str, version: Any, cx: Context, /, *args: Variable, **kwargs: Variable) -> Frame:
    name = f"{module}.{version.__name__}"
    if not cx.path.is_differentiated():
        remedy = "move the call out of the hot code, or declare it with framefuse.custom_op"
        raise GraphBreak(f"{name} is library code that is not traced", remedy)
    try:
        inspect.signature(version).bind(*args, **kwargs)
    except TypeError:
        raise GraphBreak(f"{name} has no gradient rule for these arguments") from None
    return inline_ours(cx, version, *args, **kwargs)
