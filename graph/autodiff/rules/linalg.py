"""Rules for linear algebra. They hold for stacks of matrices too."""

from __future__ import annotations

import collections
import string
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.autodiff.rules.library import Arguments, is_real, reverses, shape_of


def _t(a: Any) -> Any:
    return a.swapaxes(-1, -2)


def _diagonal(xp: Any, values: Any) -> Any:
    return values[..., None] * xp.eye(values.shape[-1], dtype=values.dtype)


def _one_triangle(xp: Any, g: Any, *, upper: bool) -> Any:
    """For a function that reads one triangle of `a`, and takes the other for its mirror image."""
    both = g + _t(g) - g * xp.eye(g.shape[-1], dtype=g.dtype)
    return xp.triu(both) if upper else xp.tril(both)


def _over_gaps(xp: Any, numerators: Any, values: Any) -> Any:
    """Divided by `values[j] - values[i]` off the diagonal, and zero on it."""
    gaps = values[..., None, :] - values[..., :, None]
    is_zero = xp.eye(values.shape[-1], dtype=bool) | (numerators == 0)
    return numerators / xp.where(is_zero, np.inf, gaps)


@reverses("linalg.solve", by="a b")
def solve(xp: Any, g: Any, x: Any, a: Any, b: Any) -> Any:
    is_vector = xp.asarray(b).ndim == 1
    g, x = (g[..., None], x[..., None]) if is_vector else (g, x)
    gb = xp.linalg.solve(_t(xp.asarray(a)), g)
    return lambda: -gb @ _t(x), gb[..., 0] if is_vector else gb


@reverses("linalg.inv", by="a")
def inv(xp: Any, g: Any, inverse: Any, a: Any) -> Any:
    return -_t(inverse) @ g @ _t(inverse)


@reverses("linalg.det", by="a")
def det(xp: Any, g: Any, result: Any, a: Any) -> Any:
    if (xp.asarray(result) != 0).all():
        return (g * result)[..., None, None] * _t(xp.linalg.inv(a))
    u, s, vh = xp.linalg.svd(a)
    others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    scale = g * xp.linalg.det(u) * xp.linalg.det(vh)
    return scale[..., None, None] * ((u * others[..., None, :]) @ vh).conj()


@reverses("linalg.slogdet", by="a", accepts=is_real)
def slogdet(xp: Any, g: Any, result: Any, a: Any) -> Any:
    return g[1][..., None, None] * _t(xp.linalg.inv(a))


@reverses("linalg.cholesky", by="a", accepts=is_real)
def cholesky(xp: Any, g: Any, factor: Any, a: Any, upper: bool = False) -> Any:
    g, factor = (_t(g), _t(factor)) if upper else (g, factor)
    inner = xp.tril(_t(factor) @ xp.tril(g)) * (1 - 0.5 * xp.eye(g.shape[-1], dtype=g.dtype))
    outer = xp.linalg.solve(_t(factor), _t(xp.linalg.solve(_t(factor), inner)))
    return _one_triangle(xp, outer, upper=upper)


@reverses("linalg.eigh", by="a", accepts=is_real)
def eigh(xp: Any, g: Any, result: Any, a: Any, UPLO: str = "L") -> Any:
    (g_values, g_vectors), (values, vectors) = g, result
    inner = _diagonal(xp, g_values) + _over_gaps(xp, _t(vectors) @ g_vectors, values)
    return _one_triangle(xp, vectors @ inner @ _t(vectors), upper=UPLO.upper() == "U")


@reverses("linalg.eigvalsh", by="a", accepts=is_real)
def eigvalsh(xp: Any, g: Any, values: Any, a: Any, UPLO: str = "L") -> Any:
    vectors = xp.linalg.eigh(a, UPLO)[1]
    return _one_triangle(xp, vectors * g[..., None, :] @ _t(vectors), upper=UPLO.upper() == "U")


