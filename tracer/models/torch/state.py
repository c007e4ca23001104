"""torch's modes and switches. Its context managers are Python, and are inlined down to these."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, _sdpa_kernel

from framefuse.graph.types import OBJECT, ScalarType
from framefuse.runtime.guards import Equals
from framefuse.runtime.sources import Applied
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.torch.modes import Mode, thread_state
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models import cells, items
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import MODELS, Outcome, models, models_each
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import FALSE, NONE, TRUE, Const, Object, Variable

_STATE = Applied(thread_state, label="(grad mode, inference mode, autocast, dtype, torch's modes)")


def _present(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


# Answered by the mode.
_MODE_QUERIES = _present(
    torch._C,
    """
    is_grad_enabled is_inference_mode_enabled is_autocast_enabled get_autocast_dtype
    _is_any_autocast_enabled get_default_dtype _get_tracing_state _is_tracing
    _is_torch_function_mode_enabled _are_functorch_transforms_active _len_torch_dispatch_stack
    """,
)
_MODE_SETTERS = _present(torch._C, "_set_grad_enabled set_autocast_enabled set_autocast_dtype")
# Answered now, under a guard.
_SWITCHES = [
    *_present(torch._C, "_get_privateuse1_backend_name _is_autocast_available"),
    *_present(torch.cuda, "is_available is_bf16_supported device_count get_device_capability"),
    *_present(torch, "are_deterministic_algorithms_enabled get_default_device get_num_threads"),
    *_present(torch, "get_float32_matmul_precision"),
    *_present(torch._C, "_get_cudnn_enabled _get_cudnn_allow_tf32 _get_cublas_allow_tf32"),
    *_present(torch.distributed, "is_available is_initialized get_rank get_world_size"),
]
ENUMS = _present(torch._C, "_SDPBackend _ScalingType _SwizzleType")  # of pybind11's
# Made when the graph runs; with the class of the result.
_EFFECTS: dict[Any, Any] = {
    torch.autocast_increment_nesting: int,
    torch.autocast_decrement_nesting: int,
    torch.is_autocast_cache_enabled: bool,
    torch.set_autocast_cache_enabled: None,
    torch.clear_autocast_cache: None,
}
_PURE = (torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast)
_OVERRIDE_CHECKS = _present(
    torch._C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"
)


class _Saved(enum.Enum):
    MODE = enum.auto()  # a field of a context manager: the mode that it will restore


def knows(target: object) -> bool:
    """Whether it is a native function with a model here."""
    if type(target) is not types.BuiltinFunctionType:
        return False
    return (target.__module__ or "").startswith("torch") and target in MODELS


def _outside(cx: Context) -> Mode:
    found = cx.inputs.example(_STATE)
    cx.inputs.guard(Equals(_STATE, found))
    return Mode(*found)


def mode(cx: Context) -> Mode:
    return dict(cx.path.modes).get("torch") or _outside(cx)


def set_mode(cx: Context, new: Mode) -> None:
    if new != mode(cx):
        others = tuple(pair for pair in cx.path.modes if pair[0] != "torch")
        cx.path.modes = others if new == _outside(cx) else (*others, ("torch", new))


@models_each(*_MODE_QUERIES)
def _query_mode(cx: Context, target: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    current = mode(cx)
    if current.is_intercepted:
        raise GraphBreak("a mode or a transform of torch's is active")
    with current.entered():
        return cx.fold(target, *args, **kwargs)


@models_each(*_MODE_SETTERS)
def _change_mode(cx: Context, target: Any, /, *args: Variable) -> Variable:
    current, given = mode(cx), [cx.constant(arg) for arg in args]
    if len(given) > 1 and given[0] not in ("cpu", "cuda"):
        raise GraphBreak(f"autocast on {given[0]} is not modelled")
    with current.entered():
        cx.fold(target, *args)
        changed = Mode(*thread_state(), current.gradients_vary)  # type: ignore[call-arg]
    cx.effect(target, *map(Const, given), can_fail=False)
    set_mode(cx, changed)
    return NONE


@functools.cache
def _asking(target: Any, *args: Any) -> Applied:
    return Applied(functools.partial(target, *args), label=f"torch's {target.__name__}()")


@models_each(*_SWITCHES)
def _read_switch(cx: Context, target: Any, /, *args: Variable) -> Variable:
    return cx.inputs.read(_asking(target, *map(cx.constant, args)))


@models_named("onnx.is_in_onnx_export")
def _read_named_switch(cx: Context, function: Const) -> Variable:
    return _read_switch(cx, function.value)


@models_named("nn.attention._cur_sdpa_kernel_backends", "nn.attention._sdpa_kernel")
def _switch_kernels(cx: Context, function: Const, /, *args: Variable) -> Variable:
    return cx.effect(function.value, *args, returns=OBJECT, can_fail=False)


@models_named("random.manual_seed")
def _seed(cx: Context, function: Const, /, *args: Variable, **kwargs: Variable) -> Variable:
    return cx.effect(function.value, *args, returns=OBJECT, named=kwargs)


@models_named("nn.attention.sdpa_kernel")
def _choose_kernels(
    cx: Context, function: Const, /, backends: Variable, set_priority: Variable = FALSE
) -> Outcome:
    if cx.class_of(backends) not in (list, SDPBackend):
        raise GraphBreak("sdpa_kernel() is given neither a backend nor a list")
    return inline_ours(cx, _with_attention_kernels, backends, set_priority)


def _with_attention_kernels(backends: Any, set_priority: bool) -> Iterator[dict[Any, Any]]:
    previous = _cur_sdpa_kernel_backends(set_priority)
    _sdpa_kernel(backends if type(backends) is list else [backends], set_priority)
    try:
        yield {}
    finally:
        _sdpa_kernel(previous, set_priority)


for _enum in ENUMS:  # it differs from that of `type` only for methods
    MODELS[type(_enum).__getattribute__] = MODELS[type.__getattribute__]


@models_each(*_EFFECTS)
def _effect(cx: Context, target: Any, /, *args: Variable) -> Variable:
    returns = _EFFECTS[target] and ScalarType(_EFFECTS[target])
    return cx.effect(target, *args, returns=returns, can_fail=False)


@models_each(*_PURE)
def _fold(cx: Context, target: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    try:
        return cx.fold(target, *args, **kwargs)
    except RuntimeError:
        raise LeaveToRaise from None


@models_each(*_OVERRIDE_CHECKS)
def _has_override(cx: Context, target: Any, /, *args: Variable) -> Variable:
    given = items.sequence_items(cx, *args) if target is torch._C._has_torch_function else args
    for each in map(cx.resolve, given):
        if not library_of(each) and hasattr(cx.class_of(each), "__torch_function__"):
            raise GraphBreak(f"a {cx.class_of(each).__name__} overrides torch's functions")
    return TRUE if mode(cx).is_intercepted else FALSE


@models(torch.compiler.is_compiling)
def _is_compiling(cx: Context) -> Variable:
    """torch's optimisers would take its word to count their steps in single precision."""
    caller = getattr(cells.home(cx, cx.path.frame.function), "example", None)
    return Const(
        not getattr(caller, "__globals__", {}).get("__name__", "").startswith("torch.optim")
    )


