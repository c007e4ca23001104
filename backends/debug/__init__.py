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
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from framefuse.backends.debug.copies import copy_arrays
from framefuse.backends.debug.script import write_script
from framefuse.backends.debug.shrink import first_fault, shrink
from framefuse.backends.debug.tape import Tape
from framefuse.backends.debug.trial import Fault, Trial
from framefuse.backends.registry import get_backend, is_built_in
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
    inquiry = _Inquiry(graph, mode, options or {})

    def run(*inputs: Any) -> tuple[Any, ...]:
        trial = inquiry.trial(inputs)
        try:
            outputs = trial.tape.record(inputs)
        except Exception as error:
            if fault := trial.fault():
                raise inquiry.report(trial, fault) from fault.cause or error
            raise
        if fault := trial.fault():
            raise inquiry.report(trial, fault) from fault.cause
        return outputs

    return run


def reproduce_failure(
    backend: Any,
    graph: Graph,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> str | None:
    """Write a script in which `backend` fails as it has on this graph, and say how to run it."""
    inquiry = _Inquiry(graph, mode, {**(options or {}), "backend": backend})
    trial = inquiry.trial(example_inputs)
    fault = trial.fault()
    return inquiry.write(shrink(trial, fault)) if fault and fault.cause else None


class _Inquiry:
    """Into one backend's treatment of one graph."""

    def __init__(self, graph: Graph, mode: str | None, options: Mapping[str, Any]) -> None:
        self._graph, self._mode, self._options = graph, mode, dict(options)
        self._suspect = self._options.pop("backend", "auto")
        self._minify = self._options.pop("minify", True)
        self._folder = self._options.pop("repro_dir", None)
        given = {key: value for key, value in (("mode", mode), ("options", self._options)) if value}
        tape, backend = Tape(graph), functools.partial(get_backend(self._suspect), **given)
        self._whole = Trial(tape.playing, (), tape, backend)

    def trial(self, inputs: Sequence[Any]) -> Trial:
        return attrs.evolve(self._whole, inputs=copy_arrays(inputs))

    def report(self, trial: Trial, fault: Fault) -> BackendCompilerFailed:
        name = getattr(self._suspect, "__name__", self._suspect)
        lines = [f"backend {name!r} is at fault in {self._graph.name}: {fault.description}"]
        smallest = shrink(trial, fault) if self._minify else trial
        culprit = first_fault(smallest, fault)
        if smallest is not trial and (culprit is None or culprit.call is None):
            culprit = first_fault(trial, fault)  # shrinking has made its own loops and exits
        if culprit is not None:
            lines += _describe(self._graph, trial.tape.original(culprit))
        if self._minify:
            lines.append(self.write(smallest))
        return BackendCompilerFailed("\n".join(lines))

    def write(self, trial: Trial) -> str:
        # A name that this program registered would mean nothing to the script.
        suspect = self._suspect if is_built_in(self._suspect) else get_backend(self._suspect)
        options = {"backend": suspect, "minify": False, **self._options}
        graph, arguments = trial.tape.restore(trial.graph), {"mode": self._mode, "options": options}
        try:
            path = write_script(graph, trial.inputs, arguments, self._folder)
        except OSError as error:  # which must not hide the fault
            return f"No script could be written for it: {error}"
        return f"To reproduce it in {len(graph.nodes)} nodes: python {shlex.quote(path)}"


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
