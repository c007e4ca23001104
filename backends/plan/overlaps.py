"""The writes in which NumPy reads an operand as it goes, with no regard to overlap.

Kernels read all before they write, so such a call is left to NumPy if the two may share memory.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ArrayType


def unbuffered_reads(node: Node) -> list[tuple[Value, Value]]:
    """Of a call with an expansion: its target, paired with each such operand."""
    assert node.call is not None and node.call.expansion is not None
    last = node.call.expansion[-1]
    reads: list[Any]
    if node.call.target is np.copyto:
        given = dict(zip(("dst", "src", "casting", "where"), node.args)) | node.kwargs
        target, source = given["dst"], given["src"]
        reads = [given.get("where"), source if _steps_differ(target, source) else None]
    elif node.call.target is not operator.setitem:
        return []
    elif (mask := _whole_mask(*node.args[:2])) is not None:
        target, reads = node.args[0], [mask, node.args[2]]
    elif last.op is ops.ASSIGN and _steps_differ(*last.args[:2]):
        target, reads = last.args[0], [last.args[1]]
    else:
        return []
    return [(target, read) for read in reads if read is not target and _has_axes(read)]


def _has_axes(operand: Any) -> bool:
    kind = getattr(operand, "type", None)
    return isinstance(kind, ArrayType) and kind.library == "numpy" and kind.ndim > 0


def _whole_mask(target: Any, key: Any) -> Value | None:
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    if not (_has_axes(target) and _has_axes(mask)):
        return None
    return mask if mask.type.dtype == bool and mask.type.ndim == target.type.ndim else None


def _steps_differ(target: Any, source: Any) -> bool:
    """Between vectors that run the same way. NumPy buffers any other copy that overlaps."""
    if not (_has_axes(target) and _has_axes(source)) or target.type.ndim != 1:
        return False
    steps = {kind.strides[-1] for kind in (target.type, source.type) if kind.shape[-1] != 1}
    return len(steps) == 2 and not sizes.nonnegative(-1 - steps.pop() * steps.pop())
