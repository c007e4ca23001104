"""`contextvars.ContextVar`. Changes are made when the graph runs, and remembered while tracing."""

from __future__ import annotations

from contextvars import Context as EmptyContext
from contextvars import ContextVar, Token
from typing import Any

from framefuse.graph.types import OBJECT
from framefuse.runtime.sources import MISSING, Applied
from framefuse.tracer.context import Context
from framefuse.tracer.models.registry import models
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import NONE, Field, Object, Variable, is_absent


def _value(variable: ContextVar[Any]) -> Any:
    return variable.get(MISSING)


def _held(cx: Context, variable: Variable) -> tuple[Object, Variable]:
    """The variable, and what it was last set to, or ABSENT."""
    variable = cx.resolve(variable)
    if not isinstance(variable, Object) or variable.source is None:
        raise GraphBreak("a ContextVar is not one from outside the compiled code")
    source = Applied(_value, variable.source, label=f"{variable.source}.get()")
    return variable, cx.path.field(variable, Field.CONTENTS) or cx.inputs.lookup(source)


def _default(variable: ContextVar[Any]) -> Any:
    return EmptyContext().run(variable.get)


@models(ContextVar.get)
def _get(cx: Context, variable: Variable, *default: Variable) -> Variable:
    variable, found = _held(cx, variable)
    if not is_absent(found) or default:
        return default[0] if is_absent(found) else found
    assert variable.source is not None
    found = cx.inputs.lookup(Applied(_default, variable.source))
    if is_absent(found):
        raise LeaveToRaise
    return found


@models(ContextVar.set)
def _set(cx: Context, variable: Variable, value: Variable) -> Variable:
    variable, previous = _held(cx, variable)
    real = cx.effect(ContextVar.set, variable, value, returns=OBJECT, can_fail=False)
    cx.inputs.note_write(variable)
    cx.path.set_field(variable, Field.CONTENTS, value)
    return cx.new(Token, {Field.REAL: real, Field.CONTENTS: previous})


@models(ContextVar.reset)
def _reset(cx: Context, variable: Variable, token: Variable) -> Variable:
    variable, token = _held(cx, variable)[0], cx.resolve(token)
    previous = cx.path.field(token, Field.CONTENTS) if isinstance(token, Object) else None
    if previous is None:
        raise GraphBreak("a ContextVar is reset to what it held outside the compiled code")
    cx.effect(ContextVar.reset, variable, token)
    cx.path.set_field(variable, Field.CONTENTS, previous)
    return NONE
