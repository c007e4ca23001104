"""Generators: a frame that is put away in the heap at each `yield`."""

from __future__ import annotations

import types
from collections.abc import Sequence

from framefuse.tracer.context import Context
from framefuse.tracer.models import polyfills
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.recipes import check_iterator
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Raised, Restart
from framefuse.tracer.state import Frame
from framefuse.tracer.variables import (
    ABSENT,
    NONE,
    Const,
    Field,
    Object,
    Suspended,
    Variable,
    is_const,
)

# A generator that stops inside a handler takes its exception with it. These pseudo-variables hold
# whichever of the two, its caller's or its own, is not the current one.
CALLERS, OWN = ".caller's exception", ".own exception"


def _exchange_exceptions(cx: Context, variables: dict[str, Variable], old: str, new: str) -> None:
    if old in variables:
        variables[new], resumed = cx.path.handling or NONE, variables.pop(old)
        cx.path.handling = None if resumed is NONE else resumed


def suspend(cx: Context, frame: Frame) -> Object:
    """Put the frame away in its generator, which is made at its first step."""
    _exchange_exceptions(cx, frame.variables, CALLERS, OWN)
    state = (frame.function, *frame.variables.values(), *frame.stack)
    saved = Suspended(state, (frame.program, frame.index, tuple(frame.variables)))
    generator = frame.generator or cx.new(types.GeneratorType, {})
    cx.path.set_field(generator, Field.FRAME, saved)
    if needs_closing(saved):
        cx.closing[generator] = None
    return generator


def _saved(cx: Context, generator: Variable) -> tuple[Object, Variable]:
    generator = cx.resolve(generator)
    if not isinstance(generator, Object) or cx.is_real(generator):
        raise GraphBreak("a generator from outside the compiled code is advanced")
    check_iterator(cx.path.heap[generator])
    saved = cx.field(generator, Field.FRAME)
    if saved is None or saved is ABSENT:
        raise GraphBreak("a generator is advanced while it runs")
    return generator, saved


def _restore(cx: Context, generator: Object, saved: Suspended, default: Variable | None) -> Frame:
    program, index, names = saved.form  # type: ignore[misc]
    function, *state = saved.parts
    cx.path.set_field(generator, Field.FRAME, ABSENT)
    variables, stack = dict(zip(names, state, strict=False)), state[len(names) :]
    _exchange_exceptions(cx, variables, OWN, CALLERS)
    return Frame(
        program, function, variables, stack, index, generator, default, isinstance(function, Const)
    )


def _has_started(saved: Suspended) -> bool:
    program, index, _ = saved.form  # type: ignore[misc]
    return program.steps[index].name == "yield"


def _is_delegating(saved: Suspended) -> bool:
    program, index, _ = saved.form
    return program.delegates_at(index)


@models(types.GeneratorType.send, types.GeneratorType.__next__)
def resume(
    cx: Context, generator: Variable, sent: Variable = NONE, *, default: Variable | None = None
) -> Outcome:
    generator, saved = _saved(cx, generator)
    if not isinstance(saved, Suspended):
        if default is None:
            raise cx.error(StopIteration())
        return default
    if not _has_started(saved) and not is_const(cx.resolve(sent), None):
        raise LeaveToRaise
    frame = _restore(cx, generator, saved, default)
    frame.stack.append(sent)
    frame.index += 1
    return frame


@models(types.GeneratorType.throw)
def _throw(cx: Context, generator: Variable, *thrown: Variable) -> Outcome:
    generator, saved = _saved(cx, generator)
    error = cx.resolve(thrown[1] if len(thrown) > 1 else thrown[0])
    if not isinstance(error, Object) or not issubclass(error.cls, BaseException):
        raise GraphBreak("a generator is thrown something that is not an exception instance")
    if isinstance(saved, Suspended):
        if _is_delegating(saved):
            raise Restart(saved.form[0], "an exception is thrown into its `yield from`")
        cx.path.frames.append(_restore(cx, generator, saved, None))
    raise Raised(error, is_new=False)


@models(types.GeneratorType.close)
def _close(cx: Context, generator: Variable) -> Outcome:
    generator, saved = _saved(cx, generator)
    if needs_closing(saved) or (isinstance(saved, Suspended) and _is_delegating(saved)):
        return inline_ours(cx, polyfills.close, generator)
    cx.path.set_field(generator, Field.FRAME, NONE)
    return NONE


def unclosed(cx: Context) -> list[Object]:
    """Those on this path that have a handler to run when they are dropped."""
    return [each for each in cx.closing if needs_closing(cx.path.field(each, Field.FRAME))]


def needs_closing(saved: Variable | None) -> bool:
    """Whether a generator is suspended under a handler, which runs when it is closed or freed."""
    if not isinstance(saved, Suspended):
        return False
    program, index, _ = saved.form  # type: ignore[misc]
    is_harmless = program.code == Sequence.__iter__.__code__  # it catches only IndexError
    return program.steps[index].handler is not None and not is_harmless
