"""Takes several rows through a reduction at once, where they share what they load.

A matrix times a vector, a table of distances or a convolution does one or two operations for each
load. Rows that run side by side load their common operand once, and wait for no accumulator.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs

from framefuse.backends.c.kernels import terms
from framefuse.backends.c.kernels.schedule import Nest
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.borders import Mover, Parts
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.kernel import Axis, Kernel, Load, Loop, Reduce, Statement
from framefuse.backends.plan.terms import Terms
from framefuse.graph import sizes
from framefuse.graph.sizes import Size, estimate

_ROWS = 4
_MIN_CYCLES = 8_000  # of a kernel that is worth the longer code
_MAX_TERMS = 10  # in the inner loops; with more, loads are not what takes the time
_MAX_OUTER_TERMS = 16
_MIN_POINTS = 8


def jam(kernel: Kernel, nest: Nest) -> Kernel | None:
    """A kernel that does the same, if there is a better one than that scheduled as `nest`."""
    loops = terms.inner_loops(nest.loop)
    if nest.cost < _MIN_CYCLES or not kernel.axes or kernel.scratch or not loops:
        return None
    if not all(map(_only_reduces, loops)):
        return None
    inside = ir.walk_terms(
        term for loop in loops for each in terms.leaves(loop) for term in each.terms
    )
    if len(inside) > _MAX_TERMS or len(kernel.terms) > _MAX_TERMS + _MAX_OUTER_TERMS:
        return None
    if nest.is_tiled:
        return _fold_rows_together(kernel)
    axis = _sharing_axis(nest, inside)
    return None if axis is None else _side_by_side(kernel, axis)


def _only_reduces(loop: Loop) -> bool:
    folds = all(isinstance(s, Reduce) and s.position is None and not s.where for s in loop.body)
    is_long = estimate(sizes.product(axis.extent for axis in loop.axes)) >= _MIN_POINTS
    return folds and is_long and not loop.ordered and not loop.scratch


def _sharing_axis(nest: Nest, inside: Sequence[ir.Term]) -> Axis | None:
    """The last parallel axis along which a vector that the inner loops load stays the same."""
    lanes = {each.lanes.index for each in (nest, *nest.children) if each.lanes}
    inner = {axis.index for child in nest.children for axis in child.axes}
    loads = [t for t in inside if isinstance(t, Load) and t.symbols & lanes and t.symbols & inner]
    for axis in reversed(nest.axes):
        is_free = axis in nest.loop.axes and axis.index not in lanes
        if is_free and estimate(axis.extent) >= _ROWS:
            if any(axis.index not in load.symbols for load in loads):
                return axis
    return None


def _side_by_side(kernel: Kernel, axis: Axis) -> Kernel:
    """Past the end the last row is repeated. Its copies all load before any of them stores."""
    index = AxisIndex((axis.extent + _ROWS - 1) // _ROWS)
    made = Terms()
    copies: list[tuple[Mover, Parts]] = []
    for row in range(_ROWS):
        parts: Parts = {}
        position = sizes.minimum(_ROWS * index + row, axis.extent - 1)
        copies.append((Mover(made, {axis.index: position}, parts), parts))

    def repeated(body: Sequence[Statement]) -> Iterator[Statement]:
        for each in body:
            if isinstance(each, Loop):
                yield attrs.evolve(each, body=tuple(repeated(each.body)))
            else:
                yield from (mover.statement(each, parts) for mover, parts in copies)

    axes = tuple(Axis(index, index.extent) if each == axis else each for each in kernel.axes)
    return attrs.evolve(kernel, axes=axes, body=tuple(repeated(kernel.body)))


def _fold_rows_together(kernel: Kernel) -> Kernel:
    """The accumulators of a tile are in memory, so each trip to them takes several rows along."""
    made = Terms()
    parts: Parts = {}
    unmoved = Mover(made, {}, parts)

    def piece(loop: Loop, trips: Size, first: Size, rows: int) -> Loop:
        index, old = AxisIndex(trips), loop.axes[-1].index
        movers = [Mover(made, {old: first + rows * index + row}, parts) for row in range(rows)]
        body = []
        for reduce in loop.body:
            assert isinstance(reduce, Reduce)
            combine = functools.partial(made.compute, reduce.combine, dtype=reduce.value.dtype)
            total = functools.reduce(lambda *pair: combine(pair), (m(reduce.value) for m in movers))
            body.append(Reduce(reduce.combine, total))
            parts.setdefault(reduce, []).append(body[-1])
        return Loop((*loop.axes[:-1], Axis(index, trips)), tuple(body))

    body: list[Statement] = []
    for each in kernel.body:
        if not isinstance(each, Loop):
            body.append(unmoved.statement(each, parts))
            continue
        whole, rest = each.axes[-1].extent // _ROWS, each.axes[-1].extent % _ROWS
        if whole != 0:
            body.append(piece(each, whole, 0, _ROWS))
        if rest != 0:
            body.append(piece(each, rest, _ROWS * whole, 1))
    return attrs.evolve(kernel, body=tuple(body))
