"""The vector instruction sets that kernels are written for."""

from __future__ import annotations

import functools

import attrs

from framefuse.runtime import cpu


@attrs.frozen
class Machine:
    """`library/machines/<name>.c`, if there is one, replaces portable definitions.

    features: what the processor must have.
    has_masks: whether a load or store of some lanes is as fast as one of all.
    picks_bytes: whether it has an instruction for `ff_vpick_bytes`.
    has_fma: without it, transcendental functions are left to libm.
    """

    name: str
    features: frozenset[str]
    vector_bytes: int
    has_masks: bool = False
    picks_bytes: bool = True
    has_fma: bool = True


AVX2 = Machine("avx2", frozenset(["avx2", "fma", "f16c", "bmi2"]), 32)
AVX512 = Machine(
    "avx512", AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, 64, has_masks=True
)
NEON = Machine("neon", frozenset(["asimd"]), 16)
PORTABLE = Machine("portable", frozenset(), 16, picks_bytes=False, has_fma=False)

MACHINES = (AVX512, AVX2, NEON, PORTABLE)  # the first that the processor can run is taken


@functools.cache
def this_machine() -> Machine:
    return next(machine for machine in MACHINES if machine.features <= cpu.features())
