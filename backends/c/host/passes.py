"""A run of a loop's passes on one thread: polled, without hoisted checks, and in vectors."""

from __future__ import annotations

import attrs

from framefuse.backends.c.host import costs, dependence, ranges
from framefuse.backends.c.host.assumptions import Assumptions, strongest
from framefuse.backends.c.host.control import Landing
from framefuse.backends.c.host.writer import INDEX, FloatErrors, Writer
from framefuse.backends.plan.kernel import element_offset
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Condition

_FEWEST_VECTOR_PASSES = 12
_VECTOR_OPS = frozenset(
    """
    add subtract multiply divide negative positive absolute fabs square sqrt minimum maximum cast
    where equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift isnan
    load store size view block if jump
    """.split()
)


def write_passes(out: Writer, loop: Node, landing: Landing, end: str) -> None:
    """From the counter's present value up to `end`, which is empty for no limit."""
    assert loop.region is not None
    nodes = list(loop.region.walk())
    if out.mode.plain or not end or any(node.op in (ops.LOOP, ops.CALL) for node in nodes):
        _write_polled(out, loop, landing, end)
        return
    own_symbol = ranges.counter(loop)

    def is_fixed(symbol: sizes.Symbol) -> bool:
        return out.knows(symbol) and symbol is not own_symbol and symbol not in landing.variables

    assumed = Assumptions(loop, is_fixed, by_pass=True, given=out.mode.assumed)
    independence = None
    if _suits_vectors(loop, assumed):
        views, may_alias = out.program.lifetimes.views, out.program.aliases.may_alias
        independence = dependence.prove_independent(
            loop, views, may_alias, is_fixed, assumed.simplify
        )
    conditions = strongest(
        [*assumed.conditions, *(independence.conditions if independence else ())]
    )
    limits = [each for each in conditions if own_symbol in sizes.symbols(each.size)]
    tests = [out.condition(each) for each in conditions if each not in limits]
    tests += apart(out, independence) if independence else []
    if not limits and not tests:
        with out.block(assumed=assumed):
            _write_polled(out, loop, landing, end, vector=independence is not None)
        return
    position = out.name(own_symbol)
    first, last = _fast_range(out, limits, own_symbol, end)
    with out.block("for (;;)"):
        with out.block(f"if ({' && '.join([f'{position} == {first}', *tests])})", assumed=assumed):
            _write_polled(out, loop, landing, last, vector=independence is not None)
        out.line(f"if (__builtin_expect({position} >= {end}, 1)) break;")
        stop = out.local("stop", INDEX, f"{position} < {first} ? {first} : {end}").name
        _write_polled(out, loop, landing, stop)


def _fast_range(
    out: Writer, limits: list[Condition], counter: sizes.Symbol, end: str
) -> tuple[str, str]:
    first, last = out.name(counter), end
    for condition in limits:
        slope, rest = sizes.split_linear(condition.size, counter)  # type: ignore[misc]
        if slope > 0:  # type: ignore[operator]
            first = f"ff_size_max({first}, {out.size(-(rest // slope))})"
        else:
            last = f"ff_size_min({last}, {out.size(rest // -slope + 1)})"
    return out.local("first", INDEX, f"ff_size_min({first}, {end})").name, out.local(
        "last", INDEX, last
    ).name


def apart(out: Writer, independence: dependence.Independence) -> list[str]:
    """Tests that arrays which may alias do not."""

    def ends(array: Value) -> tuple[str, str]:
        reaches = [(n - 1) * stride for n, stride in zip(array.type.shape, array.type.strides)]
        low = sum(sizes.minimum(reach, 0) for reach in reaches)
        high = sum(sizes.maximum(reach, 0) for reach in reaches) + 1
        return tuple(f"(uintptr_t)({out.name(array)} + {out.size(end)})" for end in (low, high))  # type: ignore[return-value]

    spans = [(ends(a), ends(b)) for a, b in independence.apart]
    return [f"({a[1]} <= {b[0]} || {b[1]} <= {a[0]})" for a, b in spans]


