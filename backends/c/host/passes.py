"""A run of a loop's passes on one thread: polled, without hoisted checks, and in vectors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from framefuse.backends.c.host import (
    costs,
    dependence,
    float_checks,
    lookahead,
    ranges,
    strips,
    vectors,
)
from framefuse.backends.c.host.assumptions import Assumptions, strongest
from framefuse.backends.c.host.control import Landing
from framefuse.backends.c.host.lanes import Unsuited
from framefuse.backends.c.host.writer import INDEX, FloatErrors, Writer
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import Interval, interval
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Condition

_MOST_UNPOLLED = 30  # operations for each element of an array
_LONGEST_ARRAY = 2**40
_TIGHTEST_ROLLED = 14  # operations in a pass
_FEWEST_WATCHED = 100  # operations that pay for clearing and reading the flags


def write_passes(out: Writer, loop: Node, landing: Landing, end: str) -> int:
    """From the counter's present value up to `end`, which is empty for no limit.

    Returns how many passes run as one strip.
    """
    assert loop.region is not None
    own_symbol = ranges.counter(loop)

    knows = out.present_knowledge()

    def is_fixed(symbol: sizes.Symbol) -> bool:
        return knows(symbol) and symbol is not own_symbol and symbol not in landing.variables

    calls = any(node.op is ops.CALL for node in loop.region.walk())
    is_optimised = bool(end) and not calls and not out.mode.plain
    is_innermost = is_optimised and vectors.is_innermost(loop)
    has_strips = is_optimised and strips.is_promising(loop)
    if not is_innermost and not has_strips:
        with _watching_flags(out, loop):
            _write_polled(out, loop, landing, end)
        return 1
    assumed = Assumptions(loop, is_fixed, by_pass=True, given=out.mode.assumed)
    is_vector = is_innermost and vectors.suits_vectors(out, loop, assumed)
    independence = None
    if is_vector or (has_strips and dependence.is_closed(loop)):
        views, may_alias = out.program.lifetimes.views, out.program.aliases.may_alias
        independence = dependence.prove_independent(
            loop, views, may_alias, is_fixed, assumed.simplify
        )
    is_vector = is_vector and independence is not None
    if has_strips and not is_vector:
        with contextlib.suppress(Unsuited), out.attempt():
            strip = functools.partial(strips.Strip, out, loop, is_fixed, independence is not None)
            _write_in_strips(out, loop, landing, end, _Version(assumed, independence), strip)
            return strips.length(loop)
    with _watching_flags(out, loop):
        if is_vector or not _has_inner_loop(loop):
            version = _Version(assumed, independence if is_vector else None)
            _write_versions(out, loop, landing, end, version)
        else:
            _write_polled(out, loop, landing, end)
    return 1


@attrs.frozen
class _Version:
    """What the fast version of a loop takes for granted."""

    assumed: Assumptions
    independence: dependence.Independence | None

    def requirements(self, out: Writer, loop: Node) -> tuple[list[Condition], list[str]]:
        """The conditions that limit its passes, and tests for all else."""
        extra = self.independence.conditions if self.independence else ()
        conditions = strongest([*self.assumed.conditions, *extra])
        limits = [each for each in conditions if ranges.counter(loop) in sizes.symbols(each.size)]
        tests = [out.condition(each) for each in conditions if each not in limits]
        return limits, tests + (apart(out, self.independence) if self.independence else [])


def _write_versions(out: Writer, loop: Node, landing: Landing, end: str, fast: _Version) -> None:
    (limits, tests), vector = fast.requirements(out, loop), fast.independence is not None
    is_sweep = any(_keeps_within_an_array(limit, ranges.counter(loop)) for limit in limits)
    if not limits and not tests:
        with out.block(assumed=fast.assumed):
            _write_polled(out, loop, landing, end, vector=vector)
        return
    if out.mode.in_loop and not vector and _has_length_from_data(loop):
        # Such rows tend to be short, so that finding the range would cost more than it saves.
        tests += map(out.condition, _over_all_passes(limits, loop))
        with out.block(
            f"if (__builtin_expect({' && '.join(tests) or 1}, 1))", assumed=fast.assumed
        ):
            _write_polled(out, loop, landing, end, is_sweep=is_sweep)
        with out.block("else"):
            _write_polled(out, loop, landing, end)
        return
    position = out.name(ranges.counter(loop))
    first, last = _fast_range(out, limits, ranges.counter(loop), end)
    with out.block("for (;;)"):
        applies = " && ".join([f"{position} == {first}", *tests])
        with out.block(f"if ({applies})", assumed=fast.assumed):
            _write_polled(out, loop, landing, last, vector=vector)
        out.line(f"if (__builtin_expect({position} >= {end}, 1)) break;")
        stop = out.local("stop", INDEX, f"{position} < {first} ? {first} : {end}").name
        _write_polled(out, loop, landing, stop)


def _keeps_within_an_array(limit: Condition, counter: sizes.Symbol) -> bool:
    """Whether it bounds the counter from above, and not merely to prevent overflow."""
    slope, rest = sizes.split_linear(limit.size, counter)  # type: ignore[misc]
    return slope < 0 and getattr(rest, "constant", rest) < _LONGEST_ARRAY  # type: ignore[operator]


def _has_length_from_data(loop: Node) -> bool:
    count = costs.trips(loop)
    assert count is not None
    return any(s.hint is None and s.upper is None for s in sizes.symbols(count))


def _over_all_passes(limits: list[Condition], loop: Node) -> list[Condition]:
    last = ranges.last_pass(loop)
    lines: list[Any] = [sizes.split_linear(limit.size, ranges.counter(loop)) for limit in limits]
    return strongest([Condition(min(slope, 0) * last + rest, ">=") for slope, rest in lines])


def _write_in_strips(
    out: Writer,
    loop: Node,
    landing: Landing,
    end: str,
    fast: _Version,
    strip: Callable[[], strips.Strip],
) -> None:
    limits, tests = fast.requirements(out, loop)
    position = out.name(ranges.counter(loop))
    first, last = _fast_range(out, limits, ranges.counter(loop), end)
    tests += [f"{position} >= {first}", f"{last} - {first} >= {strips.length(loop)}"]
    with out.block("for (;;)", may_share=False):
        stop = out.local("stop", INDEX, f"{position} < {first} ? {first} : {end}").name
        with out.block(f"if ({' && '.join(tests)})", assumed=fast.assumed):
            if out.mode.float_errors is FloatErrors.FLAGS:
                out.line("status |= ff_take_float_errors();")
            with out.changed(float_errors=FloatErrors.TESTED):
                if not strip().write(last, stop, lambda: _write_body(out, loop, landing)):
                    raise Unsuited
            out.line("ff_clear_float_errors();")
        out.line(f"if (__builtin_expect({position} >= {end}, 1)) break;")
        with out.changed(plain=isinstance(costs.trips(loop), int)):
            _write_polled(out, loop, landing, stop)


@contextlib.contextmanager
def _watching_flags(out: Writer, loop: Node) -> Iterator[None]:
    if out.mode.float_errors is not FloatErrors.TESTED or not _flags_tell(out, loop):
        yield
        return
    out.line("ff_clear_float_errors();")
    with out.changed(float_errors=FloatErrors.FLAGS):
        yield
    out.line("status |= ff_take_float_errors();")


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
    out: Writer,
    loop: Node,
    landing: Landing,
    end: str,
    *,
    vector: bool = False,
    is_sweep: bool = False,
) -> None:
    position, cost = out.name(ranges.counter(loop)), costs.pass_cost(loop.region)
    count = costs.trips(loop)
    write = _write_vector_loop if vector else _write_loop
    if costs.fixed_cost(loop) is not None:
        write(out, loop, landing, end)
    elif count is None or dependence.leaves_early(loop) or (_has_inner_loop(loop) and not vector):
        _write_loop(out, loop, landing, end, cost)
    elif cost <= _MOST_UNPOLLED and (is_sweep or _is_one_sweep(count, out.program.extents)):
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


def _is_tight(loop: Node) -> bool:
    """Whether it is long, and its jump back is a good part of a pass."""
    count = costs.trips(loop)
    if count is None or _has_inner_loop(loop) or _has_length_from_data(loop):
        return False
    return costs.pass_cost(loop.region) <= _TIGHTEST_ROLLED and sizes.estimate(count) >= 64


def _write_loop(out: Writer, loop: Node, landing: Landing, end: str, cost: int = 0) -> None:
    position, fetch_ahead = out.name(ranges.counter(loop)), lookahead.prepare(out, loop)
    if out.mode.in_vectors:
        out.line(f"#pragma GCC unroll {costs.trips(loop)}")
    elif not cost and out.mode.assumed is not None and not out.mode.plain and _is_tight(loop):
        out.line("#pragma GCC unroll 4")
    with out.block(f"for (; {end and f'{position} < {end}'}; {position}++)"):
        if cost:
            out.spend(str(cost))
        fetch_ahead()
        _write_body(out, loop, landing)


def _write_vector_loop(out: Writer, loop: Node, landing: Landing, end: str) -> None:
    vectors.write_vector_loop(out, loop, landing, end, lambda: _write_body(out, loop, landing))


def _write_body(out: Writer, loop: Node, landing: Landing) -> None:
    assert loop.region is not None
    lifetimes, label = out.program.lifetimes, out.program.fresh("next")
    carried = (value for value in landing.values if value in lifetimes.held)
    with out.block(in_loop=True):
        if out.mode.polled_loop is loop:
            _poll_with_substitutes(out, loop)
        out.scope[loop.label] = attrs.evolve(landing, label=label)
        out.region(loop.region, lifetimes.at_label[loop.label].union(carried))
    out.line(f"{label}:;")


def _poll_with_substitutes(out: Writer, loop: Node) -> None:
    """After Ctrl-C the user's arrays must hold the passes that were done."""
    lifetimes = out.program.lifetimes
    with out.block("if (FF_RARELY(fuel < 0) && ff_refuel(frame, &fuel))"):
        for each in loop.kwargs["substitutes"]:
            owner, kind = lifetimes.owner(each.original), each.original.type
            is_gone = owner in lifetimes.held and owner not in lifetimes.at_label[loop.label]
            if out.knows(each.original) and not is_gone:
                span = out.size(kind.size * kind.dtype.itemsize)
                target, source = out.name(each.original), out.name(each.carried)
                out.line(f"__builtin_memmove({target}, {source}, {span});")
        out.line("return FF_FAILED;")
