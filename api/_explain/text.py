"""An explanation as text for a terminal."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Iterator

from framefuse._explain.report import CompiledGraph, Explanation, fused_lines, source_line
from framefuse.graph import ops
from framefuse.graph.ir import Location, Node
from framefuse.graph.printer import Printer, callable_name

_MOST_ITEMS = 20


def summary(report: Explanation) -> str:
    lines = [headline(report)]
    lines += _section("Graph breaks", (note.text for note in report.breaks), "")
    lines += _section("Recompiles", (note.text for note in report.recompiles), "")
    for number, compiled in enumerate(report.graphs, 1):
        lines += ["", f"Graph {number}: {title(compiled)}"]
        lines += _section("Kernels", map(_kernel, compiled.kernels))
        lines += _section("Calls back to Python", map(_call, compiled.calls))
        lines += _section("Remarks", (note.text for note in compiled.remarks))
        lines += _section("Guards", compiled.guards)
    return shortened("\n".join(lines), report)


def headline(report: Explanation) -> str:
    return _counted(
        graph=len(report.graphs),
        graph_break=len(report.breaks),
        kernel=sum(len(compiled.kernels) for compiled in report.graphs),
        library_call=sum(len(compiled.library_calls) for compiled in report.graphs),
    )


def title(compiled: CompiledGraph) -> str:
    loops = sum(node.op is ops.LOOP for node in compiled.graph.nodes)
    return f"{compiled.graph.name} ({_counted(operation=len(compiled.operations), loop=loops)})"


def extents(kernel: Node) -> str:
    axes = kernel.kwargs["kernel"].axes
    return " x ".join(Printer().size(axis.extent) for axis in axes) or "a whole array"


def place(location: Location | None) -> str:
    return "" if location is None else f"{location.filename}:{location.line}"


def shortened(text: str, report: Explanation) -> str:
    """The text, with the user's files named without their folders where that is clear."""
    names = {filename: os.path.basename(filename) for filename in report.tiers()}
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


def _kernel(node: Node) -> str:
    lines = (f"  {place(line)}  {source_line(line)}" for line in fused_lines(node))
    return "\n".join([f"over {extents(node)}", *lines])


def _call(node: Node) -> str:
    assert node.call is not None
    return f"{place(node.location)}  {callable_name(node.call.target)}"
