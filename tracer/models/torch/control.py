"""torch's own control flow, which is plain Python here."""

from __future__ import annotations

from typing import Any

from framefuse.tracer.context import Context
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.variables import Const, Variable


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


@models_named("cond", "_higher_order_ops.cond.cond")
def _cond(cx: Context, function: Const, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return inline_ours(cx, _branch, *args, **kwargs)


@models_named("_higher_order_ops.while_loop.while_loop")
def _while_loop(cx: Context, function: Const, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return inline_ours(cx, _loop, *args, **kwargs)
