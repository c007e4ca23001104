"""Attention that has been found in a graph, and `flex_attention` as that."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Position
from framefuse.backends.torch.attention.elements import Elements
from framefuse.backends.torch.groups import Group
from framefuse.backends.triton.attention.template import Template, axis_of, sum_of_products
from framefuse.graph import ops
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Size
from framefuse.runtime.flex import FlexAttention


class Operand(NamedTuple):
    """A tensor, and the axis that runs along each of its dimensions.

    One that is shorter than its axis is shared by groups of neighbours, or broadcast.
    """

    value: Value
    axes: tuple[ir.Axis, ...]

    @property
    def position(self) -> Position:
        def place(axis: ir.Axis, length: Size) -> Size:
            if length == 1:
                return 0
            return axis.index if length == axis.extent else axis.index // (axis.extent // length)

        return tuple(map(place, self.axes, self.value.type.shape))


@attrs.frozen(eq=False)
class Problem:
    """group: the user's calls. Its outputs are `result`, then `lse` and `peak` if there are those.
    operands: the queries, keys and values.
    """

    group: Group
    elements: Elements
    template: Template
    operands: tuple[Operand, Operand, Operand]
    result: Operand
    lse: Value | None = None
    peak: Value | None = None


def flex_key(node: Node) -> Hashable:
    """Equal for calls that do the same, as those of a model's layers do."""
    flex = _flex_of(node)
    *calls, end = flex.modification.nodes
    given = node.args, flex.modification.inputs, flex.scale, flex.wanted, end.args
    return Group([Node(ops.CALL, given), *calls], [*node.results]).key()


def flex_problem(node: Node, library: str) -> Problem:
    flex, (query, key, value, *_) = _flex_of(node), node.args
    *calls, end = flex.modification.nodes
    batch, heads, rows, depth = map(axis_of, query.type.shape)
    keys, columns = map(axis_of, value.type.shape[2:])
    operands = (
        Operand(query, (batch, heads, rows, depth)),
        Operand(key, (batch, heads, keys, depth)),
        Operand(value, (batch, heads, keys, columns)),
    )
    elements = Elements(calls, library, keys)
    terms, loads = elements.terms, [elements.load(x.value, x.position) for x in operands]
    scores = sum_of_products(terms, loads[0], loads[1], depth)
    scores.symbols |= {rows.index, keys.index}  # even if there is only one of them
    scale, lowest = (terms.constant(scores.dtype.type(n)) for n in (flex.scale, -math.inf))
    point = [terms.compute(ops.OPS["multiply"], (scores, scale), scores.dtype)]
    point += [terms.index(axis.index) for axis in (batch, heads, rows, keys)]
    for given, term in zip(flex.modification.inputs, point):
        elements.given[given] = lambda position, term=term: term  # type: ignore[misc]
    changed, kept = end.args
    logits = terms.cast(elements.at(changed), scores.dtype)
    if kept is not None:
        is_kept = elements.at(kept)
        if not (isinstance(is_kept, ir.Constant) and is_kept.value):
            logits = terms.compute(ops.WHERE, (is_kept, logits, lowest), scores.dtype)
    template = Template(
        terms,
        (batch, heads),
        *(rows, keys, depth, columns),
        loads,
        scores=scores,
        logits=logits,
        is_safe=True,
        guesses=False,
    )
    results = iter(node.results)
    result = Operand(next(results), (batch, heads, rows, columns))
    extras = [next(results) if is_wanted else None for is_wanted in flex.wanted]
    return Problem(Group([node], [*node.results]), elements, template, operands, result, *extras)


def _flex_of(node: Node) -> FlexAttention:
    assert node.call is not None and isinstance(node.call.target, FlexAttention)
    return node.call.target
