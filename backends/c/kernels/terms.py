"""What the schedule and the renderer ask about the terms of a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from framefuse.backends.c.kernels.elementwise import BOOL, FLOAT16
from framefuse.backends.c.kernels.spelling import DType, component
from framefuse.backends.c.kernels.vectors import DIVISIONS, narrowest_lane
from framefuse.backends.plan.kernel import (
    INT64,
    Axis,
    Compute,
    Constant,
    Holds,
    Index,
    Indirect,
    Kernel,
    Load,
    Loop,
    Reduce,
    Running,
    Select,
    Store,
    Term,
    walk_statements,
    walk_terms,
)
from framefuse.backends.plan.target import PRODUCT
from framefuse.backends.plan.terms import applications
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import interval
from framefuse.graph.sizes import Size, Symbol

QUIET = frozenset(
    """
    negative positive fabs conjugate minimum maximum fmin fmax clip copysign heaviside floor ceil
    trunc rint equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor logical_not isnan isinf isfinite signbit where real imag make_complex to_bfloat16
    mantissa exponent
    """.split()
)


# Folds that give the same if they meet a value twice.
_CHOOSING = frozenset(
    "maximum minimum fmax fmin logical_and logical_or bitwise_and bitwise_or".split()
)
# Each comparison, and the one that holds with its operands exchanged.
MIRRORED = {
    "equal": "equal",
    "not_equal": "not_equal",
    "less": "greater",
    "greater": "less",
    "less_equal": "greater_equal",
    "greater_equal": "less_equal",
}


def leaves(loop: Loop) -> list[Store | Reduce]:
    """The statements inside a loop, at any depth, that are not loops."""
    return [item for item in walk_statements(loop.body) if not isinstance(item, Loop)]


def inner_loops(loop: Loop) -> list[Loop]:
    return [item for item in walk_statements(loop.body) if isinstance(item, Loop)]


def may_be_empty(axis: Axis) -> bool:
    return not sizes.nonnegative(axis.extent - 1)


def certain_operands(term: Term) -> Sequence[Term]:
    """The operands that are evaluated whenever the term is."""
    return term.operands[:1] if isinstance(term, Select) else term.operands


def certain_terms(statement: Store | Reduce) -> Sequence[Term]:
    if statement.where is not None:
        return (statement.where,)
    return statement.terms if (mask := counted_mask(statement)) is None else (mask,)


def is_cheap_by_lane(term: Term) -> bool:
    """An index that is cheaper to get again for each lane than to take out of a vector."""
    while isinstance(term, Compute) and term.op is ops.CAST and term.operands[0].dtype.kind in "iu":
        term = term.operands[0]
    return isinstance(term, Load | Running) and not term.operands


def vector_operands(term: Term, index: Symbol) -> Sequence[Term]:
    """The operands that are evaluated as vectors when the term is one along the index."""
    if isinstance(term, Load | Index | Holds):
        return [operand for operand in term.operands if not is_cheap_by_lane(operand)]
    return () if compared_position(term, index) else term.operands


def compared_position(term: Term, index: Symbol) -> Index | None:
    """In a comparison of the position along an axis with one number, the position."""
    if not isinstance(term, Compute) or term.op.name not in MIRRORED:
        return None
    for position, other in (term.operands, term.operands[::-1]):
        if isinstance(position, Index) and index not in other.symbols and other.dtype == INT64:
            return position if slope(position.size, index) in (1, -1) else None
    return None


def is_fusable(term: Term) -> bool:
    """Whether it is a product that may be added before it is rounded."""
    is_product = isinstance(term, Compute) and term.op in (PRODUCT, ops.silenced(PRODUCT))
    return is_product and term.dtype.char in "fd"


def counted_mask(statement: object) -> Term | None:
    """The condition, if this counts the points where it holds."""
    if not isinstance(statement, Reduce) or statement.combine.name != "add":
        return None
    value = statement.value
    is_cast = isinstance(value, Compute) and value.op is ops.CAST and value.dtype == INT64
    return value.operands[0] if is_cast and value.operands[0].dtype == BOOL else None


def positions_grow(reduce: Reduce, loop: Loop, axes: Sequence[Axis]) -> bool:
    """Whether positions start at zero and rise with the one axis that is left of the loop's."""
    if reduce.position is None or reduce.where is not None or len(axes) != 1:
        return False
    index = axes[0].index
    merged = {axis.index: 0 for axis in loop.axes if axis.index is not index}
    return sizes.substitute(reduce.position, merged) == index


