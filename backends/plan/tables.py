"""Computes ahead of a task what is costly and the same in many of its rows.

That is a function of one coordinate of a grid, or a column of a list of points that every row of a
table of pairs would load with a stride. What stays the same along a row is left to the renderer.
"""

from __future__ import annotations

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Axes, AxisIndex
from framefuse.backends.plan.kernel import Term
from framefuse.backends.plan.memory import is_array
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.storage import cost_of
from framefuse.backends.plan.tasks import Output, Task
from framefuse.backends.plan.terms import Replacer, Rewriter, Terms
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value

_MIN_REPEATS = 16
_LARGE_TASK = 1 << 16  # points
_STRIDED_LOAD = 16  # in additions


@attrs.frozen
class Tables:
    axes: Axes
    terms: Terms
    store_cost: int

    def take_out(self, task: Task, node: Node) -> tuple[list[Task], Task]:
        """Tasks that each fill a new array, and the task that loads from them."""
        fillings = []
        replace = Replacer(self.terms)
        for term in _repeated_work(task, self.store_cost):
            model = next(v.type for v in (*node.results, *node.operands()) if is_array(v))
            used = tuple(axis for axis in task.axes if axis in term.symbols)
            axes = self.axes.over(axis.extent for axis in used)
            table = Value(dense(model, [axis.extent for axis in used], term.dtype))
            value = Rewriter(self.terms, dict(zip(used, axes)))(term)
            fillings.append(Task(axes, (Output(table, axes, value),), task.location))
            replace.replacements[term] = self.terms.load(table, used)
        if fillings:
            task = attrs.evolve(task, outputs=tuple(o.rewritten(replace) for o in task.outputs))
        return fillings, task


def _repeated_work(task: Task, store_cost: int) -> list[Term]:
    """The largest costly terms that change along a row but not from one row to the next."""
    if len(task.axes) < 2 or task.ordered:
        return []
    costly: set[Term] = set()
    for term in task.terms:
        if _cost_along_row(term, task) > store_cost or not costly.isdisjoint(term.operands):
            costly.add(term)
    found, seen = [], set()
    work = [output.where or output.value for output in task.outputs]
    while work:
        term = work.pop()
        if term in costly and term not in seen:
            seen.add(term)
            rows = [axis.extent for axis in task.axes if axis not in term.symbols]
            is_run = all(sizes.nonnegative(extent - 1) for extent in rows)
            if is_run and sizes.estimate(sizes.product(rows)) >= _MIN_REPEATS:
                found.append(term)
            else:
                work += term.operands[:1] if isinstance(term, ir.Select) else term.operands
    return found


def _cost_along_row(term: Term, task: Task) -> int:
    """A large task that takes whole vectors along its rows is held up by loads that cannot."""
    last = task.axes[-1]
    if last not in term.symbols:
        return 0
    if isinstance(term, ir.Compute):
        return cost_of(term.op)
    if _step(term, last) <= 1 or sizes.estimate(last.extent) < _MIN_REPEATS:
        return 0
    if sizes.estimate(sizes.product(axis.extent for axis in task.axes)) < _LARGE_TASK:
        return 0
    takes_vectors = not task.inner or any(_step(other, last) == 1 for other in task.terms)
    return _STRIDED_LOAD if takes_vectors else 0


def _step(term: Term, axis: AxisIndex) -> int:
    """How far apart in memory a load's elements lie along an axis, if evenly; otherwise 0."""
    parts = sizes.split_linear(term.offset, axis) if isinstance(term, ir.Load) else None
    return 0 if parts is None else abs(sizes.estimate(parts[0]))
