"""`torch.autograd.Function`: its forward is traced, and its backward attached to the results."""

from __future__ import annotations

import inspect
import threading
import weakref
from typing import Any

import attrs
import torch
from torch import no_grad
from torch.autograd.function import Function, FunctionCtx

from framefuse.graph.types import OBJECT
from framefuse.tracer.constants import is_plain_data
from framefuse.tracer.context import Context
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models import classes, items, tables
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.models.torch import state
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import Const, Data, Tuple, Variable

_handover = threading.local()  # from `_attach` to the forward that it calls
_stand_ins: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


@models(Function.apply.__func__)
def _apply(cx: Context, owner: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    cls, mode = cx.constant(owner), state.mode(cx)
    is_split = cls.setup_context is not Function.setup_context
    if is_split:
        args, kwargs = _with_defaults(cx, cls.forward, args, kwargs)
    if kwargs or mode.is_intercepted or mode.gradients_vary:
        raise GraphBreak(f"{cls.__name__}.apply is called in a way that is not modelled")
    needs = Tuple(tuple(Const(_requires_grad(cx, arg)) for arg in args))
    return inline_ours(cx, _run_forward, owner, is_split, needs, *args)


def _with_defaults(cx: Context, forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    try:
        bound = inspect.signature(forward).bind(*args, **kwargs)
    except TypeError:
        raise LeaveToRaise from None
    bound.apply_defaults()
    if not all(isinstance(arg, Variable) or is_plain_data(arg) for arg in bound.args):
        raise GraphBreak(f"a default of {forward.__qualname__} is not a constant")
    return [arg if isinstance(arg, Variable) else cx.wrap(arg) for arg in bound.args], bound.kwargs


def _requires_grad(cx: Context, variable: Variable) -> bool:
    variable = cx.resolve(variable)
    if library_of(variable) is None and issubclass(cx.class_of(variable), torch.Tensor):
        raise GraphBreak(f"a {cx.class_of(variable).__name__} is passed to an autograd.Function")
    return library_of(variable) is not None and variable.value.type.requires_grad  # type: ignore[attr-defined]


def _run_forward(cls: Any, is_split: bool, needs: tuple[bool, ...], /, *args: Any) -> Any:
    context = FunctionCtx()
    context.needs_input_grad = needs
    with no_grad():
        if is_split:
            result = cls.forward(*args)
            cls.setup_context(context, args, result)
        else:
            result = cls.forward(context, *args)
    return _attach(cls, context, result, *args)


def _attach(cls: Any, context: FunctionCtx, result: Any, /, *args: Any) -> Any:
    """What `cls.apply(*args)` returns, given what its forward did."""
    if cls not in _stand_ins:
        _stand_ins[cls] = _stand_in(weakref.ref(cls))
    _handover.done = context, result
    return _stand_ins[cls].apply(*args)


def _stand_in(original: Any) -> type:
    def forward(real: Any, *args: Any) -> Any:
        (context, result), _handover.done = _handover.done, None
        for name, value in vars(context).items():
            if name != "needs_input_grad":
                setattr(real, name, value)
        real._traced_function = original()  # which the backward pass must keep alive
        return result

    def backward(real: Any, *gradients: Any) -> Any:
        cls = real._traced_function
        return (cls.vjp if cls.vjp is not Function.vjp else cls.backward)(real, *gradients)

    body = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(Function)(original().__name__, (Function,), body)


@models(_attach)
def _attach_model(
    cx: Context, owner: Variable, context: Variable, result: Variable, /, *args: Variable
) -> Variable:
    mode, result = state.mode(cx), cx.resolve(result)
    is_recorded = mode.grad and any(_requires_grad(cx, arg) for arg in args)
    notes = tables.entries(cx, classes.namespace(cx, cx.resolve(context)))  # type: ignore[arg-type]
    marked = items.sequence_items(cx, notes.get("non_differentiable", Tuple(())))
    constant = [getattr(cx.resolve(each), "value", None) for each in marked]

    def type_of(output: Variable) -> Any:
        output = cx.resolve(output)
        if not isinstance(output, Data) or library_of(output) is None:
            return output.value if isinstance(output, Const) else OBJECT
        kind = output.value.type
        is_inexact = kind.element.is_floating_point or kind.element.is_complex
        has_gradient = is_recorded and is_inexact and output.value not in constant
        cls = torch.Tensor if kind.cls is torch.nn.Parameter else kind.cls
        return attrs.evolve(kind, cls=cls, requires_grad=has_gradient)

    is_many = isinstance(result, Tuple)
    returns = tuple(map(type_of, result.parts)) if is_many else type_of(result)  # type: ignore[attr-defined]
    operands = cx.make_real([owner, context, result, *args])
    outputs = result.parts if is_many else (result,)  # type: ignore[attr-defined]
    shared = [each.value for each in map(cx.resolve, (*outputs, *args)) if library_of(each)]  # type: ignore[attr-defined]
    attached = cx.builder.library_call(_attach, operands, {}, returns, aliases=shared, effect=True)
    if "dirty_tensors" in notes:
        state.set_mode(cx, attrs.evolve(mode, gradients_vary=True))
    return cx.wrap(attached)
