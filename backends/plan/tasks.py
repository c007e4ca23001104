"""Tasks: the perfect loop nests that primitives are lowered to, and that are fused."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Axes, AxisIndex, Position
from framefuse.backends.plan.kernel import Term
from framefuse.backends.plan.terms import Rewriter, Terms, applications, sizes_in
from framefuse.graph import sizes
from framefuse.graph.ir import Location, Value
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Size, Symbol

_VECTOR_BYTES = 32  # a row this long fills a vector, so it stays a loop


@attrs.frozen
class Output:
    """`target[index] = value` where `where` holds. The target may be a scalar, at no index.

    combine: folds the values over the task's inner axes, or into the element if it is ordered.
    position: the target gets this size, at the extreme value.
    """

    target: Value
    index: Position
    value: Term
    where: Term | None = None
    combine: Op | None = None
    position: Size | None = None

    @property
    def terms(self) -> list[Term]:
        return list(ir.Store(self.target, self.index, self.value, self.where).terms)

    def rewritten(self, rewrite: Rewriter) -> Output:
        return Output(
            self.target,
            tuple(map(rewrite.size, self.index)),
            rewrite(self.value),
            self.where and rewrite(self.where),
            self.combine,
            None if self.position is None else rewrite.size(self.position),
        )


@attrs.frozen(eq=False, slots=False)
class Task:
    """At each point of `axes` it reads all that it needs, and then writes its outputs.

    axes: from the slowest in memory to the fastest.
    inner: those that are reduced or, if `ordered`, that run in order. The others are parallel.
    within: for an ordered task, parallel loops inside each point, over which it only stores.
    partial: nothing reads its targets where they were not written.
    is_deposit: see `deposits.py`.
    inlined: the lines of the expressions in it, for reports.
    """

    axes: tuple[AxisIndex, ...]
    outputs: tuple[Output, ...]
    location: Location | None
    inner: frozenset[AxisIndex] = frozenset()
    ordered: bool = False
    within: tuple[AxisIndex, ...] = ()
    partial: bool = False
    is_deposit: bool = False
    inlined: tuple[Location | None, ...] = ()

    @property
    def reduces(self) -> bool:
        return bool(self.inner) and not self.ordered

    @functools.cached_property
    def terms(self) -> list[Term]:
        return ir.walk_terms(term for output in self.outputs for term in output.terms)

    @functools.cached_property
    def reads(self) -> list[tuple[Value, Position]]:
        found = [(term.array, term.index) for term in self.terms if isinstance(term, ir.Load)]
        found += [(term.value, ()) for term in self.terms if isinstance(term, ir.Scalar)]
        return found + [(o.target, o.index) for o in self.outputs if o.combine and self.ordered]

    @functools.cached_property
    def writes(self) -> list[tuple[Value, Position]]:
        return [(output.target, output.index) for output in self.outputs]

    @functools.cached_property
    def sizes(self) -> list[Size]:
        stored = (size for output in self.outputs for size in output.index)
        return [*sizes_in(self.terms), *stored]

    @functools.cached_property
    def index_symbols(self) -> frozenset[Symbol]:
        """Those in its extents and indices."""
        used = [*self.sizes, *(axis.extent for axis in self.axes + self.within)]
        return frozenset().union(*map(sizes.symbols, used))

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Those in its extents and indices, and in the sizes of the values that it uses."""
        values = {value for value, _ in self.reads + self.writes}
        used = (size for value in values for size in value.sizes())
        return self.index_symbols.union(*map(sizes.symbols, used))


class Reshaper:
    """Changes the loops of tasks for the better."""

    def __init__(self, axes: Axes, terms: Terms, unroll_limit: int) -> None:
        self._axes, self._terms, self._unroll_limit = axes, terms, unroll_limit

    def __call__(self, task: Task) -> Task:
        while not task.within and (split := self._split(task)) is not None:
            task = split
        return task if task.ordered else self._unroll(task)

    def _split(self, task: Task) -> Task | None:
        """Make two loops of one whose index is divided by a factor of its extent."""
        for atom in applications(task.sizes):
            axis, factor = atom.left, atom.right
            if atom.function not in ("//", "%") or not isinstance(axis, AxisIndex):
                continue
            quotient = axis.extent // factor
            is_fixed = sizes.symbols(factor) <= sizes.symbols(axis.extent)
            if is_fixed and quotient * factor == axis.extent and sizes.nonnegative(factor):
                parts = {axis: (quotient, factor)}
                new, old = self._replace_axes(task, parts)
                high, low = new[axis]
                return self._rebuilt(task, new, [old | {axis: high * factor + low}])
        return None

    def _unroll(self, task: Task) -> Task:
        """Write out a tiny nest, or a tiny last axis that would keep loops from being joined."""
        parallel = [axis for axis in task.axes if axis not in task.inner]
        if not task.inner and self._is_tiny(parallel):
            unrolled = parallel
        elif parallel[-1:] == list(task.axes[-1:]) and self._is_tiny(parallel[-1:]):
            width = sizes.estimate(parallel[-1].extent) * task.outputs[0].value.dtype.itemsize
            unrolled = [] if width >= _VECTOR_BYTES or _is_flat(task) else parallel[-1:]
        else:
            unrolled = []
        if not unrolled:
            return task
        new, old = self._replace_axes(task, dict.fromkeys(unrolled, ()))
        points = itertools.product(*(range(sizes.estimate(axis.extent)) for axis in unrolled))
        return self._rebuilt(task, new, [old | dict(zip(unrolled, point)) for point in points])

    def _is_tiny(self, axes: Iterable[AxisIndex]) -> bool:
        count = sizes.product(axis.extent for axis in axes)
        return isinstance(count, int) and 0 < count <= self._unroll_limit

    def _replace_axes(
        self, task: Task, parts: Mapping[AxisIndex, Sequence[Size]]
    ) -> tuple[dict[AxisIndex, list[AxisIndex]], dict[Symbol, Size]]:
        """The loops that stand for each one, and the new names of those that stay."""
        extents = [parts.get(axis, [axis.extent]) for axis in task.axes]
        loops = iter(self._axes.over(itertools.chain(*extents)))
        new = {axis: [next(loops) for _ in own] for axis, own in zip(task.axes, extents)}
        return new, {axis: new[axis][0] for axis in task.axes if axis not in parts}

    def _rebuilt(
        self,
        task: Task,
        new: Mapping[AxisIndex, list[AxisIndex]],
        copies: Iterable[Mapping[Symbol, Size]],
    ) -> Task:
        rewriters = [Rewriter(self._terms, values) for values in copies]
        return attrs.evolve(
            task,
            axes=tuple(itertools.chain(*new.values())),
            inner=frozenset(loop for axis in task.inner for loop in new[axis]),
            outputs=tuple(output.rewritten(each) for each in rewriters for output in task.outputs),
        )


def _is_flat(task: Task) -> bool:
    """Whether the last two axes run through every array as one would."""
    if task.inner or len(task.axes) < 2:
        return False
    outer, last = task.axes[-2:]
    for array, index in task.reads + task.writes:
        offset = ir.element_offset(array, index) if index else 0
        steps = [sizes.split_linear(offset, axis) for axis in (outer, last)]
        if steps[0] is None or steps[1] is None or steps[0][0] != steps[1][0] * last.extent:
            return False
    return True
