"""`flex_attention`: one call in the graph, which applies the user's pure functions when it runs."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np
import torch

from framefuse.graph.types import contiguous_strides
from framefuse.tracer.context import Context
from framefuse.tracer.models.torch import state
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.models.torch.tensors import type_of
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import FALSE, NONE, Const, Variable, is_const

_FOR_MASKS_ALONE = {"query", "key", "value", "block_mask", "scale", "enable_gqa"}


@models_named("nn.attention.flex_attention.flex_attention")
def _flex_attention(cx: Context, target: Const, /, *args: Variable, **kwargs: Variable) -> Variable:
    code, mode = target.value.__code__, state.mode(cx)
    named = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
    kinds = [type_of(cx, named.get(name, NONE)) for name in ("query", "key", "value")]
    query, _, value = kinds
    is_plain = not any(enabled for enabled, _ in mode.autocast) and not mode.is_intercepted
    if query is None or value is None or None in kinds or not is_plain or "return_aux" in named:
        raise GraphBreak("flex_attention is called in a way that is not modelled")
    shape = (*query.shape[:-1], value.shape[-1])
    result = attrs.evolve(
        query,
        shape=shape,
        strides=query.strides if shape == query.shape else contiguous_strides(shape),
        cls=torch.Tensor,
        requires_grad=mode.grad and any(kind and kind.requires_grad for kind in kinds),
    )
    given = {name: each for name, each in named.items() if not is_const(cx.resolve(each), None)}
    if given.keys() <= _FOR_MASKS_ALONE and len(named) == len(args) + len(kwargs):
        return cx.effect(masked_attention, returns=result, named=given)
    returns: Any = result
    if cx.constant(named.get("return_lse", FALSE)):
        element = torch.promote_types(query.element, torch.float32)
        rows = {"shape": shape[:-1], "strides": contiguous_strides(shape[:-1])}
        dtype = np.dtype(f"f{element.itemsize}")
        returns = result, attrs.evolve(result, element=element, dtype=dtype, **rows)  # type: ignore[arg-type]
    outcome = cx.effect(target.value, *args, returns=returns, named=kwargs)
    if mode.grad and not result.requires_grad:  # a tensor that `score_mod` captures may
        state.set_mode(cx, attrs.evolve(mode, gradients_vary=True))
    return outcome


def masked_attention(
    query: Any, key: Any, value: Any, block_mask: Any = None, **options: Any
) -> torch.Tensor:
    """With no `score_mod`, torch's fused attention can do it, and never stores the scores."""
    from torch.nn.attention import flex_attention as flex

    if not _is_ordinary(query, key, value, block_mask, options.get("enable_gqa", False)):
        return flex.flex_attention(query, key, value, block_mask=block_mask, **options)
    if block_mask is not None:
        lengths = (*query.shape[:3], key.shape[2])
        mask = flex.create_mask(block_mask.mask_mod, *lengths, device=query.device)
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:2])]
        is_square = mask.shape[:2] == (1, 1) and lengths[2] == lengths[3]
        is_causal = is_square and torch.equal(mask, torch.ones_like(mask).tril_())
        options |= {"is_causal": True} if is_causal else {"attn_mask": mask}
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
    return result if result.stride() == query.stride() else torch.empty_like(query).copy_(result)


def _is_ordinary(query: Any, key: Any, value: Any, block_mask: Any, enable_gqa: bool) -> bool:
    """Whether `flex_attention` would accept these, and do nothing special with them."""
    tensors = (query, key, value)
    if any(each.ndim != 4 or each.dtype != query.dtype for each in tensors):
        return False
    if query.is_cpu and any(each.requires_grad for each in tensors):
        return False
    batch, heads, rows, width = query.shape
    wanted = (batch, key.shape[1] if enable_gqa else heads, key.shape[2], width)
    return key.shape == value.shape == wanted and (
        block_mask is None
        or (
            block_mask.shape[-2:] == (rows, key.shape[2])
            and block_mask.kv_num_blocks.device == query.device
        )
    )
