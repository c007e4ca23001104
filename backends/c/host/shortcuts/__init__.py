"""Calls that generated code makes without Python where it can.

A shortcut opens a block under the conditions that it needs, and computes the results there. If they
do not hold, Python makes the call, so errors and unusual arguments need no code here.
"""

from __future__ import annotations

from framefuse.backends.c.host import boundary, control
from framefuse.backends.c.host.shortcuts import draws, lists, routines, stores
from framefuse.backends.c.host.writer import Writer
from framefuse.graph.ir import Node


def write_call(out: Writer, node: Node) -> None:
    if out.mode.in_loop and stores.can_wait(node):
        stores.write_store(out, node)
        return
    found = (module.find(out, node) for module in (lists, draws, routines))
    shortcut = next(filter(None, found), None)
    if shortcut is None:
        boundary.write_call(out, node)
        return
    landing, label = control.declare(out, node.results), out.program.fresh("after")
    held = frozenset(value for value in node.results if value in out.program.lifetimes.held)
    with out.block(), shortcut:
        control.transfer(out, node.results, landing, held)
        out.line(f"goto {label};")
    with out.block():
        boundary.write_call(out, node)
        control.transfer(out, node.results, landing, held)
    out.line(f"{label}:;")
    out.scope.update(landing.variables)
