"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from framefuse.graph import ops
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy.broadcasting import elementwise, stretch
from framefuse.tracer.dialects.numpy.terms import BOOL, Term
from framefuse.tracer.dialects.torch.registry import Scope, expands, is_constant, is_number
from framefuse.tracer.dialects.torch.tensors import HALVES, numpy_dtype

# By torch's names, the primitives that compute in the dtype of the result.
_PRIMITIVES = {
    **{
        name: name
        for name in """
        sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc floor ceil
        trunc reciprocal maximum minimum logical_and logical_or logical_xor logical_not
        """.split()
    },
    "abs absolute": "absolute",
    "neg negative": "negative",
    "mul multiply": "multiply",
    "truediv true_divide": "divide",
    "round": "rint",
    "atan arctan": "arctan",
    "and bitwise_and": "bitwise_and",
    "or bitwise_or": "bitwise_or",
    "xor bitwise_xor": "bitwise_xor",
    "invert bitwise_not": "invert",
}
_COMPARISONS = {
    "eq": "equal",
    "ne not_equal": "not_equal",
    "lt less": "less",
    "le less_equal": "less_equal",
    "gt greater": "greater",
    "ge greater_equal": "greater_equal",
}


def _primitive(name: str, xp: Scope, *operands: Any) -> Term:
    if name in ("floor", "ceil", "trunc", "rint"):
        xp.refuse_gradient()  # torch gives zeros, where the primitives give none
    return xp.apply(name, *operands)


def _compare(name: str, xp: Scope, a: Any, b: Any) -> Term:
    common = xp.promoted(a, b)
    if common in HALVES:  # the other operand is rounded to it first
        a, b = (_rounded(x, common) for x in (a, b))
    operands = (xp.operand(x, numpy_dtype(common)) for x in (a, b))
    return elementwise(ops.OPS[name], BOOL, *operands)


def _rounded(x: Any, half: torch.dtype) -> Any:
    if not isinstance(x, Term):
        return torch.tensor(x, dtype=half).item()
    if getattr(x.operand.type, "element", None) is not half:
        raise NoRule("an operand is rounded to half precision")
    return x


def _classify(name: str, xp: Scope, x: Term) -> Term:
    return elementwise(ops.OPS[name], BOOL, x)


for _names, _name in _PRIMITIVES.items():
    expands(_names)(functools.partial(_primitive, _name))
for _names, _name in _COMPARISONS.items():
    expands(_names)(functools.partial(_compare, _name))
for _name in ("isnan", "isinf", "isfinite"):
    expands(_name)(functools.partial(_classify, _name))


# Arithmetic


def _scaled(xp: Scope, x: Any, factor: Any) -> Any:
    return x if is_constant(factor, 1) else xp.apply("multiply", x, factor)


@expands("add")
def add(xp: Scope, input: Any, other: Any, *, alpha: Any = 1) -> Term:
    return xp.apply("add", input, _scaled(xp, other, alpha))


@expands("sub subtract")
def subtract(xp: Scope, input: Any, other: Any, *, alpha: Any = 1) -> Term:
    return xp.apply("subtract", input, _scaled(xp, other, alpha))


@expands("div divide")
def divide(xp: Scope, input: Any, other: Any, *, rounding_mode: Any = None) -> Term:
    if rounding_mode is not None:
        raise NoRule("a rounded quotient")
    return xp.apply("divide", input, other)


