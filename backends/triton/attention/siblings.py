"""Takes apart kernels that do unrelated reductions side by side, as for a list of heads."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.memory import Memory
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.triton.attention.softmax import totals_in
from framefuse.graph import sizes
from framefuse.graph.ir import Graph, Node
from framefuse.runtime import stats


def separate_siblings(planned: Graph) -> None:
    memory = Memory(planned)

    def separated(node: Node) -> list[Node]:
        parts = _parts(node.kwargs["kernel"]) if node.op is KERNEL else []
        pairs = itertools.permutations(parts, 2)
        meetings = (
            (a, b)
            for one, other in pairs
            for a in one.writes
            for b in (*other.reads, *set(other.writes) - {a})
        )
        if len(parts) < 2 or any(memory.may_alias(a, b) for a, b in meetings):
            return [node]
        stats.bump("kernels", len(parts) - 1)
        return [
            attrs.evolve(node, args=part.arrays + part.scalars, kwargs={"kernel": part})
            for part in parts
        ]

    for region in (planned.body, *(node.region for node in planned.nodes if node.region)):
        region.nodes = [part for node in region.nodes for part in separated(node)]


def _parts(kernel: ir.Kernel) -> list[ir.Kernel]:
    """Statements stay together if one uses another's total, or if they may store to one element."""
    loops = [s for s in kernel.statements if isinstance(s, ir.Loop)]
    has_state = kernel.scratch or any(loop.ordered or loop.scratch for loop in loops)
    if type(kernel) is not ir.Kernel or not loops or kernel.results or has_state:
        return []
    statements = [s for s in kernel.statements if not isinstance(s, ir.Loop)]
    groups: dict[ir.Statement, set[ir.Statement]] = {s: {s} for s in statements}
    for statement in statements:
        related: list[ir.Statement] = [total.reduce for total in totals_in(*statement.terms)]
        related += [other for other in statements if _may_collide(kernel, statement, other)]
        joined = groups[statement].union(*map(groups.__getitem__, related))
        groups.update(dict.fromkeys(joined, joined))
    distinct = {id(group): group for group in groups.values()}.values()
    return [attrs.evolve(kernel, body=(*_among(kernel.body, group),)) for group in distinct]


def _may_collide(kernel: ir.Kernel, one: ir.Statement, other: ir.Statement) -> bool:
    """Two stores to one array, unless they differ at each point and are in no loop."""
    if not isinstance(one, ir.Store) or not isinstance(other, ir.Store):
        return False
    is_apart = sizes.equal(one.offset, other.offset).truth() is False
    return one.array is other.array and not (is_apart and {one, other} <= set(kernel.body))


def _among(body: Iterable[ir.Statement], kept: Container[ir.Statement]) -> Iterator[ir.Statement]:
    for statement in body:
        if not isinstance(statement, ir.Loop):
            yield from [statement] * (statement in kept)
        elif inner := (*_among(statement.body, kept),):
            yield attrs.evolve(statement, body=inner)
