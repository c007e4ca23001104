"""Keeps arithmetic on indices as sizes, which kernels compute in 32 bits where those are enough."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.terms import Terms
from framefuse.graph import sizes
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Condition, Expr, Size

_LARGEST = 2**31  # of a coefficient, so that nothing wraps around

_RULES: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "multiply": lambda a, b: None if isinstance(a, Expr) and isinstance(b, Expr) else a * b,
    "floor_divide": lambda a, b: a // b if isinstance(b, int) and b > 0 else None,
    "remainder": lambda a, b: a % b if isinstance(b, int) and b > 0 else None,
    "absolute": lambda a: sizes.maximum(a, -a),
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "equal": sizes.equal,
    "not_equal": lambda a, b: ~sizes.equal(a, b),
    "less": sizes.less,
    "less_equal": sizes.at_most,
    "greater": lambda a, b: sizes.less(b, a),
    "greater_equal": lambda a, b: sizes.at_most(b, a),
}


def size_of(term: ir.Term) -> Size | None:
    if isinstance(term, ir.Constant) and term.dtype == ir.INT64:
        return term.value.item()
    return term.size if isinstance(term, ir.Index) else None


def simplified(terms: Terms, op: Op, operands: Sequence[ir.Term]) -> ir.Term | None:
    if op.name in ("bitwise_and", "bitwise_or"):  # `and_masks` and `or_masks` start from a constant
        for constant, other in (operands, operands[::-1]):
            if isinstance(constant, ir.Constant) and constant.dtype == ir.BOOL:
                return other if constant.value == (op.name == "bitwise_and") else constant
    given = [*map(size_of, operands)]
    if op.name not in _RULES or None in given or (found := _RULES[op.name](*given)) is None:
        return None
    size = found.size if isinstance(found, Condition) else found
    numbers = [size.constant, *size.terms.values()] if isinstance(size, Expr) else [size]
    if max(map(abs, numbers)) >= _LARGEST:
        return None
    return terms.holds(found) if isinstance(found, Condition) else terms.index(found)


def extremes(index: Size) -> tuple[Size, Size] | None:
    """The least and the greatest value that it takes, if it is a sum of multiples of the axes."""
    least = greatest = index
    for axis in sizes.symbols(index):
        if isinstance(axis, AxisIndex):
            slope, rest = sizes.split_linear(index, axis) or (None, index)
            if not isinstance(slope, int) or axis in sizes.symbols(rest):
                return None
            ends = (0, axis.extent - 1)[:: 1 if slope > 0 else -1]
            least = sizes.substitute(least, {axis: ends[0]})
            greatest = sizes.substitute(greatest, {axis: ends[1]})
    return least, greatest
