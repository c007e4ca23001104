"""The layout of arrays from any library: NumPy, CuPy or PyTorch."""

from __future__ import annotations

import functools
from typing import Any

from framefuse.runtime import _dispatch
from framefuse.runtime._dispatch import extent as extent


def byte_strides(array: Any) -> tuple[int, ...]:
    if hasattr(array, "strides"):
        return array.strides
    return _in_bytes(array.stride(), array.itemsize)


def device_of(array: Any) -> Any:
    """The number of a CuPy array's device, or another library's own name for it."""
    return getattr(array.device, "id", array.device)


def may_overlap(first: Any, second: Any) -> bool:
    """Whether the bounds of two arrays' memory overlap, exactly as `Disjoint` judges it."""
    return meet(extent(first), extent(second))


def meet(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def _foreign_layout(array: Any) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    size = array.itemsize
    if hasattr(array, "data_ptr"):
        return array.data_ptr(), size, tuple(array.shape), _in_bytes(array.stride(), size)
    return array.data.ptr, size, tuple(array.shape), array.strides


@functools.lru_cache(maxsize=1024)  # an optimiser's guards ask for hundreds on each call
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in strides)


_dispatch.set_foreign_layout(_foreign_layout)
