"""Loads and stores: whole vectors where the elements are neighbours, else lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from framefuse.backends.c.kernels import interleaving, terms
from framefuse.backends.c.kernels.costs import SHUFFLED_STEPS
from framefuse.backends.c.kernels.elementwise import BOOL, FLOAT16
from framefuse.backends.c.kernels.spelling import DType, c_type, component, suffix
from framefuse.backends.c.kernels.vectors import Vectors
from framefuse.backends.c.kernels.writer import Code
from framefuse.backends.plan.kernel import Load, Running, Store
from framefuse.graph import sizes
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
    if packed := _packed_place(scope, offset, dtype):
        start, first = packed
        text = _access("load", lanes.vectors, dtype, first, f"{array} + {start}")
        return _loaded(scope, _repack("expand", scope, dtype, text), dtype)
    if step is None and mask is None and (usual := terms.usual_slope(offset, lanes.index)):
        return _load_mostly_even(scope, array, offset, usual, dtype)
    if isinstance(step, int) and (step == 1 or mask is None):
        return _load_even(scope, f"{array} + {scope.size(offset)}", step, dtype, mask)
    return scope.by_lane(dtype, lambda lane: f"{array}[{lane.size(offset)}]", unrolled=True)


def _load_even(scope: Scope, address: str, step: int, dtype: DType, mask: str | None) -> Code:
    """Elements that are `step` apart. Only neighbours can be masked."""
    vectors = scope.vectors
    if step == 1:
        text = _load_dense(scope, address, dtype, mask)
    elif _is_picked(step, dtype, vectors):
        text = interleaving.load(address, step, dtype, vectors)
        text = f"(ff_vector_{_lane_suffix(vectors, dtype)}){text}"
        text = vectors.fit(text, dtype) if dtype.kind == "i" else text
    elif _is_shuffled(step, dtype, vectors):
        text = _call("load_every", vectors, dtype, address, str(step))
    else:
        return scope.by_lane(dtype, lambda lane: f"({address})[{lane.lane} * {step}]", True)
    return _loaded(scope, text, dtype)


def _load_mostly_even(scope: Scope, array: str, offset: Size, step: int, dtype: DType) -> Code:
    """Where a roll wraps or an index is clamped at a place that is known only at run time."""
    assert scope.lanes is not None
    writer, index, span = scope.writer, scope.lanes.index, scope.vectors.count - 1
    first = writer.let("int64_t", scope.size(offset))
    last = scope.size(sizes.substitute(offset, {index: index + span}))
    result = writer.let(scope.c_type(dtype, True), "{0}")
    with writer.block(f"if ({last} - {first} == {step * span})"):
        even = _load_even(scope.child(), f"{array} + {first}", step, dtype, None)
        writer.line(f"{result} = {even.text};")
    with writer.block("else"):
        uneven = scope.child().by_lane(dtype, lambda lane: f"{array}[{lane.size(offset)}]")
        writer.line(f"{result} = {uneven.text};")
    return Code(result, True)


def _loaded(scope: Scope, text: str, dtype: DType) -> Code:
    return scope.refill(scope.let(_from_memory(scope.vectors, text, dtype), dtype, True), dtype)


def store(scope: Scope, access: Store, value: Code) -> None:
    """In the lanes that count. Any indirect term of the index is already evaluated, or cheap."""
    dtype, offset, array = access.array.type.dtype, _offset(scope, access), _array(scope, access)
    writer, lanes = scope.writer, scope.lanes
    step = None if lanes is None else terms.slope(offset, lanes.index)
    is_dense = lanes is None or step == 1
    if lanes is not None and not is_dense and (access.combine or not _is_whole(scope, access)):
        with scope.each_lane(unrolled=True) as (lane, _):
            store(lane, access, Code(lane.in_lane(value, dtype)))
        return
    if access.combine is not None:
        value = _combined(scope, access, value)
    if lanes is None:
        writer.line(f"{array}[{scope.size(offset)}] = {value.text};")
        return
    vectors, mask = lanes.vectors, scope.mask
    text = _to_memory(vectors, scope.widen(value, dtype), dtype)
    if packed := _packed_place(scope, offset, dtype):
        (start, mask), text = packed, _repack("compress", scope, dtype, text)
    else:
        start = scope.size(offset)
    address = f"{array} + {start}"
    if not is_dense and not packed:
        writer.line(_call("store_every", vectors, dtype, address, text, str(step)) + ";")
    elif dtype.kind != "c":
        writer.line(_real_access("store", scope, dtype, mask, address, text) + ";")
    else:
        for half, (start, mask) in enumerate(_halves(vectors, address, dtype, scope.mask)):
            part = f"ff_vzip_{vectors.suffix(dtype)}({text}, {half})"
            writer.line(_access("store", vectors, component(dtype), mask, start, part) + ";")


def store_all(scope: Scope, stores: Sequence[Store]) -> None:
    """In order, but those that together fill a stretch of memory go as whole vectors."""
    stores = list(stores)
    while stores:
        channels = _channels(scope, stores)
        if not channels:
            store(scope, stores[0], scope.value(stores.pop(0).value))
            continue
        first, vectors = channels[0], scope.vectors
        dtype = first.value.dtype
        address = f"{_array(scope, first)} + {scope.size(_offset(scope, first))}"
        texts = [_to_memory(vectors, scope.vector(each.value), dtype) for each in channels]
        interleaving.store(scope.writer, address, texts, dtype, vectors)
        stores = [each for each in stores if each not in channels]


def _channels(scope: Scope, stores: Sequence[Store]) -> list[Store]:
    """The stores next in line, by address, if they leave no gap between one lane and the next."""
    first = stores[0]
    if scope.lanes is None or scope.mask is not None:
        return []
    origin = _offset(scope, first)
    step = terms.slope(origin, scope.lanes.index)
    if not isinstance(step, int) or step < 2:
        return []
    group = [each for each in stores[:step] if each.array is first.array and not each.combine]
    places = {_offset(scope, each) - origin: each for each in group}
    gaps = [place for place in places if isinstance(place, int)]
    fills = len(gaps) == step and max(gaps) - min(gaps) < step
    if not fills or not interleaving.can_shuffle(step, first.value.dtype, scope.vectors):
        return []
    return [places[gap] for gap in sorted(gaps)]


def _combined(scope: Scope, access: Store, value: Code) -> Code:
    assert access.combine is not None
    dtype, old = access.value.dtype, load(scope, access)
    if scope.guard is not None and dtype.kind in "fc":  # the other lanes must not signal
        value = scope.silence(value, dtype)
    operands = [old, value][: access.combine.arity]
    return scope.apply(access.combine, operands, [dtype] * len(operands), dtype)


def _is_whole(scope: Scope, access: Store) -> bool:
    """Whether a store whose elements are not neighbours can still be made from whole vectors."""
    assert scope.lanes is not None
    offset, dtype, vectors = _offset(scope, access), access.value.dtype, scope.vectors
    if scope.mask is None and vectors.machine.has_masks:
        if _is_shuffled(terms.slope(offset, scope.lanes.index), dtype, vectors):
            return True
    return _packed_place(scope, offset, dtype) is not None


def _packed_place(scope: Scope, offset: Size, dtype: DType) -> tuple[str, str] | None:
    """If the lanes that count have consecutive elements: their offset, and a mask of as many."""
    assert scope.lanes is not None
    count = terms.packing_count(offset, scope.lanes.index)
    if count is None or dtype.kind == "c":
        return None
    assert isinstance(count.term, Running)
    mask, before = scope.shared.counts.get(count.term.reduce, ("", ""))
    if mask != scope.condition:
        return None
    signed = scope.vectors.signed
    first = f"ff_vfirst_{signed}(__builtin_popcountll(ff_vbits_{signed}({scope.guard})))"
    return f"{before} + {scope.size(offset - count + 1)}", first


def _repack(verb: str, scope: Scope, dtype: DType, text: str) -> str:
    signed = scope.vectors.signed
    lane = _lane_suffix(scope.vectors, dtype)
    return f"(ff_vector_{lane})ff_v{verb}_{signed}((ff_vector_{signed}){text}, {scope.guard})"


def _array(scope: Scope, access: Load | Store) -> str:
    return scope.shared.names[access.array]


def _offset(scope: Scope, access: Load | Store) -> Size:
    layout = scope.shared.layouts.get(access.array)
    return access.offset if layout is None else layout(access.offset)


def _is_picked(step: int, dtype: DType, vectors: Vectors) -> bool:
    """Wide elements are better permuted whole, or loaded one by one."""
    return dtype.itemsize < 4 and interleaving.can_shuffle(step, dtype, vectors)


def _is_shuffled(step: Size | None, dtype: DType, vectors: Vectors) -> bool:
    if not isinstance(step, int) or dtype.kind == "c" or vectors.width < 4:
        return False
    return step in SHUFFLED_STEPS and 2 * step < vectors.count


def _load_dense(scope: Scope, address: str, dtype: DType, mask: str | None) -> str:
    vectors = scope.vectors
    if dtype.kind != "c":
        return _real_access("load", scope, dtype, mask, address)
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


def _real_access(verb: str, scope: Scope, dtype: DType, mask: str | None, *arguments: str) -> str:
    """Where no instruction masks elements of this size, the end of a loop goes through a copy."""
    assert scope.lanes is not None
    vectors = scope.vectors
    is_masked = vectors.machine.has_masks or dtype.itemsize == vectors.width >= 4
    if mask is not None and mask == scope.lanes.tail and not is_masked:
        return _call(f"{verb}_first", vectors, dtype, *arguments, str(scope.lanes.active))
    return _access(verb, vectors, dtype, mask, *arguments)


def _access(verb: str, vectors: Vectors, dtype: DType, mask: str | None, *arguments: str) -> str:
    if mask is None:
        return _call(verb, vectors, dtype, *arguments)
    return _call(f"{verb}_some", vectors, dtype, *arguments, mask)


def _call(verb: str, vectors: Vectors, dtype: DType, *arguments: str) -> str:
    """A library function that moves floats, or else signed integers, between memory and lanes."""
    element = np.dtype(f"u{dtype.itemsize}") if dtype in (BOOL, FLOAT16) else dtype
    return f"ff_v{verb}_{suffix(element)}_{_lane_suffix(vectors, dtype)}({', '.join(arguments)})"


def _lane_suffix(vectors: Vectors, dtype: DType) -> str:
    return vectors.suffix(dtype) if dtype.kind == "f" and dtype != FLOAT16 else vectors.signed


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
