"""What is known of arrays, and of tuples with arrays, that are read back from an open container."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from framefuse.graph import sizes
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType, ScalarType, contiguous_strides


@attrs.frozen
class Ragged:
    """Arrays whose lengths, where None, differ from item to item. So do strides, unless dense."""

    dtype: np.dtype[Any]
    shape: tuple[Size | None, ...]
    is_dense: bool
    library: str
    device: str
    writeable: bool


@attrs.frozen
class Row:
    """Tuples of arrays and numbers. The form is that of their `Tuple`."""

    fields: tuple[ArrayType | Ragged | ScalarType, ...]
    form: Any = None


def of_array(kind: ArrayType) -> ArrayType | Ragged:
    """Sizes that the data decides may differ from item to item."""
    return kind if None not in map(sizes.hint, kind.shape + kind.strides) else _ragged(kind)


def _ragged(kind: ArrayType | Ragged) -> Ragged:
    if isinstance(kind, Ragged):
        return kind
    shape = tuple(None if sizes.hint(length) is None else length for length in kind.shape)
    is_dense = kind.strides == contiguous_strides(kind.shape)
    return Ragged(kind.dtype, shape, is_dense, kind.library, kind.device, kind.writeable)


def union(a: Any, b: Any) -> Any:
    """What holds of the items of both kinds, or None."""
    if a == b:
        return a
    if isinstance(a, Row) and isinstance(b, Row) and len(a.fields) == len(b.fields):
        fields = tuple(map(union, a.fields, b.fields))
        return Row(fields, a.form) if all(fields) and a.form is b.form else None
    if not {type(a), type(b)} <= {ArrayType, Ragged}:
        return None
    a, b = _ragged(a), _ragged(b)
    if len(a.shape) != len(b.shape) or attrs.evolve(a, shape=b.shape, is_dense=b.is_dense) != b:
        return None
    shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
    return attrs.evolve(a, shape=shape, is_dense=a.is_dense and b.is_dense)


def one_of(kind: Any) -> Any:
    """The types of one item, with new symbols for what it does not share with the others."""
    if isinstance(kind, Row):
        return tuple(map(one_of, kind.fields))
    if not isinstance(kind, Ragged):
        return kind
    shape = tuple(Symbol(lower=0) if length is None else length for length in kind.shape)
    strides = contiguous_strides(shape) if kind.is_dense else tuple(Symbol() for _ in shape)
    return ArrayType(kind.dtype, shape, strides, kind.library, kind.device, kind.writeable)