@expands("addcmul")
def add_product(xp: Scope, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Term:
    return xp.apply("add", input, xp.apply("multiply", _scaled(xp, tensor1, value), tensor2))


@expands("addcdiv")
def add_quotient(xp: Scope, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Term:
    return xp.apply("add", input, xp.apply("divide", _scaled(xp, tensor1, value), tensor2))


@expands("lerp")
def interpolate(xp: Scope, input: Any, end: Any, weight: Any) -> Term:
    start, end, weight = map(xp.operand, (input, end, weight))
    is_near = abs(weight) < 0.5  # it starts from the nearer end, so both are met exactly
    return xp.pick(is_near, start, end) + xp.pick(is_near, weight, weight - 1) * (end - start)


expands("square")(lambda xp, x: xp.apply("multiply", x, x))
expands("rsqrt")(lambda xp, x: 1 / xp.apply("sqrt", x))

_POWERS: dict[Any, Any] = {
    1: lambda xp, x: x,
    2: lambda xp, x: x * x,
    3: lambda xp, x: x * x * x,
    0.5: lambda xp, x: xp.apply("sqrt", x),
    -0.5: lambda xp, x: 1 / xp.apply("sqrt", x),
    -1: lambda xp, x: 1 / x,
    -2: lambda xp, x: 1 / (x * x),
}


@expands("pow")
def power(xp: Scope, input: Any, exponent: Any) -> Term:
    if not isinstance(exponent, Term) and exponent in _POWERS:
        return _POWERS[exponent](xp, xp.operand(input))
    if xp.result_dtype.kind != "f":
        raise NoRule("an integer power")
    xp.refuse_gradient()  # torch has its own at a base or an exponent of zero
    return xp.apply("power", input, exponent)


# Choices


@expands("torch.where")
def where(xp: Scope, condition: Term, input: Any, other: Any) -> Term:
    return xp.pick(condition, input, other)


expands("Tensor.where")(lambda xp, x, condition, other: xp.pick(condition, x, other))
expands("masked_fill")(lambda xp, x, mask, value: xp.pick(mask, xp.checked(value), x))


@expands("clamp clip")
def clamp(xp: Scope, input: Any, min: Any = None, max: Any = None) -> Term:
    x = xp.operand(input)
    for bound, beyond in ((min, Term.__lt__), (max, Term.__gt__)):
        if bound is not None:
            if isinstance(bound, Term) and bound.is_array:
                xp.refuse_gradient()
            limit = xp.checked(bound)
            x = xp.pick(beyond(x, limit) | xp.isnan(limit), limit, x)
    return x


expands("clamp_min")(lambda xp, x, min: clamp(xp, x, min))
expands("clamp_max")(lambda xp, x, max: clamp(xp, x, None, max))


# Activations


@expands("relu")
def relu(xp: Scope, input: Term, inplace: bool = False) -> Term:
    return xp.pick(input <= 0, 0, input)


@expands("leaky_relu")
def leaky_relu(xp: Scope, input: Term, negative_slope: Any = 0.01, inplace: bool = False) -> Term:
    return xp.pick(input > 0, input, xp.apply("multiply", input, negative_slope))


@expands("hardtanh")
def hardtanh(
    xp: Scope, input: Term, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False
) -> Term:
    low, high = xp.operand(min_val), xp.operand(max_val)
    if (is_number(min_val) or is_number(max_val)) and xp.device == "cpu":
        xp.assume(low <= high)
    return xp.pick(input <= low, low, xp.pick(input >= high, high, input))


expands("relu6")(lambda xp, input, inplace=False: hardtanh(xp, input, 0, 6))


@expands("sigmoid")
def sigmoid(xp: Scope, input: Term) -> Term:
    x = xp.operand(input)
    if not xp.expected[0].requires_grad:
        return 1 / (1 + xp.apply("exp", -x))
    is_negative = x < 0
    small = xp.apply("exp", xp.pick(is_negative, x, -x))
    return xp.pick(is_negative, small, 1) / (1 + small)


expands("silu")(lambda xp, input, inplace=False: input * sigmoid(xp, input))


@expands("gelu")
def gelu(xp: Scope, input: Term, approximate: str = "none") -> Term:
    if approximate == "none":
        step = xp.apply("erf", input * math.sqrt(0.5))
    else:
        cubic = input + 0.044715 * (input * input * input)
        step = xp.apply("tanh", math.sqrt(2 / math.pi) * cubic)
    return 0.5 * input * (1 + step)


@expands("softplus")
def softplus(xp: Scope, input: Term, beta: Any = 1, threshold: Any = 20) -> Term:
    scaled = _scaled(xp, input, beta)
    is_linear = scaled > xp.operand(threshold)
    curved = xp.apply("log1p", xp.apply("exp", xp.pick(is_linear, 0, scaled)))
    return xp.pick(is_linear, input, curved / xp.operand(beta))


@expands("functional.elu")
def elu(xp: Scope, input: Term, alpha: Any = 1.0, inplace: bool = False) -> Term:
    is_linear = input > 0
    curved = xp.apply("expm1", xp.pick(is_linear, 0, input))
    return xp.pick(is_linear, input, _scaled(xp, curved, alpha))


expands("mish")(lambda xp, input, inplace=False: input * xp.apply("tanh", softplus(xp, input)))


# Copies. The trial gave their dtype and layout.


@expands("to type type_as clone contiguous float double half bfloat16 long int bool")
def convert(xp: Scope, input: Term, *_: Any, **options: Any) -> Term:
    if options.get("non_blocking"):
        raise NoRule("a transfer")
    return input


def _filled(xp: Scope, shape: Any, value: Any) -> Term:
    return stretch(xp.checked(value), shape)


@expands("full_like fill")
def full_like(xp: Scope, input: Term, fill_value: Any, **_: Any) -> Term:
    return _filled(xp, input.shape, fill_value)


expands("zeros_like zero")(lambda xp, input, **_: _filled(xp, input.shape, 0))
expands("ones_like")(lambda xp, input, **_: _filled(xp, input.shape, 1))
expands("copy")(lambda xp, target, src: _filled(xp, target.shape, src))


@expands("arange")
def arange(xp: Scope, *bounds: Any, **_: Any) -> Term:
    return xp.arange(*map(xp.integer, bounds))


expands("tril")(lambda xp, input, diagonal=0: xp.tril(input, diagonal))
expands("triu")(lambda xp, input, diagonal=0: xp.triu(input, diagonal))
