"""A branch that tries a quicker way to the results of some calls, and otherwise makes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Call, Label, Node, Region, Value
from framefuse.graph.types import OBJECT


def attempt(
    function: Callable[..., Sequence[Any] | None],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    nodes: Sequence[Node],
    repeated: Sequence[Node] = (),
) -> list[Node]:
    """`function` gives the outputs, and then the `repeated` nodes run; or None, and then `nodes`.

    Both arms define the same values, which replay allows.
    """
    found, is_found, label = Value(OBJECT), Value(OBJECT), Label()
    paths = tuple((position,) for position in range(len(outputs)))
    quick = [
        Node(ops.CALL, (found,), {}, tuple(outputs), call=Call(tuple, paths)),
        *map(_copy, repeated),
        Node(ops.JUMP, label=label),
    ]
    choice = Node(ops.IF, (is_found,), {"expected": True}, region=Region((), quick))
    arms = [choice, *nodes, Node(ops.JUMP, label=label)]
    trying = Node(ops.CALL, tuple(inputs), {}, (found,), call=Call(function, ((),)))
    return [
        attrs.evolve(trying, location=nodes[0].location, on_error=_handler(nodes)),
        Node(ops.CALL, (found, None), {}, (is_found,), call=Call(operator.is_not, ((),))),
        Node(ops.BLOCK, region=Region((), arms), label=label),
    ]


def _handler(nodes: Sequence[Node]) -> Node | None:
    """For when memory runs out: the first call's handler, if no effect comes before it."""
    made: set[Value] = set()
    for node in nodes:
        if node.on_error is not None:
            return node.on_error if made.isdisjoint(node.on_error.operands()) else None
        if node.call is None or node.call.effect:
            break
        made.update(node.results)
    return None


def _copy(node: Node) -> Node:
    region = node.region and Region(node.region.params, [*map(_copy, node.region.nodes)])
    return attrs.evolve(node, region=region, on_error=None)  # type: ignore[arg-type]
