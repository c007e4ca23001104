"""`flex_attention` in a graph, as torch's plain calls. Imported only once torch has been."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
from torch import Tensor


@attrs.frozen(eq=False, repr=False)
class FlexAttention:
    """Takes the queries, keys and values, then what `score_mod` and `mask_mod` captured.

    modification: a graph of those two functions. From the score, its four indices and what they
        captured, it gives the changed score and whether it is kept, or None if all are.
    wanted: whether each of these follows the result: the log-sum-exp, and the greatest score.
    order: the axes of the result, from the slowest in memory to the fastest.
    """

    modification: Any
    scale: float
    wanted: tuple[bool, bool]
    order: tuple[int, ...]

    def __repr__(self) -> str:
        return "flex_attention"

    @property
    def changes_scores(self) -> bool:
        return self.modification.nodes[-1].args[0] is not self.modification.inputs[0]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *captured: Any) -> Any:
        with torch.autocast(query.device.type, enabled=False):
            is_simple = not (self.changes_scores or any(self.wanted) or query.requires_grad)
            attend = self._masked if is_simple and key.shape == value.shape else self._unfused
            result, *rest = attend(query, key, value, captured)
        if not result.permute(self.order).is_contiguous():
            options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
            result = torch.empty_permuted(result.shape, self.order, **options).copy_(result)
        return result, *rest

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, captured: Any) -> list[Tensor]:
        """torch's fused attention can do this, and never stores the scores."""
        _, kept = self._modified(query.new_zeros(()), query, key, captured)
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": query.size(1) != key.size(1)}
        if kept is not None:
            kept = kept[tuple(slice(None if stride else 1) for stride in kept.stride()[:2])]
            may_be_causal = kept.is_cpu and kept.shape == (1, 1, *[key.size(2)] * 2)
            is_causal = may_be_causal and torch.equal(kept, torch.ones_like(kept).tril_())
            options |= {"is_causal": True} if is_causal else {"attn_mask": kept.contiguous()}
        key, value = (each.expand(query.size(0), -1, -1, -1) for each in (key, value))
        return [torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)]

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor, captured: Any) -> list[Tensor]:
        if (group := query.size(1) // key.size(1)) > 1:
            key, value = (each.repeat_interleave(group, 1) for each in (key, value))
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ key.to(wide).mT * self.scale
        logits, kept = self._modified(scores, query, key, captured)
        logits = (logits if kept is None else torch.where(kept, logits, -math.inf)).to(wide)
        peak = logits.detach().amax(-1)
        is_empty = peak == -math.inf
        logits = logits.masked_fill(is_empty[..., None], 0)  # so that no gradient is NaN
        weights = logits.softmax(-1).masked_fill(is_empty[..., None], 0)
        results = [weights.to(value.dtype) @ value]
        if self.wanted[0]:
            results.append(logits.logsumexp(-1).masked_fill(is_empty, -math.inf))
        return results + [peak] * self.wanted[1]

    def _modified(self, scores: Tensor, query: Tensor, key: Tensor, captured: Any) -> Any:
        has_mask = self.modification.nodes[-1].args[1] is not None

        def modify(*point: Tensor) -> tuple[Tensor, ...]:
            return self.modification.replay(*point, *captured)[1 : 2 + has_mask]

        for axis in reversed(range(4)):
            mapped = [0 if scores.ndim else None, *(0 if k == axis else None for k in range(4))]
            modify = torch.vmap(modify, tuple(mapped))
        indices = (torch.arange(n, device=query.device) for n in (*query.shape[:3], key.size(2)))
        return (*modify(scores, *indices), None)[:2]


def subscript(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]`, without asking for the values of the tensors in the key, as `vmap` needs."""
    items = key if type(key) is tuple else (key,)
    tensor = tensor[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)]
    axes = [item for item in items if not isinstance(item, int)]
    indices: list[Tensor | None] = []
    for item in axes:
        count = tensor.ndim - len(axes) + 1 if item is Ellipsis else 1
        indices += [item if isinstance(item, Tensor) else None] * count
    return torch.ops.aten.index.Tensor(tensor, indices)
