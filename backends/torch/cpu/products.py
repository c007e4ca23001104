"""Matrix products by the engine, forward and backward, where torch's BLAS is the slower.

The choice follows from the processor and the shapes, never from timing, so results do not vary.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framefuse.backends.torch.cpu import threads
from framefuse.backends.torch.cpu.memory import empty, is_plain, is_plain_on_cpu
from framefuse.graph.ir import Node
from framefuse.graph.types import contiguous_strides
from framefuse.runtime import _engine, cpu

# The multiplications that repay the way through Python, without and with a node on the tape.
_LEAST_WORK = (1 << 21, 1 << 25)
_LEAST_SIDE = 8  # with fewer columns most of a tile's lanes are idle
_CACHED = 1 << 18  # elements; the engine gains by fetching larger operands ahead
_LARGE = 512  # if every side is longer, BLAS makes up for its copies
_WIDE = (torch.float32, torch.float64)
_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}

Function = Callable[..., Any]
Shape = tuple[int, ...]


@functools.cache
def beats_torch(dtype: torch.dtype) -> bool:
    """MKL keeps its tuned code for Intel's processors. Without oneDNN, halves get plain loops."""
    if not cpu.features() >= {"avx2", "fma"}:
        return False
    if dtype in _HALVES:
        is_tuned = getattr(torch.ops.mkldnn, f"_is_mkldnn_{_HALVES[dtype]}_supported", None)
        return is_tuned is not None and not is_tuned()
    return dtype in _WIDE and cpu.vendor() == "AuthenticAMD" and torch.backends.mkl.is_available()


@functools.lru_cache(maxsize=1024)
def gains(a: Shape, b: Shape, is_turned: bool, dtype: torch.dtype, is_recorded: bool) -> bool:
    """For factors of these shapes, on a processor where the engine `beats_torch`."""
    inner, columns = a[-1], b[-2 if is_turned else -1]
    rows = math.prod(a[:-1]) if len(b) == 2 else a[-2]
    work = math.prod(a) * columns
    if min(inner, columns) < _LEAST_SIDE:
        return False
    if dtype in _HALVES:  # with fewer rows, widening the other factor takes longer
        return rows >= 4 and work >= _LEAST_WORK[False]
    if "avx512f" in cpu.features():  # which MKL leaves unused here, so it is slower at any size
        return work >= _LEAST_WORK[is_recorded]
    is_distant = max(math.prod(a), math.prod(b)) > _CACHED
    is_large = min(rows, inner, columns) > _LARGE
    return rows >= 2 and work >= _LEAST_WORK[is_recorded] and is_distant and not is_large


def substitute(node: Node) -> Function | None:
    """What to call in place of the node's own target, if it is a product that may gain."""
    assert node.call is not None
    target = node.call.target
    form = next((form for known, form in _FORMS if target is known), None)
    if form is None or node.kwargs or len(node.results) != 1:
        return None
    given = [each for each in node.args if each is not None]
    if not all(map(is_plain_on_cpu, (node.result, *given))):
        return None
    a, b, bias, is_turned = form(*node.args)
    kind = node.result.type
    has_ranks = a.type.ndim >= 2 and b.type.ndim in (2, a.type.ndim)
    if not has_ranks or (bias and bias.type.ndim != 1) or not _is_dense(kind):
        return None
    shapes = a.type.shape, b.type.shape
    is_fixed = all(isinstance(length, int) for shape in shapes for length in shape)
    if is_fixed and not gains(*shapes, is_turned, kind.element, kind.requires_grad):
        return None
    if not beats_torch(kind.element):
        return None
    threads.find_team()
    return _in_place_of(target, form, kind.element)


def _is_dense(kind: Any) -> bool:
    steps = zip(kind.shape, kind.strides, contiguous_strides(kind.shape), strict=True)
    return all(length == 1 or stride == dense for length, stride, dense in steps)


# Each gives the two factors, the bias, and whether the second factor is to be transposed.
def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    return input, weight, bias, True


