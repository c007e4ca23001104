"""A user's innermost loop as a vector loop for the C compiler."""

from __future__ import annotations

from collections.abc import Callable

from framefuse.backends.c.host import costs, dependence, ranges, sums
from framefuse.backends.c.host.assumptions import Assumptions
from framefuse.backends.c.host.control import Landing
from framefuse.backends.c.host.writer import INDEX, FloatErrors, Writer
from framefuse.backends.plan.kernel import element_offset
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node
from framefuse.graph.types import ScalarType

_FEWEST_PASSES = 12
_LONGEST_UNROLLED = 400  # nodes in a pass, with the short loops inside it written out
_WIDEST_STRIDE = 4  # of loads, which are then shuffled apart
_OPS = frozenset(
    """
    add subtract multiply divide negative positive absolute fabs square sqrt minimum maximum cast
    where equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift isnan
    load store size view block if jump loop
    """.split()
)


def is_innermost(loop: Node) -> bool:
    """Whether any loops inside are so short that they are as good as written out."""
    assert loop.region is not None
    inner = [node for node in loop.region.walk() if node.op is ops.LOOP]
    are_fixed = all(isinstance(costs.trips(node), int) and costs.fixed_cost(node) for node in inner)
    return not inner or (are_fixed and costs.pass_cost(loop.region) <= _LONGEST_UNROLLED)


def suits_vectors(out: Writer, loop: Node, assumed: Assumptions) -> bool:
    """Apart from dependences through memory. It may carry ints, and sums whose order is free."""
    assert loop.region is not None
    count, carried = costs.trips(loop), [value.type for value in loop.results]
    if count is None or sizes.estimate(count) < _FEWEST_PASSES or not dependence.is_closed(loop):
        return False
    if not all(isinstance(kind, ScalarType) for kind in carried):
        return False
    inexact = [position for position, kind in enumerate(carried) if kind.dtype.kind not in "biu"]
    if inexact and not (out.program.reorders_sums and inexact == sums.find_sums(loop)):
        return False
    for node in loop.region.walk():
        is_plain = node.op.name in _OPS or node in assumed.settled
        if not is_plain or (carried and node.kwargs.get("warn_overflow")):
            return False
        if any(value.type.dtype.char in "eFD" for value in (*node.operands(), *node.results)):
            return False
        if node.op in (ops.LOAD, ops.STORE) and not _is_regular(node, loop, assumed):
            return False
    return True


def _is_regular(access: Node, loop: Node, assumed: Assumptions) -> bool:
    assert loop.region is not None
    offset = assumed.simplify(element_offset(access.args[0], access.kwargs["index"]))
    parts = sizes.split_linear(offset, ranges.counter(loop))
    if parts is None or not isinstance(parts[0], int):
        return False
    from_data = {
        value.size
        for node in loop.region.walk()
        if node.op is not ops.SIZE
        for value in node.results
    }
    varying = {ranges.counter(loop), *from_data, *(value.size for value in loop.region.params)}
    widest = _WIDEST_STRIDE if access.op is ops.LOAD else 1
    return abs(parts[0]) <= widest and varying.isdisjoint(sizes.symbols(parts[1]))


def write_vector_loop(
    out: Writer, loop: Node, landing: Landing, end: str, write_body: Callable[[], None]
) -> None:
    assert loop.region is not None
    position, lane = out.name(ranges.counter(loop)), out.program.fresh("lane")
    has_checks = any(node in out.program.float_checks for node in loop.region.walk())
    suspects = has_checks and out.mode.float_errors is FloatErrors.TESTED
    with out.block():
        if suspects:
            out.line("int32_t suspect_f32 = 0; int64_t suspect_f64 = 0;")
        totals = (landing.variables[v].name for v in landing.values if v.type.dtype.kind == "f")
        reductions = [f"|: status{', suspect_f32, suspect_f64' * suspects}"]
        reductions += (f"+: {total}" for total in totals)
        out.line("#pragma omp simd" + "".join(f" reduction({each})" for each in reductions))
        header = f"for ({INDEX} {lane} = {position}; {lane} < {end}; {lane}++)"
        errors = FloatErrors.SUSPECTED if suspects else out.mode.float_errors
        with out.block(header, float_errors=errors, in_vectors=True, plain=True, may_share=False):
            out.define(loop.region.params[0], lane, rebind=True)
            write_body()
        if suspects:
            out.line("if (FF_RARELY((suspect_f32 | suspect_f64) < 0))")
            out.line("  status |= ff_take_float_errors();")
    out.line(f"{position} = ff_size_max({position}, {end});")
