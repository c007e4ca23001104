"""Unrolls a kernel's short axes, such as colour channels or x, y and z.

In a tile such an axis would leave lanes idle and have each lane repeat the work that its points
share. Unrolled, one thread does that work once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Rewriter, Terms
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.backends.triton.tiling import loops_of
from framefuse.graph.sizes import Size, Symbol

_LONGEST = 4
_SHARED = 0.25  # of the computed terms, which makes it worth the longer code
_MOST_TERMS = 600


def unroll_short_axis(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel without its innermost axis, if that is short and its points share much."""
    if len(kernel.axes) < 2 or not isinstance(extent := kernel.axes[-1].extent, int):
        return kernel
    if not 1 < extent <= _LONGEST or extent * len(kernel.terms) > _MOST_TERMS:
        return kernel
    index = kernel.axes[-1].index
    computed = [term for term in kernel.terms if isinstance(term, ir.Compute) and term.symbols]
    shared = sum(index not in term.symbols for term in computed)
    loops = loops_of(kernel)
    is_ordered = any(loop.ordered for loop in loops)
    # A load of what the kernel has stored is told from an earlier one only by its identity.
    reloads = bool(loops) and not set(kernel.reads).isdisjoint(kernel.writes)
    if is_ordered or reloads or kernel.may_overlap or shared <= _SHARED * len(computed):
        return kernel
    if any(term.op is PRODUCT for term in computed):
        return kernel
    terms = Terms()
    copies = [_Copier(terms, {index: position}) for position in range(extent)]
    return ir.Kernel(kernel.axes[:-1], tuple(_copy(kernel.body, copies)))


def _copy(body: Iterable[ir.Statement], copies: Sequence[_Copier]) -> Iterator[ir.Statement]:
    for statement in body:
        if isinstance(statement, ir.Loop):
            yield attrs.evolve(statement, body=tuple(_copy(statement.body, copies)))
        else:
            yield from (copier.statement(statement) for copier in copies)


class _Copier(Rewriter):
    def __init__(self, terms: Terms, values: dict[Symbol, Size]) -> None:
        super().__init__(terms, values)
        self._reductions: dict[ir.Reduce, ir.Reduce] = {}

    def statement(self, original: ir.Store | ir.Reduce) -> ir.Statement:
        value, where = self(original.value), original.where and self(original.where)
        if isinstance(original, ir.Store):
            index = tuple(map(self.size, original.index))
            return attrs.evolve(original, index=index, value=value, where=where)
        position = None if original.position is None else self.size(original.position)
        self._reductions[original] = ir.Reduce(original.combine, value, where, position)
        return self._reductions[original]

    def rebuild(self, term: ir.Term) -> ir.Term:
        if isinstance(term, ir.Total):
            row = term.symbols.difference(self.values)
            return ir.Total(self._reductions[term.reduce], row, term.position)
        return super().rebuild(term)
