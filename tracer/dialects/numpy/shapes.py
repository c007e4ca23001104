"""The shapes that common library calls return. Rules name only the arguments that matter."""

from __future__ import annotations

import functools
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import Size, Symbol
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes
from framefuse.tracer.dialects.numpy.reductions import reduced_shape
from framefuse.tracer.dialects.numpy.registry import shapes
from framefuse.tracer.dialects.numpy.terms import Namespace, Shape


@shapes(
    *"""
    linalg.inv linalg.cholesky round around ndarray.round nan_to_num sinc i0 unwrap fix angle isin
    digitize interp sort_complex iscomplex isreal isposinf isneginf piecewise
    """.split()
)
def same(xp: Namespace, x: Any, *args: Any, **kwargs: Any) -> Shape:
    return xp.shape(x)


def _along(xp: Namespace, a: Any, axis: Any) -> Shape:
    return (xp.size(a),) if axis is None else xp.shape(a)


@shapes("sort", "argsort", "ndarray.argsort")
def sort(xp: Namespace, a: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Shape:
    return _along(xp, a, axis)


@shapes("partition", "argpartition", "ndarray.argpartition")
def partition(xp: Namespace, a: Any, kth: Any, axis: Any = -1, **kwargs: Any) -> Shape:
    return _along(xp, a, axis)


@shapes("cumsum", "cumprod", "ndarray.cumsum", "ndarray.cumprod", "nancumsum", "nancumprod")
def scan(xp: Namespace, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Shape:
    return _along(xp, a, axis)


shapes("lexsort")(lambda xp, keys, axis=-1: xp.shape(keys)[1:])
shapes("searchsorted", "ndarray.searchsorted")(lambda xp, a, v, *args, **kwargs: xp.shape(v))


@shapes(
    *"""
    median nanmedian mean std var nanmean nanstd nanvar nanmax nanmin nansum sum prod max min
    ndarray.mean ndarray.std ndarray.var ndarray.sum ndarray.prod ndarray.max ndarray.min
    """.split()
)
def reduction(
    xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False, **kw: Any
) -> Shape:
    return reduced_shape(xp.shape(a), xp.axes(axis, xp.ndim(a)), keepdims)


@shapes("quantile", "percentile", "nanquantile", "nanpercentile")
def quantile(xp: Namespace, a: Any, q: Any, axis: Any = None, **options: Any) -> Shape:
    return (*xp.shape(q), *reduction(xp, a, axis, **options))


@shapes("linalg.norm")
def norm(xp: Namespace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Shape:
    return reduction(xp, x, axis, keepdims=keepdims)


@shapes("cov", "corrcoef")
def covariance(xp: Namespace, m: Any, *, rowvar: Any = True, **options: Any) -> Shape:
    if "y" in options or xp.ndim(m) != 2:
        raise NoRule("more than one table")
    return (xp.shape(m)[0 if rowvar else 1],) * 2


@shapes("gradient")
def gradient(xp: Namespace, f: Any, *spacing: Any, axis: Any = None, **kw: Any) -> list[Shape]:
    return [xp.shape(f)] * len(xp.axes(axis, xp.ndim(f)))


def _convolution(default: str, xp: Namespace, a: Any, v: Any, mode: Any = None) -> Shape:
    longer, shorter = sizes.maximum(xp.size(a), xp.size(v)), sizes.minimum(xp.size(a), xp.size(v))
    lengths = {"full": xp.size(a) + xp.size(v) - 1, "same": longer, "valid": longer - shorter + 1}
    return (lengths.get(mode or default),)  # type: ignore[return-value]


shapes("convolve")(functools.partial(_convolution, "full"))
shapes("correlate")(functools.partial(_convolution, "valid"))


# Counting and searching


@shapes("nonzero", "ndarray.nonzero", "where")
def nonzero(xp: Namespace, a: Any, /) -> list[Shape]:
    return [(Symbol(lower=0, upper=xp.size(a)),)] * xp.ndim(a)


shapes("argwhere")(lambda xp, a: (Symbol(lower=0, upper=xp.size(a)), xp.ndim(a)))
shapes("bincount", "intersect1d", "union1d", "setdiff1d", "arange")(lambda xp, *a, **k: (None,))


@shapes("unravel_index")
def unravel_index(xp: Namespace, indices: Any, shape: Any, order: Any = "C") -> list[Shape]:
    return [xp.shape(indices)] * len(xp.integers(shape))


@shapes("triu_indices", "tril_indices", "triu_indices_from", "tril_indices_from")
def triangle_indices(xp: Namespace, *args: Any, **kwargs: Any) -> list[Shape]:
    return [(Symbol(lower=0),)] * 2


@shapes("unique")
def unique(
    xp: Namespace,
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
) -> list[Any]:
    found = (Symbol(lower=0, upper=xp.size(ar)),)
    extras = ((return_index, found), (return_inverse, xp.shape(ar)), (return_counts, found))
    return [found, *(shape for wanted, shape in extras if wanted)]


@shapes("histogram")
def histogram(xp: Namespace, a: Any, bins: Any = 10, *args: Any, **kwargs: Any) -> list[Shape]:
    count = xp.size(bins) - 1 if xp.ndim(bins) else xp.integer(bins)
    return [(count,), (count + 1,)]


@shapes("hanning", "hamming", "blackman", "bartlett", "kaiser")
def window(xp: Namespace, M: Any, beta: Any = None) -> Shape:
    return (sizes.maximum(xp.integer(M), 0),)


@shapes("linspace", "logspace", "geomspace")
def spaced(xp: Namespace, start: Any, stop: Any, num: Any = 50, **options: Any) -> Shape:
    if "axis" in options or "base" in options:
        raise NoRule("the samples may lie along any axis")
    return (xp.integer(num), *broadcast_shapes(xp, xp.shape(start), xp.shape(stop)))


@shapes("polyfit")
def polyfit(xp: Namespace, x: Any, y: Any, deg: Any, **options: Any) -> Shape:
    return (xp.integer(deg) + 1, *xp.shape(y)[1:])


@shapes("dot", "ndarray.dot")
def dot(xp: Namespace, a: Any, b: Any) -> Shape:
    left, right = xp.shape(a), xp.shape(b)
    if not left or not right:
        return left + right
    return (*left[:-1], *right[:-2], *(right[-1:] if len(right) > 1 else ()))


@shapes("einsum")
def einsum(xp: Namespace, subscripts: Any, *operands: Any, **options: Any) -> Shape:
    if len(operands) < 2 or not isinstance(subscripts, str):
        raise NoRule("it may be a view")
    return xp.einsum(subscripts, *operands).shape


# Linear algebra


def _matrices(xp: Namespace, a: Any) -> tuple[Shape, Size, Size]:
    shape = xp.shape(a)
    if len(shape) < 2:
        raise NoRule("not a matrix")
    return shape[:-2], shape[-2], shape[-1]


shapes("linalg.det", "linalg.cond")(lambda xp, a, p=None: _matrices(xp, a)[0])
shapes("linalg.slogdet")(lambda xp, a: [_matrices(xp, a)[0]] * 2)
shapes("linalg.eigvalsh")(lambda xp, a, UPLO="L": xp.shape(a)[:-1])
shapes("linalg.eigh")(lambda xp, a, UPLO="L": [xp.shape(a)[:-1], xp.shape(a)])
shapes("linalg.matrix_power")(lambda xp, a, n: xp.shape(a) if xp.static(n) != 1 else [])


@shapes("linalg.solve")
def solve(xp: Namespace, a: Any, b: Any) -> Shape:
    batch, right = _matrices(xp, a)[0], xp.shape(b)
    return (*broadcast_shapes(xp, batch, right[:-2]), *right[-2:])


@shapes("linalg.pinv")
def pinv(xp: Namespace, a: Any, *args: Any, **kwargs: Any) -> Shape:
    batch, rows, columns = _matrices(xp, a)
    return (*batch, columns, rows)


@shapes("linalg.svd")
def svd(xp: Namespace, a: Any, full_matrices: Any = True, compute_uv: Any = True) -> list[Shape]:
    batch, rows, columns = _matrices(xp, a)
    rank = sizes.minimum(rows, columns)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    factors = [(*batch, rows, left), (*batch, rank), (*batch, right, columns)]
    return factors if compute_uv else factors[1:2]


@shapes("linalg.qr")
def qr(xp: Namespace, a: Any, mode: Any = "reduced") -> list[Shape]:
    batch, rows, columns = _matrices(xp, a)
    if mode not in ("reduced", "complete", "r"):
        raise NoRule("the raw factors")
    inner = rows if mode == "complete" else sizes.minimum(rows, columns)
    return [(*batch, rows, inner), (*batch, inner, columns)][mode == "r" :]


@shapes("linalg.lstsq")
def lstsq(xp: Namespace, a: Any, b: Any, rcond: Any = None) -> list[Any]:
    _, rows, columns = _matrices(xp, a)
    return [(columns, *xp.shape(b)[1:]), (None,), (), (sizes.minimum(rows, columns),)]


# Fourier transforms


def _transformed(kind: str, xp: Namespace, a: Any, lengths: Any, axes: Any) -> Shape:
    """`kind` tells what becomes of the last axis: "halved" for real input, "doubled" for output."""
    shape = list(xp.shape(a))
    if axes is None and lengths is not None:
        raise NoRule("lengths without axes are deprecated")
    axes = xp.axes(axes, len(shape))
    if not axes or (lengths is not None and len(lengths) != len(axes)):
        raise NoRule("no transform")
    if lengths is not None:
        for axis, length in zip(axes, xp.lengths(lengths), strict=True):
            shape[axis] = length
    elif kind == "doubled":
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    if kind == "halved":
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    return tuple(shape)


def _register_transforms(name: str, kind: str) -> None:
    @shapes(f"fft.{name}")
    def along_one(xp: Namespace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Shape:
        return _transformed(kind, xp, a, None if n is None else [n], [axis])

    @shapes(f"fft.{name}2")
    def along_two(
        xp: Namespace, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None
    ) -> Any:
        return _transformed(kind, xp, a, s, axes)

    @shapes(f"fft.{name}n")
    def along_all(
        xp: Namespace, a: Any, s: Any = None, axes: Any = None, norm: Any = None
    ) -> Shape:
        return _transformed(kind, xp, a, s, axes)


for _name, _kind in {"fft": "same", "ifft": "same", "rfft": "halved", "irfft": "doubled"}.items():
    _register_transforms(_name, _kind)

shapes("fft.fftfreq")(lambda xp, n, d=1.0: (xp.integer(n),))
shapes("fft.rfftfreq")(lambda xp, n, d=1.0: (xp.integer(n) // 2 + 1,))