@models(torch._C._log_api_usage_once)
def _ignore(cx: Context, *args: Variable) -> Variable:
    return NONE


@models(torch.inference_mode.__enter__)
def _enter_inference(cx: Context, manager: Variable) -> Variable:
    manager, outer = cx.resolve(manager), mode(cx)
    assert isinstance(manager, Object)
    is_on = bool(cx.constant(MODELS[getattr](cx, manager, Const("mode"))))  # type: ignore[arg-type]
    cx.effect(torch.inference_mode.__enter__, manager, can_fail=False)
    cx.path.set_field(manager, _Saved.MODE, Const(outer))
    set_mode(cx, attrs.evolve(outer, inference=is_on, grad=not is_on))
    return NONE


@models(torch.inference_mode.__exit__)
def _leave_inference(cx: Context, manager: Variable, *error: Variable) -> Variable:
    saved = cx.field(cx.resolve(manager), _Saved.MODE)  # type: ignore[arg-type]
    if saved is None:
        raise GraphBreak("an inference_mode that was entered outside the graph is left")
    cx.effect(torch.inference_mode.__exit__, manager, NONE, NONE, NONE, can_fail=False)
    set_mode(cx, attrs.evolve(cx.constant(saved), gradients_vary=mode(cx).gradients_vary))
    return NONE
