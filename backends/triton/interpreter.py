"""Triton's interpreter as a device, for checking kernels where there is no GPU."""

from __future__ import annotations

import ctypes
import math
import threading
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import attrs
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from framefuse.backends.triton.source import KernelSource

_GARBAGE = 0xA5  # what new memory holds, so that a missing store or upload shows
_lock = threading.Lock()  # the interpreter patches triton.language while it runs


def _tensor(data: Any, dtype: Any, shape: Any = ()) -> Any:
    return tl.tensor(
        TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype
    )


def _through_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        arrays = [operand.handle.data for operand in operands]
        shape = np.broadcast_shapes(*(tuple(map(int, operand.shape)) for operand in operands))
        return _tensor(function(*arrays).astype(arrays[0].dtype), operands[0].dtype, shape)

    return call


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


_SAME_NAME = "cbrt rint trunc exp exp2 expm1 log log2 log10 log1p fmod hypot nextafter"
_TRIGONOMETRIC = "sin cos tan sinh cosh tanh".split()
_FUNCTIONS = {
    **{name: getattr(np, name) for name in [*_SAME_NAME.split(), *_TRIGONOMETRIC]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in [*_TRIGONOMETRIC, "tan2"]},
    **{f.__name__.strip("_"): np.vectorize(f, "d") for f in (math.erf, math.erfc, _lgamma)},
    "pow": np.power,
    "popc": lambda x: np.bitwise_count(x.view(np.uint64)),
}
# The interpreter cannot call libdevice.
_LIBDEVICE = types.SimpleNamespace(**{name: _through_numpy(f) for name, f in _FUNCTIONS.items()})


def _take(tensor: Any, dim: int, positions: Any) -> Any:
    data = np.take(tensor.handle.data, positions, dim)
    return _tensor(data, tensor.dtype, data.shape)


def _fold(operands: Any, dim: int, combine: Any, keep_dims: bool) -> Any:
    """`tl.reduce` by halves, since the interpreter's own calls `combine` once for each element.

    Only a vector may lose its dimension.
    """
    tensors = operands if isinstance(operands, tuple) else (operands,)
    while (half := int(tensors[0].shape[dim]) // 2) > 0:
        halves = (_take(t, dim, np.arange(half) + start) for start in (0, half) for t in tensors)
        operands = combine(*halves)
        tensors = operands if isinstance(operands, tuple) else (operands,)
    return operands if keep_dims else _tensor(operands.handle.data, operands.dtype)


def _scan(tensor: Any, dim: int, combine: Any) -> Any:
    """`tl.associative_scan` by doubling, for the same reason."""
    positions = np.arange(int(tensor.shape[dim]))
    for reach in 1 << np.arange(len(positions).bit_length() - 1):
        combined = combine(_take(tensor, dim, positions - reach), tensor).handle.data
        far = np.expand_dims(positions >= reach, tuple(range(1, combined.ndim - dim)))
        tensor = _tensor(np.where(far, combined, tensor.handle.data), tensor.dtype, combined.shape)
    return tensor


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own gives a scalar comparison the dtype of what was compared."""
    return TensorHandle(np.full(block.shape, scalar.data.ravel()[0]), scalar.dtype.scalar)


class _Function(InterpretedFunction):  # type: ignore[misc]
    def __call__(self, *args: Any) -> Any:
        return self.rewrite()(*args)  # the kernel that calls it has patched the language already


class InterpretedKernel:
    def __init__(self, source: KernelSource) -> None:
        names = {"jit": _Function, "tl": tl, "libdevice": _LIBDEVICE, "fold": _fold, "scan": _scan}
        self._function = source.define(names | {"OVERLAPS": False, "COMPILED": False})
        self._signature = source.signature

    def __call__(self, programs: int, *arguments: Any) -> None:
        mended = mock.patch.object(interpreter_builder, "create_splat", _splat)
        with _lock, mended, np.errstate(all="ignore"):
            self._function[(programs,)](*map(_argument, arguments, self._signature))


def _argument(value: Any, name: str) -> Any:
    if name.startswith("*"):
        return _tensor(np.array([value.address], np.uint64), tl.str_to_ty(name, None))
    dtype = f"{name[0]}{int(name.lstrip('iufp')) // 8}"
    return _tensor(np.array([value]).astype(dtype), tl.str_to_ty(name, None))


@attrs.frozen
class _Buffer:
    memory: np.ndarray[Any, Any]
    address: int

    def view(self, offset: int) -> _Buffer:
        return _Buffer(self.memory, self.address + offset)


class InterpreterQueue:
    """Stands in for the native queue, with memory of its own as a GPU has."""

    def allocate(self, size: int) -> _Buffer:
        memory = np.full(size, _GARBAGE, np.uint8)
        return _Buffer(memory, memory.ctypes.data)

    def launch(self, kernel: InterpretedKernel, programs: int, *arguments: Any) -> None:
        kernel(programs, *arguments)

    def download(self, buffer: _Buffer, host: int, size: int) -> None:
        ctypes.memmove(host, buffer.address, size)

    def upload(self, buffer: _Buffer, host: int, size: int) -> None:
        ctypes.memmove(buffer.address, host, size)

    def end_pass(self) -> None:
        """Launches are not batched."""

    flush = end_pass