def keeps_scalar(statement: Store | Reduce, loop: Loop, axes: Sequence[Axis]) -> bool:
    """Whether this is a reduction of the loop that needs no vector of its own, when the loop's
    points are the lanes: a count, a fold in order, or the position of an extreme byte.
    """
    if not isinstance(statement, Reduce) or statement not in loop.body:
        return False
    searches = statement.value.dtype.itemsize == 1 and positions_grow(statement, loop, axes)
    return searches or loop.ordered or counted_mask(statement) is not None


def is_decisive(reduce: Reduce) -> bool:
    """Whether the first value that is not the identity settles it, as in `any` and `all`."""
    name = reduce.combine.name
    return reduce.value.dtype == BOOL and not name.endswith(("xor", "equal"))


def can_stop_early(loop: Loop, axes: Sequence[Axis]) -> bool:
    reduce = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(reduce, Reduce) or not is_decisive(reduce):
        return False
    first_wins = reduce.position is None or positions_grow(reduce, loop, axes)
    return first_wins and not any(map(signals, walk_terms(reduce.terms)))


def is_repeatable(loop: Loop) -> bool:
    """Whether running a point twice does no harm."""
    folds = [statement for statement in loop.body if isinstance(statement, Reduce)]
    if loop.ordered or any(
        f.position is not None or f.combine.name not in _CHOOSING for f in folds
    ):
        return False
    statements = leaves(loop)
    stores = [statement for statement in statements if isinstance(statement, Store)]
    scratch = {array for each in (loop, *inner_loops(loop)) for array in each.scratch}
    used = walk_terms(term for statement in statements for term in statement.terms)
    read = {term.array for term in used if isinstance(term, Load)} - scratch
    return not any(store.combine or store.array in read for store in stores)


def packing_count(offset: Size, index: Symbol) -> Indirect | None:
    """The running count of a mask, if the offset moves one element with it, and only with it."""
    moving = [
        s for s in sizes.symbols(offset) if isinstance(s, Indirect) and index in s.term.symbols
    ]
    if len(moving) != 1 or index in sizes.symbols(offset) or direct_slope(offset, moving[0]) != 1:
        return None
    term = moving[0].term
    counts = isinstance(term, Running) and counted_mask(term.reduce) and not term.reduce.where
    return moving[0] if counts else None


def indirect_terms(size: Size) -> list[Term]:
    found = sizes.in_order(sizes.symbols(size))
    return [symbol.term for symbol in found if isinstance(symbol, Indirect)]


def slope(size: Size, index: Symbol) -> Size | None:
    """How much the size grows with each step of the index, if that is always the same."""
    if any(index in term.symbols for term in indirect_terms(size)):
        return None
    return direct_slope(size, index)


def usual_slope(size: Size, index: Symbol) -> int | None:
    """The slope between the places where one remainder wraps, or one clamp holds.

    Those only ever take from the growth, so a stretch that has all of it has none of them.
    """
    if any(index in term.symbols for term in indirect_terms(size)):
        return None
    moving = {atom for atom in sizes.atoms(size) if index in atom.symbols}
    if len(moving) != 1:
        return None
    (atom,) = moving
    factor, _ = sizes.split_linear(size, atom) or (None, 0)
    if not isinstance(factor, int):
        return None
    if not isinstance(atom, sizes.Apply):
        return factor
    operand, bound = atom.left, atom.right
    if atom.function in ("min", "max") and index in sizes.symbols(bound):
        operand, bound = bound, operand
    if atom.function not in ("%", "min", "max") or index in sizes.symbols(bound):
        return None
    if atom.function == "%":  # what wraps elsewhere could make up for it
        within = (each for each in applications([operand]) if index in each.symbols)
        if any(each.function != "%" or each.right != bound for each in within):
            return None
    inner = usual_slope(operand, index)
    return factor * inner if inner in (1, -1) else None


