"""What the planner may lower for a GPU. Any other call stays with the array library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from framefuse.backends.plan.target import Target
from framefuse.backends.triton import complexes, elementwise
from framefuse.backends.triton.render import ATOMICS
from framefuse.backends.triton.scalars import scalar_function
from framefuse.graph import ops
from framefuse.graph.ir import Node, dtype_of
from framefuse.graph.ops import Kind
from framefuse.graph.types import ArrayType

_HOST_OPS = (ops.SIZE, ops.CHECK)


def target(library: str, inlines_matmul: Callable[[Node], bool]) -> Target:
    return Target(
        supports=functools.partial(_supports, library),
        nested_loops=False,
        scratch_bytes=0,
        min_rows=128,
        store_cost=200,
        scalar_limit=0,
        streams=24,
        splits_borders=False,
        inlines_matmul=inlines_matmul,
        matmul_product=elementwise.PRODUCT,
    )


def _supports(library: str, primitive: Node) -> bool:
    values = (*primitive.operands(), *primitive.results)
    arrays = [value.type for value in values if isinstance(value.type, ArrayType)]
    op = primitive.op
    if not arrays and op.kind in (Kind.SCALAR, Kind.ELEMENTWISE):
        return op in _HOST_OPS or scalar_function(primitive) is not None
    if any(array.library != library for array in arrays):
        return False
    if op.kind is Kind.VIEW:
        return True
    if op is ops.MATMUL or primitive.kwargs.get("from_first"):
        return False
    if op.kind is Kind.ELEMENTWISE:
        dtypes = [dtype_of(operand) for operand in primitive.args]
        return complexes.supports(op, dtypes, primitive.result.type.dtype)
    combine = primitive.kwargs.get("combine")
    if op is ops.SCATTER:
        return _scatters(library, combine, arrays[0].dtype)
    if combine is not None and arrays[0].dtype.kind == "c":
        return combine.name == "add"
    return combine is None or elementwise.supports(combine, [arrays[0].dtype] * 2)


def _scatters(library: str, combine: ops.Op | None, dtype: Any) -> bool:
    """The elements go in no order. NumPy promises one; CuPy does not."""
    if combine is None:
        return library != "numpy"
    if combine.name not in ATOMICS or dtype.itemsize < 4:
        return False
    return dtype.kind in "iu" or (combine.name == "add" and library != "numpy")
