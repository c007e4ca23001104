"""Copies of arrays that keep their strides, their alignment and the way that they overlap."""

from __future__ import annotations

import copy
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

_ALIGNMENT = 64


def is_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return cupy is not None and type(value) is cupy.ndarray


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@attrs.define
class Span:
    """A stretch of memory, and the arrays that lie in it."""

    start: int
    end: int
    arrays: list[Any]

    @property
    def on_host(self) -> bool:
        return type(self.arrays[0]) is np.ndarray

    def offset(self, array: Any) -> int:
        return _address(array) - self.start

    def read(self) -> bytes:
        if self.on_host:
            return ctypes.string_at(self.start, self.end - self.start)
        first = self.arrays[0]
        pointer = first.data + -self.offset(first)
        return type(first)(self.end - self.start, np.uint8, pointer).tobytes()


def spans(values: Sequence[Any]) -> list[Span]:
    """The arrays among `values`, grouped where their extents overlap."""
    arrays = {id(value): value for value in values if is_array(value)}
    merged: list[Span] = []
    for span in sorted(map(_extent, arrays.values()), key=lambda s: (s.on_host, s.start)):
        if merged and merged[-1].on_host == span.on_host and span.start < merged[-1].end:
            merged[-1].end = max(merged[-1].end, span.end)
            merged[-1].arrays += span.arrays
        else:
            merged.append(span)
    return merged


def copy_arrays(values: Sequence[Any]) -> tuple[Any, ...]:
    """The same values, with a copy in place of each array."""
    copies: dict[int, Any] = {}
    for span in spans(values):
        copies.update(zip(map(id, span.arrays), _copy(span)))
    if tensors := {id(value): value for value in values if is_tensor(value)}:
        detached = copy.deepcopy([tensor.detach() for tensor in tensors.values()])  # views stay so
        for (key, tensor), duplicate in zip(tensors.items(), detached):
            copies[key] = duplicate.requires_grad_(tensor.requires_grad)
    return tuple(copies.get(id(value), value) for value in values)


def _copy(span: Span) -> list[Any]:
    size = span.end - span.start
    content = np.frombuffer(span.read(), np.uint8)
    memory = (np if span.on_host else sys.modules["cupy"]).empty(size + _ALIGNMENT, np.uint8)
    shift = (span.start - _address(memory)) % _ALIGNMENT
    memory[shift : shift + size] = content if span.on_host else sys.modules["cupy"].array(content)
    copies = []
    for array in span.arrays:
        offset = shift + span.offset(array)
        if span.on_host:
            duplicate = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
            duplicate.flags.writeable = array.flags.writeable
        else:
            duplicate = type(array)(array.shape, array.dtype, memory.data + offset, array.strides)
        copies.append(duplicate)
    return copies


def _address(array: Any) -> int:
    return array.ctypes.data if type(array) is np.ndarray else array.data.ptr


def _extent(array: Any) -> Span:
    start = end = _address(array)
    if array.size:
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
        start += sum(reach for reach in reaches if reach < 0)
        end += sum(reach for reach in reaches if reach > 0) + array.itemsize
    return Span(start, end, [array])
