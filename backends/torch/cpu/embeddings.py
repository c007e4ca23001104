"""The gradient of a large embedding table, most of whose cost is in taking fresh pages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from framefuse.backends.torch.cpu.memory import empty, is_plain, is_plain_on_cpu
from framefuse.graph import sizes
from framefuse.graph.ir import Node

LEAST_BYTES = 16 << 20  # `malloc` tends to keep the pages of smaller blocks


def substitute(node: Node) -> Callable[..., Any] | None:
    """What to call in place of the node's own target, if it looks up rows of such a table."""
    if node.call is None or node.call.target is not embedding or node.writes:
        return None
    indices, table, _, is_usual = _arguments(*node.args, **node.kwargs)
    if not is_usual or len(node.operands()) != 2 or not all(map(is_plain_on_cpu, (indices, table))):
        return None
    kind = table.type
    is_large = sizes.estimate(kind.size) * kind.element.itemsize >= LEAST_BYTES
    is_wide = kind.element in (torch.float32, torch.float64)
    return _look_up if is_large and is_wide and node.result.type.requires_grad else None


def _arguments(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> tuple[Any, Any, Any, bool]:
    return input, weight, padding_idx, max_norm is None and not (scale_grad_by_freq or sparse)


def _look_up(*args: Any, **kwargs: Any) -> Tensor:
    return Embedding.apply(*_arguments(*args, **kwargs)[:3])


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, indices: Tensor, table: Tensor, padding: int | None) -> Tensor:
        context.save_for_backward(indices)
        context.shape, context.padding = table.shape, padding
        context.set_materialize_grads(False)
        rows = embedding(indices, table, padding)
        return rows.detach()  # which autograd would otherwise take for a view

    @staticmethod
    def backward(context: Any, given: Tensor | None) -> Any:
        if given is None:
            return None, None, None
        (indices,), (count, width), padding = context.saved_tensors, context.shape, context.padding
        if torch.is_grad_enabled() or not is_plain(given, given.dtype):
            skipped = -1 if padding is None else padding % count
            return None, _BY_TORCH(given, indices, count, skipped, False), None
        total = empty((count, width), given.dtype).zero_()
        total.index_add_(0, indices.reshape(-1), given.reshape(-1, width))
        if padding is not None:
            total[padding] = 0
        return None, total, None


_BY_TORCH = torch.ops.aten.embedding_dense_backward
