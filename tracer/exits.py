"""The ways out of a graph: what each leaves for the interpreter to do, and with which values."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Location, Node, Value
from framefuse.tracer import recipes
from framefuse.tracer.code.program import Program
from framefuse.tracer.context import Context
from framefuse.tracer.merge import check_abandoned_generators
from framefuse.tracer.models import generators, iteration
from framefuse.tracer.recipes import Recipe
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.state import CLASS_NAMESPACE, Frame
from framefuse.tracer.variables import Compound, Tuple, Variable, is_const


@attrs.frozen
class Break:
    """A graph break, as the user is told of it."""

    location: Location | None
    why: str
    remedy: str
    needs_constant: bool = False


@attrs.frozen
class FrameLayout:
    """A frame's values are its function, its variables by these names, and its stack.

    private: where the stack holds a counted iterator that nothing else refers to.
    """

    program: Program
    index: int
    names: tuple[str, ...]
    depth: int
    is_ours: bool
    private: tuple[int, ...] = ()


@attrs.frozen
class Return:
    """Without a recipe the graph's values are the result: none, one, or a tuple's items."""

    recipe: Recipe | None
    is_tuple: bool = False
    count: int = 1


@attrs.frozen
class Departure:
    """The frames go on in the interpreter.

    recipe: gives the values of each frame, then the exception being handled if `handling`, then the
    one to raise if `raising`. An exception from a node follows the graph's values instead.
    failed_at: where that exception was raised.
    resumes: only the innermost frame's current step is left to the interpreter.
    """

    recipe: Recipe
    frames: tuple[FrameLayout, ...]
    handling: bool = False
    raising: bool = False
    failed_at: Location | None = None
    resumes: bool = False
    cause: Break | None = None


Exit = Return | Departure


def _exit_node(cx: Context, way: Exit, values: Sequence[Value]) -> Node:
    """`index` holds the exit itself until the trace is finished."""
    return Node(ops.EXIT, tuple(values), {"index": way}, location=cx.builder.location)


def return_node(cx: Context, result: Variable) -> Node:
    writer = recipes.Writer(cx.inputs, cx.path, lasting=True)
    is_tuple = isinstance(result, Tuple) and result.form is None and result.source is None
    parts = [writer.add(part) for part in (result.parts if is_tuple else [result])]  # type: ignore[attr-defined]
    if is_const(result, None):
        node = _exit_node(cx, Return(None, count=0), ())
    elif all(isinstance(part.operand, Value) for part in parts):
        node = _exit_node(cx, Return(None, is_tuple), [part.operand for part in parts])
    else:
        recipe, leaves = writer.finish([writer.add(result)])
        node = _exit_node(cx, Return(recipe), leaves)
    check_abandoned_generators(cx.path, writer.objects)
    return node


def break_node(cx: Context, reason: GraphBreak, *, resumes: bool) -> Node:
    """Every variable is kept, since the code that was not traced may look into the frame."""
    cause = Break(cx.path.location(), reason.why, reason.remedy, reason.needs_constant)
    frames = cx.path.frames
    programs = [frame.program for frame in frames if not frame.is_ours]
    for program in programs[cx.frames_given :]:
        if programs.count(program) > 1 and not cx.path.is_under_library():  # modules nest
            raise Restart(program, f"it is recursive and {reason.why}")
    kept = [(frame, frame.variables, frame.stack) for frame in frames]
    last = frames[-1]
    in_a_builtins_loop = last.is_ours and last.program.flow.loops_around(last.index)
    resumes = resumes and cx.path.handling is None and not in_a_builtins_loop
    return _departure(cx, kept, (), reason.why, resumes=resumes, cause=cause)


def raising_step_node(cx: Context) -> Node:
    """The current step is certain to raise."""
    kept = [(frame, _live(frame, frame.index), frame.stack) for frame in cx.path.frames]
    return _departure(cx, kept, (), "it raises an exception that is not traced")


def error_node(cx: Context, error: Variable | None = None) -> Node:
    """An exception at the current step: this one, or else whatever a node raises at run time."""
    frames = list(cx.path.frames)
    while frames and frames[-1].step.handler is None and frames[-1].generator is None:
        frames.pop()
    kept = [(frame, _live(frame, frame.index), frame.stack) for frame in frames[:-1]]
    for frame in frames[-1:]:
        handler = frame.step.handler
        depth, index = (handler.depth, handler.target) if handler else (0, frame.index)
        kept.append((frame, _live(frame, index), frame.stack[:depth]))
    raised = () if error is None else (error,)
    why = "an operation in it may raise under a `try` or `with`"
    failed_at = cx.builder.location if error is None else None
    return _departure(cx, kept, raised, why, raising=bool(raised), failed_at=failed_at)


def _live(frame: Frame, index: int) -> dict[str, Variable]:
    return {name: v for name, v in frame.variables.items() if frame.program.is_live(name, index)}


def _unshared_iterators(cx: Context) -> list[Variable]:
    stacked = [held for frame in cx.path.frames for held in frame.stack]
    counted = [held for held in stacked if iteration.is_countable(cx, held)]
    if not counted:
        return []
    pending = [*stacked, *(held for frame in cx.path.frames for held in frame.variables.values())]
    pending += [held for fields in cx.path.heap.values() for held in fields.values()]
    for held in pending:
        pending += held.parts if isinstance(held, Compound) else ()
    references = collections.Counter(pending)
    return [
        held
        for held in counted
        if all(references[cursor] == 1 for cursor in (held, *iteration.cursors(cx, held)))  # type: ignore[arg-type]
    ]


def _departure(
    cx: Context,
    kept: Sequence[tuple[Frame, dict[str, Variable], list[Variable]]],
    raised: Sequence[Variable],
    why: str,
    **details: object,
) -> Node:
    layouts, variables = [], []
    unshared = _unshared_iterators(cx) if details.get("resumes") else ()
    for frame, scope, stack in kept:
        if frame.generator is not None or CLASS_NAMESPACE in frame.variables:
            needs_constant = getattr(details.get("cause"), "needs_constant", False)
            raise Restart(frame.program, why, needs_constant=needs_constant)
        private = tuple(k for k, held in enumerate(stack) if held in unshared)
        layouts.append(
            FrameLayout(frame.program, frame.index, (*scope,), len(stack), frame.is_ours, private)
        )
        variables += [frame.function, *scope.values(), *stack]
    handling = [cx.path.handling] if cx.path.handling is not None and kept else []
    writer = recipes.Writer(cx.inputs, cx.path, lasting=details.get("cause") is not None)
    outputs = [*map(writer.add, (*variables, *handling, *raised))]
    if details.get("raising") or details.get("failed_at"):
        for generator in generators.unclosed(cx):  # the exception drops it, and that closes it
            writer.add(generator)
    check_abandoned_generators(cx.path, writer.objects)
    recipe, leaves = writer.finish(outputs)
    way = Departure(recipe, tuple(layouts), bool(handling), **details)  # type: ignore[arg-type]
    if way.cause is not None:
        cx.breaks.append(way.cause)
    return _exit_node(cx, way, leaves)
