"""Traces a call, or the rest of one after a graph break, into a graph with guards and exits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Value
from framefuse.graph.prune import prune
from framefuse.graph.types import ArrayType
from framefuse.graph.verify import verify
from framefuse.runtime import arrays
from framefuse.runtime.guards import Disjoint, Guard
from framefuse.runtime.sources import MISSING, Argument, Callee, Source
from framefuse.tracer import libraries, models  # noqa: F401  (registers them)
from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.exits import Exit, FrameLayout
from framefuse.tracer.explorer import Explorer
from framefuse.tracer.inputs import Inputs
from framefuse.tracer.landings import Landing
from framefuse.tracer.models import frames, given, resumed_loops
from framefuse.tracer.shapes import History
from framefuse.tracer.signals import OverBudget, Restart
from framefuse.tracer.state import Frame, Path
from framefuse.tracer.variables import ABSENT, Unread, Variable

_MOST_RESTARTS = 16

Start = Callable[[Context], list[Frame]]


@attrs.frozen
class Trace:
    """`graph` is right for every call on which the guards hold, given the values of `sources`."""

    graph: Graph
    guards: list[Guard]
    sources: list[Source]
    exits: list[Exit]
    has_landings: bool = False
    has_counted_loops: bool = False  # rolled or not
    recurs_on_data: bool = False  # it is of a function that calls itself to a depth not known


def trace_call(
    function: FunctionType,
    args: Sequence[Any],
    history: History,
    dynamic: bool | None,
    fullgraph: bool = True,
) -> Trace:
    """`args` are the function's bound parameters."""
    code = function.__code__

    def start(cx: Context) -> list[Frame]:
        program, callee = program_of(code), cx.inputs.read_function(Callee())
        variables: dict[str, Variable] = {
            name: Unread(Argument(index, name))
            for index, name in enumerate(code.co_varnames[: len(args)])
        }
        variables.update(zip(program.free_names, frames.closure(cx, callee, code), strict=True))
        return [Frame(program, callee, variables)]

    return _trace(code.co_qualname, start, function, args, history, dynamic, fullgraph)


def trace_continuation(
    layouts: Sequence[FrameLayout], args: Sequence[Any], history: History, dynamic: bool | None
) -> Trace:
    """`args` are the values of the frames, one after the other. MISSING ones always will be."""

    def start(cx: Context) -> list[Frame]:
        started, position = [], 0
        for layout in layouts:
            names = ["<function>", *layout.names, *["<temporary>"] * layout.depth]
            function: Any
            function, *held = (
                ABSENT if args[index] is MISSING else Unread(Argument(index, name))
                for index, name in enumerate(names, position)
            )
            if not layout.is_ours:
                function = cx.inputs.read_function(function.source)
            position += len(names)
            variables: dict[str, Variable] = dict(zip(layout.names, held, strict=False))
            stack: list[Variable] = [*held[len(layout.names) :]]
            for k in layout.private:
                stack[k] = resumed_loops.iterator_at(cx, stack[k].source)  # type: ignore[attr-defined]
            started.append(
                Frame(
                    layout.program, function, variables, stack, layout.index, is_ours=layout.is_ours
                )
            )
        return started

    user = next(layout for layout in reversed(layouts) if not layout.is_ours)
    name = f"{user.program.code.co_qualname} from line {user.program.steps[user.index].line}"
    return _trace(name, start, None, args, history, dynamic, False)


def _trace(
    name: str,
    start: Start,
    function: Any,
    args: Sequence[Any],
    history: History,
    dynamic: bool | None,
    fullgraph: bool,
) -> Trace:
    libraries.load()
    opaque: dict[Hashable, str] = {}
    while True:
        inputs = Inputs(function, args, history, dynamic)
        try:
            cx = Context(inputs, opaque, is_patient=fullgraph)
            cx.begin_step(Path([], cx.regions.end_of(cx.regions.body)))
            started = cx.path.frames = start(cx)
            cx.frames_given = sum(not frame.is_ours for frame in started)
            recurs = started[0].program.recurs_on_data
            Explorer(cx).explore(cx.path)
            if cx.breaks and cx.shortcuts:
                raise Restart(cx.shortcuts.popitem()[0], cx.breaks[0].why)
            given.guard_rows_apart(cx)
            return attrs.evolve(_finish(name, cx), recurs_on_data=recurs)
        except Restart as restart:
            if restart.culprit in opaque or len(opaque) >= _MOST_RESTARTS:
                raise OverBudget(f"a call cannot be inlined, since {restart.why}") from None
            opaque[restart.culprit] = restart.why
        finally:
            inputs.release()


def _finish(name: str, cx: Context) -> Trace:
    inputs = cx.inputs
    graph = Graph(cx.regions.body, name)
    graph.body.params = tuple(inputs.inputs)
    for graph_pass in cx.graph_passes.values():
        graph_pass(graph)
    prune(graph)
    exits, lands = [], False
    for node in graph.body.walk():
        if (leaving := node if node.op is ops.EXIT else node.on_error) is not None:
            exits.append(leaving.kwargs["index"])
            leaving.kwargs["index"] = len(exits) - 1
        elif node.call is not None and isinstance(landing := node.call.target, Landing):
            if landing.way is not None:
                landing.index, lands = len(exits), True
                exits.append(landing.way)
    _guard_overlap(graph, inputs)
    verify(graph)
    sources = [inputs.inputs[value] for value in graph.inputs]
    return Trace(graph, inputs.guards(), sources, exits, lands, cx.has_counted_loops)


def _guard_overlap(graph: Graph, inputs: Inputs) -> None:
    """Arrays that are written stay apart from those that they are apart from now."""
    changed = [value for node in graph.body.walk() for value in node.writes]
    given = [value for value in graph.inputs if isinstance(value.type, ArrayType)]
    if not changed or len(given) < 2:
        return
    aliases = Aliases(graph)
    roots = {root for value in changed for root in aliases.roots(value)}
    written = [value for value in given if value in roots]
    extents = {value: arrays.extent(inputs.example(inputs.inputs[value])) for value in given}
    graph.overlapping = frozenset(
        value
        for a in written
        for b in given
        if a is not b and arrays.meet(extents[a], extents[b])
        for value in (a, b)
    )

    def sources(values: Sequence[Value]) -> list[Source]:
        return [inputs.inputs[value] for value in values]

    apart = [value for value in given if value not in graph.overlapping]
    if alone := [value for value in written if value in apart]:
        inputs.guard(Disjoint(sources(alone), sources([v for v in given if v not in alone])))
    for value in written:
        if value in graph.overlapping and apart:
            inputs.guard(Disjoint(sources([value]), sources(apart)))
