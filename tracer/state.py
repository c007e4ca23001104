"""The state of one path through the user's code: its frames, heap and place in the graph."""

from __future__ import annotations

from collections.abc import Hashable
from types import FunctionType
from typing import Any

import attrs

from framefuse.graph.ir import Location
from framefuse.tracer.code.program import Program
from framefuse.tracer.code.steps import Step
from framefuse.tracer.libraries import LIBRARIES, is_glue
from framefuse.tracer.regions import Place
from framefuse.tracer.variables import Object, Variable

# Variables of the frame of a class's body: its name and bases, and the dict of its attributes.
CLASS_HEADER, CLASS_NAMESPACE = ".class", ".namespace"
Heap = dict[Object, dict[Hashable, Variable]]  # the inner dicts are shared, and never changed


@attrs.define(eq=False)
class Frame:
    """A call in progress. While it has a callee, `index` stays at the step that made the call.

    generator: the object that this frame is suspended into when it yields.
    default: what the caller gets in place of StopIteration when that generator ends.
    """

    program: Program
    function: Variable
    variables: dict[str, Variable]
    stack: list[Variable] = attrs.Factory(list)
    index: int = 0
    generator: Object | None = None
    default: Variable | None = None
    is_ours: bool = False  # it runs one of our Python models of a builtin
    called_at: Location | None = None  # remembered by `Path.location`
    is_differentiated: bool = False  # a gradient will be taken of what it calls

    @property
    def step(self) -> Step:
        return self.program.steps[self.index]

    def is_about_to_iterate(self) -> bool:
        """Whether the result of the current step only goes to a `for`."""
        following = self.program.steps[self.index + 1]
        return following.name == "apply" and following.argument[0] is iter

    def copy(self) -> Frame:
        return attrs.evolve(self, variables=dict(self.variables), stack=list(self.stack))

    def pop_many(self, count: int) -> list[Variable]:
        start = len(self.stack) - count
        popped = self.stack[start:]
        del self.stack[start:]
        return popped


@attrs.define(eq=False)
class Path:
    """handling: the exception whose handler is running, if the tracer saw it raised.
    strict_floats: for each `np.errstate` entered, whether float errors raise under it.
    modes: by library, the modes that differ from those that the call began in.
    answers: what the current step was told at each of its forks so far.
    is_stranded: it has left an uncounted loop, but its place is still in that loop's region.
    """

    frames: list[Frame]
    place: Place
    heap: Heap = attrs.Factory(dict)
    handling: Variable | None = None
    strict_floats: tuple[bool, ...] = ()
    modes: tuple[tuple[str, Any], ...] = ()
    answers: tuple[bool, ...] = ()
    is_stranded: bool = False

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def copy(self) -> Path:
        frames = [frame.copy() for frame in self.frames]
        return attrs.evolve(self, frames=frames, heap=dict(self.heap))

    def position(self) -> tuple[int, ...]:
        """Orders paths so that one that may still reach another's step runs first."""
        return tuple(frame.program.flow.rank[frame.index] for frame in self.frames)

    def site(self) -> Hashable:
        """The current step, with the calls that led to it."""
        return tuple((frame.program, frame.index) for frame in self.frames)

    def field(self, owner: Object, key: Hashable) -> Variable | None:
        fields = self.heap.get(owner)
        return None if fields is None else fields.get(key)

    def set_field(self, owner: Object, key: Hashable, variable: Variable) -> None:
        self.heap[owner] = {**self.heap.get(owner, {}), key: variable}

    def location(self) -> Location | None:
        known = len(self.frames) - 1
        while known > 0 and self.frames[known].called_at is None:
            known -= 1
        location = self.frames[known].called_at if known > 0 else None
        for frame in self.frames[max(known, 0) :]:
            frame.called_at = location
            if not frame.is_ours:
                code = frame.program.code
                location = Location(code.co_filename, frame.step.line, code.co_name, location)
        return location

    def is_under_library(self) -> bool:
        """Whether it is inside the Python of an array library, such as a module or an optimiser."""
        functions = (getattr(frame.function, "example", None) for frame in self.frames)
        return bool(LIBRARIES) and any(type(f) is FunctionType and is_glue(f) for f in functions)

    def is_differentiated(self) -> bool:
        return any(frame.is_differentiated for frame in self.frames)

    def is_protected(self) -> bool:
        """Whether an exception raised here would meet a handler."""
        return any(frame.step.handler is not None for frame in self.frames)
