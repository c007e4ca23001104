"""Under `mode="max-autotune"`, a large matrix product goes to cuBLAS or to us by measurement."""

from __future__ import annotations

import importlib
import math
import time
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.autotune import Autotuner
from framefuse.backends.triton.compiler import triton_version
from framefuse.backends.triton.devices import Gpu
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.backends.triton.products import beats_library, is_quick
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.ops import OPS
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType
from framefuse.runtime import diskcache
from framefuse.runtime.logs import log

_SAMPLES, _REPEATS = 3, 8


def wins_against_cupy(tuner: Autotuner, matmul: Node) -> bool:
    """Sizes that vary, vectors and other dtypes than floats are left to the rule of thumb."""
    values, gpu = (*matmul.args, matmul.result), tuner.device
    assert isinstance(gpu, Gpu)
    is_fixed = all(isinstance(size, int) for value in values for size in value.sizes())
    are_matrices = all(operand.type.ndim > 1 for operand in matmul.args)
    if is_quick(matmul) or not (is_fixed and are_matrices and values[0].type.dtype.kind == "f"):
        return beats_library(matmul)
    kinds = [value.type for value in values]

    def measure() -> bytes:
        ours, theirs = tuner.least_seconds(_bare_product(*kinds)), _library_seconds(*kinds)
        log("cache", "a product takes %.1f us here and %.1f us in CuPy", ours * 1e6, theirs * 1e6)
        return b"%d" % (ours < theirs)

    key = ("contest", gpu.name, triton_version(), repr(kinds))
    return bool(int(diskcache.get_or_build(key, measure)))


def _bare_product(left: ArrayType, right: ArrayType, result: ArrayType) -> ir.Kernel:
    extents = (*result.shape, left.shape[-1])
    *axes, inner = (ir.Axis(Symbol(lower=0, upper=extent - 1), extent) for extent in extents)
    point = (*batch, row, column) = tuple(axis.index for axis in axes)
    terms, wide = Terms(), np.promote_types(left.dtype, np.float32)
    factors = (
        terms.cast(terms.load(Value(kind), (*batch, *own)[-kind.ndim :]), wide)
        for kind, own in ((left, (row, inner.index)), (right, (inner.index, column)))
    )
    total = ir.Reduce(OPS["add"], terms.compute(PRODUCT, factors, wide))
    store = ir.Store(Value(result), point, terms.cast(ir.Total(total, point), result.dtype))
    return ir.Kernel(tuple(axes), (ir.Loop((inner,), (total,)), store))


def _library_seconds(*kinds: ArrayType) -> float:
    """With one pass over the largest array, for the neighbour that our kernel would take in."""
    cupy = importlib.import_module("cupy")

    def scratch(kind: ArrayType) -> Any:
        kind = attrs.evolve(kind, strides=tuple(map(abs, kind.strides)))  # type: ignore[arg-type]
        reach = 1 + sum((n - 1) * step for n, step in zip(kind.shape, kind.strides))
        strides = tuple(step * kind.dtype.itemsize for step in kind.strides)
        return cupy.ndarray(kind.shape, kind.dtype, cupy.ones(reach, kind.dtype).data, strides)

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            cupy.matmul(left, right)
            largest.copy()
        cupy.cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) / repeats

    try:
        left, right = map(scratch, kinds[:2])
        largest = cupy.empty(max(sizes.estimate(kind.size) for kind in kinds), left.dtype)
        return min(run(_REPEATS) for _ in range(_SAMPLES))
    except MemoryError:
        return math.inf
