"""`torch.Size`, a tuple whose slices and sums are sizes too."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from framefuse.graph.types import STRING
from framefuse.tracer.context import Context
from framefuse.tracer.models import items, numeric
from framefuse.tracer.models.calls import call
from framefuse.tracer.models.registry import MODELS, Outcome, models, models_each
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import Const, Slice, Tuple, Variable


@models(torch.Size)
def _size(cx: Context, *lengths: Variable) -> Variable:
    parts = items.sequence_items(cx, *lengths) if lengths else ()
    if not all(cx.class_of(part) is int for part in parts):
        raise GraphBreak("a torch.Size is made of something other than ints")
    return Tuple(parts, cx.wrap(torch.Size))


@models(torch.broadcast_shapes)
def _broadcast(cx: Context, *shapes: Variable) -> Variable:
    given = [tuple(map(cx.constant, items.sequence_items(cx, shape))) for shape in shapes]
    try:
        lengths = np.broadcast_shapes(*given)
    except (TypeError, ValueError):
        raise LeaveToRaise from None
    return _size(cx, Tuple(tuple(map(Const, lengths))))


def _plain(cx: Context, size: Variable) -> Tuple:
    return Tuple(items.sequence_items(cx, size))


@models(torch.Size.__getitem__)
def _item(cx: Context, size: Variable, key: Variable) -> Outcome:
    if isinstance(cx.resolve(key), Slice):
        return _size(cx, Tuple(_plain(cx, size).parts[cx.constant(key)]))
    return call(cx, Const(tuple.__getitem__), (_plain(cx, size), key))


@models_each(*(vars(torch.Size)[n] for n in ("__add__", "__radd__") if n in vars(torch.Size)))
def _join(cx: Context, method: Any, size: Variable, other: Variable) -> Variable:
    if not issubclass(cx.class_of(other), tuple):
        return Const(NotImplemented)
    first, second = (size, other) if method.__name__ == "__add__" else (other, size)
    return _size(cx, Tuple(_plain(cx, first).parts + _plain(cx, second).parts))


@models(torch.Size.__repr__)
def _text(cx: Context, size: Variable) -> Variable:
    return numeric.library_call(cx, repr, [size], {}, STRING)


@models(torch.Size.numel)
def _count(cx: Context, size: Variable) -> Outcome:
    return call(cx, Const(math.prod), (_plain(cx, size),))


# Those that the class defines again, to do just what a tuple's do.
for _name in "len iter contains eq ne lt le gt ge hash".split():
    if (_inherited := getattr(tuple, f"__{_name}__")) in MODELS:
        MODELS.setdefault(getattr(torch.Size, f"__{_name}__"), MODELS[_inherited])
