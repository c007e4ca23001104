"""Puts together the instructions and registers of a native loop (``runtime/cuda/loop.c``)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NewType

import attrs
import numpy as np

from framefuse.graph.types import OBJECT, ScalarType, Type
from framefuse.runtime import _cuda

Register = NewType("Register", int)

_NUMBERS = {name: number for number, name in enumerate(_cuda.OPERATIONS.split())}


@attrs.define(eq=False)
class Place:
    """Where a jump lands. It may be used before it is marked."""

    position: int | None = None


def kind_of(held: Type) -> str:
    """NumPy's character for a real number, which is held unboxed, and "O" for anything else."""
    if not isinstance(held, ScalarType) or held.dtype.kind == "c":
        return "O"
    return np.dtype(held.dtype.str).char


class Assembler:
    def __init__(self) -> None:
        self.staging_bytes = 0
        self._instructions: list[tuple[int, int, int, int | Sequence[Register], Place]] = []
        self._types: list[Type] = []
        self._initial: list[Any] = []
        self.unused = self.register(OBJECT)

    def register(self, held: Type, initial: Any = None) -> Register:
        self._types.append(held)
        self._initial.append(initial)
        return Register(len(self._types) - 1)

    def type_of(self, register: Register) -> Type:
        return self._types[register]

    def emit(
        self,
        operation: str,
        result: int = 0,
        left: int = 0,
        right: int | Sequence[Register] = 0,
        *,
        done: Place | None = None,
    ) -> None:
        """If it does its job, control goes to `done`. Otherwise it goes on below."""
        done = done or Place(len(self._instructions) + 1)
        self._instructions.append((_NUMBERS[operation], result, left, right, done))

    def mark(self, place: Place) -> Place:
        place.position = len(self._instructions)
        return place

    def finish(self, parameters: Sequence[Register]) -> _cuda.Loop:
        lists: list[int] = [len(parameters), *parameters]
        words: list[int] = []
        for operation, result, left, right, done in self._instructions:
            assert done.position is not None
            words += [operation, result, left, right if isinstance(right, int) else len(lists)]
            words.append(done.position)
            lists += [] if isinstance(right, int) else [len(right), *right]
        kinds = "".join(map(kind_of, self._types)).encode()
        classes = tuple(t.cls if isinstance(t, ScalarType) else object for t in self._types)
        initial = tuple(self._initial)
        return _cuda.Loop(_pack(words), _pack(lists), kinds, classes, initial, self.staging_bytes)


def _pack(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, np.int32).tobytes()
