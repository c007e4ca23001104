"""Where kernels run: on a GPU, or with ``TRITON_INTERPRET=1`` in Triton's interpreter."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from framefuse.backends.triton.compiler import OVERLAPS_FROM, Image, compile_sources, triton_version
from framefuse.backends.triton.host import Runner
from framefuse.backends.triton.source import KernelSource
from framefuse.backends.triton.tiling import Tuning
from framefuse.runtime import _cuda
from framefuse.runtime.cuda import driver, numpy_arrays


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
            from framefuse.runtime.cuda import cupy_arrays

            self._arrays, self.gpu = cupy_arrays, driver.device(cupy_arrays.current_device_index())
        self.tuning = Tuning(self.gpu.multiprocessors)

    def load(self, sources: Sequence[KernelSource]) -> list[Any]:
        distinct = list(dict.fromkeys(sources))
        images = compile_sources(distinct, self.gpu.capability)
        kernels = {
            source: _load(self.gpu, source, image) for source, image in zip(distinct, images)
        }
        return [kernels[source] for source in sources]

    def runner(self, batched: bool) -> Runner:
        replays = _cuda.Replays(self.gpu.capability >= OVERLAPS_FROM) if batched else None
        open_queue = self._arrays.queue_factory(self.gpu, replays)
        return Runner(self._library, self._arrays.ARRAY, open_queue, self._arrays.box)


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
