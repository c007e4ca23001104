"""Copies forward code, so that the backward code can run it again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Label, Node, Region, Value, map_leaves
from framefuse.graph.sizes import Condition, Expr, Size, Symbol
from framefuse.graph.types import ArrayType


class Copier:
    """The code may bind no symbols but the counters of loops. Checks on sizes are left out, since
    they passed the first time.

    values, symbols: what stands for each of the original's. Others stand for themselves.
    """

    def __init__(self, values: dict[Value, Value]) -> None:
        self.values = values
        self.symbols: dict[Symbol, Size] = {}
        self.labels: dict[Label | None, Label] = {}

    def nodes(self, nodes: Iterable[Node]) -> list[Node]:
        return [self._node(node) for node in nodes if not _checks_sizes(node)]

    def _node(self, node: Node) -> Node:
        args, kwargs = self._translated((node.args, node.kwargs))
        copy = attrs.evolve(node, args=args, kwargs=kwargs, on_error=None)
        if node.region is not None:
            if node.label is not None:
                self.labels[node.label] = Label()
            copy.region = self._region(node.region, is_loop=node.op is ops.LOOP)
        if node.call is not None:
            expansion = node.call.expansion and self.nodes(node.call.expansion)
            writes, aliases = self._translated((node.call.writes, node.call.aliases))
            copy.call = attrs.evolve(node.call, expansion=expansion, writes=writes, aliases=aliases)
        copy.label, copy.results = self.labels.get(node.label), self.defined(node.results)
        return copy

    def _region(self, region: Region, *, is_loop: bool) -> Region:
        if is_loop:
            counter = region.params[0].size
            lower, upper = self._translated((counter.lower, counter.upper))
            self.symbols[counter] = Symbol(lower=lower, upper=upper)
        return Region(self.defined(region.params), self.nodes(region.nodes))

    def defined(self, values: Sequence[Value]) -> tuple[Value, ...]:
        for value in values:
            if value not in self.values:  # a call and its expansion define the same results
                kind = value.type
                if isinstance(kind, ArrayType):
                    shape, strides = self._translated((kind.shape, kind.strides))
                    kind = attrs.evolve(kind, shape=shape, strides=strides)
                self.values[value] = Value(kind, self._translated(value.size))
        return tuple(self.values[value] for value in values)

    def _translated(self, structure: Any) -> Any:
        def translate(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self.values.get(leaf, leaf)
            return sizes.substitute(leaf, self.symbols) if isinstance(leaf, Expr) else leaf

        return map_leaves(translate, structure)


def _checks_sizes(node: Node) -> bool:
    return node.op is ops.CHECK and isinstance(node.args[0], Condition)
