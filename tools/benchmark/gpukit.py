"""The contenders on a GPU, and how arguments get there and results get back."""

from __future__ import annotations

import functools
import importlib
import io
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from workkit import CONTENDERS, Function


@functools.cache
def has_gpu() -> bool:
    try:
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


def convert_arrays(structure: Any, is_array: Callable[[Any], bool], convert: Function) -> Any:
    """A deep copy of any objects, with each array in them converted once."""
    converted: dict[int, Any] = {}

    class Taker(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if is_array(item) and id(item) not in converted:
                converted[id(item)] = convert(item)
            return id(item) if is_array(item) else None

    class Giver(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return converted[key]

    stream = io.BytesIO()
    Taker(stream).dump(structure)
    return Giver(io.BytesIO(stream.getvalue())).load()


def to_device(structure: Any, place: Function) -> Any:
    return convert_arrays(structure, lambda item: type(item) is np.ndarray, place)


def is_on_device(item: Any) -> bool:
    library = type(item).__module__.partition(".")[0]
    return library in ("cupy", "jaxlib", "torch") and hasattr(item, "shape")


def to_host(structure: Any) -> Any:
    def fetch(array: Any) -> Any:
        if hasattr(array, "get"):
            return array.get()
        return np.asarray(array.cpu() if hasattr(array, "cpu") else array)

    return convert_arrays(structure, is_on_device, fetch)


def wait() -> None:
    """Until the GPU has done all that any library has asked of it."""
    importlib.import_module("cupy").cuda.runtime.deviceSynchronize()


def seconds_of(call: Callable[[], Any], repeats: int = 1) -> float:
    """The host's time for one call, from an idle GPU to an idle GPU."""
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


@dataclass(frozen=True)
class GpuContender:
    """`place` moves one NumPy array to the GPU, and `clone` copies one that is there."""

    wrap: Callable[[Function], Function]
    place: Function
    clone: Function = lambda array: array.copy()


def _cupy_array(array: Any) -> Any:
    return importlib.import_module("cupy").asarray(array)


def _jax_jit(fn: Function) -> Function:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    importlib.import_module("jax").config.update("jax_default_matmul_precision", "highest")
    return CONTENDERS["jax"][0].wrap(fn)


def _torch_compile(fn: Function) -> Function:
    torch = importlib.import_module("torch")
    # Under `torch.device("cuda")`, which is a function mode, Dynamo fails on NumPy's operators.
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    return torch.compile(torch.compiler.wrap_numpy(fn))


# Keyed by the package that must be importable. Nobody is allowed TF32.
GPU_CONTENDERS = {
    "cupy": GpuContender(lambda fn: fn, _cupy_array),
    "framefuse": GpuContender(CONTENDERS["framefuse"][0].wrap, _cupy_array),
    "jax": GpuContender(_jax_jit, CONTENDERS["jax"][0].place),
    "torch": GpuContender(
        _torch_compile,
        lambda array: importlib.import_module("torch").from_numpy(array).cuda(),
        lambda tensor: tensor.clone(),
    ),
}
