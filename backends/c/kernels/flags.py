"""When a kernel looks at the processor's floating-point flags."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from framefuse.backends.c.kernels import terms
from framefuse.backends.c.kernels.scope import Scope
from framefuse.backends.c.kernels.spelling import DType
from framefuse.backends.c.kernels.writer import Code, Writer
from framefuse.backends.plan.kernel import BOOL, Compute, Kernel, Reduce, Store, Term
from framefuse.graph import ops

# Their result is not finite if an operand is not.
_SPREADING = frozenset(
    "add subtract multiply square negative positive conjugate absolute sqrt make_complex".split()
)


class FlagWatch:
    """Reading the flags takes as long as a small kernel does. So one that is small reads them only
    if something that it stores or sums is not finite, and trusts them to be clear on entry.
    """

    def __init__(self, kernel: Kernel, writer: Writer, is_small: bool) -> None:
        self._writer = writer
        signalling = list(_signalling_ops(kernel))
        self._signals = bool(signalling)
        # The flags do not say which operation raised them, so all must be silent to drop them.
        self._is_silent = all(op.silent for op in signalling)
        self.inspects = self._signals and is_small and _errors_show(kernel)
        self.always_reads = self._signals and not self.inspects

    @contextlib.contextmanager
    def function(self) -> Iterator[None]:
        if self._signals:
            self._writer.line("_Bool suspect = 0;" if self.inspects else "ff_clear_float_errors();")
        yield
        self.read()

    def read(self) -> None:
        if self._signals:
            test = "if (FF_RARELY(suspect)) " if self.inspects else ""
            action = "ff_clear" if self._is_silent else "status |= ff_take"
            self._writer.line(f"{test}{action}_float_errors();")

    def inspect(self, scope: Scope, code: Code, dtype: DType) -> None:
        if self.inspects and dtype.kind in "fc":
            finite = scope.apply("isfinite", [code], [dtype], BOOL)
            odd = scope.apply("logical_not", [finite], [BOOL], BOOL).text
            self._writer.line(f"suspect |= {scope.vectors.any(odd) if code.is_vector else odd};")


def _signalling_ops(kernel: Kernel) -> Iterator[ops.Op]:
    for term in kernel.terms:
        if isinstance(term, Compute) and terms.signals_float_errors(term):
            yield term.op
    for statement in kernel.statements:
        if isinstance(statement, Store | Reduce) and statement.combine is not None:
            if statement.value.dtype.kind in "fc" and statement.combine.name not in terms.QUIET:
                yield statement.combine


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
