"""Where an exception from a signal handler goes, if it comes in a loop under a `try` or a `with`.

Such an exception comes out of the backend's callable from no node in particular. So the graph notes
an exit beforehand, and `with_landings` takes it.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Call, Node, Value
from framefuse.tracer import exits, recipes
from framefuse.tracer.context import Context
from framefuse.tracer.signals import Restart
from framefuse.tracer.state import Path
from framefuse.tracer.variables import Variable

_noted: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("landing")


@attrs.define(eq=False)
class Landing:
    """The target of a call that notes an exit with its values, or with no exit forgets it."""

    way: exits.Exit | None = None
    index: int = 0

    __name__ = __qualname__ = "on_interrupt"

    def __call__(self, *values: Any) -> None:
        _noted.get([])[:] = () if self.way is None else (self.index, *values)


def with_landings(run: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def landing(*inputs: Any) -> tuple[Any, ...]:
        token = _noted.set(noted := [])  # type: ignore[var-annotated]
        try:
            return run(*inputs)
        except BaseException as error:
            if not noted:
                raise
            return (*noted, error)
        finally:
            _noted.reset(token)

    return landing


def protect(cx: Context, loop: Node, head: Path, entry: Path, leaving: Sequence[Path]) -> None:
    """Note the state before the loop, less what it changes. Code that expects Ctrl-C wants those
    variables too, and pays for a note on each pass."""
    around = cx.regions.enclosing(entry.place.region)
    if not head.is_protected() or any(node.op is ops.LOOP for node in around):
        return
    assert loop.region is not None
    each_pass = any("KeyboardInterrupt" in frame.program.code.co_names for frame in head.frames)
    changing = () if each_pass else loop.region.params
    cx.path = head.copy()
    cx.builder.location = loop.location
    try:
        for frame in cx.path.frames:
            for name in frame.variables.keys() - frame.program.free_names:
                if _depends_on(cx, frame.variables[name], changing):
                    del frame.variables[name]
        way_out = exits.error_node(cx)
    except Restart:  # not worth a break
        return
    if set(way_out.args).isdisjoint(changing):
        nodes = loop.region.nodes if each_pass else entry.place.region.nodes
        note = _note(Landing(way_out.kwargs["index"]), way_out.args, loop)
        nodes.insert(0 if each_pass else nodes.index(loop), note)
        for path in leaving:
            path.place.region.nodes.append(_note(Landing(), (), loop))


def _depends_on(cx: Context, variable: Variable, values: Collection[Value]) -> bool:
    writer = recipes.Writer(cx.inputs, cx.path, lasting=False)
    _, leaves = writer.finish([writer.add(variable)])
    return not set(leaves).isdisjoint(values)


def _note(landing: Landing, values: tuple[Any, ...], loop: Node) -> Node:
    call = Call(landing, effect=True, can_fail=False)
    return Node(ops.CALL, values, call=call, location=loop.location)
