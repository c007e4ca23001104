"""Rewrites the scalar code of a planned graph, before it is written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from framefuse.backends.c.host import branches, counters, cursors, unions, wraparound
from framefuse.backends.plan.rewriting import regions
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.types import ScalarType

_SINGLE = ScalarType(np.float32)


def simplify(planned: Graph, traced: Graph) -> None:
    _drop_checks(counters.cannot_overflow(planned))
    if needless := cursors.cannot_fail(planned):
        for region in regions(planned):
            region.nodes = [node for node in region.nodes if node not in needless]
    # A checkpoint that goes with its last check no longer needs its values in full.
    while wrapping := wraparound.may_wrap(planned, traced, users := find_users(planned)):
        _drop_checks(wrapping)
    wraparound.fuse_modular_products(planned, traced, users)
    _narrow_roots(planned, users)
    for region in regions(planned):
        _forward_stores(region)
    if any(node.op is ops.IF for node in planned.body.walk()):
        unions.share_variables(planned)
        branches.straighten(planned)


def _drop_checks(nodes: set[Node]) -> None:
    for node in nodes:
        node.op, node.on_error = wraparound.UNCHECKED[node.op], None


def _forward_stores(region: Region) -> None:
    """An element that has just been stored is not loaded, so one float check can serve both."""
    last: Node | None = None
    for node in region.nodes:
        if node.op is ops.STORE:
            last = node
        elif node.op is ops.LOAD and last is not None and last.args[0] is node.args[0]:
            stored, is_same = last.args[1], (*last.kwargs["index"],) == (*node.kwargs["index"],)
            if is_same and isinstance(stored, Value) and stored.type == node.result.type:
                node.op, node.args, node.kwargs = ops.CAST, (stored,), {}
        elif node.op.kind not in (ops.Kind.ELEMENTWISE, ops.Kind.SCALAR, ops.Kind.VIEW):
            last = None


def _narrow_roots(graph: Graph, users: Mapping[Value, Sequence[Node]]) -> None:
    """`math.sqrt` of a float32, rounded to float32, is the root in single precision."""
    casts = {node.result: node for node in graph.nodes if node.op is ops.CAST}

    def sole_cast(value: Value) -> Node | None:
        found = users.get(value, ())
        return found[0] if len(found) == 1 and found[0].op is ops.CAST else None

    for root in (node for node in graph.nodes if node.kwargs.get("function") == "sqrt"):
        source, chain = root.args[0], [root]
        while source in casts and source.type.dtype == np.float64:
            source = casts[source].args[0]
        while chain[-1].result.type.dtype == np.float64 and (cast := sole_cast(chain[-1].result)):
            chain.append(cast)
        if getattr(source, "type", None) == chain[-1].result.type == _SINGLE:
            for node in chain[:-1]:
                node.args, node.results = (source,), (source := Value(_SINGLE),)
            chain[-1].args = (source,)


def find_users(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that read each value, checkpoints included."""
    users = defaultdict(list)
    for node in graph.body.walk():
        for user in filter(None, (node, node.on_error)):
            for value in user.operands():
                users[value].append(user)
    return users
