"""PyTorch's tensors as guards and native code see them. Imported only once torch has been."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from framefuse.runtime.guards import IsArray
from framefuse.runtime.sources import Step

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether its shape, strides and dtype describe it."""
    is_special = tensor.is_nested or tensor.is_quantized or torch._is_functional_tensor(tensor)
    return tensor.layout is torch.strided and not is_special


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it changes, as a dispatch mode is given them."""
    return [
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(func._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def count_writes_to_lists(written: Sequence[Any]) -> None:
    """The kernels of `torch._foreach_*` count their own writes, but not under a dispatch mode."""
    for argument in written:
        if type(argument) in (list, tuple):
            torch.autograd.graph.increment_version(argument)


def begin_checkpoint(options: tuple[tuple[str, Any], ...], *arguments: Any) -> None:
    """Marks where `torch.utils.checkpoint` was called, with these options and tensors."""


def end_checkpoint() -> None:
    """Marks where it returned. The calls between the marks may be made again, not saved."""


@attrs.frozen
class IsTensor(IsArray):
    """As its base, with strides in elements."""

    requires_grad: bool = False

    def steps(self) -> Iterator[Step]:
        yield Step("has_type", (self.source,), self.reference.held)
        assert self.shape is not None and self.strides is not None
        is_fixed = None not in self.shape and None not in self.strides
        facts = (self.dtype, self.device, self.requires_grad, self.shape, self.strides)
        check = functools.partial(_has_layout if is_fixed else _fits_layout, *facts)
        yield Step("predicate", (self.source,), check)

    def _facts(self) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
        yield "dtype", self.dtype, lambda tensor: tensor.dtype
        yield "shape", self.shape, lambda tensor: tuple(tensor.shape)
        yield "stride()", self.strides, lambda tensor: tensor.stride() if is_strided(tensor) else ()
        yield "device", self.device, lambda tensor: tensor.device
        yield "requires_grad", self.requires_grad, lambda tensor: tensor.requires_grad


def _has_layout(dtype: Any, device: Any, grad: bool, shape: Any, strides: Any, tensor: Any) -> bool:
    return (
        tensor.dtype is dtype
        and tensor.requires_grad is grad
        and tensor.shape == shape
        and tensor.stride() == strides
        and tensor.layout is torch.strided
        and tensor.device == device
    )


def _fits_layout(
    dtype: Any, device: Any, grad: bool, shape: Any, strides: Any, tensor: Any
) -> bool:
    if tensor.ndim != len(shape):
        return False
    for wanted, found in zip(shape + strides, (*tensor.shape, *tensor.stride()), strict=True):
        if wanted is not None and wanted != found:
            return False
    return _has_layout(dtype, device, grad, tensor.shape, tensor.stride(), tensor)
