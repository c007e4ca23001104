"""Models of torch's Python functions. They go by name, so that their modules need not load."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from torch import enable_grad

from framefuse.graph.types import OBJECT
from framefuse.runtime.sources import Attribute, Fixed
from framefuse.tracer.context import Context
from framefuse.tracer.models.calls import call
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import AnyModel, Model, Outcome
from framefuse.tracer.signals import LeaveToRaise
from framefuse.tracer.variables import NONE, Const, Unread, Variable, is_const

_MODELS: dict[str, Model] = {}
_HIDERS = ("torch._compile", "torch._dynamo.eval_frame")  # their wrappers keep torch's compiler out


def models_named(*names: str) -> Callable[[AnyModel], AnyModel]:
    """For a model that takes the function after the context. Names leave out "torch."."""

    def register(model: AnyModel) -> AnyModel:
        _MODELS.update({f"torch.{name}": model for name in names})
        return model

    return register


def model_of(target: object) -> Model | None:
    if type(target) is not types.FunctionType:
        return None
    home = str(target.__globals__.get("__name__"))
    if home in _HIDERS and str(target.__module__).startswith("torch.optim."):
        return _call_hidden
    is_torchs = home.partition(".")[0] == "torch"
    return _MODELS.get(f"{target.__module__}.{target.__qualname__}") if is_torchs else None


def _call_hidden(cx: Context, wrapper: Const, /, *args: Variable, **kwargs: Variable) -> Outcome:
    """`zero_grad`, and once torch's compiler has run, parts of each optimiser's step."""
    return call(cx, Unread(Attribute(Fixed(wrapper.value), "__wrapped__")), args, kwargs)


@models_named(
    # They tell torch's own compiler of what happens.
    "_dynamo.decorators.graph_break",
    "_dynamo.mutation_guard.GenerationTracker.tag",
    # They only look for a CUDA graph that is being captured.
    "optim.optimizer.Optimizer._accelerator_graph_capture_health_check",
    "optim.optimizer.Optimizer._cuda_graph_capture_health_check",
)
def _do_nothing(cx: Context, function: Const, /, *args: Variable, **kwargs: Variable) -> Variable:
    return NONE


@models_named("autograd.profiler.record_function.__enter__")
def _enter(cx: Context, function: Const, manager: Variable) -> Variable:
    return cx.effect(function.value, manager, returns=OBJECT)


@models_named("autograd.profiler.record_function.__exit__")
def _leave(cx: Context, function: Const, manager: Variable, *error: Variable) -> Variable:
    return cx.effect(function.value, manager, NONE, NONE, NONE, can_fail=False)


@models_named("distributions.utils.lazy_property.__get__")
def _lazy_property(
    cx: Context, function: Const, descriptor: Variable, instance: Variable, owner: Variable = NONE
) -> Outcome:
    """Through the class it gives a `property`, which is only ever asked whether it is lazy."""
    if is_const(cx.resolve(instance), None):
        return descriptor
    return inline_ours(cx, _compute_once, descriptor, instance)


def _compute_once(descriptor: Any, instance: Any) -> Any:
    with enable_grad():
        value = descriptor.wrapped(instance)
    setattr(instance, descriptor.wrapped.__name__, value)
    return value


@models_named("_check", "_check_value", "_check_type", "_check_index")
def _check(cx: Context, function: Const, cond: Variable, message: Variable = NONE) -> Variable:
    if cx.class_of(cond) is not bool or not cx.decide(cond, nested=False):
        raise LeaveToRaise
    return NONE
