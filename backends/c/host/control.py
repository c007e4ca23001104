"""Blocks, branches and jumps, and the passing of values along them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from framefuse.backends.c.host import choices
from framefuse.backends.c.host.boundary import identity
from framefuse.backends.c.host.writer import Variable, Writer, c_type
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ArrayType, ObjectType, ScalarType


@attrs.frozen
class Landing:
    """Variables that jumps assign: those of some values, and of the symbols that these bind.

    They come into scope only at the landing, since code on the way may bind the same symbols.
    """

    values: Sequence[Value]
    variables: Mapping[Any, Variable]
    label: str = ""


def declare(out: Writer, values: Sequence[Value]) -> Landing:
    outer, out.scope = out.scope, out.scope.new_child()
    for value in values:
        if not isinstance(value.type, ScalarType):
            out.define_cell(value)
        if not isinstance(value.type, ObjectType):
            out.define(value)
        for size in value.sizes():
            out.bind(size)
    variables, out.scope = out.scope.maps[0], outer
    return Landing(values, variables)


def transfer(
    out: Writer, arguments: Sequence[Any], landing: Landing, dying: frozenset[Value]
) -> None:
    """Assign all at once, and let go of `dying`; the reference of one that is passed moves."""
    sources: dict[Variable, str] = {}
    for argument, value in zip(arguments, landing.values, strict=True):
        if isinstance(value.type, ScalarType):
            unread = f"({c_type(value)}){{0}}"
            sources[landing.variables[value]] = unread if argument is None else out.scalar(argument)
            continue
        cell = "0" if argument is None else identity(out, argument)
        moves = argument is None or argument in dying
        sources[landing.variables["cell", value]] = cell if moves else f"ff_retain({cell})"
        dying -= {argument}
        if isinstance(value.type, ArrayType):
            sources[landing.variables[value]] = "0" if argument is None else out.name(argument)
            for axis, size in enumerate(value.sizes()):
                if size in landing.variables:
                    found = "0" if argument is None else out.size(argument.sizes()[axis])
                    sources.setdefault(landing.variables[size], found)
    changes = {target: text for target, text in sources.items() if text != target.name}
    if len(changes) > 1 or dying:
        changes = {
            target: out.local("t", target.c_type, text).name for target, text in changes.items()
        }
    out.release(dying)
    for target, text in changes.items():
        out.line(f"{target.name} = {text};")


def write_jump(out: Writer, node: Node) -> None:
    lifetimes, landing = out.program.lifetimes, out.scope[node.label]
    transfer(out, node.args, landing, lifetimes.before[node] - lifetimes.at_label[node.label])
    out.line(f"goto {landing.label};")


def write_if(out: Writer, node: Node) -> None:
    assert node.region is not None
    with out.block(f"if ({'' if node.kwargs['expected'] else '!'}{out.scalar(node.args[0])})"):
        out.region(node.region, out.program.lifetimes.before[node])


def write_block(out: Writer, node: Node) -> None:
    assert node.region is not None
    if choices.is_choice(out, node):
        choices.write_choice(out, node)
        return
    landing = attrs.evolve(declare(out, node.results), label=out.program.fresh("after"))
    with out.block():
        out.scope[node.label] = landing
        out.region(node.region, out.program.lifetimes.before[node])
    out.line(f"{landing.label}:;")
    out.scope.update(landing.variables)
