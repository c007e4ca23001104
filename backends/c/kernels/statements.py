"""A run of statements between loops: all their terms and folds, and then their stores."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs

from framefuse.backends.c.kernels import memory, terms
from framefuse.backends.c.kernels.flags import FlagWatch
from framefuse.backends.c.kernels.reductions import Accumulator
from framefuse.backends.c.kernels.scope import Scope
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import Reduce, Running, Select, Store, Term, walk_terms


@attrs.frozen
class RunWriter:
    accumulators: Mapping[Reduce, Accumulator]
    watch: FlagWatch

    def write(self, run: Sequence[Store | Reduce], scope: Scope) -> None:
        certain = [term for statement in run for term in terms.certain_terms(statement)]
        scope.certain = frozenset(walk_terms(certain, terms.certain_operands))
        if run[0].where is not None and all(each.where is run[0].where for each in run):
            if not (condition := scope.value(run[0].where)).is_vector:
                with scope.writer.block(f"if ({condition.text})"):
                    self._write(run, scope.child(), holds=run[0].where)
                return
        self._write(run, scope)

    def _write(
        self, run: Sequence[Store | Reduce], scope: Scope, holds: Term | None = None
    ) -> None:
        kept: dict[Term | None, dict[Term, Code]] = defaultdict(dict)
        skippable: dict[Term | None, bool] = {}
        stores = []
        for statement in run:
            where = None if statement.where is holds else statement.where
            if where is not None and where not in skippable:
                skippable[where] = _evaluate_together(where, run, scope)
            if isinstance(statement, Reduce):
                with _only_where(where, scope, statement.terms) as place:
                    self.accumulators[statement].fold(place)
            else:
                kept[where] |= _prepare(statement, where, scope)
                stores.append((where, statement))
        for where, group in itertools.groupby(stores, lambda pair: pair[0]):
            with _only_where(where, scope, (), skippable.get(where, False)) as place:
                place.values.update(kept[where])
                alike = [store for _, store in group]
                for store in alike:
                    self.watch.inspect(place, place.value(store.value), store.value.dtype)
                memory.store_all(place, alike)


def _evaluate_together(where: Term, run: Sequence[Store | Reduce], scope: Scope) -> bool:
    """Give all that depends on one mask a single branch, if it is worth one."""
    condition = scope.value(where)
    if not condition.is_vector:
        return False
    roots = [statement.value for statement in run if statement.where is where]
    roots += [
        term.operands[1]
        for term in walk_terms((each.value for each in run), terms.certain_operands, scope.values)
        if isinstance(term, Select) and term.operands[0] is where
    ]
    if any(isinstance(term, Running) for term in walk_terms(roots)):
        return False
    scope.share(roots)
    return scope.evaluate_under(condition.text, roots)


def _prepare(store: Store, where: Term | None, scope: Scope) -> dict[Term, Code]:
    """Evaluate what a store needs. Returns the variables that carry it out of a C block."""
    indices = terms.indirect_terms(store.offset)
    if not scope.shared.rewrites_indices:
        indices = [
            term for term in indices if not (scope.varies(term) and terms.is_cheap_by_lane(term))
        ]
    needed, kept = [*indices, store.value], {}
    if where is not None and not scope.value(where).is_vector:
        kept = {term: scope.variable(term) for term in needed}
    with _only_where(where, scope, store.terms) as inner:
        inner.evaluate(needed)
        inner.assign(kept)
    return kept


@contextlib.contextmanager
def _only_where(
    where: Term | None, scope: Scope, needed: Sequence[Term], branch: bool = False
) -> Iterator[Scope]:
    if where is None:
        yield scope
        return
    condition = scope.value(where)
    scope.share(needed)
    if not condition.is_vector:
        with scope.writer.block(f"if ({condition.text})"):
            yield scope.child()
    elif branch:
        guarded = scope.under(condition.text)
        with scope.writer.block(f"if ({scope.vectors.any(condition.text)})"):
            yield guarded.child()
    else:
        yield scope.under(condition.text)
