"""Which operations on NumPy's float scalars are tested for errors that NumPy warns about.

The processor's flags cannot tell these from Python's floats, which never warn, so a result that
is not finite is compared with its operands instead. A sum or product stays non-finite once it is,
so a whole expression of them needs one test, at its end.
"""

from __future__ import annotations

import attrs
import numpy as np

from framefuse.backends.c.host.unions import is_copy
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value

_MOST_OPERANDS = 8  # of one test; each stays in a register until then
_MODEST = 2.0**100  # below half the spacing of the largest float32
_SUMS = ("add", "subtract")
_PROPAGATING = frozenset([*_SUMS, "multiply", "square"])
_QUIET = frozenset(
    """
    negative positive absolute fabs sign conjugate minimum maximum fmin fmax clip copysign where
    heaviside floor ceil trunc rint real imag make_complex cbrt arctan arctan2 tanh erf erfc
    mantissa
    """.split()
)
_COMPARING = frozenset("less less_equal greater greater_equal".split())


@attrs.frozen
class FloatCheck:
    """The operands that a result was computed from, and whether that was in several steps."""

    operands: tuple[object, ...]
    is_compound: bool = False


def find_float_checks(graph: Graph) -> dict[Node, FloatCheck]:
    checks: dict[Node, FloatCheck] = {}
    for region in (graph.body, *(node.region for node in graph.nodes if node.region)):
        _check_region(region, checks)
    return checks


def _check_region(region: Region, checks: dict[Node, FloatCheck]) -> None:
    untested: dict[Value, Node] = {}  # since the last branch or call, with the node that tests each
    small: set[Value] = set()  # so far from overflow that adding them is harmless
    for node in region.nodes:
        if node.region is not None or node.op is ops.CALL:
            untested.clear()
        if node.op.kind is not ops.Kind.ELEMENTWISE or node.result.type.dtype.kind in "biu":
            if may_signal(node):
                checks[node] = FloatCheck(node.args)
        elif _is_converted_int(node) and node.operands():
            small.add(node.result)
        elif may_signal(node) and not (
            node.op.name in _SUMS and small.intersection(node.operands())
        ):
            checks[node] = FloatCheck(node.args)
            for value in _shown_by(node):
                _absorb(node, value, untested, checks)
            if (
                _shown_by(node) and _shown_by(node) == node.operands()
            ):  # else its test is not that of a sum
                untested[node.result] = node
        elif is_copy(node) or _shown_by(node):
            carried = [untested.pop(value) for value in node.operands() if value in untested]
            untested.update((node.result, earlier) for earlier in carried[:1])


def _is_converted_int(node: Node) -> bool:
    sources = [value.type.dtype.kind in "biu" for value in node.operands()]
    return node.op is ops.CAST and all(sources) and node.result.type.dtype.char in "fd"


def _is_gentle(node: Node) -> bool:
    """Whether it adds a modest constant, or scales down by one, and so can raise no error."""
    constants = [operand for operand in node.args if not isinstance(operand, Value)]
    if not constants or node.result.type.dtype.char not in "fd":
        return False
    size = abs(constants[-1])
    if node.op.name == "divide":
        return constants[-1] is node.args[1] and bool(1 <= size < _MODEST)
    return bool(
        size < _MODEST if node.op.name in _SUMS else node.op.name == "multiply" and 0 < size <= 1
    )


def _shown_by(node: Node) -> list[Value]:
    """The operands that cannot be infinite or NaN unless the result is."""
    if node.op.name == "divide" and node.result.type.dtype.kind == "f":
        dividend, divisor = node.args
        is_shown = isinstance(dividend, Value) and dividend is not divisor
        return [dividend] if is_shown and (isinstance(divisor, Value) or divisor != 0) else []
    return node.operands() if node.op.name in _PROPAGATING else []


def _absorb(
    node: Node, value: Value, untested: dict[Value, Node], checks: dict[Node, FloatCheck]
) -> None:
    if (earlier := untested.get(value)) is not None:
        others = [operand for operand in checks[node].operands if operand is not value]
        merged = tuple(dict.fromkeys((*checks[earlier].operands, *others)))
        if len(merged) <= _MOST_OPERANDS:
            checks[node] = FloatCheck(merged, is_compound=True)
            del checks[untested.pop(value)]


def may_signal(node: Node) -> bool:
    if node.op.kind is not ops.Kind.ELEMENTWISE or node.result.type.is_python:
        return False
    if node.op.silent:
        return False
    dtype = node.result.type.dtype
    if node.op is ops.CAST:
        source = node.args[0].type.dtype if isinstance(node.args[0], Value) else dtype
        return source.kind in "fc" and dtype.kind != "b" and not np.can_cast(source, dtype)
    return dtype.kind in "fc" and node.op.name not in _QUIET and not _is_gentle(node)


def kernels_after_comparisons(graph: Graph) -> set[Node]:
    """Comparing a NaN raises a flag, which these kernels could take for an error of their own."""
    found = set()

    def visit(region: Region, is_raised: bool) -> None:
        for node in region.nodes:
            if node.op is KERNEL and is_raised:
                found.add(node)
                is_raised = False
            elif node.region is not None:
                compares = any(map(_compares_floats, node.region.walk()))
                visit(node.region, is_raised or (compares and node.op is ops.LOOP))
                is_raised |= compares
            is_raised |= _compares_floats(node)

    visit(graph.body, False)
    return found


def _compares_floats(node: Node) -> bool:
    return node.op.name in _COMPARING and any(v.type.dtype.kind in "fc" for v in node.operands())


def only_errors_raise_flags(body: Region) -> bool:
    """Whether the processor's flags, after a loop, show exactly what NumPy would warn of.

    They do not if an arm may be computed ahead of its test, a NaN may be compared, Python's floats
    may overflow, or other code uses the flags.
    """
    tame: set[Value] = set()  # Python floats that depend on no array and no earlier pass
    nodes = list(body.walk())
    regions = [body, *(node.region for node in nodes if node.region)]
    made = {value for node in nodes for value in node.results}
    made.update(value for region in regions for value in region.params)

    def is_wild_copy(cast: Node) -> bool:
        return is_copy(cast) and cast.args[0] in made and cast.args[0] not in tame

    for node in nodes:
        if node.op is ops.IF or node.op.kind in (ops.Kind.CALL, ops.Kind.ARRAY):
            return False
        if node.op.kind not in (ops.Kind.ELEMENTWISE, ops.Kind.SCALAR) or node.op is ops.LOAD:
            continue
        if node.op is ops.WHERE or (node.op is ops.CAST and is_wild_copy(node)):
            continue
        floats = [value for value in node.operands() if value.type.dtype.kind in "fc"]
        if _compares_floats(node) or (node.op.silent and not node.op.borrowed):
            return False
        if node.results and node.result.type.is_python:
            is_wild = any(value in made and value not in tame for value in floats)
            if is_wild or (floats and node.op.can_fail):
                return False
            tame.add(node.result)
    return True
