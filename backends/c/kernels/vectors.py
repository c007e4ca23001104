"""The C expression of each elementwise op on vectors.

All vectors of one loop have lanes of one width, that of its widest dtype. A narrower number is held
widened, and is wrapped or rounded to its own dtype after each operation. A bool is a mask.

Rows are as in `elementwise`, with `{t}` for the dtype of the lanes and `{M}` for a mask. An
op without a template is computed lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from framefuse.backends.c.kernels.elementwise import (
    BOOL,
    FLOAT16,
    Row,
    is_multiplied,
    multiplied_power,
    template_for,
)
from framefuse.backends.c.kernels.machine import Machine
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

_CALL = "ff_v{op}_{t}({all})"
_SAME, _AND, _OR, _XOR, _NOT = "{0}", "({0} & {1})", "({0} | {1})", "({0} ^ {1})", "(({M})~{0})"

# Results of these depend on the routine, so a kernel uses the vector one even for a scalar.
_APPROXIMATED = frozenset(
    """
    power exp exp2 expm1 log log2 log10 log1p logaddexp cbrt hypot erf erfc sin cos tan
    arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
    """.split()
)

_INLINED = frozenset(["exp", "log", "tanh", "hypot"])

ROWS: Mapping[str, Row] = {
    **{name: {"f": _CALL} for name in _APPROXIMATED},
    "exp": {"fc": _CALL},
    "log": {"fc": _CALL},
    "add": {"b": _OR, "iuf": "({0} + {1})", "c": _CALL},
    "subtract": {"iuf": "({0} - {1})", "c": _CALL},
    "multiply": {"b": _AND, "iuf": "({0} * {1})", "c": _CALL},
    "divide": {"f": "({0} / {1})", "c": _CALL},
    "floor_divide": {"f": _CALL},
    "remainder": {"f": _CALL},
    "fmod": {"f": _CALL},
    "negative": {"iuf": "(-{0})", "c": _CALL},
    "positive": {"iufc": _SAME},
    "absolute": {"bu": _SAME, "ic": _CALL, "f": "ff_vfabs_{t}({0})"},
    "fabs": {"f": _CALL},
    "sign": {"if": _CALL, "u": "ff_vminimum_{t}({0}, ff_vsplat_{t}(1))"},
    "square": {"iufc": _CALL},
    "cube": {"c": _CALL},
    "reciprocal": {"f": "(1 / {0})"},
    "sqrt": {"fc": _CALL},
    "conjugate": {"iuf": _SAME, "c": _CALL},
    "minimum": {"b": _AND, "e": "ff_vminimum_{t}({1}, {0})", "iuf": _CALL},
    "maximum": {"b": _OR, "e": "ff_vmaximum_{t}({1}, {0})", "iuf": _CALL},
    "fmin": {"b": _AND, "iu": "ff_vminimum_{t}({all})", "f": _CALL},
    "fmax": {"b": _OR, "iu": "ff_vmaximum_{t}({all})", "f": _CALL},
    "clip": {"iuf": _CALL},
    "copysign": {"f": _CALL},
    "heaviside": {"f": _CALL},
    "mantissa": {"f": _CALL},
    "exponent": {"f": _CALL},
    "floor": {"biu": _SAME, "f": _CALL},
    "ceil": {"biu": _SAME, "f": _CALL},
    "trunc": {"biu": _SAME, "f": _CALL},
    "rint": {"f": _CALL},
    "deg2rad": {"f": _CALL},
    "rad2deg": {"f": _CALL},
    "equal": {"b": "(({M})~({0} ^ {1}))", "iufc": _CALL},
    "not_equal": {"b": _XOR, "iufc": _CALL},
    "less": {"b": "(({M})~{0} & {1})", "iuf": _CALL},
    "less_equal": {"b": "(({M})~{0} | {1})", "iuf": _CALL},
    "greater": {"b": "({0} & ({M})~{1})", "iuf": "ff_vless_{t}({1}, {0})"},
    "greater_equal": {"b": "({0} | ({M})~{1})", "iuf": "ff_vless_equal_{t}({1}, {0})"},
    "logical_and": {"biufc": "({truth0} & {truth1})"},
    "logical_or": {"biufc": "({truth0} | {truth1})"},
    "logical_xor": {"biufc": "({truth0} ^ {truth1})"},
    "logical_not": {"biufc": "(({M})~{truth0})"},
    "isnan": {"biu": "(({M}){{0}})", "fc": _CALL},
    "isinf": {"biu": "(({M}){{0}})", "fc": _CALL},
    "isfinite": {"biu": "(({M})~({M}){{0}})", "fc": _CALL},
    "signbit": {"f": _CALL},
    "bitwise_and": {"biu": _AND},
    "bitwise_or": {"biu": _OR},
    "bitwise_xor": {"biu": _XOR},
    "bitwise_count": {"iu": "(({result})ff_vbitwise_count_{t}({0}))"},
    "to_bfloat16": {"f": _CALL},
    "from_bfloat16": {"u": _CALL},
    "invert": {"b": _NOT, "iu": "(~{0})"},
    "left_shift": {"iu": _CALL},
    "right_shift": {"iu": _CALL},
    "where": {"b": "(({0} & {1}) | (({M})~{0} & {2}))", "iufc": _CALL},
    "real": {"biuf": _SAME, "c": "{0}.re"},
    "imag": {"c": "{0}.im"},
    "make_complex": {"f": "(({result}){{{0}, {1}}})"},
}

# Ops whose result always fits its dtype, by the kind of their operands.
_SELECTING = """
    positive sign minimum maximum fmin fmax clip floor ceil trunc where real conjugate
    to_bfloat16 from_bfloat16
