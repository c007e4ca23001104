"""Finds the stretches of a graph that one CUDA graph, and one node of autograd's, can stand for."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.torch.groups import (
    escaping_values,
    is_plain_on,
    is_size_query,
    is_tensor,
    is_view,
    needs_gradient,
)
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import ANYTHING, Aliases
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.liveness import Liveness
from framefuse.graph.types import ScalarType

FEWEST_CALLS = 6  # fewer are as quick one by one
MOST_BYTES_PER_CALL = 16 << 20  # of results; with more, the host keeps ahead of the device anyway

_MODE_SETTERS = (torch._C._set_grad_enabled, torch.set_autocast_enabled, torch.set_autocast_dtype)
_CACHE_KEEPING = (
    *(
        torch.is_autocast_cache_enabled,
        torch.set_autocast_cache_enabled,
        torch.clear_autocast_cache,
    ),
    *(torch.autocast_increment_nesting, torch.autocast_decrement_nesting),
)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)


class Role(enum.Enum):
    WORK = enum.auto()  # computes tensors or numbers from others
    VIEW = enum.auto()  # the same, and is made again after a replay if its result is needed
    MODE = enum.auto()  # sets one of torch's modes: rehearsed, and made again after a replay
    ASIDE = enum.auto()  # only keeps references, so it can wait until after a replay
    BARRIER = enum.auto()


@attrs.frozen(eq=False, slots=False)
class Stretch:
    """nodes: neighbours in one region.
    rehearsed: those that are not asides.
    repeated: those to run after a replay, which gives the `outputs`.
    """

    nodes: Sequence[Node]
    rehearsed: Sequence[Node]
    repeated: Sequence[Node]
    outputs: Sequence[Value]

    @functools.cached_property
    def inputs(self) -> list[Value]:
        """Tensors come first."""
        made = {result for node in self.rehearsed for result in node.results}
        used = dict.fromkeys(value for node in self.rehearsed for value in node.operands())
        return sorted(
            (value for value in used if value not in made), key=lambda v: not is_tensor(v)
        )

    @functools.cached_property
    def tensors(self) -> list[Value]:
        return [*filter(is_tensor, self.inputs)]

    @functools.cached_property
    def written(self) -> set[Value]:
        """The inputs that it changes, themselves or through views."""
        changed = {value for node in self.rehearsed for value in node.writes}
        for node in reversed(self.rehearsed):
            if changed.intersection(node.results):
                changed.update(node.aliases)
        return changed.intersection(self.inputs)

    @functools.cached_property
    def result_bytes(self) -> int:
        made = (v for node in self.rehearsed if not is_view(node) for v in node.results)
        return sum(
            sizes.estimate(v.type.size) * v.type.element.itemsize for v in made if is_tensor(v)
        )

    def __str__(self) -> str:
        places = [node.location for node in self.rehearsed if node.location]
        return f"{len(self.rehearsed)} calls from {places[0] if places else 'a graph'}"


class Cutter:
    """`roles` overrides what types suggest, with what rehearsals have shown."""

    def __init__(self, graph: Graph, place: torch.device, roles: dict[Node, Role]) -> None:
        self._graph, self._place, self._known = graph, place, roles
        self._live, self._aliases = Liveness(graph), Aliases(graph)
        self._escaping = escaping_values(graph.nodes)
        self._roles: dict[Node, Role] = {}

    def cut(self, nodes: Sequence[Node]) -> Iterator[Node | Stretch]:
        start = 0
        while start < len(nodes):
            run = self._longest_run(nodes, start)
            stretch = self._with_one_sink(run)
            if stretch is not None and self._is_worthwhile(stretch):
                yield stretch
            else:
                yield from stretch.nodes if stretch else nodes[start : start + 1]
            start += len(stretch.nodes) if stretch else 1

    def tied(self, stretch: Stretch) -> set[Value]:
        """The inputs that may share memory with one that is written, so no copy can stand in."""
        roots = {root for value in stretch.written for root in self._aliases.roots(value)}
        if roots & self._graph.overlapping:
            roots |= self._graph.overlapping
        if ANYTHING in roots:
            return set(stretch.tensors)
        roots |= {ANYTHING} if roots else set()
        return {value for value in stretch.tensors if roots & self._aliases.roots(value)}

    def _longest_run(self, nodes: Sequence[Node], start: int) -> Sequence[Node]:
        """It starts with a kernel, so that a view such as `x[step]` before that is an input."""
        late: set[Value] = set()  # known only after a replay
        held: set[Value] = set()  # the user may ask for its gradient, or put a hook on it
        end = start
        for position in range(start, len(nodes)):
            node = nodes[position]
            role = self._roles[node] = self._known.get(node) or _role(node, self._place)
            operands, computes = node.operands(), role is Role.WORK and _has_tensors(node)
            if role in (Role.WORK, Role.VIEW) and late.intersection(operands):
                can_wait = not _has_tensors(node) and node.on_error is None
                role = self._roles[node] = Role.ASIDE if can_wait else Role.BARRIER
            is_recorded = any(map(needs_gradient, (*node.results, *node.writes)))
            if role is Role.BARRIER or (position == start and not computes):
                break
            if role is Role.ASIDE:
                late.update(node.results)
            elif role is Role.VIEW:
                held.update(node.results if is_recorded and held.intersection(operands) else ())
            elif is_recorded and held.intersection(operands):
                break
            else:
                held.update(v for v in node.results if v in self._escaping and needs_gradient(v))
            end = position + 1 if computes else end
        return nodes[start:end]

    def _with_one_sink(self, run: Sequence[Node]) -> Stretch | None:
        """The longest start of the run in which one output depends on all that need gradients.

        Otherwise `backward` might go through each of two outputs in turn.
        """
        for end in range(len(run), 0, -1):
            if self._roles[run[end - 1]] is Role.WORK:
                stretch = self._stretch(run[:end])
                if _has_one_sink(stretch):
                    return stretch
        return None

    def _stretch(self, nodes: Sequence[Node]) -> Stretch:
        needed, repeated = set(self._live.after[nodes[-1]]), []
        for node in reversed(nodes):
            role = self._roles[node]
            if role is not Role.WORK and (
                role is not Role.VIEW or needed.intersection(node.results)
            ):
                repeated.append(node)
                for each in (node, *(node.region.walk() if node.region else ())):
                    needed.update(each.operands())
        rehearsed = [node for node in nodes if self._roles[node] is not Role.ASIDE]
        work = (node for node in nodes if self._roles[node] is Role.WORK)
        outputs = [value for node in work for value in node.results if value in needed]
        return Stretch(nodes, rehearsed, repeated[::-1], outputs)

    def _is_worthwhile(self, stretch: Stretch) -> bool:
        calls = sum(self._roles[n] is Role.WORK and _has_tensors(n) for n in stretch.nodes)
        return calls >= FEWEST_CALLS and stretch.result_bytes <= calls * MOST_BYTES_PER_CALL


def _has_tensors(node: Node) -> bool:
    return any(map(is_tensor, (*node.results, *node.writes)))


def _has_one_sink(stretch: Stretch) -> bool:
    outputs = [*filter(needs_gradient, stretch.outputs)]
    if len(outputs) < 2:
        return True
    ancestors: dict[Value, int] = {}  # a bit for each call
    bases: dict[Value, set[Value]] = {}
    for position, node in enumerate(stretch.rehearsed):
        bits = 1 << position
        for value in filter(needs_gradient, node.operands()):
            for each in bases.get(value, (value,)):
                bits |= ancestors.get(each, 0)
        for result in node.results:
            bases[result] = {result}.union(*(bases.get(value, {value}) for value in node.aliases))
            ancestors[result] = bits
        for value in node.writes:
            for each in bases.get(value, (value,)):
                ancestors[each] = bits
    found = [ancestors[value] for value in outputs]
    return functools.reduce(int.__or__, found) in found


def _role(node: Node, place: torch.device) -> Role:
    if node.call is None:
        return Role.ASIDE if _only_keeps_cache(node) else Role.BARRIER
    call, values = node.call, [*node.operands(), *node.results]
    if _is_among(call.target, _MODE_SETTERS) and not values:
        return Role.MODE
    if _is_among(call.target, _CACHE_KEEPING):
        return Role.ASIDE
    is_ours = str(getattr(call.target, "__module__", "")).startswith("framefuse.backends.torch")
    if not all(isinstance(v.type, ScalarType) or is_plain_on(v, place) for v in values) or (
        call.effect and not _has_tensors(node)
    ):
        is_inert = not (call.can_fail or call.writes or is_ours or is_library_call(node))
        return Role.ASIDE if is_inert and not any(map(is_tensor, node.results)) else Role.BARRIER
    if not _has_tensors(node):
        reads_values = any(map(is_tensor, values)) and not (is_ours or is_size_query(node))
        return Role.BARRIER if reads_values else Role.WORK
    if isinstance(call.target, _OPERATORS) and not str(call.target).startswith("aten."):
        return Role.BARRIER
    if not (is_ours or is_library_call(node)):
        return Role.BARRIER
    return Role.VIEW if is_view(node) and not call.effect else Role.WORK


def _is_among(target: Any, targets: Sequence[Any]) -> bool:
    return any(target is each for each in targets)


def _only_keeps_cache(node: Node) -> bool:
    """As the test does with which `autocast` ends."""
    if node.op is not ops.BLOCK or node.results or node.region is None:
        return False
    return all(
        each.op is ops.IF
        or (each.op is ops.JUMP and each.label is node.label)
        or (each.call is not None and _is_among(each.call.target, _CACHE_KEEPING))
        for each in node.region.walk()
    )
