"""A large product of CuPy's matrices goes to cuBLAS or to us by measurement."""

from __future__ import annotations

import functools
import importlib
import math
import time
from typing import Any

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.autotune import Autotuner
from framefuse.backends.triton.compiler import compile_sources, triton_version
from framefuse.backends.triton.devices import Gpu
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.backends.triton.products import SMALLEST_BLOCK, beats_library, is_quick
from framefuse.backends.triton.programs import Builder
from framefuse.backends.triton.tiling import new_axis
from framefuse.graph import sizes
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.ops import MATMUL, OPS, REDUCE
from framefuse.graph.types import ArrayType
from framefuse.runtime import diskcache
from framefuse.runtime.logs import log

_SAMPLES, _REPEATS = 4, 8
_VAST_WORK = 1 << 32  # multiplications, beyond which the time that a contest takes would be felt


class Contest:
    """Says whether our kernel should do one of the graph's products."""

    def __init__(self, graph: Graph, gpu: Gpu, is_thorough: bool) -> None:
        self._graph, self._gpu, self._is_thorough = graph, gpu, is_thorough
        self._tuner = Autotuner(Builder(gpu, "cupy", lambda parameter: True), gpu, is_thorough)

    def is_won(self, matmul: Node) -> bool:
        kinds = _kinds(matmul)

        def measure() -> bytes:
            ours = self._tuner.least_seconds(self._kernels[repr(kinds)])
            theirs = _library_seconds(*kinds)
            log(
                "cache",
                "a product takes %.1f us here and %.1f us in CuPy",
                ours * 1e6,
                theirs * 1e6,
            )
            return b"%d" % (ours < theirs)

        key = ("contest", self._gpu.name, triton_version(), repr((kinds, self._is_thorough)))
        return bool(int(diskcache.get_or_build(key, measure)))

    def is_open(self, matmul: Node) -> bool:
        """Sizes that vary, vectors and other dtypes than floats are left to the rule of thumb.

        So by default are vast products, and those with a side so short that memory sets the pace.
        """
        if matmul in self._beside_reductions and beats_library(matmul):
            return False
        left, right, result = _kinds(matmul)
        is_fixed = all(isinstance(n, int) for v in (*matmul.args, matmul.result) for n in v.sizes())
        if is_quick(matmul) or not is_fixed or min(left.ndim, right.ndim) < 2:
            return False
        shortest = min(left.size // left.shape[-1], *right.shape[-2:])
        is_close = shortest > SMALLEST_BLOCK and result.size * left.shape[-1] <= _VAST_WORK
        return left.dtype.kind == "f" and (is_close or self._is_thorough)

    @functools.cached_property
    def _beside_reductions(self) -> set[Node]:
        """As in `cov`. A lost contest would leave the whole call to CuPy, and that is not timed."""
        expansions = (node.call.expansion or () for node in self._graph.nodes if node.call)
        reducing = (parts for parts in expansions if any(part.op is REDUCE for part in parts))
        return {part for parts in reducing for part in parts}

    @functools.cached_property
    def _kernels(self) -> dict[str, ir.Kernel]:
        """By the types of a product. They are all compiled at once, and so side by side."""
        calls = (node.call for node in self._graph.nodes if node.call)
        parts = (part for call in calls for part in call.expansion or () if part.op is MATMUL)
        kernels = {repr(k): _bare_product(*k) for k in map(_kinds, filter(self.is_open, parts))}
        programs = (self._tuner.builder.render(each, self._gpu.tuning) for each in kernels.values())
        compile_sources([s for each in programs for s in each.sources], self._gpu.gpu.capability)
        return kernels


def _kinds(matmul: Node) -> list[Any]:
    return [value.type for value in (*matmul.args, matmul.result)]


def _bare_product(left: ArrayType, right: ArrayType, result: ArrayType) -> ir.Kernel:
    extents = (*result.shape, left.shape[-1])
    *axes, inner = map(new_axis, extents)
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
