"""Turns a loop over whole arrays inside out, if each of their points keeps to itself.

An iteration on every element, an ensemble of ODEs or a sweep down every column is then one kernel:
a lane takes one point through all the passes, and keeps that point's elements in registers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from framefuse.backends.c.host import costs
from framefuse.backends.plan import indexing, overlap
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.memory import Memory, is_array
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.triton.lanes.registers import MOST_POINTS, Unfit, points
from framefuse.backends.triton.lanes.render import LaneWriter, Surroundings
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Label, Node, Value
from framefuse.graph.sizes import Size, Symbol

_MOST_PASSES = 1 << 20  # of the whole nest, since a kernel does not answer Ctrl-C
_PLENTY, _LIGHT_TERMS = 1 << 19, 32

Index = tuple[Size, ...]


@attrs.frozen
class Points:
    """axes: those of the kernels, which go to the lanes.

    held: the arrays from before the loop that stay in registers, and whether it writes to them.
    """

    axes: tuple[ir.Axis, ...]
    held: Mapping[Value, bool] = attrs.Factory(dict)

    def places(self, array: Value) -> list[Symbol | None]:
        """For each dimension of an array that is in registers, any axis that runs along it."""
        found: list[Symbol | None] = [None] * array.type.ndim
        for dim in indexing.memory_order(array.type):
            free = (axis for axis in self.axes if axis.index not in found)
            found[dim] = next((a.index for a in free if a.extent == array.type.shape[dim]), None)
        return found

    def rest(self, array: Value) -> list[Size]:
        """The shape of a lane's part."""
        return [n if at is None else 1 for n, at in zip(array.type.shape, self.places(array))]

    def elements(self, array: Value) -> list[Index]:
        places = self.places(array)
        return [
            tuple(i if at is None else at for i, at in zip(index, places))
            for index in points(self.rest(array))
        ]


def find_points(loop: Node, memory: Memory, is_fixed: Callable[[Symbol], bool]) -> Points:
    """Raises `Unfit` unless no lane would touch an element that another one writes."""
    assert loop.region is not None
    nodes = [loop, *loop.region.walk()]
    if _passes(loop) > _MOST_PASSES:
        raise Unfit("it may take too long for one kernel")
    _check_results(loop, is_fixed)
    inside = {v for n in nodes for v in (*n.results, *(n.region.params if n.region else ()))}
    kernels = [node.kwargs["kernel"] for node in nodes if node.op is KERNEL]
    uses: dict[Value, list[Index]] = defaultdict(list)
    private = {value for value in inside if is_array(value) and memory.base(value) is value}
    for array, index, writes in _accesses(nodes):
        if array in inside and memory.base(array).type != array.type:
            raise Unfit("it makes a view")
        array = memory.base(array) if array in inside else array
        uses[array].append(index)
        private.update([array] * writes)

    def is_pinned(axis: ir.Axis, indices: Sequence[Index]) -> bool:
        same = (along[0] for along in zip(*indices) if len(set(along)) == 1)
        steady = (size for size in same if all(map(is_fixed, sizes.symbols(size))))
        return not indices or any(overlap.pinned_axis(size) is axis.index for size in steady)

    axes = tuple(
        axis
        for axis in (kernels[0].axes if kernels else ())
        if all(axis in kernel.axes for kernel in kernels)
        if all(map(is_fixed, sizes.symbols(axis.extent)))
        if all(is_pinned(axis, uses[array]) for array in private)
    )
    found = Points(axes)
    for source, target in _copies(nodes):
        uses[memory.base(source) if source in inside else source] += found.elements(target)
    unrolled = {axis.index for kernel in kernels for axis in _all_axes(kernel) if axis not in axes}

    def fits_registers(array: Value) -> bool:
        places, rest = found.places(array), found.rest(array)
        if array in private and len(places) - places.count(None) < len(axes):
            return False
        is_small = isinstance(count := sizes.product(rest), int) and count <= MOST_POINTS
        pairs = (pair for index in uses[array] for pair in zip(index, places))
        return is_small and all(
            sizes.symbols(i) <= unrolled if at is None else i is at for i, at in pairs
        )

    if not all(map(fits_registers, private & inside)):
        raise Unfit("one point of its arrays needs others")
    outer = [array for array in uses if array not in inside]
    if any(a is not b and memory.may_alias(a, b) for a in outer if a in private for b in outer):
        raise Unfit("its arrays may overlap")
    if any(source in private and source not in inside for source, _ in _copies(nodes)):
        raise Unfit("an array with two names is updated")
    return Points(axes, {array: array in private for array in outer if fits_registers(array)})


