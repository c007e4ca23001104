"""NumPy's arrays on a GPU: copied over when a kernel needs them, and back before anyone looks.

An array that a graph makes stays on the device until the user's code gets it. Other memory is
mirrored by address range, so arrays that overlap on the host overlap on the device too.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.lib.array_utils import byte_bounds

from framefuse.runtime import _cuda
from framefuse.runtime.cuda.driver import Device, plain_queue

ARRAY = np.ndarray

_ALIGNMENT = 16  # a mirror keeps each address modulo this, which kernels may rely on


@attrs.define(eq=False)
class _Root:
    """Either `host`, an array that the user's code can reach, or `size` bytes on the device."""

    host: Any = None
    device: Any = None
    size: int = 0
    queue: Any = None


@attrs.define(eq=False)
class HostBuffer:
    """Like the native `Buffer`: `offset` bytes past the first element of a root."""

    root: _Root
    offset: int = 0
    array: Any = None
    is_view: bool = False

    def view(self, offset: int) -> HostBuffer:
        return HostBuffer(self.root, self.offset + offset, is_view=True)


@attrs.define(eq=False)
class _Mirror:
    """The device's copy of the host addresses from `start` to `end`."""

    start: int
    end: int
    device: Any
    roots: dict[_Root, bool]  # kept alive, and whether a kernel has written to it


@attrs.frozen
class CopyingKernel:
    kernel: Any
    writes: tuple[int, ...]  # positions among the arguments


class CopyingQueue:
    """The native queue's interface for `HostBuffer`s, on top of a queue for device memory."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._mirrors: list[_Mirror] = []
        self.end_pass = queue.end_pass

    def allocate(self, size: int) -> HostBuffer:
        return HostBuffer(_Root(None, self._queue.allocate(size), size, self._queue))

    mailbox = allocate

    def adopt(self, array: Any) -> HostBuffer:
        return HostBuffer(_Root(array), array=array)

    def launch(self, kernel: CopyingKernel, programs: int, *arguments: Any) -> None:
        for argument in arguments:  # all before any is used, since mirrors may merge
            if isinstance(argument, HostBuffer) and argument.root.host is not None:
                self._mirror(argument.root)
        for position in kernel.writes:
            if (root := arguments[position].root).host is not None:
                self._mirror(root).roots[root] = True
        placed = (self._on_device(a) if isinstance(a, HostBuffer) else a for a in arguments)
        self._queue.launch(kernel.kernel, programs, *placed)

    def download(self, buffer: HostBuffer, host: int, size: int) -> None:
        if buffer.root.host is None or self._overlapping(*byte_bounds(buffer.root.host)):
            self._queue.download(self._on_device(buffer), host, size)
        else:
            ctypes.memmove(host, _address(buffer.root.host) + buffer.offset, size)

    def flush(self) -> None:
        """Bring the host up to date. It may then change, so the mirrors are dropped."""
        while self._mirrors:
            self._write_back(self._mirrors.pop())
        self._queue.flush()

    def _on_device(self, buffer: HostBuffer) -> Any:
        if buffer.root.host is None:
            return buffer.root.device.view(buffer.offset)
        mirror = self._mirror(buffer.root)
        return mirror.device.view(_address(buffer.root.host) + buffer.offset - mirror.start)

    def _overlapping(self, start: int, end: int) -> list[_Mirror]:
        return [mirror for mirror in self._mirrors if mirror.start < end and start < mirror.end]

    def _mirror(self, root: _Root) -> _Mirror:
        start, end = byte_bounds(root.host)
        end = end if root.host.size else start
        for mirror in self._mirrors:
            if mirror.start <= start and end <= mirror.end:
                mirror.roots.setdefault(root, False)
                return mirror
        roots = {root: False}
        for other in self._overlapping(start, end):
            self._mirrors.remove(other)
            self._write_back(other)
            start, end = min(start, other.start), max(end, other.end)
            roots |= dict.fromkeys(other.roots, False)
        skew = start % _ALIGNMENT
        device = self._queue.allocate(skew + end - start).view(skew)
        self._queue.upload(device, start, end - start)
        self._mirrors.append(_Mirror(start, end, device, roots))
        return self._mirrors[-1]

    def _write_back(self, mirror: _Mirror) -> None:
        for array in (root.host for root, written in mirror.roots.items() if written):
            if not array.size:
                continue
            start, end = byte_bounds(array)
            source = mirror.device.view(start - mirror.start)
            if array.flags.forc:
                self._queue.download(source, start, end - start)
            else:  # the gaps between its elements are not ours to write
                span = np.empty(end - start, np.uint8)
                self._queue.download(source, _address(span), span.size)
                first = _address(array) - start
                array[...] = ARRAY(array.shape, array.dtype, span, first, array.strides)


def queue_factory(gpu: Device, replays: _cuda.Replays | None) -> Callable[[], CopyingQueue]:
    return lambda: CopyingQueue(plain_queue(gpu, replays))


def box(buffer: HostBuffer, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    """The array for a buffer, the same object each time. Strides count bytes."""
    root = buffer.root
    if root.host is None:
        if buffer.is_view:
            root.host = np.empty(root.size, np.uint8)
        else:
            root.host = buffer.array = ARRAY(shape, dtype, strides=strides if root.size else None)
        root.queue.download(root.device, _address(root.host), root.size)
        root.device = None
    if buffer.array is None:
        buffer.array = _view(root.host, buffer.offset, dtype, shape, strides)
        if not writeable:
            buffer.array.flags.writeable = False
    return buffer.array


def _view(base: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    if base.flags.forc and 0 not in shape:
        return ARRAY(shape, dtype, base, offset, strides)
    data = (_address(base) + offset, not base.flags.writeable)
    layout = {"data": data, "typestr": dtype.str, "shape": shape, "strides": strides, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, base=base))


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]
