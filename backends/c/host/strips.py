"""A loop in strips of passes. What can be computed ahead is, in vectors; the rest follows in order.

That serves loops which the C compiler cannot vectorise: around a sum that must keep its order or a
`while`, or with calls of `math`. Each pass still does its own operations in the user's order.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from framefuse.backends.c.host import costs, dependence, ranges
from framefuse.backends.c.host.lanes import BOOL, Element, Lanes, Pack, Unsuited
from framefuse.backends.c.host.writer import INDEX, Writer
from framefuse.backends.c.kernels.machine import this_machine
from framefuse.backends.c.kernels.spelling import component
from framefuse.backends.c.kernels.vectors import Vectors, is_approximated
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import INT, ScalarType

_LEAST_GAIN = 8  # operations in a pass, beyond those that move values out of lanes
_LARGEST_BODY = 300  # nodes; compile time


def is_promising(loop: Node) -> bool:
    assert loop.region is not None
    nodes = list(loop.region.walk())
    steps = (node for node in loop.region.nodes if node.op is ops.LOOP or not node.region)
    blocks = (node for node in loop.region.nodes if node.op is ops.BLOCK and _may_suit(node, loop))
    inside = (each for block in blocks for each in block.region.walk())  # type: ignore[union-attr]
    has_slow_step = any(_is_slow(node, loop) for node in itertools.chain(steps, inside))
    count = costs.trips(loop)
    return (
        has_slow_step
        and len(nodes) <= _LARGEST_BODY
        and not any(node.op is ops.CALL for node in nodes)
        and not dependence.leaves_early(loop)
        and count is not None
        and sizes.estimate(count) >= _shape(loop)[0].count
    )


def _may_suit(node: Node, loop: Node) -> bool:
    """A quick test of what is inside a block or an inner loop."""
    assert node.region is not None
    nodes = [node, *node.region.walk()]
    loops = [each for each in nodes if each.op is ops.LOOP]
    stores = (each for each in nodes if each.op is ops.STORE)
    moving = {
        symbol for each in stores for at in each.kwargs["index"] for symbol in sizes.symbols(at)
    }
    counts = (count for count in map(costs.trips, loops) if count is not None)
    return moving.isdisjoint(map(ranges.counter, loops)) and not any(
        ranges.counter(loop) in sizes.symbols(count) for count in counts
    )


def _is_slow(node: Node, loop: Node) -> bool:
    if node.op is ops.LOOP and node.region is not None:
        results = (value.type for each in node.region.walk() for value in each.results)
        has_floats = any(
            isinstance(kind, ScalarType) and kind.dtype.kind in "fc" for kind in results
        )
        return has_floats and _may_suit(node, loop)
    if node.op.kind is not ops.Kind.ELEMENTWISE:
        return node.op is python_ops.LIBM
    return node.op.name == "sqrt" or is_approximated(node.op, node.result.type.dtype)


def _shape(loop: Node) -> tuple[Vectors, int]:
    """The vectors, and how many run side by side: two, to hide an inner loop's latency."""
    assert loop.region is not None
    nodes = list(loop.region.walk())
    computing = (node for node in nodes if node.results and node.op is not ops.CAST)
    kinds = (
        node.results[0].type for node in computing if isinstance(node.results[0].type, ScalarType)
    )
    widths = [component(kind.dtype).itemsize for kind in kinds if kind.dtype.kind in "fc"]
    has_merges = any(value.type == INT for node in nodes if node.region for value in node.results)
    is_single = not has_merges and widths.count(4) > 2 * widths.count(8)
    vectors = Vectors(this_machine(), 4 if is_single else 8)
    is_long = sizes.estimate(costs.trips(loop)) >= 2 * vectors.count  # type: ignore[arg-type]
    return vectors, 1 + (is_long and any(node.op is ops.LOOP for node in nodes))


def length(loop: Node) -> int:
    vectors, copies = _shape(loop)
    return vectors.count * copies


