"""`torch.utils.checkpoint`: its function is inlined between two marks for the backend."""

from __future__ import annotations

from typing import Any

import torch

from framefuse.runtime.tensors import begin_checkpoint, end_checkpoint
from framefuse.tracer.context import Context
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.models.torch.tensors import type_of
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import NONE, Const, Variable

_CHECKPOINT_OPTIONS = ("preserve_rng_state", "determinism_check", "debug", "early_stop")


@models_named("utils.checkpoint.checkpoint")
def _checkpoint(
    cx: Context, checkpoint: Const, function: Variable, /, *args: Any, **kwargs: Any
) -> Outcome:
    is_reentrant = cx.constant(kwargs.pop("use_reentrant", NONE))
    options = {
        name: cx.constant(kwargs.pop(name)) for name in _CHECKPOINT_OPTIONS if name in kwargs
    }
    if "context_fn" in kwargs:
        raise GraphBreak("checkpoint() is given a context_fn")
    is_untold, is_reentrant = is_reentrant is None, is_reentrant is None or is_reentrant
    if is_reentrant:  # it then gives the same gradients, as long as some argument needs one
        kinds = filter(None, (type_of(cx, arg) for arg in args))
        if kwargs or not any(kind.requires_grad for kind in kinds):
            raise GraphBreak("a reentrant checkpoint() has no argument that needs a gradient")
    if is_untold:
        cx.effect(_warn_as_torch_does, checkpoint)
    return inline_ours(cx, _run_marked, tuple(options.items()), function, *args, **kwargs)


def _warn_as_torch_does(checkpoint: Any) -> None:
    checkpoint(lambda anchor: None, torch.empty(0, requires_grad=True), preserve_rng_state=False)


def _run_marked(options: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    begin_checkpoint(options)
    result = function(*args, **kwargs)
    end_checkpoint()
    return result


models(begin_checkpoint)(lambda cx, options: cx.effect(begin_checkpoint, options))
models(end_checkpoint)(lambda cx: cx.effect(end_checkpoint, can_fail=False))
