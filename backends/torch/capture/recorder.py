"""All that capture asks of the GPU. Tests put a stand-in for the CPU in its place."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from framefuse.backends.torch.capture.schedule import Slot
from framefuse.backends.torch.capture.tape import Memory, Unrecordable
from framefuse.runtime.cuda import driver

_LANES = 4
_MOST_STREAMS = 4  # of the user's, on each device
_SHARE, _INSISTENT_SHARE = 1 / 16, 1 / 4  # of the device's memory, for all recordings together
_NON_BLOCKING = 1
# A thread with no other code on its stack is an idle one of a pool, or torch's own.
_WAITING = {*sys.stdlib_module_names, "torch"}
_WAITED = "synchronizing CUDA operation"

_recorders: dict[tuple[int, int], Recorder] = {}
_capturing = threading.Lock()


def current_recorder(place: torch.device) -> Recorder | None:
    """The one for the current stream, unless that is in a capture of the user's."""
    index = place.index
    if torch._C._cuda_getDevice() != index or torch._C._cuda_isCurrentStreamCapturing():
        return None
    key = index, torch._C._cuda_getCurrentRawStream(index)
    found = _recorders.get(key)
    if found is None and sum(other == index for other, _ in [*_recorders]) < _MOST_STREAMS:
        found = _recorders.setdefault(key, Recorder(place))
    return found


class Recorder:
    """Captures the graphs that are replayed on one stream, and so never run at the same time.

    They share the lanes' cuBLAS workspaces, and those with no backward pass share their memory.
    `lock` is held from the first copy into a recording to the last copy out.
    """

    def __init__(self, place: torch.device) -> None:
        self.place, self.lanes, self.lock = place, _LANES, threading.Lock()
        self.generator = torch.cuda.default_generators[place.index]
        # All of torch's graphs read the generator's position from the same device memory.
        self.may_draw = torch.cuda.current_stream(place) == torch.cuda.default_stream(place)
        self.recordings: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sharing: weakref.WeakSet[Any] = weakref.WeakSet()
        self._streams: list[torch.cuda.Stream] = []
        self._workspaces: Any = None

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.place)

    def room(self, insists: bool) -> int:
        """How many more bytes recordings may hold."""
        free, total = torch.cuda.mem_get_info(self.place)
        peers = (each for each in [*_recorders.values()] if each.place == self.place)
        held = sum(recording.size for each in peers for recording in [*each.recordings])
        return int(min(total * (_INSISTENT_SHARE if insists else _SHARE) - held, free / 2))

    @staticmethod
    def is_undisturbed() -> bool:
        """Whether no other thread is likely to draw or to synchronise, which a capture forbids."""
        frames = sys._current_frames()
        for thread in threading.enumerate():
            frame = None if thread is threading.current_thread() else frames.get(thread.ident or 0)
            while frame is not None:
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                if package not in _WAITING and ("torch" in frame.f_globals or not thread.daemon):
                    return False
                frame = frame.f_back
        return True

    @contextlib.contextmanager
    def watching_waits(self) -> Iterator[list[Any]]:
        """Gives a list that grows whenever torch waits for the device."""
        waits: list[Any] = []
        level = torch._C._cuda_get_sync_debug_mode()

        def note(message: Any, *details: Any) -> None:
            if _WAITED in str(message):
                waits.append(message)

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = note  # type: ignore[assignment]
            torch._C._cuda_set_sync_debug_mode(max(level, 1))
            try:
                yield waits
            finally:
                torch._C._cuda_set_sync_debug_mode(level)

    def capture(
        self, passes: Sequence[Sequence[Slot]], memory: Memory, is_shared: bool
    ) -> list[Any]:
        """A graph for each pass. No kernel of theirs runs."""
        sibling = next(iter(self._sharing), None) if is_shared else None
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        current, was_collecting = torch.cuda.current_stream(self.place), gc.isenabled()
        with _capturing:
            gc.disable()  # a finaliser might wait for the device
            try:
                graphs = [self._capture(slots, memory, pool) for slots in passes]
            finally:
                torch.cuda.set_stream(current)
                if was_collecting:
                    gc.enable()
                for stream in self._streams:
                    current.wait_stream(stream)
        self._sharing.update(graphs if is_shared else ())
        return graphs

    def prepare(self) -> None:
        """Gives each lane its workspaces, in a pool that lasts: torch may free them at any time."""
        if self._workspaces is None:
            gpu = driver.device(self.place.index)
            with gpu.current():
                create = ctypes.c_void_p, "cuStreamCreate", _NON_BLOCKING
                handles = [gpu.driver.ask(*create) for _ in range(self.lanes)]
            self._streams = [torch.cuda.ExternalStream(each, self.place) for each in handles]
            self._workspaces = torch.cuda.MemPool()
        square = torch.zeros(16, 16, device=self.place)
        current = torch.cuda.current_stream(self.place)
        with torch.cuda.use_mem_pool(self._workspaces, self.place):
            for stream in self._streams:
                stream.wait_stream(current)
                with torch.cuda.stream(stream):
                    torch.addmm(square[0], square, square @ square)
        for stream in self._streams:
            current.wait_stream(stream)

    def _capture(self, slots: Sequence[Slot], memory: Memory, pool: Any) -> Any:
        first, graph = self._streams[0], torch.cuda.CUDAGraph()
        others = [self._streams[lane] for lane in {slot.lane for slot in slots} - {0}]
        awaited = {position for slot in slots for position in slot.waits}
        events: dict[int, Any] = {}
        torch.cuda.set_stream(first)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for stream in others:
                stream.wait_stream(first)
            for position, slot in enumerate(slots):
                torch.cuda.set_stream(stream := self._streams[slot.lane])
                for other in slot.waits:
                    stream.wait_event(events[other])
                for buffer in slot.frees:
                    del memory.storages[buffer]
                memory.play(slot.step)
                if position in awaited:
                    events[position] = stream.record_event()
        except BaseException as error:
            self._abandon(graph, others, pool)
            if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
                raise Unrecordable(f"{slot.step.target} fails in a capture: {error}") from None
            raise
        self._end(graph, others)
        return graph

    def _end(self, graph: Any, others: Sequence[Any]) -> None:
        torch.cuda.set_stream(first := self._streams[0])
        try:
            for stream in others:
                first.wait_stream(stream)
        finally:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the graph is empty
                graph.capture_end()

    def _abandon(self, graph: Any, others: Sequence[Any], pool: Any) -> None:
        """After a capture that the driver has spoilt, torch still believes that it is in one."""
        try:
            self._end(graph, others)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.place.index, pool)
                torch._C._cuda_releasePool(self.place.index, pool)
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self.place)  # takes the runtime's last error
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            self._end(empty, ())
