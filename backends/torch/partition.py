"""Gathers the calls of a graph into groups.

A call with an expansion waits until something needs its result, or could tell that it has not run.
The waiting calls are then cut into groups, and each is replaced by one call if that is worthwhile.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.torch.groups import (
    Group,
    escaping_values,
    expansion_of,
    is_recorded,
    is_size_query,
    is_tensor,
    is_view,
    needs_gradient,
)
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Call, Graph, Node, Region, Value
from framefuse.graph.liveness import uses
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import INT, ArrayType

# Takes a group and those of its inputs that may overlap. Gives a function of the values of its
# symbols and of its inputs, which returns a tuple of its outputs; or None to leave it to torch.
Fuse = Callable[[Group, frozenset[Value]], Callable[..., Any] | None]

_MOST_WAITING = 96  # calls; larger kernels take longer to compile than they save


def partition(graph: Graph, fuse: Fuse) -> Graph:
    """A copy of the graph with calls of fused groups in it. It has the same values and labels."""
    facts = _Facts(graph)
    body = _Partitioner(facts, fuse, {}).region(graph.body)
    return Graph(body, graph.name, graph.overlapping)


class _Facts:
    """What is known of the whole graph."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        self.aliases = Aliases(graph)
        self.users: dict[Value, set[Node]] = defaultdict(set)
        self.binders: dict[Symbol, Value] = {}
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._has_loop = any(node.op is ops.LOOP for node in nodes)
        self._last_write = {value: node for node in nodes for value in node.writes}
        self._bind(graph.inputs)
        for node in nodes:
            self._bind((*node.results, *(node.region.params if node.region else ())))
            for value in uses(node):
                self.users[value].add(node)
        self.escaping = escaping_values(nodes)

    def _bind(self, values: Sequence[Value]) -> None:
        for value in values:
            for size in value.sizes():
                if isinstance(size, Symbol):
                    self.binders.setdefault(size, value)

    def is_written_after(self, value: Value, reader: Node) -> bool:
        return any(
            (self._has_loop or self._positions[node] >= self._positions[reader])
            and self.aliases.may_alias(value, written)
            for written, node in self._last_write.items()
        )


class _Partitioner:
    """Rewrites one region. `measured` holds the ints that are in scope for symbols."""

    def __init__(self, facts: _Facts, fuse: Fuse, measured: dict[Symbol, Value]) -> None:
        self._facts, self._fuse, self._measured = facts, fuse, dict(measured)
        self._nodes: list[Node] = []
        self._waiting: list[Node] = []
        self._unmade: set[Value] = set()

    def region(self, region: Region) -> Region:
        for node in region.nodes:
            is_waited_for = not self._unmade.isdisjoint(uses(node))
            if is_waited_for and is_size_query(node):
                self._answer(node)
            elif _can_join(node, self._facts.aliases) and (is_waited_for or not is_view(node)):
                self._add(node)
            else:
                if is_waited_for or self._cannot_pass(node):
                    self._flush()
                if any(isinstance(arg, Symbol) for arg in node.args):  # as fused attention has
                    args = (self._measure(x) if isinstance(x, Symbol) else x for x in node.args)
                    node = attrs.evolve(node, args=tuple(args))
                inner = node.region and _Partitioner(self._facts, self._fuse, self._measured)
                self._nodes.append(attrs.evolve(node, region=inner and inner.region(node.region)))  # type: ignore[arg-type]
        return Region(region.params, self._nodes)

    def _cannot_pass(self, node: Node) -> bool:
        """Whether it could tell if it ran before the waiting calls."""
        if node.call is None or node.call.effect or node.writes:
            return True
        if is_view(node) and expansion_of(node) and not node.call.can_fail:
            return False
        if any(each.writes for each in self._waiting):
            return node.call.can_fail or any(isinstance(v.type, ArrayType) for v in uses(node))
        return node.call.can_fail and any(map(_can_fail, self._waiting))

    def _add(self, node: Node) -> None:
        # The user may ask for the gradient of a tensor that they hold, or put a hook on it.
        held = self._unmade.intersection(node.operands(), self._facts.escaping)
        conflicts = (
            (node.writes and (_can_fail(each) or is_recorded(each)))
            or (each.writes and (_can_fail(node) or is_recorded(node)))
            for each in self._waiting
        )
        if any(map(needs_gradient, held)) or any(conflicts) or len(self._waiting) >= _MOST_WAITING:
            self._flush()
        self._waiting.append(node)
        self._unmade.update(node.results)

    def _flush(self) -> None:
        waiting, self._waiting, self._unmade = self._waiting, [], set()
        for nodes in _connected(waiting, self._facts.aliases):
            for part in _by_sinks(nodes) if any(map(is_recorded, nodes)) else [nodes]:
                self._emit(part)

    def _emit(self, nodes: list[Node]) -> None:
        """A view that is needed elsewhere is made by torch, from the group's output."""
        facts, inside = self._facts, set(nodes)
        needed = {v for node in nodes for v in node.results if not facts.users[v] <= inside}
        views = []
        for node in filter(is_view, reversed(nodes)):
            if needed.intersection(node.results):
                views.append(node)
                needed.update(node.operands())
        outputs = [v for node in nodes if not is_view(node) for v in node.results if v in needed]
        group = Group(nodes, outputs)
        function = self._fuse(group, self._overlapping(group)) if self._is_safe(group) else None
        if function is None:
            self._nodes += nodes
            return
        paths = tuple((position,) for position in range(len(outputs)))
        call = Call(function, paths, writes=tuple(group.written))
        args = (*map(self._measure, group.symbols), *group.inputs)
        self._nodes.append(
            Node(ops.CALL, args, {}, (*outputs,), call=call, location=nodes[-1].location)
        )
        self._nodes += reversed(views)

    def _is_safe(self, group: Group) -> bool:
        """The backward pass reads the group's inputs, which torch's own might not need."""
        if not group.is_recorded:
            return bool(group.outputs or group.written)
        tensors = filter(is_tensor, group.inputs)
        return not any(self._facts.is_written_after(value, group.nodes[0]) for value in tensors)

    def _overlapping(self, group: Group) -> frozenset[Value]:
        may_alias = self._facts.aliases.may_alias
        pairs = ((a, b) for a in group.written for b in filter(is_tensor, group.inputs))
        return frozenset(v for a, b in pairs if a is not b and may_alias(a, b) for v in (a, b))

    def _measure(self, symbol: Symbol) -> Value:
        binder = self._facts.binders[symbol]
        if binder.type == INT:
            return binder
        if symbol not in self._measured:
            is_stride, axis = divmod(binder.sizes().index(symbol), binder.type.ndim)
            reader = _length if not is_stride else _stride
            self._measured[symbol] = Value(INT, symbol)
            self._append(reader, (binder, axis), self._measured[symbol])
        return self._measured[symbol]

    def _answer(self, query: Node) -> None:
        """A length of a tensor that is not made yet, from the symbols."""
        for result in query.results:

            def operand(leaf: Any) -> Any:
                return self._measure(leaf) if isinstance(leaf, Symbol) else leaf

            def combine(function: str, a: Any, b: Any) -> Value:
                return self._append(_ON_SIZES[function], (a, b), Value(INT))

            self._append(operator.index, (sizes.fold(result.size, operand, combine),), result)
        for value in query.operands():
            self._facts.users[value].discard(query)

    def _append(self, target: Any, args: tuple[Any, ...], result: Value) -> Value:
        call = Call(target, ((),), can_fail=False)
        self._nodes.append(Node(ops.CALL, args, {}, (result,), call=call))
        return result


