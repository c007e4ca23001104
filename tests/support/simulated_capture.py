"""CUDA graph capture, acted out on the CPU.

As on a GPU, a capture runs nothing, and a replay always reads and writes the same memory. Lanes
take turns at random, so a missing wait or an early free gives a wrong answer.
"""

import contextlib
import copy
import random
import threading
import weakref

import torch


class SimulatedGraph:
    def __init__(self, slots, memory):
        self._slots, self._memory = slots, memory
        self._given = dict(memory.storages)
        before = {storage: storage.clone() for storage in self._given.values()}
        with torch.random.fork_rng([]):
            self._made = self._play(memory)
        for storage, contents in before.items():
            storage.copy_(contents)
        for buffer in self._made:
            memory.storages[buffer].fill_(255)

    def _play(self, memory):
        """Returns the buffers that it made and did not free."""
        waiting, finished, freed = dict(enumerate(self._slots)), set(), set()
        while waiting:
            heads = {slot.lane: position for position, slot in reversed(waiting.items())}
            draws = [position for position, slot in waiting.items() if slot.step.is_random]
            # On a GPU, which numbers a step draws is settled in the order of the capture.
            ready = [
                position
                for position in heads.values()
                if finished.issuperset(waiting[position].waits) and position not in draws[1:]
            ]
            slot = waiting.pop(position := random.choice(ready))
            for buffer in slot.frees:
                memory.storages.pop(buffer)
            freed.update(slot.frees)
            assert freed.isdisjoint(slot.step.reads | slot.step.writes)
            memory.play(slot.step)
            finished.add(position)
        return memory.storages.keys() - self._given.keys()

    def replay(self):
        memory = copy.copy(self._memory)
        memory.storages = dict(self._given)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for buffer in self._play(memory) & self._made & self._memory.storages.keys():
                self._memory.storages[buffer].copy_(memory.storages[buffer])


class SimulatedRecorder:
    place, lanes, may_draw, generator = torch.device("cpu"), 3, True, torch.default_generator

    def __init__(self):
        self.lock, self.recordings = threading.Lock(), weakref.WeakSet()

    def prepare(self):
        pass

    def reserved_bytes(self):
        return 0

    def room(self, insists):
        return 1 << 28

    def is_undisturbed(self):
        return True

    def watching_waits(self):
        return contextlib.nullcontext([])

    def capture(self, passes, memory, is_shared):
        return [SimulatedGraph(slots, memory) for slots in passes]
