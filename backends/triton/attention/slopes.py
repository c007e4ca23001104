"""The gradients of the scores and of what was learned, from that of the logits made of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.graph import autodiff, ops
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ScalarType


def slopes_of(
    terms: Terms, logits: ir.Term, pull: ir.Term, sources: Sequence[ir.Term]
) -> list[ir.Term]:
    """The terms between the sources and the logits are differentiated as primitives on scalars."""
    values: dict[ir.Term, Value] = {}

    def operand(term: ir.Term) -> Any:
        if isinstance(term, ir.Constant):
            return term.value
        return values.setdefault(term, Value(ScalarType(term.dtype.type)))

    varying, primitives = set(sources), []
    for term in ir.walk_terms([logits], known=sources):
        if isinstance(term, ir.Compute) and not varying.isdisjoint(term.operands):
            varying.add(term)
            primitives.append(Node(term.op, (*map(operand, term.operands),), {}, (operand(term),)))
    seed = {operand(logits): operand(pull)}
    primitives, gradients = autodiff.backward(primitives, [*map(operand, sources)], seed)
    known = {value: term for term, value in values.items()}
    for node in primitives:
        if node.op.kind is not ops.Kind.ELEMENTWISE:
            raise NoMatch("the change of the scores has no elementwise gradient")
        operands = [known[x] if isinstance(x, Value) else terms.constant(x) for x in node.args]
        known[node.result] = terms.compute(node.op, operands, node.result.type.dtype)
    zero = terms.constant(pull.dtype.type(0))
    return [zero if gradient is None else known[gradient] for gradient in gradients]
