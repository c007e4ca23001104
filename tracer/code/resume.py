"""Functions that go on with a frame in the interpreter, from the middle of its code."""

from __future__ import annotations

import dis
import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from bytecode import UNSET, CompilerFlags, ConcreteBytecode, ConcreteInstr
from bytecode.concrete import ExceptionTableEntry

from framefuse.runtime import logs
from framefuse.runtime.hook import skip_code
from framefuse.runtime.sources import MISSING
from framefuse.tracer.code.program import Program

_codes: weakref.WeakKeyDictionary[Program, dict[object, CodeType]] = weakref.WeakKeyDictionary()


def resumption(
    program: Program,
    index: int,
    function: FunctionType,
    variables: Mapping[str, Any],
    stack: Sequence[Any],
    error: BaseException | None = None,
) -> tuple[FunctionType, Iterator[Any]]:
    """A function and its one argument, which together run the frame from the step `index`.

    That step must start an instruction, unless `error` is to be raised there. MISSING stands for
    an empty slot of the stack. A generator's function gives a generator.
    """
    names = tuple(name for name in variables if name not in program.free_names)
    empty = tuple(position for position, item in enumerate(stack) if item is MISSING)
    key = (index, names, len(stack), empty, error is not None)
    codes = _codes.setdefault(program, {})
    if key not in codes:
        codes[key] = _assemble(program, *key)
    closure = tuple(variables[name] for name in program.free_names)
    resumed = FunctionType(codes[key], function.__globals__, function.__name__, None, closure)
    resumed.__qualname__ = function.__qualname__
    raised = [] if error is None else [error]
    # An iterator lets go of its list once it is unpacked, which leaves the values to the frame.
    return resumed, iter([*(variables[name] for name in names), *raised, *reversed(stack)])


def _assemble(
    program: Program,
    index: int,
    names: tuple[str, ...],
    depth: int,
    empty: tuple[int, ...],
    raising: bool,
) -> CodeType:
    """The original code behind a prologue. Its first local variable brings in the state."""
    code, step = program.code, program.steps[index]
    concrete = ConcreteBytecode.from_code(code)
    slots = program.slots
    if not code.co_varnames:
        concrete.varnames, slots = [".state"], (".state", *slots)
        _shift_slots(concrete)
    draft: list[tuple[str, Any]] = []
    if code.co_freevars:
        draft.append(("COPY_FREE_VARS", len(code.co_freevars)))
    if code.co_flags & inspect.CO_GENERATOR:
        draft += [("RETURN_GENERATOR", UNSET), ("POP_TOP", UNSET)]
    draft += [("RESUME", 0), ("LOAD_FAST", 0), ("DELETE_FAST", 0)]
    draft.append(("UNPACK_SEQUENCE", len(names) + raising + depth))
    for name in names:
        if name in code.co_cellvars:  # `locals()` looks for this before it reads through a cell
            draft.append(("MAKE_CELL", slots.index(name)))
        draft.append(("STORE_FAST", slots.index(name)))
    for position in empty:
        draft += [
            ("PUSH_NULL", UNSET),
            ("SWAP", depth + raising - position + 1),
            ("POP_TOP", UNSET),
        ]
    draft.append(("RERAISE", 0) if raising else ("JUMP_FORWARD", step.offset))
    prologue = [unit for name, argument in draft for unit in _units(name, argument, step.line)]
    shift = sum(unit.size for unit in prologue) // 2
    for entry in concrete.exception_table:
        entry.start_offset += shift
        entry.stop_offset += shift
        entry.target += shift
    if raising and (handler := step.handler) is not None:
        cover = (shift - 1, shift - 1, handler.offset + shift, handler.depth)
        concrete.exception_table.insert(0, ExceptionTableEntry(*cover, handler.pushes_position))
    concrete[:0] = prologue
    concrete.argcount, concrete.posonlyargcount, concrete.kwonlyargcount = 1, 1, 0
    concrete.flags &= ~(CompilerFlags.VARARGS | CompilerFlags.VARKEYWORDS)
    resumed = concrete.to_code(
        code.co_stacksize + len(names) + 3, compute_exception_stack_depths=False
    )
    skip_code(resumed)
    if logs.enabled("bytecode"):
        listing = dis.Bytecode(resumed).dis()
        logs.log("bytecode", "resuming %s at line %d:\n%s", code.co_qualname, step.line, listing)
    return resumed


def _units(name: str, argument: Any, line: int) -> list[ConcreteInstr]:
    instruction = ConcreteInstr(name, argument, lineno=line)
    caches = instruction.use_cache_opcodes()
    return [instruction, *(ConcreteInstr("CACHE", 0, lineno=line) for _ in range(caches))]


def _shift_slots(concrete: ConcreteBytecode) -> None:
    """Make room for a first local variable in code that has only cells."""
    on_slots = {*dis.hasfree, *dis.haslocal}
    for instruction in concrete:
        if isinstance(instruction, ConcreteInstr) and instruction.opcode in on_slots:
            two_slots = sys.version_info >= (3, 13) and instruction.name.count("_FAST") == 2
            instruction.arg += 0x11 if two_slots else 1
