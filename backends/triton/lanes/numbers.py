"""The primitives on Python numbers in Triton: each one's value, and where it fails.

A failure only makes the host run the loop, so one may be reported early.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from framefuse.backends.triton.elementwise import LIBDEVICE
from framefuse.graph import python_ops
from framefuse.graph.ir import Node
from framefuse.graph.ops import Op

_A, _B = "{0}.to(tl.float64)", "{1}.to(tl.float64)"
_INEXACT = f"tl.abs({_A}) >= {2.0**53}"

_PRIMITIVES: Mapping[Op, tuple[str, str]] = {
    python_ops.CHECKED_ADD: ("{0} + {1}", f"is_huge({_A} + {_B})"),
    python_ops.CHECKED_SUBTRACT: ("{0} - {1}", f"is_huge({_A} - {_B})"),
    python_ops.CHECKED_MULTIPLY: ("{0} * {1}", f"is_huge({_A} * {_B})"),
    python_ops.CHECKED_FLOOR_DIVIDE: ("floor_divide({0}, {1})", f"is_huge({_A})"),
    python_ops.CHECKED_LEFT_SHIFT: (
        "left_shift({0}, {1})",
        f"({{1}} < 0) | is_huge({_A} * libdevice.exp2({_B}))",
    ),
    python_ops.CHECKED_POWER: (
        "integer_power({0}, {1})",
        f"({{1}} < 0) | is_huge(libdevice.pow({_A}, {_B}))",
    ),
    python_ops.FLOAT_TO_INT: ("{0}.to(tl.int64)", "is_huge({0})"),
    python_ops.EXACT_FLOAT: (_A, _INEXACT),
    python_ops.EXACT_DIFFERENCE: (f"{_A} - {{1}}", _INEXACT),
}
_LIBM = {
    name: f"libdevice.{name}" for name in (*LIBDEVICE.values(), "pow", "atan2", "hypot", "fmod")
}
_LIBM["sqrt"] = "sqrt"


def expressions(node: Node, operands: Sequence[str], result: str) -> tuple[str, str] | None:
    """The value, and the failure once that value is named `result`. None if there is no rule."""
    if node.op is python_ops.LIBM and (function := _LIBM.get(node.kwargs["function"])):
        failure = f"leaves_domain({result}, {operands[0]}, {operands[-1]})"
        return f"{function}({', '.join(operands)})", failure
    if node.op not in _PRIMITIVES:
        return None
    value, failure = _PRIMITIVES[node.op]
    return value.format(*operands), failure.format(*operands)