def _added(bias: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return a, b, bias, False


def _bare(a: Any, b: Any) -> tuple[Any, ...]:
    return a, b, None, False


_FORMS: tuple[tuple[Function, Function], ...] = (
    (torch.nn.functional.linear, _linear),
    (operator.matmul, _bare),
    *((owner.addmm, _added) for owner in (torch, Tensor)),
    *((getattr(o, name), _bare) for o in (torch, Tensor) for name in ("matmul", "mm", "bmm")),
)


@functools.cache
def _in_place_of(by_torch: Function, form: Function, dtype: torch.dtype) -> Function:
    def product(*arguments: Any) -> Tensor:
        a, b, bias, is_turned = form(*arguments)
        is_recorded = torch.is_grad_enabled() and (
            a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        )
        is_faster = gains(a.shape, b.shape, is_turned, dtype, is_recorded)
        if not is_faster or not _suits(a, b, bias, is_turned, dtype):
            return by_torch(*arguments)
        if dtype in _HALVES:  # autocast may have wider operands
            a, b, bias = a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype)
        return (Product.apply if is_recorded else _multiply)(a, b, bias, is_turned)

    return product


def _suits(a: Tensor, b: Tensor, bias: Tensor | None, is_turned: bool, dtype: torch.dtype) -> bool:
    """Operands that do not fit each other are torch's to complain of."""
    *batch, inner, columns = b.shape[::-1] if is_turned else b.shape
    if a.shape[-1] != inner or (batch and [*a.shape[:-2]] != batch):
        return False
    if bias is not None and (bias.shape != (columns,) or not bias.is_contiguous()):
        return False
    given = (each for each in (a, b, bias) if each is not None)
    return all(is_plain(each, each.dtype if dtype in _HALVES else dtype) for each in given)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, is_turned: bool = False) -> Tensor:
    """`b` is one matrix, or has the batch axes of `a`."""
    if a.dtype in _HALVES:
        wide = _multiply(a.float(), b.float(), None if bias is None else bias.float(), is_turned)
        return wide.to(a.dtype)
    *batch, inner, columns = b.shape
    *steps, down, across = b.stride()
    if is_turned:
        inner, columns, down, across = columns, inner, across, down
    result = empty((*a.shape[:-1], columns), a.dtype)
    rows = a if batch or a.ndim == 2 else a.reshape(-1, inner)
    is_made = _engine.multiply(
        a.itemsize,
        rows.data_ptr(),
        b.data_ptr(),
        result.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        (*rows.shape, columns),
        (*rows.stride(), *steps, down, across, *(result.stride() if batch else (columns, 1))),
    )
    if not is_made:
        result.copy_(a @ (b.mT if is_turned else b))
        return result if bias is None else result.add_(bias)
    return result


class Product(torch.autograd.Function):
    """It saves what torch would: each factor, if the other needs a gradient."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, bias: Tensor | None, is_turned: bool) -> Tensor:
        context.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        context.is_turned, context.is_batched = is_turned, b.ndim > 2
        context.is_by_columns = b.stride(-2) == 1 != b.stride(-1)
        context.set_materialize_grads(False)
        return _multiply(a, b, bias, is_turned)

    @staticmethod
    def backward(context: Any, given: Tensor | None) -> Any:
        if given is None:
            return None, None, None, None
        a, b = context.saved_tensors
        wants_a, wants_b, wants_bias, _ = _wanted(context)
        operands = (each for each in (given, a, b) if each is not None)
        is_native = not torch.is_grad_enabled() and all(is_plain(x, given.dtype) for x in operands)
        times = _multiply if is_native else torch.matmul
        for_a = times(given, b if context.is_turned else b.mT) if wants_a else None
        rows = given if context.is_batched else given.reshape(-1, given.shape[-1])
        for_b = None
        if wants_b:  # laid out as `b` is, so that it can become `b.grad` without a copy
            a = a if context.is_batched else a.reshape(-1, a.shape[-1])
            is_reversed = context.is_turned != context.is_by_columns
            for_b = times(rows.mT, a) if is_reversed else times(a.mT, rows)
            for_b = for_b.mT if context.is_by_columns else for_b
        return for_a, for_b, rows.sum(0) if wants_bias else None, None


def _wanted(context: Any) -> list[bool]:
    """`autograd.grad` may ask for only some of the gradients that `needs_input_grad` names."""
    wanted = [*context.needs_input_grad]
    for position, (node, _) in enumerate(context.next_functions):
        if wanted[position]:
            try:
                wanted[position] = torch._C._will_engine_execute_node(node)
            except RuntimeError:  # it is a leaf that `autograd.grad` has asked for
                pass
    return wanted
