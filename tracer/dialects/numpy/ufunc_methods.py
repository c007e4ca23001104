"""The methods of ufuncs: `reduce`, `accumulate`, `outer` and `at`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES
from framefuse.tracer.dialects.numpy import indexing, layout, reductions, ufuncs
from framefuse.tracer.dialects.numpy.broadcasting import as_element, choose, deliver, fit, writable
from framefuse.tracer.dialects.numpy.reductions import (
    ABSENT,
    COMMUTATIVE,
    NORMALISING,
    accumulator,
    combiner,
)
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS, expands
from framefuse.tracer.dialects.numpy.terms import FLOAT16, FLOAT32, Namespace, Term

# On integers, narrowing their operands first gives the same as narrowing their result.
_MODULAR = (np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


def _combine_into(
    ufunc: np.ufunc, target: Term, selection: indexing.Selection, values: Term
) -> None:
    if ufunc is np.subtract:  # addition has a gradient, and is all that a GPU does atomically
        ufunc, values = np.add, -values
    indexing.scatter(target, selection, values, combiner(ufunc, target.dtype))


def reduce_in_order(
    ufunc: np.ufunc,
    xp: Namespace,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = ABSENT,
) -> Term:
    """For a ufunc that is not commutative: each element in turn is combined into the result."""
    x = xp.ndarray(array)
    axes = reductions.reduction_axes(xp, axis, x.ndim)
    dtype = accumulator(xp, ufunc, x, dtype, out)
    if len(axes) != 1 or dtype == FLOAT16:
        raise NoRule("not one axis, or rounding that depends on NumPy's loops")
    reductions.refuse_reversed(xp, out)
    (axis,) = axes
    order = layout.iteration_order([x], x.ndim)
    x = x.to(dtype)
    if initial is ABSENT:
        xp.require(sizes.less(0, x.shape[axis]))
        start, x = x.along(axis, slice(1)), x.along(axis, slice(1, None))
    elif xp.term(initial).ndim:
        raise NoRule("`initial` is not a scalar")
    else:
        shape = reductions.reduced_shape(x.shape, axes, True)
        start = xp.broadcast_to(as_element(xp.term(initial), dtype), shape)
    # With the reduced axis last, all the others are free to run in parallel.
    loops = [*(k for k in order if k != axis), axis]
    index: list[sizes.Size] = [AXES[loops.index(k)] for k in range(x.ndim) if k != axis]
    if keepdims or x.ndim == 1:
        result = start.copy(order)
        index.insert(axis, 0)
    else:
        result = xp.squeeze(start, axis).copy(layout.without_axes(order, axes))
    values = x.permute(loops)
    _combine_into(ufunc, result, indexing.Selection(values.shape, index), values)
    return deliver(result if keepdims or x.ndim > 1 else result.element(), out)


def running_difference(
    xp: Namespace, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Term:
    """As a running sum, which has a gradient and runs on a GPU."""
    x = xp.ndarray(array)
    x = x.to(accumulator(xp, np.subtract, x, dtype, out))
    is_first = xp.equal(xp.iota(x.shape, AXES[xp.axis(axis, x.ndim)]), 0)
    signed = ufuncs.arranged(choose(xp, is_first, x, -x), layout.iteration_order([x], x.ndim))
    return reductions.accumulate(np.add, xp, signed, axis, x.dtype, out)


def outer(ufunc: np.ufunc, xp: Namespace, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = xp.strong(a), xp.strong(b)
    left = a.spread(range(a.ndim), a.ndim + b.ndim) if a.ndim else a
    return EXPANSIONS[ufunc.__name__](xp, left, b, **options)


@functools.cache
def _at_takes_weak_numbers() -> bool:
    """NumPy 2.6 promotes a Python number in `at` as it does in a call."""
    try:
        np.add.at(np.zeros(1, np.uint8), 0, -1)
    except OverflowError:
        return True
    return False


def _second_operand(ufunc: np.ufunc, target: Term, values: Term) -> Term:
    """Older NumPy takes a Python number at full precision here, and rounds each result."""
    xp = target.xp
    if values.is_weak and xp.library == "numpy" and _at_takes_weak_numbers():
        if set(ufuncs.resolve(xp, ufunc, [target, values])) != {target.dtype}:
            raise NoRule("the operation is done in another dtype")
        return values.to(target.dtype)
    loop = ufuncs.resolve(xp, ufunc, [target, xp.strong(values)])
    wraps = target.dtype.kind in "iu" and loop[-1].kind in "iu" and ufunc in _MODULAR
    small = values.is_constant and values.cls is int and 0 <= values.operand < 2**7
    small = small and ufunc in (*_MODULAR, np.maximum, np.minimum)
    # A double has so many more digits that rounding such a result twice changes nothing.
    fits = values.is_constant and values.cls is float and abs(values.operand) < 1e30
    fits = fits and target.dtype == FLOAT32 and float(np.float32(values.operand)) == values.operand
    if wraps or (small and target.dtype.kind in "if") or (fits and ufunc in _MODULAR[:3]):
        loop = ufuncs.resolve(xp, ufunc, [target, target])
    if set(loop) != {target.dtype}:
        raise NoRule("the operation is done in another dtype")
    return xp.strong(values).to(target.dtype)


def at(ufunc: np.ufunc, xp: Namespace, a: Any, indices: Any, /, *second: Any) -> None:
    target = writable(a)
    if len(second) != ufunc.nin - 1:
        raise NoRule("too many or too few operands")
    if second:
        values = _second_operand(ufunc, target, xp.term(second[0]))
    elif set(ufuncs.resolve(xp, ufunc, [target])) == {target.dtype}:
        values = xp.term(target.dtype.type(0))
    else:
        raise NoRule("the operation is done in another dtype")
    selection = indexing.subscript(xp, target, indices)
    if not target.ndim:
        raise NoRule("no axes")
    _combine_into(ufunc, target, selection, fit(values, selection.shape))


_ALL = {item for item in vars(np).values() if isinstance(item, np.ufunc) and not item.signature}
_BINARY = {ufunc for ufunc in _ALL if ufunc.nin == 2}
_SINGLE = {ufunc for ufunc in _ALL if ufunc.nout == 1}
_METHODS: list[tuple[str, Callable[..., Any], Iterable[np.ufunc]]] = [
    ("reduce", reductions.reduce, (*COMMUTATIVE, *NORMALISING)),
    ("reduce", reduce_in_order, _BINARY & _SINGLE - {*COMMUTATIVE, *NORMALISING}),
    ("accumulate", reductions.accumulate, _BINARY & _SINGLE - {np.subtract}),
    ("outer", outer, _BINARY),
    ("at", at, _SINGLE),
]
for _method, _rule, _lowered in _METHODS:
    for _ufunc in _lowered:
        expands(f"{_ufunc.__name__}.{_method}")(functools.partial(_rule, _ufunc))
expands("subtract.accumulate")(running_difference)
