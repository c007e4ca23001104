"""Triton expressions for the elementwise ops, with the array library's own semantics.

Triton's defaults differ from both libraries': `/` and `sqrt` are approximate in float32, `//` and
`%` truncate, `maximum` drops NaN, and `-x` is `0 - x`. The rows below avoid them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from framefuse.graph import ops
from framefuse.graph.ops import Op

DType: TypeAlias = np.dtype[Any]
Row: TypeAlias = Mapping[str, str]  # kinds of the last operand -> expression

# product(a, b): a multiplication inside a matrix product, which need not be rounded by itself.
PRODUCT = ops.define("product", ops.Kind.ELEMENTWISE, np.multiply)

_HALF = np.dtype(np.float16)

LIBDEVICE = {
    **{name: name for name in "cbrt rint exp exp2 expm1 log log2 log10 log1p".split()},
    **{name: name for name in "sin cos tan sinh cosh tanh erf erfc lgamma".split()},
    **{f"arc{name}": f"a{name}" for name in "sin cos tan sinh cosh tanh".split()},
}
COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_LOGICAL = {"and": "&", "or": "|", "xor": "^"}

_NUMPY: Mapping[str, Row] = {
    **{name: {"f": f"libdevice.{function}({{0}})"} for name, function in LIBDEVICE.items()},
    **{name: {"biuf": f"{{0}} {symbol} {{1}}"} for name, symbol in COMPARISONS.items()},
    **{f"bitwise_{name}": {"biu": f"{{0}} {symbol} {{1}}"} for name, symbol in _LOGICAL.items()},
    **{
        f"logical_{name}": {
            "b": f"{{0}} {symbol} {{1}}",
            "iuf": f"({{0}} != 0) {symbol} ({{1}} != 0)",
        }
        for name, symbol in _LOGICAL.items()
    },
    "logical_not": {"biuf": "{0} == 0"},
    "invert": {"b": "{0} == 0", "iu": "like({0}, 0) - {0} - 1"},
    "add": {"b": "{0} | {1}", "iuf": "{0} + {1}"},
    "subtract": {"iuf": "{0} - {1}"},
    "multiply": {"b": "{0} & {1}", "iuf": "{0} * {1}"},
    "product": {"iuf": "{0} * {1}"},
    "divide": {"f": "divide({0}, {1})"},
    "floor_divide": {
        "i": "floor_divide({0}, {1})",
        "u": "truncated_divide({0}, {1})",
        "f": "float_floor_divide({0}, {1})",
    },
    "remainder": {
        "i": "floor_remainder({0}, {1})",
        "u": "truncated_remainder({0}, {1})",
        "f": "float_remainder({0}, {1})",
    },
    "fmod": {"iu": "truncated_remainder({0}, {1})", "f": "libdevice.fmod({0}, {1})"},
    "power": {"iu": "integer_power({0}, {1})", "f": "libdevice.pow({0}, {1})"},
    "negative": {"iu": "like({0}, 0) - {0}", "f": "{0} * -1.0"},
    "positive": {"iuf": "{0}"},
    "conjugate": {"iuf": "{0}"},
    "absolute": {"bu": "{0}", "if": "tl.abs({0})"},
    "fabs": {"f": "tl.abs({0})"},
    "sign": {
        "iu": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
        "f": "tl.where({0} != {0}, {0}, ({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype))",
    },
    "square": {"iuf": "{0} * {0}"},
    "reciprocal": {"f": "divide(like({0}, 1), {0})"},
    "sqrt": {"f": "sqrt({0})"},
    "maximum": {"b": "{0} | {1}", "iu": "tl.maximum({0}, {1})", "f": "float_maximum({0}, {1})"},
    "minimum": {"b": "{0} & {1}", "iu": "tl.minimum({0}, {1})", "f": "float_minimum({0}, {1})"},
    "fmax": {"biuf": "tl.where(({0} >= {1}) | ({1} != {1}), {0}, {1})"},
    "fmin": {"biuf": "tl.where(({0} <= {1}) | ({1} != {1}), {0}, {1})"},
    "clip": {
        "b": "({0} | {1}) & {2}",
        "iu": "tl.minimum(tl.maximum({0}, {1}), {2})",
        "f": "float_minimum(float_maximum({0}, {1}), {2})",
    },
    "copysign": {"f": "copysign({0}, {1})"},
    "heaviside": {
        "f": "tl.where({0} == 0, {1}, tl.where({0} != {0}, {0}, ({0} > 0).to({0}.dtype)))"
    },
    "nextafter": {"f": "libdevice.nextafter({0}, {1})"},
    "floor": {"biu": "{0}", "f": "tl.floor({0})"},
    "ceil": {"biu": "{0}", "f": "tl.ceil({0})"},
    "trunc": {"biu": "{0}", "f": "libdevice.trunc({0})"},
    "logaddexp": {"f": "logaddexp({0}, {1})"},
    "logaddexp2": {"f": "logaddexp2({0}, {1})"},
    "arctan2": {"f": "libdevice.atan2({0}, {1})"},
    "hypot": {"f": "libdevice.hypot({0}, {1})"},
    "deg2rad": {"f": f"{{0}} * {math.pi / 180}"},
    "rad2deg": {"f": f"{{0}} * {180 / math.pi}"},
    "isnan": {"biuf": "{0} != {0}"},
    "isinf": {"biu": "{0} != {0}", "f": "tl.abs({0}) == float('inf')"},
    "isfinite": {"biu": "{0} == {0}", "f": "tl.abs({0}) < float('inf')"},
    "signbit": {"f": "signbit({0})"},
    "left_shift": {"iu": "left_shift({0}, {1})"},
    "right_shift": {"iu": "right_shift({0}, {1})"},
    "bitwise_count": {"iu": "bit_count({0})"},
    "from_bfloat16": {"u": "({0}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"},
    "to_bfloat16": {"f": "{0}.to(tl.bfloat16).to(tl.uint16, bitcast=True)"},
    "where": {"biuf": "tl.where({0}, {1}, {2})"},
    "real": {"biuf": "{0}"},
    "imag": {"biuf": "like({0}, 0)"},
}

# Where a library's own kernels compute something else.
_DEPARTURES: Mapping[str, Mapping[str, Row]] = {
    "cupy": {
        "floor_divide": {"f": "tl.floor(divide({0}, {1}))"},
        "fmod": {"iu": "remainder_through_float64({0}, {1})"},
        "remainder": {"f": "tl.fma(tl.floor(divide({0}, {1})) * -1.0, {1}, {0})"},
        "clip": {"f": "tl.where(({1} > {2}) | ({0} > {2}), {2}, tl.where({0} < {1}, {1}, {0}))"},
    },
}

# Constant exponents that need no call to `pow`. No step overflows unless the result does.
_INVERSE, _ROOT = "divide(like({0}, 1), {0})", "sqrt(as_base({0}))"
_POWERS = {
    -3: f"divide({_INVERSE}, {{0}} * {{0}})",
    -2: f"divide({_INVERSE}, {{0}})",
    -1.5: f"divide(tl.abs({_INVERSE}), {_ROOT})",
    -1: _INVERSE,
    -0.5: f"divide(like({{0}}, 1), {_ROOT})",
    1: "{0}",
    1.5: f"tl.abs({{0}}) * {_ROOT}",
    2.5: f"{{0}} * {{0}} * {_ROOT}",
    5: "({0} * {0}) * ({0} * {0}) * {0}",
}
_LONGEST_PRODUCT = 16  # of an integer by itself

_KEEPS_HALF = {"where", "real", "imag", "positive", "conjugate"}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype.kind == "b" else f"tl.{dtype.name}"


def constant(value: np.generic) -> str:
    """A scalar of exactly that dtype and those bits."""
    number = value.item()
    if value.dtype.kind == "f" and (not math.isfinite(number) or repr(number) == "-0.0"):
        bits = constant(value.view(f"i{value.itemsize}"))
        return f"{bits}.to({type_name(value.dtype)}, bitcast=True)"
    return f"tl.full([], {number!r}, {type_name(value.dtype)})"


def supports(op: Op, dtypes: Sequence[DType]) -> bool:
    """Whether there is an expression for the op on operands of these dtypes."""
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        return False
    if op.name == "nextafter" and _HALF in dtypes:
        return False
    return op is ops.CAST or _lookup(_NUMPY, op, dtypes[-1]) is not None


def cost(op: Op, dtypes: Sequence[DType]) -> int:
    """Roughly how much code the op takes, in additions."""
    text = _lookup(_NUMPY, op, dtypes[-1]) or ""
    is_wide = dtypes[-1].itemsize == 8
    if any(name in text for name in ("libdevice", "logaddexp", "float_remainder", "float_floor")):
        return 24 if is_wide else 8
    if any(name in text for name in ("divide", "remainder", "sqrt")):
        return 8 if is_wide else 3
    return 1


def expression(
    op: Op, operands: Sequence[str], dtypes: Sequence[DType], result: DType, library: str
) -> str:
    """The op on names or calls. As in both libraries, float16 is computed in float32."""
    if op is ops.CAST:
        return cast(operands[0], dtypes[0], result, library)
    if op.name in COMPARISONS and dtypes[0].kind != dtypes[1].kind:
        return _compare_mixed_signs(COMPARISONS[op.name], operands, dtypes)
    template = _lookup(_DEPARTURES.get(library, {}), op, dtypes[-1]) or _lookup(
        _NUMPY, op, dtypes[-1]
    )
    assert template is not None, f"{op} on {dtypes}"
    if _HALF not in dtypes or op.name in _KEEPS_HALF:
        return template.format(*operands)
    text = template.format(*(f"{operand}.to(tl.float32)" for operand in operands))
    return f"({text}).to(tl.float16)" if result == _HALF else text


def constant_power(base: str, exponent: np.generic) -> str | None:
    """`base ** exponent` by plain arithmetic, where that is as accurate and far quicker."""
    number = exponent.item()
    if exponent.dtype.kind in "iu":
        return " * ".join([base] * number) if 0 < number <= _LONGEST_PRODUCT else None
    return _POWERS[number].format(base) if number in _POWERS and exponent.dtype != _HALF else None


def cast(operand: str, source: DType, target: DType, library: str) -> str:
    if source == target:
        return operand
    if target.kind == "b":
        return f"{operand} != 0"
    if source.kind == "f" and target.kind in "iu":
        operand = f"{operand}.to(tl.float32)" if source == _HALF else operand
        if library == "numpy":
            through = "int32" if np.can_cast(target, np.int32) else "int64"
            operand = f"truncate_{'uint64' if target == np.uint64 else through}({operand})"
        elif target.itemsize < 4:  # CUDA converts to 32 bits, saturating, and then wraps
            operand = f"{operand}.to(tl.{'u' * (target.kind == 'u')}int32)"
    return f"{operand}.to({type_name(target)})"


def _lookup(table: Mapping[str, Row], op: Op, dtype: DType) -> str | None:
    row = table.get(op.name, {})
    return next((text for kinds, text in row.items() if dtype.kind in kinds), None)


def _compare_mixed_signs(symbol: str, operands: Sequence[str], dtypes: Sequence[DType]) -> str:
    """int64 with uint64: a negative one is the lesser, and otherwise both fit in uint64."""
    signed = operands[[dtype.kind for dtype in dtypes].index("i")]
    stand_ins = (signed if dtype.kind == "i" else "0" for dtype in dtypes)
    unsigned = (f"{operand}.to(tl.uint64)" for operand in operands)
    between = f" {symbol} "
    return f"tl.where({signed} < 0, {between.join(stand_ins)}, {between.join(unsigned)})"
