"""`einsum`, as a chain of contractions of two operands each."""

from __future__ import annotations

import collections
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes, deliver
from framefuse.tracer.dialects.numpy.products import grouped
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT16, Namespace, Term
from framefuse.tracer.dialects.numpy.ufuncs import arranged

Labels = Sequence[Any]
Labelled = tuple[Term, Labels]

_FEW_TERMS = 4  # a sum of these is fused anyway, so the copies that make matrices are not repaid
_MAX_REHEARSED = 1 << 20  # elements of a stand-in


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
    terms = sizes.product(a.shape[k] for k in summed)
    is_long = type(terms) is not int or terms > _FEW_TERMS
    if rows and columns and is_long and len(batch + summed + rows + columns) == len(everything):
        shape = [a.shape[k] for k in batch + rows] + [b.shape[k] for k in columns]
        product = grouped(a, batch, rows + columns, summed) @ grouped(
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


def _without_private_axes(x: Term, labels: Labels, shared: set[Any]) -> Labelled:
    distinct = list(dict.fromkeys(labels))
    if shared.issuperset(labels):
        return x, labels
    return _sum_out(_labelled(x, labels, distinct), distinct, shared)


def _along_path(
    operands: list[Labelled], output: Labels, path: Sequence[Sequence[int]], *, sums_early: bool
) -> Term:
    """Each step of the path takes some operands off the list, and appends their contraction."""
    for step in path:
        (x, labels), *others = (operands[k] for k in step)
        operands = [pair for k, pair in enumerate(operands) if k not in step]
        needed = set(output).union(*(each for _, each in operands))
        for k, (y, more) in enumerate(others):
            kept = needed.union(*(each for _, each in others[k + 1 :]))
            if sums_early:
                x, labels = _without_private_axes(x, labels, kept.union(more))
                y, more = _without_private_axes(y, more, kept.union(labels))
            x, labels = _contract(x, labels, y, more, kept)
        operands.append(_without_private_axes(x, labels, needed))
    ((x, labels),) = operands
    return x if labels == output else _labelled(x, labels, output)


def _chosen_path(subscripts: str, operands: Sequence[Term], optimize: Any) -> list[Any]:
    """The order of contractions that NumPy picks, for lengths like those at hand."""
    shapes = [list(map(sizes.estimate, x.shape)) for x in operands]
    try:
        hollow = [np.broadcast_to(0.0, shape) for shape in shapes]
        return np.einsum_path(subscripts, *hollow, optimize=optimize)[0]
    except (TypeError, ValueError, LookupError):
        raise NoRule("an unusual path") from None


def _rehearse(
    subscripts: str, operands: Sequence[Term], path: list[Any], gapped: Sequence[Term] = ()
) -> tuple[Any, bool]:
    """NumPy's result on small stand-ins, and whether it warns of overflow.

    Layout, class and warnings come from the routines that the version at hand uses for each step.
    It sorts the axes of a partial result by length, so the stand-ins keep the lengths' order.
    Those of the `gapped` operands have no two axes that it could merge without a copy.
    """
    longer = sorted({sizes.estimate(n) for x in operands for n in x.shape} - {0, 1})
    stand_ins = []
    for x in operands:
        order = layout.order_like(x)
        shape = [longer.index(n) + 2 if n > 1 else n for n in map(sizes.estimate, x.shape)]
        if sizes.estimate(sizes.product(shape)) > _MAX_REHEARSED:
            raise NoRule("too many axes")
        value = np.finfo(x.dtype).max if x.dtype.kind in "fc" else 1
        gap = any(x is other for other in gapped)
        filled = np.full([shape[k] + gap for k in order], value, x.dtype)
        inside: Any = (*map(slice, shape), ...)
        stand_ins.append(filled.transpose(np.argsort(order))[inside])
    errors: list[str] = []
    with np.errstate(all="call", call=lambda error, _: errors.append(error)):
        return np.einsum(subscripts, *stand_ins, optimize=path), bool(errors)


def _optimised(
    subscripts: str, operands: list[Term], inputs: list[Labels], output: Labels, optimize: Any
) -> Term:
    lengths = [n for x in operands for n in x.shape]
    if len({x.dtype for x in operands}) > 1 or 0 in lengths:
        raise NoRule("each step has a dtype of its own, or nothing to do")
    if len(operands) > 2 and len(output) > 1 and not all(type(n) is int for n in lengths):
        raise NoRule("the layout depends on the path, and that on lengths that vary")
    path = _chosen_path(subscripts, operands, optimize)
    model, warns = _rehearse(subscripts, operands, path)
    if len(output) > 1:
        gapped = [x for x in operands if not layout.is_dense(x, layout.order_like(x))]
        if gapped and _rehearse(subscripts, operands, path, gapped)[0].strides != model.strides:
            raise NoRule("the layout depends on which operands NumPy has to copy")
    operands[0].xp.silent = not warns
    result = _along_path(list(zip(operands, inputs)), output, path[1:], sums_early=True)
    if not output:
        return result.copy() if isinstance(model, np.ndarray) else result.element()
    return arranged(result, np.argsort([-step for step in model.strides], kind="stable").tolist())


@expands("einsum")
def einsum(
    xp: Namespace, *arguments: Any, out: Any = None, dtype: Any = None, optimize: Any = False
) -> Term:
    if len(arguments) < 2:
        raise NoRule("no operands")
    subscripts, *arrays = _spelt_out(arguments)
    if out is not None:
        return deliver(einsum(xp, subscripts, *arrays, dtype=dtype, optimize=optimize), out)
    operands = [xp.asarray(x) for x in arrays]
    inputs, output = _parse_subscripts(subscripts, [x.ndim for x in operands])
    if dtype is not None and xp.dtype(dtype) != xp.common_dtype(*operands):
        raise NoRule("a sum in another dtype")
    dtype = xp.common_dtype(*operands)
    if isinstance(optimize, Term):
        optimize = bool(optimize)
    # CuPy gives a pair to `matmul`, which has no path to choose and sums float16 in float32.
    is_matmul = xp.library == "cupy" and len(operands) == 2 and type(optimize) is bool
    is_optimised = optimize is not False and not is_matmul
    sums_halves = dtype == FLOAT16 and not is_matmul
    if sums_halves or (is_optimised and (len(operands) == 1 or xp.library != "numpy")):
        raise NoRule("the library has its own way with these")
    if len(operands) == 1 and output and set(inputs[0]) == set(output):
        return _labelled(operands[0], inputs[0], output)

    everything = [*output, *sorted({k for each in inputs for k in each} - set(output), key=str)]
    spread = [_labelled(x, each, everything) for x, each in zip(operands, inputs, strict=True)]
    broadcast_shapes(xp, *(x.shape for x in spread))
    if is_optimised:
        return _optimised(subscripts, operands, inputs, output, optimize)
    xp.silent = True
    order = layout.iteration_order(spread, len(everything))
    order = layout.without_axes(order, range(len(output), len(everything)))
    labelled = [(x.to(dtype), each) for x, each in zip(operands, inputs, strict=True)]
    result = _along_path(labelled, output, [range(len(operands))], sums_early=False)
    return arranged(result, order) if output else result.element()
