"""What the compiler did during a call, gathered from what it logs."""

from __future__ import annotations

import contextlib
import enum
import linecache
from collections.abc import Iterator
from typing import Any

import attrs

from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.plan.printer import Listing
from framefuse.graph.ir import Graph, Location, Node
from framefuse.runtime import logs
from framefuse.runtime.config import config


class Tier(enum.IntEnum):
    """How a line runs. A line with several takes the slowest."""

    NATIVE = enum.auto()
    LIBRARY_CALL = enum.auto()
    INTERPRETED = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@attrs.frozen
class Note:
    text: str
    location: Location | None

    def __str__(self) -> str:
        return self.text


@attrs.define
class CompiledGraph:
    """plan: the graph after fusion, if the backend plans one. remarks: what kept it slower."""

    graph: Graph
    plan: Graph | None = None
    guards: list[str] = attrs.Factory(list)
    remarks: list[Note] = attrs.Factory(list)
    code: list[str] = attrs.Factory(list)

    @property
    def operations(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.call is not None]

    @property
    def kernels(self) -> list[Node]:
        return [node for node in (self.plan or self.graph).nodes if node.op is KERNEL]

    @property
    def calls(self) -> list[Node]:
        """What goes back to Python: library calls and effects."""
        return [node for node in (self.plan or self.graph).nodes if node.call is not None]

    @property
    def library_calls(self) -> list[Node]:
        return list(filter(is_library_call, self.calls))


@attrs.define(repr=False)
class Explanation:
    """Prints as a summary in a terminal, and shows as a page in Jupyter.

    :ivar result: what the call returned.
    :ivar graphs: for each graph its `graph`, `guards`, `kernels`, `library_calls`, generated `code`
        and `remarks` on what was not fused or threaded.
    :ivar breaks: the graph breaks and the frames given up, each with `text` and `location`.
    :ivar recompiles: why further versions were compiled.
    """

    result: Any = None
    graphs: list[CompiledGraph] = attrs.Factory(list)
    breaks: list[Note] = attrs.Factory(list)
    recompiles: list[Note] = attrs.Factory(list)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        with config.patch(background=False), logs.listening(self._listen):
            yield

    def _listen(self, topic: str, message: object, args: tuple[object, ...]) -> None:
        subject = next((x for x in args if isinstance(x, Graph | Listing | Location)), None)
        if isinstance(subject, Graph):
            self.graphs.append(CompiledGraph(subject))
        elif isinstance(subject, Listing):
            self.graphs[-1].plan = subject.graph
        else:
            note = Note(str(message) % args if args else str(message), subject)
            if topic in ("graph_breaks", "recompiles"):
                (self.breaks if topic == "graph_breaks" else self.recompiles).append(note)
            elif self.graphs and topic == "guards":
                self.graphs[-1].guards += [line.strip() for line in note.text.splitlines()[1:]]
            elif self.graphs and topic == "output_code":
                self.graphs[-1].code.append(note.text)
            elif self.graphs and topic == "fusion" and note not in self.graphs[-1].remarks:
                self.graphs[-1].remarks.append(note)

    def tiers(self) -> dict[str, dict[int, Tier]]:
        """How each line runs, by file and line number."""
        found: dict[str, dict[int, Tier]] = {}

        def mark(location: Location | None, tier: Tier) -> None:
            if location is not None:
                lines = found.setdefault(location.filename, {})
                lines[location.line] = max(tier, lines.get(location.line, tier))
                mark(location.caller, Tier.NATIVE)

        for compiled in self.graphs:
            for node in compiled.graph.nodes:
                mark(node.location, Tier.NATIVE)
            for node in compiled.calls:
                mark(node.location, Tier.LIBRARY_CALL)
        for note in self.breaks:
            mark(note.location, Tier.INTERPRETED)
        return found

    def html(self) -> str:
        """A page that needs no other file: the source coloured by line, the graphs, the code."""
        from framefuse._explain.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from framefuse._explain.page import fragment

        return fragment(self)

    def __repr__(self) -> str:
        from framefuse._explain.text import summary

        return summary(self)


def source_line(location: Location) -> str:
    return linecache.getline(location.filename, location.line).strip()


def fused_lines(kernel: Node) -> list[Location]:
    """The user's lines that have a part in a kernel, each once."""
    places = kernel.kwargs["locations"]
    return list({(p.filename, p.line): p for p in places if p is not None}.values())
