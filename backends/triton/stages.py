"""Turns a kernel into launches.

Most kernels are one launch. One with too few rows to fill the GPU is split: each of its loops is
shared among `parts` programs, which leave partial results for a second launch to combine. The
parts depend on the shapes alone, so results are the same on every run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.complexes import Origin, split_complex
from framefuse.backends.triton.contention import spread_updates
from framefuse.backends.triton.products import tile_product
from framefuse.backends.triton.tiling import (
    Tiling,
    Tuning,
    choose_tiling,
    loops_of,
    new_axis,
    scans_of,
)
from framefuse.backends.triton.unrolling import unroll_short_axis
from framefuse.graph import sizes
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType, contiguous_strides

_SPLIT_STEPS = 8  # a loop with fewer takes less time than one more launch
_PRODUCT_STEPS = 2  # the fewest in one part of a matrix product

Totals = Mapping[tuple[ir.Reduce, bool], ir.Term]


@attrs.frozen(eq=False)
class Stage:
    """One launch.

    totals: where to find the outcome, or the position, of a reduction that an earlier stage ran.
    parts: the axis of the kernel that shares out the steps of the loop `shared`, in order.
    seeds: what a running reduction starts from, if not from its identity.
    """

    kernel: ir.Kernel
    tiling: Tiling
    totals: Totals = attrs.Factory(dict)
    parts: ir.Axis | None = None
    shared: ir.Loop | None = None
    seeds: Mapping[ir.Reduce, ir.Term] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class Schedule:
    """The stages, the dense arrays that pass between them, and a 0-d array for each result.

    origins: for the real parameters that stand for complex ones.
    """

    stages: tuple[Stage, ...]
    temporaries: tuple[Value, ...]
    results: tuple[Value, ...]
    origins: Mapping[Value, Origin] = attrs.Factory(dict)


def schedule(kernel: ir.Kernel, tuning: Tuning) -> Schedule:
    results = tuple(_array(term.dtype, ()) for term in kernel.results)
    stores = (ir.Store(array, (), term) for array, term in zip(results, kernel.results))
    kernel, origins = split_complex(attrs.evolve(kernel, body=(*kernel.body, *stores), results=()))
    kernels, temporaries = spread_updates(unroll_short_axis(kernel))
    stages: list[Stage] = []
    for kernel in kernels:
        tiling, splitter = _tile(kernel, tuning), _Splitter(kernel, tuning)
        parts = {loop: _parts(loop, tiling, tuning) for loop in loops_of(kernel)}
        is_whole = all(count == 1 for count in parts.values())
        stages += [Stage(kernel, tiling)] if is_whole else splitter.stages(parts)
        temporaries += splitter.temporaries
    return Schedule(tuple(stages), tuple(temporaries), results, origins)


def _parts(loop: ir.Loop, tiling: Tiling, tuning: Tuning) -> Size:
    programs = max(sizes.estimate(tiling.outer.steps), 1)
    steps = tiling.loops[loop.axes].steps
    if tiling.factors:  # each part writes a whole tile, so parts must be few and long
        most = int(tuning.programs * tuning.parts) // (2 * programs)
        most = min(most, sizes.estimate(steps) // _PRODUCT_STEPS)
        is_worthwhile = most > 1
    else:
        most = int(2 * tuning.programs * tuning.parts) // programs
        is_worthwhile = most > 4
    if not is_worthwhile or interval(steps).high < _SPLIT_STEPS:
        return 1
    return sizes.maximum(sizes.minimum(steps, most), 1)


def _tile(kernel: ir.Kernel, tuning: Tuning, serial: Sequence[Symbol] = ()) -> Tiling:
    return tile_product(kernel, tuning, serial) or choose_tiling(kernel, tuning, serial)


def _array(dtype: np.dtype[np.generic], shape: tuple[Size, ...]) -> Value:
    return Value(ArrayType(dtype, shape, contiguous_strides(shape)))


def _outcomes(reduce: ir.Reduce) -> tuple[bool, ...]:
    """`Total.position` for each thing that a reduction yields."""
    return (False,) if reduce.position is None else (False, True)


class _Splitter:
    def __init__(self, kernel: ir.Kernel, tuning: Tuning) -> None:
        self._kernel, self._tuning = kernel, tuning
        self._row = tuple(axis.index for axis in kernel.axes)
        self._shape = tuple(axis.extent for axis in kernel.axes)
        self._totals: dict[tuple[ir.Reduce, bool], ir.Term] = {}
        self.temporaries: list[Value] = []

    def stages(self, parts: Mapping[ir.Loop, Size]) -> Iterator[Stage]:
        """Each loop's stages, and between them one for what is done once for each row."""
        once: list[ir.Statement] = []
        pending: dict[ir.Reduce, ir.Reduce] = {}  # a reduction, and that of its partial results
        for statement in self._kernel.body:
            if not isinstance(statement, ir.Loop):
                once.append(statement)
                continue
            if once:
                yield self._row_stage(once, pending, keep=True)
            part = new_axis(parts[statement])
            reductions = [s for s in statement.body if isinstance(s, ir.Reduce)]
            partials = {reduce: self._partials(reduce, part) for reduce in reductions}
            yield from self._loop_stages(statement, part, partials)
            combining, pending = self._combine(partials, part.extent)
            once = [combining] if pending else []
        if any(isinstance(statement, ir.Store) for statement in once):
            yield self._row_stage(once, pending, keep=False)

    def _temporary(self, total: ir.Total, shape: tuple[Size, ...]) -> Value:
        self.temporaries.append(_array(total.dtype, shape))
        return self.temporaries[-1]

    def _partials(self, reduce: ir.Reduce, part: ir.Axis) -> list[ir.Store]:
        index, shape = (part.index, *self._row), (part.extent, *self._shape)
        totals = (ir.Total(reduce, index, position) for position in _outcomes(reduce))
        return [ir.Store(self._temporary(total, shape), index, total) for total in totals]

    def _combine(
        self,
        partials: Mapping[ir.Reduce, Sequence[ir.Store]],
        count: Size,
        before: Size | None = None,
    ) -> tuple[ir.Loop, dict[ir.Reduce, ir.Reduce]]:
        """A loop that reduces the partial results, or only those of the parts `before` one."""
        part = new_axis(count)
        where = None if before is None else ir.Holds(sizes.less(part.index, before))
        combined = {}
        for reduce, stores in partials.items():
            value, *found = (ir.Load(store.array, (part.index, *self._row)) for store in stores)
            position = ir.Indirect(found[0]) if found else None
            combined[reduce] = attrs.evolve(reduce, value=value, where=where, position=position)
        return ir.Loop((part,), tuple(combined.values())), combined

    def _loop_stages(
        self, loop: ir.Loop, part: ir.Axis, partials: Mapping[ir.Reduce, Sequence[ir.Store]]
    ) -> Iterator[Stage]:
        """A scan goes over its data twice: to total each part, then from what precedes it."""
        scans = {reduce: partials[reduce] for reduce in scans_of(loop)}
        preceding, seeds = self._combine(scans, part.extent, before=part.index)
        others = (stores for reduce, stores in partials.items() if reduce not in scans)
        body: tuple[ir.Statement, ...] = (
            *([preceding] if scans else []),
            loop,
            *itertools.chain(*others),
        )
        kernel = self._with((part, *self._kernel.axes), body)
        tiling = _tile(kernel, self._tuning, serial=[part.index])
        totals = dict(self._totals)
        if scans:
            first = ir.Loop(loop.axes, tuple(scans))
            body = (first, *itertools.chain(*scans.values()))
            yield Stage(self._with(kernel.axes, body), tiling, totals, part, first)
        starts = {scan: ir.Total(seed, (part.index, *self._row)) for scan, seed in seeds.items()}
        yield Stage(kernel, tiling, totals, part, loop, starts)

    def _row_stage(
        self, body: Sequence[ir.Statement], combined: Mapping[ir.Reduce, ir.Reduce], keep: bool
    ) -> Stage:
        """With `keep`, the outcomes of the reductions are stored for later stages."""
        totals, body = dict(self._totals), list(body)
        for reduce, partial in combined.items():
            for position in _outcomes(reduce):
                total = totals[reduce, position] = ir.Total(partial, self._row, position)
                if keep:
                    array = self._temporary(total, self._shape)
                    body.append(ir.Store(array, self._row, total))
                    self._totals[reduce, position] = ir.Load(array, self._row)
        kernel = self._with(self._kernel.axes, body)
        return Stage(kernel, choose_tiling(kernel, self._tuning, is_cached=bool(combined)), totals)

    def _with(self, axes: Sequence[ir.Axis], body: Sequence[ir.Statement]) -> ir.Kernel:
        return ir.Kernel(tuple(axes), tuple(body), may_overlap=self._kernel.may_overlap)
