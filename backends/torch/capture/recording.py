"""A stretch as a CUDA graph, with a second one for its backward pass.

Its memory is never handed out: inputs that move are copied in, and all results are copied out.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framefuse.backends.torch.capture import copies, schedule
from framefuse.backends.torch.capture.rehearsal import Rehearsal, plainly
from framefuse.backends.torch.capture.stretches import MOST_BYTES_PER_CALL
from framefuse.backends.torch.capture.tape import Memory, Step, Unrecordable, Window

_MOST_COPIED_PER_STEP = 6 << 20  # bytes; copying more takes longer than a call from Python


class NoRoom(Unrecordable):
    pass


class Recording:
    """borrower: gives whatever still needs the saved activations, or None.
    saved: the inputs that the backward graph reads where they are.
    """

    def __init__(self, rehearsal: Rehearsal, recorder: Any, room: int) -> None:
        self.recorder, self.modes, self.draws = recorder, rehearsal.modes, rehearsal.draws
        self.inboxes, self.cotangents = rehearsal.inboxes, rehearsal.cotangents
        self.sources, self.differentiable = [*rehearsal.gradients], rehearsal.differentiable
        self.written, self._touched = rehearsal.written, rehearsal.touched
        self.borrower: Callable[[], Any] = _nobody
        self.last_used = 0
        self.watchers: list[weakref.ref[Any]] = []
        tensors = {k: x for k, x in enumerate(rehearsal.outputs) if type(x) is Window}
        self._outputs, self._places = rehearsal.outputs, [*tensors]
        with torch.inference_mode(False), plainly():
            recorder.prepare()
            before = recorder.reserved_bytes()
            memory = self._capture(rehearsal, [*tensors.values()], room)
            self._results = [*map(memory.tensor, tensors.values())]
            self._gradients = [*map(memory.tensor, rehearsal.gradients.values())]
            self.originals = {k: memory.tensor(x) for k, x in rehearsal.originals.items()}
            self._fill = copies.filler([*self.inboxes.values()])
        self.size = max(recorder.reserved_bytes() - before, 0)
        self.size += sum(x.nbytes for x in (*self.inboxes.values(), *self.cotangents.values()))
        self._clone_results = copies.cloner(self._results)
        self._clone_gradients = copies.cloner(self._gradients)

    def _capture(self, rehearsal: Rehearsal, results: list[Window], room: int) -> Memory:
        tape, given = rehearsal.tape, rehearsal.given
        taken = [*results, *rehearsal.gradients.values()]
        wanted = {window.buffer for window in (*taken, *rehearsal.originals.values())}
        steps = schedule.needed_steps(tape.steps, wanted | given.keys())
        if not _used(steps) | wanted <= _written(steps) | given.keys() | tape.empty_buffers():
            raise Unrecordable("it uses memory that was filled behind torch's back")
        once = schedule.constant_steps(steps, given)
        varying = set(steps).difference(once)
        forward = [step for step in tape.steps[: rehearsal.forward_steps] if step in varying]
        backward = [step for step in tape.steps[rehearsal.forward_steps :] if step in varying]
        inputs = {rehearsal.buffers[k] for k in rehearsal.written}
        if not _written(forward).intersection(rehearsal.buffers) <= inputs:
            raise Unrecordable("it writes to an input unannounced")
        saved = _used(backward) & _used(forward).union(rehearsal.buffers)
        if self.differentiable and (not saved or saved & _written(backward)):
            raise Unrecordable("its backward pass saves nothing, or changes what is saved")
        self.saved = [k for k, b in enumerate(rehearsal.buffers) if b in saved]
        self.saved = [k for k in self.saved if k not in self.inboxes]
        kept = wanted | given.keys() | saved | _written(once)
        lanes = self.recorder.lanes
        passes = [schedule.schedule(part, lanes, kept) for part in (forward, backward) if part]
        copied = [
            *(window.buffer for window in taken),
            *(rehearsal.buffers[k] for k in self.inboxes),
        ]
        self.steps = len(varying)
        if (
            not forward
            or sum(tape.sizes[b] for b in copied) > self.steps * _MOST_COPIED_PER_STEP
            or sum(tape.sizes[b] for b in _written(steps) - inputs)
            > self.steps * MOST_BYTES_PER_CALL
        ):
            raise Unrecordable("it would gain nothing")
        slots = [slot for each in passes for slot in each]
        if schedule.peak_bytes(slots, tape.sizes, given) > room:
            raise NoRoom("recordings would hold too much memory")
        memory = Memory(tape, dict(given))
        for step in once:
            memory.play(step)
        for buffer in _written(once) - _used([*varying]) - wanted:
            del memory.storages[buffer]
        self._graphs = self.recorder.capture(passes, memory, is_shared=not self.differentiable)
        # A graph holds addresses only. Kernels, constants and activations must outlive it.
        self._held = [memory.storages.get(b) for b in kept - given.keys()], steps
        return memory

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        """Grad mode must be off."""
        if self.inboxes:
            self._fill([inputs[k] for k in self.inboxes])
        self._graphs[0].replay()
        if self._touched:
            torch.autograd.graph.increment_version([inputs[k] for k in self._touched])
        outputs = [*self._outputs]
        for place, result in zip(self._places, self._clone_results(self._results)):
            outputs[place] = result
        return outputs

    def backward(self, cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each of the `sources`."""
        for k, inbox in self.cotangents.items():
            inbox.copy_(cotangents[k])
        self._graphs[1].replay()
        return self._clone_gradients(self._gradients)

    def release(self) -> None:
        self.borrower = _nobody


def _nobody() -> None:
    return None


def _written(steps: Sequence[Step]) -> set[int]:
    return {buffer for step in steps for buffer in step.writes}


def _used(steps: Sequence[Step]) -> set[int]:
    return {buffer for step in steps for buffer in step.reads | step.writes}
