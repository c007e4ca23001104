"""Runs frames that have left a graph, on real objects: one step, or one frame to its end."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import attrs

from framefuse.graph.ir import Location
from framefuse.graph.tracebacks import point_at_user_code
from framefuse.runtime import hook
from framefuse.runtime.sources import MISSING
from framefuse.tracer.code.intrinsics import EXHAUSTED
from framefuse.tracer.code.program import Program
from framefuse.tracer.code.resume import resumption
from framefuse.tracer.exits import FrameLayout

# These look into, or change, the frame that calls them, so it must be the real thing.
_NEED_THEIR_FRAME = (
    *(getattr(builtins, name) for name in "locals vars dir eval exec super breakpoint".split()),
    sys._getframe,
    sys.settrace,
    sys.setprofile,
    inspect.currentframe,
)


@attrs.define
class _Frame:
    program: Program
    index: int
    function: Any
    variables: dict[str, Any]
    stack: list[Any]
    is_ours: bool
    private: tuple[int, ...]


class LiveFrames:
    """Once they have all ended, `result` or `error` is the outcome.

    A `watcher` makes each call, as `hook.call_unwatched` does, with the hook set as is wanted.
    """

    def __init__(self, layouts: Sequence[FrameLayout], values: list[Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._frames: list[_Frame] = []
        for layout in layouts:
            end = 1 + len(layout.names)
            named = zip(layout.names, values[1:end], strict=True)
            variables = {name: value for name, value in named if value is not MISSING}
            stack = values[end : end + layout.depth]
            held = values[0], variables, stack
            frame = _Frame(layout.program, layout.index, *held, layout.is_ours, layout.private)
            self._frames.append(frame)
            del values[: end + layout.depth]

    def __bool__(self) -> bool:
        return bool(self._frames)

    def flatten(self) -> tuple[tuple[FrameLayout, ...], tuple[Any, ...]]:
        layouts, values = [], []
        for f in self._frames:
            layouts.append(
                FrameLayout(f.program, f.index, (*f.variables,), len(f.stack), f.is_ours, f.private)
            )
            values += [f.function, *f.variables.values(), *f.stack]
        return tuple(layouts), tuple(values)

    def beyond(self, location: Location) -> Location | None:
        """The part of a location that lies in calls deeper than these frames."""
        entries: list[Location] = []
        inner: Location | None = location
        while inner is not None:
            entries.insert(0, inner)
            inner = inner.caller
        for entry in entries[sum(not frame.is_ours for frame in self._frames) :]:
            inner = attrs.evolve(entry, caller=inner)
        return inner

    def run_step(self, watcher: Any) -> bool:
        """Run the innermost frame's current step. False if it raised, or needs the real frame."""
        frame = self._frames[-1]
        step = frame.program.steps[frame.index]
        if step.name not in _CALLS:
            following = _MOVES[step.name](frame.stack, step.argument)
            frame.index = frame.index + 1 if following is None else following
            return True
        taken, callee, args, kwargs = _CALLS[step.name](frame.stack, step.argument)
        if step.offset is not None and any(callee is needy for needy in _NEED_THEIR_FRAME):
            return False
        del frame.stack[len(frame.stack) - taken :]
        frame.private = tuple([k for k in frame.private if k < len(frame.stack)])
        return self._call(watcher, callee, args, kwargs)

    def finish_innermost(self, watcher: Any) -> bool:
        """Run the innermost frame to its end. True if it returned, and its caller can go on."""
        frame = self._frames[-1]
        while self.error is None and frame.program.steps[frame.index].offset is None:
            self.run_step(watcher)
        self._frames.pop()
        step, error = frame.program.steps[frame.index], self.error
        if error is not None and not frame.is_ours:
            code = frame.program.code
            point_at_user_code(error, Location(code.co_filename, step.line, code.co_name))
        if error is not None and step.handler is None:
            return False
        self.error = None
        resumed, state = resumption(
            frame.program, frame.index, frame.function, frame.variables, frame.stack, error
        )
        del frame, error
        return self._call(watcher, resumed, (state,), {})

    def _call(self, watcher: Any, callee: Any, args: Sequence[Any], kwargs: Any) -> bool:
        """Call from beneath stand-ins for the frames, and hand the result to the innermost."""
        thunk = functools.partial(watcher, callee, tuple(args), kwargs)
        stand_ins = [frame for frame in self._frames if not frame.is_ours]
        for frame in reversed(stand_ins):
            thunk = _stand_in(frame, thunk)
        try:
            self.result = thunk()
        except BaseException as error:
            for _ in range(1 + len(stand_ins)):
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            self.error = error
            return False
        if self._frames:
            self._frames[-1].stack.append(self.result)
            self._frames[-1].index += 1
            self.result = None
        return True


