"""The order, the loops and the live variables of a program's steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import attrs

from framefuse.tracer.code.steps import FINAL, JUMPS, Step

_READS = frozenset(
    {
        "load",
        "take",
        "delete",
        "make_cell",
        "load_cell",
        "store_cell",
        "delete_cell",
        "load_name_or_cell",
    }
)


@attrs.frozen
class Loop:
    """A natural loop. For a `for` loop, `item` is the step that tests what `next` gave."""

    head: int
    body: frozenset[int]
    stored: frozenset[str]
    item: int | None


class Flow:
    """`rank` orders steps so that, back edges aside, each comes after all that lead to it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._successors = [self._successors_of(index) for index in range(len(steps))]
        order = self._reverse_postorder()
        self.rank = {index: rank for rank, index in enumerate(order)}
        self.loops = self._find_loops(order)
        self._bits: dict[str, int] = defaultdict(lambda: 1 << len(self._bits))
        self._live = self._find_live(order)

    def is_live(self, name: str, index: int) -> bool:
        """Whether a step from `index` on may read the variable's present value."""
        return bool(self._live[index] & self._bits.get(name, 0))

    def may_leave_loop(self, index: int) -> bool:
        """Whether the step is a branch with one side inside a loop and the other outside."""
        sides = (index + 1, self._steps[index].argument[0])
        return any(
            sum(side in loop.body for side in sides) == 1 for loop in self.loops_around(index)
        )

    def only_raises(self, index: int) -> bool:
        """Whether the frame is sure to end in an exception, with no loop on the way."""
        seen, work = {index}, [index]
        while work:
            index = work.pop()
            if self._steps[index].name in ("return", "yield", "unsupported") or index in self.loops:
                return False
            work += [s for s in self._successors[index] if s not in seen]
            seen.update(self._successors[index])
        return True

    def loops_around(self, index: int) -> list[Loop]:
        """Innermost first."""
        around = (loop for loop in self.loops.values() if index in loop.body)
        return sorted(around, key=lambda loop: len(loop.body))

    def _successors_of(self, index: int) -> list[int]:
        step = self._steps[index]
        found = [] if step.handler is None else [step.handler.target]
        if step.name in JUMPS:
            found.append(step.argument[0])
        if step.name not in FINAL:
            found.append(index + 1)
        return found

    def _reverse_postorder(self) -> list[int]:
        order, seen, stack = [], {0}, [(0, iter(self._successors[0]))]
        while stack:
            index, remaining = stack[-1]
            successor = next((s for s in remaining if s not in seen), None)
            if successor is None:
                order.append(index)
                stack.pop()
            else:
                seen.add(successor)
                stack.append((successor, iter(self._successors[successor])))
        return order[::-1]

    def _find_loops(self, order: list[int]) -> dict[int, Loop]:
        predecessors: dict[int, list[int]] = defaultdict(list)
        latches: dict[int, list[int]] = defaultdict(list)
        for index in order:
            for successor in self._successors[index]:
                predecessors[successor].append(index)
                if self.rank[successor] <= self.rank[index]:
                    latches[successor].append(index)
        loops = {}
        for head, work in latches.items():
            body = {head}
            while work:
                index = work.pop()
                if index not in body and self.rank[index] > self.rank[head]:
                    body.add(index)
                    work += predecessors[index]
            stored = {self._steps[i].argument for i in body if self._steps[i].name == "store"}
            items = (i for i in range(head + 1, len(self._steps)) if not self._is_inner(i))
            last = next(items, len(self._steps)) - 1
            item = last if self._steps[last].name == "next_item" else None
            loops[head] = Loop(head, frozenset(body), frozenset(stored), item)
        return loops

    def _is_inner(self, index: int) -> bool:
        return self._steps[index].offset is None

    def _find_live(self, order: list[int]) -> list[int]:
        live = [0] * len(self._steps)
        changed = True
        while changed:
            changed = False
            for index in reversed(order):
                step, bits = self._steps[index], 0
                for successor in self._successors[index]:
                    bits |= live[successor]
                if step.name == "store":
                    bits &= ~self._bits[step.argument]
                elif step.name in _READS:
                    bits |= self._bits[step.argument]
                if bits != live[index]:
                    live[index], changed = bits, bool(self.loops)
        return live
