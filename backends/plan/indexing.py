"""Which element of each operand a primitive needs for one element of its result."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from framefuse.backends.plan.memory import is_array
from framefuse.backends.plan.target import Target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Size, Symbol
from framefuse.graph.types import ArrayType

Position: TypeAlias = "tuple[Size, ...]"
Read: TypeAlias = "tuple[Any, Position]"  # an operand, which may be a scalar, and where
# Given an element of an index array and the extent that it indexes, its value as a size.
Locate: TypeAlias = "Callable[[Read, Size], Size]"


class AxisIndex(Symbol):
    """The index of a loop. `other` is the same index at some other point of that loop."""

    __slots__ = ("extent", "other")

    def __init__(self, extent: Size) -> None:
        super().__init__(lower=0, upper=extent - 1)
        self.extent = extent
        self.other = Symbol(lower=0, upper=extent - 1)


class Axes:
    """One index for the first loop of each extent in a nest, one for the second, and so on.

    Nests over the same shape thus have the same indices, and are compared and fused as they are.
    """

    def __init__(self) -> None:
        self._indices: dict[tuple[Size, int], AxisIndex] = {}

    def over(self, extents: Iterable[Size]) -> tuple[AxisIndex, ...]:
        counts: Counter[Size] = Counter()
        found = []
        for extent in extents:
            key = extent, counts[extent]
            counts[extent] += 1
            if key not in self._indices:
                self._indices[key] = AxisIndex(extent)
            found.append(self._indices[key])
        return tuple(found)

    def for_node(self, node: Node) -> tuple[tuple[AxisIndex, ...], Position]:
        """The loops that compute a primitive, slowest first, and their point in its shape."""
        if node.op is ops.SCATTER:
            return self.for_shape(node.kwargs["shape"])
        if node.op in (ops.COMPRESS, ops.PLACE):
            return self.for_shape(node.args[0].type.shape)
        if node.op in (ops.LOAD, ops.STORE):
            return (), ()
        model = (node.args[0] if node.op in _OVER_OPERAND else node.result).type
        return self.for_array(model) if isinstance(model, ArrayType) else ((), ())

    def for_array(self, array: ArrayType) -> tuple[tuple[AxisIndex, ...], Position]:
        return self.for_shape(array.shape, memory_order(array))

    def for_shape(
        self, shape: Sequence[Size], order: Sequence[int] | None = None
    ) -> tuple[tuple[AxisIndex, ...], Position]:
        order = [axis for axis in order or range(len(shape)) if shape[axis] != 1]
        loops = self.over(shape[axis] for axis in order)
        by_axis = dict(zip(order, loops))
        return loops, tuple(by_axis.get(axis, 0) for axis in range(len(shape)))


_OVER_OPERAND = (ops.REDUCE, ops.ARG_REDUCE, ops.SCAN, ops.ASSIGN)


def memory_order(array: ArrayType) -> list[int]:
    """Axes from the slowest to the fastest; C order for a broadcast array."""
    steps = [abs(sizes.estimate(stride)) for stride in array.strides]
    axes = list(range(array.ndim))
    if any(step == 0 and extent != 1 for step, extent in zip(steps, array.shape)):
        return axes
    return sorted(axes, key=lambda axis: -steps[axis])


def at(expressions: Iterable[Size], position: Position) -> Position:
    """Expressions over AXES, at one position."""
    values = dict(zip(AXES, position))
    return tuple(
        values.get(size, size) if isinstance(size, Symbol) else sizes.substitute(size, values)
        for size in expressions
    )


def broadcast(operand: Any, position: Position) -> Read:
    if not is_array(operand):
        return operand, ()
    shape = operand.type.shape
    padded = (0,) * len(shape) + position
    aligned = padded[len(padded) - len(shape) :]
    return operand, tuple(0 if extent == 1 else i for i, extent in zip(aligned, shape))


def flatten(position: Iterable[Size], shape: Iterable[Size]) -> Size:
    flat: Size = 0
    for index, extent in zip(position, shape):
        flat = flat * extent + index
    return flat


def reshape_groups(node: Node) -> list[tuple[list[int], list[int]]] | None:
    """Runs of the operand's axes and of the result's that hold the same elements."""
    old, new = node.args[0].type.shape, node.result.type.shape
    if 0 in old or 0 in new:
        return None
    groups = []
    olds, news = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    while olds and news:
        spans = itertools.product(range(1, len(olds) + 1), range(1, len(news) + 1))
        for i, j in spans:
            if sizes.product(old[a] for a in olds[:i]) == sizes.product(new[a] for a in news[:j]):
                break
        else:
            return None
        groups.append((olds[:i], news[:j]))
        olds, news = olds[i:], news[j:]
    return None if olds or news else groups


def splits_evenly(node: Node, position: Position) -> bool:
    """Whether a reshape can be read at this position without a division in the loop.

    It can where each axis that joins several is a whole loop, which is then split.
    """
    groups = reshape_groups(node)
    if groups is None:
        return False
    for old, new in groups:
        indices = [position[axis] for axis in new]
        first, extent = indices[0], node.result.type.shape[new[0]]
        is_whole_loop = len(new) == 1 and isinstance(first, AxisIndex) and first.extent == extent
        if len(old) > 1 and not is_whole_loop and not all(isinstance(i, int) for i in indices):
            return False
    return True


def through_view(node: Node, position: Position) -> Read:
    source = node.args[0]
    if node.op is ops.VIEW:
        return source, at(node.kwargs["index"], position)
    old_shape, new_shape = source.type.shape, node.result.type.shape
    index: list[Size] = [0] * len(old_shape)
    for old, new in reshape_groups(node) or ():
        flat = flatten((position[axis] for axis in new), (new_shape[axis] for axis in new))
        for axis in reversed(old[1:]):
            flat, index[axis] = flat // old_shape[axis], flat % old_shape[axis]
        index[old[0]] = flat
    return source, tuple(index)


def reduced_count(node: Node) -> Size:
    return sizes.product(node.args[0].type.shape[axis] for axis in node.kwargs["axes"])


def is_unrolled(node: Node, target: Target) -> bool:
    """Whether this is a reduction that is written out as an expression."""
    if node.op is not ops.REDUCE:
        return False
    count = reduced_count(node)
    return isinstance(count, int) and count <= max(target.unroll_limit, 1)


def reduced_position(node: Node, position: Position) -> Position:
    """The element of a reduction's result to which that element of its operand goes."""
    axes = node.kwargs["axes"]
    if getattr(node.result.type, "ndim", 0) == len(position):
        return tuple(0 if axis in axes else index for axis, index in enumerate(position))
    return tuple(index for axis, index in enumerate(position) if axis not in axes)


