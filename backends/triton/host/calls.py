"""What the generated host function calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph.types import ArrayType
from framefuse.runtime.logs import log

__all__ = ["agrees", "interrupt", "layout", "leave", "read", "wrap"]

WORD = 16  # bytes for each scalar that a kernel returns


def leave(queue: Any, resume: Callable[..., Any], *values: Any) -> Any:
    queue.flush()
    return resume(*values)


def interrupt(error: BaseException, *stale: Any) -> None:
    """After Ctrl-C the user's arrays must hold the passes that were done."""
    for array, contents in zip(stale[::2], stale[1::2]):
        array[...] = contents
    raise error


def read(queue: Any, buffer: Any, classes: tuple[Any, ...]) -> list[Any]:
    """Wait for the device, and fetch scalars that lie a word apart."""
    record = np.empty((), _record_type(classes))
    queue.download(buffer, record.ctypes.data, record.nbytes)
    return [cls(number) for cls, number in zip(classes, record.item())]


@functools.cache
def _record_type(classes: tuple[Any, ...]) -> np.dtype[Any]:
    places = range(len(classes))
    offsets = [WORD * place for place in places]
    return np.dtype({"names": [*map(str, places)], "formats": classes, "offsets": offsets})  # type: ignore[call-overload]


def layout(array: Any, cls: type, kind: ArrayType) -> tuple[int, ...] | None:
    """The shape and then the strides in elements, if it is that kind of array."""
    found: Any = array
    if type(array) is cls and found.dtype == kind.dtype and found.ndim == kind.ndim:
        itemsize = kind.dtype.itemsize
        if not any(stride % itemsize for stride in found.strides):
            return (*found.shape, *(stride // itemsize for stride in found.strides))
    log("fusion", "a library call gave %s where %s was expected", type(array).__name__, kind)
    return None


def agrees(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    if found == expected:
        return True
    rank = len(found) // 2
    shape, strides = found[:rank], zip(found[rank:], expected[rank:])
    same_strides = all(a == b or length == 1 for length, (a, b) in zip(shape, strides))
    if shape == expected[:rank] and (same_strides or 0 in shape):
        return True
    log("fusion", "a library call gave the shape and strides %s, not %s", found, expected)
    return False


def wrap(index: int, extent: int) -> int:
    return index + extent if index < 0 else index
