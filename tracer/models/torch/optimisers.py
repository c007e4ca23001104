"""What torch's optimisers need besides arithmetic. Their Python is inlined."""

from __future__ import annotations

from typing import Any

from framefuse.tracer.context import Context
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.variables import Const, Variable


def _grouped(tensorlistlist: Any, with_indices: bool = False) -> dict[Any, Any]:
    """The columns of these rows, by the device and dtype in the first row. Empty rows stay so."""
    groups: dict[Any, Any] = {}
    for column, tensor in enumerate(tensorlistlist[0]):
        key = tensor.device, tensor.dtype
        if key not in groups:
            groups[key] = [[] for _ in tensorlistlist], []
        rows, indices = groups[key]
        for row, given in zip(rows, tensorlistlist):
            if given:
                row.append(given[column])
        if with_indices:
            indices.append(column)
    return groups


@models_named("utils._foreach_utils._group_tensors_by_device_and_dtype")
def _group(cx: Context, function: Const, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return inline_ours(cx, _grouped, *args, **kwargs)
