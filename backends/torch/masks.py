"""Prepares the mask of `scaled_dot_product_attention` once, for all the layers that share it.

torch turns a mask of bools into one that it adds on every call, and gives up its fused kernels for
a mask that is broadcast along its last axis.
"""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch.nn.functional import scaled_dot_product_attention

from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.plan.rewriting import regions
from framefuse.backends.torch.groups import is_tensor
from framefuse.graph import ops
from framefuse.graph.ir import Call, Graph, Node, Value
from framefuse.graph.types import contiguous_strides


def share_attention_masks(graph: Graph) -> None:
    constants = _made_from_nothing(graph)
    for region in regions(graph):
        nodes: list[Node] = []
        prepared: dict[tuple[Value, torch.dtype], Value] = {}
        for node in region.nodes:
            if _may_change_masks(node):
                prepared.clear()
            if not _has_mask_of_bools(node, constants):
                nodes.append(node)
                continue
            assert node.call is not None
            key = node.kwargs["attn_mask"], node.result.type.element
            if key not in prepared:
                prepared[key] = Value(_additive_type(*key))
                nodes.append(Node(ops.CALL, key, {}, (prepared[key],), call=Call(_additive, ((),))))
            kind = node.result.type  # another kernel may lay the result out otherwise
            is_contiguous = kind.strides == contiguous_strides(kind.shape)
            call = attrs.evolve(node.call, target=_contiguously) if is_contiguous else node.call
            kwargs = node.kwargs | {"attn_mask": prepared[key]}
            nodes.append(attrs.evolve(node, kwargs=kwargs, call=call))
        region.nodes = nodes


def _is_of_bools(value: Any) -> bool:
    return isinstance(value, Value) and getattr(value.type, "element", None) is torch.bool


def _may_change_masks(node: Node) -> bool:
    if node.call is None:
        return True
    sets_mode = node.call.effect and not node.results and is_library_call(node)
    return sets_mode or any(map(_is_of_bools, node.writes))


def _made_from_nothing(graph: Graph) -> set[Value]:
    """The tensors that come from numbers alone."""
    found: set[Value] = set()
    for node in graph.nodes:
        is_pure = node.call is not None and not node.call.effect
        if is_pure and all(each in found for each in node.operands() if is_tensor(each)):
            found.update(node.results)
    return found


def _has_mask_of_bools(node: Node, constants: set[Value]) -> bool:
    """With dropout, another kernel would draw other numbers.

    But a constant mask that is alike for all keys stands for none: libraries make it only while
    `is_compiling()`. Their eager code takes a fused kernel, and draws that one's numbers.
    """
    if node.call is None or node.call.target is not scaled_dot_product_attention:
        return False
    mask: Any = node.kwargs.get("attn_mask")
    if node.result.type.cls is not torch.Tensor or not _is_of_bools(mask):
        return False
    stands_for_none = mask in constants and mask.type.strides[-1:] == (0,)
    return stands_for_none or node.kwargs.get("dropout_p", 0) == 0


def _additive_type(mask: Value, dtype: torch.dtype) -> Any:
    kind = mask.type
    shape = (
        *(n if step != 0 else 1 for n, step in zip(kind.shape[:-2], kind.strides)),
        *kind.shape[-2:],
    )
    return attrs.evolve(kind, shape=shape, strides=contiguous_strides(shape), element=dtype)


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    compact = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-2])]
    blocked = torch.full(compact.shape, -torch.inf, dtype=dtype, device=mask.device)
    return blocked.masked_fill_(compact, 0)


def _contiguously(*args: Any, **kwargs: Any) -> torch.Tensor:
    return scaled_dot_product_attention(*args, **kwargs).contiguous()
