"""Decides, on each call, whether a stretch is replayed, recorded, or run call by call."""

from __future__ import annotations

import marshal
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from framefuse.backends.torch.capture.recording import NoRoom, Recording
from framefuse.backends.torch.capture.rehearsal import Miscast, Rehearsal
from framefuse.backends.torch.capture.stretches import Stretch
from framefuse.backends.torch.capture.tape import Unrecordable
from framefuse.backends.torch.capture.training import Pass
from framefuse.backends.torch.groups import needs_gradient
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.runtime import hook, logs
from framefuse.runtime.config import config
from framefuse.runtime.errors import warn_once

_SIGHTINGS = 2  # of one key before it is recorded; more as recordings add up
_MOST_SIGHTINGS = 100  # calls, which take about as long as recording does
_MOST_KEYS = 512
_MOST_RECORDINGS = 64  # at a time
_MOST_ALIKE = 4  # for forward passes that wait for their backward passes at the same time
_MOST_SETBACKS = 4
_IDLE_CALLS = 1000  # after which a recording makes way for a new one
_NEVER = -(2**62)  # sightings

_needs_gradient = operator.attrgetter("requires_grad")
_address = torch.Tensor.data_ptr
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_SWITCHES = [
    getattr(torch._C, name)
    for name in """
    is_grad_enabled is_inference_mode_enabled _is_any_autocast_enabled _get_deterministic_algorithms
    _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic _get_flash_sdp_enabled
    _get_mem_efficient_sdp_enabled _get_math_sdp_enabled _get_cudnn_sdp_enabled
    _get_sdp_priority_order _get_math_sdp_allow_fp16_bf16_reduction
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_bf16_reduced_precision_reduction _get_blas_preferred_backend
    """.split()
]


def _settings() -> str:
    """What decides torch's choice of kernels, and is not guarded."""
    precision = torch._C._get_fp32_precision_getter
    found = [read() for read in _SWITCHES]
    found[-1] = int(found[-1])
    found += precision("cuda", "matmul"), precision("cuda", "conv")
    return marshal.dumps(found, 2)  # type: ignore[return-value]


