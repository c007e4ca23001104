"""Matrix products by the engine, forward and backward, where torch's BLAS is the slower.

The choice follows from the processor and the shapes, never from timing, so results do not vary.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framefuse.backends.torch.cpu import threads
from framefuse.backends.torch.cpu.memory import PLAIN_CLASSES, empty, is_plain
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import contiguous_strides
from framefuse.runtime import _engine, cpu

# The multiplications that repay the way through Python, without and with a node on the tape.
LEAST_WORK = (1 << 21, 1 << 24)
_LEAST_SIDE = 8  # with fewer columns most of a tile's lanes are idle
_LEAST_ROWS = 2

Function = Callable[..., Any]


@functools.cache
def beats_blas() -> bool:
    """MKL keeps its tuned code for Intel's processors."""
    has_vectors = cpu.features() >= {"avx2", "fma"}
    return has_vectors and cpu.vendor() == "AuthenticAMD" and torch.backends.mkl.is_available()


def substitute(node: Node) -> Function | None:
    """What to call in place of the node's own target, if it is a product that may gain."""
    assert node.call is not None
    target = node.call.target
    form = next((form for known, form in _FORMS if target is known), None)
    if form is None or node.kwargs or len(node.results) != 1 or not beats_blas():
        return None
    kind = node.result.type
    given = [each for each in node.args if each is not None]
    if not all(isinstance(v, Value) and _is_like(v.type, kind) for v in (node.result, *given)):
        return None
    a, b, bias, _ = form(*node.args)
    is_dense = all(
        n == 1 or stride == dense
        for n, stride, dense in zip(kind.shape, kind.strides, contiguous_strides(kind.shape))
    )
    if not is_dense or b.type.ndim not in (2, a.type.ndim) or min(a.type.ndim, b.type.ndim) < 2:
        return None
    work = kind.size * a.type.shape[-1]
    if (isinstance(work, int) and work < LEAST_WORK[kind.requires_grad]) or (
        sizes.estimate(work) < LEAST_WORK[False] // 16 or (bias and bias.type.ndim != 1)
    ):
        return None
    threads.find_team()
    return _in_place_of(target, form)


def _is_like(kind: Any, result: Any) -> bool:
    """Under autocast a result differs from its operands."""
    if getattr(kind, "cls", None) not in PLAIN_CLASSES or kind.device != "cpu":
        return False
    return kind.element is result.element and kind.element in (torch.float32, torch.float64)


# Each gives the two factors, the bias, and whether the second factor is to be transposed.
def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    return input, weight, bias, True


def _added(bias: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return a, b, bias, False


def _bare(a: Any, b: Any) -> tuple[Any, ...]:
    return a, b, None, False


_FORMS = (
    (torch.nn.functional.linear, _linear),
    (operator.matmul, _bare),
    *((owner.addmm, _added) for owner in (torch, Tensor)),
    *((getattr(o, name), _bare) for o in (torch, Tensor) for name in ("matmul", "mm", "bmm")),
)


@functools.cache
def _in_place_of(by_torch: Function, form: Function) -> Function:
    def product(*arguments: Any) -> Tensor:
        a, b, bias, is_turned = form(*arguments)
        is_recorded = torch.is_grad_enabled() and (
            a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        )
        if not _suits(a, b, bias, is_turned, LEAST_WORK[is_recorded]):
            return by_torch(*arguments)
        return (Product.apply if is_recorded else _multiply)(a, b, bias, is_turned)

    return product


def _suits(a: Tensor, b: Tensor, bias: Tensor | None, is_turned: bool, least_work: int) -> bool:
    """Operands that do not fit each other are torch's to complain of."""
    *batch, inner, columns = b.shape
    if is_turned:
        inner, columns = columns, inner
    count = a.numel()
    if count * columns < least_work or min(inner, columns) < _LEAST_SIDE:
        return False
    if a.shape[-1] != inner or (batch and [*a.shape[:-2]] != batch) or count < _LEAST_ROWS * inner:
        return False
    if bias is not None and not (
        bias.shape == (columns,) and bias.is_contiguous() and is_plain(bias, a.dtype)
    ):
        return False
    return is_plain(a, b.dtype) and is_plain(b, a.dtype)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, is_turned: bool = False) -> Tensor:
    """`b` is one matrix, or has the batch axes of `a`."""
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
