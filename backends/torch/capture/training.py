"""A recording on torch's autograd tape.

One forward pass at a time has the use of its saved activations, until `backward` frees them or the
results die. A backward pass that differs from the recorded one makes the user's own calls again.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from framefuse.backends.torch.capture.recording import Recording
from framefuse.backends.torch.capture.rehearsal import in_modes, make_call
from framefuse.backends.torch.groups import is_plain_tensor

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class Pass:
    """One forward pass. `switch` hears of a backward pass that was not the recorded one."""

    def __init__(self, switch: Any, recording: Recording, inputs: Sequence[Any]) -> None:
        self._switch, self.recording, self.inputs = switch, recording, inputs
        self._versions = [tensor._version for tensor in inputs[: len(switch.stretch.tensors)]]
        self._addresses = [inputs[k].data_ptr() for k in recording.saved]
        self._random_state = recording.recorder.generator.get_state() if recording.draws else None
        recording.borrower = weakref.ref(self)

    def run(self) -> Any:
        inputs = self.inputs
        torch._C._set_grad_enabled(True)
        return _apply(self, *[inputs[k] for k in self.recording.sources])

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        recording = self.recording
        used = [k for k in recording.differentiable if cotangents[k] is not None]
        is_usual = (
            not torch.is_grad_enabled()
            and all(is_plain_tensor(cotangents[k]) for k in used)
            and [tensor.data_ptr() for tensor in saved] == self._addresses
            and self._switch.current_recorder() is recording.recorder
        )
        if not used:
            gradients: Sequence[Any] = [None] * len(recording.sources)
        elif is_usual and used == [*recording.cotangents]:
            gradients = recording.backward(cotangents)
        else:
            self._switch.surprised(set(recording.differentiable) - set(used) if is_usual else None)
            gradients = self._by_autograd(used, cotangents)
        if not _keeps_graph():
            recording.release()
        return gradients

    def _by_autograd(self, used: Sequence[int], cotangents: Sequence[Any]) -> Sequence[Any]:
        recording, stretch = self.recording, self._switch.stretch
        generator, is_recorded = recording.recorder.generator, torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [self._as_it_was(k, is_recorded) for k in range(len(self._versions))]
        values = dict(zip(stretch.inputs, (*tensors, *self.inputs[len(tensors) :]), strict=True))
        state = generator.get_state()
        try:
            if self._random_state is not None:
                generator.set_state(self._random_state)
            with in_modes(recording.modes):
                for node in stretch.rehearsed:
                    make_call(node, values)
        finally:
            generator.set_state(state)
        return torch.autograd.grad(
            [values[stretch.outputs[k]] for k in used],
            [tensors[k] for k in recording.sources],
            [cotangents[k] for k in used],
            create_graph=is_recorded,
            allow_unused=True,
        )

    def _as_it_was(self, position: int, is_recorded: bool) -> torch.Tensor:
        """Through a view of its own, an input gets no gradient by way of another input."""
        recording, tensor = self.recording, self.inputs[position]
        is_source = position in recording.sources
        kept = recording.originals.get(position, recording.inboxes.get(position))
        if tensor._version == self._versions[position] and position not in recording.originals:
            return tensor.view_as(tensor)
        if kept is None or (is_source and is_recorded):
            raise RuntimeError(
                "an input of a compiled call has been modified by an inplace operation, and this "
                "backward pass needs it: clone it first, or pass options={'cuda_graphs': False}"
            )
        return kept.clone().requires_grad_(is_source)


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Pass, *sources: Any) -> Any:
        recording, inputs = owner.recording, owner.inputs
        outputs = recording.forward(inputs)
        context.owner = owner
        context.save_for_backward(*[inputs[k] for k in recording.saved])
        context.set_materialize_grads(False)
        if len(outputs) > len(recording.differentiable):
            others = (x for k, x in enumerate(outputs) if k not in recording.differentiable)
            context.mark_non_differentiable(*[x for x in others if isinstance(x, torch.Tensor)])
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        saved = context.saved_tensors  # raises if they have been changed or freed
        gradients = context.owner.backward(saved, cotangents)
        if not _keeps_graph():
            context.owner = None
        return None, *gradients


_apply = super(torch.autograd.Function, Replayed).apply  # without the search for transforms
