"""Matrix products and other contractions."""

from __future__ import annotations

import collections
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import layout, views
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes, deliver, fit
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT16, DType, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

Labels = Sequence[Any]


def _product(a: Term, b: Term, *, keep_order: bool) -> Term:
    xp, dtype = a.xp, np.promote_types(a.dtype, b.dtype)
    if not a.ndim or not b.ndim:
        raise WouldRaise("a scalar in a matrix product")
    xp.match(a.shape[-1], b.shape[-2 if b.ndim > 1 else 0])
    batch = broadcast_shapes(xp, a.shape[:-2], b.shape[:-2])
    a, b = (fit(x, (*batch, *x.shape[-2:])) for x in (a, b))
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    order = None
    if keep_order and len(batch) > 1:
        corners = [layout.leading_axes(x, x.ndim - 2) for x in (a, b) if x.ndim > 2]
        order = [*layout.iteration_order(corners, len(batch)), *range(len(batch), len(shape))]
    return xp.new(ops.MATMUL, a.to(dtype), b.to(dtype), dtype=dtype, shape=shape, order=order)


@expands("matmul", "linalg.matmul")
def matmul(xp: Namespace, a: Any, b: Any, /, out: Any = None) -> Term:
    return deliver(_product(xp.term(a), xp.term(b), keep_order=True), out)


@expands("dot", "ndarray.dot")
def dot(xp: Namespace, a: Any, b: Any, out: Any = None) -> Term:
    a, b = xp.strong(a), xp.strong(b)
    if not a.ndim and not b.ndim and out is None:
        return a * b
    if not a.ndim or not b.ndim or b.ndim > 2 or (out is not None and not _is_plain(out)):
        raise NoRule("not a matrix product")
    return deliver(_product(a, b, keep_order=False), out)


def _is_plain(out: Any) -> bool:
    return isinstance(out, Term) and layout.is_dense(out)


def _conjugated(x: Term) -> Term:
    return x.xp.conjugate(x) if x.dtype.kind == "c" else x


def _summed_product(a: Term, b: Term, axis: Any) -> Term:
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype == FLOAT16:
        raise NoRule("NumPy multiplies these in float32")
    return a.xp.sum(a * b, axis, dtype)


@expands("vdot")
def vdot(xp: Namespace, a: Any, b: Any, /) -> Term:
    a, b = _conjugated(xp.strong(a)), xp.strong(b)
    if a.ndim > 1 and a.shape == b.shape:
        return _summed_product(a, b, None)
    return views.flat(a) @ views.flat(b)


@expands("vecdot", "linalg.vecdot")
def vecdot(xp: Namespace, a: Any, b: Any, /, *, axis: Any = -1) -> Term:
    a, b = (xp.moveaxis(x, axis, -1) for x in (a, b))
    xp.match(a.shape[-1], b.shape[-1])
    return _summed_product(_conjugated(a), b, -1)


def _batched(xp: Namespace, matrices: Any, vectors: Any, axis: int) -> Term:
    """Matrices times vectors, summed along that axis of the matrices."""
    a, b = xp.ndarray(matrices), xp.ndarray(vectors)
    if a.ndim < 2 or not b.ndim or not (layout.is_dense(a) and layout.is_dense(b)):
        raise NoRule("not dense matrices and vectors")
    if b.ndim == 1:
        return a @ b if axis == -1 else _conjugated(b) @ a
    xp.match(a.shape[axis], b.shape[-1])
    return _summed_product(a, b[..., None, :] if axis == -1 else _conjugated(b)[..., None], axis)


expands("matvec")(lambda xp, a, b, /: _batched(xp, a, b, -1))
expands("vecmat")(lambda xp, a, b, /: _batched(xp, b, a, -2))


@expands("inner")
def inner(xp: Namespace, a: Any, b: Any, /) -> Term:
    b = xp.strong(b)
    return dot(xp, a, xp.transpose(b) if b.ndim == 2 else b)


@expands("outer")
def outer(xp: Namespace, a: Any, b: Any, out: Any = None) -> Term:
    a, b = (views.flat(xp.strong(x)) for x in (a, b))
    return xp.multiply(a.spread([0], 2), b, out)


