"""Follows an exception that tracing saw raised, from frame to frame, to its handler."""

from __future__ import annotations

from framefuse.graph.ir import Node
from framefuse.tracer import constants, exits
from framefuse.tracer.context import Context
from framefuse.tracer.models import classes, objects
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Raised, Restart
from framefuse.tracer.variables import NONE, TRUE, Const, Field, Object, Variable, is_const


def instance_of(cx: Context, raised: Variable) -> Variable:
    """What `raise` makes of its operand, or of its cause."""
    raised = cx.resolve(raised)
    if is_const(raised, None):
        return raised
    cls = cx.class_of(raised)
    if issubclass(cls, BaseException) and isinstance(raised, Object) and not cx.is_real(raised):
        return raised
    if issubclass(cls, type) and issubclass(cls := cx.constant(raised), BaseException):
        makers = (cx.resolve(classes.lookup(cx, cls, name)) for name in ("__new__", "__init__"))
        if constants.is_frozen_class(cls) or all(isinstance(maker, Const) for maker in makers):
            return objects.allocate(cx, raised)
    if issubclass(cls, BaseException):
        raise GraphBreak(f"a {cls.__name__} is raised in a way that is not modelled")
    raise LeaveToRaise


def throw(cx: Context, raised: Raised) -> Node | None:
    """Move the path to the handler. If there is none, return the node that ends the path."""
    path, error = cx.path, raised.error
    in_generator = any(frame.generator is not None for frame in path.frames)
    if raised.is_new and not path.is_protected() and not in_generator:
        return exits.raising_step_node(cx)
    if raised.is_new or path.field(error, Field.RAISED_AT) is None:
        path.set_field(error, Field.RAISED_AT, Const(path.location()))
    if raised.is_new and path.handling is not None and path.handling is not error:
        path.set_field(error, "__context__", path.handling)
    while path.frames:
        frame = path.frame
        if (handler := frame.step.handler) is not None:
            frame.stack[handler.depth :] = [Const(0), error] if handler.pushes_position else [error]
            frame.index = handler.target
            return None
        if frame.generator is not None:
            if issubclass(error.cls, StopIteration):
                raise Restart(frame.program, "StopIteration is raised inside it")
            path.set_field(frame.generator, Field.FRAME, NONE)
            if frame.is_ours:  # the builtin would go on after the exception
                path.set_field(frame.generator, Field.STALE, TRUE)
        path.frames.pop()
    return exits.error_node(cx, error)
