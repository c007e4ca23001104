"""Python int arithmetic that may wrap, since only its low bits are ever read.

Hashes and random generators write `(h * 2654435761) & 0xFFFFFFFF`. The product may not fit 64 bits,
but the result is the same without it, so compiled code need not hand over.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from framefuse.graph import ops, python_ops
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import INT, ArrayType

# multiply_modulo(a, b, c, m): (a * b + c) % m, for a modulus other than zero.
MULTIPLY_MODULO = ops.define("multiply_modulo", ops.Kind.SCALAR)
# For each op that may overflow, the one that wraps instead.
UNCHECKED = {
    python_ops.CHECKED_ADD: ops.OPS["add"],
    python_ops.CHECKED_SUBTRACT: ops.OPS["subtract"],
    python_ops.CHECKED_MULTIPLY: ops.OPS["multiply"],
    python_ops.NARROW: ops.CAST,
}
_INTS = (INT, python_ops.WORD)
# Each bit of these depends on no higher bit of an operand.
_UPWARD = frozenset(
    [*(op.name for op in UNCHECKED), *"add subtract multiply invert cast".split()]
    + ["bitwise_and", "bitwise_or", "bitwise_xor"]
)


def may_wrap(planned: Graph, traced: Graph, users: Mapping[Value, Sequence[Node]]) -> set[Node]:
    """The checked operations whose overflow nothing can observe."""
    nodes = planned.nodes
    arriving = {node.label: node.results for node in nodes if node.op is ops.BLOCK}
    wrapped: set[Value] = set()
    found: set[Node] = set()

    def reads_low_bits(user: Node, value: Value) -> bool:
        if user.op is ops.JUMP and user.label in arriving:
            targets = (v for v, passed in zip(arriving[user.label], user.args) if passed is value)
            return all(map(has_low_bits_read, targets))
        return _discards_high_bits(user) or user in found

    def has_low_bits_read(value: Value) -> bool:
        readers = users.get(value, ())
        if readers and value.type in _INTS and all(reads_low_bits(r, value) for r in readers):
            wrapped.add(value)
        return value in wrapped

    for node in reversed(nodes):
        if node.op.name in _UPWARD and has_low_bits_read(node.result):
            found.add(node)
    if found and _are_indices(traced, wrapped):
        return set()
    return {node for node in found if node.op in UNCHECKED}


def fuse_modular_products(
    planned: Graph, traced: Graph, users: Mapping[Value, Sequence[Node]]
) -> None:
    """A product that is reduced at once is made in 128 bits if need be."""

    def sole_user(node: Node) -> Node | None:
        found = users.get(node.result, ())
        return found[0] if len(found) == 1 else None

    for product in planned.nodes:
        if product.op is not python_ops.CHECKED_MULTIPLY or (user := sole_user(product)) is None:
            continue
        chain, addend = [product], 0
        if user.op is python_ops.CHECKED_ADD and user.args[0] is not user.args[1]:
            chain, addend = [product, user], user.args[user.args[0] is product.result]
            user = sole_user(user)
        if user and user.op.name == "remainder" and user.args[1] is not chain[-1].result:
            if isinstance(user.result.size, Symbol) and not _are_indices(
                traced, (n.result for n in chain)
            ):
                user.op, user.args = MULTIPLY_MODULO, (*product.args, addend, user.args[1])
                for node in chain:
                    node.op, node.on_error = UNCHECKED[node.op], None


def _discards_high_bits(node: Node) -> bool:
    if node.op is python_ops.LOW_WORD:
        return True
    if node.op.name not in ("bitwise_and", "remainder") or node.result.type != INT:
        return False
    if node.op.name == "remainder":
        divisor = node.args[1]
        return isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1
    return any(isinstance(mask, int) and mask >= 0 for mask in node.args)


def _are_indices(traced: Graph, values: Iterable[Value]) -> bool:
    """Whether any is. An index is used through its size, which `users` does not show."""
    indices = {value.size for node in traced.nodes for value in _indices(node)}
    return any(value.size in indices for value in values)


def _indices(node: Node) -> list[Value]:
    operands = node.operands()
    on_arrays = any(isinstance(value.type, ArrayType) for value in (*operands, *node.results))
    return [value for value in operands if value.type == INT] if node.call and on_arrays else []