"""
_FITTING = {
    "iu": frozenset(f"{_SELECTING} bitwise_and bitwise_or bitwise_xor right_shift".split()),
    "fc": frozenset(
        f"""
        {_SELECTING} negative fabs copysign heaviside rint imag make_complex mantissa exponent
        """.split()
    ),
}
# Rounding these in a lane twice as wide, and again to the dtype, is as good as rounding once.
_ROUNDED_ONCE = frozenset("add subtract multiply divide sqrt square reciprocal absolute".split())
DIVISIONS = frozenset(["floor_divide", "remainder", "fmod"])
_SMALL_HALVES = frozenset(range(-32, 33)) - {0, 1}  # twice the exponents that are multiplied out
_SHIFTS = {"left_shift": "<<", "right_shift": ">>"}


def is_approximated(op: Op, dtype: DType) -> bool:
    if dtype.kind == "c":
        return op.name in ("exp", "log", "sqrt", "absolute")
    return dtype.kind == "f" and op.name in _APPROXIMATED


def narrowest_lane(dtype: DType) -> int:
    return 4 if dtype == FLOAT16 else component(dtype).itemsize


@attrs.frozen
class Vectors:
    """The vectors of a machine whose lanes are `width` bytes wide.

    compact: functions are called rather than inlined, which is slower to run but quick to compile.
    """

    machine: Machine
    width: int
    compact: bool = False

    @property
    def count(self) -> int:
        return self.machine.vector_bytes // self.width

    @property
    def signed(self) -> str:
        """The suffix of the library's functions on masks."""
        return f"i{8 * self.width}"

    def held(self, dtype: DType) -> DType:
        """The dtype of the lanes that hold this one."""
        if dtype.kind in "fc":
            return np.dtype(f"f{self.width}" if dtype.kind == "f" else f"c{2 * self.width}")
        unsigned = dtype.kind == "u" and dtype.itemsize == self.width
        return np.dtype(f"{'u' if unsigned else 'i'}{self.width}")

    def c_type(self, dtype: DType) -> str:
        return f"ff_mask_{self.signed}" if dtype == BOOL else f"ff_vector_{self.suffix(dtype)}"

    def suffix(self, dtype: DType) -> str:
        return suffix(self.held(dtype))

    def to_lane(self, scalar: str, dtype: DType) -> str:
        if dtype == FLOAT16:
            return f"ff_widen_f16({scalar})"
        widened = dtype.kind == "c" and self.held(dtype) != dtype
        return f"ff_convert_c128({scalar})" if widened else scalar

    def splat(self, scalar: str, dtype: DType) -> str:
        if dtype == BOOL:
            return f"ff_vmask_{self.signed}({scalar})"
        text = f"ff_vsplat_{self.suffix(dtype)}({self.to_lane(scalar, dtype)})"
        if not isinstance(scalar, Literal):
            return text
        literal = Literal(text)
        literal.value = scalar.value
        return literal

    def extract(self, vector: str, dtype: DType, lane: object) -> str:
        if dtype == BOOL:
            return f"(ff_vbits_{self.signed}({vector}) >> {lane} & 1)"
        if dtype.kind == "c":
            return f"(({c_type(dtype)}){{{vector}.re[{lane}], {vector}.im[{lane}]}})"
        if dtype == FLOAT16:
            return f"ff_narrow_f32({vector}[{lane}])"
        return f"(({c_type(dtype)}){vector}[{lane}])"

    def any(self, mask: str) -> str:
        return f"ff_vany_{self.signed}({mask})"

    def expression(
        self, op: Op, operands: Sequence[str], dtypes: Sequence[DType], result: DType
    ) -> str | None:
        """`op` of vectors that are named or literal, if there is a template for it."""
        dtype = dtypes[-1]
        if op is ops.CAST:
            return self.cast(operands[0], dtype, result)
        if {each.kind for each in dtypes} == {"i", "u"}:
            return None
        needs_fma = is_approximated(op, dtype) or (op.name in DIVISIONS and dtype.kind == "f")
        if needs_fma and not self.machine.has_fma:
            return None
        fits = result == BOOL or op.name in _FITTING["fc" if dtype.kind in "fc" else "iu"]
        rounds_once = dtype.kind == "f" and op.name in _ROUNDED_ONCE
        if dtype.kind in "fc" and narrowest_lane(dtype) < self.width and not (fits or rounds_once):
            return self._in_single_precision(op, operands, dtype, result)
        if op.borrowed:
            return self._borrowed(op, operands, dtype)
        text = self._special_case(op, operands, dtype) or self._fill(
            op.name, operands, dtype, result
        )
        return text if text is None or fits else self.fit(text, result)

    def _borrowed(self, op: Op, operands: Sequence[str], dtype: DType) -> str | None:
        t, count = suffix(dtype), len(operands)
        table = f"({self.c_type(dtype)}[{count} + 1]){{{', '.join(operands)}}}"
        return f"ff_vborrow_{t}(&ff_{op}_{t}, {count}, {table})" if dtype.kind == "f" else None

    def _in_single_precision(
        self, op: Op, operands: Sequence[str], dtype: DType, result: DType
    ) -> str | None:
        single = attrs.evolve(self, width=4)
        narrowed = [
            single.splat(constant(operand.value, dtype), dtype)
            if isinstance(operand, Literal)
            else f"ff_vnarrow_{self.suffix(dtype)}({operand})"
            for operand in operands
        ]
        text = single.expression(op, narrowed, [dtype] * len(operands), result)
        return text and f"ff_vwiden_{self.suffix(result)}({text})"

    def _special_case(self, op: Op, operands: Sequence[str], dtype: DType) -> str | None:
        """What is cheaper because an operand is a constant."""
        first, last = operands[0], operands[-1]
        if not isinstance(last, Literal):
            if op.name == "power" and dtype.kind == "f" and isinstance(first, Literal):
                return self._exponential(float(first.value), last, dtype)
            return None
        if op.name == "power" and is_multiplied(last, dtype):
            return multiplied_power(
                first, last, dtype, lambda name, *parts: str(self._fill(name, parts, dtype, dtype))
            )
        if op.name == "power" and dtype.kind == "f" and 2 * float(last.value) in _SMALL_HALVES:
            return f"ff_vsmall_power_{self.suffix(dtype)}({first}, {int(2 * last.value)})"
        if dtype.kind not in "iu":
            return None
        value = int(last.value)
        if op.name in _SHIFTS and 0 <= value < 8 * dtype.itemsize:
            return f"({first} {_SHIFTS[op.name]} {value})"
        if op.name in ("floor_divide", "remainder") and value > 0 and value.bit_count() == 1:
            shifted = f"({first} >> {value.bit_length() - 1})"
            return shifted if op.name == "floor_divide" else f"({first} & ({last} - 1))"
        return None

    def _exponential(self, base: float, exponent: str, dtype: DType) -> str | None:
        if not 0 < base < math.inf or base == 1:
            return None
        import decimal  # seldom needed, and slow to load

        context = decimal.Context(prec=40)
        logarithm = context.ln(decimal.Decimal.from_float(base))
        high = float(logarithm)
        low = float(context.subtract(logarithm, decimal.Decimal.from_float(high)))
        return f"ff_vpower_of_{self.suffix(dtype)}({base!r}, {high!r}, {low!r}, {exponent})"

    def _fill(self, name: str, operands: Sequence[str], dtype: DType, result: DType) -> str | None:
        row = ROWS.get(name, {})
        template = template_for(row, dtype)
        if template is None and dtype == FLOAT16:
            template = template_for(row, self.held(dtype))
        if template is None:
            return None
        truths = [self.cast(operand, dtype, BOOL) for operand in operands if "{truth" in template]
        return template.format(
            *operands,
            op=f"called_{name}"
            if self.compact and name in _INLINED and dtype.kind == "f"
            else name,
            all=", ".join(operands),
            t=self.suffix(dtype),
            M=self.c_type(BOOL),
            result=self.c_type(result),
            **{f"truth{position}": truth for position, truth in enumerate(truths)},
        )

    def fit(self, vector: str, dtype: DType) -> str:
        """Wrap or round lanes to the dtype that they hold."""
        spare = 8 * (self.width - component(dtype).itemsize)
        if spare <= 0:
            return vector
        if dtype.kind in "fc":
            return f"ff_vround_{suffix(dtype)}_{self.suffix(dtype)}({vector})"
        if dtype.kind == "u":
            return f"({vector} & {np.iinfo(dtype).max})"
        return f"({vector} << {spare} >> {spare})"

    def cast(self, vector: str, source: DType, target: DType) -> str | None:
        if source == target:
            return vector
        t, whole = self.suffix(target), self.c_type(target)
        if target == BOOL:
            return f"ff_vnot_equal_{self.suffix(source)}({vector}, ({self.c_type(source)}){{0}})"
        if source.kind == "c" and target.kind != "c":
            return self.cast(f"{vector}.re", component(source), target)
        if target.kind == "c" and source.kind != "c":
            real = self.cast(vector, source, component(target))
            return real and f"(({whole}){{{real}}})"
        if source == BOOL:
            return f"ff_vwhere_{t}({vector}, ff_vsplat_{t}(1), ff_vsplat_{t}(0))"
        if source.kind in "iu" and target.kind == "f":
            if source.itemsize == 8 and narrowest_lane(target) < self.width:
                vector = f"ff_vround_to_odd_{self.suffix(source)}({vector})"
            if self.width < 8:  # even an int64 is in such a lane, if it is known to fit
                vector = f"__builtin_convertvector({vector}, {whole})"
            elif source.itemsize < 8:
                vector = f"ff_vfrom_small_{t}({vector})"
            else:
                vector = f"ff_vto_double_{self.suffix(source)}({vector})"
        elif source.kind == "f" and target.kind in "iu":
            if target.itemsize < 4 or target == np.int32:
                vector = f"ff_vtruncate_32_{self.suffix(source)}({vector})"
                return vector if target == np.int32 else self.fit(vector, target)
            if target.kind == "u" and target.itemsize == self.width:
                return None
            vector = f"(({whole})ff_vtruncate_64_{self.suffix(source)}({vector}))"
        elif target.kind in "iu":
            vector = f"(({whole}){vector})"
        return vector if np.can_cast(source, target) else self.fit(vector, target)
