"""Half precision: computed in float32, with each call's result rounded as torch rounds it."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np
import torch

from framefuse.backends.torch.groups import packed
from framefuse.graph import ops
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Value
from framefuse.graph.types import ArrayType

# For each dtype of torch's: what its memory is to a kernel, and the primitives to and from that.
_FORMATS = {
    torch.float16: (np.dtype(np.float16), ops.CAST, ops.CAST),
    torch.bfloat16: (np.dtype(np.uint16), ops.TO_BFLOAT16, ops.FROM_BFLOAT16),
}

# rounded(x, element=): x as it is after a trip through that dtype. Kernels never see this op.
ROUNDED = ops.Op("rounded", ops.Kind.ELEMENTWISE)


def is_half(kind: Any) -> bool:
    return getattr(kind, "element", None) in _FORMATS


def stored_dtype(kind: Any) -> np.dtype[Any]:
    return _FORMATS[kind.element][0] if is_half(kind) else kind.dtype


def narrow(builder: Builder, value: Value, element: torch.dtype) -> Value:
    dtype, op, _ = _FORMATS[element]
    return builder.emit(op, value, type=attrs.evolve(packed(value.type), dtype=dtype))


def widen(builder: Builder, value: Value, element: torch.dtype, kind: ArrayType) -> Value:
    return builder.emit(_FORMATS[element][2], value, type=kind)
