"""`array.shape = ...`, the one common way in which an array's own layout changes."""

from __future__ import annotations

import attrs
import numpy as np

from framefuse.graph.ir import Value
from framefuse.graph.types import contiguous_strides
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import NUMPY
from framefuse.tracer.models import numeric
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import NONE, Choice, Compound, Data, Variable


def set_shape(cx: Context, array: Data, shape: Variable) -> Variable:
    """A graph's values keep their types, so every reference is moved to a view.

    That is sound only for an array made here that nothing outside the path's state has seen.
    """
    old = array.value
    is_dense = old.type.strides == contiguous_strides(old.type.shape)
    if not is_dense or not _is_private(cx, old):
        raise GraphBreak("the shape of a shared array is assigned", "use reshape instead")
    new = numeric.call(cx, NUMPY, np.reshape, (array, shape), {})

    def replaced(variable: Variable) -> Variable:
        if isinstance(variable, Compound) and variable.source is None:
            return variable.with_parts(tuple(map(replaced, variable.parts)))
        if isinstance(variable, Choice):
            return attrs.evolve(
                variable, members={k: replaced(v) for k, v in variable.members.items()}
            )
        return new if isinstance(variable, Data) and variable.value is old else variable

    for frame in cx.path.frames:
        frame.stack[:] = map(replaced, frame.stack)
        frame.variables.update({name: replaced(held) for name, held in frame.variables.items()})
    for owner, fields in cx.path.heap.items():
        cx.path.heap[owner] = {key: replaced(held) for key, held in fields.items()}
    return NONE


def _is_private(cx: Context, array: Value) -> bool:
    """Made by a lowered call on the way here, and since then only used by lowered calls."""
    enclosing = cx.regions.enclosing(cx.path.place.region)
    for region in reversed([cx.regions.body, *(node.region for node in enclosing)]):
        for statement in reversed(region.nodes):  # type: ignore[union-attr]
            for node in (statement, *(statement.region.walk() if statement.region else ())):
                is_lowered = node.call is not None and node.call.expansion is not None
                if array in node.results:
                    return is_lowered
                if not is_lowered and array in node.operands():
                    return False
    return False
