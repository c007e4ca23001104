"""torch's functions that take the user's."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from framefuse.graph.types import TensorType, contiguous_strides
from framefuse.runtime.tensors import begin_checkpoint, end_checkpoint
from framefuse.tracer.context import Context
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.models.torch import state
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import FALSE, NONE, Const, Variable

_CHECKPOINT_OPTIONS = ("preserve_rng_state", "determinism_check", "debug", "early_stop")


def _tensor_type(cx: Context, variable: Variable) -> TensorType | None:
    variable = cx.resolve(variable)
    return variable.value.type if library_of(variable) else None  # type: ignore[attr-defined]


@models_named("utils.checkpoint.checkpoint")
def _checkpoint(cx: Context, _: Const, function: Variable, /, *args: Any, **kwargs: Any) -> Outcome:
    is_reentrant = cx.constant(kwargs.pop("use_reentrant", NONE))
    options = {
        name: cx.constant(kwargs.pop(name)) for name in _CHECKPOINT_OPTIONS if name in kwargs
    }
    if is_reentrant is None or "context_fn" in kwargs:
        raise GraphBreak("checkpoint() is given a context_fn, or not told use_reentrant")
    if is_reentrant:  # it then gives the same gradients, as long as some argument needs one
        kinds = filter(None, (_tensor_type(cx, arg) for arg in args))
        if kwargs or not any(kind.requires_grad for kind in kinds):
            raise GraphBreak("a reentrant checkpoint() has no argument that needs a gradient")
    return inline_ours(cx, _run_marked, tuple(options.items()), function, *args, **kwargs)


def _run_marked(options: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    begin_checkpoint(options)
    result = function(*args, **kwargs)
    end_checkpoint()
    return result


models(begin_checkpoint)(lambda cx, options: cx.effect(begin_checkpoint, options))
models(end_checkpoint)(lambda cx: cx.effect(end_checkpoint, can_fail=False))


@models_named("nn.attention.flex_attention.flex_attention")
def _flex_attention(cx: Context, target: Const, /, *args: Variable, **kwargs: Variable) -> Variable:
    """torch applies the user's `score_mod` and `mask_mod`, which it requires to be pure."""
    code = target.value.__code__
    named = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
    kinds = [_tensor_type(cx, named.get(name, NONE)) for name in ("query", "key", "value")]
    query, _, value = kinds
    mode = state.mode(cx)
    is_autocast = any(enabled for enabled, _ in mode.autocast)
    wants_more = cx.constant(named.get("return_lse", FALSE)) or "return_aux" in named
    if query is None or value is None or None in kinds or wants_more or is_autocast:
        raise GraphBreak("flex_attention is called in a way that is not modelled")
    shape = (*query.shape[:-1], value.shape[-1])
    returns = attrs.evolve(
        query,
        shape=shape,
        strides=query.strides if shape == query.shape else contiguous_strides(shape),
        cls=torch.Tensor,
        requires_grad=mode.grad and any(kind and kind.requires_grad for kind in kinds),
    )
    result = cx.effect(target.value, *args, returns=returns, named=kwargs)
    if mode.grad and not returns.requires_grad:  # a tensor that `score_mod` captures may
        state.set_mode(cx, attrs.evolve(mode, gradients_vary=True))
    return result