def unrolled_positions(node: Node, position: Position) -> Iterable[Position]:
    """The elements of a reduction's operand that go to one element of its result."""
    shape, axes = node.args[0].type.shape, node.kwargs["axes"]
    if reduced_count(node) == 0:
        return []
    keeps_axes = len(position) == len(shape)
    kept = (i for axis, i in enumerate(position) if not keeps_axes or axis not in axes)
    choices = [range(n) if axis in axes else [next(kept)] for axis, n in enumerate(shape)]
    return itertools.product(*choices)


def pieces(node: Node) -> Iterable[tuple[Value, Size]]:
    """Each operand of a concatenation, and where along the axis it starts."""
    lengths = (piece.type.shape[node.kwargs["axis"]] for piece in node.args)
    return zip(node.args, itertools.accumulate(lengths, initial=0))


def shift(position: Position, axis: int, amount: Size) -> Position:
    return (*position[:axis], position[axis] + amount, *position[axis + 1 :])


def indexed(array: Value, indices: Sequence[Any], position: Position, locate: Locate) -> Read:
    """The element that a gather reads, or a scatter writes, at one position."""
    return array, tuple(
        locate(broadcast(index, position), extent)
        if isinstance(index, Value)
        else at([index], position)[0]
        for index, extent in zip(indices, array.type.shape)
    )


def reads(node: Node, position: Position, locate: Locate) -> list[Read]:
    """What one element of an array that can be an expression is computed from."""
    if node.op.kind is ops.Kind.ELEMENTWISE:
        return [broadcast(operand, position) for operand in node.args]
    if node.op is ops.GATHER:
        return [indexed(node.args[0], node.args[1:], position, locate)]
    if node.op is ops.CONCATENATE:
        axis = node.kwargs["axis"]
        return [(piece, shift(position, axis, -start)) for piece, start in pieces(node)]
    if node.op is ops.REDUCE:
        operands = [node.args[0], *masks(node)]
        points = unrolled_positions(node, position)
        return [broadcast(operand, point) for point in points for operand in operands]
    if node.op is ops.PACK:
        flat = flatten(position, node.result.type.shape)
        assert isinstance(flat, int)
        return [(node.args[flat % len(node.args)], ())]  # past the ends only in an unused arm
    assert node.op is ops.IOTA
    return []


def masks(node: Node) -> list[Value]:
    return [node.kwargs["where"]] if "where" in node.kwargs else []
