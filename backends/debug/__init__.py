"""The `debug` backend: prints each graph, and checks another backend against replay on every call.

The caller gets replay's results. On a difference, or if the other backend fails, the error names
the first node at fault and a script that reproduces it. Options, besides the other backend's own:

backend: the one to check, by name or as a callable (default: "auto").
minify: whether to shrink the graph and write that script (default: True).
repro_dir: where to write it (default: the folder for temporary files).
"""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from framefuse.backends.debug.copies import copy_arrays
from framefuse.backends.debug.script import write_script
from framefuse.backends.debug.shrink import first_fault, shrink
from framefuse.backends.debug.tape import Tape
from framefuse.backends.debug.trial import Fault, Trial
from framefuse.backends.registry import get_backend
from framefuse.graph.ir import Graph, Node
from framefuse.graph.printer import Printer
from framefuse.runtime.errors import BackendCompilerFailed


def compile_graph(
    graph: Graph,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    print(graph, file=sys.stderr)
    passed_on = dict(options or {})
    suspect = passed_on.pop("backend", "auto")
    minify, folder = passed_on.pop("minify", True), passed_on.pop("repro_dir", None)
    given = {name: value for name, value in (("mode", mode), ("options", passed_on)) if value}
    backend = functools.partial(suspect if callable(suspect) else get_backend(suspect), **given)
    tape = Tape(graph)
    checked = Trial(tape.playing, (), tape, backend)

    def report(trial: Trial, fault: Fault) -> BackendCompilerFailed:
        name = getattr(suspect, "__name__", suspect)
        lines = [f"backend {name!r} is at fault in {graph.name}: {fault.description}"]
        if culprit := first_fault(trial, fault):
            lines += _describe(graph, tape.original(culprit))
        if minify:
            smallest = shrink(trial, fault)
            arguments = {
                "mode": mode,
                "options": {"backend": suspect, "minify": False, **passed_on},
            }
            path = write_script(tape.restore(smallest.graph), smallest.inputs, arguments, folder)
            lines.append(f"To reproduce it in {len(smallest.graph.nodes)} nodes: python {path}")
        return BackendCompilerFailed("\n".join(lines))

    def run(*inputs: Any) -> tuple[Any, ...]:
        trial = attrs.evolve(checked, inputs=copy_arrays(inputs))
        try:
            outputs = tape.record(inputs)
        except Exception as error:
            if fault := trial.fault():
                raise report(trial, fault) from fault.cause or error
            raise
        if fault := trial.fault():
            raise report(trial, fault) from fault.cause
        return outputs

    return run


def _describe(graph: Graph, node: Node) -> list[str]:
    printer = Printer()
    for value in graph.inputs:  # so that values have the names that they were printed with
        printer.declaration(value)
    texts = {other: printer.node(other) for other in graph.nodes}
    lines = ["The first node that shows it:", f"    {texts[node]}"]
    if node.location is not None:
        source = linecache.getline(node.location.filename, node.location.line).strip()
        lines += [f"from {node.location}", *([f"    {source}"] if source else [])]
    return lines