def _stand_in(frame: _Frame, thunk: Callable[[], Any]) -> functools.partial[Any]:
    """A frame with the name, line, globals and locals that the callee would find above it."""
    code, shown = frame.program.code, {}
    for name, value in frame.variables.items():
        if type(value) is CellType and (
            name in code.co_cellvars or name in frame.program.free_names
        ):
            try:
                shown[name.partition(" ")[0]] = value.cell_contents
            except ValueError:
                continue
        else:
            shown[name] = value
    line = frame.program.steps[frame.index].line
    described = (code.co_filename, code.co_name, code.co_qualname, line, tuple(shown))
    function = FunctionType(_stand_in_code(*described), frame.function.__globals__)
    return functools.partial(function, thunk, *shown.values())


@functools.lru_cache(maxsize=1024)
def _stand_in_code(
    file: str, name: str, qualname: str, line: int, names: tuple[str, ...]
) -> CodeType:
    parameters = "".join(f", v{k}" for k in range(len(names)))
    code = eval(f"lambda call{parameters}: call()").__code__.replace(
        co_filename=file,
        co_name=name,
        co_qualname=qualname,
        co_firstlineno=line,
        co_varnames=(".call", *names),
    )
    hook.skip_code(code)
    return code


# Each gives how many slots a step takes, and the call that it makes.


def _apply(stack: list[Any], argument: Any) -> Any:
    function, order = argument
    operands = stack[len(stack) - len(order) :]
    return len(order), function, [operands[k] for k in order], {}


def _call(stack: list[Any], argument: Any) -> Any:
    count, names = argument
    taken = count + 2 + (names is None)
    operands = stack[-taken:]
    names = operands.pop() if names is None else names
    split = len(operands) - len(names)
    callee, *bound = (slot for slot in operands[:2] if slot is not MISSING)
    return taken, callee, bound + operands[2:split], dict(zip(names, operands[split:], strict=True))


def _call_unpacked(stack: list[Any], _: None) -> Any:
    (callee,) = (slot for slot in stack[-4:-2] if slot is not MISSING)
    return 4, callee, stack[-2], {} if stack[-1] is MISSING else stack[-1]


_CALLS = {"apply": _apply, "call": _call, "call_unpacked": _call_unpacked}


# The other steps that may come in the middle of an instruction. Each gives where to go, or None.


def _swap(stack: list[Any], depth: int) -> None:
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def _next_item(stack: list[Any], argument: tuple[int]) -> int | None:
    if stack[-1] is not EXHAUSTED:
        return None
    del stack[-2:]
    return argument[0]


_MOVES: dict[str, Callable[[list[Any], Any], int | None]] = {
    "const": list.append,
    "pop": lambda stack, _: stack.__delitem__(-1),
    "copy": lambda stack, depth: stack.append(stack[-depth]),
    "swap": _swap,
    "spread": lambda stack, _: stack.extend(reversed(stack.pop())),
    "jump": lambda stack, argument: argument[0],
    "branch": lambda stack, argument: argument[0] if stack.pop() == argument[1] else None,
    "next_item": _next_item,
}
