"""CuPy's arrays, used in place: on its current device and stream, with its allocator."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import cupy

from framefuse.runtime import _cuda
from framefuse.runtime.cuda.driver import Device

ARRAY = cupy.ndarray

_memory_address = operator.attrgetter("ptr")
_array_address = operator.attrgetter("data.ptr")


def current_device_index() -> int:
    return cupy.cuda.runtime.getDevice()


def queue_factory(gpu: Device, replays: _cuda.Replays | None) -> Callable[[], _cuda.Queue | None]:
    """A function that opens the queue for one call, or gives None if another device is current."""
    index, context, allocate = gpu.index, gpu.context, cupy.cuda.alloc
    current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

    def open_queue() -> _cuda.Queue | None:
        if current_device() != index:
            return None
        stream = current_stream(index).ptr
        return _cuda.Queue(context, stream, allocate, _memory_address, _array_address, replays)

    return open_queue


def box(buffer: _cuda.Buffer, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    """The array for a buffer, the same object each time. Strides count bytes."""
    if buffer.array is None:
        memory, offset = buffer.share()
        pointer = memory.data if type(memory) is ARRAY else memory
        buffer.array = ARRAY(shape, dtype, pointer + offset if offset else pointer, strides)
    return buffer.array
