"""Chooses among tilings of a kernel by timing them, on scratch memory, and remembers the winner.

By default only large matrix products are timed. `mode="max-autotune"` times every kernel that is
large enough to tell, and tries more tilings.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.compiler import triton_version
from framefuse.backends.triton.devices import Device, Gpu
from framefuse.backends.triton.lanes.loops import Lanes
from framefuse.backends.triton.programs import Builder, Program
from framefuse.backends.triton.terms import Parameter
from framefuse.backends.triton.tiling import ProductShape, Tuning, loops_of
from framefuse.graph import sizes
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType
from framefuse.runtime import diskcache
from framefuse.runtime.logs import log

_LARGE_PRODUCT = 1 << 29  # multiplications
_MEASURABLE = 1 << 16  # points
_SAMPLE_SECONDS, _SAMPLES, _MOST_REPEATS = 0.002, 4, 64
_MARGIN = 0.97  # a rival must be this much quicker than the usual choice, or noise would decide

# By the itemsize of the factors. The default mode tries the first few.
_PRODUCT_SHAPES = {
    2: [
        *[(64, 64, 128, 4, 4), (64, 64, 256, 4, 4), (128, 128, 128, 4, 4), (128, 128, 64, 4, 4)],
        *[(128, 256, 64, 8, 3), (64, 128, 64, 4, 4), (32, 32, 256, 2, 5), (64, 32, 512, 4, 3)],
    ],
    4: [
        *[(128, 64, 16, 4, 3), (128, 128, 16, 8, 3), (64, 64, 16, 2, 3), (32, 64, 32, 4, 3)],
        *[(64, 128, 16, 4, 4), (32, 32, 32, 2, 3), (128, 32, 32, 4, 2), (64, 64, 64, 8, 2)],
    ],
    8: [
        *[(64, 64, 16, 4, 3), (32, 32, 32, 4, 3), (128, 32, 16, 4, 3), (64, 64, 32, 8, 2)],
        *[(32, 64, 16, 2, 4), (16, 32, 32, 2, 3), (128, 64, 16, 8, 3), (32, 32, 16, 1, 3)],
    ],
}
_FEW = 4


@attrs.frozen
class Autotuner:
    builder: Builder
    device: Device
    is_thorough: bool

    def choose(self, kernels: Sequence[ir.Kernel]) -> list[Program]:
        return [self._best(kernel) for kernel in kernels]

    def least_seconds(self, kernel: ir.Kernel) -> float:
        """The time that the usual tiling takes or, if thorough, the quickest."""
        assert isinstance(self.device, Gpu)
        usual = self.builder.render(kernel, self.device.tuning)
        tunings = [self.device.tuning, *(self._rivals(kernel, usual) if self.is_thorough else ())]
        return min(self._race(self.device, kernel, tunings).values(), default=math.inf)

    def _best(self, kernel: ir.Kernel) -> Program:
        usual = self.builder.render(kernel, self.device.tuning)
        gpu = self.device
        if (
            not isinstance(gpu, Gpu)
            or isinstance(kernel, Attention | Lanes)
            or not _runs_on_any_data(kernel)
        ):
            return usual
        tunings = [gpu.tuning, *self._rivals(kernel, usual)]
        if len(tunings) == 1:
            return usual
        shapes = [sizes.hint(n) for array in kernel.arrays for n in array.type.shape]
        key = ("tuning", gpu.name, triton_version(), repr((usual.sources, shapes, tunings)))

        def race() -> bytes:
            seconds = self._race(gpu, kernel, tunings)
            return b"%d" % min(seconds, key=seconds.__getitem__, default=0)

        return self.builder.render(kernel, tunings[int(diskcache.get_or_build(key, race))])

    def _rivals(self, kernel: ir.Kernel, usual: Program) -> Iterator[Tuning]:
        base, work = self.device.tuning, _work(kernel)
        factors = usual.schedule.stages[0].tiling.factors
        if factors and work >= (_MEASURABLE if self.is_thorough else _LARGE_PRODUCT):
            shapes = _PRODUCT_SHAPES[max(left.dtype.itemsize for left, _ in factors.values())]
            for shape, parts in itertools.product(
                shapes if self.is_thorough else shapes[:_FEW], (0, 1, 2)
            ):
                yield attrs.evolve(base, product=ProductShape(*shape), parts=parts)
        elif not factors and self.is_thorough and work >= _MEASURABLE:
            for tile, warps in itertools.product((0.5, 1, 2, 4), (0.5, 1, 2)):
                yield attrs.evolve(base, tile=tile, warps=warps)
            yield from (attrs.evolve(base, parts=parts) for parts in (0, 0.5, 2))

    def _race(self, gpu: Gpu, kernel: ir.Kernel, tunings: Sequence[Tuning]) -> dict[int, float]:
        """The seconds that the tunings take, by position."""
        programs: dict[Any, tuple[int, Program]] = {}
        for position, tuning in enumerate(tunings):
            program = self.builder.render(kernel, tuning)
            programs.setdefault(program.sources, (position, program))
        sources = list(dict.fromkeys(itertools.chain(*programs)))
        code = dict(zip(sources, gpu.load_those_that_fit(sources)))
        seconds = {}
        try:
            bench = _Bench(gpu)
            for position, program in programs.values():
                loaded = [code[source] for source in program.sources]
                if None not in loaded:
                    seconds[position] = bench.time(program, loaded) * (1 if position else _MARGIN)
                    log("cache", "%s takes %.1f us", tunings[position], seconds[position] * 1e6)
        except MemoryError:
            log("cache", "there is no room for scratch copies, so tuning stops")
        return seconds


def _work(kernel: ir.Kernel) -> int:
    inner = (math.prod(sizes.estimate(a.extent) for a in loop.axes) for loop in loops_of(kernel))
    return math.prod(sizes.estimate(axis.extent) for axis in kernel.axes) * max(inner, default=1)


def _runs_on_any_data(kernel: ir.Kernel) -> bool:
    """Whether it stays within its arrays whatever they hold, and their sizes are known now."""
    loads = (term for term in kernel.terms if isinstance(term, ir.Load))
    stores = (statement for statement in kernel.statements if isinstance(statement, ir.Store))
    used = [size for access in (*loads, *stores) for size in access.index]  # type: ignore[attr-defined]
    used += [size for array in kernel.arrays for size in array.sizes()]
    symbols = frozenset(kernel.symbols).union(*(sizes.symbols(size) for size in used))
    axes = {axis.index for holder in (kernel, *loops_of(kernel)) for axis in holder.axes}  # type: ignore[attr-defined]
    return all(symbol.hint is not None for symbol in symbols - axes)


class _Bench:
    """Runs programs on scratch memory, so that nothing of the user's is read or written."""

    def __init__(self, gpu: Gpu) -> None:
        self._queue = gpu.scratch_queue()
        self._arguments: dict[Parameter, Any] = {}
        self._word, self._answer = self._queue.allocate(8), np.empty(1)

    def time(self, program: Program, loaded: Sequence[Any]) -> float:
        launches = [
            (code, sizes.hint(launch.programs), *map(self._argument, launch.parameters))
            for launch, code in zip(program.launches, loaded)
        ]
        once = min(self._run(launches, 1) for _ in range(2))
        repeats = min(max(int(_SAMPLE_SECONDS / once), 1), _MOST_REPEATS)
        best = min(self._run(launches, repeats) for _ in range(_SAMPLES))
        for temporary in program.schedule.temporaries:
            self._arguments.pop(temporary, None)
        return best

    def _run(self, launches: Sequence[tuple[Any, ...]], repeats: int) -> float:
        start = time.perf_counter()
        for launch in [*launches] * repeats:
            self._queue.launch(*launch)
        self._queue.download(self._word, self._answer.ctypes.data, self._answer.nbytes)
        return (time.perf_counter() - start) / repeats

    def _argument(self, parameter: Parameter) -> Any:
        if isinstance(parameter, Symbol):
            return parameter.hint
        if not isinstance(parameter.type, ArrayType):
            return 1
        if parameter not in self._arguments:
            kind = parameter.type
            reaches = [sizes.estimate((n - 1) * step) for n, step in zip(kind.shape, kind.strides)]
            before = -sum(min(reach, 0) for reach in reaches) * kind.dtype.itemsize
            size = (sum(map(abs, reaches)) + 1) * kind.dtype.itemsize
            skew = -before % 16
            self._arguments[parameter] = self._queue.allocate(skew + size).view(skew + before)
        return self._arguments[parameter]
