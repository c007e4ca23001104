"""Shares out among threads the library calls that treat each row of a large array on its own.

NumPy sorts and transforms on one core, but without the GIL. Each thread calls it on a few rows at
a time, so the results are NumPy's own.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan.indexing import memory_order
from framefuse.backends.plan.memory import is_array
from framefuse.graph import sizes
from framefuse.graph.ir import Graph, Node
from framefuse.runtime import cpu

# For each function, by module and name, the position of its `axis` parameter.
_AXIS_POSITIONS = {
    **{("numpy", name): 1 for name in ("sort", "argsort")},
    **{("numpy", name): 2 for name in ("partition", "argpartition")},
    **{("numpy.fft", name): 2 for name in ("fft", "ifft", "rfft", "irfft")},
}
_PER_THREAD = 1 << 17  # elements that are worth starting one
_PER_PIECE = 1 << 16


def share_out_rows(graph: Graph) -> None:
    for node in graph.body.walk():
        if node.call is not None and (by_rows := _by_rows(node)) is not None:
            named = functools.update_wrapper(
                functools.partial(by_rows), by_rows.function, updated=()
            )
            node.call = attrs.evolve(node.call, target=named)


def _by_rows(node: Node) -> ByRows | None:
    assert node.call is not None
    function = node.call.target
    if type(function) is not type(np.sort) or node.call.writes or not node.args:
        return None
    position = _AXIS_POSITIONS.get((function.__module__, function.__name__))
    arrays = list(filter(is_array, (*node.operands(), *node.results)))
    if position is None or len(arrays) != 2 or arrays[0] is not node.args[0]:
        return None
    source, result = (array.type for array in arrays)
    axis = node.args[position] if len(node.args) > position else node.kwargs.get("axis", -1)
    if type(axis) is not int or source.ndim != result.ndim or source.library != "numpy":
        return None
    length = result.shape[axis]
    if not isinstance(length, int) and length != source.shape[axis]:
        return None
    others = [k for k in memory_order(source) if k != axis % source.ndim and source.shape[k] != 1]
    if not others or sizes.estimate(source.size) < 2 * _PER_THREAD:
        return None
    fixed = length if isinstance(length, int) else None
    return ByRows(function, axis, others[0], fixed, result.dtype, tuple(memory_order(result)))


@attrs.frozen
class ByRows:
    """`function` along `axis`, on pieces that are cut along the axis `across`.

    length, dtype, order: of the result. With no `length`, it is that of the operand along `axis`.
    """

    function: Callable[..., Any]
    axis: int
    across: int
    length: int | None
    dtype: np.dtype[Any]
    order: tuple[int, ...]

    def __call__(self, array: np.ndarray[Any, Any], *args: Any, **kwargs: Any) -> Any:
        rows = array.shape[self.across]
        threads = min(cpu.thread_count(), array.size // _PER_THREAD, rows)
        if threads < 2:
            return self.function(array, *args, **kwargs)
        result = self._allocate(list(array.shape))
        step = max(rows * _PER_PIECE // array.size, 1)
        starts = list(range(0, rows, step))
        has_failed = False

        def work() -> None:
            nonlocal has_failed
            while not has_failed:
                try:
                    start = starts.pop()
                except IndexError:
                    return
                piece = (*[slice(None)] * self.across, slice(start, start + step))
                try:
                    with np.errstate(all="raise", under="ignore"):
                        result[piece] = self.function(array[piece], *args, **kwargs)
                except Exception:
                    has_failed = True

        _run_on_threads(work, threads, cancel=starts.clear)
        # The plain call raises or warns as the user expects.
        return self.function(array, *args, **kwargs) if has_failed else result

    def _allocate(self, shape: list[int]) -> np.ndarray[Any, Any]:
        if self.length is not None:
            shape[self.axis] = self.length
        strides, step = [0] * len(shape), self.dtype.itemsize
        for axis in reversed(self.order):
            strides[axis], step = step, step * shape[axis]
        return np.ndarray(shape, self.dtype, strides=strides)


def _run_on_threads(work: Callable[[], None], count: int, cancel: Callable[[], None]) -> None:
    """The caller is one of them. None is left running, even after Ctrl-C."""
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no more threads can be started
            for _ in range(count - 1):
                helper = threading.Thread(target=work, name="framefuse")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        cancel()
        for helper in helpers:
            helper.join()
