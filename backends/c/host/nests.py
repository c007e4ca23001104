"""Swaps two nested loops over scalars, when it is the outer one that walks along memory.

The passes of the outer loop must be independent. Each then still sees its own operations in order.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from framefuse.backends.c.host import costs, dependence, ranges
from framefuse.backends.c.host.assumptions import Assumptions
from framefuse.backends.c.host.writer import Writer
from framefuse.backends.plan.kernel import element_offset
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Region, Value
from framefuse.graph.types import INT, ScalarType

_FEWEST_PASSES = 12  # of the loop that becomes the inner one


@attrs.frozen
class Swap:
    """nodes: what stands for the nest, where `assumed` and `independence` hold."""

    nodes: list[Node]
    assumed: Assumptions
    independence: dependence.Independence


def plan_swap(out: Writer, outer: Node) -> Swap | None:
    assert outer.region is not None
    *preparing, inner = outer.region.nodes[:-1] or [outer]
    count = costs.trips(outer)
    if inner is outer or inner.op is not ops.LOOP or count is None or out.mode.plain:
        return None
    if sizes.estimate(count) < _FEWEST_PASSES or not _is_perfect(
        outer, preparing, inner, out.knows
    ):
        return None
    assumed = Assumptions(outer, out.knows, by_pass=False, given=out.mode.assumed)
    views, may_alias = out.program.lifetimes.views, out.program.aliases.may_alias
    if not _walks_across_memory(outer, inner, views, assumed):
        return None
    if any(node.on_error and node not in assumed.settled for node in outer.region.walk()):
        return None
    proof = dependence.prove_independent(outer, views, may_alias, out.knows, assumed.simplify)
    return None if proof is None else Swap(_swapped(out, outer, preparing, inner), assumed, proof)


def _is_perfect(
    outer: Node, preparing: list[Node], inner: Node, is_fixed: Callable[..., bool]
) -> bool:
    """Whether the nest is a rectangle with only indices computed between the loops."""
    assert inner.region is not None
    made = [value for node in inner.region.walk() for value in node.results]
    return (
        all(map(dependence.is_self_contained, (outer, inner)))
        and all(map(is_fixed, sizes.symbols(costs.trips(inner))))  # type: ignore[arg-type]
        and all(value.type == INT for node in preparing for value in node.results)
        and not any(
            node.region or node.writes or node.op.kind is ops.Kind.ARRAY for node in preparing
        )
        and all(isinstance(value.type, ScalarType) for value in made)
    )


def _walks_across_memory(
    outer: Node, inner: Node, views: dict[Value, Node], assumed: Assumptions
) -> bool:
    """Whether every store moves by one element with the outer loop, and by more with the inner."""

    def step(access: dependence.Access, loop: Node) -> int:
        offset = assumed.simplify(element_offset(access.array, access.index or ()))
        parts = sizes.split_linear(offset, ranges.counter(loop))
        return abs(sizes.estimate(parts[0])) if parts else 0

    stores = [access for access in dependence.accesses(outer, views) if access.writes]
    is_across = (a.index is not None and 1 == step(a, outer) < step(a, inner) for a in stores)
    return bool(stores) and all(is_across)


def _swapped(out: Writer, outer: Node, preparing: list[Node], inner: Node) -> list[Node]:
    assert outer.region is not None and inner.region is not None
    count = Value(INT, costs.trips(inner))
    body = Region(outer.region.params, [*preparing, *inner.region.nodes])
    inside = attrs.evolve(inner, args=outer.args, region=body)
    rows = Region(inner.region.params, [inside, outer.region.nodes[-1]])
    nodes = [
        Node(ops.SIZE, (), {"size": count.size}, (count,)),
        attrs.evolve(outer, args=(count,), region=rows),
    ]
    out.program.lifetimes.surround(outer, [*nodes, inside])
    return nodes
