"""Scalar primitives, which live in registers."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from framefuse.backends.c import kernels
from framefuse.backends.c.host import wraparound
from framefuse.backends.c.host.boundary import fail_if
from framefuse.backends.c.host.float_checks import FloatCheck
from framefuse.backends.c.host.writer import FloatErrors, Writer
from framefuse.backends.c.kernels.spelling import component, suffix
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.intervals import INT64, interval
from framefuse.graph.ir import Node, Value, dtype_of, size_of
from framefuse.graph.ops import Op
from framefuse.graph.types import INT

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_ROOMY = 31  # spare bits, which few shifts exceed
# Each as "less" or "at most", and the direction in which it then takes its operands.
_ORDERINGS = {
    "less": ("less", 1),
    "less_equal": ("at_most", 1),
    "greater": ("less", -1),
    "greater_equal": ("at_most", -1),
}
_COMPARISONS = frozenset([*_ORDERINGS, "equal", "not_equal"])

# For each op that can fail, a function that stores the result and returns whether it failed.
CHECKED: dict[Op, str] = {
    python_ops.CHECKED_ADD: "__builtin_add_overflow",
    python_ops.CHECKED_SUBTRACT: "__builtin_sub_overflow",
    python_ops.CHECKED_MULTIPLY: "__builtin_mul_overflow",
    python_ops.CHECKED_LEFT_SHIFT: "ff_python_left_shift",
    python_ops.CHECKED_POWER: "ff_python_power",
    python_ops.CHECKED_FLOOR_DIVIDE: "ff_python_floor_divide",
    python_ops.NARROW: "ff_python_narrow",
    python_ops.INTEGER_FUNCTION: "ff_python_{function}",
    python_ops.FLOAT_TO_INT: "ff_python_truncate",
    python_ops.EXACT_FLOAT: "ff_python_exact_float",
}
TOTAL: dict[Op, str] = {
    python_ops.LOW_WORD: "(uint64_t)",
    wraparound.MULTIPLY_MODULO: "ff_python_multiply_modulo",
    python_ops.EXACT_DIFFERENCE: "ff_python_exact_difference",
    python_ops.COMPLEX_DIVIDE: "ff_python_complex_divide",
    python_ops.REAL_OVER_COMPLEX: "ff_python_real_over_complex",
}
# Within two roundings of `pow`, and far cheaper.
_POWERS = {
    3: "{x} * {x} * {x}",
    4: "({x} * {x}) * ({x} * {x})",
    -2: "(1 / {x}) * (1 / {x})",
    1.5: "{x} * __builtin_sqrt({x})",
    -0.5: "1 / __builtin_sqrt({x})",
    -1.5: "1 / __builtin_sqrt({x}) / {x}",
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
    if node.op is ops.WHERE and result.type.dtype.char in "fd":
        out.define(result, _blend(out, node) or "{} ? {} : {}".format(*operands))
        return
    dtypes, warns = list(map(dtype_of, node.args)), node.kwargs.get("warn_overflow", False)
    code = kernels.expression(node.op, operands, dtypes, result.type.dtype, warn_overflow=warns)
    if node.op.name == "power" and result.type.dtype == _FLOAT64:
        code = _cheap_power(operands[0], node.args[1]) or code
    if warns and out.mode.in_vectors:
        code = re.sub(r"^ff_checked_(?=add|subtract)", "ff_branchless_", code)
    out.define(result, code)
    if (check := out.program.float_checks.get(node)) is not None:
        if out.mode.float_errors is FloatErrors.TESTED:
            _write_float_check(out, node, check)
        elif out.mode.float_errors is FloatErrors.SUSPECTED:
            _write_suspicion(out, node, check)


def _blend(out: Writer, where: Node) -> str | None:
    """A choice between floats by a comparison of floats, where the C compiler would branch.

    It needs no help with vectors, nor with what it can make a minimum or a maximum.
    """
    condition, *arms = map(out.program.original, where.args)
    test, dtype = out.program.producers.get(condition), where.result.type.dtype
    if out.mode.in_vectors or test is None or test.op.name not in _ORDERINGS:
        return None
    compared = [*map(out.program.original, test.args)]
    if any(dtype_of(side) != dtype for side in compared) or set(compared) == set(arms):
        return None
    if not all(map(out.knows, test.operands())):
        return None
    name, step = _ORDERINGS[test.op.name]
    operands = (out.scalar(operand, dtype) for operand in (*test.args[::step], *where.args[1:]))
    return f"ff_if_{name}_{suffix(dtype)}({', '.join(operands)})"


def _cheap_power(base: str, exponent: Any) -> str | None:
    if isinstance(exponent, Value) or exponent not in _POWERS:
        return None
    usual, power = _POWERS[exponent].format(x=base), f"__builtin_pow({base}, {float(exponent)})"
    is_whole = exponent % 1 == 0  # else roots differ from `pow` at -0.0 and -inf
    return usual if is_whole else f"FF_RARELY({base} <= 0) ? {power} : {usual}"


def _divide(node: Node, a: str, b: str) -> str:
    """For Python ints. The divisor is not zero."""
    operator, function = ("%", "modulo") if node.op.name == "remainder" else ("/", "quotient")
    if all(sizes.nonnegative(size_of(x)) for x in node.args):
        return f"(uint64_t){a} {operator} {b}"
    return f"ff_size_{function}({a}, {b})"


def _worst(out: Writer, operands: Iterable[Any], dtype: np.dtype[Any] = _FLOAT64) -> str:
    """The order, as a `dtype`, of the part furthest from finite; at least the largest finite."""
    kind, parts = suffix(dtype), []
    for operand in operands:
        source = dtype_of(operand)
        if source.kind in "fc" and (isinstance(operand, Value) or not np.isfinite(operand)):
            text = out.scalar(operand)
            for part in (f"{text}.re", f"{text}.im") if source.kind == "c" else (text,):
                parts.append(kernels.expression(ops.CAST, [part], [component(source)], dtype))
    return functools.reduce(f"ff_worse_{kind}({{}}, {{}})".format, parts, f"ff_largest_{kind}()")


def _overflowed(out: Writer, operand: Any) -> str:
    return f"ff_overflowed_{suffix(dtype_of(operand))}({out.scalar(operand)})"


def _write_float_check(out: Writer, node: Node, check: FloatCheck) -> None:
    if node.result.type.dtype.kind not in "fc":
        out.line(f"if (FF_RARELY({_overflowed(out, node.args[0])})) status |= FF_INVALID;")
        return
    infinity = "FF_DIVIDE" if node.op.name in _POLES else "FF_OVERFLOW"
    if (position := _POLES.get(node.op.name)) is not None:
        pole = node.args[position]
        nonzero = kernels.expression(ops.CAST, [out.scalar(pole)], [dtype_of(pole)], np.dtype(bool))
        infinity = f"{nonzero} ? FF_OVERFLOW : FF_DIVIDE"
    orders = f"{_worst(out, node.results)}, {_worst(out, check.operands)}"
    out.line(f"if (FF_RARELY({_overflowed(out, node.result)}))")
    out.line(f"  status |= ff_scalar_errors({orders}, {infinity}, {int(check.is_compound)});")


def _write_suspicion(out: Writer, node: Node, check: FloatCheck) -> None:
    """Set a sign bit if the result is further from finite than all its operands."""
    is_float = node.result.type.dtype.kind == "f"
    result = node.result if is_float else node.args[0]
    dtype = dtype_of(result)
    alike = [operand for operand in check.operands if is_float and dtype_of(operand) == dtype]
    order = f"ff_order_{suffix(dtype)}({out.scalar(result)})"
    out.line(f"suspect_{suffix(dtype)} |= {_worst(out, alike, dtype)} - {order};")


def write_checked(out: Writer, node: Node) -> None:
    args, function = node.args, CHECKED[node.op].format(**node.kwargs)
    if node.op is python_ops.CHECKED_MULTIPLY:
        args = tuple(sorted(args, key=lambda operand: not isinstance(operand, Value)))
        function = "ff_python_scale" if isinstance(args[1], int) and args[1] > 1 else function
    if node.op is python_ops.CHECKED_LEFT_SHIFT and (room := _spare_bits(args[0])) >= _ROOMY:
        args, function = (*args, room), "ff_python_short_shift"
    operands = list(map(out.scalar, args))
    if out.is_settled(node):
        plain = wraparound.UNCHECKED[node.op]
        out.define(node.result, kernels.expression(plain, operands, [_INT64, _INT64], _INT64))
    else:
        fail_if(out, node, f"{function}({', '.join(operands)}, &{out.define(node.result)})")


def _spare_bits(operand: Any) -> int:
    bounds = INT64 if (size := size_of(operand)) is None else interval(size).intersect(INT64)
    return 63 - int(bounds.magnitude).bit_length()


def write_total(out: Writer, node: Node) -> None:
    out.define(node.result, f"{TOTAL[node.op]}({', '.join(map(out.scalar, node.args))})")


def write_libm(out: Writer, node: Node) -> None:
    operands = [out.scalar(operand) for operand in node.args]
    function = node.kwargs["function"]
    if (threshold := threshold_of_modulus(out, node)) is not None:
        operands.append(out.scalar(threshold))
        result = out.define(node.result, f"ff_hypot_beside({', '.join(operands)})")
    elif function == "pow" and (cheap := _cheap_power(operands[0], node.args[1])):
        result = out.define(node.result, cheap)
    else:
        result = out.define(node.result, f"__builtin_{function}({', '.join(operands)})")
    is_new = f"ff_order_f64({result}) > {_worst(out, node.args)}"
    fail_if(out, node, f"FF_RARELY({_overflowed(out, node.result)}) && {is_new}")


def threshold_of_modulus(out: Writer, libm: Node) -> Any:
    """What the result of `hypot` is compared with, if nothing else is done with it."""
    value, users = libm.result, out.program.users[libm.result]
    if (
        libm.kwargs["function"] != "hypot"
        or len(users) != 1
        or users[0].op.name not in _COMPARISONS
    ):
        return None
    others = [operand for operand in users[0].args if operand is not value]
    if len(others) != 1 or (isinstance(others[0], Value) and not out.knows(others[0])):
        return None
    return others[0]


def write_size(out: Writer, node: Node) -> None:
    out.define(node.result, out.size(node.kwargs["size"]))


def write_load(out: Writer, node: Node) -> None:
    element = out.element(node.args[0], node.kwargs["index"])
    # A view of bytes as booleans may hold more than 1.
    out.define(node.result, f"{element} != 0" if node.result.type.dtype.kind == "b" else element)


def write_store(out: Writer, node: Node) -> None:
    array, value = node.args
    out.line(f"{out.element(array, node.kwargs['index'])} = {out.scalar(value, array.type.dtype)};")
