"""Tensors whose memory the engine reads and fills."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from framefuse.backends.torch.groups import is_plain_tensor
from framefuse.graph.ir import Value
from framefuse.runtime import _engine
from framefuse.runtime.tensors import PLAIN_CLASSES

_CPU = torch.device("cpu")


def is_plain_on_cpu(operand: Any) -> bool:
    """For an argument of a node."""
    kind: Any = operand.type if isinstance(operand, Value) else None
    return getattr(kind, "cls", None) in PLAIN_CLASSES and kind.device == "cpu"


def is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return is_plain_tensor(tensor) and tensor.dtype is dtype


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A large tensor is often on fresh pages, and small ones take several times as long to fill."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    _engine.advise(tensor.data_ptr(), tensor.nbytes)
    return tensor
