"""Stores to attributes and dict entries in a loop. Only the last before Python runs is made."""

from __future__ import annotations

from framefuse.backends.c.host import boundary
from framefuse.backends.c.host.shortcuts.arguments import scalar_type
from framefuse.backends.c.host.writer import Writer
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ArrayType

_SETTERS = (dict.__setitem__, object.__setattr__, setattr)


def can_wait(node: Node) -> bool:
    assert node.call is not None
    if node.call.can_fail or not any(node.call.target is setter for setter in _SETTERS):
        return False
    target, key, value = node.args
    is_array = isinstance(value, Value) and isinstance(value.type, ArrayType)
    return isinstance(target, Value) and type(key) is str and bool(is_array or scalar_type(value))


def write_store(out: Writer, node: Node) -> None:
    assert node.call is not None
    target, key, value = node.args
    kind = scalar_type(value)
    described = value if kind is None else Value(kind)
    store = f"stores[{out.program.sites.defer(node.call.target, target, key, described)}]"
    cell = out.cell(target)
    opening = f"ff_engine->open_store(frame, &{store}, {cell})"
    out.line(f"if (FF_RARELY({store}.target != {cell}) && {opening}) return FF_FAILED;")
    if kind is None:
        out.line(f"ff_replace(frame, &{store}.value.cell, {boundary.identity(out, value)});")
        return
    for member, text in boundary.word_members(out, value).items():
        out.line(f"{store}.value.{member} = {text};")
