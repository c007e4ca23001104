"""Makes terms, so that equal ones are the same object, and rewrites them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.kernel import Term
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Condition, Size, Symbol

_T = TypeVar("_T")


class Prefix(Term):
    """A fold of its operand over the points so far of an ordered nest. It becomes `Running`.

    A second operand becomes `Reduce.first`.
    """

    __slots__ = ("combine", "row")

    def __init__(self, combine: ops.Op, value: Term, row: tuple[Symbol, ...], *first: Term) -> None:
        super().__init__(value.dtype, [value, *first], row)
        self.combine, self.row = combine, row


class Terms:
    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def _once(self, make: Callable[..., _T], *args: Any, key: Hashable = None) -> _T:
        key = make, args if key is None else key
        if key not in self._made:
            self._made[key] = make(*args)
        return self._made[key]

    def constant(self, value: Any) -> Term:
        value = np.asarray(value)[()]
        return self._once(ir.Constant, value, key=(value.dtype, value.tobytes()))

    def scalar(self, item: Any) -> Term:
        if not isinstance(item, Value):
            return self.constant(item)
        return self.index(item.size) if isinstance(item.size, int) else self._once(ir.Scalar, item)

    def index(self, size: Size) -> Term:
        if isinstance(size, ir.Indirect):
            return size.term
        if isinstance(size, int):
            return self.constant(np.int64(size))
        return self._once(ir.Index, size)

    def holds(self, condition: Condition) -> Term:
        known = condition.truth()
        return self._once(ir.Holds, condition) if known is None else self.constant(known)

    def load(
        self, array: Value, index: Iterable[Size], row: tuple[Symbol, ...] = (), version: int = 0
    ) -> ir.Load:
        """Loads of one element before and after a write to it differ in `version`."""
        index = tuple(0 if extent == 1 else i for i, extent in zip(index, array.type.shape))
        return self._once(ir.Load, array, index, row, key=(array, index, row, version))

    def compute(self, op: ops.Op, operands: Iterable[Term], dtype: np.dtype[Any]) -> Term:
        operands = tuple(operands)
        if op is ops.CAST:
            return self.cast(operands[0], dtype)
        return self._once(ir.Compute, op, operands, dtype)

    def cast(self, term: Term, dtype: np.dtype[Any]) -> Term:
        if term.dtype == dtype:
            return term
        if isinstance(term, ir.Constant) and np.can_cast(term.dtype, dtype):
            return self.constant(term.value.astype(dtype))
        return self._once(ir.Compute, ops.CAST, (term,), dtype)

    def select(self, condition: Term, then: Term, otherwise: Term, in_range: bool = True) -> Term:
        if isinstance(condition, ir.Constant):
            return then if condition.value else otherwise
        return self._once(ir.Select, condition, then, otherwise, in_range)

    def prefix(self, combine: ops.Op, value: Term, row: tuple[Symbol, ...], *first: Term) -> Term:
        return self._once(Prefix, combine, value, row, *first) if row else value

    def as_size(self, term: Term, lower: Size | None = None, upper: Size | None = None) -> Size:
        term = self.cast(term, ir.INT64)
        if isinstance(term, ir.Index):
            return term.size
        if isinstance(term, ir.Constant):
            return term.value.item()
        return self._once(ir.Indirect, term, lower, upper)


class Rewriter:
    """Rebuilds terms with symbols replaced. Subclasses replace other leaves."""

    def __init__(self, terms: Terms, values: Mapping[Symbol, Size] | None = None) -> None:
        self.terms = terms
        self.values = dict(values or {})
        self._done: dict[Term, Term] = {}

    def __call__(self, root: Term) -> Term:
        stack = [root]
        while stack:
            term = stack.pop()
            if term not in self._done:
                missing = [operand for operand in term.operands if operand not in self._done]
                if missing:
                    stack += [term, *missing]
                else:
                    self._done[term] = self.rebuild(term)
        return self._done[root]

    def size(self, size: Size) -> Size:
        values = self.values
        for symbol in sizes.symbols(size):
            if isinstance(symbol, ir.Indirect) and self(symbol.term) is not symbol.term:
                moved = self.terms.as_size(self(symbol.term), symbol.lower, symbol.upper)
                values = values | {symbol: moved}
        return sizes.substitute(size, values) if values else size

    def rebuild(self, term: Term) -> Term:
        """A term whose operands have been rebuilt."""
        operands = [self._done[operand] for operand in term.operands]
        match term:
            case ir.Load():
                return self.load(term.array, tuple(map(self.size, term.index)))
            case ir.Compute():
                return self.terms.compute(term.op, operands, term.dtype)
            case ir.Select():
                return self.terms.select(operands[0], operands[1], operands[2], term.in_range)
            case ir.Index():
                return self.terms.index(self.size(term.size))
            case ir.Holds():
                size = self.size(term.condition.size)
                return self.terms.holds(Condition(size, term.condition.relation))
            case Prefix():
                moved = (sizes.symbols(self.size(index)) for index in term.row)
                row = sizes.in_order(frozenset().union(*moved))
                return self.terms.prefix(term.combine, operands[0], tuple(row), *operands[1:])
        return term

    def load(self, array: Value, index: tuple[Size, ...]) -> Term:
        return self.terms.load(array, index)


class Replacer(Rewriter):
    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self.replacements: dict[Term, Term] = {}

    def rebuild(self, term: Term) -> Term:
        return self.replacements.get(term) or super().rebuild(term)


def sizes_in(terms: Iterable[Term]) -> Iterable[Size]:
    """The sizes that these terms themselves hold."""
    for term in terms:
        if isinstance(term, ir.Load):
            yield from term.index
        elif isinstance(term, ir.Index):
            yield term.size
        elif isinstance(term, ir.Holds):
            yield term.condition.size


def applications(expressions: Iterable[Size]) -> Iterable[sizes.Apply]:
    for size in expressions:
        for atom in sizes.atoms(size):
            if isinstance(atom, sizes.Apply):
                yield from applications((atom.left, atom.right))
                yield atom
