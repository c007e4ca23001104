"""Triton functions for the ops that take more than one expression.

This file is never imported: the functions that a kernel names are copied into its source. They
use only Triton's builtins, so the interpreter runs them however Triton was imported.
"""
# mypy: ignore-errors

import triton.language as tl
from triton import jit
from triton.language.extra import cuda, libdevice

OVERLAPS = tl.constexpr(True)  # the compiler sets this for the GPU at hand
COMPILED = tl.constexpr(True)  # rather than interpreted


@jit
def take_turn():
    """In a CUDA graph a kernel starts early, so that its start costs no time, and waits here."""
    if OVERLAPS:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@jit
def opaque(x):
    """A float64 whose origin Triton cannot see: its `tl.dot` aborts on one from a narrower load."""
    if COMPILED:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [x], tl.float64, False, 1)
    else:
        return x


@jit
def quick_exp2(x):
    """One instruction, where `tl.exp2` takes three more to give denormal float32 results."""
    if COMPILED:
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0,$1;", "=f,f", [x], x.dtype, True, 1)
    else:
        return tl.exp2(x)


@jit
def divide(a, b):
    if a.dtype == tl.float32:  # where `/` is approximate
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@jit
def as_base(x):
    """Under a fractional exponent, -0.0 and -inf count as positive."""
    return tl.where((x == 0) | (x == float("-inf")), tl.abs(x), x)


@jit
def signbit(x):
    if x.dtype == tl.float32:
        return x.to(tl.int32, bitcast=True) < 0
    else:
        return x.to(tl.int64, bitcast=True) < 0


@jit
def copysign(x, sign):
    return tl.where(signbit(sign), tl.abs(x) * -1.0, tl.abs(x))


@jit
def like(x, value: tl.constexpr):
    return tl.full([], value, x.dtype)


@jit
def float_maximum(a, b):
    if a.dtype == tl.float32:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where((a > b) | (a != a), a, b)


@jit
def float_minimum(a, b):
    if a.dtype == tl.float32:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where((a < b) | (a != a), a, b)


@jit
def truncated_divide(a, b):
    """C's `/`, with 0 for a divisor of 0 and no overflow for one of -1."""
    if a.dtype.is_int_signed():
        quotient = a // tl.where((b == 0) | (b == -1), like(b, 1), b)
        quotient = tl.where(b == -1, like(a, 0) - a, quotient)
    else:
        quotient = a // tl.where(b == 0, like(b, 1), b)
    return tl.where(b == 0, like(a, 0), quotient)


@jit
def truncated_remainder(a, b):
    return tl.where(b == 0, like(a, 0), a - truncated_divide(a, b) * b)


@jit
def remainder_through_float64(a, b):
    if a.dtype.primitive_bitwidth < 64:  # which is exact
        return truncated_remainder(a, b)
    else:
        rest = libdevice.fmod(a.to(tl.float64), b.to(tl.float64))
        return tl.where(b == 0, like(a, 0), rest.to(a.dtype))


@jit
def floor_divide(a, b):
    rest = truncated_remainder(a, b)
    return truncated_divide(a, b) - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)


@jit
def floor_remainder(a, b):
    rest = truncated_remainder(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@jit
def float_remainder(a, b):
    rest = libdevice.fmod(a, b)
    moved = tl.where((rest < 0) != (b < 0), rest + b, rest)
    return tl.where(rest == 0, copysign(rest, b), moved)


@jit
def float_floor_divide(a, b):
    """The quotient that goes with `float_remainder`."""
    rest = libdevice.fmod(a, b)
    quotient = divide(a - rest, b) - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    whole = tl.floor(quotient)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    plain = divide(a, b)
    return tl.where(b == 0, plain, tl.where(quotient == 0, copysign(quotient, plain), whole))


@jit
def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base = base * base
        exponent = exponent >> 1
    return result


@jit
def is_shift(count):
    return (count >= 0) & (count < count.dtype.primitive_bitwidth)


@jit
def left_shift(a, count):
    return tl.where(is_shift(count), a << count, like(a, 0))


@jit
def right_shift(a, count):
    return tl.where(is_shift(count), a >> count, like(a, 0) - (a < 0).to(a.dtype))


@jit
def bit_count(x):
    wide = x.to(tl.int64)
    if x.dtype.is_int_signed():
        wide = tl.abs(wide)
    return libdevice.popc(wide).to(tl.uint8)


@jit
def logaddexp(a, b):
    apart = float_maximum(a, b) + libdevice.log1p(libdevice.exp(tl.abs(a - b) * -1.0))
    return tl.where(a == b, a + 0.6931471805599453, apart)


@jit
def logaddexp2(a, b):
    rise = libdevice.log1p(libdevice.exp2(tl.abs(a - b) * -1.0)) * 1.4426950408889634
    return tl.where(a == b, a + 1, float_maximum(a, b) + rise)


@jit
def truncate_int32(x):
    """As x86 converts: what does not fit becomes the lowest integer."""
    return tl.where(tl.abs(x) < 2147483648.0, x.to(tl.int32), tl.full([], -(2**31), tl.int32))


@jit
def truncate_int64(x):
    fits = tl.abs(x) < 9223372036854775808.0
    return tl.where(fits, x.to(tl.int64), tl.full([], -(2**63), tl.int64))


@jit
def truncate_uint64(x):
    return tl.where(x > 0, x.to(tl.uint64), truncate_int64(x).to(tl.uint64))


@jit
def is_huge(x):
    """Whether a float is NaN, or too near the limits of int64."""
    return (tl.abs(x) < 9.2e18) == 0


@jit
def leaves_domain(result, a, b):
    """As in `math`: a NaN made of numbers, or an infinity made of finite ones."""
    were_finite = (tl.abs(a) < float("inf")) & (tl.abs(b) < float("inf"))
    is_invalid = (result != result) & (a == a) & (b == b)
    return is_invalid | ((tl.abs(result) == float("inf")) & were_finite)


@jit
def first_of(ahead, a, i, b, j):
    """`(a, i)` or `(b, j)`: a NaN, else `a` if it is `ahead`; in a tie the lesser position."""
    tie = (a == b) | ((a != a) & (b != b))
    first = tl.where(tie, i < j, ahead | (a != a))
    return tl.where(first, a, b), tl.where(first, i, j)


@jit
def arg_maximum(a, i, b, j):
    return first_of(a > b, a, i, b, j)


@jit
def arg_minimum(a, i, b, j):
    return first_of(a < b, a, i, b, j)
