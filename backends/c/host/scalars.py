"""Scalar primitives, which live in registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from framefuse.backends.c import kernels
from framefuse.backends.c.host.boundary import fail_if
from framefuse.backends.c.host.float_checks import FloatCheck
from framefuse.backends.c.host.writer import FloatErrors, Writer, dtype_of
from framefuse.backends.c.kernels.spelling import suffix
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Condition
from framefuse.graph.types import INT

_INT64 = np.dtype(np.int64)
_COMPARISONS = frozenset(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"])

# For each op that can fail, a function that stores the result and returns whether it failed.
CHECKED: dict[Op, str] = {
    python_ops.CHECKED_ADD: "__builtin_add_overflow",
    python_ops.CHECKED_SUBTRACT: "__builtin_sub_overflow",
    python_ops.CHECKED_MULTIPLY: "__builtin_mul_overflow",
    python_ops.CHECKED_LEFT_SHIFT: "ff_python_left_shift",
    python_ops.CHECKED_POWER: "ff_python_power",
    python_ops.CHECKED_FLOOR_DIVIDE: "ff_python_floor_divide",
    python_ops.FLOAT_TO_INT: "ff_python_truncate",
    python_ops.EXACT_FLOAT: "ff_python_exact_float",
}
TOTAL: dict[Op, str] = {
    python_ops.EXACT_DIFFERENCE: "ff_python_exact_difference",
    python_ops.COMPLEX_DIVIDE: "ff_python_complex_divide",
    python_ops.REAL_OVER_COMPLEX: "ff_python_real_over_complex",
}
# An infinite result of these is a division by zero if that operand is zero; for None, always.
_POLES = {
    **dict.fromkeys(["divide", "floor_divide"], 1),
    **dict.fromkeys(["reciprocal", "power"], 0),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "arctanh"]),
}


def write_elementwise(out: Writer, node: Node) -> None:
    result = node.result
    operands = [out.scalar(operand) for operand in node.args]
    if result.type == INT and node.op.name in ("floor_divide", "remainder"):
        out.define(result, _divide(node, *operands))
        return
    dtypes, warns = list(map(dtype_of, node.args)), node.kwargs.get("warn_overflow", False)
    code = kernels.expression(node.op, operands, dtypes, result.type.dtype, warn_overflow=warns)
    out.define(result, code)
    check = out.program.float_checks.get(node)
    if check is not None and out.mode.float_errors is not FloatErrors.FLAGS:
        _write_float_check(out, node, check)


def _divide(node: Node, a: str, b: str) -> str:
    """For Python ints. The divisor is not zero."""
    operator, function = ("%", "modulo") if node.op.name == "remainder" else ("/", "quotient")
    if all(sizes.nonnegative(x.size if isinstance(x, Value) else x) for x in node.args):
        return f"(uint64_t){a} {operator} {b}"
    return f"ff_size_{function}({a}, {b})"


def _write_float_check(out: Writer, node: Node, check: FloatCheck) -> None:
    def rank(operand: Any) -> str:
        return f"ff_rank_{suffix(dtype_of(operand))}({out.scalar(operand)})"

    result = node.result
    if result.type.dtype.kind not in "fc":
        out.line(f"status |= {rank(node.args[0])} ? FF_INVALID : 0;")
        return
    inexact = [operand for operand in check.operands if dtype_of(operand).kind in "fc"]
    ranks = [rank(x) for x in inexact if isinstance(x, Value) or not np.isfinite(x)]  # type: ignore[call-overload]
    infinity = "FF_OVERFLOW"
    if node.op.name in _POLES:
        infinity = "FF_DIVIDE"
        if (position := _POLES[node.op.name]) is not None:
            operand = node.args[position]
            nonzero = kernels.expression(
                ops.CAST, [out.scalar(operand)], [dtype_of(operand)], np.dtype(bool)
            )
            infinity = f"{nonzero} ? FF_OVERFLOW : FF_DIVIDE"
    worst = " | ".join(ranks) or "0"
    arguments = f"{rank(result)}, {worst}, {infinity}, {int(check.is_compound)}"
    errors = f"status |= ff_scalar_errors({arguments});"
    test = f"ff_overflowed_{suffix(result.type.dtype)}({out.name(result)})"
    out.line(
        f"if (FF_RARELY({test})) {errors}"
        if out.mode.float_errors is FloatErrors.TESTED
        else errors
    )


def write_checked(out: Writer, node: Node) -> None:
    operands = [out.scalar(operand) for operand in node.args]
    if out.mode.settles(node) or node in out.program.may_wrap:
        plain = ops.OPS[node.op.name.removeprefix("checked_")]
        out.define(node.result, kernels.expression(plain, operands, [_INT64, _INT64], _INT64))
    else:
        fail_if(out, node, f"{CHECKED[node.op]}({', '.join(operands)}, &{out.define(node.result)})")


def write_total(out: Writer, node: Node) -> None:
    out.define(node.result, f"{TOTAL[node.op]}({', '.join(map(out.scalar, node.args))})")


def write_libm(out: Writer, node: Node) -> None:
    operands = [out.scalar(operand) for operand in node.args]
    function = node.kwargs["function"]
    if function == "hypot" and (threshold := _sole_threshold(out, node.result)) is not None:
        result = out.define(node.result, f"ff_hypot_beside({', '.join(operands)}, {threshold})")
    else:
        result = out.define(node.result, f"__builtin_{function}({', '.join(operands)})")
    worst = " | ".join(f"ff_rank_f64({x})" for x in operands)
    fail_if(out, node, f"ff_overflowed_f64({result}) && ff_rank_f64({result}) > ({worst})")


def _sole_threshold(out: Writer, value: Value) -> str | None:
    """What the value is compared with, if nothing else is done with it."""
    users = out.program.users[value]
    if len(users) != 1 or users[0].op.name not in _COMPARISONS:
        return None
    others = [operand for operand in users[0].args if operand is not value]
    if len(others) != 1 or (isinstance(others[0], Value) and not out.knows(others[0])):
        return None
    return out.scalar(others[0])


def write_check(out: Writer, node: Node) -> None:
    (condition,) = node.args
    if not out.mode.settles(node):
        holds = (
            out.condition(condition) if isinstance(condition, Condition) else out.scalar(condition)
        )
        fail_if(out, node, f"!({holds})")


def write_size(out: Writer, node: Node) -> None:
    out.define(node.result, out.size(node.kwargs["size"]))


def write_load(out: Writer, node: Node) -> None:
    out.define(node.result, out.element(node.args[0], node.kwargs["index"]))


def write_store(out: Writer, node: Node) -> None:
    array, value = node.args
    out.line(f"{out.element(array, node.kwargs['index'])} = {out.scalar(value, array.type.dtype)};")