def direct_slope(size: Size, index: Symbol) -> Size | None:
    """As `slope`, leaving indirect symbols aside."""
    if index not in sizes.symbols(size):
        return 0
    parts = sizes.split_linear(size, index)
    if parts is None or any(index in sizes.symbols(part) for part in parts):
        return None
    return parts[0]


def signals_float_errors(term: Term) -> bool:
    """Whether its own operation may raise a floating-point flag."""
    if not isinstance(term, Compute) or term.op.name in QUIET:
        return False
    source, target = term.operands[-1].dtype, term.dtype
    if term.op is ops.CAST:
        narrows = target.kind in "iu" or component(target).itemsize < component(source).itemsize
        return target != BOOL and (narrows if source.kind in "fc" else target == FLOAT16)
    if term.op.name in ("absolute", "sign"):
        return source.kind == "c"
    return source.kind in "fc" or term.op.name == "reciprocal"


def signals(term: Term) -> bool:
    divides = isinstance(term, Compute) and term.op.name in DIVISIONS
    return divides or signals_float_errors(term)


def signals_on_zeros(statement: Store | Reduce) -> bool:
    """Whether its `combine` may, on the zeros that are loaded past the end of a loop."""
    name = statement.combine and statement.combine.name
    return name is not None and name not in QUIET and name not in ("add", "multiply")


def is_in_bounds(load: Load) -> bool:
    """Whether the load is in range at every point, whatever conditions it stands under."""
    return not load.operands and all(
        sizes.nonnegative(position) and sizes.nonnegative(extent - 1 - position)
        for position, extent in zip(load.index, load.array.type.shape)
    )


class Harmless:
    """The terms that may be evaluated where they are not needed. `in` decides on first use."""

    def __init__(self) -> None:
        self._verdicts: dict[Term, bool] = {}

    def __contains__(self, root: Term) -> bool:
        verdicts = self._verdicts
        for term in walk_terms([root], known=verdicts):
            verdicts[term] = (
                all(verdicts[operand] for operand in term.operands)
                and not signals(term)
                and (not isinstance(term, Load) or is_in_bounds(term))
            )
        return verdicts[root]


def rewrites_indices(kernel: Kernel) -> bool:
    """Whether the index of a store must be loaded ahead, since another store may change it."""
    stores = [statement for statement in kernel.statements if isinstance(statement, Store)]
    behind = walk_terms(term for store in stores for term in indirect_terms(store.offset))
    sources = {term.array for term in behind if isinstance(term, Load)}
    return bool(sources) and (kernel.may_overlap or any(s.array in sources for s in stores))


def lane_width(loop: Loop, axes: Sequence[Axis], index: Symbol, with_indices: bool) -> int:
    """The bytes in a lane that can hold all that varies with one of the loop's indices."""
    roots: list[Term] = []
    widths = [1]
    for statement in leaves(loop):
        is_scalar = keeps_scalar(statement, loop, axes)
        value = (counted_mask(statement) if is_scalar else None) or statement.value
        roots += [value] if statement.where is None else [value, statement.where]
        widths.append(narrowest_lane(value.dtype))
        if isinstance(statement, Store):
            indices = indirect_terms(statement.offset)
            roots += [term for term in indices if with_indices or not is_cheap_by_lane(term)]
        elif statement.position is not None and not is_scalar:
            widths.append(_size_width(statement.position))
    found = walk_terms(
        roots, lambda term: vector_operands(term, index) if index in term.symbols else ()
    )
    return max([*widths, *map(_width, found)])


def _width(term: Term) -> int:
    """An int64 that is known to be small may be held in 32 bits."""
    dtype: DType = term.dtype
    if isinstance(term, Compute) and term.op.name in DIVISIONS:
        return max(2, narrowest_lane(dtype))
    if dtype.kind != "i" or dtype.itemsize < 8:
        return narrowest_lane(dtype)
    if isinstance(term, Index):
        return _size_width(term.size)
    if isinstance(term, Constant):
        return _size_width(int(term.value))  # type: ignore[call-overload]
    if isinstance(term, Compute) and term.op is ops.CAST:
        source = term.operands[0].dtype
        if source.kind in "biu" and source.itemsize + (source.kind == "u") <= 4:
            return 4
    return 8


def _size_width(size: Size) -> int:
    return 4 if interval(size).magnitude < 2**31 - 1 else 8
