"""Runs one step of a path symbolically. A handler moves the stack; models give the meaning."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

from framefuse.graph import ops
from framefuse.graph.ir import Node, Region
from framefuse.graph.types import ArrayType
from framefuse.tracer import exits, unwinding
from framefuse.tracer.code import intrinsics
from framefuse.tracer.code.intrinsics import EXHAUSTED
from framefuse.tracer.context import Context
from framefuse.tracer.models import cells, generators, items, local_classes, numeric, tables
from framefuse.tracer.models.calls import call
from framefuse.tracer.recipes import OUTER_EXCEPTION
from framefuse.tracer.signals import Fork, GraphBreak, LeaveToRaise, OverBudget, Raised
from framefuse.tracer.state import CLASS_HEADER, Frame, Path
from framefuse.tracer.variables import (
    ABSENT,
    NONE,
    TRUE,
    Const,
    Field,
    Object,
    Variable,
    is_absent,
    is_const,
)

Handler = Callable[[Context, Frame, Any], int | None]
_HANDLERS: dict[str, Handler] = {}
_CALLS = ("apply", "call", "call_unpacked")
_DEEPEST = 40  # replay is Python source, which cannot be indented without end
_STAY = -1  # from a handler that has moved the frames itself; None means the next step
_UNLIKELY_ALLOCATION = 2**32  # elements; a `try` around this may be waiting for MemoryError


class _Ended(Exception):
    """The path leaves the graph."""

    def __init__(self, node: Node) -> None:
        self.node = node


def step(cx: Context, path: Path) -> list[Path] | None:
    """None if the same path goes on; otherwise the paths that do, of which there may be none."""
    frame = path.frames[-1]
    current = frame.program.steps[frame.index]
    cx.begin_step(path)
    try:
        try:
            following = _HANDLERS[current.name](cx, frame, current.argument)
            if following != _STAY:
                frame.index = frame.index + 1 if following is None else following
        except Raised as raised:
            if (node := unwinding.throw(cx, raised)) is not None:
                raise _Ended(node) from None
    except Fork as fork:
        return _split(cx, path, fork)
    except GraphBreak as reason:
        if any(each.program.flow.only_raises(each.index) for each in path.frames):
            last = exits.raising_step_node(cx)  # building an error message is no cause for a break
        else:
            last = exits.break_node(cx, reason, resumes=current.name in _CALLS)
    except LeaveToRaise:
        last = exits.raising_step_node(cx)
    except _Ended as ended:
        last = ended.node
    else:
        path.answers = ()
        return None
    path.place.region.nodes.append(last)
    return []


def _split(cx: Context, path: Path, fork: Fork) -> list[Path]:
    if sum(outer.op is ops.IF for outer in cx.regions.enclosing(path.place.region)) > _DEEPEST:
        raise OverBudget(f"its branches on data nest more than {_DEEPEST} deep")
    cx.forks += 1
    node = Node(ops.IF, (fork.condition,), {"expected": fork.nested}, region=Region())
    node.location = cx.builder.location
    arm = path.copy()
    arm.place = cx.regions.open(path.place, node)
    arm.answers += (fork.nested,)
    path.answers += (not fork.nested,)
    return [arm, path]


def handles(name: str) -> Callable[[Handler], Handler]:
    return lambda handler: _HANDLERS.setdefault(name, handler)


# The stack


@handles("const")
def _const(cx: Context, frame: Frame, value: Any) -> None:
    frame.stack.append(cx.wrap(value) if type(value) in (tuple, slice) else Const(value))


@handles("pop")
def _pop(cx: Context, frame: Frame, _: None) -> None:
    frame.stack.pop()


@handles("copy")
def _copy(cx: Context, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@handles("swap")
def _swap(cx: Context, frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


@handles("spread")
def _spread(cx: Context, frame: Frame, _: None) -> None:
    """Replace a tuple with its items, the first on top."""
    frame.stack[-1:] = reversed(items.sequence_items(cx, frame.stack[-1]))


@handles("unsupported")
def _unsupported(cx: Context, frame: Frame, name: str) -> None:
    raise GraphBreak(f"the instruction {name} is not traced")


# Variables


@handles("load")
def _load(cx: Context, frame: Frame, name: str) -> None:
    frame.stack.append(cells.bound(cx, frame.variables.get(name, ABSENT)))


@handles("take")
def _take(cx: Context, frame: Frame, name: str) -> None:
    frame.stack.append(frame.variables.pop(name, ABSENT))


@handles("store")
def _store(cx: Context, frame: Frame, name: str) -> None:
    held = frame.variables[name] = frame.stack.pop()
    if is_absent(held):
        del frame.variables[name]


@handles("delete")
def _delete(cx: Context, frame: Frame, name: str) -> None:
    cells.bound(cx, frame.variables.get(name, ABSENT))
    del frame.variables[name]


@handles("make_cell")
def _make_cell(cx: Context, frame: Frame, name: str) -> None:
    frame.variables[name] = cells.new_cell(cx, frame.variables.get(name, ABSENT))


@handles("load_cell")
def _load_cell(cx: Context, frame: Frame, name: str) -> None:
    frame.stack.append(cells.contents(cx, frame.variables[name], name))


@handles("store_cell")
def _store_cell(cx: Context, frame: Frame, name: str) -> None:
    cells.store(cx, frame.variables[name], frame.stack[-1])
    frame.stack.pop()


@handles("delete_cell")
def _delete_cell(cx: Context, frame: Frame, name: str) -> None:
    cells.contents(cx, frame.variables[name], name)
    cells.store(cx, frame.variables[name], ABSENT)


@handles("load_global")
def _load_global(cx: Context, frame: Frame, name: str) -> None:
    frame.stack.append(cells.load_global(cx, frame.function, name))


@handles("store_global")
def _store_global(cx: Context, frame: Frame, name: str) -> None:
    tables.store(cx, cells.globals_of(cx, frame.function), name, frame.stack[-1])
    frame.stack.pop()


@handles("delete_global")
def _delete_global(cx: Context, frame: Frame, name: str) -> None:
    raise GraphBreak(f"the global {name} is deleted")


# The body of a class


@handles("load_namespace")
def _load_namespace(cx: Context, frame: Frame, _: None) -> None:
    frame.stack.append(local_classes.namespace(frame))


@handles("load_name")
def _load_name(cx: Context, frame: Frame, name: str) -> None:
    found = tables.entry(cx, local_classes.namespace(frame), name)
    frame.stack.append(cells.load_global(cx, frame.function, name) if is_absent(found) else found)


@handles("load_name_or_cell")
def _load_name_or_cell(cx: Context, frame: Frame, name: str) -> None:
    found = tables.entry(cx, local_classes.namespace(frame), name.partition(" ")[0])
    frame.stack.append(
        cells.contents(cx, frame.variables[name], name) if is_absent(found) else found
    )


@handles("store_name")
def _store_name(cx: Context, frame: Frame, name: str) -> None:
    tables.store(cx, local_classes.namespace(frame), name, frame.stack[-1])
    frame.stack.pop()


# Functions


@handles("load_function")
def _load_function(cx: Context, frame: Frame, _: None) -> None:
    frame.stack.append(frame.function)


@handles("make_function")
def _make_function(cx: Context, frame: Frame, _: None) -> None:
    home = cells.home(cx, frame.function)
    fields: dict[Any, Variable] = {"__code__": frame.stack.pop(), Field.HOME: home}
    frame.stack.append(cx.new(types.FunctionType, fields))


@handles("function_attribute")
def _function_attribute(cx: Context, frame: Frame, name: str) -> None:
    function = frame.stack[-1]
    assert isinstance(function, Object)
    held = frame.stack.pop(-2)
    if name == "__annotations__":  # the compiler gives names and values in turn
        flat = items.sequence_items(cx, held)
        held = tables.new_dict(cx, dict(zip(map(cx.constant, flat[::2]), flat[1::2], strict=True)))
    cx.path.set_field(function, name, held)


@handles("apply")
def _apply(cx: Context, frame: Frame, argument: tuple[Any, tuple[int, ...]]) -> int | None:
    function, order = argument
    operands = frame.stack[len(frame.stack) - len(order) :]
    return _invoke(cx, frame, len(order), [Const(function)], [operands[k] for k in order], {})


@handles("call")
def _call(cx: Context, frame: Frame, argument: tuple[int, tuple[str, ...] | None]) -> int | None:
    count, names = argument
    taken = count + 2 + (names is None)
    operands = frame.stack[-taken:]
    if names is None:
        names = cx.constant(operands.pop())
    split = len(operands) - len(names)
    keywords = dict(zip(names, operands[split:], strict=True))
    return _invoke(cx, frame, taken, operands[:2], operands[2:split], keywords)


@handles("call_unpacked")
def _call_unpacked(cx: Context, frame: Frame, _: None) -> int | None:
    *callee, positional, keywords = frame.stack[-4:]
    named = {} if is_absent(keywords) else tables.entries(cx, cx.resolve(keywords))  # type: ignore[arg-type]
    function = cx.resolve(next(slot for slot in callee if not is_absent(slot)))
    if numeric.is_opaque(cx.resolve(positional)) and isinstance(function, Const):
        unpacking = [Const(intrinsics.call_with_items)]
        return _invoke(cx, frame, 4, unpacking, [function, positional], named)
    return _invoke(cx, frame, 4, callee, items.sequence_items(cx, positional), named)


def _invoke(
    cx: Context,
    frame: Frame,
    taken: int,
    slots: Sequence[Variable],
    args: Sequence[Variable],
    kwargs: dict[str, Variable],
) -> int | None:
    """`slots` hold the callee, and an empty slot or its first argument."""
    callee, *bound = [slot for slot in slots if not is_absent(slot)]
    nodes = cx.path.place.region.nodes
    before = len(nodes)
    cx.builder.location = cx.path.location()
    try:
        outcome = call(cx, callee, (*bound, *args), kwargs)
    except Raised as raised:
        if not raised.is_new:  # it was thrown into a generator, whose frame now runs
            frame.pop_many(taken)
        raise
    finally:
        cx.count_nodes(len(nodes) - before)
        if len(nodes) > before and (cx.path.is_protected() or generators.unclosed(cx)):
            _protect(cx, nodes[before:])
    frame.pop_many(taken)
    if isinstance(outcome, Frame):
        cx.path.frames.append(outcome)
        return _STAY
    frame.stack.append(outcome)
    return None


def _protect(cx: Context, nodes: Sequence[Node]) -> None:
    """Under a handler, a node that raises leaves the graph with what the handler needs."""
    for node in nodes:
        if _may_raise(node):
            node.on_error = exits.error_node(cx)


def _may_raise(node: Node) -> bool:
    assert node.call is not None
    if node.call.effect or node.call.can_fail:
        return node.call.can_fail
    for kind in (result.type for result in node.results):
        if isinstance(kind, ArrayType):
            if not isinstance(kind.size, int) or kind.size > _UNLIKELY_ALLOCATION:
                return not any(isinstance(value.type, ArrayType) for value in node.operands())
    return False


@handles("return")
def _return(cx: Context, frame: Frame, _: None) -> int:
    result, path = frame.stack[-1], cx.path
    if len(path.frames) == 1:
        raise _Ended(exits.return_node(cx, result))
    if CLASS_HEADER in frame.variables:
        return _deliver(path, local_classes.finish(cx, frame))
    if frame.generator is None:
        return _deliver(path, result)
    has_value = not is_const(result, None)
    path.set_field(frame.generator, Field.FRAME, NONE)
    if frame.default is not None:
        return _deliver(path, frame.default)
    path.frames.pop()
    raise Raised(cx.new_error(StopIteration, [result] if has_value else []), is_new=False)


def _deliver(path: Path, result: Variable) -> int:
    path.frames.pop()
    path.frame.stack.append(result)
    path.frame.index += 1
    return _STAY


@handles("begin_generator")
def _begin_generator(cx: Context, frame: Frame, _: None) -> int:
    return _deliver(cx.path, generators.suspend(cx, frame))


@handles("yield")
def _yield(cx: Context, frame: Frame, _: None) -> int:
    result = frame.stack.pop()
    generators.suspend(cx, frame)
    return _deliver(cx.path, result)


# Jumps


@handles("jump")
def _jump(cx: Context, frame: Frame, argument: tuple[int]) -> int:
    return argument[0]


@handles("branch")
def _branch(cx: Context, frame: Frame, argument: tuple[int, bool]) -> int | None:
    target, expected = argument
    flag = frame.stack[-1]
    if isinstance(flag, Const):
        answer = flag.value
    else:
        flow = frame.program.flow
        nested = expected if flow.rank[target] < flow.rank[frame.index + 1] else not expected
        # A guard on a loop's own test would fix its trip count.
        answer = cx.decide(flag, nested=nested, may_guard=not flow.may_leave_loop(frame.index))
    frame.stack.pop()
    return target if answer == expected else None


@handles("next_item")
def _next_item(cx: Context, frame: Frame, argument: tuple[int]) -> int | None:
    item = cx.excluding(frame.stack[-1], Const(EXHAUSTED))
    if item is None:
        frame.pop_many(2)
        return argument[0]
    frame.stack[-1] = item
    return None


# Exceptions


@handles("raise")
def _raise(cx: Context, frame: Frame, count: int) -> None:
    if not count:
        if cx.path.handling is None:
            raise GraphBreak("an exception that a caller is handling is raised again")
        raise Raised(cx.path.handling, is_new=False)  # type: ignore[arg-type]
    if not cx.path.is_protected():
        raise LeaveToRaise
    error, *cause = (unwinding.instance_of(cx, held) for held in frame.stack[-count:])
    if not isinstance(error, Object):
        raise LeaveToRaise
    if cause:
        cx.path.set_field(error, "__cause__", *cause)
        cx.path.set_field(error, "__suppress_context__", TRUE)
    raise Raised(error)


@handles("reraise")
def _reraise(cx: Context, frame: Frame, _: None) -> None:
    raise Raised(cx.resolve(frame.stack[-1]), is_new=False)  # type: ignore[arg-type]


@handles("begin_handler")
def _begin_handler(cx: Context, frame: Frame, _: None) -> None:
    if frame.generator is not None and generators.CALLERS not in frame.variables:
        frame.variables[generators.CALLERS], cx.path.handling = cx.path.handling or NONE, None
    frame.stack.insert(-1, cx.path.handling or OUTER_EXCEPTION)
    cx.path.handling = frame.stack[-1]


@handles("end_handler")
def _end_handler(cx: Context, frame: Frame, _: None) -> None:
    previous = frame.stack.pop()
    if previous is OUTER_EXCEPTION:
        previous = frame.variables.pop(generators.CALLERS, NONE)
    cx.path.handling = None if previous is NONE else previous
