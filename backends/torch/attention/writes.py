"""Restates calls that change the scores in place as calls that make new tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from framefuse.backends.torch.groups import expansion_of, is_tensor
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.graph import ops
from framefuse.graph.ir import Node, Value, map_leaves
from framefuse.graph.ops import OPS

_ARITHMETIC = {
    OPS["add"]: (operator.iadd, torch.Tensor.add_),
    OPS["subtract"]: (operator.isub, torch.Tensor.sub_),
    OPS["multiply"]: (operator.imul, torch.Tensor.mul_),
    OPS["divide"]: (operator.itruediv, torch.Tensor.div_),
    OPS["exp"]: (torch.Tensor.exp_,),
    OPS["tanh"]: (torch.Tensor.tanh_,),
}
IN_PLACE = {target: op for op, targets in _ARITHMETIC.items() for target in targets}
IN_PLACE |= dict.fromkeys((torch.Tensor.masked_fill_, operator.setitem), ops.WHERE)


def without_writes(nodes: Sequence[Node]) -> list[Node]:
    """A call of `IN_PLACE` gets a result, and the arguments of its primitive."""
    names: dict[Value, Value] = {}
    sharing: dict[Value, set[Value]] = {}
    stale: set[Value] = set()

    def renamed(node: Node) -> Node:
        args, kwargs = map_leaves(
            lambda x: names.get(x, x) if isinstance(x, Value) else x, (node.args, node.kwargs)
        )
        return attrs.evolve(node, args=args, kwargs=kwargs)

    pure = []
    for node in nodes:
        assert node.call is not None
        if not stale.isdisjoint(node.operands()):
            raise NoMatch("the scores are changed through a view")
        new, expansion = renamed(node), None
        if node.writes:
            written = node.args[0]
            stale |= sharing.get(written, set()) - {written}
            names[written] = Value(written.type)
            new.args, new.kwargs, new.results = _arguments(new), {}, (names[written],)
        else:
            expansion = [*map(renamed, expansion_of(node))]
            family = {*node.results}.union(*(sharing.get(x, {x}) for x in node.aliases))
            sharing.update(dict.fromkeys(family if node.aliases else (), family))
        new.call = attrs.evolve(node.call, expansion=expansion)
        pure.append(new)
    return pure


def _arguments(node: Node) -> tuple[Any, ...]:
    assert node.call is not None
    op = IN_PLACE[node.call.target]
    if node.kwargs or len(node.args) != (op.ufunc.nin if op.ufunc else 3):
        raise NoMatch("the scores are changed in an unusual way")
    if op is not ops.WHERE:
        return node.args
    written, mask, value = node.args
    if node.call.target is operator.setitem:
        *whole, mask = mask if type(mask) is tuple and mask else [mask]
        is_mask = isinstance(mask, Value) and is_tensor(mask) and mask.type.element is torch.bool
        shape, full = mask.type.shape if is_mask else (), written.type.shape
        is_last = Ellipsis in whole or len(whole) + len(shape) == len(full)
        is_whole = all(item in (Ellipsis, slice(None)) for item in whole)
        if not (is_mask and is_last and is_whole) or shape != full[-len(shape) :]:
            raise NoMatch("the scores are assigned to by more than a mask of their last axes")
    if isinstance(value, Value) and is_tensor(value) and value.type.ndim:
        raise NoMatch("more than one number is assigned to the scores")
    return mask, value, written
