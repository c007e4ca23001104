"""PyTorch's CUDA tensors, used in place: on its current device and stream, with its allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from framefuse.runtime import _cuda
from framefuse.runtime.cuda.driver import Device

ARRAY = torch.Tensor

current_device_index = torch.cuda.current_device


def queue_factory(gpu: Device, replays: _cuda.Replays | None) -> Callable[[], _cuda.Queue | None]:
    """A function that opens the queue for one call, or gives None if another device is current."""
    index, context, address = gpu.index, gpu.context, ARRAY.data_ptr
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", index))
    # The public spellings of these two take several microseconds.
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def open_queue() -> _cuda.Queue | None:
        if current_device() != index:
            return None
        return _cuda.Queue(context, current_stream(index), allocate, address, address, replays)

    return open_queue


def box(buffer: _cuda.Buffer, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    """The tensor for a buffer, the same object each time. Strides count bytes."""
    if buffer.array is None:
        memory, offset = buffer.share()
        start = (memory.storage_offset() * memory.element_size() + offset) // dtype.itemsize
        steps = [stride // dtype.itemsize for stride in strides or ()]
        tensor = torch.empty(0, dtype=getattr(torch, dtype.name), device=memory.device)
        buffer.array = tensor.set_(memory.untyped_storage(), start, shape, steps)
    return buffer.array
