"""Finds the copies that a loop only puts away, as into a history or a gradient's tape.

Such a copy is a kernel of its own, so that it can go past the caches. Fused, each of its stores
would first fetch the memory that it overwrites, and push out the arrays that the loop works on.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.lowering import Step
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.tasks import Task
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import contiguous_strides

_LEAST_BYTES = 16 << 10  # that repay the wait for the last of them


def mark_deposits(lowered: Mapping[Node, list[Step]], memory: Memory, cache_bytes: int) -> None:
    for node, steps in lowered.items():
        if node.op is not ops.ASSIGN or not memory.loops_around(node) or len(steps) != 1:
            continue
        (task,) = steps
        if not isinstance(task, Task) or not _is_block_copy(task):
            continue
        target, body = task.outputs[0].target, memory.loops_around(node)[-1].region
        if sizes.estimate(target.type.size) * target.type.dtype.itemsize < cache_bytes:
            continue
        assert body is not None
        others = (step for each in body.walk() if each is not node for step in lowered[each])
        used = [task.reads[0][0], *(array for step in others for array in _arrays_of(step))]
        if not any(memory.may_alias(array, target) for array in used):
            steps[0] = attrs.evolve(task, is_deposit=True)


def _is_block_copy(task: Task) -> bool:
    """Whether it moves one stretch of memory, of some length, to another."""
    output, extents = task.outputs[0], tuple(axis.extent for axis in task.axes)
    source = output.value
    if len(task.outputs) > 1 or task.inner or output.where or not isinstance(source, ir.Load):
        return False
    flat = sum(axis * stride for axis, stride in zip(task.axes, contiguous_strides(extents)))
    offsets = source.offset, ir.element_offset(output.target, output.index)
    return (
        len(task.terms) == 1
        and all(sizes.symbols(offset - flat).isdisjoint(task.axes) for offset in offsets)
        and sizes.estimate(sizes.product(extents)) * source.dtype.itemsize >= _LEAST_BYTES
    )


def _arrays_of(step: Step) -> list[Value]:
    """Those whose elements it may touch."""
    if isinstance(step, Task):
        return [value for value, _ in step.reads + step.writes if is_array(value)]
    is_idle = step.op.kind in (ops.Kind.CONTROL, ops.Kind.VIEW)
    return [] if is_idle else [*filter(is_array, step.operands())]
