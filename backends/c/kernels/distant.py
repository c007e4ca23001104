"""Arrays that are too large for the caches: reading ahead in them, and copying to them."""

from __future__ import annotations

from collections.abc import Iterable

from framefuse.backends.c.kernels import terms
from framefuse.backends.c.kernels.scope import Scope
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.kernel import Axis, Kernel, Load, Store
from framefuse.graph import sizes
from framefuse.graph.ir import Value

CACHE_BYTES = 16 << 20
_TAPE_BYTES = 2 << 20  # from here, the slot that a pass of a loop uses is not in the nearer caches
_AHEAD = 4096  # bytes
_CHUNK = 64 << 10  # bytes of a copy
_MIN_CHUNKS = 4


def leading_accesses(accesses: Iterable[Load | Store], lanes: Axis) -> list[Load | Store]:
    """For each such array that the lanes run through, the access that is furthest on.

    The processor's own prefetcher loses track of a stencil's overlapping, unaligned vectors.
    """
    found: dict[Value, Load | Store] = {}
    for access in accesses:
        kind, offset = access.array.type, access.offset
        least = _TAPE_BYTES if _is_in_a_slot(access) else CACHE_BYTES
        if sizes.estimate(kind.size) * kind.dtype.itemsize < least or _is_scattered(access):
            continue
        rows = [sizes.estimate(n) for n, stride in zip(kind.shape, kind.strides) if stride == 1]
        is_most = 2 * sizes.estimate(lanes.extent) > max(rows, default=0)
        if is_most and terms.slope(offset, lanes.index) == 1 and not terms.indirect_terms(offset):
            known = found.setdefault(access.array, access)
            if sizes.estimate(offset - known.offset) > 0:
                found[access.array] = access
    return [*found.values()]


def _is_in_a_slot(access: Load | Store) -> bool:
    """Whether the host chooses its first index."""
    chosen_by = sizes.symbols(access.index[0]) if access.index else ()
    return bool(chosen_by) and not any(isinstance(symbol, AxisIndex) for symbol in chosen_by)


def _is_scattered(access: Load | Store) -> bool:
    """Whether the host chooses a short row by data, so that what lies after it is of no use."""
    kind = access.array.type
    return any(
        symbol.hint is None and not sizes.nonnegative(symbol)
        for position, stride in zip(access.index, kind.strides)
        if abs(sizes.estimate(stride)) * kind.dtype.itemsize <= _AHEAD
        for symbol in sizes.symbols(position)
    )


def fetch_ahead(scope: Scope, access: Load | Store) -> None:
    scope.writer.line(f"__builtin_prefetch({_address(scope, access, access.offset)} + {_AHEAD});")


def _address(scope: Scope, access: Load | Store, offset: sizes.Size) -> str:
    return f"(char *)({scope.shared.names[access.array]} + {scope.size(offset)})"


def write_deposit(kernel: Kernel, scope: Scope, serial: bool) -> None:
    (store,), writer = kernel.body, scope.writer
    assert isinstance(store, Store) and isinstance(store.value, Load)
    origin = {axis.index: 0 for axis in kernel.axes}
    target, source = (
        _address(scope, access, sizes.substitute(access.offset, origin))
        for access in (store, store.value)
    )
    count = sizes.product(sizes.maximum(axis.extent, 0) for axis in kernel.axes)
    total = writer.let("int64_t", scope.size(count * store.value.dtype.itemsize), "bytes")
    wanted = f"{total} < {_MIN_CHUNKS * _CHUNK} ? 1 : {total} / {2 * _CHUNK} * 2"
    chunks = writer.let("int64_t", "1" if serial else wanted, "chunks")
    with writer.task(chunks):
        length = writer.let("int64_t", f"({total} / {chunks} + 64) / 64 * 64", "length")
        start = writer.let("int64_t", f"ff_size_min(chunk * {length}, {total})", "start")
        left = f"ff_size_min({length}, {total} - {start})"
        writer.line(f"ff_deposit({target} + {start}, {source} + {start}, {left});")
