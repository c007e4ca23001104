"""Replays the stretches of a graph as CUDA graphs, once they have run a few times alike.

Each stretch becomes a branch. One arm takes its results from a recording. The other is the calls as
they were, and is taken whenever there is any doubt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs

from framefuse.backends.torch.attempts import attempt
from framefuse.backends.torch.capture import recorder
from framefuse.backends.torch.capture.stretches import Cutter, Role, Stretch
from framefuse.backends.torch.capture.switch import Switch
from framefuse.backends.torch.groups import is_tensor
from framefuse.graph.ir import Graph, Node, Region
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
                switch = self._switches[key]
                nodes += attempt(switch, part.inputs, part.outputs, part.nodes, part.repeated)
            else:
                inner = part.region and self._region(part.region, cutter, known)
                nodes.append(attrs.evolve(part, region=inner))  # type: ignore[arg-type]
        return Region(region.params, nodes)
