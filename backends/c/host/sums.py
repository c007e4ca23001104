"""The floats that a loop only adds to. With `fastmath`, each lane of a vector keeps its own."""

from __future__ import annotations

from framefuse.backends.c.host.unions import is_copy
from framefuse.graph import ops
from framefuse.graph.ir import Label, Node, Value


def find_sums(loop: Node) -> list[int]:
    """Their positions among the carried values. No check in the loop may be able to fail."""
    floats = (k for k, value in enumerate(loop.results) if value.type.dtype.char in "fd")
    return [position for position in floats if _is_only_added_to(loop, position)]


def _is_only_added_to(loop: Node, position: int) -> bool:
    assert loop.region is not None
    carried = loop.arriving
    partial = {carried[position]}  # the values that hold the sum so far
    arriving: dict[Label | None, tuple[Value, ...]] = {loop.label: carried}
    passed: list[tuple[Value, bool]] = []
    blocks = {node.label for node in loop.region.walk() if node.op is ops.BLOCK}
    for node in loop.region.walk():
        holds = tuple(isinstance(each, Value) and each in partial for each in node.args)
        if node.op is ops.JUMP:
            passed += zip(arriving[node.label], holds)
            if node.label in blocks:
                partial.update(value for value, held in zip(arriving[node.label], holds) if held)
        elif any(holds):
            if not _carries_on(node, holds):
                return False
            partial.add(node.result)
        elif node.region is not None:
            arriving[node.label] = node.arriving
    return all(held == (value in partial) for value, held in passed)


def _carries_on(node: Node, holds: tuple[bool, ...]) -> bool:
    """`holds` says which of its operands are the sum so far."""
    return is_copy(node) or (node.op.name, holds) in (
        ("add", (True, False)),
        ("add", (False, True)),
        ("subtract", (True, False)),
        ("where", (False, True, True)),
    )
