"""What shortcuts ask about a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from framefuse.graph.ir import Value
from framefuse.graph.types import ScalarType, scalar_type_of

Shortcut: TypeAlias = AbstractContextManager[None]  # within it, the call's results are defined
REQUIRED = object()


def scalar_type(operand: Any) -> ScalarType | None:
    kind = operand.type if isinstance(operand, Value) else scalar_type_of(operand)
    return kind if isinstance(kind, ScalarType) else None


def is_real(operand: Any) -> bool:
    kind = scalar_type(operand)
    return kind is not None and kind.dtype.char in "?bhilqBHILQfd"


def is_index(operand: Any) -> bool:
    """An integer that an `int64_t` holds."""
    kind = scalar_type(operand)
    return kind is not None and kind.dtype.char in "bhilqBHI"


def bind(
    defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments by name, unless one is missing or is not among `defaults`."""
    given = dict(zip(defaults, args, strict=False))
    if len(given) < len(args) or any(name in given or name not in defaults for name in kwargs):
        return None
    bound = {**defaults, **given, **kwargs}
    return None if any(value is REQUIRED for value in bound.values()) else bound
