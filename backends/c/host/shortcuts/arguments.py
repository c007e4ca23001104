"""What shortcuts ask about a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from framefuse.backends.c.host.writer import Writer
from framefuse.graph.ir import Value
from framefuse.graph.python_ops import WORD
from framefuse.graph.types import ArrayType, ScalarType, scalar_type_of

Shortcut: TypeAlias = AbstractContextManager[None]  # within it, the call's results are defined
REQUIRED = object()
REAL_DTYPES = "?bhilqBHILQfd"


def scalar_type(operand: Any) -> ScalarType | None:
    kind = operand.type if isinstance(operand, Value) else scalar_type_of(operand)
    return kind if isinstance(kind, ScalarType) else None


def is_real(operand: Any) -> bool:
    kind = scalar_type(operand)
    return kind is not None and kind != WORD and kind.dtype.char in REAL_DTYPES


def is_index(operand: Any) -> bool:
    """An integer that an `int64_t` holds."""
    kind = scalar_type(operand)
    return kind is not None and kind.dtype.char in "bhilqBHI"


def is_array(operand: Any, dtypes: str, *ranks: int) -> bool:
    kind = getattr(operand, "type", None)
    return isinstance(kind, ArrayType) and kind.dtype.char in dtypes and kind.ndim in ranks


def vector(out: Writer, array: Value) -> str:
    """Its pointer, stride and length."""
    return ", ".join([out.name(array), *map(out.size, (*array.type.strides, *array.type.shape))])


def bind(
    defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments by name, unless one is missing or is not among `defaults`."""
    given = dict(zip(defaults, args, strict=False))
    if len(given) < len(args) or any(name in given or name not in defaults for name in kwargs):
        return None
    bound = {**defaults, **given, **kwargs}
    return None if any(value is REQUIRED for value in bound.values()) else bound