class Strip:
    """independent: no pass touches an element that another writes, and no two arrays overlap."""

    def __init__(
        self, out: Writer, loop: Node, is_fixed: ranges.IsFixed, independent: bool
    ) -> None:
        assert loop.region is not None
        self._out, self._loop, self._is_fixed, self._independent = out, loop, is_fixed, independent
        self._vectors, self._copies = _shape(loop)
        self._body = loop.region.nodes
        self._written = _written(self._body)
        self._written_in_order: list[Value] = []  # so far, by nodes that are not in lanes
        self._lane = out.program.fresh("lane")
        self._steps: dict[Node, Callable[[], None]] = {}
        self._in_lanes: set[Node] = set()
        self._exported = 0

    def write(self, last: str, stop: str, write_body: Callable[[], None]) -> bool:
        """Strips up to `last`, or to one that is void, whose end is put in `stop`. Is it worth it?

        The last strip reaches back over passes that are done, which are not done again.
        """
        out, size = self._out, length(self._loop)
        position, lane = out.name(ranges.counter(self._loop)), self._lane
        with out.block(f"while ({position} < {last})"):
            out.spend(str(size * costs.pass_cost(self._loop.region)))
            first = out.local("first", INDEX, f"ff_size_min({position}, {last} - {size})").name
            lanes = self._lanes = Lanes(
                out, self._loop, self._vectors, self._copies, first, self._is_fixed, self._may_load
            )
            self._write_ahead()
            with out.block(f"if (FF_RARELY({lanes.is_void})) {lanes.void}:"):
                out.line(f"{stop} = {first} + {size};")
                out.line("break;")
            self._store_whole_vectors(position, first, size)
            header = (
                f"{INDEX} {lane} = {position} - {first}; {lane} < {size}; {lane}++, {position}++"
            )
            with out.block(f"for ({header})"):
                out.scope.update(self._steps)
                write_body()
        return lanes.gain >= _LEAST_GAIN + self._exported // 2

    def _store_whole_vectors(self, position: str, first: str, size: int) -> None:
        """If all that is left to do is a store to neighbouring elements in every pass."""
        lanes, left = self._lanes, self._body[:-1]
        stores = [node for node in left if node.op is ops.STORE]
        if self._loop.results or not self._in_lanes.issuperset(left):
            return
        elements = dict.fromkeys(map(lanes.element, stores))
        arrays = {array for array, _ in elements}
        if len(arrays) == len(elements) == len(lanes.buffers) and all(map(lanes.is_run, elements)):
            with self._out.block(f"if ({position} == {first})"):
                for element in elements:
                    lanes.store(element)
                self._out.line(f"{position} += {size};")
                self._out.line("continue;")

    def _write_ahead(self) -> None:
        for node in self._body[:-1]:
            inside = [node, *(node.region.walk() if node.region else ())]
            if node.op is ops.IF or (node.region and dependence.leaves_early(node)):
                return
            if not self._try_in_lanes(node, inside):
                if any(each.on_error and not self._out.is_settled(each) for each in inside):
                    return
                self._written_in_order += _written([node])

    def _try_in_lanes(self, node: Node, inside: list[Node]) -> bool:
        lanes = self._lanes
        try:
            with self._out.attempt(), self._attempt():
                stored = self._open_buffers(inside)
                lanes.write(node)
        except Unsuited:
            return False
        self._in_lanes.add(node)
        is_index = node.results and not node.region and node.result not in lanes.packs
        if not is_index:  # views and sizes are simply made again
            results = {
                value: self._export(lanes.packs[value], value.type.dtype) for value in node.results
            }
            stores = {
                element: (self._export(values, element[0].type.dtype), self._export(mask, BOOL))
                for element in stored
                for values, mask in [lanes.buffers[element]]
            }
            self._steps[node] = functools.partial(self._finish, results, stores)
            self._exported += len(stores)
        return True

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        lanes = self._lanes
        before = dict(lanes.packs), dict(lanes.buffers), lanes.gain
        try:
            yield
        except Unsuited:
            lanes.packs, lanes.buffers, lanes.gain = before
            lanes.forget_loops()
            raise

    def _open_buffers(self, inside: list[Node]) -> list[Element]:
        """For each element stored to, which must stay the same throughout a pass."""
        lanes = self._lanes
        stored: dict[Element, None] = {}
        for node in inside:
            if node.op in (ops.VIEW, ops.RESHAPE):
                lanes.note_view(node)
            elif node.op is ops.STORE:
                stored[lanes.element(node)] = None
        for element in stored:
            if not lanes.is_known(element[1]) or self._clashes(element):
                raise Unsuited
            dtype, is_read = element[0].type.dtype, self._may_load(element)
            values = lanes.load(element) if is_read else lanes.pack(dtype)
            lanes.buffers[element] = lanes.pack(dtype, values), lanes.pack(BOOL)
        return list(stored)

    def _clashes(self, element: Element) -> bool:
        """Whether it may or may not be one that has a buffer."""
        array, offset = element
        may_alias = self._out.program.aliases.may_alias
        return any(
            not isinstance(offset - place, int)
            if other is array
            else may_alias(array, other) and not self._are_apart(array, other)
            for other, place in self._lanes.buffers
        )

    def _are_apart(self, a: Value, b: Value) -> bool:
        owner = self._out.program.lifetimes.owner
        return self._independent and owner(a) is not owner(b)

    def _may_load(self, element: Element) -> bool:
        writers = self._written_in_order if self._independent else self._written
        may_alias = self._out.program.aliases.may_alias
        return not any(may_alias(element[0], x) for x in writers) and not self._clashes(element)

    def _export(self, pack: Pack, dtype: np.dtype[np.generic]) -> str:
        """The text of the value in the lane at hand."""
        name, count = self._out.program.fresh("w"), self._vectors.count
        self._out.line(f"{self._vectors.c_type(dtype)} {name}[] = {{{', '.join(pack)}}};")
        copy, lane = (f"((uint64_t){self._lane} {operator} {count})" for operator in "/%")
        return self._vectors.extract(f"{name}[{copy}]", dtype, lane)

    def _finish(self, results: dict[Value, str], stores: dict[Element, tuple[str, str]]) -> None:
        out = self._out
        for (array, offset), (value, is_stored) in stores.items():
            out.line(f"if ({is_stored}) {out.name(array)}[{out.size(offset)}] = {value};")
        for result, text in results.items():
            out.define(result, text)


def _written(nodes: list[Node]) -> list[Value]:
    every = (
        each for node in nodes for each in (node, *(node.region.walk() if node.region else ()))
    )
    return [
        array
        for node in every
        for array in (node.operands() if node.op.kind is ops.Kind.ARRAY else node.writes)
        if not isinstance(array.type, ScalarType)
    ]
