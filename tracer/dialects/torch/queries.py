"""Questions about a tensor that its type answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from framefuse.graph.sizes import Size
from framefuse.graph.types import TensorType


def _size(kind: TensorType, dim: int | None = None) -> Any:
    return kind.shape if dim is None else kind.shape[dim]


def _on(device: str) -> Callable[[TensorType], bool]:
    return lambda kind: kind.device == device


def _count(kind: TensorType) -> Size:
    return kind.size


# By the name of the attribute, method or function. Each takes the type and the other arguments.
QUERIES: dict[str, Callable[..., Any]] = {
    "shape": _size,
    "size": _size,
    "len": lambda kind: kind.shape[0],
    "numel": _count,
    "nelement": _count,
    "nbytes": lambda kind: kind.size * kind.element.itemsize,
    **dict.fromkeys(("ndim", "dim", "ndimension"), lambda kind: kind.ndim),
    **dict.fromkeys(("itemsize", "element_size"), lambda kind: kind.element.itemsize),
    "dtype": lambda kind: kind.element,
    "device": lambda kind: kind.place,
    "layout": lambda kind: torch.strided,
    "requires_grad": lambda kind: kind.requires_grad,
    "is_floating_point": lambda kind: kind.element.is_floating_point,
    "is_complex": lambda kind: kind.element.is_complex,
    **{f"is_{device}": _on(device) for device in ("cpu", "cuda", "meta", "mps", "xpu")},
    **dict.fromkeys(("is_sparse", "is_nested", "is_quantized", "is_mkldnn"), lambda kind: False),
}
