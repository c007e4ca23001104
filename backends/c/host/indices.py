"""Checks on sizes. The two that guard an index become one comparison, which also wraps it."""

from __future__ import annotations

from framefuse.backends.c.host.boundary import fail_if
from framefuse.backends.c.host.writer import INDEX, Writer
from framefuse.graph import sizes
from framefuse.graph.ir import Node
from framefuse.graph.sizes import Condition


def write_check(out: Writer, node: Node) -> None:
    (condition,) = node.args
    if out.is_settled(node):
        return
    if not isinstance(condition, Condition):
        fail_if(out, node, f"!{out.scalar(condition)}")
        return
    index = out.program.guarded_indices.get(node)
    if index is None or (index not in out.scope and out.simplify(index) != index):
        fail_if(out, node, f"!({out.condition(condition)})")
    elif index not in out.scope:
        extent = out.size(index.right)
        position = out.local("i", INDEX, out.size(index.left))
        with out.block(f"if (FF_RARELY((uint64_t){position.name} >= {extent}))"):
            out.line(f"{position.name} += {extent};")
            fail_if(out, node, f"(uint64_t){position.name} >= {extent}")
        out.scope[index] = sizes.Symbol()
        out.scope[out.scope[index]] = position
