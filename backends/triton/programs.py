"""A kernel of the plan as launches: rendered, and then loaded on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.writers import WRITERS
from framefuse.backends.triton.devices import Device
from framefuse.backends.triton.lanes.loops import Lanes
from framefuse.backends.triton.render import StageWriter
from framefuse.backends.triton.source import KernelSource
from framefuse.backends.triton.stages import Schedule, schedule
from framefuse.backends.triton.terms import Launch, Parameter
from framefuse.backends.triton.tiling import Tuning
from framefuse.runtime.cuda.numpy_arrays import CopyingKernel
from framefuse.runtime.logs import log


@attrs.frozen(eq=False)
class Program:
    """A launch for each stage of the schedule and, once loaded, what a queue takes for each."""

    schedule: Schedule
    launches: tuple[Launch, ...]
    loaded: tuple[Any, ...] = ()

    @property
    def sources(self) -> tuple[KernelSource, ...]:
        return tuple(launch.source for launch in self.launches)


@attrs.frozen
class Builder:
    device: Device
    library: str
    is_aligned: Callable[[Parameter], bool]

    def render(self, kernel: ir.Kernel, tuning: Tuning) -> Program:
        if isinstance(kernel, Lanes):
            return Program(Schedule((), (), (), kernel.origins), (kernel.launch,))
        if isinstance(kernel, Attention):
            writer = WRITERS[type(kernel)](kernel, tuning, self.library)
            return Program(Schedule((writer.stage,), (), ()), (writer.launch(self.is_aligned),))
        scheduled = schedule(kernel, tuning)
        writers = (StageWriter(stage, self.library) for stage in scheduled.stages)
        return Program(scheduled, tuple(writer.launch(self.is_aligned) for writer in writers))

    def load(self, programs: Sequence[Program]) -> list[Program]:
        """All at once, so that they compile in parallel."""
        sources = list(dict.fromkeys(source for program in programs for source in program.sources))
        for source in sources:
            log("output_code", "%s", source)
        code = dict(zip(sources, self.device.load(sources)))

        def loaded(launch: Launch) -> Any:
            kernel = code[launch.source]
            return CopyingKernel(kernel, launch.writes) if self.library == "numpy" else kernel

        return [attrs.evolve(p, loaded=tuple(map(loaded, p.launches))) for p in programs]
