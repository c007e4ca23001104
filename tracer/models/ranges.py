"""Ranges and slices whose bounds are known only at run time. These functions are inlined."""

from __future__ import annotations

import operator
from typing import Any


def item(span: range, key: Any) -> Any:
    if type(key) is slice:
        first, last, step = indices(key, len(span))
        return range(
            span.start + first * span.step, span.start + last * span.step, step * span.step
        )
    position, length = operator.index(key), len(span)
    if not -length <= position < length:
        raise IndexError("range object index out of range")
    return span.start + position % length * span.step


def contains(span: range, number: int) -> bool:
    is_within = (
        span.start <= number < span.stop if span.step > 0 else span.stop < number <= span.start
    )
    return is_within and (number - span.start) % span.step == 0


def indices(window: slice, length: Any) -> tuple[int, int, int]:
    length = operator.index(length)
    if length < 0:
        raise ValueError("length should not be negative")
    step = 1 if window.step is None else operator.index(window.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if step > 0:
        return _end(window.start, 0, length, 0), _end(window.stop, length, length, 0), step
    return _end(window.start, length - 1, length, -1), _end(window.stop, -1, length, -1), step


def _end(bound: Any, default: int, length: int, lowest: int) -> int:
    if bound is None:
        return default
    bound = operator.index(bound)
    return max(bound + length, lowest) if bound < 0 else min(bound, length + lowest)
