"""The C expression of each elementwise op.

A row maps kinds of operand (NumPy's letters, and "e" for float16) to a template. In a template,
`{0}` is an operand; `{T}` and `{W}` are types as in the library; `{t}` ends the
name of a library function and `{f}` that of a libm one; `{op}` is the name of the op. float16 is
computed in float32 and rounded, unless it has a template. An absent kind is left to NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from framefuse.backends.c.kernels.spelling import (
    DType,
    Literal,
    c_type,
    component,
    constant,
    suffix,
)
from framefuse.graph import ops
from framefuse.graph.ops import Op

Row: TypeAlias = Mapping[str, str]

BOOL, FLOAT16, FLOAT32 = np.dtype(bool), np.dtype(np.float16), np.dtype(np.float32)

CALL = "ff_{op}_{t}({all})"
_CALL_WITH_STATUS = "ff_{op}_{t}({all}, &status)"
_SAME = "{0}"


def _arithmetic(operator: str) -> Row:
    return {
        "iu": f"(({{T}})(({{W}}){{0}} {operator} ({{W}}){{1}}))",
        "f": f"({{0}} {operator} {{1}})",
        "c": CALL,
    }


def _libm(name: str, *, complex: str | None = "") -> Row:
    row = {"f": f"__builtin_{name}{{f}}({{all}})"}
    if complex is not None:
        row["c"] = complex or f"ff_from_c99_{{t}}(__builtin_c{name}{{f}}(ff_to_c99_{{t}}({{0}})))"
    return row


def _real_libm(name: str) -> Row:
    return _libm(name, complex=None)


# Of two equal float16 numbers, the zeros, NumPy returns the first before 2.5 and then the second.
_TIE = "{0}" if np.signbit(np.nextafter(np.float16(-0.0), np.float16(0))) else "{1}"
_NEXT_HALF = f"ff_nextafter_f16({{all}}, {_TIE}, &status)"

ROWS: Mapping[str, Row] = {
    "add": {"b": "({0} | {1})", **_arithmetic("+")},
    "subtract": _arithmetic("-"),
    "multiply": {"b": "({0} & {1})", **_arithmetic("*")},
    "divide": {"f": "({0} / {1})", "c": CALL},
    "floor_divide": {"iu": _CALL_WITH_STATUS, "f": CALL},
    "remainder": {"iu": _CALL_WITH_STATUS, "f": CALL},
    "fmod": {"i": _CALL_WITH_STATUS, "u": "ff_remainder_{t}({all}, &status)", "f": CALL},
    "power": {"iu": CALL, **_libm("pow", complex=CALL)},
    "negative": {"iu": "(({T})-({W}){0})", "f": "(-{0})", "c": CALL},
    "positive": {"iuefc": _SAME},
    "absolute": {"bu": _SAME, "i": "(({T})ff_magnitude_{t}({0}))", **_libm("fabs", complex=CALL)},
    "fabs": _real_libm("fabs"),
    "sign": {"iufc": CALL},
    "square": {"iufc": CALL},
    "reciprocal": {"iu": _CALL_WITH_STATUS, "f": "(1 / {0})", "c": CALL},
    "sqrt": _libm("sqrt"),
    "cbrt": _real_libm("cbrt"),
    "conjugate": {"iuef": _SAME, "c": CALL},
    "minimum": {"biufc": CALL, "e": "ff_narrow_f32(ff_minimum_f32({wide1}, {wide0}))"},
    "maximum": {"biufc": CALL, "e": "ff_narrow_f32(ff_maximum_f32({wide1}, {wide0}))"},
    "fmin": {
        "biu": "ff_minimum_{t}({all})",
        "fc": CALL,
        "e": "ff_narrow_f32(ff_fmin_f32({wide1}, {wide0}))",
    },
    "fmax": {
        "biu": "ff_maximum_{t}({all})",
        "fc": CALL,
        "e": "ff_narrow_f32(ff_fmax_f32({wide1}, {wide0}))",
    },
    "clip": {"biuf": CALL},
    "copysign": _real_libm("copysign"),
    "heaviside": {"f": CALL},
    "nextafter": {"e": _NEXT_HALF, **_real_libm("nextafter")},
    "mantissa": {"f": CALL},
    "exponent": {"f": CALL},
    "floor": {"biu": _SAME, **_real_libm("floor")},
    "ceil": {"biu": _SAME, **_real_libm("ceil")},
    "trunc": {"biu": _SAME, **_real_libm("trunc")},
    "rint": _libm("rint", complex=CALL),
    "exp": _libm("exp"),
    "exp2": _libm("exp2", complex=CALL),
    "expm1": _libm("expm1", complex=CALL),
    "log": _libm("log"),
    "log2": _libm("log2", complex=CALL),
    "log10": _libm("log10", complex=CALL),
    "log1p": _libm("log1p", complex=CALL),
    "logaddexp": {"f": CALL},
    "logaddexp2": {"f": CALL},
    "sin": _libm("sin"),
    "cos": _libm("cos"),
    "tan": _libm("tan"),
    "arcsin": _libm("asin"),
    "arccos": _libm("acos"),
    "arctan": _libm("atan"),
    "arctan2": _real_libm("atan2"),
    "hypot": _real_libm("hypot"),
    "sinh": _libm("sinh"),
    "cosh": _libm("cosh"),
    "tanh": _libm("tanh"),
    "arcsinh": _libm("asinh"),
    "arccosh": _libm("acosh"),
    "arctanh": _libm("atanh"),
    "erf": _real_libm("erf"),
    "erfc": _real_libm("erfc"),
    "lgamma": _real_libm("lgamma"),
    "deg2rad": {"f": CALL},
    "rad2deg": {"f": CALL},
    "equal": {"biuf": "({0} == {1})", "c": CALL},
    "not_equal": {"biuf": "({0} != {1})", "c": "(!ff_equal_{t}({all}))"},
    "less": {"biuf": "({0} < {1})", "c": CALL},
    "less_equal": {"biuf": "({0} <= {1})", "c": CALL},
    "greater": {"biuf": "({0} > {1})", "c": "ff_less_{t}({1}, {0})"},
    "greater_equal": {"biuf": "({0} >= {1})", "c": "ff_less_equal_{t}({1}, {0})"},
    "logical_and": {"biufc": "({truth0} & {truth1})"},
    "logical_or": {"biufc": "({truth0} | {truth1})"},
    "logical_xor": {"biufc": "({truth0} ^ {truth1})"},
    "logical_not": {"biufc": "(!{truth0})"},
    "isnan": {"biu": "0", "fc": CALL},
    "isinf": {"biu": "0", "fc": CALL},
    "isfinite": {"biu": "1", "fc": CALL},
    "signbit": {"f": CALL},
    "bitwise_and": {"b": "({0} & {1})", "iu": "(({T})({0} & {1}))"},
    "bitwise_or": {"b": "({0} | {1})", "iu": "(({T})({0} | {1}))"},
    "bitwise_xor": {"b": "({0} ^ {1})", "iu": "(({T})({0} ^ {1}))"},
    "invert": {"b": "(!{0})", "iu": "(({T})~{0})"},
    "left_shift": {"iu": CALL},
    "right_shift": {"iu": CALL},
    "bitwise_count": {"iu": "((uint8_t)__builtin_popcountll(ff_magnitude_{t}({0})))"},
    "to_bfloat16": {"f": "ff_to_bfloat16({0})"},
    "from_bfloat16": {"u": "ff_from_bits_f32((uint32_t){0} << 16)"},
    "gcd": {"iu": CALL},
    "lcm": {"iu": CALL},
    "where": {"b": "(({0} & {1}) | (!{0} & {2}))", "iuefc": CALL},
    "real": {"biuef": _SAME, "c": "{0}.re"},
    "imag": {"biuef": "(({T})0)", "c": "{0}.im"},
    "make_complex": {"f": "(({result}){{{0}, {1}}})"},
}

_BORROWED: Row = {"fc": "ff_borrow_{t}(&ff_{op}_{t}, {count}, ({T}[{count} + 1]){{{all}}})"}

_CHECKED = frozenset(["add", "subtract", "multiply", "negative", "absolute"])
# Beyond these exponents the roundings of the products add up to more than 4 ulp.
_MULTIPLIED = {"f": (-1, 1, 2, 3, 4), "c": (2, 3)}


def kind_of(dtype: DType) -> str:
    return "e" if dtype == FLOAT16 else dtype.kind


def template_for(row: Row, dtype: DType) -> str | None:
    kind = kind_of(dtype)
    return next((template for kinds, template in row.items() if kind in kinds), None)


def _row(op: Op) -> Row:
    return _BORROWED if op.borrowed else ROWS.get(op.name, {})


def supports(op: Op, dtypes: Sequence[DType], result: DType) -> bool:
    if op is ops.CAST:
        return True
    row, dtype = _row(op), dtypes[-1]
    if template_for(row, dtype) is None and dtype == FLOAT16:
        dtype = FLOAT32
    return template_for(row, dtype) is not None


def expression(
    op: Op,
    operands: Sequence[str],
    dtypes: Sequence[DType],
    result: DType,
    *,
    warn_overflow: bool = False,
    overrides: Mapping[str, Row] | None = None,
) -> str:
    """`op` of C expressions, which bind tighter than a cast and have no side effects.

    Integer errors are added to an `int status`, which must be in scope.
    """
    dtype = dtypes[-1]
    if op is ops.CAST:
        return cast(operands[0], dtype, result)
    if {each.kind for each in dtypes} == {"i", "u"} and result == BOOL:
        operands, dtype = _compare_mixed(operands, dtypes), np.dtype(np.int32)
    if warn_overflow and dtype.kind in "iu" and op.name in _CHECKED:
        return _fill("ff_checked_{op}_{t}({all}, &status)", op.name, operands, dtype, result)
    template = template_for((overrides or {}).get(op.name, {}), dtype)
    template = template or template_for(_row(op), dtype)
    if template is None:
        assert dtype == FLOAT16, (op, dtype)
        wide = [cast(operand, FLOAT16, FLOAT32) for operand in operands]
        inner = FLOAT32 if result == FLOAT16 else result
        code = expression(op, wide, [FLOAT32] * len(wide), inner, overrides=overrides)
        return cast(code, inner, result)
    exponent = operands[-1]
    if op.name == "power" and isinstance(exponent, Literal) and is_multiplied(exponent, dtype):

        def apply(name: str, *parts: str) -> str:
            return _fill(template_for(ROWS.get(name, {}), dtype) or CALL, name, parts, dtype, dtype)

        return multiplied_power(operands[0], exponent, dtype, apply)
    return _fill(template, op.name, operands, dtype, result)


def _fill(template: str, name: str, operands: Sequence[str], dtype: DType, result: DType) -> str:
    fields = {
        "op": name,
        "all": ", ".join(operands),
        "count": str(len(operands)),
        "T": c_type(dtype),
        "W": f"uint{max(8 * dtype.itemsize, 32)}_t",
        "t": suffix(dtype),
        "f": "f" if component(dtype).itemsize == 4 else "",
        "result": c_type(result),
    }
    for position, operand in enumerate(operands):
        if "{truth" in template:
            fields[f"truth{position}"] = cast(operand, dtype, BOOL)
        if "{wide" in template:
            fields[f"wide{position}"] = cast(operand, dtype, FLOAT32)
    return template.format(*operands, **fields)


def is_multiplied(exponent: str, dtype: DType) -> bool:
    """Whether a power with this exponent needs no call to `pow`."""
    if not isinstance(exponent, Literal):
        return False
    return exponent.value > 0 if dtype.kind in "iu" else exponent.value in _MULTIPLIED[dtype.kind]


def multiplied_power(base: str, exponent: Literal, dtype: DType, apply: Callable[..., str]) -> str:
    """`base ** exponent`, through `apply(name of an op, *operands)`."""
    count = int(exponent.value.real)
    if count == -1:
        return apply("reciprocal", base)
    if count == 3 and dtype.kind == "c":
        return apply("cube", base)
    power = base
    for bit in f"{count:b}"[1:]:
        power = apply("square", power)
        if bit == "1":
            power = apply("multiply", power, base)
    return power


def _compare_mixed(operands: Sequence[str], dtypes: Sequence[DType]) -> list[str]:
    """Operands that compare as an int64 and a uint64 do."""
    if dtypes[0].kind == "i":
        return [f"ff_compare_mixed({operands[0]}, {operands[1]})", "0"]
    return ["0", f"ff_compare_mixed({operands[1]}, {operands[0]})"]


def cast(operand: str, source: DType, target: DType) -> str:
    """As `astype`."""
    if source == target:
        return operand
    if isinstance(operand, Literal) and np.can_cast(source, target):
        return constant(operand.value, target)
    if source == FLOAT16:
        return cast(f"ff_widen_f16({operand})", FLOAT32, target)
    if target == BOOL:
        return (
            f"ff_nonzero_{suffix(source)}({operand})" if source.kind == "c" else f"({operand} != 0)"
        )
    if source.kind == target.kind == "c":
        return f"ff_convert_{suffix(target)}({operand})"
    if source.kind == "c":
        return cast(f"{operand}.re", component(source), target)
    if target.kind == "c":
        return f"(({c_type(target)}){{{cast(operand, source, component(target))}, 0}})"
    if target == FLOAT16:
        return f"ff_narrow_{suffix(source if source.kind == 'f' else FLOAT32)}({operand})"
    if source.kind == "f" and target.kind in "iu":
        return f"ff_truncate_{suffix(target)}({operand})"
    return f"(({c_type(target)}){operand})"
