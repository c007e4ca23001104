"""Finds the runs of `torch._foreach_*` calls in a graph, and tries a kernel in place of each.

Arithmetic on numbers may come between the calls, as Adam's bias corrections do. It is done first.
If it raises, nothing has been written yet, and the calls are made as they were.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.plan.rewriting import regions
from framefuse.backends.torch.attempts import attempt
from framefuse.backends.torch.foreach.formulas import ELEMENTS, Formula, formula_of, is_of_tensors
from framefuse.backends.torch.foreach.kernel import Kernel, Program
from framefuse.backends.torch.groups import packed
from framefuse.graph import ops
from framefuse.graph.aliases import ANYTHING, Aliases
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import Liveness
from framefuse.graph.types import ScalarType
from framefuse.runtime import logs, stats
from framefuse.runtime.tensors import PLAIN_CLASSES

DEVICES = ("cuda",)


def fuse_foreach(graph: Graph) -> None:
    formulas = {node: formula for node in graph.nodes if (formula := _formula(node))}
    if len(formulas) < 2:
        return
    live, aliases = Liveness(graph), Aliases(graph)
    for region in [*regions(graph)]:
        nodes: list[Node] = []
        for run in _runs(region.nodes, formulas):
            found = [formulas[node] for node in run if node in formulas]
            program = len(found) > 1 and Program(found, set(live.after[run[-1]]))
            if not program or not _are_apart(program, aliases, graph.overlapping):
                nodes += run
                continue
            made = (value for node in run if node not in formulas for value in node.results)
            kept = [value for value in made if value in live.after[run[-1]]]
            fused = _Fused(program, [node for node in run if node not in formulas], kept)
            nodes += attempt(fused, fused.inputs, fused.outputs, run)
            stats.bump("kernels")
            logs.log("fusion", "%s: %d calls on lists are fused", run[-1].location, len(found))
        region.nodes = nodes


def _formula(node: Node) -> Formula | None:
    """If each column is of dense tensors with one layout, and all are of one dtype and device."""
    formula = formula_of(node)
    if formula is None:
        return None
    first = formula.target[0].type
    if first.device not in DEVICES or first.element not in ELEMENTS:
        return None
    for column in zip(formula.target, *filter(is_of_tensors, formula.operands)):
        kinds = [value.type for value in column]
        if not all(type(size) is int for size in column[0].sizes()) or not _is_dense(kinds[0]):
            return None
        wanted = first.element, first.place, kinds[0].shape, kinds[0].strides
        if any((kind.element, kind.place, kind.shape, kind.strides) != wanted for kind in kinds):
            return None
        if any(kind.cls not in PLAIN_CLASSES for kind in kinds):
            return None
    return formula


def _is_dense(kind: Any) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(kind.shape, kind.strides, packed(kind).strides))


def _columns(formula: Formula) -> list[Any]:
    return [(v.type.element, v.type.place, v.type.shape, v.type.strides) for v in formula.target]


def _runs(nodes: Sequence[Node], formulas: dict[Node, Formula]) -> Iterator[Sequence[Node]]:
    """Each starts and ends with a formula, or is one other node."""
    start = 0
    while start < len(nodes):
        end = start + 1
        if nodes[start] in formulas:
            columns = _columns(formulas[nodes[start]])
            for position in range(end, len(nodes)):
                node = nodes[position]
                if node in formulas and _columns(formulas[node]) == columns:
                    end = position + 1
                elif not _is_arithmetic(node):
                    break
        yield nodes[start:end]
        start = end


def _is_arithmetic(node: Node) -> bool:
    """It makes numbers of numbers, or reads one from the host's memory."""
    if node.call is None or node.call.effect or node.writes or not node.results:
        return False
    reads_host = node.call.target is torch.Tensor.item and not node.args[0].type.ndim
    reads_host = reads_host and node.args[0].type.device == "cpu"
    values = node.results if reads_host else (*node.operands(), *node.results)
    return all(isinstance(value.type, ScalarType) for value in values)


def _are_apart(program: Program, aliases: Aliases, overlapping: frozenset[Value]) -> bool:
    """Whether each tensor that is written appears once, and shares no memory with another."""
    targets = {formula.target for formula in program.formulas}
    taken: set[Value] = set()
    for row in [*targets, *(row for row in program.read if row not in targets)]:
        for roots in map(aliases.roots, row):
            if ANYTHING in roots or roots & taken or (row in targets and roots & overlapping):
                return False
            taken |= roots if row in targets else set()
    return True


class _Fused:
    """A function of `inputs` that returns `outputs`, or None if it has done nothing."""

    def __init__(self, program: Program, arithmetic: Sequence[Node], kept: list[Value]) -> None:
        leaving = Node(ops.EXIT, (program.read, program.numbers, kept), {"index": 0})
        nodes = [*(attrs.evolve(node, on_error=None) for node in arithmetic), leaving]
        made = {value for node in nodes for value in node.results}
        used = dict.fromkeys(value for node in nodes for value in node.operands())
        self.inputs = [value for value in used if value not in made]
        self.outputs = [*kept, *(value for row in program.made for value in row)]
        self._arrange = Graph(Region(tuple(self.inputs), nodes)).replay
        self._kernel = Kernel(program)

    def __call__(self, *inputs: Any) -> list[Any] | None:
        try:
            _, rows, numbers, kept = self._arrange(*inputs)
        except Exception:
            return None
        made = self._kernel(rows, numbers)
        return None if made is None else [*kept, *(tensor for row in made for tensor in row)]
