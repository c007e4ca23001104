"""Finds the first node at fault in a graph, and a small graph that has the same fault."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from framefuse.backends.debug.copies import copy_arrays
from framefuse.backends.debug.trial import Fault, Trial
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import Liveness, uses
from framefuse.graph.verify import InvalidGraph, verify

Path = tuple[int, ...]  # to a region: the position of each node on the way, in the one before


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
    """Drop nodes while the fault stays; what a dropped node made becomes an input.

    Then try each loop's or branch's body on its own. If the fault needs them, thin them out.
    """
    trial = _thinned(trial, fault, ())
    for path in _paths(trial.graph.body):
        if (inner := _entered(trial, path)) is not None and fault.is_like(inner.fault()):
            return shrink(inner, fault)
    return _thinned_within(trial, fault, ())


def _thinned(trial: Trial, fault: Fault, path: Path) -> Trial:
    """Delta debugging over one region. Of an inner one, the last node stays."""

    def count() -> int:
        return len(_region_at(trial.graph.body, path).nodes) - bool(path)

    width = count() + bool(path)
    while width > 1:
        width = (width + 1) // 2
        stop = count()
        while stop > 0:
            smaller = _without(trial, path, max(stop - width, 0), stop)
            if smaller is not None and fault.is_like(smaller.fault()):
                trial = smaller
            stop = min(stop - width, count())
    return trial


def _thinned_within(trial: Trial, fault: Fault, path: Path) -> Trial:
    for index, node in enumerate(_region_at(trial.graph.body, path).nodes):
        if node.region is not None and not node.ends_region:  # or the loop might never end
            inner = (*path, index)
            trial = _thinned_within(_thinned(trial, fault, inner), fault, inner)
    return trial


def _paths(region: Region) -> Iterator[Path]:
    for index, node in enumerate(region.nodes):
        if node.region is not None:
            yield from ((index, *rest) for rest in ((), *_paths(node.region)))


def _region_at(region: Region, path: Path) -> Region:
    return _region_at(region.nodes[path[0]].region or region, path[1:]) if path else region


def _replaced(region: Region, path: Path, nodes: list[Node]) -> Region:
    """A copy of the region, in which the one at `path` has these nodes."""
    if path:
        nodes, inner = list(region.nodes), _replaced(_region_at(region, path[:1]), path[1:], nodes)
        nodes[path[0]] = attrs.evolve(nodes[path[0]], region=inner)
    return Region(region.params, nodes)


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


def _without(trial: Trial, path: Path, start: int, stop: int) -> Trial | None:
    """The trial less those nodes, unless what is left would be no smaller, or not a valid graph."""
    nodes = _region_at(trial.graph.body, path).nodes
    before, dropped, after = nodes[:start], nodes[start:stop], nodes[stop:]
    if not path and (not after or after[-1].op is ops.EXIT):
        # Return what the dropped nodes read, and none of what they made.
        wanted, after = _used_by([*dropped, *after[-1:]]), after[:-1]
        results = [value for node in (*before, *after) for value in node.results]
        after.append(_exit(trial, (value for value in results if value in wanted)))
    elif path:
        after = [_rewired(node, dropped, before) for node in after]
        before = _needed(before, after)  # as the tracer will find, when it runs the script
    if len(before) + len(after) >= len(nodes):
        return None
    used = _used_by([*before, *after])
    missing = [value for node in dropped for value in node.results if value in used]
    found = _values_at(trial, path, stop, missing)
    body = _replaced(trial.graph.body, path, [*before, *after])
    return None if found is None else _with_body(trial, body.nodes, found)


def _rewired(node: Node, dropped: list[Node], before: list[Node]) -> Node:
    """A jump passes the latest value of the same type, in place of one that is dropped."""
    if node.op is not ops.JUMP:
        return node
    latest = {value.type: value for earlier in before for value in earlier.results}
    others = {value: latest.get(value.type, value) for gone in dropped for value in gone.results}
    args = (others.get(arg, arg) if isinstance(arg, Value) else arg for arg in node.args)
    return attrs.evolve(node, args=tuple(args))


def _needed(nodes: list[Node], after: list[Node]) -> list[Node]:
    kept, used = [], _used_by(after)
    for node in reversed(nodes):
        if node.call is None or node.call.effect or node.writes or used.intersection(node.results):
            kept.append(node)
            used |= _used_by([node])
    return kept[::-1]


def _entered(trial: Trial, path: Path) -> Trial | None:
    """A trial of the region's first run alone."""
    region = _region_at(trial.graph.body, path)
    inside = {None, *(node.label for node in region.walk() if node.region is not None)}

    def leaving(old: Region) -> Iterator[Node]:
        for node in old.nodes:
            if node.op is ops.JUMP and node.label not in inside:
                yield _exit(trial, node.operands())
            elif node.region is not None:
                inner = Region(node.region.params, list(leaving(node.region)))
                yield attrs.evolve(node, region=inner)
            else:
                yield node

    visible = [*trial.graph.inputs]
    for depth, index in enumerate(path):
        earlier = _region_at(trial.graph.body, path[:depth]).nodes[:index]
        visible += [value for node in earlier for value in node.results]
        visible += _region_at(trial.graph.body, path[: depth + 1]).params
    used = _used_by(region.nodes).union(region.params)
    found = _values_at(trial, path, 0, [value for value in visible if value in used])
    return None if found is None else _with_body(trial, list(leaving(region)), found)


def _values_at(
    trial: Trial, path: Path, position: int, values: Sequence[Value]
) -> dict[Value, Any] | None:
    """What the values are when replay first gets there; None if it never does."""
    if not values:
        return {}
    exit = _exit(trial, values)
    nodes = [*_region_at(trial.graph.body, path).nodes[:position], exit]
    outputs = trial.run(Graph(_replaced(trial.graph.body, path, nodes))).outputs
    if outputs[:1] != (exit.kwargs["index"],):
        return None
    return {value: copy_arrays([made])[0] for value, made in zip(values, outputs[1:])}


def _with_body(trial: Trial, nodes: list[Node], new_inputs: dict[Value, Any]) -> Trial | None:
    graph, used = trial.graph, _used_by(nodes)
    known = dict(zip(graph.inputs, trial.inputs)) | new_inputs
    # An input that nothing reads may still bind a symbolic size.
    for params in (tuple(value for value in known if value in used), tuple(known)):
        overlapping = graph.overlapping.intersection(params)
        smaller = attrs.evolve(graph, body=Region(params, nodes), overlapping=overlapping)
        try:
            verify(smaller)
        except InvalidGraph:
            continue
        return attrs.evolve(trial, graph=smaller, inputs=tuple(known[value] for value in params))
    return None
