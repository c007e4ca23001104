"""A fused group on torch's autograd tape.

Only inputs are saved, and the backward kernel computes the rest again. So torch's own calls can
stand in for it at any time, as they do for second derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.torch.groups import is_plain_tensor, is_tensor, needs_gradient, packed
from framefuse.backends.torch.halves import ROUNDED
from framefuse.backends.torch.kernels import Batch, Computation
from framefuse.backends.torch.launch import launcher
from framefuse.graph import autodiff, ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import TensorType, contiguous_strides
from framefuse.runtime import hook
from framefuse.runtime.config import config
from framefuse.runtime.errors import warn_once

Function = Callable[..., Any]

autodiff.PARTIALS[ROUNDED.name] = (lambda gradient, operands: gradient,)


class Backward:
    """The backward pass of a computation, compiled when it is first run.

    Positions count through the forward pass's arguments: the symbols, then the inputs.
    """

    def __init__(self, forward: Computation, by_torch: Function, name: str, batch: Batch) -> None:
        self.by_torch, self._name, self._batch = by_torch, f"the gradient of {name}", batch
        self._symbols = forward.symbols
        self._inputs = dict(enumerate(forward.inputs, len(forward.symbols)))
        self.differentiable = [needs_gradient(value) for value, _ in forward.outputs]
        self.constant = [
            k for k, v in self._inputs.items() if is_tensor(v) and not needs_gradient(v)
        ]
        cotangents = {v: Value(_dense(kind)) for v, kind in forward.outputs if needs_gradient(v)}
        wanted = {k: value for k, value in self._inputs.items() if needs_gradient(value)}
        held = [node.result for node in forward.primitives if node.op is ops.HELD]
        primitives, gradients = autodiff.backward(
            forward.primitives, [*wanted.values()], cotangents, constants=held
        )
        found = {k: gradient for k, gradient in zip(wanted, gradients) if gradient is not None}
        read = {value for node in primitives for value in node.operands()}
        self.saved = [k for k, value in self._inputs.items() if is_tensor(value) and value in read]
        self.numbers = [*range(len(forward.symbols))]
        self.numbers += [k for k, value in self._inputs.items() if not is_tensor(value)]
        kinds = {k: packed(attrs.evolve(wanted[k].type, cls=torch.Tensor)) for k in found}
        self._sources = _sharing(found, primitives, kinds)
        self._computed = [*dict.fromkeys(self._sources.values())]
        given = [self._inputs[k] for k in (*self.numbers[len(forward.symbols) :], *self.saved)]
        self._work = attrs.evolve(
            forward,
            inputs=[*given, *cotangents.values()],
            primitives=primitives,
            outputs=[(found[k], kinds[k]) for k in self._computed],
        )
        batch.expect(self._work, self._name)

    @functools.cached_property
    def _launch(self) -> Function:
        """Compiled code may call `backward`, and its hook must not watch the compiler."""
        return hook.call_unwatched(self._compile, (), {})

    def _compile(self) -> Function:
        try:
            kernel = self._batch.kernel(self._work, self._name)
        except Exception as error:
            if not config.suppress_errors:
                raise
            warn_once(f"{self._name} is left to torch: {error}", key=str(error))
            return _nothing
        return launcher(self._work, kernel, _nothing)

    def __call__(
        self, numbers: Sequence[Any], saved: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Any]:
        """A gradient or None for each argument."""
        gradients: list[Any] = [None] * (len(self._symbols) + len(self._inputs))
        given = [each for each, used in zip(cotangents, self.differentiable) if used]
        found = None
        if not torch.is_grad_enabled() and all(map(is_plain_tensor, given)):
            found = self._launch(*numbers, *saved, *[each.contiguous() for each in given])
        if found is None:
            for position, gradient in self._by_autograd(numbers, saved, cotangents).items():
                gradients[position] = gradient
            return gradients
        for position, gradient in zip(self._computed, found):
            gradients[position] = gradient
        for position, source in self._sources.items():
            gradients[position] = gradients[source]
        return gradients

    def _by_autograd(
        self, numbers: Sequence[Any], saved: Sequence[Any], cotangents: Sequence[Any]
    ) -> dict[int, Any]:
        used = [k for k, cotangent in enumerate(cotangents) if cotangent is not None]
        if not used or not self._sources:
            return {}
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through a view of its own, an input gets no gradient by way of another input.
            arguments = dict(zip(self.numbers, numbers)) | {
                k: tensor.view_as(tensor) for k, tensor in zip(self.saved, saved)
            }
            for k in self._inputs.keys() - arguments.keys():
                arguments[k] = self._stand_in(self._inputs[k].type, numbers)
            outputs = self.by_torch(*(arguments[k] for k in sorted(arguments)))
        # A parameter may have been frozen since the forward pass.
        wanted = [k for k in self._sources if arguments[k].requires_grad]
        used = [k for k in used if outputs[k].requires_grad]
        if not used or not wanted:
            return {}
        gradients = torch.autograd.grad(
            [outputs[k] for k in used],
            [arguments[k] for k in wanted],
            [cotangents[k] for k in used],
            create_graph=is_recorded,
            allow_unused=True,
        )
        return dict(zip(wanted, gradients))

    def _stand_in(self, kind: Any, numbers: Sequence[Any]) -> torch.Tensor:
        """For an input whose values no gradient depends on."""
        known = dict(zip(self._symbols, numbers))
        measured: Any = [sizes.substitute(size, known) for size in kind.shape + kind.strides]
        shape, strides = measured[: kind.ndim], measured[kind.ndim :]
        reach = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
        ones = torch.ones(reach, dtype=kind.element, device=kind.place)
        return ones.as_strided(shape, strides).detach().requires_grad_(kind.requires_grad)


def _nothing(*arguments: Any) -> None:
    return None


def _sharing(gradients: dict[int, Value], primitives: Sequence[Node], kinds: Any) -> dict[int, int]:
    """For each position, the first whose gradient is the same, as those of a sum's terms are."""
    copied = {node.result: node.args[0] for node in primitives if node.op is ops.CAST}
    first: dict[Any, int] = {}
    return {k: first.setdefault((copied.get(g, g), kinds[k]), k) for k, g in gradients.items()}


def _dense(kind: TensorType) -> TensorType:
    return attrs.evolve(kind, strides=contiguous_strides(kind.shape), requires_grad=False)


def recorded(launch: Function, backward: Backward) -> Function:
    """`launch`, with `backward` as its node on the tape."""
    buffers = frozenset(backward.constant)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *arguments: Any) -> Any:
            outputs = launch(*arguments)
            context.numbers = [arguments[k] for k in backward.numbers]
            # An assignment to the `data` of a buffer does not reach a detached one.
            context.save_for_backward(
                *[arguments[k].detach() if k in buffers else arguments[k] for k in backward.saved]
            )
            context.set_materialize_grads(False)
            if not all(backward.differentiable):
                pairs = zip(outputs, backward.differentiable)
                context.mark_non_differentiable(*[each for each, used in pairs if not used])
            return outputs

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> Any:
            saved = context.saved_tensors if backward.saved else ()  # none was freed, then
            return tuple(backward(context.numbers, saved, cotangents))

    apply = super(torch.autograd.Function, Fused).apply  # without the search for transforms

    def run(*arguments: Any) -> Any:
        for position in backward.constant:
            if arguments[position].requires_grad:  # it has come to need one in place
                return backward.by_torch(*arguments)
        for position in backward.saved:
            if arguments[position].is_inference():  # which cannot be saved, and may not need to be
                return backward.by_torch(*arguments)
        return apply(*arguments)

    return run
