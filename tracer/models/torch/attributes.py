"""Reading and writing the attributes of tensors."""

from __future__ import annotations

import weakref

import torch

from framefuse.graph.ir import Value
from framefuse.graph.types import OBJECT
from framefuse.runtime.sources import MISSING, Attribute, InstanceAttribute
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.torch import catalogue
from framefuse.tracer.dialects.torch.queries import QUERIES
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models.registry import MODELS, models_each
from framefuse.tracer.models.torch import tensors
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    NONE,
    Const,
    Data,
    Method,
    Object,
    Unread,
    Variable,
    is_absent,
    is_const,
)

_holders: weakref.WeakKeyDictionary[Unread, Object] = weakref.WeakKeyDictionary()


def _holder(cx: Context, tensor: Data) -> Object:
    """Stands for a tensor from outside in the heap, which keeps the `grad` that it is given."""
    key = cx.inputs.identify(tensor.value)
    return _holders.setdefault(key, Object(torch.Tensor, key.source))


def read(cx: Context, tensor: Data, name: str) -> Variable:
    cls, source = tensor.value.type.cls, cx.inputs.inputs.get(tensor.value)
    found = getattr(cls or torch.Tensor, name, MISSING)
    if name == "__class__":
        return MODELS[type](cx, tensor)  # type: ignore[return-value]
    if found is MISSING and source is not None:
        if not is_absent(held := cx.inputs.lookup(InstanceAttribute(source, name))):
            return held
    if found is MISSING and cls is not None and (source is not None or _is_new(cx, tensor.value)):
        raise cx.error(AttributeError(f"{cls.__name__!r} object has no attribute {name!r}"))
    if found is not MISSING and found is getattr(torch.Tensor, name, None):
        if callable(found):
            return Method((Const(found), tensor))
        if name == "grad" and source is not None:  # a backward pass is a graph break
            return cx.path.field(_holder(cx, tensor), name) or Unread(Attribute(source, name))
        if name == "grad_fn":
            return cx.effect(getattr, tensor, Const(name), returns=OBJECT, can_fail=False)
        if name in QUERIES or name in catalogue.PROPERTIES:
            return tensors.apply(cx, getattr, (tensor, Const(name)), {})
    raise GraphBreak(f"the attribute {name!r} of a tensor is not modelled")


def _is_new(cx: Context, value: Value) -> bool:
    """Whether it is surely not a tensor from outside, which may have attributes of the user's."""
    for node in cx.regions.body.walk_back():
        if node.call is not None and value in node.results:
            return all(_is_new(cx, base) for base in node.aliases if base.type == value.type)
    return False


def write(cx: Context, tensor: Data, name: str, value: Variable) -> Variable:
    value = cx.resolve(value)
    is_gradient = is_const(value, None) or library_of(value) is not None
    if name == "requires_grad":
        tensors.apply(cx, torch.Tensor.requires_grad_, (tensor, value), {})
    elif name == "grad" and is_gradient and tensor.value in cx.inputs.inputs:
        cx.effect(setattr, tensor, Const(name), value)
        cx.path.set_field(_holder(cx, tensor), name, value)
    elif name != "data" or not _is_data_of(cx, value, tensor):
        raise GraphBreak(f"the attribute {name!r} of a tensor is changed")
    return NONE


def _is_data_of(cx: Context, value: Variable, tensor: Data) -> bool:
    """As it is at the end of `tensor.data -= step`, which then has no more to do."""
    for node in reversed(cx.builder.nodes):
        if isinstance(value, Data) and value.value in node.results and node.call is not None:
            return node.call.target is getattr and node.args == (tensor.value, "data")
    return False


@models_each(torch.Tensor.register_hook, torch.Tensor.retain_grad)
def _watch_gradient(cx: Context, method: object, /, *args: Variable) -> Variable:
    """Nothing comes of these until the backward pass."""
    return cx.effect(method, *args, returns=OBJECT if len(args) > 1 else None)  # type: ignore[arg-type]
