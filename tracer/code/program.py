"""A code object decoded into steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

import attrs
from bytecode import ConcreteBytecode, Instr, Label

from framefuse.tracer.code.flow import Flow
from framefuse.tracer.code.intrinsics import send_step
from framefuse.tracer.code.opcodes import TRANSLATIONS, Target, free_name
from framefuse.tracer.code.steps import JUMPS, Handler, Step

# Before 3.13 these belong to the CALL that follows them.
_CALL_PREFIXES = ("KW_NAMES", "PRECALL")
_FRAME_READERS = frozenset(
    {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"}
)


@attrs.frozen
class _Instruction:
    name: str
    argument: Any
    offset: int
    line: int


class Program:
    """The steps of a code object. It holds only a copy of the code, which has no cache on it."""

    def __init__(self, code: CodeType) -> None:
        self.code = code.replace()
        self.steps = _decode(self.code)
        self.free_names = tuple(map(free_name, code.co_freevars))
        own_cells = (name for name in code.co_cellvars if name not in code.co_varnames)
        self.slots = (*code.co_varnames, *own_cells, *self.free_names)  # in the frame's order
        self.recurs_on_data = False  # as far as tracing has shown
        self.stand_ins: list[type] = []  # for the body of a class; guards hold them only weakly
        self._always_live = {
            *self.free_names,
            *(code.co_varnames[:1] if "super" in code.co_names else ()),
        }
        if not _FRAME_READERS.isdisjoint(code.co_names):
            self._always_live.update(self.slots)

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.steps)

    def is_live(self, name: str, index: int) -> bool:
        """Whether the variable may still be read. Free variables belong to the function."""
        return name in self._always_live or name[0] == "." or self.flow.is_live(name, index)

    def delegates_at(self, index: int) -> bool:
        """Whether the step is the `yield` inside a `yield from`."""
        before = self.steps[max(index - 8, 0) : index]
        sends = any(step.name == "apply" and step.argument[0] is send_step for step in before)
        return sends and before[-1].name == "jump"


_programs: dict[int, tuple[weakref.ref[CodeType], Program]] = {}  # code objects compare by value


def program_of(code: CodeType) -> Program:
    key = id(code)
    if key not in _programs or _programs[key][0]() is not code:  # Ctrl-C can cut a callback short
        reference = weakref.ref(code, lambda _, forget=_programs.pop: forget(key, None))  # type: ignore[misc]
        _programs[key] = reference, Program(code)
    return _programs[key][1]


def _decode(code: CodeType) -> list[Step]:
    concrete = ConcreteBytecode.from_code(code)
    labels: dict[object, int] = {}
    instructions = list(_instructions(code, concrete, labels))
    drafts = [
        TRANSLATIONS.get(item.name, lambda _, name=item.name: [("unsupported", name)])(
            item.argument
        )  # type: ignore[misc]
        for item in instructions
    ]
    starts = [0]
    for draft in drafts:
        starts.append(starts[-1] + len(draft))
    handlers = _handlers(concrete, instructions, starts)
    steps = []
    for number, (instruction, draft) in enumerate(zip(instructions, drafts, strict=True)):
        handler = handlers.get(instruction.offset)
        for position, (name, argument) in enumerate(draft):
            if name in JUMPS:
                target: Target = argument[0]
                argument = (starts[labels.get(target.label, number) + target.skip], *argument[1:])
            offset = None if position else instruction.offset
            steps.append(Step(name, argument, instruction.line, offset, handler))
    return steps


def _instructions(
    code: CodeType, concrete: ConcreteBytecode, labels: dict[object, int]
) -> Iterator[_Instruction]:
    """Each instruction with its offset in code units. Fills in which one each label is at."""
    offsets = iter(_offsets(concrete))
    number, line, names, call_start = 0, code.co_firstlineno, (), None
    for item in concrete.to_bytecode():
        if isinstance(item, Label):
            labels[item] = number
        elif isinstance(item, Instr):
            argument, offset, line = item.arg, next(offsets), item.lineno or line  # type: ignore[assignment]
            if item.name in _CALL_PREFIXES:
                call_start = offset if call_start is None else call_start
                names = argument if item.name == "KW_NAMES" else names  # type: ignore[assignment]
            elif item.name == "CALL":
                argument, offset = (argument, names), offset if call_start is None else call_start  # type: ignore[assignment]
                names, call_start = (), None
            yield _Instruction(item.name, argument, offset, line)
            number += 1


def _offsets(concrete: ConcreteBytecode) -> Iterator[int]:
    offset, start = 0, None
    for instruction in concrete:
        if instruction.name != "CACHE":  # type: ignore[union-attr]
            start = offset if start is None else start
            if instruction.name != "EXTENDED_ARG":  # type: ignore[union-attr]
                yield start
                start = None
        offset += instruction.size // 2  # type: ignore[union-attr]


def _handlers(
    concrete: ConcreteBytecode, instructions: list[_Instruction], starts: list[int]
) -> dict[int, Handler]:
    """The user's exception handlers, by the offsets that they cover."""
    numbers = {item.offset: number for number, item in reversed(list(enumerate(instructions)))}
    by_offset = {}
    for entry in concrete.exception_table:
        by_offset.update(dict.fromkeys(range(entry.start_offset, entry.stop_offset + 1), entry))

    def opening(entry: Any) -> list[str]:
        first = numbers[entry.target]
        return [item.name for item in instructions[first : first + 2]]

    def catches(entry: Any) -> bool:
        """That of an inlined comprehension only restores variables, for a handler further out."""
        while entry is not None and opening(entry) == ["SWAP", "POP_TOP"]:
            entry = by_offset.get(entry.target)
        return entry is not None and opening(entry)[0] != "CALL_INTRINSIC_1"

    handlers = {}
    for offset, entry in by_offset.items():
        # From 3.12 generators have handlers that do what 3.11 does implicitly, as the tracer does.
        if opening(entry)[0] == "CLEANUP_THROW":
            entry = by_offset.get(entry.target)  # type: ignore[assignment]
        if catches(entry):
            target = starts[numbers[entry.target]]
            handlers[offset] = Handler(target, entry.stack_depth, entry.push_lasti, entry.target)
    return handlers
