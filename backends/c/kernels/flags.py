"""When a kernel looks at the processor's floating-point flags."""

from __future__ import annotations

import enum

from framefuse.backends.c.kernels import terms
from framefuse.backends.plan.kernel import Compute, Kernel, Reduce, Store, Term
from framefuse.graph import ops

# Their result is not finite if an operand is not.
_SPREADING = frozenset(
    "add subtract multiply square negative positive conjugate absolute sqrt make_complex".split()
)


class Watch(enum.Enum):
    """Reading the flags takes as long as a small kernel does."""

    NEVER = enum.auto()
    # Only if something stored or reduced is not finite. This trusts the flags to be clear on entry.
    SUSPECTS = enum.auto()
    ALWAYS = enum.auto()


def choose_watch(kernel: Kernel, is_small: bool) -> Watch:
    folds = [s for s in kernel.statements if isinstance(s, Store | Reduce) and _fold_signals(s)]
    if not folds and not any(map(terms.signals_float_errors, kernel.terms)):
        return Watch.NEVER
    return Watch.SUSPECTS if is_small and _errors_show(kernel) else Watch.ALWAYS


def _fold_signals(statement: Store | Reduce) -> bool:
    combine = statement.combine
    return (
        combine is not None
        and statement.value.dtype.kind in "fc"
        and combine.name not in terms.QUIET
    )


def _errors_show(kernel: Kernel) -> bool:
    """Whether each infinity or NaN that an operation makes reaches a store or a sum."""
    made: set[Term] = set()
    for term in kernel.terms:
        if terms.signals_float_errors(term) or not made.isdisjoint(term.operands):
            if not _spreads(term, made):
                return False
            made.add(term)
    for statement in kernel.statements:
        if isinstance(statement, Store | Reduce):
            summed = isinstance(statement, Reduce) and statement.combine.name == "add"
            hidden = statement.combine is not None and not summed
            if statement.where is not None or (hidden and statement.value.dtype.kind in "fc"):
                return False
    return True


def _spreads(term: Term, made: set[Term]) -> bool:
    if not isinstance(term, Compute) or term.dtype.kind not in "fc":
        return False
    if term.op is ops.CAST:
        return term.dtype.kind == "c" or term.operands[0].dtype.kind != "c"
    return term.op.name in _SPREADING or (term.op.name == "divide" and term.operands[1] not in made)
