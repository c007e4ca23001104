"""`heapq` and `bisect`. On numbers they are calls in the graph; on other items they are inlined."""

from __future__ import annotations

import bisect
import heapq
from typing import Any

from framefuse.tracer.context import Context
from framefuse.tracer.models import item_types, items, open_lists
from framefuse.tracer.models.frames import inline_in_place_of, inline_ours
from framefuse.tracer.models.registry import Outcome, models_each
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import Object, Tuple, Variable

# Inlined, as those of `polyfills` are. They compare the pairs that `heapq` does, in its order.


def fill(heap: list[Any], hole: int, item: Any, top: int) -> None:
    while hole > top and item < heap[(hole - 1) // 2]:
        heap[hole] = heap[(hole - 1) // 2]
        hole = (hole - 1) // 2
    heap[hole] = item


def replace_at(heap: list[Any], top: int, item: Any) -> None:
    hole = top
    while (child := 2 * hole + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[hole] = heap[child]
        hole = child
    fill(heap, hole, item, top)


def push(heap: list[Any], item: Any) -> None:
    heap.append(item)
    fill(heap, len(heap) - 1, item, 0)


def replace(heap: list[Any], item: Any) -> Any:
    if not heap:
        raise IndexError("index out of range")
    least = heap[0]
    replace_at(heap, 0, item)
    return least


def pop(heap: list[Any]) -> Any:
    return replace(heap, heap.pop()) if len(heap) > 1 else heap.pop() if heap else replace(heap, 0)


def push_and_pop(heap: list[Any], item: Any) -> Any:
    return replace(heap, item) if heap and heap[0] < item else item


def arrange(heap: list[Any]) -> None:
    for top in reversed(range(len(heap) // 2)):
        replace_at(heap, top, heap[top])


def position(a: Any, x: Any, lo: int, hi: Any, key: Any, is_right: bool) -> int:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None or hi == -1 else hi
    while lo < hi:
        middle = (lo + hi) // 2
        probe = a[middle] if key is None else key(a[middle])
        if (not x < probe) if is_right else probe < x:
            lo = middle + 1
        else:
            hi = middle
    return lo


def left_of(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return position(a, x, lo, hi, key, False)


def right_of(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return position(a, x, lo, hi, key, True)


def insert_left(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(left_of(a, x if key is None else key(x), lo, hi, key=key), x)


def insert_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(right_of(a, x if key is None else key(x), lo, hi, key=key), x)


inline_in_place_of({
    bisect.bisect_left: left_of,
    bisect.bisect_right: right_of,
    bisect.insort_left: insert_left,
    bisect.insort_right: insert_right,
})  # fmt: skip
_HEAPS: dict[Any, Any] = {
    heapq.heappush: push,
    heapq.heappop: pop,
    heapq.heapreplace: replace,
    heapq.heappushpop: push_and_pop,
    heapq.heapify: arrange,
}


@models_each(*_HEAPS)
def _on_heap(cx: Context, function: Any, heap: Variable, /, *args: Variable) -> Outcome:
    heap = cx.resolve(heap)
    if not isinstance(heap, Object) or heap.cls is not list:
        raise GraphBreak(f"heapq.{function.__name__} is given something other than a list")
    if not open_lists.is_open(cx, heap):
        found = Tuple((*items.sequence_items(cx, heap), *args))
        if not item_types.holds_numbers(item_types.common_type(cx, [found])) or cx.is_static(found):
            return inline_ours(cx, _HEAPS[function], heap, *args)
    if item_types.holds_objects(open_lists.item_type(cx, heap, *args)):
        return inline_ours(cx, _HEAPS[function], heap, *args)
    return open_lists.change(cx, function, heap, args)
