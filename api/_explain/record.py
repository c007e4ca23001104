"""What the compiler did during a call, gathered from what it logs."""

from __future__ import annotations

import contextlib
import enum
import linecache
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import attrs

from framefuse._messages import GuardList, Note, users_line
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.plan.printer import Listing
from framefuse.graph.ir import Graph, Location, Node, Region
from framefuse.runtime import logs
from framefuse.runtime.config import config
from framefuse.runtime.guards import Guard, HasType, IsArray, IsObject
from framefuse.runtime.sources import ClassAttribute


class Tier(enum.IntEnum):
    """How a line runs. A line with several takes the slowest."""

    NATIVE = enum.auto()
    LIBRARY_CALL = enum.auto()
    INTERPRETED = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Subject(enum.IntEnum):
    """Of a guard, in the order of interest to a reader."""

    ARRAY = enum.auto()
    VALUE = enum.auto()
    CODE = enum.auto()


@attrs.frozen
class Timing:
    """The time that a kernel, a call or a loop has taken. A loop's leaves out the steps in it."""

    node: Node
    seconds: float
    runs: int


@attrs.define
class CompiledGraph:
    """A traced graph, and what the backend made of it.

    plans: the graph after fusion, if the backend plans one; for tensors, each fused group's.
    grouped: for tensors, the graph with one call in place of each fused group.
    guards: the text of each, with what it is about.
    remarks: what kept it slower.
    """

    graph: Graph
    plans: list[Graph] = attrs.Factory(list)
    grouped: Graph | None = None
    guards: dict[str, Subject] = attrs.Factory(dict)
    remarks: list[Note] = attrs.Factory(list)
    code: list[str] = attrs.Factory(list)
    stopwatches: list[Callable[[], Mapping[Node, tuple[float, int]]]] = attrs.Factory(list)

    @property
    def as_run(self) -> Graph:
        return self.grouped or next(iter(self.plans), self.graph)

    @property
    def timings(self) -> dict[Node, Timing]:
        readings = (item for read in self.stopwatches for item in read().items())
        return {node: Timing(node, *totals) for node, totals in readings}

    @property
    def operations(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.call is not None]

    @property
    def kernels(self) -> list[Node]:
        return [node for plan in self.plans for node in plan.nodes if node.op is KERNEL]

    @property
    def calls(self) -> list[Node]:
        """What goes back to Python: library calls and effects."""
        own = {id(node.call.target) for node in self.graph.nodes if node.call}
        return [
            node
            for node in self.as_run.nodes
            if node.call is not None and (self.grouped is None or id(node.call.target) in own)
        ]

    @property
    def library_calls(self) -> list[Node]:
        return list(filter(is_library_call, self.calls))


@attrs.define
class Record:
    """breaks: with the frames given up. left_plain: functions that compiling would not speed up."""

    graphs: list[CompiledGraph] = attrs.Factory(list)
    breaks: list[Note] = attrs.Factory(list)
    recompiles: list[Note] = attrs.Factory(list)
    left_plain: list[Note] = attrs.Factory(list)
    _latest: dict[int, CompiledGraph] = attrs.field(factory=dict, init=False)  # by thread

    @contextlib.contextmanager
    def gathering(self, *, all_threads: bool = False) -> Iterator[None]:
        with config.patch(background=False), logs.listening(self._listen, all_threads=all_threads):
            yield

    def _listen(self, topic: str, message: Any, args: tuple[object, ...]) -> None:
        compiled = self._latest.get(thread := threading.get_ident())
        match topic, args:
            case "graph", (Graph() as graph,):
                self._latest[thread] = compiled = CompiledGraph(graph)
                self.graphs.append(compiled)
            case "graph", (Note() as note,):
                _add(self.left_plain, note)
            case "graph_breaks", _:
                _add(self.breaks, _note(message, args))
            case "recompiles", _:
                self.recompiles.append(_note(message, args))
            case _ if compiled is None:
                pass
            case "fusion", (Listing(graph=plan),):
                compiled.plans.append(plan)
            case "fusion", (Graph() as grouped,):
                compiled.grouped = attrs.evolve(grouped, body=_as_it_stands(grouped.body))
            case "fusion", _:
                _add(compiled.remarks, _note(message, args))
            case "guards", (GuardList(guards=guards),):
                compiled.guards = {str(guard): _subject(guard) for guard in guards}
            case "output_code", _:
                compiled.code.append(_note(message, args).text)
            case "timings", _:
                compiled.stopwatches.append(message)

    def slowest(self) -> list[Timing]:
        """The timed steps of all the graphs, the longest first."""
        timings = (timing for compiled in self.graphs for timing in compiled.timings.values())
        return sorted(timings, key=lambda timing: -timing.seconds)

    def tiers(self) -> dict[str, dict[int, Tier]]:
        """How each line runs, by file and line number."""
        found: dict[str, dict[int, Tier]] = {}

        def mark(location: Location | None, tier: Tier) -> None:
            if location is not None:
                location = users_line(location)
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
        for note in (*self.breaks, *self.left_plain):
            for line in note._lines:  # unless another version, or a caller, has compiled it
                assert note.location is not None
                found.setdefault(note.location.filename, {}).setdefault(line, Tier.INTERPRETED)
        return found


def _note(message: object, args: tuple[object, ...]) -> Note:
    if args and isinstance(args[0], Note):
        return args[0]
    location = next((arg for arg in args if isinstance(arg, Location)), None)
    return Note(str(message) % args if args else str(message), location)


def _as_it_stands(region: Region) -> Region:
    """A copy, since later passes put other calls in the place of the user's."""
    nodes = (attrs.evolve(n, region=n.region and _as_it_stands(n.region)) for n in region.nodes)
    return Region(region.params, list(nodes))


def _subject(guard: Guard) -> Subject:
    match guard:
        case IsArray():
            return Subject.ARRAY
        case IsObject(obj=obj) if callable(obj) or isinstance(obj, ModuleType | CodeType):
            return Subject.CODE
        case IsObject(source=ClassAttribute()):
            return Subject.CODE
        case HasType(cls=cls) if cls is FunctionType:
            return Subject.CODE
    return Subject.VALUE


def _add(notes: list[Note], note: Note) -> None:
    """Each version of a function meets the same break."""
    if note not in notes:
        notes.append(note)


def source_line(location: Location) -> str:
    return linecache.getline(location.filename, location.line).strip()


def lines_of(step: Node) -> list[Location]:
    """The user's lines that have a part in a step, each once."""
    places = step.kwargs["locations"] if step.op is KERNEL else [step.location]
    return list({(p.filename, p.line): p for p in map(users_line, filter(None, places))}.values())
