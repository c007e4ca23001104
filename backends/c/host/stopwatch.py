"""For `explain`: generated code that times its kernels, calls and loops.

The time between two laps goes to the step that the first one named, so no way out of a step needs
code of its own. A loop is left with the time that none of its timed steps took.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from framefuse.backends.c.host import costs
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node
from framefuse.runtime.toolchain import Library

_TOTALS = "framefuse_laps"
_DEFINITIONS = """\
#include <time.h>
struct {{ int64_t nanoseconds, runs; }} {totals}[{count}];
typedef struct {{ int step; int64_t since; }} stopwatch;
static __attribute__((noinline)) void lap(stopwatch *watch, int step, int runs) {{
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
  {totals}[watch->step].nanoseconds += now - watch->since;
  {totals}[step].runs += runs;
  *watch = (stopwatch){{step, now}};
}}
static void last_lap(stopwatch *watch) {{ lap(watch, 0, 0); }}
"""


class Stopwatch:
    START = "stopwatch watch __attribute__((cleanup(last_lap))) = {0};"

    def __init__(self, graph: Graph) -> None:
        # Reading the clock would distort small steps, and stop a loop around them from vectorising.
        loops = (node.region for node in graph.nodes if node.op is ops.LOOP and node.region)
        repeated = {node for region in loops for node in region.walk()}
        timed = (
            node
            for node in graph.nodes
            if node.op in (KERNEL, ops.MATMUL, ops.CALL, ops.LOOP)
            if node not in repeated or node.op is ops.CALL or _is_large(node)
        )
        self._steps = {node: step for step, node in enumerate(timed, 1)}  # 0 is all the rest
        self._current = 0
        self.definitions = _DEFINITIONS.format(totals=_TOTALS, count=len(self._steps) + 1)

    @contextlib.contextmanager
    def timing(self, node: Node, write_line: Callable[[str], None]) -> Iterator[None]:
        if node not in self._steps:
            yield
            return
        outer, self._current = self._current, self._steps[node]
        write_line(f"lap(&watch, {self._current}, 1);")
        yield
        write_line(f"lap(&watch, {outer}, 0);")
        self._current = outer

    def read(self, library: Library) -> dict[Node, tuple[float, int]]:
        """The seconds and the runs so far, of each step that has run."""
        table = ctypes.c_int64 * 2 * (len(self._steps) + 1)
        totals = table.from_address(library.address(_TOTALS))
        rows = ((node, totals[step]) for node, step in self._steps.items())
        return {node: (nanoseconds / 1e9, runs) for node, (nanoseconds, runs) in rows if runs}


def _is_large(node: Node) -> bool:
    return node.op is not ops.LOOP and costs.fixed_cost(node) is None
