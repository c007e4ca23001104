"""Fetches early what a later pass will reach through a table, as in `x[neighbours[i]]`.

The processor's own prefetcher cannot guess such an address. No result changes: the table is read
within its bounds, and a prefetch cannot fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import attrs

from framefuse.backends.c.host import costs, dependence, ranges
from framefuse.backends.c.host.dependence import Access
from framefuse.backends.c.host.writer import INDEX, Writer
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Apply, Size, Symbol

_LEAST_BYTES = 2 << 20  # a smaller array stays in the nearer caches
_FEWEST_PASSES = 128
_NEAR_BYTES = 64 << 10
_LEAD = 1500  # the work that a fetch from main memory takes as long as
_NEAREST, _FURTHEST = 4, 32  # passes ahead
_LINE = 64
_LONGEST_RUN = 512  # bytes, after which the processor has caught on
_MOST_LINES = 48


@attrs.frozen
class _Plan:
    """entries: the symbols that each pass reads from a table.

    lines: arrays, each with an offset in bytes that depends on an entry.
    """

    counter: Symbol
    entries: dict[Symbol, Access]
    lines: list[tuple[Value, Size]]

    def offsets(self, out: Writer, passes: int) -> list[str]:
        """Of the lines, so many passes from now."""
        with contextlib.ExitStack() as bound:
            bound.enter_context(out.binding(self.counter, f"({out.name(self.counter)} + {passes})"))
            for symbol, entry in self.entries.items():
                if any(symbol in sizes.symbols(offset) for _, offset in self.lines):
                    bound.enter_context(out.binding(symbol, _read(out, entry)))
            return [out.size(offset) for _, offset in self.lines]


def prepare(out: Writer, loop: Node) -> Callable[[], None]:
    """Before a run of passes. Returns what writes the fetches at the head of each."""
    assert loop.region is not None
    if (plan := _plan(out, loop)) is None:
        return lambda: None
    work = sizes.estimate(sum(costs.likely_work(node, out.knows) for node in loop.region.nodes))
    distance = min(max(_LEAD // max(work, 1), _NEAREST), _FURTHEST)
    # A table in good order needs no help, and would be slowed by it.
    pairs = zip(plan.offsets(out, 0), plan.offsets(out, distance))
    gaps = (f"ff_magnitude_i64({now} - {later}) > {_NEAR_BYTES}" for now, later in pairs)
    is_scattered = out.local("far", "int", " || ".join(gaps)).name

    def write_fetches() -> None:
        with out.block(f"if ({is_scattered})"):
            for (array, _), offset in zip(plan.lines, plan.offsets(out, distance)):
                out.line(f"__builtin_prefetch((char *){out.name(array)} + {offset});")

    return write_fetches


def _plan(out: Writer, loop: Node) -> _Plan | None:
    assert loop.region is not None
    count = costs.trips(loop)
    if out.mode.plain or out.mode.in_vectors or not any(map(_reads_position, loop.region.nodes)):
        return None
    if count is None or (sizes.hint(count) or 0) < _FEWEST_PASSES:
        return None
    if any(node.op is ops.CALL for node in loop.region.walk()):  # which may resize a table
        return None
    found = dependence.accesses(loop, out.program.lifetimes.views)
    accesses = [each for each in found if each.index and _is_at_hand(out, each.array)]
    counter, entries = ranges.counter(loop), _entries(out, loop, accesses)
    lines = list(_lines(out, counter, accesses, entries))[:_MOST_LINES]
    return _Plan(counter, entries, lines) if lines else None


def _reads_position(node: Node) -> bool:
    return node.op is ops.LOAD and node.result.type.dtype.kind in "iu"


def _is_at_hand(out: Writer, array: Value) -> bool:
    """One that comes from a merge may be absent on this path."""
    made = out.program.producers.get(array)
    is_there = made.op in (ops.EMPTY, ops.CALL) if made else array in out.program.graph.inputs
    return is_there and out.knows(array) and _can_compute(out, array.sizes())


def _can_compute(out: Writer, needed: Iterable[Size], *also: Symbol) -> bool:
    """Before any check of the pass, so with no division."""
    atoms = [atom for size in needed for atom in sizes.atoms(size)]
    return all(
        atom.function not in ("//", "%") and _can_compute(out, (atom.left, atom.right), *also)
        if isinstance(atom, Apply)
        else out.knows(atom) or atom in also
        for atom in atoms
    )


def _entries(out: Writer, loop: Node, accesses: list[Access]) -> dict[Symbol, Access]:
    """The symbols that each pass reads from the next place in a table."""
    assert loop.region is not None
    carried = {size for value in loop.arriving for size in value.sizes()}
    read = {}
    for access in accesses:
        used = {symbol for size in access.index or () for symbol in sizes.symbols(size)}
        if _reads_position(access.node) and ranges.counter(loop) in used and not used & carried:
            if _can_compute(out, access.index or ()):
                read[access.node.result] = access
    for node in loop.region.walk():
        if node.op is ops.CAST and isinstance(node.args[0], Value) and node.args[0] in read:
            read[node.result] = read[node.args[0]]
    return {value.size: access for value, access in read.items() if out.is_new(value.size)}


def _lines(
    out: Writer, counter: Symbol, accesses: list[Access], entries: dict[Symbol, Access]
) -> Iterator[tuple[Value, Size]]:
    """Each large array that an entry leads into, with byte offsets that cover what is used."""

    def is_fixed(symbol: Symbol) -> bool:
        return symbol in entries or out.knows(symbol)

    runs: dict[tuple[Value, Size], tuple[int, int]] = {}
    for access in accesses:
        kind, width = access.array.type, access.array.type.dtype.itemsize
        offset = width * sum(i * stride for i, stride in zip(access.index or (), kind.strides))
        is_large = sizes.estimate(kind.size) * width >= _LEAST_BYTES
        if not is_large or sizes.symbols(offset).isdisjoint(entries):
            continue
        inner = {symbol: n for symbol, n in access.extents.items() if symbol is not counter}
        first, last = (end(offset, inner, is_fixed) for end in (ranges.least, ranges.greatest))
        if isinstance(first, sizes.Expr) and last is not None:
            if _can_compute(out, [first], *entries):
                low, high = first.constant, first.constant + sizes.estimate(last - first)
                key = access.array, first - first.constant
                known = runs.get(key, (low, high))
                runs[key] = min(low, known[0]), max(high, known[1])
    for (array, start), (low, high) in runs.items():
        high = min(high, low + _LONGEST_RUN)
        yield from ((array, start + step) for step in (*range(low, high, _LINE), high))


def _read(out: Writer, entry: Access) -> str:
    """The variable of an entry, which is 0 outside the table."""
    kind = entry.array.type
    index = [out.local("i", INDEX, out.size(size)).name for size in entry.index or ()]
    inside = " && ".join(f"(uint64_t){i} < {out.size(n)}" for i, n in zip(index, kind.shape))
    offset = " + ".join(f"{i} * {out.size(stride)}" for i, stride in zip(index, kind.strides))
    return out.local("ahead", INDEX, f"{inside} ? {out.name(entry.array)}[{offset}] : 0").name
