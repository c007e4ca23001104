"""Which steps of straight-line code must follow which, and along what loops they stay local."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import attrs

from framefuse.backends.plan import overlap
from framefuse.backends.plan.indexing import AxisIndex, Position
from framefuse.backends.plan.kernel import Indirect
from framefuse.backends.plan.lowering import Step
from framefuse.backends.plan.memory import Memory, is_array, mentioned_symbols
from framefuse.backends.plan.tasks import Task
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Condition, Symbol


@attrs.frozen
class Link:
    """How a task depends on an earlier one.

    pinned: loops that they can share, as no point depends on a point with another index.
    forwards: what the later one reads, it reads at the index at which it was written.
    """

    pinned: frozenset[AxisIndex] = frozenset()
    forwards: bool = True

    def __and__(self, other: Link) -> Link:
        return Link(self.pinned & other.pinned, self.forwards and other.forwards)


@attrs.frozen
class _Access:
    step: Step
    array: Value
    index: Position | None  # None for a node, which may touch any element


Links = dict[Step, dict[Step, Link]]


def find_links(steps: Sequence[Step], memory: Memory) -> Links:
    """For each step, the earlier ones that it must follow."""
    links: Links = {}
    definers: dict[Value | Symbol, Step] = {}
    reads: dict[Value, list[_Access]] = defaultdict(list)
    writes: dict[Value, list[_Access]] = defaultdict(list)
    checks: list[Node] = []
    for step in steps:
        found = links[step] = {}
        used, defined = _names(step, memory)
        found.update((definers[name], Link()) for name in used if name in definers)
        if isinstance(step, Task):  # a symbol has its value only once its kernel has returned
            bound = (definers[symbol] for symbol in step.index_symbols if symbol in definers)
            found.update(dict.fromkeys(bound, Link(forwards=False)))
        own_reads, own_writes = _accesses(step)
        is_visible = any(memory.base(access.array) not in definers for access in own_writes)
        awaited = checks[-1:] if is_visible else _relevant(checks, step)
        found.update((check, Link()) for check in awaited)
        for own, earlier in ((own_reads, writes), (own_writes, reads), (own_writes, writes)):
            for access in own:
                for base, others in earlier.items():
                    if memory.may_alias(access.array, base):
                        _link(found, access, others, is_read=own is own_reads)
        for own, earlier in ((own_reads, reads), (own_writes, writes)):
            for access in own:
                earlier[memory.base(access.array)].append(access)
        for name in defined:
            definers.setdefault(name, step)
        if isinstance(step, Node) and step.on_error is not None:
            checks.append(step)
    return links


def _names(step: Step, memory: Memory) -> tuple[list[Value | Symbol], list[Value | Symbol]]:
    """The values and symbols that a step uses, and those that it defines."""
    if isinstance(step, Node):
        symbols, values, results = mentioned_symbols(step), step.operands(), list(step.results)
    else:
        symbols, values = set(step.symbols), [value for value, _ in step.reads + step.writes]
        results = [value for value, _ in step.writes if not is_array(value)]
    producers = filter(None, map(memory.producer.get, results))
    bound = [symbol for producer in producers for symbol in memory.binds(producer)]
    return [*values, *sizes.in_order(symbols)], [*results, *bound]


def _relevant(checks: list[Node], step: Step) -> list[Node]:
    """The last check that makes a step safe. One on sizes is nothing to a task without them."""
    if isinstance(step, Task):
        symbols = step.symbols
    elif step.op is ops.EMPTY:
        symbols = frozenset(mentioned_symbols(step))
    else:
        return checks[-1:]
    for check in reversed(checks):
        if check.op is not ops.CHECK:
            continue  # what it computes is its only bearing on others
        condition = check.args[0]
        if isinstance(condition, Condition):
            if not symbols.isdisjoint(sizes.symbols(condition.size)):
                return [check]
        elif isinstance(step, Task) and _trusts_data(step):
            return [check]
    return []


def _trusts_data(task: Task) -> bool:
    """Whether values, and not only sizes, decide if it is safe to run."""
    has_power = any(getattr(term, "op", None) is ops.OPS["power"] for term in task.terms)
    indices = (symbol for size in task.sizes for symbol in sizes.symbols(size))
    return has_power or any(isinstance(symbol, Indirect) for symbol in indices)


def _accesses(step: Step) -> tuple[list[_Access], list[_Access]]:
    if isinstance(step, Task):
        reads, writes = (
            [_Access(step, array, index) for array, index in dict.fromkeys(own) if is_array(array)]
            for own in (step.reads, step.writes)
        )
        return reads, writes
    if step.op.kind is ops.Kind.VIEW:
        return [], []
    reads = [_Access(step, array, None) for array in step.operands() if is_array(array)]
    return reads, [_Access(step, array, None) for array in step.writes]


def _link(found: dict[Step, Link], access: _Access, others: list[_Access], is_read: bool) -> None:
    for other in others:
        if access.index is None or other.index is None or access.array is not other.array:
            link = Link(forwards=False)
        elif overlap.are_disjoint(access.index, other.index):
            continue
        else:
            pinned = overlap.pinned_axes(access.index, other.index)
            link = Link(pinned, not is_read or access.index == other.index)
        found[other.step] = link & found.get(other.step, link)
