"""What the rules for every kind of number share. An operand is a value or a constant."""

from __future__ import annotations

from typing import Any, TypeAlias

from framefuse.graph import ops
from framefuse.graph.builder import Builder, WouldRaise
from framefuse.graph.ir import Value
from framefuse.graph.types import BOOL

Operand: TypeAlias = Any


class NotLowered(Exception):
    """No primitives do this, so Python makes the call from within the graph."""


def class_of(operand: Operand) -> type:
    return operand.type.cls if isinstance(operand, Value) else type(operand)


def require_nonzero(builder: Builder, divisor: Operand) -> None:
    """For a float or a complex number."""
    if isinstance(divisor, Value):
        zero = class_of(divisor)()
        builder.emit(ops.CHECK, builder.emit(ops.OPS["not_equal"], divisor, zero, type=BOOL))
    elif not divisor:
        raise WouldRaise("division by zero")
