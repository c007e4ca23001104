"""Between tensors and their types in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ArrayType, TensorType, contiguous_strides
from framefuse.runtime.tensors import PLAIN_CLASSES

HALVES = (torch.float16, torch.bfloat16)
_SHARED = "bool uint8 int8 int16 int32 int64 float32 float64 complex64 complex128".split()
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED}
_TORCH_DTYPES = {dtype: own for own, dtype in _NUMPY_DTYPES.items()}
GUESS = 2  # for a size that only the data knows: the least that does not broadcast
_STRETCH = 8  # so that a length still divides as it did


class Observed(Symbol):
    """A length that is known only when the graph runs, and what it was in a trial."""

    __slots__ = ("example",)

    def __init__(self, example: int) -> None:
        super().__init__(lower=0)
        self.example = example


def example_size(size: Size, *, stretched: bool = False) -> int:
    """A value to try a call with. When `stretched`, every symbol is somewhat larger."""
    if isinstance(size, int):
        return size
    examples = {s: _example(s) + _STRETCH * stretched for s in sizes.symbols(size)}
    return sizes.substitute(size, examples)  # type: ignore[return-value]


def _example(symbol: Symbol) -> int:
    if symbol.hint is not None:
        return symbol.hint
    if isinstance(symbol, Observed):
        return symbol.example
    guess = GUESS if symbol.lower is None else max(GUESS, example_size(symbol.lower))
    return guess if symbol.upper is None else min(guess, example_size(symbol.upper))


def has_known_layout(kind: ArrayType) -> bool:
    """It has not where paths meet with different strides, and guesses at those would overlap."""
    steps, lengths = (set().union(*map(sizes.symbols, each)) for each in (kind.strides, kind.shape))
    return all(s.hint is not None or isinstance(s, Observed) for s in steps - lengths)


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Value) and isinstance(leaf.type, TensorType)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The dtype that torch computes in, or for one that primitives lack, any of its width."""
    if dtype in _NUMPY_DTYPES:
        return _NUMPY_DTYPES[dtype]
    return np.dtype(np.float32 if dtype in HALVES else f"u{dtype.itemsize}")


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return _TORCH_DTYPES.get(dtype, torch.int64)


def type_of(tensor: torch.Tensor, cls: type | None = torch.Tensor) -> TensorType:
    return TensorType(
        numpy_dtype(tensor.dtype),
        tuple(tensor.shape),
        tensor.stride(),
        "torch",
        tensor.device.type,
        cls=cls,
        element=tensor.dtype,
        place=tensor.device,
        requires_grad=tensor.requires_grad,
    )


def is_lowerable(kind: TensorType) -> bool:
    """Whether primitives can compute on it."""
    is_real = kind.element in HALVES or (kind.element in _NUMPY_DTYPES and kind.dtype.kind != "c")
    return is_real and kind.device in ("cpu", "cuda") and kind.cls in PLAIN_CLASSES


def axis_order(kind: TensorType) -> list[int]:
    """The axes of a type with known sizes, from slowest to fastest."""
    return sorted(range(kind.ndim), key=lambda axis: (-kind.strides[axis], kind.shape[axis] == 1))


def strides_like(kind: TensorType, shape: Sequence[Size]) -> tuple[Size, ...] | None:
    """The strides of `shape` laid out as a type with known sizes is, if that one is dense."""
    order = axis_order(kind)
    dense = contiguous_strides(kind.shape, order)
    if any(n > 1 and a != b for n, a, b in zip(kind.shape, kind.strides, dense, strict=True)):  # type: ignore[operator]
        return None
    return kind.strides if tuple(shape) == kind.shape else contiguous_strides(shape, order)
