"""`torch.utils.checkpoint`: its function is inlined between two marks for the backend."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import batch_norm

from framefuse.graph.ir import Node, Value
from framefuse.runtime.tensors import begin_checkpoint, end_checkpoint
from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.torch.tensors import is_tensor
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.models.torch.tensors import type_of
from framefuse.tracer.signals import GraphBreak, Restart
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
    settings = tuple(options.items())
    return inline_ours(cx, _run_marked, settings, is_reentrant, function, *args, **kwargs)


def _warn_as_torch_does(checkpoint: Any) -> None:
    checkpoint(lambda anchor: None, torch.empty(0, requires_grad=True), preserve_rng_state=False)


def _run_marked(
    options: Any, is_reentrant: bool, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    begin_checkpoint(options, *args)
    result = function(*args, **kwargs)
    _check_effects(is_reentrant)
    end_checkpoint()
    return result


def _check_effects(is_reentrant: bool) -> None:
    """Leaves the call to torch if its effects depend on how torch runs the function."""


@models(_check_effects)
def _check_effects_model(cx: Context, is_reentrant: Variable) -> Variable:
    nodes, culprit = _since_mark(cx), program_of(_run_marked.__code__)
    if _ends_with_a_write(nodes):
        raise Restart(culprit, "the function of a checkpoint() changes a tensor from outside")
    if cx.constant(is_reentrant) and _stores_recorded_tensor(nodes):
        raise Restart(culprit, "the function of a reentrant checkpoint() stores a tensor")
    return NONE


def _since_mark(cx: Context) -> list[Node]:
    """The calls of the innermost checkpoint, without marks. Empty if it began before a break."""
    found: list[Node] = []
    depth = 0
    for node in cx.regions.body.walk_back():
        target = node.call and node.call.target
        if target is begin_checkpoint and not depth:
            return found[::-1]
        if target is begin_checkpoint or target is end_checkpoint:
            depth += 1 if target is end_checkpoint else -1
        elif target is not None:
            found.append(node)
    return []


def _ends_with_a_write(nodes: list[Node]) -> bool:
    """torch's second run stops at the last tensor that it saved, so it may skip a write or not.

    It does get through a batch norm, which saves some of its results.
    """
    own: set[Value] = set()
    is_written = False
    for node in nodes:
        if own.issuperset(node.aliases):
            own.update(node.results)
        is_written |= not own.issuperset(node.writes)
        if node.call and node.call.target is batch_norm and _is_recorded(node.result):
            is_written = False
    return is_written


def _stores_recorded_tensor(nodes: list[Node]) -> bool:
    """The reentrant form records nothing in its first run, so such a tensor has no gradient."""
    stores = (n for n in nodes if n.call and n.call.effect and not any(map(is_tensor, n.results)))
    made = {result for node in nodes for result in node.results if _is_recorded(result)}
    return any(made.intersection(node.operands()) for node in stores)


def _is_recorded(value: Value) -> bool:
    return is_tensor(value) and value.type.requires_grad


@models(begin_checkpoint)
def _begin(cx: Context, options: Variable, /, *args: Variable) -> Variable:
    return cx.effect(begin_checkpoint, options, *(arg for arg in args if type_of(cx, arg)))


models(end_checkpoint)(lambda cx: cx.effect(end_checkpoint, can_fail=False))
