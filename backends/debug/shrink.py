"""Finds the first node at fault in a graph, and a small graph that has the same fault."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

import attrs

from framefuse.backends.debug.copies import copy_arrays
from framefuse.backends.debug.trial import Fault, Trial
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import Liveness, uses
from framefuse.graph.verify import InvalidGraph, verify


def first_fault(trial: Trial, fault: Fault) -> Node | None:
    """A node such that the graph is right if it stops before it, and wrong if it stops after it.

    Where that is a loop or a branch, the search goes on inside, as far as its first pass shows.
    """
    live = Liveness(trial.graph).after
    order = {value: n for n, node in enumerate(trial.graph.nodes) for value in node.results}

    def fails_after(node: Node) -> bool:
        shown = sorted(live[node].union(node.results), key=lambda value: order.get(value, -1))
        graph = attrs.evolve(trial.graph, body=_cut(trial.graph.body, node, _exit(trial, shown)))
        return fault.is_like(attrs.evolve(trial, graph=graph).fault())

    culprit, region = None, trial.graph.body
    while True:
        *body, last = region.nodes
        position = bisect.bisect_left(body, True, key=fails_after)
        if position == len(body) and last.region is None:
            return culprit
        culprit = region.nodes[position]
        if culprit.region is None:
            return culprit
        region = culprit.region


def shrink(trial: Trial, fault: Fault) -> Trial:
    """Delta debugging over the outermost nodes: what a dropped node made becomes an input."""
    width = len(trial.graph.body.nodes)
    while width > 1:
        width = (width + 1) // 2
        stop = len(trial.graph.body.nodes)
        while stop > 0:
            start = max(stop - width, 0)
            smaller = _without(trial, start, stop)
            if smaller is not None and fault.is_like(smaller.fault()):
                trial = smaller
            stop = start
    return trial


def _exit(trial: Trial, values: Iterable[Value]) -> Node:
    """An exit that the graph does not have yet."""
    exits = (node.on_error or node for node in trial.graph.nodes)
    index = max((node.kwargs["index"] for node in exits if node.op is ops.EXIT), default=-1) + 1
    return Node(ops.EXIT, tuple(values), {"index": index})


def _cut(region: Region, last: Node, exit: Node) -> Region:
    """The region, with `exit` in place of what follows `last`."""
    nodes: list[Node] = []
    for node in region.nodes:
        if node is last:
            return Region(region.params, [*nodes, node, exit])
        inner = node.region and _cut(node.region, last, exit)
        nodes.append(node if inner is None else attrs.evolve(node, region=inner))
    return Region(region.params, nodes)


def _used_by(nodes: Sequence[Node]) -> set[Value]:
    return {value for node in Region(nodes=list(nodes)).walk() for value in uses(node)}


def _without(trial: Trial, start: int, stop: int) -> Trial | None:
    """The trial less those nodes, unless what is left would be no smaller, or not a valid graph."""
    graph, nodes = trial.graph, trial.graph.body.nodes
    before, dropped, after = nodes[:start], nodes[start:stop], nodes[stop:]
    if not after or after[-1].op is ops.EXIT:
        # Return what the dropped nodes read, and none of what they made.
        wanted, after = _used_by([*dropped, *after[-1:]]), after[:-1]
        results = [value for node in (*before, *after) for value in node.results]
        after.append(_exit(trial, (value for value in results if value in wanted)))
    if len(before) + len(after) >= len(nodes):
        return None

    used = _used_by([*before, *after])
    known = dict(zip(graph.inputs, trial.inputs))
    if missing := [value for node in dropped for value in node.results if value in used]:
        exit = _exit(trial, missing)
        outputs = trial.run(Graph(Region(graph.inputs, [*before, *dropped, exit]))).outputs
        if outputs[:1] != (exit.kwargs["index"],):
            return None
        known |= {value: copy_arrays([made])[0] for value, made in zip(missing, outputs[1:])}

    # An input that nothing reads may still bind a symbolic size.
    for params in (tuple(value for value in known if value in used), tuple(known)):
        body = Region(params, [*before, *after])
        smaller = attrs.evolve(graph, body=body, overlapping=graph.overlapping.intersection(params))
        try:
            verify(smaller)
        except InvalidGraph:
            continue
        return attrs.evolve(trial, graph=smaller, inputs=tuple(known[value] for value in params))
    return None
