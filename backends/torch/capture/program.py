"""Replays the stretches of a graph as CUDA graphs, once they have run a few times alike.

Each stretch becomes a branch. One arm takes its results from a recording. The other is the calls as
they were, and is taken whenever there is any doubt.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from framefuse.backends.torch.capture import recorder
from framefuse.backends.torch.capture.stretches import Cutter, Role, Stretch
from framefuse.backends.torch.capture.switch import Switch
from framefuse.backends.torch.groups import is_tensor
from framefuse.graph import ops
from framefuse.graph.ir import Call, Graph, Label, Node, Region, Value
from framefuse.graph.types import OBJECT
from framefuse.runtime import hook, logs

RECORDERS = {"cuda": recorder.current_recorder}
_MOST_CUTS = 8  # of one graph, as rehearsals find calls that cannot be recorded


def with_captures(graph: Graph, mode: str | None, wanted: bool | None) -> Callable[..., Any]:
    """`wanted` is the option `cuda_graphs`."""
    values = (value for node in graph.nodes for value in (*node.results, *node.writes))
    place = next(
        (v.type.place for v in values if is_tensor(v) and v.type.device in RECORDERS), None
    )
    if place is None or not (wanted is None or wanted):
        return graph.replay
    return _Program(graph, place, bool(wanted) or mode not in (None, "default")).run


class _Program:
    """insists: the user has asked for CUDA graphs, so they may take more memory and more risk."""

    def __init__(self, graph: Graph, place: Any, insists: bool) -> None:
        self._graph, self._place, self.insists = graph, place, insists
        self.current_recorder = functools.partial(RECORDERS[place.type], place)
        self._roles: dict[Node, Role] = {}
        self._switches: dict[tuple[Node, ...], Switch] = {}
        self._function: Callable[..., Any] | None = graph.replay
        self._cuts = -1

    def run(self, *inputs: Any) -> Any:
        function = self._function or hook.call_unwatched(self._cut, (), {})
        if self._cuts < 0:  # code that runs once pays nothing
            self._function, self._cuts = None, 0
        return function(*inputs)

    def recast(self, findings: dict[Node, tuple[Role, str]]) -> None:
        for node, (role, reason) in findings.items():
            self._roles[node] = role
            if role is Role.BARRIER:
                logs.log("fusion", "%s: left out of CUDA graphs, as %s", node.location, reason)
        self._function = None

    def _cut(self) -> Callable[..., Any]:
        graph, self._cuts = self._graph, self._cuts + 1
        known, self._switches = self._switches, {}
        if self._cuts <= _MOST_CUTS:
            body = self._region(graph.body, Cutter(graph, self._place, self._roles), known)
            graph = Graph(body, graph.name, graph.overlapping) if self._switches else graph
        self._function = graph.replay
        return graph.replay

    def _region(self, region: Region, cutter: Cutter, known: dict[Any, Switch]) -> Region:
        nodes = []
        for part in cutter.cut(region.nodes):
            if isinstance(part, Stretch):
                key = (*part.nodes, *part.repeated)
                self._switches[key] = known.get(key) or Switch(part, cutter.tied(part), self)
                nodes += _branch(part, self._switches[key])
            else:
                inner = part.region and self._region(part.region, cutter, known)
                nodes.append(attrs.evolve(part, region=inner))  # type: ignore[arg-type]
        return Region(region.params, nodes)


def _branch(stretch: Stretch, switch: Switch) -> list[Node]:
    """Both arms define the same values, which replay allows."""
    found, is_found, label = Value(OBJECT), Value(OBJECT), Label()
    paths = tuple((position,) for position in range(len(stretch.outputs)))
    replayed = [
        Node(ops.CALL, (found,), {}, tuple(stretch.outputs), call=Call(tuple, paths)),
        *map(_copy, stretch.repeated),
        Node(ops.JUMP, label=label),
    ]
    choice = Node(ops.IF, (is_found,), {"expected": True}, region=Region((), replayed))
    arms = [choice, *stretch.nodes, Node(ops.JUMP, label=label)]
    attempt = Node(ops.CALL, tuple(stretch.inputs), {}, (found,), call=Call(switch, ((),)))
    return [
        attrs.evolve(attempt, location=stretch.nodes[0].location, on_error=_handler(stretch.nodes)),
        Node(ops.CALL, (found, None), {}, (is_found,), call=Call(operator.is_not, ((),))),
        Node(ops.BLOCK, region=Region((), arms), label=label),
    ]


def _handler(nodes: Sequence[Node]) -> Node | None:
    """For when memory runs out: the first call's handler, if no effect comes before it."""
    made: set[Value] = set()
    for node in nodes:
        if node.on_error is not None:
            return node.on_error if made.isdisjoint(node.on_error.operands()) else None
        if node.call is None or node.call.effect:
            break
        made.update(node.results)
    return None


def _copy(node: Node) -> Node:
    region = node.region and Region(node.region.params, [*map(_copy, node.region.nodes)])
    return attrs.evolve(node, region=region, on_error=None)  # type: ignore[arg-type]
