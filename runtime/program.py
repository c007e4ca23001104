"""Lower guards and sources to the instructions that native code runs on every call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from framefuse.runtime import _dispatch
from framefuse.runtime.guards import Guard, SizeExpression
from framefuse.runtime.sources import Dimension, Source, Step, Stride

_RELATIONS = ("==0", "!=0", ">=0")
_UNBOXED: dict[type, str] = {Dimension: "int_dimension", Stride: "int_stride"}


class Assembler:
    """Emits each source once, just before its first use, so earlier guards protect the fetch.

    There are two files of registers, for objects and for 64-bit ints. An instruction that makes a
    value writes the next free register of its file.
    """

    def __init__(self, guards: Sequence[Guard], inputs: Sequence[Source]) -> None:
        self.instructions: list[tuple[str, tuple[int, ...], Any]] = []
        self.origins: list[Guard | Source] = []  # for each instruction, what asked for it
        self._objects: dict[Source, int] = {}
        self._ints: dict[SizeExpression, int] = {}
        for guard in guards:
            for step in guard.steps():
                self._check(step)
            self._attribute_to(guard)
        self._inputs = []
        for source in inputs:
            self._inputs.append(self._object(source))
            self._attribute_to(source)

    def program(self) -> _dispatch.Program:
        return _dispatch.Program(tuple(self.instructions), tuple(self._inputs))

    def _attribute_to(self, origin: Guard | Source) -> None:
        self.origins += [origin] * (len(self.instructions) - len(self.origins))

    def _check(self, step: Step) -> None:
        if step.operation in _RELATIONS:
            self.instructions.append((step.operation, (self._int(step.operand),), None))
        else:
            self._emit(step)

    def _emit(self, step: Step) -> None:
        registers = tuple(map(self._object, step.sources))
        operand = sys.intern(step.operand) if type(step.operand) is str else step.operand
        self.instructions.append((step.operation, registers, operand))

    def _object(self, source: Source) -> int:
        if source not in self._objects:
            self._emit(source.step())
            self._objects[source] = len(self._objects)
        return self._objects[source]

    def _int(self, expression: SizeExpression) -> int:
        if expression not in self._ints:
            if isinstance(expression, tuple):
                operator, a, b = expression
                self.instructions.append((operator, (self._int(a), self._int(b)), None))
            elif not isinstance(expression, Source):
                self._emit(Step("int_constant", (), int(expression)))
            elif unboxed := _UNBOXED.get(type(expression)):
                self._emit(expression.step()._replace(operation=unboxed))
            else:
                self._emit(Step("int_of", (expression,)))
            self._ints[expression] = len(self._ints)
        return self._ints[expression]


def holds(guard: Guard, function: Any, args: Sequence[Any]) -> bool:
    """Check one guard on its own."""
    return Assembler([guard], ()).program().failure(function, tuple(args)) is None
