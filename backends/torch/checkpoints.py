"""Activation checkpointing: the calls between two marks save nothing, and are made again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.plan.rewriting import regions
from framefuse.backends.torch.groups import is_tensor
from framefuse.graph import ops
from framefuse.graph.ir import Call, Graph, Node, Region, Value
from framefuse.graph.types import OBJECT
from framefuse.runtime import logs
from framefuse.runtime.tensors import begin_checkpoint, end_checkpoint


def apply_checkpoints(graph: Graph) -> None:
    """A mark that is left in place does nothing, so the results are right either way."""
    for region in regions(graph):
        nodes, opened = region.nodes, []
        for position, node in enumerate(nodes):
            target = node.call and node.call.target
            if target is begin_checkpoint:
                opened.append(position)
            elif target is end_checkpoint and opened:
                first = opened.pop()
                if all(each.call for each in nodes[first:position]):
                    nodes[first], nodes[position] = _enclose(nodes[first : position + 1])
                else:
                    opened.append(first)
        for position in opened:
            place = nodes[position].location
            logs.log(
                "fusion", "%s: checkpoint() saves all, as its function branches or breaks", place
            )


def _enclose(nodes: Sequence[Node]) -> tuple[Node, Node]:
    begin, *inside, end = nodes
    again = _to_compute_again(inside)
    made = {result for node in again for result in node.results}
    arguments = dict.fromkeys(begin.args[1:])
    used = (value for node in again for value in node.operands() if value not in made)
    inputs = [*arguments | dict.fromkeys(used)]
    graph = Graph(Region(tuple(inputs), [*again, Node(ops.EXIT, (), {"index": 0})]))
    state = Value(OBJECT)
    start = _starter(graph.replay, len(arguments), dict(begin.args[0]))
    entering = Call(start, ((),), effect=True)
    return (
        attrs.evolve(begin, args=tuple(inputs), results=(state,), call=entering),
        attrs.evolve(end, args=(state, None), call=Call(next, effect=True)),
    )


def _to_compute_again(nodes: Sequence[Node]) -> list[Node]:
    """All but the changes to Python's objects, which were worked out for the first time only."""
    kept: list[Node] = []
    needed: set[Value] = set()
    for node in reversed(nodes):
        is_torchs = is_library_call(node) or any(map(is_tensor, (*node.results, *node.writes)))
        if (
            is_torchs
            or needed.intersection(node.results)
            or (node.call and node.call.target is next)
        ):
            kept.append(attrs.evolve(node, on_error=None))
            needed.update(node.operands())
    return kept[::-1]


def _starter(
    again: Callable[..., Any], count: int, options: dict[str, Any]
) -> Callable[..., Iterator[None]]:
    """torch's generator watches what is saved from its first step to its second.

    It saves the first `count` inputs, which the user passed. The others, such as a module's
    buffers, may change before the backward pass.
    """
    from torch.utils import checkpoint

    settings = (
        options.get("preserve_rng_state", True),
        checkpoint.noop_context_fn,
        options.get("determinism_check", "default"),
        options.get("debug", False),
        False,  # stopping early would skip the calls that restore a mode
    )

    def start(*inputs: Any) -> Iterator[None]:
        arguments, captured = inputs[:count], inputs[count:]
        steps = checkpoint._checkpoint_without_reentrant_generator(
            lambda *saved: again(*saved, *captured), *settings, *arguments
        )
        next(steps)
        return steps

    return start
