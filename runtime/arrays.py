"""The layout of arrays from any library: NumPy, CuPy or PyTorch."""

from __future__ import annotations

from typing import Any

from framefuse.runtime import _dispatch


def byte_strides(array: Any) -> tuple[int, ...]:
    if hasattr(array, "strides"):
        return array.strides
    return tuple(stride * array.itemsize for stride in array.stride())


def device_of(array: Any) -> Any:
    """The number of a CuPy array's device, or another library's own name for it."""
    return getattr(array.device, "id", array.device)


def may_overlap(first: Any, second: Any) -> bool:
    """Whether the bounds of two arrays' memory overlap, exactly as `Disjoint` judges it."""
    (start, end), (other_start, other_end) = _dispatch.extent(first), _dispatch.extent(second)
    return max(start, other_start) < min(end, other_end)


def _foreign_layout(array: Any) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr
    return address, array.itemsize, tuple(array.shape), byte_strides(array)


_dispatch.set_foreign_layout(_foreign_layout)
