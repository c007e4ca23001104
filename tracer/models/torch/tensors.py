"""Tensors from outside, their attributes, and the way to the dialect."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.printer import callable_name
from framefuse.graph.types import INT, TensorType, contiguous_strides
from framefuse.runtime import directives
from framefuse.runtime.guards import HasType, Predicate
from framefuse.runtime.sources import Source
from framefuse.runtime.tensors import IsTensor, is_strided
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.torch import TorchDialect, catalogue, tensors
from framefuse.tracer.inputs import Inputs
from framefuse.tracer.models import numeric, open_lists
from framefuse.tracer.models.registry import Outcome, models_each
from framefuse.tracer.models.torch import named, state
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import Const, Data, Object, Tuple, Variable

# Modules whose Python only arranges tensors, modules and modes. The others are not entered.
_GLUE = tuple(
    f"torch.{name}"
    for name in """
    nn.modules nn.functional nn._reduction nn.parameter nn.utils nn.init autograd.grad_mode
    autograd.function amp cpu.amp cuda.amp optim utils._contextlib utils._foreach_utils
    utils._pytree _jit_internal _VF backends compiler jit._trace distributions
    _functorch.functional_call _dynamo.mutation_guard distributed.algorithms._checkpoint
    """.split()
)
_GLUE_FUNCTIONS = """
    is_tensor typename _assert checkpoint_sequential _get_current_dispatch_mode_stack
    record_function.__init__ annotate is_tensor_like and_masks or_masks noop_mask
""".split()
_FIRST = Const(0)
_JOINS = (torch.stack, torch.cat, torch.concat)


def knows(target: object) -> bool:
    return TorchDialect.knows(target) or state.knows(target) or bool(named.model_of(target))


def is_glue(function: types.FunctionType) -> bool:
    module, name = str(function.__globals__.get("__name__")), function.__code__.co_qualname
    is_listed = name.partition(".<locals>")[0] in _GLUE_FUNCTIONS
    return module.startswith(_GLUE) or (is_listed and module.partition(".")[0] == "torch")


def type_of(cx: Context, variable: Variable) -> TensorType | None:
    kind = getattr(getattr(cx.resolve(variable), "value", None), "type", None)
    return kind if isinstance(kind, TensorType) else None


def read(inputs: Inputs, source: Source, tensor: torch.Tensor) -> Variable:
    cls = type(tensor)
    if not _is_traceable(cls) or not is_strided(tensor):
        inputs.guard(HasType(source, cls))
        if _is_traceable(cls):
            inputs.guard(Predicate(_is_not_strided, [source], f"{source} is not a strided tensor"))
        return Object(cls, source, tensor)
    kind = tensors.type_of(tensor, cls)
    if cls is torch.nn.Parameter and not inputs.shapes.has_changed(source, tensor.shape):
        shape = list(tensor.shape)  # whatever `dynamic` says, until it is another model's
    else:
        shape = inputs.shapes.shape(source, tensor.shape, directives.dynamic_axes(tensor))
    strides = inputs.shapes.strides(source, shape, tensor.stride())
    fixed = [step if isinstance(step, int) and n != 1 else None for n, step in zip(shape, strides)]
    if all(isinstance(size, int) for size in (*shape, *strides)):
        fixed = list(tensor.stride())  # torch reads even those of axes of length 1
        strides = list(tensor.stride())
    lengths = [length if isinstance(length, int) else None for length in shape]
    inputs.guard(
        IsTensor(
            source,
            cls,
            tensor.dtype,
            lengths,
            fixed,
            device=tensor.device,
            requires_grad=tensor.requires_grad,
        )
    )
    return Data(inputs.handle(source, attrs.evolve(kind, shape=(*shape,), strides=(*strides,))))


def _is_traceable(cls: Any) -> bool:
    """A subclass that can be flattened promises to act on tensors alone, beneath autograd."""
    if cls in tensors.PLAIN_CLASSES:
        return True
    is_disabled = cls.__torch_function__ is torch._C._disabled_torch_function_impl
    return is_disabled and hasattr(cls, "__tensor_flatten__")


def _is_not_strided(tensor: torch.Tensor) -> bool:
    return not is_strided(tensor)


def call(
    cx: Context, target: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Outcome:
    if (model := named.model_of(target)) is not None:
        return model(cx, Const(target), *args, **kwargs)
    if target in _JOINS and args and open_lists.is_open(cx, listed := cx.resolve(args[0])):
        return _join_open_list(cx, target, listed, *args[1:], **kwargs)
    if "generator" in kwargs and cx.class_of(kwargs["generator"]) is torch.Generator:
        return _draw(cx, target, *args, **kwargs)
    return apply(cx, target, args, kwargs)


def apply(
    cx: Context, target: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Variable:
    operands = (
        [numeric.operand(cx, arg) for arg in args],
        {name: numeric.operand(cx, arg) for name, arg in kwargs.items()},
    )
    dialect = TorchDialect(state.mode(cx))
    try:
        try:
            result = dialect.call(cx.builder, target, *operands)
        except NoRule:
            if not any(_can_settle(cx, leaf) for leaf in leaves(operands)):
                raise
            settled = map_leaves(
                lambda leaf: cx.constant(Data(leaf)) if _can_settle(cx, leaf) else leaf, operands
            )
            result = dialect.call(cx.builder, target, *settled)
    except NoRule as reason:
        counts = any(isinstance(leaf, Value) and leaf.type == INT for leaf in leaves(operands))
        why = f"{callable_name(target)} cannot stay in the graph: {reason}"
        raise GraphBreak(why, needs_constant=counts) from None
    except WouldRaise:
        raise LeaveToRaise from None
    state.set_mode(cx, dialect.mode)
    is_shape = target is torch.Tensor.size or (target is getattr and operands[0][1] == "shape")
    if is_shape and type(result) is tuple:
        return Tuple(tuple(map(cx.wrap, result)), cx.wrap(torch.Size))
    return cx.wrap(result)


def _join_open_list(cx: Context, target: Any, listed: Any, dim: Variable = _FIRST) -> Variable:
    """`torch.stack` or `torch.cat` of a list that grew in a rolled loop."""
    item, axis = open_lists.item_type(cx, listed), cx.constant(dim)
    rank = getattr(item, "ndim", 0) + (target is torch.stack)
    if not isinstance(item, TensorType) or type(axis) is not int or not -rank <= axis < rank:
        raise GraphBreak("a list of unknown length is joined", needs_constant=True)
    shape, place = list(item.shape), axis % rank
    shape[place : place + (target is not torch.stack)] = [tensors.Observed(2)]
    kind = attrs.evolve(
        item,
        shape=tuple(shape),
        strides=contiguous_strides(shape),
        cls=torch.Tensor if item.cls in tensors.PLAIN_CLASSES else None,
        requires_grad=item.requires_grad and state.mode(cx).grad,
    )
    return cx.effect(target, listed, Const(axis), returns=kind)


def _draw(cx: Context, target: Any, /, *args: Any, generator: Variable, **kwargs: Any) -> Variable:
    """The trial draws from torch's own stream, which it can put back as it was."""
    (handle,), before = cx.make_real([generator]), len(cx.builder.nodes)
    result = apply(cx, target, args, kwargs)
    for node in cx.builder.nodes[before:][-1:]:
        node.kwargs["generator"] = handle
    return result


@models_each(*catalogue.CONSTRUCTORS)
def _construct(cx: Context, cls: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    return apply(cx, cls, args, kwargs)


def _can_settle(cx: Context, leaf: Any) -> bool:
    return isinstance(leaf, Value) and cx.can_specialise(leaf)
