"""The Python function that checks a kernel's tensors, allocates its results and runs it."""

from __future__ import annotations

import contextvars
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from framefuse.backends.torch import halves
from framefuse.backends.torch.capture.tape import launch_on_tape
from framefuse.backends.torch.groups import is_tensor
from framefuse.backends.torch.kernels import Computation, Declined
from framefuse.graph import ops, sizes
from framefuse.graph.builder import can_fail
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size

# `Tensor.numpy` is slower, and stops the tensor's storage from ever being resized. So a kernel's
# arrays are windows on the whole address space, which last only for the call.
_FIRST_ADDRESS = 1
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(_FIRST_ADDRESS))

# torch does not warn of float errors. NumPy keeps its settings in a context variable.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides))


_NAMES = {
    "Declined": Declined,
    "empty": torch.empty_strided,
    "has_strides": _has_strides,
    "in_inference_mode": torch.is_inference_mode_enabled,
    "is_watched": torch._C._len_torch_dispatch_stack,
    "launch_on_tape": launch_on_tape,
    "memory": _MEMORY,
    "quiet": _QUIET.copy,
    "touch": torch.autograd.graph.increment_version,
    "window": np.ndarray,
    "wrap": sizes.wrap,
}


def launcher(
    work: Computation,
    kernel: Callable[..., Any],
    otherwise: Callable[..., Any],
    *,
    written: Sequence[Value] = (),
    checks_gradients: bool = False,
) -> Callable[..., Any]:
    """A function of the symbols and the inputs that returns a tuple of the outputs.

    Types were learnt from trials, and torch may choose other strides for real. On any surprise it
    returns `otherwise(*arguments)`. With `checks_gradients`, needing a gradient may be one.
    """
    writer = _Writer(work, {**_NAMES, "kernel": kernel, "otherwise": otherwise})
    symbols = [*writer.symbols.values()]
    inputs = {f"x{position}": value for position, value in enumerate(work.inputs)}
    outputs = {f"y{position}": kind for position, (_, kind) in enumerate(work.outputs)}
    tensors = {name: value.type for name, value in inputs.items() if is_tensor(value)}
    signature = ", ".join([*symbols, *inputs])
    checks = [text for pair in tensors.items() for text in writer.checks(*pair, checks_gradients)]
    checks += writer.are_filled([*tensors.values(), *outputs.values()])
    operands = [writer.operand(name, (tensors | outputs).get(name)) for name in (*inputs, *outputs)]
    runner = "quiet().run(kernel, " if work.device == "cpu" else "kernel("
    running = f"{runner}{', '.join([*symbols, *operands])})"
    given = [*symbols, *inputs, *outputs]
    changed = [name for name, value in inputs.items() if value in written]
    checks += [f"(not {name}.is_inference() or in_inference_mode())" for name in changed]
    facts = f"{[*map(given.index, [*changed, *outputs])]}, {_checks_values(work)}"
    lines = [
        f"def run({', '.join(given)}): {running}",
        f"def launch({signature}):",
        f" if {' and '.join(checks) or True}:",
        *(f"  {name} = {writer.allocation(kind)}" for name, kind in outputs.items()),
        "  try:",
        f"   if is_watched(): launch_on_tape(run, {facts}, {', '.join(given)})",
        f"   else: {running}",
        "  except Declined:",
        "   pass",
        "  else:",
        *([f"   touch({_tuple(changed)})"] if changed else []),
        f"   return {_tuple([*outputs])}",
        f" return otherwise({signature})",
    ]
    exec(compile("\n".join(lines), "<framefuse launch>", "exec"), writer.namespace)
    return writer.namespace.pop("launch")


def _checks_values(work: Computation) -> bool:
    """Whether the host waits for the kernel's verdict."""
    failing = filter(can_fail, work.primitives)
    return any(node.op is not ops.CHECK or isinstance(node.args[0], Value) for node in failing)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Writer:
    """Source text holds only generated names and numbers."""

    def __init__(self, work: Computation, namespace: dict[str, Any]) -> None:
        self.namespace = {**namespace, "__name__": __name__}
        self.symbols = {symbol: f"s{position}" for position, symbol in enumerate(work.symbols)}
        self._device = work.device

    def _constant(self, item: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = item
        return name

    def _sizes(self, items: Sequence[Size]) -> str:
        return _tuple([sizes.render(size, self.symbols.__getitem__) for size in items])

    def checks(self, name: str, kind: Any, checks_gradients: bool) -> list[str]:
        strides = self._sizes(kind.strides)
        return [
            f"{name}.shape == {self._sizes(kind.shape)}",
            f"({name}.stride() == {strides} or has_strides({name}, {strides}))",
            f"{name}.dtype is {self._constant(kind.element)}",
            f"not {name}.is_neg()",
            *([f"not {name}.requires_grad"] if checks_gradients and not kind.requires_grad else []),
        ]

    def are_filled(self, kinds: Sequence[Any]) -> list[str]:
        """An empty tensor has no address."""
        lengths = dict.fromkeys(n for kind in kinds for n in kind.shape)
        doubtful = [n for n in lengths if not sizes.less(0, n).truth()]
        return [f"0 not in {self._sizes(doubtful)}"] if doubtful else []

    def allocation(self, kind: Any) -> str:
        layout = f"{self._sizes(kind.shape)}, {self._sizes(kind.strides)}"
        dtype, device = self._constant(kind.element), self._constant(kind.place)
        return f"empty({layout}, dtype={dtype}, device={device})"

    def operand(self, name: str, kind: Any) -> str:
        if kind is None or self._device != "cpu":
            return name
        dtype = halves.stored_dtype(kind)
        strides = self._sizes([stride * dtype.itemsize for stride in kind.strides])
        place = f"memory, {name}.data_ptr() - {_FIRST_ADDRESS}"
        return f"window({self._sizes(kind.shape)}, {self._constant(dtype)}, {place}, {strides})"
