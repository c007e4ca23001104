"""Replaces loops by kernels: those over scalars, and those that `points` can turn inside out.

Independent passes go to different lanes. A loop with no such passes anywhere in it runs in one
lane, which is still far quicker than a launch, or a wait, for every element.

Where a lane may fail, the arrays that the loop writes are saved first. After a failure they are
restored and the host runs the original loop, which knows how to raise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.c.host import costs, dependence, ranges
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.triton.complexes import Origin
from framefuse.backends.triton.lanes.points import PointWriter, find_points
from framefuse.backends.triton.lanes.registers import MOST_POINTS, Unfit
from framefuse.backends.triton.lanes.render import LaneWriter, Spread, Surroundings, breaks
from framefuse.backends.triton.terms import Launch
from framefuse.backends.triton.tiling import new_axis
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.liveness import uses
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import BOOL, ArrayType, ScalarType
from framefuse.runtime.logs import log

_FEWEST_PASSES = 4  # that are worth another kernel
_MOST_LINES = 4000
_MOST_LINES_OVER_POINTS = 1500  # the host runs such a loop well enough


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class Lanes(ir.Kernel):
    """A kernel that is rendered already."""

    launch: Launch
    origins: Mapping[Value, Origin]


def run_loops_in_lanes(planned: Graph, library: str) -> None:
    if any(node.op is ops.LOOP for node in planned.nodes):
        _Converter(planned, library).convert(planned.body)


class _Converter:
    def __init__(self, planned: Graph, library: str) -> None:
        self._memory, self._library = Memory(planned), library
        self._optional = _optional_values(planned)
        self._used = {value for node in planned.nodes for value in uses(node)}
        self._views = {n.result: n for n in planned.nodes if n.op.kind is ops.Kind.VIEW}

    def convert(self, region: Region) -> None:
        nodes: list[Node] = []
        for node in region.nodes:
            replacement = self._replacement(node) if node.op is ops.LOOP else None
            if replacement is None and node.region is not None:
                self.convert(node.region)
            nodes += replacement or [node]
        region.nodes = nodes

    def _replacement(self, loop: Node) -> list[Node] | None:
        assert loop.region is not None
        trips = costs.trips(loop)
        if trips is None or (isinstance(trips, int) and trips < _FEWEST_PASSES):
            return None
        if any(node.op is ops.CALL for node in loop.region.walk()):
            return None
        try:
            if _works_on_whole_arrays(loop) or any(map(is_array, loop.results)):
                nodes, how = self._kernel_over_points(loop), "for each point by itself"
            else:
                spread = self._spread(loop)
                inner = (node for node in loop.region.walk() if node.op is ops.LOOP)
                if not spread and any(self._spread(node) for node in inner):
                    return None
                nodes, how = self._kernel(loop, spread), f"{len(spread)} deep in parallel"
        except Unfit as reason:
            log("fusion", "%s: the host runs this loop, as %s", loop.location, reason)
            return None
        log("fusion", "%s: a kernel runs this loop, %s", loop.location, how)
        return nodes

    def _is_fixed(self, loop: Node) -> Callable[[Symbol], bool]:
        assert loop.region is not None
        bound = {s for node in (loop, *loop.region.walk()) for s in self._memory.binds(node)}
        return lambda symbol: symbol not in bound and not isinstance(symbol, ir.Indirect)

    def _spread(self, outermost: Node) -> dict[Node, Spread]:
        """The nest of loops, from this one inwards, whose passes are all independent."""
        found: dict[Node, Spread] = {}
        extents: dict[Symbol, sizes.Size] = {}
        loop: Node | None = outermost
        while loop is not None and not loop.results and (trips := costs.trips(loop)) is not None:
            most = ranges.greatest(trips, extents, self._is_fixed(outermost))
            may_alias, is_fixed = self._memory.may_alias, self._is_fixed(loop)
            proof = dependence.prove_independent(loop, self._views, may_alias, is_fixed)
            if most is None or proof is None or proof.apart or breaks(loop):
                break
            found[loop] = Spread(sizes.maximum(most, 1), proof.conditions)
            extents[ranges.counter(loop)] = trips
            loop = self._only_worker(loop, proof.written)
        return found

    def _only_worker(self, loop: Node, written: Iterable[Value]) -> Node | None:
        """The inner loop that ends each pass, if nothing before it touches what is written."""
        assert loop.region is not None
        if len(loop.region.nodes) < 2 or (inner := loop.region.nodes[-2]).op is not ops.LOOP:
            return None

        def touches(node: Node) -> int:
            return sum(each.array in written for each in dependence.accesses(node, self._views))

        is_last = loop.region.nodes[-1].op is ops.JUMP
        return inner if is_last and touches(loop) == touches(inner) else None

    def _surroundings(self, loop: Node, results: Sequence[Value]) -> Surroundings:
        if not all(isinstance(result.type, ScalarType) for result in results):
            raise Unfit("it passes Python objects around")
        accesses = list(dependence.accesses(loop, self._views))
        if not accesses or any(each.array.type.library != self._library for each in accesses):
            raise Unfit("its arrays are not all on the GPU")
        changed = list(dict.fromkeys(each.array for each in accesses if each.writes))
        flag, *outputs = (
            Value(dense(accesses[0].array.type, (), dtype))
            for dtype in (np.int32, *(result.type.dtype for result in results))
        )

        def is_changed(array: Value) -> bool:
            return any(self._memory.may_alias(array, other) for other in changed)

        return Surroundings(flag, outputs, is_changed, self._is_fixed(loop))

    def _launch(self, loop: Node, writer: LaneWriter, most_lines: int) -> Node:
        launch = writer.launch(lambda parameter: False)
        if launch.source.text.count("\n") > most_lines:
            raise Unfit("it is too long")
        passed = (each for each in launch.parameters if isinstance(each, Value))
        operands = tuple(writer.origins.get(each, Origin(each)).value for each in passed)
        if not self._optional.isdisjoint(operands):
            raise Unfit("it uses a variable that only some branches set")
        kernel = Lanes((), (), launch=launch, origins=writer.origins)
        return Node(KERNEL, operands, {"kernel": kernel}, location=loop.location)

    def _kernel_over_points(self, loop: Node) -> list[Node]:
        numbers = (result for result in loop.results if not is_array(result))
        if any(number in self._used or number.size is not None for number in numbers):
            raise Unfit("the host would have to wait for a number from it")
        found = find_points(loop, self._memory, self._is_fixed(loop))
        writer = PointWriter(loop, found, self._surroundings(loop, ()), self._library)
        made = (Node(ops.EMPTY, results=(result,)) for result in filter(is_array, loop.results))
        return [*made, self._launch(loop, writer, _MOST_LINES_OVER_POINTS)]

    def _kernel(self, loop: Node, spread: Mapping[Node, Spread]) -> list[Node]:
        surroundings = self._surroundings(loop, loop.results)
        flag, outputs = surroundings.flag, list(surroundings.outputs)
        writer = LaneWriter(loop, spread, surroundings, self._library)
        nodes = [Node(ops.EMPTY, results=(output,)) for output in outputs]
        nodes.append(self._launch(loop, writer, _MOST_LINES))
        if flag in (operands := nodes[-1].args):
            written = (operand for operand in operands if writer.writes_to(operand))
            saved = [array for array in written if array not in (flag, *outputs)]
            return _attempt(loop, nodes, flag, outputs, saved)
        return [*nodes, *map(_load, outputs, loop.results)]


def _works_on_whole_arrays(loop: Node) -> bool:
    assert loop.region is not None
    kernels = (node.kwargs["kernel"] for node in loop.region.walk() if node.op is KERNEL)
    counts = (sizes.product(axis.extent for axis in kernel.axes) for kernel in kernels)
    return any(not isinstance(count, int) or count > MOST_POINTS for count in counts)


def _optional_values(planned: Graph) -> set[Value]:
    """Those that are None when control has come a way on which nothing will read them."""
    targets: dict[Label | None, Sequence[Value]] = {}
    edges: list[tuple[Any, Value]] = []
    for node in planned.nodes:
        if node.op is ops.JUMP:
            edges += zip(node.args, targets[node.label])
        elif node.op is ops.BLOCK:
            targets[node.label] = node.results
        elif node.op is ops.LOOP and node.region is not None:
            carried = targets[node.label] = node.region.params[1:]
            edges += [*zip(node.args[1:], carried), *zip(carried, node.results)]
    found: set[Value] = set()
    while new := {to for source, to in edges if source is None or source in found} - found:
        found |= new
    return found


def _attempt(
    loop: Node, run: list[Node], flag: Value, outputs: list[Value], written: list[Value]
) -> list[Node]:
    """The nodes `run`, and if they set the flag, the loop itself on the arrays as they were."""
    copies = {array: Value(dense(array.type, array.type.shape)) for array in written}
    code, failed, label = Value(ScalarType(np.int32)), Value(BOOL), Label()
    quick, slow = (tuple(Value(result.type) for result in loop.results) for _ in range(2))
    redo = [_copy(array, copy) for array, copy in copies.items()]
    redo += [attrs.evolve(loop, results=slow), Node(ops.JUMP, slow, label=label)]
    choice = [Node(ops.IF, (failed,), {"expected": True}, region=Region((), redo))]
    choice += [*map(_load, outputs, quick), Node(ops.JUMP, quick, label=label)]
    return [
        *(Node(ops.EMPTY, results=(array,)) for array in (flag, *copies.values())),
        *(_copy(copy, array) for array, copy in copies.items()),
        Node(ops.STORE, (flag, np.int32(0)), {"index": ()}),
        *run,
        _load(flag, code),
        Node(ops.CAST, (code,), results=(failed,)),
        Node(ops.BLOCK, results=loop.results, region=Region((), choice), label=label),
    ]


def _load(array: Value, result: Value) -> Node:
    return Node(ops.LOAD, (array,), {"index": ()}, (result,))


def _copy(target: Value, source: Value) -> Node:
    kind: ArrayType = source.type
    axes = tuple(map(new_axis, kind.shape))
    index = tuple(axis.index for axis in axes)
    kernel = ir.Kernel(axes, (ir.Store(target, index, ir.Load(source, index)),))
    return Node(KERNEL, kernel.arrays, {"kernel": kernel})
