"""Strings and bytes from outside that are data: long, or different on each call.

Their lengths and items are read from an array of their codes, so loops over them are native and
other texts fit the same graph.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import WouldRaise
from framefuse.graph.types import INT, ScalarType
from framefuse.runtime.sources import Applied
from framefuse.tracer.context import Context
from framefuse.tracer.models import numeric
from framefuse.tracer.signals import LeaveToRaise
from framefuse.tracer.variables import Character, Const, Data, Text, Unread, Variable

_LONG = 64


def _encode(text: str | bytes) -> Any:
    if isinstance(text, bytes):
        return np.frombuffer(text, np.uint8).copy()
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).copy()


def read(cx: Context, text: Variable) -> Text | None:
    if not isinstance(text, Unread) or cx.inputs.read_already(text.source) is not None:
        return None
    example = cx.inputs.example(text.source)
    if type(example) not in (str, bytes):
        return None
    if len(example) <= _LONG and not cx.inputs.shapes.text_varies(text.source, example):
        return None
    if not cx.may_try("reading a text at run time"):
        return None
    cls = cx.class_of(text)
    return Text((text, cx.inputs.read(Applied(_encode, text.source, label=str(text.source)))), cls)


def length(cx: Context, text: Text) -> Variable:
    return numeric.apply(cx, len, text.parts[1])


def is_position(cx: Context, index: Variable) -> bool:
    return cx.class_of(index) is int or issubclass(cx.class_of(index), np.integer)


def item(cx: Context, text: Text, index: Variable) -> Variable:
    codes, position = text.parts[1], numeric.to_python(cx, index, integral=True)
    assert isinstance(codes, Data) and isinstance(position, Const | Data)
    builder, place, length = cx.builder, cx.size_of(position), codes.value.type.size
    is_bytes = text.form is bytes

    def expand() -> Any:
        builder.require(sizes.at_most(-length, place))
        builder.require(sizes.less(place, length))
        element = ScalarType(codes.value.type.dtype.type)
        wrapped = sizes.wrap(place, length)
        loaded = builder.emit(ops.LOAD, codes.value, type=element, index=(wrapped,))
        return builder.emit(ops.CAST, loaded, type=INT)

    try:
        code = Data(builder.call(_code_at, (codes.value, position.value, is_bytes), {}, expand))
    except WouldRaise:
        raise LeaveToRaise from None
    return code if is_bytes else Character((code,))


def _code_at(codes: Any, index: int, is_bytes: bool) -> int:
    if not -len(codes) <= index < len(codes):
        raise IndexError("index out of range" if is_bytes else "string index out of range")
    return int(codes[index])


def code_of(character: Variable) -> Variable | None:
    """For one character, resolved."""
    if isinstance(character, Const) and type(character.value) is str and len(character.value) == 1:
        return Const(ord(character.value))
    return character.parts[0] if isinstance(character, Character) else None