@expands("linalg.outer")
def outer_of_vectors(xp: Namespace, a: Any, b: Any, /) -> Term:
    if (xp.ndim(a), xp.ndim(b)) != (1, 1):
        raise WouldRaise("not vectors")
    return outer(xp, a, b)


@expands("kron")
def kron(xp: Namespace, a: Any, b: Any) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if a.ndim != b.ndim or not a.ndim or not (layout.is_dense(a) and layout.is_dense(b)):
        raise NoRule("not two dense arrays of one rank")
    ndim = 2 * a.ndim
    blocks = a.spread(range(0, ndim, 2), ndim) * b.spread(range(1, ndim, 2), ndim)
    return xp.reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@expands("cross", "linalg.cross")
def cross(xp: Namespace, a: Any, b: Any) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if not a.ndim or not b.ndim or not all(xp.same(x.shape[-1], 3, expect=True) for x in (a, b)):
        raise NoRule("not vectors in space")

    def component(i: int, j: int) -> Term:
        return a[..., i : i + 1] * b[..., j : j + 1] - a[..., j : j + 1] * b[..., i : i + 1]

    result = xp.concatenate([component(1, 2), component(2, 0), component(0, 1)], -1)
    return arranged(result, range(result.ndim))


@expands("tensordot", "linalg.tensordot")
def tensordot(xp: Namespace, a: Any, b: Any, axes: Any = 2) -> Term:
    a, b = xp.ndarray(a), xp.ndarray(b)
    if type(axes) not in (tuple, list):
        count = xp.static(axes)
        axes = (range(-count, 0), range(count))
    if len(axes) != 2 or None in axes:
        raise WouldRaise("not a pair of lists of axes")
    left, right = xp.axes(axes[0], a.ndim), xp.axes(axes[1], b.ndim)
    if len(left) != len(right):
        raise WouldRaise("axes differ in number")
    for i, j in zip(left, right, strict=True):
        xp.match(a.shape[i], b.shape[j])
    rows = [k for k in range(a.ndim) if k not in left]
    columns = [k for k in range(b.ndim) if k not in right]
    product = _grouped(a, rows, left) @ _grouped(b, right, columns)
    return xp.reshape(product, [*(a.shape[k] for k in rows), *(b.shape[k] for k in columns)])


def _grouped(x: Term, *groups: Sequence[int]) -> Term:
    """With each group of axes merged into one."""
    shape = [sizes.product(x.shape[k] for k in group) for group in groups]
    return x.xp.reshape(x.permute([k for group in groups for k in group]), shape)


def _parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those under `...` are negative numbers."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def labels(text: str, rank: int) -> Labels:
        before, dots, after = text.partition("...")
        hidden = rank - len(before + after)
        if (
            not set(before + after) <= set(string.ascii_letters)
            or hidden < 0
            or (hidden and not dots)
        ):
            raise NoRule("unusual subscripts")
        return [*before, *range(-hidden, 0), *after]

    if inputs.count(",") + 1 != len(ranks):
        raise NoRule("unusual subscripts")
    operands = [labels(text, rank) for text, rank in zip(inputs.split(","), ranks, strict=True)]
    counts = collections.Counter(label for each in operands for label in each)
    if not arrow:
        once = (label for label, n in counts.items() if n == 1 and isinstance(label, str))
        output = "..." + "".join(sorted(once))
    hidden = sum(isinstance(label, int) for label in counts)
    result = labels(output, hidden + len(output.replace("...", "")))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise NoRule("unusual subscripts")
    return operands, result


def _labelled(x: Term, labels: Labels, wanted: Labels, *, writeable: bool = True) -> Term:
    """A view with one axis per wanted label: a diagonal for a repeated one, length 1 if absent."""
    lengths: dict[Any, Size] = {}
    for label, length in zip(labels, x.shape, strict=True):
        lengths[label] = x.xp.match(lengths.get(label, length), length)
    shape = [lengths.get(label, 1) for label in wanted]
    return x.view(shape, [AXES[wanted.index(label)] for label in labels], writeable=writeable)


