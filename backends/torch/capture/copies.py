"""Copies into and out of a recording's memory, in as few launches as torch allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_SCALABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


def is_dense(tensor: Tensor) -> bool:
    step = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length != 1 and stride != step:
            return not tensor.numel()
        step *= length
    return True


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1,), (1,))


def inbox_for(tensor: Tensor) -> Tensor:
    """A copy with the very same strides."""
    inbox = tensor.new_empty_strided(tensor.shape, tensor.stride())
    filler([inbox])([tensor])
    return inbox


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[tensor.dtype if tensor.dtype in _SCALABLE else position].append(position)
    return [*groups.values()]


def filler(inboxes: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
    """A function that copies tensors of the same layouts to these. Grad mode must be off."""
    gapped = {k for k, inbox in enumerate(inboxes) if not is_dense(inbox)}
    targets = [_span(inbox) if k in gapped else inbox for k, inbox in enumerate(inboxes)]
    groups = [(group, [targets[k] for k in group]) for group in _by_dtype(targets)]

    def fill(tensors: Sequence[Tensor]) -> None:
        if gapped:
            tensors = [_span(tensor) if k in gapped else tensor for k, tensor in enumerate(tensors)]
        for group, filled in groups:
            if len(group) == 1:
                filled[0].copy_(tensors[group[0]])
            else:
                torch._foreach_copy_(filled, [tensors[k] for k in group])

    return fill


def cloner(examples: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Any]]:
    """A function that gives each of such tensors a copy with a storage of its own."""
    groups = _by_dtype(examples)

    def clone(tensors: Sequence[Tensor]) -> list[Any]:
        clones: list[Any] = [None] * len(tensors)
        for group in groups:
            if len(group) == 1:
                clones[group[0]] = tensors[group[0]].clone()
            else:
                for k, copy in zip(group, torch._foreach_mul([tensors[k] for k in group], 1)):
                    clones[k] = copy
        return clones

    return clone
