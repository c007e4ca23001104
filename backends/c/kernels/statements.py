"""A run of statements between loops: all their terms and folds, and then their stores."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import attrs

from framefuse.backends.c.kernels import costs, memory, terms
from framefuse.backends.c.kernels.flags import FlagWatch
from framefuse.backends.c.kernels.reductions import Accumulator
from framefuse.backends.c.kernels.scope import Scope
from framefuse.backends.c.kernels.spelling import constant
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import Reduce, Store, Term

_SKIPPED_CYCLES = 30  # work that is worth a branch, in case no lane needs it


@attrs.frozen
class RunWriter:
    accumulators: Mapping[Reduce, Accumulator]
    watch: FlagWatch

    def write(self, run: Sequence[Store | Reduce], scope: Scope) -> None:
        certain = [term for statement in run for term in terms.certain_terms(statement)]
        scope.certain = frozenset(terms.walk(certain, terms.certain_operands))
        common = run[0].where if all(each.where is run[0].where for each in run) else None
        with _only_where(common, scope, run, may_skip=True) as inner:
            waiting = []
            for statement in run:
                where = None if common else statement.where
                if isinstance(statement, Reduce):
                    with _only_where(where, inner, [statement]) as place:
                        self.accumulators[statement].fold(place)
                else:
                    waiting.append((statement, where, _prepare(statement, where, inner)))
            for store, where, kept in waiting:
                with _only_where(where, inner, []) as place:
                    place.values.update(kept)
                    value = place.value(store.value)
                    self.watch.inspect(place, value, store.value.dtype)
                    memory.store(place, store, value)


def _prepare(store: Store, where: Term | None, scope: Scope) -> dict[Term, Code]:
    """Evaluate what a store needs. Returns the variables that carry it out of a C block."""
    indices = terms.indirect_terms(store.offset)
    if not scope.shared.rewrites_indices:
        indices = [
            term for term in indices if not (scope.varies(term) and terms.is_cheap_by_lane(term))
        ]
    needed, kept = [*indices, store.value], {}
    if where is not None and not scope.value(where).is_vector:
        kept = {term: _variable(scope, term) for term in needed}
    with _only_where(where, scope, [store]) as inner:
        inner.evaluate(needed)
        for term, variable in kept.items():
            value = inner.vector(term) if variable.is_vector else inner.value(term).text
            scope.writer.line(f"{variable.text} = {value};")
    return kept


def _variable(scope: Scope, term: Term) -> Code:
    varies = scope.varies(term)
    zero = "{0}" if varies else constant(0, term.dtype)
    return Code(scope.writer.let(scope.c_type(term.dtype, varies), zero), varies)


@contextlib.contextmanager
def _only_where(
    where: Term | None, scope: Scope, run: Sequence[Store | Reduce], may_skip: bool = False
) -> Iterator[Scope]:
    if where is None:
        yield scope
        return
    condition = scope.value(where)
    roots = [term for statement in run for term in statement.terms]
    scope.share(roots)
    if not condition.is_vector:
        with scope.writer.block(f"if ({condition.text})"):
            yield scope.child()
        return
    assert scope.lanes is not None
    pending = terms.walk(roots, lambda term: term.operands, scope.values) if may_skip else []
    cycles = sum(costs.term_cost(term, scope.vectors, scope.lanes.index) for term in pending)
    if cycles < _SKIPPED_CYCLES:
        yield scope.under(condition.text)
        return
    with scope.writer.block(f"if ({scope.vectors.any(condition.text)})"):
        yield scope.child().under(condition.text)
