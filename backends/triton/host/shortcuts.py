"""The scalar primitives that a native loop does by itself, as long as nothing overflows.

`scalars.scalar_function` defines each of them, and is called where a shortcut gives up.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from framefuse.graph import ops
from framefuse.graph.ir import Node, dtype_of


class Shortcut(NamedTuple):
    """An operation of the loop's, on values or constants."""

    operation: str
    left: Any
    right: Any = 0


_INTEGERS, _FLOATS = "?bBhHiIl", "efd"  # those that a signed word or a double holds exactly
_REALS = _INTEGERS + _FLOATS

# The operation, and the dtypes of the operands for which it means the same.
_BINARY = {
    **{name: (name.upper(), "lfd") for name in ("add", "subtract", "multiply")},
    **{name: (name.upper(), "l") for name in ("floor_divide", "remainder")},
    **{f"checked_{n}": (n.upper(), "l") for n in ("add", "subtract", "multiply", "floor_divide")},
    **{name: (name.upper(), _INTEGERS) for name in ("minimum", "maximum")},
    **{name: (name.upper(), _REALS) for name in ("equal", "not_equal", "less", "less_equal")},
    "divide": ("DIVIDE", "fd"),
    "logical_and": ("MINIMUM", "?"),
    "logical_or": ("MAXIMUM", "?"),
}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}


def shortcut(node: Node) -> Shortcut | None:
    if any(dtype_of(operand).char not in _REALS for operand in node.args):
        return None
    name, operands = node.op.name, node.args
    if node.op is ops.CAST or name == "exact_float":
        return _cast(operands[0], node.result.type.dtype)
    if name == "logical_not":
        return Shortcut("EQUAL", operands[0], dtype_of(operands[0]).type(0))
    if name in _MIRRORED:
        name, operands = _MIRRORED[name], operands[::-1]
    operation, accepted = _BINARY.get(name, ("", ""))
    found = {dtype_of(operand).char for operand in operands}
    return Shortcut(operation, *operands) if len(found) == 1 and found.pop() in accepted else None


def _cast(operand: Any, target: np.dtype[Any]) -> Shortcut | None:
    source = dtype_of(operand)
    if target.kind == "b":
        return Shortcut("NOT_EQUAL", operand, source.type(0))
    if target.char in "fd":
        return Shortcut("TO_FLOAT", operand)
    if target.kind not in "iu" or source.kind == "f":
        return None
    if np.can_cast(source, target):
        return Shortcut("ADD", operand)
    return Shortcut("FIT", operand, min(np.iinfo(target).max, 2**63 - 1))
