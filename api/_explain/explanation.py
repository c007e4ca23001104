"""What ``explain`` returns: the public view of a `Record`. docs/explain.rst lists its fields."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from framefuse._explain import page, text
from framefuse._explain.record import CompiledGraph, Record, lines_of
from framefuse._messages import Note
from framefuse.graph.ir import Graph, Location, Node


@attrs.frozen
class Step:
    """A kernel or a library call. `seconds` is None if it was not timed."""

    name: str
    locations: list[Location]
    seconds: float | None


@attrs.frozen
class GraphReport:
    graph: Graph
    guards: list[str]
    kernels: list[Step]
    library_calls: list[Step]
    remarks: list[Note]
    code: str


class Explanation:
    """Prints as a summary in a terminal, and shows as a page in Jupyter."""

    def __init__(self, record: Record, result: Any) -> None:
        self._record = record
        self.result = result
        self.graphs = [_report(compiled) for compiled in record.graphs]
        self.breaks, self.recompiles = record.breaks, record.recompiles

    def html(self) -> str:
        """A page that needs no other file: the source coloured by line, the graphs, the code."""
        return page.page(self._record)

    def _repr_html_(self) -> str:
        return page.fragment(self._record)

    def __repr__(self) -> str:
        return text.summary(self._record)


def _report(compiled: CompiledGraph) -> GraphReport:
    seconds = {node: timing.seconds for node, timing in compiled.timings.items()}

    def steps(nodes: Iterable[Node]) -> list[Step]:
        return [Step(text.label(node), lines_of(node), seconds.get(node)) for node in nodes]

    return GraphReport(
        compiled.graph,
        list(compiled.guards),
        steps(compiled.kernels),
        steps(compiled.library_calls),
        compiled.remarks,
        "\n".join(compiled.code),
    )
