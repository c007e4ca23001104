"""What the planner needs to know of a renderer and its machine."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from framefuse.graph.ir import Node
from framefuse.graph.ops import OPS, Op

# The multiplication in a matrix product. As in BLAS, it need not be rounded before it is added.
PRODUCT = attrs.evolve(OPS["multiply"])
_THIN = 4


def has_few_terms(matmul: Node) -> bool:
    inner = matmul.args[0].type.shape[-1]
    return isinstance(inner, int) and inner <= _THIN


def is_thin(matmul: Node) -> bool:
    """Whether a product does so little with each element that it gains more from being fused
    than from a tuned routine: a matrix times a vector, or a sum of a few terms.
    """
    left, right = (operand.type for operand in matmul.args)
    rows = left.shape[-2] if left.ndim > 1 else 1
    columns = right.shape[-1] if right.ndim > 1 else 1
    # A batch of vectors against one matrix is a matrix.
    is_row = rows == 1 and right.ndim >= left.ndim
    is_column = columns == 1 and left.ndim >= right.ndim
    return has_few_terms(matmul) or (left.dtype.kind == "f" and (is_row or is_column))


@attrs.frozen
class Target:
    """The defaults suit a CPU.

    supports: whether a primitive of an expansion can be rendered, with its dtypes and `combine`.
        One refusal leaves the whole call to the library. SCAN, SCATTER, COMPRESS and PLACE may need
        `ordered` loops. MATMUL is asked about only when it is too large to become a reduction.
        Kernels also use casts, `where`, comparisons, logical ops, and int64 sums of their own.
    nested_loops: whether a loop in a kernel may hold another.
    scratch_bytes: the most scratch for one point of a kernel or loop; 0 for none.
    min_rows: the fewest points over which a large kernel may make several passes or ordered loops.
    streams: the most arrays in a kernel made of loops that share no data.
    store_cost: what writing an element and reading it back costs, in additions. Cheaper work is
        done again instead.
    unroll_limit: reductions over at most this many elements become plain expressions.
    scalar_limit: arrays of at most this many elements are computed by scalar primitives.
    matmul_limit: matrix products of at most this many multiplications become reductions.
    inlines_matmul: which larger ones do too.
    matmul_product: the elementwise op that multiplies in those, so that a renderer can tell them.
    splits_borders: whether to peel the ends off an innermost loop, so that the rest is free of the
        conditions, clamps and remainders that pads, rolls and concatenations bring.
    warns: whether it reports float errors, and so needs the arithmetic of silent calls marked.
    cache_bytes: a loop's copies to a larger array may be deposits; 0 for none.
    """

    supports: Callable[[Node], bool] = lambda primitive: True
    nested_loops: bool = True
    scratch_bytes: int = 1 << 17
    min_rows: int = 8
    streams: int = 6
    store_cost: int = 12
    unroll_limit: int = 8
    scalar_limit: int = 4
    matmul_limit: int = 2048
    inlines_matmul: Callable[[Node], bool] = is_thin
    matmul_product: Op = PRODUCT
    splits_borders: bool = True
    warns: bool = False
    cache_bytes: int = 0