class Switch:
    """A function of a stretch's inputs that returns its outputs, or None if it has done nothing.

    Parameters and the `tied` inputs are used where they are, and so is any other input until it is
    seen to move. A recording serves the calls that have the same addresses, layouts and numbers.
    """

    def __init__(self, stretch: Stretch, tied: set[Value], owner: Any) -> None:
        self.stretch, self._owner = stretch, weakref.proxy(owner)
        self._open_recorder, self._insists = owner.current_recorder, owner.insists
        tensors = stretch.tensors
        weights = {k for k, value in enumerate(tensors) if value.type.cls is torch.nn.Parameter}
        self._weights, self._count = weights, len(tensors)
        self._movable = [k for k, v in enumerate(tensors) if k not in weights and v not in tied]
        self._written = [k for k, value in enumerate(tensors) if value in stretch.written]
        self._unguarded = [k for k, v in enumerate(tensors) if k not in weights or _varies(v)]
        self._is_recorded = any(map(needs_gradient, stretch.outputs))
        self._moving: list[int] = []
        self._unused: set[int] = set()  # outputs that get no gradient
        self._last_addresses: Sequence[int] = ()
        self._sightings: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._made = self._setbacks = self._calls = 0

    def current_recorder(self) -> Any:
        is_watched = torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled()
        return None if is_watched else self._open_recorder()

    def __call__(self, *inputs: Any) -> Sequence[Any] | None:
        if self._setbacks >= _MOST_SETBACKS or (self._is_recorded and _saved_tensor_hooks(True)):
            return None
        recorder = self.current_recorder()
        if recorder is None or not recorder.lock.acquire(blocking=False):
            return None
        was_recording = torch.is_grad_enabled()
        try:
            recording = self._find(recorder, inputs)
            if recording is None:
                return None
            recording.last_used = self._calls
            if self._is_recorded:
                return Pass(self, recording, inputs).run()
            torch._C._set_grad_enabled(False)
            return recording.forward(inputs)
        finally:
            torch._C._set_grad_enabled(was_recording)
            recorder.lock.release()

    def _find(self, recorder: Any, inputs: Sequence[Any]) -> Recording | None:
        self._calls += 1
        tensors = inputs[: self._count]
        checked = tensors if self._is_recorded else [tensors[k] for k in self._written]
        if any(map(torch.Tensor.is_inference, checked)) and not torch.is_inference_mode_enabled():
            return None
        addresses = [*map(_address, tensors)]
        facts = (
            recorder,
            _settings(),
            marshal.dumps([*inputs[self._count :]], 2),  # tells 0.0 from -0.0
            *map(_needs_gradient, tensors),
            *[_layout(tensors[k]) for k in self._unguarded],
        )
        for recording in self._recordings.get(key := self._key(addresses, facts), ()):
            if recording.borrower() is None:
                return recording
        if self._notice_moves(addresses):
            key = self._key(addresses, facts)
        if len(self._sightings) > _MOST_KEYS:
            self._sightings.clear()
        self._sightings[key] += 1
        wariness = self._made // 16 if self._insists else self._made**2 // 16
        if self._sightings[key] < min(_SIGHTINGS + wariness, _MOST_SIGHTINGS):
            return None
        self._sightings[key] = 0
        return hook.call_unwatched(self._record, (key, recorder, inputs), {})

    def _key(self, addresses: list[int], facts: Hashable) -> Hashable:
        fixed = [*addresses]
        for k in self._moving:
            fixed[k] = 0
        return tuple(fixed), facts

    def _notice_moves(self, addresses: Sequence[int]) -> bool:
        last, self._last_addresses = self._last_addresses or addresses, addresses
        moved = [k for k in self._movable if addresses[k] != last[k]]
        if moved:
            self._movable = [k for k in self._movable if addresses[k] == last[k]]
            self._moving = sorted(self._moving + moved)
            self._recordings.clear()
            # Until now each call was the same but for these, as far as is known.
            self._sightings = Counter({self._key([*key[0]], key[1]): 1 for key in self._sightings})  # type: ignore[index]
        return bool(moved)

    def _record(self, key: Hashable, recorder: Any, inputs: Sequence[Any]) -> Recording | None:
        if len(self._recordings.get(key, ())) >= _MOST_ALIKE:
            return None
        self._drop(lambda recording: self._calls - recording.last_used > _IDLE_CALLS)
        is_full = sum(map(len, self._recordings.values())) >= _MOST_RECORDINGS
        if is_full or not (self._insists or recorder.is_undisturbed()):
            return None
        try:
            recording = self._rehearse_and_capture(recorder, inputs)
        except Miscast as error:
            self._owner.recast(error.findings)
            return None
        except (NoRoom, torch.OutOfMemoryError) as error:
            self._sightings[key] = -_IDLE_CALLS
            self._decline(error, setbacks=0)
            return None
        except Unrecordable as error:
            self._sightings[key] = _NEVER
            self._decline(error, setbacks=1)
            return None
        except Exception as error:
            self._decline(error, setbacks=_MOST_SETBACKS)
            if not config.suppress_errors:
                raise
            warn_once(f"{self.stretch} are not put in a CUDA graph: {error}", key=str(error))
            return None
        self._made += 1
        self._recordings.setdefault(key, []).append(recording)
        forget = _forgetter(weakref.ref(self), key)
        recording.watchers = [
            weakref.ref(inputs[k].untyped_storage(), forget) for k in self._weights
        ]
        summary = f"{recording.steps} steps and {recording.size >> 20} MiB"
        logs.log("fusion", "%s: recorded as a CUDA graph of %s", self.stretch, summary)
        return recording

    def _rehearse_and_capture(self, recorder: Any, inputs: Sequence[Any]) -> Recording:
        room = recorder.room(self._insists)
        gradients = sum(x.nbytes for x in inputs[: self._count] if x.requires_grad)
        if room <= (self.stretch.result_bytes + gradients) * self._is_recorded:
            raise NoRoom("recordings would hold too much memory")
        rehearsal = Rehearsal(self.stretch, inputs, self._moving, self._unused, recorder)
        if rehearsal.draws and not recorder.may_draw:
            raise Unrecordable("it draws random numbers on a side stream")
        recording = Recording(rehearsal, recorder, room)
        recorder.recordings.add(recording)
        return recording

    def _decline(self, reason: Exception, setbacks: int) -> None:
        logs.log("fusion", "%s: no CUDA graph, as %s", self.stretch, str(reason))
        self._setbacks += setbacks
        if self._setbacks >= _MOST_SETBACKS:
            self._recordings.clear()

    def _drop(self, is_stale: Callable[[Recording], bool]) -> None:
        for key, recordings in [*self._recordings.items()]:
            if all(map(is_stale, recordings)):
                self.forget(key)

    def forget(self, key: Hashable) -> None:
        self._recordings.pop(key, None)

    def surprised(self, unused: set[int] | None) -> None:
        """By a backward pass that left out these outputs, or that no recording could serve."""
        self._recordings.clear()
        self._unused = self._unused if unused is None else unused
        reason = Unrecordable("a backward pass was not the recorded one")
        self._decline(reason, setbacks=_MOST_SETBACKS if unused is None else 1)


def _forgetter(switch: weakref.ref[Switch], key: Hashable) -> Callable[[Any], None]:
    """For when a parameter's memory is freed."""

    def forget(storage: Any) -> None:
        if (alive := switch()) is not None:
            alive.forget(key)

    return forget


def _varies(value: Value) -> bool:
    """Only an input of the graph has a name, and a layout that guards have checked."""
    return not value.name or any(map(sizes.symbols, value.sizes()))


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
