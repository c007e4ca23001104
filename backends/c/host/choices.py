"""A block that only chooses between two short computations is written with no branch.

The C compiler does that itself, unless an arm holds a check. Here both arms are computed, and the
failures and warnings of each count only if it is the one chosen.
"""

from __future__ import annotations

from framefuse.backends.c.host.writer import FloatErrors, Writer
from framefuse.graph import ops
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ScalarType

_LONGEST_ARM = 4
_CHEAP = frozenset(
    """
    add subtract multiply negative absolute checked_add checked_subtract checked_multiply cast size
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift minimum maximum
    """.split()
)


def is_choice(out: Writer, block: Node) -> bool:
    assert block.region is not None
    test, *otherwise = block.region.nodes
    if test.op is not ops.IF or out.mode.float_errors is FloatErrors.SUSPECTED:
        return False
    assert test.region is not None
    arms = test.region.nodes, otherwise
    for jump in (arm[-1] for arm in arms):
        if jump.label is not block.label or any(argument is None for argument in jump.args):
            return False
    nodes = [node for arm in arms for node in arm[:-1]]
    return (
        all(len(arm) - 1 <= _LONGEST_ARM for arm in arms)
        and all(map(_is_cheap, nodes))
        and all(isinstance(v.type, ScalarType) and v.type.dtype.kind != "c" for v in block.results)
        and any(_has_branch(out, node) for node in nodes)
    )


def _is_cheap(node: Node) -> bool:
    if node.op.name in ("floor_divide", "remainder"):
        return not isinstance(node.args[1], Value) and node.result.type.dtype.kind in "iu"
    return node.op.name in _CHEAP


def _has_branch(out: Writer, node: Node) -> bool:
    may_fail = node.on_error is not None and not out.is_settled(node)
    return may_fail or node in out.program.float_checks or "warn_overflow" in node.kwargs


def write_choice(out: Writer, block: Node) -> None:
    assert block.region is not None
    test, *otherwise = block.region.nodes
    assert test.region is not None
    taken = f"{'' if test.kwargs['expected'] else '!'}{out.scalar(test.args[0])}"
    outer, outcomes = out.scope, []
    for arm, chosen in ((test.region.nodes, taken), (otherwise, f"!{taken}")):
        out.scope = outer.new_child()
        before = out.local("t", "int", "status").name
        with out.changed(chosen=chosen):
            for node in arm[:-1]:
                out.write_node(out, node)
        out.line(f"if (FF_RARELY(status != {before}) && !{chosen}) status = {before};")
        outcomes.append(list(map(out.scalar, arm[-1].args)))
    out.scope = outer
    for result, then, other in zip(block.results, *outcomes):
        out.define(result, f"{taken} ? {then} : {other}")
