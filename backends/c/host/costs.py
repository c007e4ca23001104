"""How much work nodes do, in simple operations. It decides when to poll and to use threads."""

from __future__ import annotations

from collections.abc import Callable

from framefuse.backends.plan import kernel as kernel_ir
from framefuse.backends.plan import ops as plan_ops
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Node, Region, size_of
from framefuse.graph.sizes import Size

FUEL = 1 << 16  # as in the engine: the work between two polls
_COSTS = {python_ops.LIBM: 20, ops.CALL: 100}
_MOST_OVERCOUNTED = 2048  # a bound may be far above the work, and polls are not free
_LIMITS = frozenset(2**bits - 1 for bits in (15, 16, 31, 32, 63, 64))
_USUAL_KERNEL = 64  # the work of one whose extent is not known in advance
_USUAL_PASSES = 16  # of a loop whose trip count is not known in advance


def trips(loop: Node) -> Size | None:
    return size_of(loop.args[0])


def array_work(node: Node) -> Size:
    """Of a kernel or a matrix product."""
    if node.op is ops.MATMUL:
        return sizes.product(getattr(node.result.type, "shape", ())) * node.args[0].type.shape[-1]
    kernel = node.kwargs["kernel"]
    return _points(kernel) * (1 + len(kernel.terms) // 4)  # vectors make terms cheap


def _points(loop: kernel_ir.Kernel | kernel_ir.Loop) -> Size:
    inner = sum(_points(each) for each in loop.body if isinstance(each, kernel_ir.Loop))
    return sizes.product(axis.extent for axis in loop.axes) * (inner + 1)


def fixed_cost(node: Node) -> int | None:
    """A small bound on a node's work, or None if it has to count its work as it runs."""
    if node.op in (plan_ops.KERNEL, ops.MATMUL):
        work = array_work(node)
    elif node.op is not ops.LOOP:
        return _own_cost(node) if node.region is None else pass_cost(node.region)
    elif (count := trips(node)) is not None:
        work = count * pass_cost(node.region)
    else:
        return None
    bound = max(interval(work).high, 0)
    return int(bound) if bound <= (FUEL if isinstance(work, int) else _MOST_OVERCOUNTED) else None


def pass_cost(region: Region | None) -> int:
    """The work of a region, less what its nodes count themselves."""
    assert region is not None
    return sum(fixed_cost(node) or 1 for node in region.nodes)


def _own_cost(node: Node) -> int:
    return _COSTS.get(node.op, 1)


def _has_telling_bound(symbol: sizes.Symbol) -> bool:
    """The limit of a dtype says nothing of a number that was loaded."""
    return symbol.upper is not None and symbol.upper not in _LIMITS


def likely_work(node: Node, is_known: Callable[[sizes.Symbol], bool]) -> Size:
    """An estimate of all the work, over the symbols that are known beforehand."""

    def guess(size: Size, usual: int = _USUAL_PASSES) -> Size:
        unknown = [symbol for symbol in sizes.symbols(size) if not is_known(symbol)]
        if not all(map(_has_telling_bound, unknown)):
            return usual
        if not unknown:
            return size
        return guess(sizes.substitute(size, {s: s.upper // 2 + 1 for s in unknown}), usual)  # type: ignore[operator]

    if node.op in (plan_ops.KERNEL, ops.MATMUL):
        return guess(array_work(node), _USUAL_KERNEL)
    if node.region is None:
        return _own_cost(node)
    inside = sum(likely_work(inner, is_known) for inner in node.region.nodes)
    if node.op is not ops.LOOP:
        return inside
    count = trips(node)
    return inside * (_USUAL_PASSES if count is None else guess(count))
