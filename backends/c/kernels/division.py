"""Quotients and remainders of integer vectors, which no instruction set has.

`in_lane` gives the scalar operation, for the cases that the quick ways do not cover.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from framefuse.backends.c.kernels.spelling import DType, Literal
from framefuse.backends.c.kernels.writer import Code
from framefuse.graph.ops import Op

if TYPE_CHECKING:
    from framefuse.backends.c.kernels.scope import Scope


def by_number(
    scope: Scope, op: Op, dividend: str, divisor: str, dtype: DType, in_lane: Callable[[Scope], str]
) -> Code:
    """A multiplication, if the divisor is positive."""
    vectors, writer = scope.vectors, scope.writer
    if isinstance(divisor, Literal) and divisor.value <= 0:
        return scope.by_lane(dtype, in_lane)
    unsigned = f"u{8 * vectors.width}"
    divider = writer.let(f"ff_divider_{unsigned}", f"ff_make_divider_{unsigned}({divisor})")
    quotient = f"ff_vquotient_{vectors.suffix(dtype)}({dividend}, {divider})"
    result = scope.let(_outcome(op, quotient, dividend, vectors.splat(divisor, dtype)), dtype, True)
    if not isinstance(divisor, Literal):
        with writer.block(f"if (FF_RARELY({divisor} <= 0))"):
            writer.line(f"{result.text} = {scope.child().by_lane(dtype, in_lane).text};")
    return result


def by_vector(
    scope: Scope, op: Op, dividend: str, divisor: str, dtype: DType, in_lane: Callable[[Scope], str]
) -> Code:
    """A division of floats, if they hold the numbers exactly and the divisors are positive."""
    vectors, writer = scope.vectors, scope.writer
    real, signed = f"f{8 * vectors.width}", f"(ff_vector_{vectors.signed})"
    operands = f"{signed}{dividend}, {signed}{divisor}"
    result = writer.let(vectors.c_type(dtype), "{0}")
    with writer.block(f"if (ff_vdivides_as_{real}({operands}, {int(dtype.kind == 'i')}))"):
        quotient = f"({vectors.c_type(dtype)})ff_vquotient_as_{real}({operands})"
        writer.line(f"{result} = {_outcome(op, quotient, dividend, divisor)};")
    with writer.block("else"):
        writer.line(f"{result} = {scope.child().by_lane(dtype, in_lane).text};")
    return Code(result, True)


def _outcome(op: Op, quotient: str, dividend: str, divisor: str) -> str:
    return f"{dividend} - {quotient} * {divisor}" if op.name == "remainder" else quotient