_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "wrap": sizes.wrap,
}


def _length(array: Any, axis: int) -> int:
    return array.shape[axis]


def _stride(array: Any, axis: int) -> int:
    if isinstance(array, torch.Tensor):
        return array.stride(axis)
    return array.strides[axis] // array.itemsize


def _can_fail(node: Node) -> bool:
    return node.call is not None and node.call.can_fail


def _can_join(node: Node, aliases: Aliases) -> bool:
    for written in node.writes if expansion_of(node) else ():
        read = (value for value in node.operands() if value is not written and is_tensor(value))
        if any(aliases.may_alias(value, written) for value in read):
            return False  # torch refuses some overlaps, and has its own order for others
    made = (*node.results, *node.writes)
    is_handled = node.on_error is not None and _can_fail(node)
    return bool(expansion_of(node) and made) and all(map(is_tensor, made)) and not is_handled


def _connected(nodes: list[Node], aliases: Aliases) -> Iterator[list[Node]]:
    """The sets of calls that pass each other values, or share memory that one writes."""
    sets = {node: {node} for node in nodes}
    makers = {result: node for node in nodes for result in node.results}
    writes = [(value, node) for node in nodes for value in node.writes]
    for node in nodes:
        for value in filter(is_tensor, node.operands()):
            sharing = [writer for written, writer in writes if aliases.may_alias(value, written)]
            for other in filter(None, [makers.get(value), *sharing]):
                if sets[other] is not sets[node]:
                    merged = sets[other] | sets[node]
                    sets.update(dict.fromkeys(merged, merged))
    for members in {id(sets[node]): sets[node] for node in nodes}.values():
        yield [node for node in nodes if node in members]


def _by_sinks(nodes: list[Node]) -> list[list[Node]]:
    """Parts that each end in one call, so that `backward` may go through each of those in turn."""
    reached: dict[Node, frozenset[Node]] = {}
    for position, node in reversed(list(enumerate(nodes))):
        users = [n for n in nodes[position + 1 :] if set(node.results).intersection(n.operands())]
        reached[node] = frozenset().union(*map(reached.__getitem__, users)) or frozenset([node])
    parts = defaultdict(list)
    for node in nodes:
        parts[reached[node]].append(node)
    return [parts[sinks] for sinks in sorted(parts, key=len, reverse=True)]
