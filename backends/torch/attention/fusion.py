"""Replaces each `flex_attention`, and each written-out attention, by one call of kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import attrs
import torch

from framefuse.backends.torch.attention.chains import Finder, outcomes, product_of
from framefuse.backends.torch.attention.fused import FusedAttention
from framefuse.backends.torch.attention.problem import Problem, flex_key, flex_problem
from framefuse.backends.torch.attention.written import written_problem
from framefuse.backends.torch.groups import Group, is_tensor
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.graph import ops
from framefuse.graph.ir import Call, Graph, Node, Region, Value
from framefuse.graph.sizes import Symbol
from framefuse.runtime import stats
from framefuse.runtime.flex import FlexAttention
from framefuse.runtime.logs import log


class Fuser:
    """`libraries`: by device, whose arrays the kernels get."""

    def __init__(self, graph: Graph, libraries: dict[str, str]) -> None:
        self._name, self._libraries, self._finder = graph.name, libraries, Finder(graph)
        self._known: dict[Hashable, FusedAttention] = {}
        self._binders: dict[Symbol, Value] = {}
        made = (
            v for n in graph.nodes for v in (*n.results, *(n.region.params if n.region else ()))
        )
        for value in (*graph.inputs, *made):
            for size in value.sizes():
                if isinstance(size, Symbol):
                    self._binders.setdefault(size, value)

    def region(self, region: Region) -> Region:
        nodes = [
            attrs.evolve(node, region=self.region(node.region)) if node.region else node
            for node in region.nodes
        ]
        copy = Region(region.params, nodes)
        for node in [*nodes]:
            kind = node.results[0].type if node.results and is_tensor(node.results[0]) else None
            if node.call and kind and kind.device in self._libraries and node in copy.nodes:
                try:
                    self._fuse(copy, node, self._libraries[kind.device])
                except NoMatch as reason:
                    log("fusion", "%s: not fused as attention, as %s", node.location, reason)
        return copy

    def _fuse(self, region: Region, node: Node, library: str) -> None:
        assert node.call is not None
        if isinstance(node.call.target, FlexAttention):
            group = Group([node], [*node.results])
            self._replace(region, group, flex_key(node), lambda: flex_problem(node, library))
        elif product_of(node) and (chain := self._finder.chain(region, node)):
            if node.result.type.element is torch.float32 and _allows_tf32():
                raise NoMatch("torch's products are faster where they may use TF32")
            group = Group(self._finder.with_masks(region, chain), [*outcomes(chain[-1])])
            before = region.nodes[: region.nodes.index(node)]
            if group.is_recorded and any(self._finder.is_changed(v, before) for v in group.inputs):
                raise NoMatch("an operand is changed before the backward pass")
            self._replace(region, group, group.key(), lambda: written_problem(group, library))

    def _replace(
        self, region: Region, group: Group, key: Hashable, problem: Callable[[], Problem]
    ) -> None:
        last, users = group.nodes[-1], self._finder.users
        function = self._known.get(key)
        if function is None:
            library = self._libraries[group.device]
            function = FusedAttention(problem(), library, f"attention in {self._name}")
        hidden = {value for node in group.nodes for value in node.results}
        binders = [*map(self._binders.get, function.symbols)]
        if None in binders or not hidden.isdisjoint(binders):
            raise NoMatch("one of its lengths depends on the data")
        if key not in self._known:
            function.compile()
            self._known[key] = function
            stats.bump("kernels")
        call = Call(function, tuple((position,) for position in range(len(group.outputs))))
        args = (*function.symbols, *group.inputs)
        fused = attrs.evolve(last, op=ops.CALL, args=args, kwargs={}, call=call)
        fused.results = (*group.outputs,)
        for value in (*group.inputs, *(last.on_error.operands() if last.on_error else ())):
            users[value].add(fused)
        region.nodes[region.nodes.index(last)] = fused
        gone = {last}
        for node in reversed(group.nodes[:-1]):
            if all(users[value] <= gone or value in group.outputs for value in node.results):
                gone.add(node)
        for each in users.values():
            each -= gone
        region.nodes = [node for node in region.nodes if node not in gone]
        log("fusion", "%s: %d calls are fused as attention", last.location, len(group.nodes))


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
