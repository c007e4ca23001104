"""Attention as kernels, and on torch's autograd tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.plan import kernel as ir
from framefuse.backends.torch.attention.problem import Operand, Problem
from framefuse.backends.torch.groups import (
    is_plain_on,
    is_plain_tensor,
    is_tensor,
    needs_gradient,
    packed,
    symbols_among,
)
from framefuse.backends.torch.kernels import Computation, Declined
from framefuse.backends.torch.launch import launcher
from framefuse.backends.triton.attention.backward import Saved
from framefuse.backends.triton.attention.blocks import head_block, itemsize_of
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.backends.triton.attention.pattern import Attention
from framefuse.backends.triton.attention.softmax import totals_in
from framefuse.backends.triton.attention.template import Place, as_plan
from framefuse.backends.triton.backend import compile_plan
from framefuse.graph import sizes
from framefuse.graph.ir import Value
from framefuse.graph.types import INT, ScalarType, contiguous_strides
from framefuse.runtime import hook
from framefuse.runtime.config import config
from framefuse.runtime.errors import warn_once

Function = Callable[..., Any]
Casting = tuple[str, torch.dtype, bool]  # the arguments of `autocast` in the forward pass


class FusedAttention:
    """A function of `symbols` and the inputs of the problem's group, which returns its outputs.

    Where the kernels do not suit the arguments, it makes the user's own calls.
    """

    def __init__(self, problem: Problem, library: str, name: str) -> None:
        self._problem, self._library, self._name = problem, library, name
        group, template, kind = problem.group, problem.template, problem.result.value.type
        self._is_recorded = group.is_recorded
        for value in group.inputs:
            if not isinstance(value.type, ScalarType) and not _is_plain(value, kind.place):
                raise NoMatch("it uses something other than numbers and tensors on its device")
        if totals_in(template.logits) != [template.scores]:
            raise NoMatch("the logits do not come from the scores alone")

        conditions = [*problem.elements.conditions]
        saved: list[Value] = []
        if self._is_recorded:
            itemsize = itemsize_of(template.operands[0])
            widths = template.depth.extent, template.columns.extent
            conditions += [sizes.at_most(n, head_block(n, itemsize)) for n in widths]
            shape = len(Saved._fields), *(axis.extent for axis in (*template.batch, template.rows))
            saved.append(self._tensor(shape, torch.promote_types(kind.element, torch.float32)))
        if False in (condition.truth() for condition in conditions):
            raise NoMatch("an index is out of range, or a head is too wide for the backward pass")
        self._conditions = [condition for condition in conditions if not condition.truth()]
        self._outputs = [*group.outputs, *saved]

        optional = (saved and saved[0]) or None, problem.lse, problem.peak
        arrays = [value and problem.elements.parameter(value) for value in optional]
        kernels = template.forward(self._place(problem.result), *arrays)
        used: list[Any] = [
            size for value in (*group.inputs, *self._outputs) for size in _sizes(value)
        ]
        used += [*self._conditions, *(symbol for kernel in kernels for symbol in kernel.symbols)]
        self.symbols = symbols_among(used)
        self._kernels = kernels
        self._backward_work = self._plan_backward(kernels[-1]) if self._is_recorded else None

    def __repr__(self) -> str:
        return "fused[attention]"

    def compile(self) -> None:
        self._forward = self._launcher(self._problem.group.inputs, self._outputs, self._kernels)
        self._calls = self._problem.group.as_graph().replay
        self._suits = functools.lru_cache(maxsize=64)(self._holds)

    def __call__(self, *arguments: Any) -> Any:
        suits = not self._conditions or self._suits(*arguments[: len(self.symbols)])
        outputs = self._forward(*arguments) if suits else None
        if outputs is None:
            return self._by_torch(arguments)
        return _Recorded.apply(self, outputs, *arguments) if self._is_recorded else outputs

    def _by_torch(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return self._calls(*arguments[len(self.symbols) :])[1:]

    def _holds(self, *numbers: int) -> bool:
        known = dict(zip(self.symbols, numbers))
        measured = (attrs.evolve(c, size=sizes.substitute(c.size, known)) for c in self._conditions)
        return all(condition.truth() for condition in measured)

    # Kernels

    def _tensor(self, shape: Sequence[sizes.Size], element: torch.dtype) -> Value:
        kind = self._problem.result.value.type
        layout = {"shape": tuple(shape), "strides": contiguous_strides(shape)}
        return Value(attrs.evolve(kind, element=element, requires_grad=False, **layout))

    def _place(self, operand: Operand) -> Place:
        return Place(self._problem.elements.parameter(operand.value), operand.position)

    def _launcher(
        self, inputs: Sequence[Value], outputs: Sequence[Value], kernels: Sequence[ir.Kernel]
    ) -> Function:
        """It returns None for arguments that are not as their types say."""
        parameters = [Value(INT, symbol) for symbol in self.symbols]
        parameters += map(self._problem.elements.parameter, (*inputs, *outputs))
        plan = as_plan(parameters, kernels, self._name)
        kernel = compile_plan(_decline, plan, self._library, options={"cuda_graphs": False})
        device = outputs[0].type.device
        work = Computation(device, self.symbols, inputs, (), [(v, v.type) for v in outputs])
        return launcher(work, kernel, _nothing, checks_gradients=True)

    def _plan_backward(self, forward: ir.Kernel) -> tuple[Any, ...]:
        assert isinstance(forward, Attention)
        problem, elements = self._problem, self._problem.elements
        result, saved = problem.result, self._outputs[-1]
        upstream = Value(attrs.evolve(result.value.type, requires_grad=False))
        of_lse = problem.lse and Value(attrs.evolve(problem.lse.type, requires_grad=False))
        gradients = [*map(self._gradient_of, problem.operands)]
        tables = {
            value: self._tensor(value.type.shape, saved.type.element)
            for value, _ in elements.learned.values()
        }
        if any(value.type.dtype != saved.type.dtype for value in tables):
            raise NoMatch("a tensor that it learns is of another precision than the scores")
        if tables and torch.are_deterministic_algorithms_enabled():
            raise NoMatch("the gradient of a tensor that it learns would vary from run to run")
        kernels = problem.template.backward(
            forward.skipping,
            elements.load(result.value, result.position),
            elements.parameter(saved),
            elements.load(upstream, result.position),
            elements.load(of_lse, problem.template.row) if of_lse else None,
            [*map(self._place, gradients)],
            {
                term: Place(elements.parameter(tables[value]), position)
                for term, (value, position) in elements.learned.items()
            },
        )
        self._sources = [*(operand.value for operand in problem.operands), *tables]
        given = [*problem.group.inputs, result.value, saved, upstream, *filter(None, [of_lse])]
        return given, [*(each.value for each in gradients), *tables.values()], kernels

    def _gradient_of(self, operand: Operand) -> Operand:
        """It has every axis of the batch, whichever the operand is shared along."""
        batch = self._problem.template.batch
        axes = (
            *(axis for axis in batch if axis not in operand.axes and axis.extent != 1),
            *operand.axes,
        )
        kind = operand.value.type
        value = self._tensor([axis.extent for axis in axes], kind.element)
        if value.type.shape == kind.shape:
            value.type = attrs.evolve(value.type, strides=packed(kind).strides)
        return Operand(value, axes)

    @functools.cached_property
    def _backward(self) -> Function:
        """Compiled code may call `backward`, and its hook must not watch the compiler."""
        assert self._backward_work is not None
        try:
            return hook.call_unwatched(self._launcher, self._backward_work, {})
        except Exception as error:
            if not config.suppress_errors:
                raise
            warn_once(f"the gradient of {self._name} is left to torch: {error}", key=str(error))
            return _nothing

    # Gradients

    def gradients(
        self,
        arguments: list[Any],
        outputs: Sequence[Any] | None,
        upstream: Sequence[Any],
        casting: Casting,
    ) -> list[Any]:
        """One or None for each argument. `outputs` are the result and what was saved with it."""
        found = None
        if not torch.is_grad_enabled() and all(map(is_plain_tensor, upstream)):
            outputs = outputs or self._forward(*arguments)
            result, given = outputs[0], upstream[0]
            if given.stride() != result.stride():
                given = torch.empty_like(result).copy_(given)
            of_lse = [upstream[1].contiguous()] if self._problem.lse else []
            found = self._backward(*arguments, result, outputs[-1], given.detach(), *of_lse)
        if found is None:
            return self._by_autograd(arguments, upstream, casting)
        gradients: list[Any] = [None] * len(arguments)
        for value, gradient in zip(self._sources, found):
            position = len(self.symbols) + self._problem.group.inputs.index(value)
            if needs_gradient(value):
                gradient, earlier = _summed(gradient, arguments[position]), gradients[position]
                gradients[position] = gradient if earlier is None else earlier + gradient
        return gradients

    def _by_autograd(
        self, arguments: list[Any], upstream: Sequence[Any], casting: Casting
    ) -> list[Any]:
        is_recorded = torch.is_grad_enabled()
        wanted = [k for k, each in enumerate(arguments) if getattr(each, "requires_grad", False)]
        with torch.enable_grad(), torch.autocast(*casting):
            for k in wanted:  # through a view of its own, it gets no gradient by way of another
                arguments[k] = arguments[k].view_as(arguments[k])
            pairs = [pair for pair in zip(self._by_torch(arguments), upstream) if pair[0].grad_fn]
        outputs, given = zip(*pairs)
        inputs = [arguments[k] for k in wanted]
        found = torch.autograd.grad(
            outputs, inputs, given, create_graph=is_recorded, allow_unused=True
        )
        gradients = dict(zip(wanted, found))
        return [*map(gradients.get, range(len(arguments)))]

    @property
    def has_peak(self) -> bool:
        return self._problem.peak is not None


class _Recorded(torch.autograd.Function):
    """The user may change the result, as torch would not have saved it. It is then made again."""

    @staticmethod
    def forward(context: Any, attention: FusedAttention, outputs: Any, *arguments: Any) -> Any:
        result, *_, saved = outputs
        tensors = {k: each for k, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
        context.save_for_backward(*tensors.values(), result.data, saved)
        context.attention, context.places = attention, [*tensors]
        context.numbers = [None if k in tensors else each for k, each in enumerate(arguments)]
        context.version, context.witness = result._version, result.detach()
        context.witness.data = result.new_empty(0)  # it shares only the count of changes
        device = result.device.type
        context.casting = (
            device,
            torch.get_autocast_dtype(device),
            torch.is_autocast_enabled(device),
        )
        if attention.has_peak:
            context.mark_non_differentiable(outputs[-2])
        return outputs[:-1]

    @staticmethod
    def backward(context: Any, *upstream: Any) -> Any:
        *tensors, result, saved = context.saved_tensors
        arguments = [*context.numbers]
        for position, tensor in zip(context.places, tensors):
            arguments[position] = tensor
        outputs = (result, saved) if context.witness._version == context.version else None
        return (
            None,
            None,
            *context.attention.gradients(arguments, outputs, upstream, context.casting),
        )


def _summed(gradient: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
    """Over the points of the batch that share an element of the operand."""
    if gradient.shape != operand.shape:
        shape = (1,) * (gradient.ndim - operand.ndim) + operand.shape
        for axis, length in enumerate(shape):
            if gradient.size(axis) != length:
                gradient = gradient.unflatten(axis, (length, -1)).sum(axis + 1)
        gradient = gradient.reshape(operand.shape)
    return gradient.to(operand.dtype)


def _sizes(value: Value) -> tuple[sizes.Size, ...]:
    return value.sizes() if is_tensor(value) else ()


def _is_plain(value: Value, place: torch.device) -> bool:
    if not is_plain_on(value, place):
        return False
    return value.type.dtype.kind != "c" and (
        value.type.element.is_floating_point == (value.type.dtype.kind == "f")
    )


def _decline(*operands: Any) -> None:
    raise Declined


def _nothing(*arguments: Any) -> None:
    return None