def _passes(loop: Node) -> float:
    assert loop.region is not None
    trips = costs.trips(loop)
    inner = (_passes(node) for node in loop.region.walk() if node.op is ops.LOOP)
    return math.inf if trips is None else max(interval(trips).high, 1) * max(inner, default=1)


def _check_results(loop: Node, is_fixed: Callable[[Symbol], bool]) -> None:
    """The kernel can give only new arrays, each under one name."""
    assert loop.region is not None
    carried = loop.region.params[1:]
    jumps = [n for n in loop.region.walk() if n.op is ops.JUMP and n.label is loop.label]
    made = {node.result for node in loop.region.walk() if node.op is ops.EMPTY}
    for position, result in enumerate(loop.results):
        if not is_array(result):
            continue
        passed = dict(zip(carried, jumps[0].args)) if len(jumps) == 1 else {}
        source = passed.get(carried[position])
        is_alone = sum(value is source for value in passed.values()) == 1
        source = passed.get(source, source)  # type: ignore[arg-type]
        is_new = is_alone and source in made and source.type == result.type
        is_sized = all(is_fixed(s) for size in result.sizes() for s in sizes.symbols(size))
        if not (is_new and is_sized and interval(costs.trips(loop)).low >= 2):  # type: ignore[arg-type]
            raise Unfit("an array that it carries may have another name")


def _all_axes(kernel: ir.Kernel) -> list[ir.Axis]:
    loops = (each for each in kernel.statements if isinstance(each, ir.Loop))
    return [axis for holder in (kernel, *loops) for axis in holder.axes]  # type: ignore[attr-defined]


def _accesses(nodes: Sequence[Node]) -> Iterator[tuple[Value, Index, bool]]:
    for node in nodes:
        if node.op in (ops.LOAD, ops.STORE):
            yield node.args[0], tuple(node.kwargs["index"]), node.op is ops.STORE
        elif node.op is KERNEL:
            for item in (*node.kwargs["kernel"].terms, *node.kwargs["kernel"].statements):
                if isinstance(item, ir.Load | ir.Store):
                    yield item.array, item.index, isinstance(item, ir.Store)


def _copies(nodes: Sequence[Node]) -> Iterator[tuple[Value, Value]]:
    """Each array that is passed to a label, and the one that it becomes."""
    targets: dict[Label | None, Sequence[Value]] = {}
    for node in nodes:
        pairs: list[tuple[Any, Value]] = []
        if node.op is ops.JUMP:
            pairs += zip(node.args, targets.get(node.label, ()))
        elif node.op is ops.BLOCK:
            targets[node.label] = node.results
        elif node.op is ops.LOOP and node.region is not None:
            carried = targets[node.label] = node.region.params[1:]
            pairs += [*zip(node.args[1:], carried), *zip(carried, node.results)]
        for source, target in pairs:
            if is_array(source):
                if source.type.shape != target.type.shape:
                    raise Unfit("the shape of an array changes")
                yield source, target


class PointWriter(LaneWriter):
    def __init__(self, loop: Node, found: Points, surroundings: Surroundings, library: str) -> None:
        width = sizes.product(axis.extent for axis in found.axes)
        assert loop.region is not None
        kernels = (node.kwargs["kernel"] for node in loop.region.walk() if node.op is KERNEL)
        terms = sum(len(kernel.terms) for kernel in kernels)
        # A light pass waits for memory, so a thread takes several lanes if there are enough.
        is_wide = sizes.estimate(width) >= _PLENTY and terms <= _LIGHT_TERMS
        super().__init__(loop, {}, surroundings, library, width, 4 if is_wide else 1)
        self._points = found
        self._across = dict.fromkeys((axis.index for axis in found.axes), 0)

    def _elements(self, array: Value) -> list[Index]:
        return self._points.elements(array)

    def _work(self) -> None:
        position: Size = self._lane
        for axis in reversed(self._points.axes):
            extent = sizes.maximum(axis.extent, 1)
            self._bound[axis.index] = self._name(self._size(position % extent).text, "i")
            position //= extent
        for array in self._points.held:
            self._define(array, self._texts(self._leaves(array)))
            self._made_at[array] = 0
        self._node(self._root)
        written = [array for array, writes in self._points.held.items() if writes]
        for array in (*written, *filter(is_array, self._root.results)):
            leaves = self._leaves(array)
            texts = self._texts(leaves)
            self._own.remove(array)
            for leaf, text in zip(leaves, texts):
                assert isinstance(leaf, ir.Load)
                store = ir.Store(leaf.array, leaf.index, leaf)
                self._line(self._lane_store(store, text, "active", ()))

    def _fail(self, where: str) -> None:
        raise Unfit("it may fail")