@reverses("linalg.svdvals", by="x")
def svdvals(xp: Any, g: Any, values: Any, x: Any) -> Any:
    u, _, vh = xp.linalg.svd(x, full_matrices=False)
    return (u * g[..., None, :] @ vh).conj()


def _is_thin(given: Arguments) -> bool:
    rows, columns = shape_of(given["a"])[-2:]
    is_thin = given["compute_uv"] is False or given["full_matrices"] is False or rows == columns
    return is_real(given) and is_thin and given["hermitian"] is False


@reverses("linalg.svd", by="a", accepts=_is_thin)
def svd(
    xp: Any,
    g: Any,
    result: Any,
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Any:
    if not compute_uv:
        return svdvals(xp, g, result, a)
    (gu, gs, gvh), (u, s, vh) = g, result
    if not gu.any() and not gvh.any():
        return u * gs[..., None, :] @ vh
    row, column = s[..., None, :], s[..., :, None]
    left, right = _t(u) @ gu, vh @ _t(gvh)
    turns = _over_gaps(xp, (left - _t(left)) * row + column * (right - _t(right)), s * s)
    inner = turns + _diagonal(xp, gs)
    return (u @ inner + (gu - u @ left) / row) @ vh + u @ ((gvh - _t(right) @ vh) / column)


def _is_reduced_and_tall(given: Arguments) -> bool:
    rows, columns = shape_of(given["a"])[-2:]
    return is_real(given) and given["mode"] == "reduced" and sizes.nonnegative(rows - columns)


@reverses("linalg.qr", by="a", accepts=_is_reduced_and_tall)
def qr(xp: Any, g: Any, result: Any, a: Any, mode: str = "reduced") -> Any:
    (gq, gr), (q, r) = g, result
    inner = r @ _t(xp.triu(gr)) - _t(gq) @ q
    mirrored = xp.tril(inner) + _t(xp.tril(inner, -1))
    return _t(xp.linalg.solve(r, _t(gq + q @ mirrored)))


@reverses("linalg.pinv", by="a", accepts=is_real)
def pinv(xp: Any, g: Any, inverse: Any, a: Any) -> Any:
    a, back = xp.asarray(a), _t(inverse)
    left, right = _t(g) @ inverse @ back, back @ inverse @ _t(g)
    return left - a @ (inverse @ left) + right - right @ inverse @ a - back @ g @ back


@reverses("linalg.lstsq", by="a b", accepts=lambda given: is_real(given) and not given["rcond"])
def lstsq(xp: Any, g: Any, result: Any, a: Any, b: Any, rcond: Any = None) -> Any:
    (gx, g_residuals, _, gs), a, b = g, xp.asarray(a), xp.asarray(b)
    gx, x, columns = (item.reshape(len(item), -1) for item in (gx, result[0], b))
    inverse = xp.linalg.pinv(a, np.finfo(x.dtype).eps * max(a.shape))
    g_error = 2 * (columns - a @ x) * (g_residuals if g_residuals.size else 0)

    def by_a() -> Any:
        return pinv(xp, gx @ columns.T, inverse, a) - g_error @ x.T + svdvals(xp, gs, None, a)

    return by_a, (inverse.T @ gx + g_error).reshape(b.shape)


@reverses("linalg.matrix_power", by="a")
def matrix_power(xp: Any, g: Any, result: Any, a: Any, n: int) -> Any:
    base = xp.linalg.inv(a) if n < 0 else xp.asarray(a)
    # The power of [[B, G], [0, B]] has the derivative in the direction G in its corner.
    size, top = base.shape[-1], xp.concatenate([_t(base), g], -1)
    joined = xp.concatenate([top, xp.concatenate([xp.zeros_like(g), _t(base)], -1)], -2)
    found = xp.linalg.matrix_power(joined, abs(n))[..., :size, size:]
    return inv(xp, found, base, a) if n < 0 else found


@reverses("linalg.multi_dot", by="arrays")
def multi_dot(xp: Any, g: Any, result: Any, arrays: Any) -> Any:
    first, *middle, last = arrays
    chain = [first.reshape(-1, first.shape[-1]), *middle, last.reshape(len(last), -1)]
    g = g.reshape(len(chain[0]), -1)
    return [
        xp.linalg.multi_dot([*map(_t, chain[:k][::-1]), g, *map(_t, chain[:k:-1])]).reshape(a.shape)
        for k, a in enumerate(arrays)
    ]


def _is_spectral(given: Arguments) -> bool:
    is_matrix = len(shape_of(given["x"])) == 2
    return is_matrix and given["axis"] is None and given["ord"] in (2, -2, "nuc")


@reverses("linalg.norm", by="x", accepts=_is_spectral)
def spectral_norm(
    xp: Any, g: Any, result: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    weights = xp.zeros(min(x.shape), g.dtype)
    weights[{2: 0, -2: -1, "nuc": slice(None)}[ord]] = g.reshape(())
    return svdvals(xp, weights, None, x)


@reverses("matvec", by="x1 x2")
def matvec(xp: Any, g: Any, result: Any, x1: Any, x2: Any) -> Any:
    return lambda: g[..., :, None] * x2[..., None, :], lambda: (g[..., None, :] @ x1)[..., 0, :]


@reverses("vecmat", by="x1 x2", accepts=is_real)
def vecmat(xp: Any, g: Any, result: Any, x1: Any, x2: Any) -> Any:
    return lambda: (x2 @ g[..., :, None])[..., 0], lambda: x1[..., :, None] * g[..., None, :]


@reverses("dot", "ndarray.dot", by="a b")
def dot(xp: Any, g: Any, result: Any, a: Any, b: Any) -> Any:
    a, b = xp.asarray(a), xp.asarray(b)
    if not a.ndim or not b.ndim:
        return g * b, g * a
    left, right = string.ascii_lowercase[: a.ndim - 1], string.ascii_uppercase[: b.ndim - 1]
    return einsum(xp, g, result, f"{left}z,{right[:-1]}z{right[-1:]}->{left}{right}", a, b)


@reverses("kron", by="a b")
def kron(xp: Any, g: Any, result: Any, a: Any, b: Any) -> Any:
    a, b = (xp.array(x, ndmin=g.ndim) for x in (a, b))
    left, right = string.ascii_lowercase[: g.ndim], string.ascii_uppercase[: g.ndim]
    blocks = g.reshape([n for pair in zip(a.shape, b.shape, strict=True) for n in pair])
    return einsum(
        xp, blocks, None, f"{left},{right}->{''.join(map(str.__add__, left, right))}", a, b
    )


def _spelt_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """The subscripts of each operand and of the result, with letters in place of `...`."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    extra = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    batch = spare[: max(extra)]
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, given))
        output = "..." + "".join(sorted(letter for letter, n in counts.items() if n == 1))
    spelt = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, extra)]
    return spelt, output.replace("...", batch)


@reverses("einsum", by="arrays", accepts=lambda given: isinstance(given["subscripts"], str))
def einsum(
    xp: Any, g: Any, result: Any, subscripts: str, *arrays: Any, optimize: Any = False
) -> Any:
    arrays = tuple(map(xp.asarray, arrays))
    terms, output = _spelt_out(subscripts, [array.ndim for array in arrays])

    def share(k: int) -> Any:
        own, others = terms[k], [*terms[:k], *terms[k + 1 :]]
        lengths = dict(zip(own, arrays[k].shape, strict=True))
        letters, ones = "".join(lengths), xp.ones([*lengths.values()], g.dtype)
        formula = f"{','.join([output, letters, *others])}->{letters}"
        found = xp.einsum(formula, g, ones, *arrays[:k], *arrays[k + 1 :], optimize=True)
        if letters == own:
            return found
        spread = xp.zeros(arrays[k].shape, found.dtype)
        xp.einsum(f"{own}->{letters}", spread)[...] = found  # a view of the diagonal
        return spread

    return [share(k) for k in range(len(arrays))]
