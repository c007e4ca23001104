"""Loads and stores: whole vectors where the elements are neighbours, else lane by lane."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from framefuse.backends.c.kernels import terms
from framefuse.backends.c.kernels.costs import SHUFFLED_STEPS
from framefuse.backends.c.kernels.elementwise import BOOL, FLOAT16
from framefuse.backends.c.kernels.spelling import DType, c_type, component, suffix
from framefuse.backends.c.kernels.vectors import Vectors
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import Load, Store
from framefuse.graph.sizes import Size

if TYPE_CHECKING:
    from framefuse.backends.c.kernels.scope import Scope


def load(scope: Scope, access: Load | Store) -> Code:
    dtype, offset, array = access.array.type.dtype, _offset(scope, access), _array(scope, access)
    lanes = scope.lanes
    step = 0 if lanes is None else terms.slope(offset, lanes.index)
    if lanes is None or step == 0:
        return scope.uniform(f"{array}[{scope.size(offset)}]", dtype)
    mask = lanes.tail if scope.loads_in_range else scope.mask
    vectors = lanes.vectors
    if step == 1:
        text = _load_dense(vectors, f"{array} + {scope.size(offset)}", dtype, mask)
    elif mask is None and _is_shuffled(step, dtype, vectors):
        text = _call("load_every", vectors, dtype, f"{array} + {scope.size(offset)}", str(step))
    else:
        return scope.by_lane(dtype, lambda lane: f"{array}[{lane.size(offset)}]", unrolled=True)
    return scope.refill(scope.let(_from_memory(vectors, text, dtype), dtype, True), dtype)


def store(scope: Scope, access: Store, value: Code) -> None:
    """In the lanes that count. Any indirect term of the index is already evaluated, or cheap."""
    dtype, offset, array = access.array.type.dtype, _offset(scope, access), _array(scope, access)
    writer, lanes = scope.writer, scope.lanes
    if access.combine is not None:
        value = scope.apply(access.combine, [load(scope, access), value], [dtype, dtype], dtype)
    if lanes is None:
        writer.line(f"{array}[{scope.size(offset)}] = {value.text};")
        return
    vectors, step = lanes.vectors, terms.slope(offset, lanes.index)
    shuffled = vectors.machine.has_masks and _is_shuffled(step, dtype, vectors)
    if step != 1 and not (shuffled and scope.mask is None):
        with scope.each_lane(unrolled=True) as (lane, _):
            writer.line(f"{array}[{lane.size(offset)}] = {lane.in_lane(value, dtype)};")
        return
    address = f"{array} + {scope.size(offset)}"
    text = _to_memory(vectors, scope.widen(value, dtype), dtype)
    if step != 1:
        writer.line(_call("store_every", vectors, dtype, address, text, str(step)) + ";")
    elif dtype.kind != "c":
        writer.line(_access("store", vectors, dtype, scope.mask, address, text) + ";")
    else:
        for half, (start, mask) in enumerate(_halves(vectors, address, dtype, scope.mask)):
            part = f"ff_vzip_{vectors.suffix(dtype)}({text}, {half})"
            writer.line(_access("store", vectors, component(dtype), mask, start, part) + ";")


def _array(scope: Scope, access: Load | Store) -> str:
    return scope.shared.names[access.array]


def _offset(scope: Scope, access: Load | Store) -> Size:
    layout = scope.shared.layouts.get(access.array)
    return access.offset if layout is None else layout(access.offset)


def _is_shuffled(step: Size | None, dtype: DType, vectors: Vectors) -> bool:
    if not isinstance(step, int) or dtype.kind == "c" or vectors.width < 4:
        return False
    return step in SHUFFLED_STEPS and 2 * step < vectors.count


def _load_dense(vectors: Vectors, address: str, dtype: DType, mask: str | None) -> str:
    if dtype.kind != "c":
        return _access("load", vectors, dtype, mask, address)
    first, second = (
        _access("load", vectors, component(dtype), part, start)
        for start, part in _halves(vectors, address, dtype, mask)
    )
    return f"ff_vunzip_{vectors.suffix(dtype)}({first}, {second})"


def _halves(
    vectors: Vectors, address: str, dtype: DType, mask: str | None
) -> list[tuple[str, str | None]]:
    """The addresses and masks of the two real vectors that a complex one is in memory."""
    return [
        (
            f"({c_type(component(dtype))} *)({address}) + {half * vectors.count}",
            mask and f"ff_vdouble_mask_{vectors.signed}({mask}, {half})",
        )
        for half in (0, 1)
    ]


def _access(verb: str, vectors: Vectors, dtype: DType, mask: str | None, *arguments: str) -> str:
    if mask is None:
        return _call(verb, vectors, dtype, *arguments)
    return _call(f"{verb}_some", vectors, dtype, *arguments, mask)


def _call(verb: str, vectors: Vectors, dtype: DType, *arguments: str) -> str:
    """A library function that moves floats, or else signed integers, between memory and lanes."""
    element = np.dtype(f"u{dtype.itemsize}") if dtype in (BOOL, FLOAT16) else dtype
    lane = vectors.suffix(dtype) if element.kind == "f" else vectors.signed
    return f"ff_v{verb}_{suffix(element)}_{lane}({', '.join(arguments)})"


def _from_memory(vectors: Vectors, text: str, dtype: DType) -> str:
    if dtype == BOOL:
        return f"ff_vnonzero_{vectors.signed}({text})"
    if dtype == FLOAT16:
        return f"ff_vwiden_half_{vectors.suffix(dtype)}({text})"
    return f"({vectors.c_type(dtype)}){text}" if dtype.kind == "u" else text


def _to_memory(vectors: Vectors, text: str, dtype: DType) -> str:
    if dtype == BOOL:
        return f"ff_vones_{vectors.signed}({text})"
    if dtype == FLOAT16:
        return f"ff_vnarrow_half_{vectors.suffix(dtype)}({text})"
    return f"(ff_vector_{vectors.signed}){text}" if dtype.kind == "u" else text
