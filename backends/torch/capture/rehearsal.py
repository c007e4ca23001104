"""Takes a stretch's tape, forward and backward, by running it on stand-ins."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from framefuse.backends.torch.capture import copies
from framefuse.backends.torch.capture.stretches import Role, Stretch
from framefuse.backends.torch.capture.tape import Tape, Unrecordable, Window
from framefuse.backends.torch.groups import is_tensor, is_view, needs_gradient
from framefuse.graph.ir import Node, Value, leaves, map_leaves

_AUTOCAST_DEVICES = ("cpu", "cuda")
Modes = tuple[bool, Sequence[tuple[bool, torch.dtype]]]  # of gradients, and of autocast


class Miscast(Exception):
    """Some calls do not have the roles that their types suggested."""

    def __init__(self, findings: dict[Node, tuple[Role, str]]) -> None:
        self.findings = findings


def current_modes() -> Modes:
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return torch.is_grad_enabled(), [(enabled(name), dtype(name)) for name in _AUTOCAST_DEVICES]


@contextlib.contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    def enter(grad: bool, autocast: Sequence[tuple[bool, torch.dtype]]) -> None:
        torch._C._set_grad_enabled(grad)
        for name, (enabled, dtype) in zip(_AUTOCAST_DEVICES, autocast, strict=True):
            torch.set_autocast_enabled(name, enabled)
            torch.set_autocast_dtype(name, dtype)

    outer = current_modes()
    enter(*modes)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()
        enter(*outer)


def plainly() -> Any:
    """With neither gradients nor autocast."""
    return in_modes((False, [(False, dtype) for _, dtype in current_modes()[1]]))


def make_call(node: Node, values: dict[Value, Any]) -> None:
    assert node.call is not None
    args, kwargs = map_leaves(
        lambda leaf: values[leaf] if type(leaf) is Value else leaf, (node.args, node.kwargs)
    )
    returned = node.call.target(*args, **kwargs)
    for result, path in zip(node.results, node.call.paths, strict=True):
        values[result] = returned
        for index in path:
            values[result] = values[result][index]


class Rehearsal:
    """Inputs and outputs are named by their positions in the stretch.

    inboxes: for each input that moves between calls, the tensor that it is copied to.
    given: the real storage of each buffer that the tape starts with.
    touched: the inputs whose versions change.
    originals: where the forward steps keep each written input as it was.
    cotangents, gradients: by output and by input. Both are empty if nothing is recorded.
    """

    def __init__(
        self,
        stretch: Stretch,
        inputs: Sequence[Any],
        moving: Collection[int],
        unused: Collection[int],
        recorder: Any,
    ) -> None:
        self.stretch, self.modes = stretch, current_modes()
        self.given: dict[int, Any] = {}
        self.originals: dict[int, Window] = {}
        self.cotangents: dict[int, torch.Tensor] = {}
        self.gradients: dict[int, Window] = {}
        self.written = [k for k, value in enumerate(stretch.tensors) if value in stretch.written]
        state = recorder.generator.get_state()
        try:
            with recorder.watching_waits() as self._waits, in_modes(self.modes):
                self.tape = Tape(recorder.place)
                stand_ins = self._stand_ins(inputs, moving)
                outputs = self._forward(stand_ins)
                self.forward_steps = len(self.tape.steps)
                self._backward(stand_ins, outputs, unused)
            self.draws = not torch.equal(state, recorder.generator.get_state())
        finally:
            recorder.generator.set_state(state)

    def _stand_ins(self, inputs: Sequence[Any], moving: Collection[int]) -> list[Any]:
        """Each is a new leaf, so that neither hooks nor autocast's cache know it."""
        stand_ins, self.buffers = [*inputs], []
        with torch.inference_mode(False), torch.no_grad():
            self.inboxes = {k: copies.inbox_for(inputs[k]) for k in moving}
            clones = {inputs[k].untyped_storage(): None for k in self.written}
            clones = {storage: storage.clone() for storage in clones}  # type: ignore[misc]
            for k, tensor in enumerate(inputs[: len(self.stretch.tensors)]):
                real = self.inboxes.get(k, tensor)
                if real.is_conj() or real.is_neg():
                    raise Unrecordable("an input is a lazy view")
                storage = real.untyped_storage()
                stand_ins[k] = real.new_empty(0).set_(
                    clones.get(storage, storage), real.storage_offset(), real.shape, real.stride()
                )
                stand_ins[k].requires_grad_(tensor.requires_grad)
                self.buffers.append(self.tape.window(stand_ins[k]).buffer)
                self.given[self.buffers[k]] = storage
        return stand_ins

    def _forward(self, stand_ins: list[Any]) -> list[Any]:
        stretch, tape = self.stretch, self.tape
        values = dict(zip(stretch.inputs, stand_ins, strict=True))
        versions = {k: stand_ins[k]._version for k in self.written}
        last_uses = {value: node for node in stretch.rehearsed for value in node.operands()}
        wanted, repeated = set(stretch.outputs), set(stretch.repeated)
        owned, findings = set(self.given), {}
        with tape:
            if self.written and any(map(needs_gradient, stretch.outputs)):
                self._keep_originals(stand_ins)
            for node in stretch.rehearsed:
                try:
                    self._call(node, values)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    findings[node] = Role.BARRIER, str(error).partition("\n")[0]
                    break
                for value in filter(is_tensor, wanted.intersection(node.results)):
                    buffer = tape.window(values[value]).buffer
                    if buffer in owned or not copies.is_dense(values[value]):
                        tape.complaints.append("its result is not a new, dense tensor")
                    owned.add(buffer)
                if tape.complaints:
                    findings[node], tape.complaints = (Role.BARRIER, tape.complaints[0]), []
                elif node in repeated and is_view(node) and not self._is_view(node, values):
                    findings[node] = Role.WORK, "it copies"
                for value in node.operands():
                    if last_uses[value] is node and value not in wanted:
                        del values[value]
        if findings:
            raise Miscast(findings)
        outputs = [values[value] for value in stretch.outputs]
        pairs = [pair for pair in zip(stretch.outputs, outputs) if is_tensor(pair[0])]
        if any(needs_gradient(value) != tensor.requires_grad for value, tensor in pairs):
            raise Unrecordable("a tensor has come to need a gradient in place")
        self.outputs = [tape.window(x) if isinstance(x, torch.Tensor) else x for x in outputs]
        self.touched = [k for k, version in versions.items() if stand_ins[k]._version != version]
        return outputs

    def _keep_originals(self, stand_ins: list[Any]) -> None:
        """For when the backward pass has to make the calls again."""
        if any(self.buffers.count(self.buffers[k]) > 1 for k in self.written):
            raise Unrecordable("it writes to an input that shares memory with another")
        with torch.no_grad():
            written = [stand_ins[k] for k in self.written]
            kept = copies.cloner(written)(written)
        self.originals = dict(zip(self.written, map(self.tape.window, kept), strict=True))

    def _call(self, node: Node, values: dict[Value, Any]) -> None:
        tape, written = self.tape, [values[value] for value in node.writes]
        tape.suspects = frozenset(tape.window(tensor).buffer for tensor in written)
        literals, waits = tape.literals, len(self._waits)
        make_call(node, values)
        if len(self._waits) - waits > tape.literals - literals:  # a literal is uploaded only once
            tape.complaints.append("it waits for the device")
        if any(x.grad_fn is not None and tape.window(x).buffer in self.given for x in written):
            raise Unrecordable("autograd records a write to an input")
        tape.suspects = frozenset()
        nested = leaves(
            [arg for arg in (*node.args, *node.kwargs.values()) if type(arg) is not Value]
        )
        if tape.literals > literals and any(type(x) is Value and is_tensor(x) for x in nested):
            tape.complaints.append("it may read tensors into a new one")

    def _is_view(self, node: Node, values: dict[Value, Any]) -> bool:
        bases = {self.tape.window(values[value]).buffer for value in node.aliases}
        return all(
            self.tape.window(values[v]).buffer in bases for v in filter(is_tensor, node.results)
        )

    def _backward(self, stand_ins: list[Any], outputs: list[Any], unused: Collection[int]) -> None:
        tape, values = self.tape, self.stretch.outputs
        self.differentiable = [k for k, value in enumerate(values) if needs_gradient(value)]
        if not self.differentiable:
            return
        sources = [k for k in range(len(self.buffers)) if stand_ins[k].requires_grad]
        self.cotangents = {
            k: torch.zeros_like(outputs[k]) for k in self.differentiable if k not in unused
        }
        for cotangent in self.cotangents.values():
            self.given[tape.window(cotangent).buffer] = cotangent.untyped_storage()
        self._waits.clear()
        # On this thread, whose library handles and plans the capture will use.
        with plainly(), torch.autograd.set_multithreading_enabled(False), tape:
            gradients = torch.autograd.grad(
                [outputs[k] for k in self.cotangents],
                [stand_ins[k] for k in sources],
                [*self.cotangents.values()],
                allow_unused=True,
            )
            for k, gradient in zip(sources, gradients, strict=True):
                if gradient is not None:
                    dense = gradient if copies.is_dense(gradient) else gradient.contiguous()
                    if not tape.knows(dense) or dense.is_conj() or dense.is_neg():
                        raise Unrecordable("a gradient is not a plain tensor")
                    self.gradients[k] = tape.window(dense)
        for complaint in tape.complaints + ["it waits for the device"] * len(self._waits):
            raise Unrecordable(f"in the backward pass, {complaint}")