def _contract(a: Term, left: Labels, b: Term, right: Labels, kept: set[Any]) -> tuple[Term, Labels]:
    """The product of two operands, summed over the labels that are not kept."""
    xp, everything = a.xp, list(dict.fromkeys([*left, *right]))
    a, b = _labelled(a, left, everything), _labelled(b, right, everything)
    groups: dict[tuple[bool, bool, bool], list[int]] = collections.defaultdict(list)
    for axis, label in enumerate(everything):
        groups[a.shape[axis] != 1, b.shape[axis] != 1, label in kept].append(axis)
    batch, summed = groups[True, True, True], groups[True, True, False]
    rows, columns = groups[True, False, True], groups[False, True, True]
    if rows and columns and summed and len(batch + summed + rows + columns) == len(everything):
        shape = [a.shape[k] for k in batch + rows] + [b.shape[k] for k in columns]
        product = _grouped(a, batch, rows + columns, summed) @ _grouped(
            b, batch, summed + rows, columns
        )
        return xp.reshape(product, shape), [everything[k] for k in batch + rows + columns]
    return _sum_out(a * b, everything, kept)


def _sum_out(x: Term, labels: Labels, kept: set[Any]) -> tuple[Term, Labels]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return x.xp.sum(x, axes, x.dtype) if axes else x, [label for label in labels if label in kept]


def _spelt_out(arguments: Sequence[Any]) -> Sequence[Any]:
    """The arguments of `einsum`, with one string in place of lists of numbered labels."""
    if not arguments or isinstance(arguments[0], str):
        return arguments
    letters: dict[Any, str] = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    letters[...] = "..."

    def spelt(labels: Any) -> str:
        if type(labels) not in (list, tuple) or not all(
            (type(label) is int or label is ...) and label in letters for label in labels
        ):
            raise NoRule("unusual subscripts")
        return "".join(letters[label] for label in labels)

    output = f"->{spelt(arguments[-1])}" if len(arguments) % 2 else ""
    return [",".join(map(spelt, arguments[1::2])) + output, *arguments[:-1:2]]


@expands("einsum")
def einsum(xp: Namespace, *arguments: Any, out: Any = None, optimize: Any = False) -> Term:
    if len(arguments) < 2:
        raise NoRule("no operands")
    subscripts, *arrays = _spelt_out(arguments)
    if out is not None:
        return deliver(einsum(xp, subscripts, *arrays, optimize=optimize), out)
    operands = [xp.asarray(x) for x in arrays]
    inputs, output = _parse_subscripts(subscripts, [x.ndim for x in operands])
    dtype: DType = xp.common_dtype(*operands)
    if optimize or dtype == FLOAT16:
        raise NoRule("NumPy picks the order of the contractions")
    if len(operands) == 1 and output and set(inputs[0]) == set(output):
        return _labelled(operands[0], inputs[0], output)

    everything = [*output, *sorted({k for each in inputs for k in each} - set(output), key=str)]
    spread = [_labelled(x, each, everything) for x, each in zip(operands, inputs, strict=True)]
    broadcast_shapes(xp, *(x.shape for x in spread))
    order = layout.iteration_order(spread, len(everything))
    order = layout.without_axes(order, range(len(output), len(everything)))

    result, labels = operands[0].to(dtype), inputs[0]
    if len(operands) == 1:
        result, labels = _sum_out(spread[0], everything, set(output))
    for k in range(1, len(operands)):
        kept = set(output).union(*inputs[k + 1 :])
        result, labels = _contract(result, labels, operands[k].to(dtype), inputs[k], kept)
    if not output:
        return result.element()
    return arranged(result if labels == output else _labelled(result, labels, output), order)


@expands("polyval")
def polyval(xp: Namespace, p: Any, x: Any) -> Term:
    p, x = xp.ndarray(p), xp.strong(x)
    if p.ndim != 1 or not isinstance(p.shape[0], int) or not 0 < p.shape[0] <= 32:
        raise NoRule("a polynomial of high or unknown degree")
    total = xp.zeros_like(x)
    for k in range(p.shape[0]):
        total = total * x + p[k]
    return total
