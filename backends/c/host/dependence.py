"""Whether the passes of a loop are independent: none touches an element that another writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import attrs

from framefuse.backends.c.host import costs, ranges
from framefuse.backends.c.host.ranges import Extents, IsFixed
from framefuse.backends.plan import kernel as kernel_ir
from framefuse.backends.plan import ops as plan_ops
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Condition, Size
from framefuse.graph.types import ScalarType

_MOST_PAIRS = 2000  # of accesses; a body with more is not worth the time


@attrs.frozen
class Access:
    """`array[index]`, where no index means any element."""

    array: Value
    index: tuple[Size, ...] | None
    writes: bool
    extents: Extents = attrs.field(eq=False)
    node: Node = attrs.field(eq=False)


@attrs.frozen
class Independence:
    """Holds if the conditions do, and if no pair of arrays in `apart` overlaps in memory."""

    written: tuple[Value, ...]
    conditions: tuple[Condition, ...]
    apart: tuple[tuple[Value, Value], ...]


def is_self_contained(loop: Node) -> bool:
    return not loop.results and is_closed(loop)


def is_closed(loop: Node) -> bool:
    """It is counted, runs to its end, and needs neither Python nor BLAS."""
    assert loop.region is not None
    if costs.trips(loop) is None or leaves_early(loop):
        return False
    for node in loop.region.walk():
        merges_cells = node.label and not all(
            isinstance(v.type, ScalarType) for v in node.operands()
        )
        if node.op in (ops.CALL, ops.MATMUL) or merges_cells:
            return False
    return True


def leaves_early(loop: Node) -> bool:
    assert loop.region is not None
    nodes = list(loop.region.walk())
    inside = {loop.label, *(node.label for node in nodes if node.region is not None)}
    return any(n.op is ops.EXIT or (n.op is ops.JUMP and n.label not in inside) for n in nodes)


def accesses(loop: Node, views: dict[Value, Node]) -> Iterator[Access]:
    """Each in terms of an array that is there before the loop; those made inside are left out."""
    assert loop.region is not None
    made_inside = {value for node in loop.region.walk() for value in node.results}
    for node, extents in ranges.walk_with_extents(loop, {}):
        for access in _direct_accesses(node, extents):
            array, index = access.array, access.index
            while (view := views.get(array)) and (view.op is ops.VIEW or array in made_inside):
                if view.op is ops.VIEW and index is not None:
                    positions = dict(zip(AXES, index))
                    index = tuple(
                        sizes.substitute(each, positions) for each in view.kwargs["index"]
                    )
                else:
                    index = None
                array = view.args[0]
            if array not in made_inside:
                yield attrs.evolve(access, array=array, index=index)


def _direct_accesses(node: Node, extents: Extents) -> Iterator[Access]:
    if node.op in (ops.LOAD, ops.STORE):
        index = tuple(node.kwargs["index"])
        yield Access(node.args[0], index, node.op is ops.STORE, extents, node)
    elif node.op is plan_ops.KERNEL:
        kernel = node.kwargs["kernel"]
        loops = [kernel, *(each for each in kernel.statements if isinstance(each, kernel_ir.Loop))]
        extents = {**extents, **{axis.index: axis.extent for each in loops for axis in each.axes}}
        passed = dict(zip(kernel.arrays, node.args))
        for item in loads_and_stores(kernel):
            writes = isinstance(item, kernel_ir.Store)
            yield Access(passed[item.array], item.index, writes, extents, node)


def loads_and_stores(kernel: kernel_ir.Kernel) -> list[kernel_ir.Load | kernel_ir.Store]:
    """Those on arrays of the graph."""
    items = (*kernel.terms, *kernel.statements)
    found = [item for item in items if isinstance(item, kernel_ir.Load | kernel_ir.Store)]
    return [item for item in found if item.array in kernel.arrays]


def prove_independent(
    loop: Node,
    views: dict[Value, Node],
    may_alias: Callable[[Value, Value], bool],
    is_fixed: IsFixed,
    simplify: Callable[[Size], Size] = lambda size: size,
) -> Independence | None:
    """For a loop that is closed."""
    found = list(accesses(loop, views))
    writes = [access for access in found if access.writes]
    if len(writes) * len(found) > _MOST_PAIRS:
        return None
    written = tuple(dict.fromkeys(access.array for access in writes))
    conditions = [each for array in written for each in _elements_are_distinct(array)]
    apart: dict[tuple[Value, Value], None] = {}
    for write, other in itertools.product(writes, found):
        if write.array is other.array:
            needed = _separate(write, other, ranges.counter(loop), is_fixed, simplify)
            if needed is None:
                return None
            conditions += needed
        elif may_alias(write.array, other.array) and (other.array, write.array) not in apart:
            apart[write.array, other.array] = None
    if not all(map(ranges.is_plausible, conditions)):
        return None
    open_conditions = tuple(each for each in dict.fromkeys(conditions) if each.truth() is None)
    return Independence(written, open_conditions, tuple(apart))


def _elements_are_distinct(array: Value) -> Iterator[Condition]:
    """Strides can be set so that two indices name one element."""
    axes = [axis for axis in zip(array.type.shape, array.type.strides) if axis[0] != 1]
    span: Size = 1
    for extent, stride in sorted(axes, key=lambda axis: abs(sizes.estimate(axis[1]))):
        step = stride if sizes.estimate(stride) >= 0 else -stride
        yield sizes.at_most(span, step)
        span += (extent - 1) * step


def _separate(
    a: Access, b: Access, counter: sizes.Symbol, is_fixed: IsFixed, simplify: Callable[[Size], Size]
) -> list[Condition] | None:
    """Conditions under which, along some axis, `a` and `b` differ in any two different passes."""
    if a.index is None or b.index is None:
        return None

    def excess(x: Size, of_x: Access, y: Size, of_y: Access) -> Size | None:
        """The most by which x exceeds y."""
        high, low = (
            ranges.greatest(x, of_x.extents, is_fixed),
            ranges.least(y, of_y.extents, is_fixed),
        )
        return None if high is None or low is None else high - low

    def ways(x: Size, y: Size) -> Iterator[list[tuple[Size | None, Size]]]:
        """Lists of pairs, of which each must be in increasing order."""
        left, right = sizes.split_linear(x, counter), sizes.split_linear(y, counter)
        if (
            left
            and right
            and left[0] == right[0] != 0
            and all(map(is_fixed, sizes.symbols(left[0])))
        ):
            # Both move by one step in each pass, and stay closer together than that.
            step = left[0] if sizes.estimate(left[0]) >= 0 else -left[0]
            yield [(excess(left[1], a, right[1], b), step), (excess(right[1], b, left[1], a), step)]
        yield [(excess(x, a, y, b), 0)]
        yield [(excess(y, b, x, a), 0)]

    best = None
    for x, y in zip(a.index, b.index):
        for pairs in ways(simplify(x), simplify(y)):
            conditions = [sizes.less(low, high) for low, high in pairs if low is not None]
            if len(conditions) == len(pairs) and all(map(ranges.is_plausible, conditions)):
                if all(condition.truth() for condition in conditions):
                    return []
                if best is None and all(sizes.hint(each.size) is not None for each in conditions):
                    best = conditions
    return best
