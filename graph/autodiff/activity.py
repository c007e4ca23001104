"""Which roots and scalars need an adjoint: those on a way from an input to an output."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from framefuse.graph import ops
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.program import Program, is_complex_part, is_random_stream
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ObjectType

FLAT = frozenset("floor ceil trunc rint floor_divide exponent".split())  # piecewise constant


def active_values(
    program: Program,
    outputs: Iterable[Value],
    constants: Collection[Value],
    changed: dict[Node, set[Value]],
) -> set[Value]:
    """Order is ignored, so an array is active throughout if it is at any time."""
    forward: dict[Value, list[Value]] = defaultdict(list)
    backward: dict[Value, list[Value]] = defaultdict(list)
    flows = (_flows(program, node, changed.get(node, ())) for node in program.position)
    for source, sink in itertools.chain(program.passed(), *flows):
        if _can_vary(source) and _can_vary(sink) and sink not in constants:
            source, sink = program.root(source), program.root(sink)
            forward[source].append(sink)
            backward[sink].append(source)
    varied = _reached(program.inputs, forward)
    for node in program.position:
        if node.op is ops.REINTERPRET and not is_complex_part(node):
            if program.root(node.result) in varied:
                raise NotDifferentiable("an array is viewed as another dtype", node.location)
    return varied & _reached(map(program.root, outputs), backward)


def _flows(program: Program, node: Node, changed: Iterable[Value]) -> Iterator[tuple[Any, Any]]:
    if node.op is ops.LOOP:  # a result has an adjoint if what is carried into it has
        yield from zip(node.results, program.receivers(node.label))
    elif node.op.kind not in (ops.Kind.CONTROL, ops.Kind.VIEW) and not is_flat(node):
        operands = node.operands()
        sinks = [*node.results, *changed]
        if node.call is not None and node.call.effect:
            sinks += [value for value in operands if isinstance(value.type, ObjectType)]
        yield from ((source, sink) for source in operands for sink in sinks)
        # What an object is given later, its other names hold too.
        holders = [value for value in node.aliases if isinstance(value.type, ObjectType)]
        objects = [value for value in node.results if isinstance(value.type, ObjectType)]
        yield from ((new, old) for new in objects for old in holders)


def is_flat(node: Node) -> bool:
    return node.op.name in FLAT or (node.op.name == "sign" and node.result.type.dtype.kind != "c")


def _can_vary(item: object) -> bool:
    if not isinstance(item, Value) or is_random_stream(item):
        return False
    return isinstance(item.type, ObjectType) or item.type.dtype.kind in "fc"


def _reached(start: Iterable[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    work = list(start)
    found = set(work)
    for value in work:
        fresh = set(edges.get(value, ())) - found
        found |= fresh
        work += fresh
    return found
