"""Which terms are evaluated ahead of a loop."""

from __future__ import annotations

from collections.abc import Collection

from framefuse.backends.c.kernels import costs, terms
from framefuse.backends.c.kernels.vectors import Vectors
from framefuse.backends.plan.kernel import Compute, Loop, Term, walk_terms
from framefuse.graph.sizes import Symbol


class Hoisting:
    def __init__(self, harmless: terms.Harmless) -> None:
        self._harmless = harmless
        self._movable: dict[Loop, list[Term]] = {}

    def scalars(self, loop: Loop, inner: Collection[Symbol], lanes: Symbol | None) -> list[Term]:
        """Those that vary neither with the `inner` indices nor from lane to lane."""
        moving = {*inner, lanes}
        return [term for term in self._candidates(loop) if term.symbols.isdisjoint(moving)]

    def vectors(self, loop: Loop, inner: Collection[Symbol], lanes: Symbol) -> list[Term]:
        """The largest that vary only from lane to lane, and are used as vectors."""
        movable = self._candidates(loop)
        used = {statement.value for statement in terms.leaves(loop)}
        used.update(statement.where for statement in terms.leaves(loop) if statement.where)
        for term in walk_terms(used):
            if not term.symbols.isdisjoint(inner):
                used.update(terms.vector_operands(term, lanes))
        return [
            t for t in movable if t in used and lanes in t.symbols and t.symbols.isdisjoint(inner)
        ]

    def _candidates(self, loop: Loop) -> list[Term]:
        """The terms that are certain to be evaluated inside the loop, or may be with no harm."""
        if loop not in self._movable:
            roots: list[Term] = []
            pending = [loop]
            while pending:
                for statement in pending.pop().body:
                    if not isinstance(statement, Loop):
                        roots += terms.certain_terms(statement)
                    elif not any(map(terms.may_be_empty, statement.axes)):
                        pending.append(statement)
            certain = set(walk_terms(roots, terms.certain_operands))
            roots += [term for s in loop.body if not isinstance(s, Loop) for term in s.terms]
            found = walk_terms(roots)
            self._movable[loop] = [t for t in found if t in certain or t in self._harmless]
        return self._movable[loop]


def is_worth_keeping(term: Term, vectors: Vectors, lanes: Symbol) -> bool:
    """Whether loading it from an array that is kept for a tile is cheaper than evaluating it."""
    return isinstance(term, Compute) or costs.term_cost(term, vectors, lanes) > 2
