"""Rough cycles per operation. They choose among schedules, and decide when threads pay."""

from __future__ import annotations

from framefuse.backends.c.kernels.interleaving import can_shuffle
from framefuse.backends.c.kernels.spelling import DType
from framefuse.backends.c.kernels.terms import counted_mask, packing_count, slope, usual_slope
from framefuse.backends.c.kernels.vectors import DIVISIONS, ROWS, Vectors, is_approximated
from framefuse.backends.plan.kernel import (
    Compute,
    Holds,
    Index,
    Load,
    Reduce,
    Select,
    Store,
    Term,
)
from framefuse.graph import ops
from framefuse.graph.sizes import Size, Symbol

LOOP_START = 3
ACROSS_LANES = 12  # folding the lanes of one accumulator
PARTIAL_ACCESS = 3  # what a load or store of only some lanes adds
WORTH_A_BRANCH = 50  # masked work that is skipped when no lane needs it
HEAVY = 60  # a vector's worth of work, from which one masked loop is as fast as two
SHUFFLED_STEPS = (-1, 2, 3, 4)  # strides that are loaded whole and then permuted

_SCALAR_OP = 0.6
_SLOW_OPS = {"divide": 8, "sqrt": 12, "reciprocal": 8, "gcd": 60, "lcm": 60, "lgamma": 60}
_FUNCTION = 25
_BORROWING = 80  # calling another library's loop, and again for each element
_LONG_PRODUCT = 5  # 64-bit lanes are multiplied in parts
_BRANCH = 4  # on data, so it is often mispredicted


def term_cost(term: Term, vectors: Vectors | None, index: Symbol | None) -> float:
    """Of one evaluation, as a vector if it varies with the index."""
    cost = _operation_cost(term)
    if isinstance(term, Compute) and term.op.borrowed:
        is_vector = vectors is not None and index in term.symbols
        return _BORROWING + cost * (vectors.count if vectors and is_vector else 1)
    if vectors is None or index is None or index not in term.symbols:
        return cost if cost >= _FUNCTION else _SCALAR_OP * cost
    if isinstance(term, Load):
        return access_cost(term.offset, term.dtype, vectors, index)
    if isinstance(term, Index | Holds):
        size = term.size if isinstance(term, Index) else term.condition.size
        return 2 if slope(size, index) is not None else 3 * vectors.count
    if isinstance(term, Compute) and term.op is not ops.CAST and term.op.name not in ROWS:
        return vectors.count * cost
    if isinstance(term, Compute) and term.op.name == "multiply" and term.dtype.kind in "iu":
        return _LONG_PRODUCT if vectors.width == 8 else cost
    return cost


def statement_cost(
    statement: Store | Reduce, vectors: Vectors | None, index: Symbol | None, in_order: bool
) -> float:
    """`in_order` says that the lanes are points of an ordered loop."""
    if vectors is None or index is None:
        cost = 1 if isinstance(statement, Store) else 2 if statement.position is None else 5
        return cost if statement.where is None else cost + _BRANCH
    if isinstance(statement, Store):
        return 1.5 * access_cost(statement.offset, statement.value.dtype, vectors, index, True)
    if in_order and counted_mask(statement) is None:
        return 4 * vectors.count
    return 2 if statement.position is None else 5


def access_cost(
    offset: Size, dtype: DType, vectors: Vectors, index: Symbol, is_store: bool = False
) -> float:
    step = slope(offset, index)
    if step is None and not is_store and (usual := usual_slope(offset, index)):
        return 4 + access_cost(usual * index, dtype, vectors, index)
    parts = 2 if dtype.kind == "c" else 1
    if step == 1 or step == 0:
        return 1.5 * parts**2
    if parts == 1 and packing_count(offset, index) is not None:
        return 4
    if isinstance(step, int) and can_shuffle(step, dtype, vectors):
        return min(1.5 + 2 * abs(step) * dtype.itemsize / vectors.width, vectors.count)
    if step in SHUFFLED_STEPS and parts == 1:
        return min(3 * abs(step), vectors.count)  # type: ignore[arg-type]
    return 1.2 * parts * vectors.count


def _operation_cost(term: Term) -> float:
    if not isinstance(term, Compute):
        return 1 if isinstance(term, Load | Select | Index | Holds) else 0
    dtype, name = term.operands[-1].dtype, term.op.name
    if name == "power" and not term.operands[1].symbols and not term.operands[1].operands:
        return 10
    if term.op.borrowed:
        return _BORROWING
    if is_approximated(term.op, dtype) or name in DIVISIONS:
        return _FUNCTION
    return _SLOW_OPS.get(name, 1) * (4 if dtype.kind == "c" else 1)
