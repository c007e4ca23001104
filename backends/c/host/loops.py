"""A loop: its carried values, and its passes on the pool if they are independent."""

from __future__ import annotations

import attrs

from framefuse.backends.c.host import control, costs, dependence, nests, passes
from framefuse.backends.c.host.assumptions import Assumptions, strongest
from framefuse.backends.c.host.writer import INDEX, Mode, Writer, declaration
from framefuse.backends.plan import ops as plan_ops
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Size
from framefuse.graph.types import ArrayType, contiguous_strides
from framefuse.runtime import logs

_LEAST_SHARED_WORK = 100_000  # some 20 microseconds
_LEAST_PASSES_OVER_KERNELS = 16  # with fewer, it is the kernels that use the threads
_CHUNKS_PER_THREAD = 16
_COPY_COST = 4  # work that saving one element must be repaid by


@attrs.frozen
class _Sharing:
    """How a loop can run on the pool.

    saved: if a check may fail, the arrays that the loop writes. They are copied beforehand, and put
    back for a run in order, which stops at the right pass.
    """

    assumed: Assumptions
    independence: dependence.Independence
    saved: tuple[Value, ...] | None
    surplus: Size  # the work beyond what pays for threads


def write_loop(out: Writer, loop: Node) -> None:
    assert loop.region is not None
    lifetimes = out.program.lifetimes
    if (swap := nests.plan_swap(out, loop)) is not None:
        _write_swapped(out, loop, swap)
        return
    if (sharing := _plan_sharing(out, loop)) is not None:
        _write_shared(out, loop, sharing)
        return
    results = control.declare(out, loop.results)
    polled = out.mode.polled_loop or (loop if "substitutes" in loop.kwargs else None)
    with out.block(polled_loop=polled):
        carried = control.declare(out, loop.region.params[1:])
        dying = lifetimes.before[loop] - lifetimes.at_label[loop.label]
        control.transfer(out, loop.args[1:], carried, dying)
        out.scope.update(carried.variables)
        out.define(loop.region.params[0], "0")
        passes.write_passes(
            out, loop, carried, "" if loop.args[0] is None else out.scalar(loop.args[0])
        )
        if loop.results:
            control.transfer(
                out, carried.values, results, frozenset(lifetimes.held).intersection(carried.values)
            )
    out.scope.update(results.variables)


def _write_swapped(out: Writer, loop: Node, swap: nests.Swap) -> None:
    tests = _tests(out, swap.assumed, swap.independence)
    with out.block(f"if ({' && '.join(tests) or 1})", assumed=swap.assumed):
        for node in swap.nodes:
            out.write_node(out, node)
    if tests:
        with out.block("else", may_share=False, plain=True):
            write_loop(out, loop)


def _tests(out: Writer, assumed: Assumptions, independence: dependence.Independence) -> list[str]:
    conditions = strongest([*assumed.conditions, *independence.conditions])
    return [*map(out.condition, conditions), *passes.apart(out, independence)]


def _plan_sharing(out: Writer, loop: Node) -> _Sharing | None:
    assert loop.region is not None
    if not out.mode.may_share:
        return None
    if not dependence.is_self_contained(loop):
        return _in_order(loop, _tie_between_passes(loop))
    nodes, count = list(loop.region.walk()), costs.trips(loop)
    assert count is not None
    has_kernels = any(node.op is plan_ops.KERNEL for node in nodes)
    if sizes.estimate(count) < (_LEAST_PASSES_OVER_KERNELS if has_kernels else 2):
        return None
    work = costs.likely_work(loop, out.knows)
    if not _may_reach(out, work - _LEAST_SHARED_WORK):
        return None
    assumed = Assumptions(loop, out.knows, by_pass=False)
    views, may_alias = out.program.lifetimes.views, out.program.aliases.may_alias
    independence = dependence.prove_independent(loop, views, may_alias, out.knows, assumed.simplify)
    if independence is None:
        return _in_order(loop, "one pass may write an element that another pass uses")
    checks = {node for node in nodes if node.on_error} - assumed.settled
    saved = tuple(a for a in independence.written if _is_seen(out, a, loop)) if checks else None
    surplus = work - _LEAST_SHARED_WORK - _COPY_COST * sum(array.type.size for array in saved or ())
    if not all(map(_is_dense, saved or ())) or not _may_reach(out, surplus):
        return None
    return _Sharing(assumed, independence, saved, surplus)


def _is_seen(out: Writer, array: Value, loop: Node) -> bool:
    """Whether anything could tell that passes after a failed one have written to it."""
    program = out.program
    may_alias, made = program.aliases.may_alias, program.producers.get(array)
    if program.has_handlers or made is None or made.op is not ops.EMPTY:
        return True
    calls = (node for node in program.graph.nodes if node.op is ops.CALL)
    accesses = dependence.accesses(loop, program.lifetimes.views)
    seen = [value for call in calls for value in call.operands()]
    seen += [access.array for access in accesses if not access.writes]
    return any(may_alias(array, value) for value in seen)


