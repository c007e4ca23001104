"""The state of a thread that changes what torch's operations do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import torch

_AUTOCAST_DEVICES = ("cpu", "cuda")

Autocast = tuple[tuple[bool, torch.dtype], ...]


@attrs.frozen
class Mode:
    """is_intercepted: a mode or a transform of torch's sees each operation, so none is traced.
    gradients_vary: `requires_grad` of some tensor has changed in place, so types no longer tell it.
    """

    grad: bool
    inference: bool
    autocast: Autocast
    default_dtype: torch.dtype
    is_intercepted: bool
    gradients_vary: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer = _autocast()
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad):
            _set_autocast(self.autocast)
            try:
                yield
            finally:
                _set_autocast(outer)


def thread_state() -> tuple[Any, ...]:
    """The fields of the current `Mode`. A guard reads this on every call."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        _autocast(),
        torch.get_default_dtype(),
        bool(
            torch._C._len_torch_function_stack()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or torch.autograd.forward_ad._current_level >= 0
        ),
    )


def _autocast() -> Autocast:
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return (enabled("cpu"), dtype("cpu")), (enabled("cuda"), dtype("cuda"))


def _set_autocast(state: Autocast) -> None:
    for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, state, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
