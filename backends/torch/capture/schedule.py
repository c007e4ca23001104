"""Which of a tape's steps run on each call, and which of those may run side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from framefuse.backends.torch.capture.tape import Step


def needed_steps(steps: Sequence[Step], wanted: Iterable[int]) -> list[Step]:
    """Those that the wanted buffers depend on, and those that move the random stream."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if step.is_random or not step.writes or not live.isdisjoint(step.writes):
            kept.append(step)
            live |= step.reads
    return kept[::-1]


def constant_steps(steps: Sequence[Step], given: Iterable[int]) -> list[Step]:
    """Those that can run once for all calls, such as the making of masks and position tables."""
    varying, count = set(given), -1
    while count != len(varying):
        count, constant, read = len(varying), [], set[int]()
        for step in steps:
            is_fixed = varying.isdisjoint(step.reads | step.writes) and read.isdisjoint(step.writes)
            if is_fixed and not step.is_random:
                constant.append(step)
            else:
                varying |= step.writes
                read |= step.reads
    return constant


@attrs.frozen(eq=False)
class Slot:
    """waits: positions of the slots in other lanes that must finish first.
    frees: buffers that this lane allocated and may use again from here.
    """

    step: Step
    lane: int
    waits: list[int]
    frees: list[int]


def schedule(steps: Sequence[Step], lanes: int, kept: Iterable[int]) -> list[Slot]:
    """The steps in their order, each in a lane. The `kept` buffers are never freed."""
    needs = _dependencies(steps)
    places = _assign(needs, lanes)
    last_uses: dict[int, dict[int, int]] = defaultdict(dict)
    for position, step in enumerate(steps):
        for buffer in step.reads | step.writes:
            last_uses[buffer][places[position]] = position
    seen, slots = set(kept), []
    owned: list[list[int]] = [[] for _ in range(lanes)]
    finished = [[-1] * lanes for _ in range(lanes)]  # in each lane, as far as each lane knows
    known: list[list[int]] = []  # the same, after each slot
    for position, (step, lane) in enumerate(zip(steps, places, strict=True)):
        clock, waits = finished[lane], []
        for other in sorted(needs[position], reverse=True):
            if clock[places[other]] < other:
                waits.append(other)
                clock[:] = map(max, clock, known[other])
        frees = [b for b in owned[lane] if all(clock[k] >= use for k, use in last_uses[b].items())]
        new = (step.reads | step.writes) - seen
        owned[lane] = [*(buffer for buffer in owned[lane] if buffer not in frees), *new]
        seen |= new
        clock[lane] = position
        known.append([*clock])
        slots.append(Slot(step, lane, waits, frees))
    return slots


def peak_bytes(slots: Sequence[Slot], sizes: Sequence[int], given: Iterable[int]) -> int:
    seen, held, peak = set(given), 0, 0
    for slot in slots:
        new = (slot.step.reads | slot.step.writes) - seen
        seen |= new
        held += sum(sizes[buffer] for buffer in new) - sum(sizes[buffer] for buffer in slot.frees)
        peak = max(peak, held)
    return peak


def _dependencies(steps: Sequence[Step]) -> list[set[int]]:
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    found = []
    for position, step in enumerate(steps):
        needs = {writers[buffer] for buffer in step.reads | step.writes if buffer in writers}
        for buffer in step.writes:
            needs.update(readers.pop(buffer, ()))
            writers[buffer] = position
        for buffer in step.reads - step.writes:
            readers[buffer].append(position)
        found.append(needs)
    return found


def _assign(needs: Sequence[set[int]], lanes: int) -> list[int]:
    """The longest chain gets the first lane. Any other step goes where it can start soonest."""
    if lanes == 1 or not needs:
        return [0] * len(needs)
    depths: list[int] = []
    for before in needs:
        depths.append(1 + max((depths[other] for other in before), default=0))
    chain, choices = set(), set(range(len(needs)))
    while choices:
        chain.add(link := max(choices, key=lambda position: (depths[position], position)))
        choices = needs[link]
    places: list[int] = []
    ends: list[int] = []
    tails: list[int | None] = [None] * lanes
    for position, before in enumerate(needs):
        ready = max((ends[other] for other in before), default=0)
        start, _, lane = min(
            (ready if tail is None else max(ready, ends[tail]), tail not in before, lane)
            for lane, tail in enumerate(tails)
            if (lane == 0) == (position in chain)
        )
        places.append(lane)
        ends.append(start + 1)
        tails[lane] = position
    return places
