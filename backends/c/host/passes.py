"""A run of a loop's passes on one thread: polled, without hoisted checks, and in vectors."""

from __future__ import annotations

import attrs

from framefuse.backends.c.host import costs, dependence, float_checks, ranges, vectors
from framefuse.backends.c.host.assumptions import Assumptions, strongest
from framefuse.backends.c.host.control import Landing
from framefuse.backends.c.host.writer import INDEX, FloatErrors, Writer
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import Interval, interval
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Condition

_MOST_UNPOLLED = 30  # operations for each element of an array
_FEWEST_WATCHED = 100  # operations that pay for clearing and reading the flags


def write_passes(out: Writer, loop: Node, landing: Landing, end: str) -> None:
    """From the counter's present value up to `end`, which is empty for no limit."""
    assert loop.region is not None
    if out.mode.float_errors is FloatErrors.TESTED and _flags_tell(out, loop):
        out.line("ff_clear_float_errors();")
        with out.changed(float_errors=FloatErrors.FLAGS):
            write_passes(out, loop, landing, end)
        out.line("status |= ff_take_float_errors();")
        return
    calls = any(node.op is ops.CALL for node in loop.region.walk())
    if out.mode.plain or not end or calls or not vectors.is_innermost(loop):
        _write_polled(out, loop, landing, end)
        return
    own_symbol = ranges.counter(loop)

    def is_fixed(symbol: sizes.Symbol) -> bool:
        return out.knows(symbol) and symbol is not own_symbol and symbol not in landing.variables

    assumed = Assumptions(loop, is_fixed, by_pass=True, given=out.mode.assumed)
    independence = None
    if vectors.suits_vectors(out, loop, assumed):
        views, may_alias = out.program.lifetimes.views, out.program.aliases.may_alias
        independence = dependence.prove_independent(
            loop, views, may_alias, is_fixed, assumed.simplify
        )
    if independence is None and _has_inner_loop(loop):
        _write_polled(out, loop, landing, end)
        return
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


def _flags_tell(out: Writer, loop: Node) -> bool:
    assert loop.region is not None
    if not any(node in out.program.float_checks for node in loop.region.walk()):
        return False
    is_long = sizes.estimate(costs.likely_work(loop, out.knows)) >= _FEWEST_WATCHED
    return is_long and float_checks.only_errors_raise_flags(loop.region)


def _write_polled(
    out: Writer, loop: Node, landing: Landing, end: str, *, vector: bool = False
) -> None:
    position, cost = out.name(ranges.counter(loop)), costs.pass_cost(loop.region)
    count = costs.trips(loop)
    write = _write_vector_loop if vector else _write_loop
    if costs.fixed_cost(loop) is not None:
        write(out, loop, landing, end)
    elif count is None or dependence.leaves_early(loop) or (_has_inner_loop(loop) and not vector):
        _write_loop(out, loop, landing, end, cost)
    elif cost <= _MOST_UNPOLLED and _is_one_sweep(count, out.program.extents):
        out.spend(f"({end} - {position}) * {cost}")
        write(out, loop, landing, end)
    else:
        with out.block(f"while ({position} < {end})"):
            strip = max(costs.FUEL // cost, 1) if not vector else costs.FUEL
            stop = out.local(
                "stop", INDEX, f"{position} + ff_size_min({end} - {position}, {strip})"
            )
            out.spend(f"({stop.name} - {position}) * {cost}")
            write(out, loop, landing, stop.name)


def _is_one_sweep(count: sizes.Size, extents: set[sizes.Symbol]) -> bool:
    """Whether it is about the length of an array: as with a kernel, a signal can wait for that."""
    bound = interval(count, known=dict.fromkeys(extents, Interval(0, costs.FUEL)))
    return bound.high <= 2 * costs.FUEL


def _has_inner_loop(loop: Node) -> bool:
    assert loop.region is not None
    return any(node.op is ops.LOOP for node in loop.region.walk())


def _write_loop(out: Writer, loop: Node, landing: Landing, end: str, cost: int = 0) -> None:
    position = out.name(ranges.counter(loop))
    if out.mode.in_vectors:
        out.line(f"#pragma GCC unroll {costs.trips(loop)}")
    with out.block(f"for (; {end and f'{position} < {end}'}; {position}++)"):
        if cost:
            out.spend(str(cost))
        _write_body(out, loop, landing)


def _write_vector_loop(out: Writer, loop: Node, landing: Landing, end: str) -> None:
    vectors.write_vector_loop(out, loop, end, lambda: _write_body(out, loop, landing))


def _write_body(out: Writer, loop: Node, landing: Landing) -> None:
    assert loop.region is not None
    lifetimes, label = out.program.lifetimes, out.program.fresh("next")
    carried = (value for value in landing.values if value in lifetimes.held)
    with out.block(in_loop=True):
        out.scope[loop.label] = attrs.evolve(landing, label=label)
        out.region(loop.region, lifetimes.at_label[loop.label].union(carried))
    out.line(f"{label}:;")