def _tie_between_passes(loop: Node) -> str:
    if costs.trips(loop) is None or dependence.leaves_early(loop):
        return "it may stop at any pass"
    if loop.results:
        return "each pass needs a value from the one before"
    return "it calls Python or BLAS, or chooses between arrays"


def _in_order(loop: Node, reason: str) -> _Sharing | None:
    logs.log("fusion", "%s: the loop is not threaded, as %s", loop.location, reason)
    return None


def _may_reach(out: Writer, surplus: Size) -> bool:
    """A size that has changed may well grow, but a short inner loop must not pay for the chance."""
    if out.mode.in_loop:
        return sizes.estimate(surplus) >= 0
    return not sizes.nonnegative(-1 - surplus)


def _is_dense(array: Value) -> bool:
    shape, strides = array.type.shape, array.type.strides
    order = sorted(range(len(shape)), key=lambda axis: -sizes.estimate(strides[axis]))
    return all(
        n == 1 or a == b for n, a, b in zip(shape, strides, contiguous_strides(shape, order))
    )


def _write_shared(out: Writer, loop: Node, sharing: _Sharing) -> None:
    tests = _tests(out, sharing.assumed, sharing.independence)
    is_worthwhile = f"{out.size(sharing.surplus)} >= 0"
    if sharing.saved is not None:
        tests.append(is_worthwhile)
    done = out.local("done", "int", "0").name
    with out.block(f"if ({' && '.join(tests) or 1})"):
        task, grain, captured = _define_task(out, loop, sharing.assumed)
        out.spend(out.size(sharing.surplus + _LEAST_SHARED_WORK))
        count = out.scalar(loop.args[0])
        most = f"ff_size_clamp({count} / {grain}, 1, {_CHUNKS_PER_THREAD} * ff_thread_count())"
        chunks = out.local("chunks", INDEX, f"{is_worthwhile} ? {most} : 1").name
        out.line(f"struct {task} shared = {{{', '.join([count, str(grain), chunks, *captured])}}};")
        spans = [
            f"{out.name(a)}, {out.size(a.type.size * a.type.dtype.itemsize)}"
            for a in sharing.saved or ()
        ]
        copies = [out.local("copy", "void *", f"ff_save({span})").name for span in spans]
        run = f"ff_engine->parallel_framed(frame, (ff_framed_task){task}, &shared, {chunks})"
        outcome = out.local(
            "outcome", "int", f"{' && '.join(copies) or 1} ? {run} : FF_FAILED"
        ).name
        out.line(f"{done} = !({outcome} & FF_FAILED);")
        for copy, span in zip(copies, spans):
            out.line(f"ff_restore({span}, {copy}, !{done});")
        out.line(f"if (FF_RARELY({outcome} & (FF_STOPPED | FF_NO_MEMORY))) return {outcome};")
        out.line(f"if ({done}) status |= {outcome};")
    if tests:
        is_rare = sharing.saved is None or isinstance(sharing.surplus, int)
        with out.block(f"if ({'FF_RARELY' * is_rare}(!{done}))", may_share=False, plain=is_rare):
            write_loop(out, loop)


def _define_task(out: Writer, loop: Node, assumed: Assumptions) -> tuple[str, int, list[str]]:
    """Its name, the passes that a chunk is a multiple of, and the variables that it needs."""
    assert loop.region is not None
    name, task = out.program.fresh("task"), Writer(out.program, out.write_node, parent=out)
    task.mode = Mode(
        assumed=assumed, in_task=True, may_share=False, polled_loop=out.mode.polled_loop
    )
    task.define(
        loop.region.params[0], "ff_share(shared->passes, shared->grain, shared->chunks, chunk)"
    )
    end = task.local(
        "end", INDEX, "ff_share(shared->passes, shared->grain, shared->chunks, chunk + 1)"
    )
    grain = passes.write_passes(task, loop, control.declare(task, ()), end.name)
    roots = {out.scope[root] for root in _sole_pointers(out, task)}
    members = "".join(
        f" {variable.c_type}{'restrict' * (variable in roots)} {variable.name};"
        for variable in task.captured
    )
    lines = [
        f"struct {name} {{ {INDEX} passes, grain, chunks;{members} }};",
        f"static int {name}(ff_frame *frame, struct {name} *restrict shared, {INDEX} chunk) {{",
        *(f"  {declaration(variable)} = shared->{variable.name};" for variable in task.captured),
        "  int status = 0;",
        "  int64_t fuel = FF_FUEL;",
        *task.lines,
        "  return status;",
        "}",
    ]
    out.program.definitions.append("\n".join([*lines, ""]))
    return name, grain, [variable.name for variable in task.captured]


def _sole_pointers(out: Writer, task: Writer) -> list[Value]:
    """The arrays that a task reaches through one captured pointer only."""
    arrays = [
        key
        for key, variable in out.scope.items()
        if isinstance(key, Value) and isinstance(key.type, ArrayType) and variable in task.captured
    ]
    may_alias = out.program.aliases.may_alias
    return [a for a in arrays if not any(b is not a and may_alias(a, b) for b in arrays)]
