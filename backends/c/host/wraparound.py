"""Python int arithmetic that may wrap, since only its low bits are ever read.

Hashes and random generators write `(h * 2654435761) & 0xFFFFFFFF`. The product may not fit 64 bits,
but the result is the same without it, so compiled code need not hand over.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from framefuse.graph import python_ops
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.types import INT, ArrayType

_CHECKED = (python_ops.CHECKED_ADD, python_ops.CHECKED_SUBTRACT, python_ops.CHECKED_MULTIPLY)
# Each bit of these depends on no higher bit of an operand.
_UPWARD = frozenset(
    [*(op.name for op in _CHECKED), *"add subtract multiply invert".split()]
    + ["bitwise_and", "bitwise_or", "bitwise_xor"]
)


def may_wrap(planned: Graph, traced: Graph, users: Mapping[Value, Sequence[Node]]) -> set[Node]:
    """The checked operations whose overflow nothing can observe."""
    low_bits_only: set[Value] = set()
    found = set()
    for node in reversed(planned.nodes):
        if node.op.name in _UPWARD and node.result.type == INT and users.get(node.result):
            passes_on = (
                _discards_high_bits(user) or low_bits_only.intersection(user.results)
                for user in users[node.result]
            )
            if all(passes_on):
                low_bits_only.add(node.result)
                found.add(node)
    if found:  # an index is used through its size, which `users` does not show
        indices = {value.size for node in traced.nodes for value in _indices(node)}
        if any(value.size in indices for value in low_bits_only):
            return set()
    return {node for node in found if node.op in _CHECKED}


def _discards_high_bits(node: Node) -> bool:
    if node.op.name not in ("bitwise_and", "remainder") or node.result.type != INT:
        return False
    if node.op.name == "remainder":
        divisor = node.args[1]
        return isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1
    return any(isinstance(mask, int) and mask >= 0 for mask in node.args)


def _indices(node: Node) -> list[Value]:
    operands = node.operands()
    on_arrays = any(isinstance(value.type, ArrayType) for value in (*operands, *node.results))
    return [value for value in operands if value.type == INT] if node.call and on_arrays else []
