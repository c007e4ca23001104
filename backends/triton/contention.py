"""Spreads atomic updates of a small array, as in a histogram, over several copies of it.

Updates of one element take turns, so with few elements most of the GPU would stand in a queue.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.triton.tiling import loops_of, new_axis
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS, Op

_ENOUGH_ELEMENTS = 1 << 15  # in all the copies together
_MOST_COPIES = 256
_FEWEST_UPDATES = 1 << 17  # that repay two more launches


def spread_updates(kernel: ir.Kernel) -> tuple[list[ir.Kernel], list[Value]]:
    """Kernels that do the same one after another, and the arrays that pass between them."""
    loops = loops_of(kernel)
    if len(loops) != 1 or kernel.may_overlap:
        return [kernel], []
    (loop,) = loops
    copies = {array: (_copies_of(array), combine) for array, combine in _crowded(kernel, loop)}
    if not copies:
        return [kernel], []

    def redirect(statement: ir.Statement) -> ir.Statement:
        if not isinstance(statement, ir.Store) or statement.array not in copies:
            return statement
        spread, _ = copies[statement.array]
        copy = sum(axis.index for axis in loop.axes) % spread.type.shape[0]
        return attrs.evolve(statement, array=spread, index=(copy, *statement.index))

    updates = attrs.evolve(loop, body=tuple(map(redirect, loop.body)))
    kernel = attrs.evolve(kernel, body=tuple(updates if s is loop else s for s in kernel.body))
    before, after = zip(*(_ends(array, *found) for array, found in copies.items()))
    return [*before, kernel, *after], [spread for spread, _ in copies.values()]


def _crowded(kernel: ir.Kernel, loop: ir.Loop) -> Iterator[tuple[Value, Op]]:
    """The small arrays that the kernel only updates, and in one way."""
    points = sizes.product(axis.extent for axis in (*kernel.axes, *loop.axes))
    if sizes.estimate(points) < _FEWEST_UPDATES:
        return
    loaded = {term.array for term in kernel.terms if isinstance(term, ir.Load)}
    for array in kernel.writes:
        stores = [s for s in kernel.statements if isinstance(s, ir.Store) and s.array is array]
        combine, is_small = (
            stores[0].combine,
            4 * sizes.estimate(array.type.size) <= _ENOUGH_ELEMENTS,
        )
        if combine and is_small and array not in loaded:
            if all(store.combine is combine and store in loop.body for store in stores):
                yield array, combine


def _copies_of(array: Value) -> Value:
    count = sizes.minimum(_ENOUGH_ELEMENTS // sizes.maximum(array.type.size, 1), _MOST_COPIES)
    return Value(dense(array.type, (sizes.maximum(count, 1), *array.type.shape)))


def _ends(array: Value, spread: Value, combine: Op) -> tuple[ir.Kernel, ir.Kernel]:
    """One kernel that clears the copies, and one that takes them into the array."""
    copy, *axes = map(new_axis, spread.type.shape)
    index = tuple(axis.index for axis in axes)
    total = ir.Reduce(combine, ir.Load(spread, (copy.index, *index)))
    start, outcome = ir.Constant(total.start), ir.Total(total, index)
    is_updated = ir.Compute(OPS["not_equal"], (outcome, start), ir.BOOL)
    update = ir.Store(array, index, outcome, is_updated, combine)
    return (
        ir.Kernel((copy, *axes), (ir.Store(spread, (copy.index, *index), start),)),
        ir.Kernel(tuple(axes), (ir.Loop((copy,), (total,)), update)),
    )
