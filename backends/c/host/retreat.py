"""Builds a graph again, with a call left to NumPy, once the data keeps defying its expansion.

An expansion may cover only the usual case, as `mean` covers only axes that are not empty. In any
other a check fails, and replay runs all the rest of the call. A program for which that case is
usual does far better with one library call.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

import attrs

from framefuse.backends.plan.ops import Checkpoint
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Location, Node
from framefuse.runtime import _engine, logs, stats
from framefuse.runtime.config import config
from framefuse.runtime.hook import call_unwatched

_PATIENCE = 2  # hand-overs at one checkpoint; the first may be an accident


@attrs.define
class _Retreat:
    function: _engine.Function
    suspects: list[Node]
    build: Callable[[], _engine.Function]
    hand_overs: int = 0

    def __call__(self) -> None:
        self.hand_overs += 1
        if self.hand_overs != _PATIENCE or config.background:  # in which no call may have to wait
            return
        for node in self.suspects:
            assert node.call is not None
            node.call.expansion, node.call.assumes = None, False
            logs.log("fusion", "%s: this call is left to the library from now on", node.location)
        started = time.perf_counter()
        try:
            self.function.give_way_to(call_unwatched(self.build, (), {}))
        except Exception:
            if not config.suppress_errors:  # else the code at hand still gives right results
                raise
        finally:
            stats.bump("compile_seconds", time.perf_counter() - started)


def prepare_retreat(
    function: _engine.Function, planned: Graph, traced: Graph, build: Callable[[], _engine.Function]
) -> None:
    """`function` is made from `planned`, and `build` makes another from `traced` as it then is."""
    assuming: dict[Location | None, list[Node]] = defaultdict(list)
    for node in traced.body.walk():
        if node.call is not None and node.call.assumes:
            assuming[node.location].append(node)
    suspects: dict[Checkpoint, dict[Node, None]] = defaultdict(dict)
    for node in planned.body.walk() if assuming else ():
        if node.op is ops.CHECK and node.on_error is not None and node.location in assuming:
            checkpoint = node.on_error.kwargs["checkpoint"]
            suspects[checkpoint].update(dict.fromkeys(assuming[node.location]))
    for checkpoint, nodes in suspects.items():
        checkpoint.observers.append(_Retreat(function, list(nodes), build))
