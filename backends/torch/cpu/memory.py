"""Tensors whose memory the engine reads and fills."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from framefuse.graph.ir import Value
from framefuse.runtime import _engine

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")


def is_plain_on_cpu(operand: Any) -> bool:
    """For an argument of a node."""
    kind: Any = operand.type if isinstance(operand, Value) else None
    return getattr(kind, "cls", None) in PLAIN_CLASSES and kind.device == "cpu"


def is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether its address and strides tell its values, and those are of this dtype."""
    return (
        type(tensor) in PLAIN_CLASSES
        and tensor.dtype is dtype
        and torch._C._has_storage(tensor)
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
    )


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A large tensor is often on fresh pages, and small ones take several times as long to fill."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    _engine.advise(tensor.data_ptr(), tensor.nbytes)
    return tensor
