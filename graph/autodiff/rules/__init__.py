"""Finds the rule for a node, and applies it. Importing the modules here fills their tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from framefuse.graph import ops
from framefuse.graph.autodiff.activity import is_flat
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.primals import elementwise_op
from framefuse.graph.autodiff.rules import (  # noqa: F401
    arrays,
    draws,
    library,
    linalg,
    lists,
    selections,
    signals,
)
from framefuse.graph.autodiff.rules.elementwise import CALL_PARTIALS, PARTIALS, Partial
from framefuse.graph.autodiff.sweep import Forward, NameOf, Sweep
from framefuse.graph.ir import Node
from framefuse.graph.printer import callable_name
from framefuse.graph.types import OBJECT, ObjectType

Rule = Callable[[Forward], None]

# Their expansions leave some cases to the library, where the gradient must hold too.
_BETTER_WHOLE = ("linalg.inv", "linalg.solve")


def _partials(node: Node, name: str | None) -> Sequence[Partial | None] | None:
    partials = CALL_PARTIALS.get(name or "")
    if partials is None or len(partials) != len(node.args) or node.kwargs:
        return None
    is_plain = not any(type(arg) in (list, tuple) for arg in node.args)
    return partials if is_plain and library.is_typed(node) else None


def is_kept_whole(node: Node, name_of: NameOf) -> bool:
    """Whether a call that has an expansion is differentiated by a rule of its own instead."""
    name = name_of(node.call.target)  # type: ignore[union-attr]
    return name in _BETTER_WHOLE or _partials(node, name) is not None


def has_fresh_results(node: Node, name_of: NameOf) -> bool:
    """Whether they share no memory with the operands, although the tracer may not know it."""
    name = node.call and name_of(node.call.target)
    return name in library.RULES and name not in ("einsum", "linalg.matrix_power")


def _rule_for_call(sweep: Sweep, node: Node) -> Rule:
    assert node.call is not None
    name = sweep.name_of(node.call.target)
    if (partials := _partials(node, name)) is not None:
        return functools.partial(_elementwise, partials)
    if name in library.RULES and library.RULES[name].covers(node, sweep.adjoints.wants):
        return functools.partial(library.apply, library.RULES[name], name)
    if (rule := lists.rule_for(node)) is not None:
        return rule
    if node.call.effect and any(v.type == OBJECT for v in (*node.operands(), *node.results)):
        why = "it goes through a Python container that is made or changed while the graph runs"
        raise NotDifferentiable(why, node.location, "keep the values in an array")
    is_known = name in library.RULES or name in CALL_PARTIALS or name in PARTIALS
    why = f"{callable_name(node.call.target)} has no gradient rule"
    raise NotDifferentiable(f"{why} for these arguments" if is_known else why, node.location)


def _is_active(sweep: Sweep, node: Node) -> bool:
    assert node.call is not None
    wants, operands = sweep.adjoints.wants, node.operands()
    holders = [v for v in operands if isinstance(v.type, ObjectType)] if node.call.effect else []
    if node.call.target is len or not any(map(wants, (*node.results, *node.writes, *holders))):
        return False
    return any(map(wants, operands)) or lists.rule_for(node) is not None


def check_calls(sweep: Sweep) -> None:
    """Name the first call that has no rule."""
    for node in list(sweep.program.position)[:-1]:
        if node.call is not None and _is_active(sweep, node):
            _rule_for_call(sweep, node)


def apply_rule(sweep: Sweep, node: Node) -> None:
    p, adjoints = Forward(sweep, node), sweep.adjoints
    if node.call is not None:
        if _is_active(sweep, node):
            _rule_for_call(sweep, node)(p)
        for value in node.results:
            adjoints.finish(value)
    elif node.op.kind is ops.Kind.WRITE:
        if not adjoints.is_zero(node.args[0]):
            arrays.WRITES[node.op](p)
    elif node.op.kind is ops.Kind.VIEW or not node.results:
        return
    elif adjoints.is_zero(node.result) or is_flat(node) or not any(map(adjoints.wants, node.args)):
        adjoints.finish(node.result)
    elif node.op in arrays.READS:
        arrays.READS[node.op](adjoints.finish(node.result), p)  # type: ignore[arg-type]
    elif (partials := PARTIALS.get(elementwise_op(node).name)) is not None:
        _elementwise(partials, p)
    else:
        name = node.op.name.removeprefix("borrowed_")
        raise NotDifferentiable(f"{name} has no gradient rule", node.location)


def _elementwise(partials: Sequence[Partial | None], p: Forward) -> None:
    g = p.adjoints.finish(p.node.result)
    for position, partial in enumerate(partials):
        is_skipped = position == 0 and p.node in p.sweep.updates
        if g is not None and partial is not None and p.wants(position) and not is_skipped:
            p.add(position, partial(g, p))
