"""Evenly spaced numbers, and grids of coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy.registry import expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, INT64, UINT64, DType, Namespace, Term

# How far `arange`, which counts in floats and steps in the result's dtype, gives exact integers.
_EXACT_INTEGERS = {
    "h": 2**14,
    "i": 2**30,
    "I": 2**30,
    "l": 2**51,
    "L": 2**51,
    "f": 2**23,
    "d": 2**51,
}


def _count(xp: Namespace, start: Size, stop: Size, step: Size) -> Size:
    if xp.settle(sizes.less(0, step), expect=sizes.estimate(step) >= 0):
        return sizes.maximum((stop - start + step - 1) // step, 0)
    xp.require(sizes.less(step, 0))
    return sizes.maximum((start - stop - step - 1) // -step, 0)


@expands("arange")
def arange(
    xp: Namespace, start: Any, /, stop: Any = None, step: Any = None, dtype: Any = None
) -> Term:
    if stop is None:
        start, stop = 0, start
    bounds = (start, stop, 1 if step is None else step)
    if all(type(n) in (int, float) for n in bounds) and float in map(type, bounds):
        return _float_range(xp, *bounds, xp.dtype(dtype))
    if any(getattr(n, "dtype", INT64) == UINT64 for n in bounds):
        raise NoRule("unsigned bounds give floats")
    first, last, stride = map(xp.integer, bounds)
    dtype = xp.dtype(dtype, INT64)
    if dtype.char not in _EXACT_INTEGERS:
        raise NoRule("an unusual dtype")
    for bound in (first, last):
        if dtype.itemsize < 8 or isinstance(bound, int):
            xp.assume(sizes.at_most(bound, _EXACT_INTEGERS[dtype.char]))
            xp.assume(
                sizes.at_most(0 if dtype.kind == "u" else -_EXACT_INTEGERS[dtype.char], bound)
            )
    return xp.iota([_count(xp, first, last, stride)], first + stride * AXES[0]).to(dtype)


def _float_range(xp: Namespace, start: float, stop: float, step: float, dtype: DType) -> Term:
    spacing = (start + step) - start
    usable = (
        step and math.isfinite(span := (stop - start) / step) and start + spacing == start + step
    )
    if dtype != FLOAT64 or not usable or str(start) == "-0.0" or (span == 0 and stop != start):
        raise NoRule("an unusual range")
    positions = xp.iota([max(math.ceil(span), 0)], AXES[0])
    return xp.where(xp.equal(positions, 0), float(start), start + positions * float(spacing))


@expands("linspace")
def linspace(
    xp: Namespace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
) -> Any:
    start, stop = xp.term(start), xp.term(stop)
    working = xp.common_dtype(start, stop, xp.term(1.0))
    if start.ndim or stop.ndim or working.char not in "fd" or xp.library == "cupy":
        raise NoRule("not a range of real numbers")
    (count,) = xp.lengths([num])
    intervals = count - 1 if endpoint else count
    xp.assume(sizes.less(0, intervals))
    start, stop = start.to(working), stop.to(working)
    step = (stop - start) / intervals
    xp.assume(xp.not_equal(step, 0) | xp.equal(start, stop))  # else NumPy scales another way
    positions = xp.iota([count], AXES[0])
    samples = positions.to(working) * step + start
    if endpoint:
        samples = xp.where(xp.equal(positions, intervals), stop, samples)
    dtype = xp.dtype(dtype, working)
    samples = (xp.floor(samples) if dtype.kind in "iu" else samples).to(dtype)
    return (samples, step) if retstep else samples


@expands("logspace")
def logspace(
    xp: Namespace, start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0
) -> Term:
    if xp.ndim(base) or not all(xp.term(n).is_weak for n in (start, stop, base)):
        raise NoRule("not Python's numbers")
    return xp.power(base, linspace(xp, start, stop, num, endpoint))


@expands("meshgrid")
def meshgrid(
    xp: Namespace, *xi: Any, copy: Any = True, sparse: Any = False, indexing: str = "xy"
) -> tuple[Term, ...]:
    vectors = [xp.ndarray(x) for x in xi]
    if indexing not in ("xy", "ij") or not copy or not xi or any(v.ndim != 1 for v in vectors):
        raise NoRule("an unusual grid")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].shape[0] for axis in axes]
    return tuple(
        v.view(_only(shape, axis) if sparse else shape, [AXES[axis]]).copy()
        for v, axis in zip(vectors, axes, strict=True)
    )


def _only(shape: Sequence[Size], axis: int) -> list[Size]:
    return [n if k == axis else 1 for k, n in enumerate(shape)]


@expands("indices")
def indices(xp: Namespace, dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    if type(dimensions) not in (list, tuple, range) or not dimensions or dtype is None:
        raise NoRule("an unusual grid")
    dtype = xp.dtype(dtype)
    if dtype.char not in _EXACT_INTEGERS:
        raise NoRule("an unusual dtype")
    return _grid(xp, [arange(xp, n, dtype=dtype) for n in xp.lengths(dimensions)], sparse)


def _grid(xp: Namespace, ticks: Sequence[Term], sparse: Any) -> Any:
    coordinates = meshgrid(xp, *ticks, sparse=sparse, indexing="ij")
    return coordinates if sparse else xp.stack(coordinates)


def _ticks(xp: Namespace, part: slice, dtype: DType) -> Term:
    """The coordinates along one axis of a grid. A complex step is the number of them."""
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if all(xp.term(n).cls is int for n in (start, part.stop, step)):
        first, stop, stride = map(xp.integer, (start, part.stop, step))
        xp.assume(sizes.less(0, stride))
        xp.assume(sizes.at_most(first, stop))
        return xp.iota([_count(xp, first, stop, stride)], first + stride * AXES[0]).to(dtype)
    if type(step) is complex and 2 <= abs(step) < 2**51:
        count = int(abs(step))
        step = xp.subtract(part.stop, start) / float(count - 1)
    elif all(type(n) in (int, float) for n in (start, part.stop, step)) and step:
        count = (part.stop - start) / step
        if not 0 < count < 2**51:
            raise NoRule("an empty or endless axis")
    else:
        raise NoRule("the number of coordinates is not known")
    return xp.iota([math.ceil(count)], AXES[0]).to(FLOAT64) * step + start


def _sliced_grid(sparse: bool, xp: Namespace, grid: Any, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    if not parts or any(type(part) is not slice for part in parts):
        raise NoRule("not slices")
    ends = {xp.term(n).cls for part in parts for n in (part.start, part.stop) if n is not None}
    steps = {xp.term(part.step).cls for part in parts if part.step is not None}
    if not ends <= {int, float} or not steps <= {int, float, complex}:
        raise NoRule("not a grid of Python's numbers")
    dtype = INT64 if ends | steps == {int} else FLOAT64
    if type(key) is tuple:
        return _grid(xp, [_ticks(xp, part, dtype) for part in parts], sparse)
    if dtype == FLOAT64 and complex not in steps:
        return arange(xp, 0 if key.start is None else key.start, key.stop, key.step)
    return _ticks(xp, key, dtype)


expands("mgrid")(functools.partial(_sliced_grid, False))
expands("ogrid")(functools.partial(_sliced_grid, True))


def _frequencies(is_real: bool, xp: Namespace, n: Any, d: Any = 1.0) -> Term:
    count, spacing = xp.integer(n), xp.term(d)
    is_double = spacing.dtype in (FLOAT64, INT64) and not spacing.is_array
    if not is_double or xp.term(n).is_array or xp.library != "numpy":
        raise NoRule("not a count and a double, on the host")
    xp.assume(sizes.less(0, count))
    spacing = spacing.to(FLOAT64)
    xp.assume((abs(spacing) > 1e-100) & (abs(spacing) < 1e100))  # else Python and NumPy differ
    cycles = xp.iota([count // 2 + 1 if is_real else count], AXES[0])
    if not is_real:
        cycles = xp.where(cycles > (count - 1) // 2, cycles - count, cycles)
    return cycles * (1.0 / (spacing * count))


expands("fft.fftfreq")(functools.partial(_frequencies, False))
expands("fft.rfftfreq")(functools.partial(_frequencies, True))
