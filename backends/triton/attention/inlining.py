"""Composes kernels: an element that an earlier kernel stored becomes the term that it stored."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TypeAlias

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.memory import Memory
from framefuse.backends.plan.terms import Rewriter, Terms
from framefuse.backends.triton.products import factors_of
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Size, Symbol

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


class NoMatch(Exception):
    """These kernels are not attention, or cannot be fused; the message says why."""


@attrs.frozen(eq=False)
class Definition:
    """A store that sets every element of an array, and what other arrays held at the time."""

    store: ir.Store
    axes: tuple[ir.Axis, ...]
    before: Definitions


Definitions: TypeAlias = Mapping[Value, Definition]  # by base array


class Composition:
    """Kernels that follow from one matrix product, the scores.

    Reductions are renamed so that equal ones are one object: that product's runs over `depth`, and
    every other over `keys`. What follows from the scores is not rounded to float16.
    """

    def __init__(self, memory: Memory, scores: ir.Loop) -> None:
        self.memory, self.terms, self.scores = memory, Terms(), scores
        self.depth = _fresh(scores.axes[0])
        self.keys: ir.Axis | None = None
        self.defined: Definitions = {}
        self.origins: dict[ir.Reduce, ir.Reduce] = {}  # of each renamed reduction
        self._loops: dict[ir.Reduce, tuple[ir.Loop, Definitions]] = {}
        self._totals: dict[tuple[ops.Op, ir.Term], ir.Total] = {}

    def absorb(self, kernel: ir.Kernel) -> list[Definition]:
        """Record what a kernel stores, and return that."""
        if kernel.results:
            raise NoMatch("the host reads a result")
        made = []
        for is_loop, group in itertools.groupby(kernel.body, lambda s: isinstance(s, ir.Loop)):
            for run in group if is_loop else [ir.Loop((), tuple(group))]:
                assert isinstance(run, ir.Loop)
                if run.ordered:
                    raise NoMatch("a loop runs in order")
                before = self.defined
                for statement in run.body:
                    if isinstance(statement, ir.Store):
                        made.append(Definition(statement, kernel.axes + run.axes, before))
                        self.defined = {**self.defined, self.memory.base(statement.array): made[-1]}
                    elif isinstance(statement, ir.Reduce):
                        self._loops[statement] = run, before
        return made

    def stores(
        self, definitions: list[Definition], axes: tuple[ir.Axis, ...] | None = None
    ) -> list[ir.Store]:
        """The stores again, in terms of what the first kernel had to start from, on these axes."""
        stores = []
        for each in definitions:
            if each.store.terms != (each.store.value,) or each.store.combine is not None:
                raise NoMatch("the result is stored in part")
            if axes and [a.extent for a in axes] != [a.extent for a in each.axes]:
                raise NoMatch("the totals of the rows are rearranged")
            moved = {old.index: new.index for old, new in zip(each.axes, axes or ())}
            inliner = _Inliner(self, each.before, moved)
            value = self.terms.cast(inliner(each.store.value), each.store.value.dtype)
            index = tuple(map(inliner.size, each.store.index))
            stores.append(attrs.evolve(each.store, index=index, value=value))
        return stores

    def element(self, definition: Definition, array: Value, index: tuple[Size, ...]) -> ir.Term:
        store = definition.store
        if store.combine is not None or any(map(_is_indirect, store.index)):
            raise NoMatch("elements are scattered")
        inliner = _Inliner(self, definition.before, self._solve(definition, array, index))
        if store.where is None:
            return inliner(store.value)
        operands = [inliner(store.where), inliner(store.value), inliner.load(array, index)]
        return inliner.compute(ops.WHERE, operands, store.value.dtype)

    def _solve(
        self, definition: Definition, array: Value, index: tuple[Size, ...]
    ) -> dict[Symbol, Size]:
        """The point at which the definition stored `array[index]`. It must fill a dense array."""
        offset, remaining = definition.store.offset, list(definition.axes)
        wanted, point = ir.element_offset(array, index), {}
        step: Size = 1
        while remaining:
            fastest = [axis for axis in remaining if _slope(offset, axis.index) == step]
            if not fastest:
                raise NoMatch("an array is not filled densely")
            axis = fastest[0]
            remaining.remove(axis)
            point[axis.index] = wanted // step % axis.extent
            offset, step = offset - axis.index * step, step * axis.extent
        if offset != 0 or step != self.memory.base(array).type.size:
            raise NoMatch("an array is filled in part")
        if (array.type.shape, array.type.strides) == _layout(definition.store.array):
            direct = dict(zip(definition.store.index, index))
            point = {symbol: direct.get(symbol, place) for symbol, place in point.items()}
        return point

    def total(self, total: ir.Total, values: Mapping[Symbol, Size]) -> ir.Term:
        reduce = total.reduce
        loop, before = self._loops[reduce]
        if len(loop.axes) != 1 or reduce.where is not None or reduce.position is not None:
            raise NoMatch("a reduction is not along one whole axis")
        if loop is not self.scores and self.keys is None:
            self.keys = _fresh(loop.axes[0])
        axis = self.depth if loop is self.scores else self.keys
        if axis is None or axis.extent != loop.axes[0].extent:
            raise NoMatch("a reduction is not along the keys")
        value = _Inliner(self, before, {**values, loop.axes[0].index: axis.index})(reduce.value)
        if (reduce.combine, value) not in self._totals:
            renamed = ir.Reduce(reduce.combine, value)
            self.origins[renamed] = reduce
            self._totals[reduce.combine, value] = ir.Total(renamed, value.symbols - {axis.index})
        return self._totals[reduce.combine, value]


class _Inliner(Rewriter):
    def __init__(self, owner: Composition, defined: Definitions, values: Mapping[Symbol, Size]):
        super().__init__(owner.terms, values)
        self._owner, self._defined = owner, defined

    def load(self, array: Value, index: tuple[Size, ...]) -> ir.Term:
        definition = self._defined.get(self._owner.memory.base(array))
        if definition is None:
            return super().load(array, index)
        return self._owner.element(definition, array, index)

    def rebuild(self, term: ir.Term) -> ir.Term:
        match term:
            case ir.Total():
                return self._owner.total(term, self.values)
            case ir.Compute():
                return self.compute(term.op, [*map(self, term.operands)], term.dtype)
            case ir.Select() if term.in_range:
                return self.compute(ops.WHERE, [*map(self, term.operands)], term.dtype)
            case ir.Select() if any(map(has_total, map(self, term.operands))):
                raise NoMatch("the scores are padded or concatenated")
            case ir.Constant():
                return self.terms.constant(term.value)
            case ir.Scalar():
                return self.terms.scalar(term.value)
        return super().rebuild(term)

    def compute(self, op: ops.Op, operands: list[ir.Term], dtype: np.dtype[np.generic]) -> ir.Term:
        if any(map(has_total, operands)):
            operands = [self.terms.cast(x, _SINGLE) if x.dtype == _HALF else x for x in operands]
            dtype = _SINGLE if dtype == _HALF else dtype
        return self.terms.compute(op, operands, dtype)


def has_total(term: ir.Term) -> bool:
    return any(isinstance(part, ir.Total) for part in ir.walk_terms([term]))


def product_loop(kernel: ir.Kernel) -> ir.Loop | None:
    """The kernel's loop, if it has just one and that is one matrix product."""
    loops = [statement for statement in kernel.body if isinstance(statement, ir.Loop)]
    is_single = len(loops) == 1 and len(loops[0].axes) == len(loops[0].body) == 1
    return loops[0] if is_single and factors_of(loops[0].body[0]) else None


def _fresh(axis: ir.Axis) -> ir.Axis:
    return ir.Axis(Symbol(lower=0, upper=axis.extent - 1), axis.extent)


def _slope(size: Size, symbol: Symbol) -> Size | None:
    parts = sizes.split_linear(size, symbol)
    return parts and parts[0]


def _layout(array: Value) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    return array.type.shape, array.type.strides


def _is_indirect(size: Size) -> bool:
    return any(isinstance(symbol, ir.Indirect) for symbol in sizes.symbols(size))
