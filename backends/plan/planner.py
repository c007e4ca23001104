"""From a traced graph to host code and kernels."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from framefuse.backends.plan import loops, simplify
from framefuse.backends.plan.assembly import assemble
from framefuse.backends.plan.bounds import check_indices
from framefuse.backends.plan.checkpoints import Checkpoints
from framefuse.backends.plan.dependence import find_links
from framefuse.backends.plan.deposits import mark_deposits
from framefuse.backends.plan.fusion import Fusion
from framefuse.backends.plan.inline import inline
from framefuse.backends.plan.lowering import Lowering, Step
from framefuse.backends.plan.masks import predicate_masks
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.printer import Listing
from framefuse.backends.plan.reuse import reuse_buffers
from framefuse.backends.plan.rewriting import regions
from framefuse.backends.plan.storage import makes_large_array
from framefuse.backends.plan.target import Target
from framefuse.backends.plan.tasks import Task
from framefuse.backends.plan.terms import Terms
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.runtime import logs, stats

_WINDOW = 384  # steps that are fused together; comparing them takes quadratic time
_ARRAY_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx", "torch")


def plan(traced: Graph, target: Target) -> Graph:
    """A graph of the ops listed in `plan.ops` that does the same. `traced` is left as it is."""
    graph, origins = inline(traced, target)
    present = {node.op for node in graph.body.walk()}
    if present & {ops.COMPRESS, ops.PLACE}:
        predicate_masks(graph, Memory(graph), origins)
    if present & {ops.GATHER, ops.SCATTER}:
        check_indices(graph, Memory(graph), origins)
    checkpoints = Checkpoints(traced, origins)
    checkpoints.place(graph, Memory(graph))
    if present >= {ops.LOOP, ops.ASSIGN}:
        loops.alternate_buffers(graph)
    if present & {ops.ASSIGN, ops.PLACE, ops.SCATTER}:
        simplify.renew_updated_arrays(graph, Memory(graph))
    if ops.REDUCE in present:
        simplify.narrow_sums(graph, Memory(graph))
    simplify.merge_repeated_work(graph, Memory(graph))
    simplify.remove_unused(graph, Memory(graph))
    if ops.LOOP in present:
        loops.hoist_invariants(graph, Memory(graph))
    _Scheduler(graph, target).run()
    simplify.remove_unused(graph, Memory(graph))
    checkpoints.settle(graph)
    reuse_buffers(graph)
    stats.bump("kernels", sum(node.op is KERNEL for node in graph.body.walk()))
    stats.bump("library_calls", sum(map(is_library_call, graph.body.walk())))
    logs.log("fusion", "%s", Listing(graph))
    return graph


def is_library_call(node: Node) -> bool:
    """Whether it is array work left to the library, rather than an effect or a container."""
    if node.call is None:
        return False
    if isinstance(getattr(node.call.target, "__self__", None), np.ufunc):
        return True
    owner = getattr(node.call.target, "__objclass__", node.call.target)
    module = getattr(owner, "__module__", None) or type(owner).__module__  # as for CuPy's ufuncs
    if module.partition(".")[0] in _ARRAY_LIBRARIES:
        return True
    makes_array = any(map(is_array, (*node.results, *node.writes)))
    return makes_array and not node.call.effect and any(map(is_array, node.operands()))


class _Scheduler:
    """Replaces the array primitives of each region by kernels."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target, self._memory, self._terms = target, Memory(graph), Terms()
        lowering = Lowering(self._memory, self._terms, target)
        lowered = {node: lowering.steps(node) for node in graph.body.walk()}
        if target.cache_bytes:
            mark_deposits(lowered, self._memory, target.cache_bytes)
        self._steps: dict[Region, list[Step]] = {
            region: [step for node in region.nodes for step in lowered[node]]
            for region in regions(graph)
        }
        self._users: dict[object, set[Step]] = defaultdict(set)
        for step in itertools.chain(*self._steps.values()):
            if isinstance(step, Node):
                used = step.operands()
            else:
                used = [value for value, _ in step.reads + step.writes]
            for value in used:
                self._users[value].add(step)

    def run(self) -> None:
        for region, steps in self._steps.items():
            region.nodes = []
            for is_barrier, group in itertools.groupby(steps, _is_barrier):
                while window := list(itertools.islice(group, _WINDOW)):
                    nodes = [step for step in window if isinstance(step, Node)]
                    is_plain = is_barrier or len(nodes) == len(window)
                    region.nodes += nodes if is_plain else self._fuse(window)

    def _fuse(self, steps: list[Step]) -> Iterator[Node]:
        made_here = {value for step in steps if isinstance(step, Node) for value in step.results}
        for item in Fusion(steps, find_links(steps, self._memory), self._target).schedule():
            if isinstance(item, Node):
                yield item
                continue
            is_local = functools.partial(self._is_local, set(item.tasks), made_here)
            yield from assemble(item, is_local, self._memory, self._terms, self._target)

    def _is_local(self, tasks: set[Task], made_here: set[Value], value: Value) -> bool:
        if not self._users[value] <= tasks:
            return False
        if not is_array(value):
            return value.size is None  # else it may bind a symbol
        producer = self._memory.producer.get(value)
        is_own = self._memory.base(value) is value and (producer and producer.op) is not ops.MATMUL
        return value in made_here and is_own


def _is_barrier(step: Step) -> bool:
    if isinstance(step, Task):
        return False
    return step.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL) or makes_large_array(step)
