"""The instruction set that every Python version is translated into."""

from __future__ import annotations

from typing import Any, NamedTuple

JUMPS = frozenset({"jump", "branch", "next_item"})  # their argument starts with a step's index
FINAL = frozenset({"jump", "return", "raise", "reraise", "unsupported"})


class Handler(NamedTuple):
    """Where an exception goes: to the step `target`, with the stack cut to `depth`."""

    target: int
    depth: int
    pushes_position: bool
    offset: int  # of the target, in code units


class Step(NamedTuple):
    name: str
    argument: Any
    line: int
    offset: int | None  # in code units, if an instruction starts here
    handler: Handler | None