def _suits_vectors(loop: Node, assumed: Assumptions) -> bool:
    assert loop.region is not None
    count = costs.trips(loop)
    if not dependence.is_self_contained(loop) or sizes.estimate(count) < _FEWEST_VECTOR_PASSES:  # type: ignore[arg-type]
        return False
    for node in loop.region.walk():
        if node.op.name not in _VECTOR_OPS and node not in assumed.settled:
            return False
        if any(value.type.dtype.char in "eFD" for value in (*node.operands(), *node.results)):
            return False
        if node.op in (ops.LOAD, ops.STORE):
            offset = assumed.simplify(element_offset(node.args[0], node.kwargs["index"]))
            parts = sizes.split_linear(offset, ranges.counter(loop))
            if parts is None or parts[0] not in (0, 1, -1):
                return False
    return True


def _write_polled(
    out: Writer, loop: Node, landing: Landing, end: str, *, vector: bool = False
) -> None:
    position, cost = out.name(ranges.counter(loop)), costs.pass_cost(loop.region)
    write = _write_vector_loop if vector else _write_loop
    if costs.fixed_cost(loop) is not None:
        write(out, loop, landing, end)
    elif costs.trips(loop) is None or dependence.leaves_early(loop) or _has_inner_loop(loop):
        _write_loop(out, loop, landing, end, cost)
    else:
        with out.block(f"while ({position} < {end})"):
            strip = max(costs.FUEL // cost, 1) if not vector else costs.FUEL
            stop = out.local(
                "stop", INDEX, f"{position} + ff_size_min({end} - {position}, {strip})"
            )
            out.spend(f"({stop.name} - {position}) * {cost}")
            write(out, loop, landing, stop.name)


def _has_inner_loop(loop: Node) -> bool:
    assert loop.region is not None
    return any(node.op is ops.LOOP for node in loop.region.walk())


def _write_loop(out: Writer, loop: Node, landing: Landing, end: str, cost: int = 0) -> None:
    position = out.name(ranges.counter(loop))
    with out.block(f"for (; {end and f'{position} < {end}'}; {position}++)"):
        if cost:
            out.spend(str(cost))
        _write_body(out, loop, landing)


def _write_vector_loop(out: Writer, loop: Node, landing: Landing, end: str) -> None:
    assert loop.region is not None
    nodes = list(loop.region.walk())
    # The flags are exact unless an arm is computed ahead of its test, or a NaN is compared.
    tests_data = any(value.type.dtype.kind == "b" for node in nodes for value in node.results)
    uses_flags = not tests_data and any(node in out.program.float_checks for node in nodes)
    uses_flags &= not any(node.op is ops.IF for node in nodes)
    position = out.name(ranges.counter(loop))
    if uses_flags:
        out.line("ff_clear_float_errors();")
    out.line("#pragma omp simd reduction(|: status)")
    lane = out.program.fresh("lane")
    header = f"for ({INDEX} {lane} = {position}; {lane} < {end}; {lane}++)"
    with out.block(header, float_errors=FloatErrors.FLAGS if uses_flags else FloatErrors.SELECTED):
        out.define(loop.region.params[0], lane, rebind=True)
        _write_body(out, loop, landing)
    out.line(f"{position} = ff_size_max({position}, {end});")
    if uses_flags:
        out.line("status |= ff_take_float_errors();")


def _write_body(out: Writer, loop: Node, landing: Landing) -> None:
    assert loop.region is not None
    lifetimes, label = out.program.lifetimes, out.program.fresh("next")
    carried = (value for value in landing.values if value in lifetimes.held)
    with out.block(in_loop=True):
        out.scope[loop.label] = attrs.evolve(landing, label=label)
        out.region(loop.region, lifetimes.at_label[loop.label].union(carried))
    out.line(f"{label}:;")
