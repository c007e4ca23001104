"""A record as text for a terminal."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Iterator

from framefuse._explain.record import CompiledGraph, Record, Subject, Timing, lines_of, source_line
from framefuse._messages import Note
from framefuse.backends.plan.kernel import Kernel, Loop
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops
from framefuse.graph.ir import Node
from framefuse.graph.printer import Printer, callable_name
from framefuse.runtime.config import config

_MOST_ITEMS = 20


def summary(record: Record) -> str:
    lines = [headline(record), *remark_on_nothing(record)]
    for heading, notes in messages(record).items():
        lines += _section(heading, (note.text for note in notes), "")
    lines += _section("Time", map(_timing, record.slowest()), "")
    for number, compiled in enumerate(record.graphs, 1):
        lines += ["", f"Graph {number}: {title(compiled)}"]
        lines += _section("Kernels", map(_step, compiled.kernels))
        lines += _section("Calls back to Python", map(_call, compiled.calls))
        lines += _section("Remarks", (note.text for note in compiled.remarks))
        lines += _section("Guards", _guards(compiled))
    return shortened("\n".join(lines), record)


def headline(record: Record) -> str:
    return _counted(
        graph=len(record.graphs),
        graph_break=len(record.breaks),
        kernel=sum(len(compiled.kernels) for compiled in record.graphs),
        library_call=sum(len(compiled.library_calls) for compiled in record.graphs),
    )


def messages(record: Record) -> dict[str, list[Note]]:
    return {
        "Graph breaks": record.breaks,
        "Recompiles": record.recompiles,
        "Faster in the interpreter": record.left_plain,
    }


def remark_on_nothing(record: Record) -> list[str]:
    if record.graphs or record.breaks or record.left_plain:
        return []
    if config.disable:
        return ["Nothing is compiled while config.disable, or FRAMEFUSE_DISABLE, is on."]
    return [
        "Nothing was compiled. Generators, coroutines, disabled functions, and all code under a "
        "debugger or a coverage tool run as plain Python."
    ]


def title(compiled: CompiledGraph) -> str:
    loops = sum(node.op is ops.LOOP for node in compiled.graph.nodes)
    return f"{compiled.graph.name} ({_counted(operation=len(compiled.operations), loop=loops)})"


def label(step: Node) -> str:
    if step.op is KERNEL:
        extents = _extents(step.kwargs["kernel"])
        return f"kernel over {' x '.join(extents)}" if extents else "kernel"
    if step.call is not None:
        return callable_name(step.call.target)
    return "native loop" if step.op is ops.LOOP else "matrix product (BLAS)"


def _extents(loop: Kernel | Loop) -> list[str]:
    """Its own, and those of the deepest nest of loops in it."""
    inner = (_extents(statement) for statement in loop.body if isinstance(statement, Loop))
    return [Printer().size(axis.extent) for axis in loop.axes] + max(inner, key=len, default=[])


def duration(timing: Timing) -> str:
    runs = f" in {timing.runs:,} runs" if timing.runs > 1 else ""
    return f"{timing.seconds * 1e3:,.3f} ms{runs}"


def places(step: Node) -> str:
    by_file: dict[str, list[int]] = {}
    for location in lines_of(step):
        by_file.setdefault(location.filename, []).append(location.line)
    return " ".join(f"{file}:{','.join(map(str, sorted(ns)))}" for file, ns in by_file.items())


def shortened(text: str, record: Record) -> str:
    """The text, with the user's files named without their folders where that is clear."""
    names = {filename: os.path.basename(filename) for filename in record.tiers()}
    if len(set(names.values())) == len(names):
        for filename, name in names.items():
            text = text.replace(f"{filename}:", f"{name}:")
    return text


def _counted(**counts: int) -> str:
    return ", ".join(f"{n} {noun.replace('_', ' ')}{'s' * (n != 1)}" for noun, n in counts.items())


def _section(heading: str, items: Iterable[str], indent: str = "  ") -> Iterator[str]:
    if found := list(items):
        yield f"{indent}{heading}" if indent else f"\n{heading}"
        for item in found[:_MOST_ITEMS]:
            yield textwrap.indent(item, indent + "  ")
        if len(found) > _MOST_ITEMS:
            yield f"{indent}  and {len(found) - _MOST_ITEMS} more"


def _guards(compiled: CompiledGraph) -> Iterator[str]:
    for subject in Subject.ARRAY, Subject.VALUE:
        yield from (guard for guard, about in compiled.guards.items() if about is subject)
    if Subject.CODE in compiled.guards.values():
        yield "the functions, classes and modules that it uses are the same"


def _step(node: Node) -> str:
    lines = (f"  {at.filename}:{at.line}  {source_line(at)}" for at in lines_of(node))
    return "\n".join([label(node), *lines])


def _call(node: Node) -> str:
    return f"{places(node)}  {label(node)}"


def _timing(timing: Timing) -> str:
    return f"{duration(timing):>24}  {places(timing.node)}  {label(timing.node)}"
