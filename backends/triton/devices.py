"""Where kernels run: on a GPU, or with ``TRITON_INTERPRET=1`` in Triton's interpreter."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

from framefuse.backends.triton.compiler import OVERLAPS_FROM, Image, compile_sources, triton_version
from framefuse.backends.triton.source import KernelSource
from framefuse.backends.triton.tiling import Tuning
from framefuse.runtime import _cuda
from framefuse.runtime.cuda import driver, numpy_arrays


@attrs.frozen
class Runner:
    """How kernels are run, and on whose arrays.

    open_queue: the queue for one call, or None if this call must be left to the library.
    box: `(buffer, dtype, shape, byte strides, writeable)` as an array of the library. Strides of
        None mean C order.
    """

    library: str
    array_class: type
    open_queue: Callable[[], Any]
    box: Callable[..., Any]


class Device(Protocol):
    tuning: Tuning

    def load(self, sources: Sequence[KernelSource]) -> list[Any]:
        """What a queue of this device can launch, for each source."""

    def runner(self, batched: bool) -> Runner:
        """With `batched`, launches wait in the queue, to be replayed as CUDA graphs."""


def choose_device(library: str) -> Device:
    """Raises a `ToolchainError` that says what is missing."""
    triton_version()
    interpret = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
    return Interpreter() if interpret and library == "numpy" else Gpu(library)


class Interpreter:
    tuning = Tuning(multiprocessors=4)  # small arrays then take every path that large ones do

    def load(self, sources: Sequence[KernelSource]) -> list[Any]:
        from framefuse.backends.triton.interpreter import InterpretedKernel

        return [InterpretedKernel(source) for source in sources]

    def runner(self, batched: bool) -> Runner:
        from framefuse.backends.triton.interpreter import InterpreterQueue

        def open_queue() -> numpy_arrays.CopyingQueue:
            return numpy_arrays.CopyingQueue(InterpreterQueue())

        return Runner("numpy", numpy_arrays.ARRAY, open_queue, numpy_arrays.box)


class Gpu:
    def __init__(self, library: str) -> None:
        self._library = library
        self._arrays: Any = numpy_arrays
        if library == "numpy":
            self.gpu = driver.current_device()
        else:
            self._arrays = importlib.import_module(f"framefuse.runtime.cuda.{library}_arrays")
            self.gpu = driver.device(self._arrays.current_device_index())
        self.name = self.gpu.name
        self.tuning = Tuning(self.gpu.multiprocessors, self.gpu.shared_bytes)

    def load(self, sources: Sequence[KernelSource]) -> list[Any]:
        images = compile_sources(sources, self.gpu.capability)
        return [_load(self.gpu, source, image) for source, image in zip(sources, images)]

    def load_those_that_fit(self, sources: Sequence[KernelSource]) -> list[Any]:
        """As `load`, with None for a kernel that needs more shared memory than there is."""
        pairs = zip(sources, compile_sources(sources, self.gpu.capability))
        room = self.gpu.shared_bytes
        return [
            _load(self.gpu, s, image) if image.shared_bytes <= room else None for s, image in pairs
        ]

    def runner(self, batched: bool) -> Runner:
        open_queue = self._arrays.queue_factory(self.gpu, self._replays() if batched else None)
        return Runner(self._library, self._arrays.ARRAY, open_queue, self._arrays.box)

    def scratch_queue(self) -> _cuda.Queue:
        """A queue with memory of its own, apart from the library's pool."""
        return driver.plain_queue(self.gpu, self._replays())

    def _replays(self) -> _cuda.Replays:
        return _cuda.Replays(self.gpu.capability >= OVERLAPS_FROM)


_PACKING = {"fp32": b"f", "fp64": b"d"}


def _load(gpu: driver.Device, source: KernelSource, image: Image) -> _cuda.Kernel:
    @functools.cache
    def relax(aligned: bytes) -> _cuda.Kernel:
        variant = attrs.evolve(source, aligned=tuple(map(bool, aligned)))
        return _load(gpu, variant, *compile_sources([variant], gpu.capability))

    module = driver.Module(gpu, image.cubin, image.entry, image.shared_bytes, image.toolkit)
    kinds = b"".join(b"P" if "*" in name else _PACKING.get(name, b"i") for name in source.signature)
    aligned = bytes(source.aligned)
    return _cuda.Kernel(
        module, module.function, image.threads, image.shared_bytes, kinds, aligned, relax
    )
