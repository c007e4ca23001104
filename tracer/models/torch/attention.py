"""`flex_attention`: one call in the graph, which holds `score_mod` and `mask_mod` as a graph.

The two functions are traced on tensors of no dimensions, which is what torch gives them. The calls
that follow from those are then copied out, and whatever else they use is passed to the call.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Region, Value, leaves
from framefuse.graph.types import TensorType, contiguous_strides
from framefuse.runtime.flex import FlexAttention, subscript
from framefuse.runtime.guards import Equals
from framefuse.runtime.sources import Applied, Attribute, Item
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.torch import tensors
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models
from framefuse.tracer.models.torch import state
from framefuse.tracer.models.torch.named import models_named
from framefuse.tracer.models.torch.tensors import apply, type_of
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import NONE, Const, Data, Object, Tuple, Variable, is_const

_OPERANDS = ("query", "key", "value")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TRAINS_ON = ("cuda",)  # elsewhere torch refuses gradients of the operands
_NO_BLOCKS = 1 << 30  # the size of the one block of a mask that suits any lengths


@models_named("nn.attention.flex_attention.flex_attention")
def _flex_attention(cx: Context, target: Const, /, *args: Variable, **kwargs: Variable) -> Outcome:
    try:
        named = inspect.signature(target.value).bind(*args, **kwargs).arguments
    except TypeError:
        raise LeaveToRaise from None
    query, key, _ = kinds = _checked_operands(cx, named)
    block_mask = cx.resolve(named.get("block_mask", NONE))
    if not is_const(block_mask, None):
        _check_block_mask(cx, block_mask, query, key)
    _wanted(cx, named, query)
    is_recorded = state.mode(cx).grad and any(kind.requires_grad for kind in kinds)
    given = target, Const(tuple(named)), Tuple(tuple(named.values()))
    score_mod = named.get("score_mod", NONE)
    return inline_ours(cx, _trace, *given, named["query"], is_recorded, score_mod, block_mask)


def _trace(
    flex: Any, names: Any, values: Any, query: Any, is_recorded: bool, score_mod: Any, mask: Any
) -> Any:
    score, batch, head, row, column = point = _first_point(query, is_recorded)
    changed = score if score_mod is None else score_mod(score, batch, head, row, column)
    kept = None if mask is None else mask.mask_mod(batch, head, row, column)
    return _attend(flex, names, values, point, changed, kept)


def _first_point(query: torch.Tensor, is_recorded: bool) -> tuple[torch.Tensor, ...]:
    """Stand-ins for a score and its indices. They are made only after a graph break."""
    score = query.new_zeros((), dtype=torch.promote_types(query.dtype, torch.float32))
    return score.requires_grad_(is_recorded), *query.new_zeros(4, dtype=torch.int64)


def _attend(flex: Any, names: Any, values: Any, *traced: Any) -> Any:
    """What runs after a graph break."""
    return flex(**dict(zip(names, values)))


@models(_first_point)
def _first_point_model(cx: Context, query: Variable, is_recorded: Variable) -> Variable:
    kind = type_of(cx, query)
    assert kind is not None
    score = _like(kind, (), _wide(kind), cx.constant(is_recorded))
    returns = score, *[_like(kind, (), torch.int64, False)] * 4
    operands = cx.make_real([query, is_recorded])
    return cx.wrap(cx.builder.library_call(_first_point, operands, {}, returns, can_fail=False))


@models(_attend)
def _attend_model(
    cx: Context, flex: Variable, names: Variable, values: Variable, point: Variable, *ends: Variable
) -> Variable:
    named = dict(zip(cx.constant(names), _parts(cx, values), strict=True))
    query, key, value = _checked_operands(cx, named)
    wanted = _wanted(cx, named, query)
    scale = cx.constant(named.get("scale", NONE))
    scale = 1 / math.sqrt(cx.builder.specialise(query.shape[3])) if scale is None else float(scale)
    modification, copied = _modification(cx, _parts(cx, point), ends)

    mode, captured = state.mode(cx), modification.inputs[5:]
    is_cast, element = mode.autocast[query.device == "cuda"]
    element = element if is_cast and query.element is not torch.float64 else query.element
    operands = [_cast(cx, named[name], element) for name in _OPERANDS]
    changed = modification.nodes[-1].args[0]
    is_recorded = changed.type.requires_grad or any(v.type.requires_grad for v in operands)
    is_recorded &= mode.grad
    shape, order = (*query.shape[:3], value.shape[3]), _axis_order(query)
    result = _like(query, shape, element, is_recorded)
    returns = [attrs.evolve(result, strides=contiguous_strides(shape, order))]
    for is_wanted, has_gradient in zip(wanted, (is_recorded, False)):
        returns += [_like(query, shape[:3], _wide(query), has_gradient)] * is_wanted
    for node in copied:  # so that they are pruned
        node.call, node.on_error = node.call and attrs.evolve(node.call, can_fail=False), None
    target = FlexAttention(modification, scale, wanted, order)
    made = cx.builder.library_call(target, [*operands, *captured], {}, tuple(returns))
    outcome, *rest = map(Data, made)
    if is_const(cx.resolve(named.get("return_aux", NONE)), None):
        return Tuple((outcome, *rest)) if rest else outcome
    found, form = iter(rest), cx.wrap(cx.constant(flex).__globals__["AuxOutput"])
    return Tuple((outcome, Tuple(tuple(next(found) if each else NONE for each in wanted), form)))


def _parts(cx: Context, variable: Variable) -> Sequence[Variable]:
    found = cx.resolve(variable)
    if not isinstance(found, Tuple):
        raise GraphBreak("a score_mod or a mask_mod breaks the graph")
    return found.parts


def _modification(
    cx: Context, point: Sequence[Variable], ends: Sequence[Variable]
) -> tuple[Graph, list[Node]]:
    """The graph of `FlexAttention.modification`, and the nodes that it has copies of."""
    values: list[Any] = [getattr(cx.resolve(v), "value", v) for v in (*point, *ends)]
    *given, changed, kept = values
    nodes = cx.builder.nodes
    start = next((k for k, node in enumerate(nodes) if [*node.results] == given), None)
    if start is None or any(node.call is None for node in nodes[start:]):
        raise GraphBreak("a score_mod or a mask_mod branches on data, or breaks the graph")
    varying, copied = set(given), []
    for node in nodes[start + 1 :]:
        if not varying.isdisjoint(node.operands()):
            copied.append(node)
            varying.update(node.results)
        makes_tensors = node not in copied or all(map(tensors.is_tensor, node.results))
        if node.writes or (node.call and node.call.effect) or not makes_tensors:
            raise GraphBreak("a score_mod or a mask_mod does more than compute new tensors")
    for end in [changed] if kept is None else [changed, kept]:
        if not tensors.is_tensor(end) or end.type.ndim:
            raise GraphBreak("a score_mod or a mask_mod does not return a tensor of no dimensions")
    if kept is not None and kept.type.element is not torch.bool:
        raise GraphBreak("a mask_mod does not return a bool")
    body = [*map(_for_vmap, copied), Node(ops.EXIT, (changed, kept), {"index": 0})]
    used = dict.fromkeys(value for node in body for value in node.operands())
    return Graph(Region((*given, *(v for v in used if v not in varying)), body)), copied


def _for_vmap(node: Node) -> Node:
    assert node.call is not None
    is_lookup = node.call.target is operator.getitem and any(
        map(tensors.is_tensor, leaves(node.args[1]))
    )
    call = attrs.evolve(node.call, target=subscript, expansion=None) if is_lookup else node.call
    return attrs.evolve(node, call=call, on_error=None)


# Arguments. torch's own call has whatever is unusual or wrong.


def _require(holds: object) -> None:
    if not holds:
        raise GraphBreak("flex_attention is called in a way that is not modelled")


def _checked_operands(cx: Context, named: Mapping[str, Variable]) -> list[Any]:
    query, key, value = kinds = [type_of(cx, named[name]) for name in _OPERANDS]
    _require(not state.mode(cx).is_intercepted and not state.mode(cx).gradients_vary)
    _require(all(kind and kind.cls in tensors.PLAIN_CLASSES and kind.ndim == 4 for kind in kinds))
    assert query and key and value
    _require(
        {(kind.element, kind.place) for kind in (key, value)} == {(query.element, query.place)}
    )
    _require(query.element in _FLOATS and query.device in ("cpu", "cuda"))
    _require(query.device in TRAINS_ON or not any(kind and kind.requires_grad for kind in kinds))
    for kind in (query, value):  # kernels are much the faster for knowing it
        if sizes.hint(kind.shape[3]) is not None:
            cx.builder.specialise(kind.shape[3])
    is_grouped = cx.constant(named.get("enable_gqa", NONE))
    has_mask = not is_const(cx.resolve(named.get("block_mask", NONE)), None)
    conditions = [sizes.less(0, n) for kind in (query, key, value) for n in kind.shape]
    conditions += map(sizes.equal, key.shape, (*value.shape[:3], query.shape[3]))
    _require(all(map(cx.builder.decide, conditions)))
    heads = query.shape[1] % key.shape[1] if is_grouped else query.shape[1] - key.shape[1]
    _require(cx.builder.decide(sizes.equal(heads, 0)))
    is_shared = has_mask and key.shape[0] == 1
    _require(is_shared or cx.builder.decide(sizes.equal(query.shape[0], key.shape[0])))
    return kinds


def _check_block_mask(cx: Context, mask: Variable, query: TensorType, key: TensorType) -> None:
    """As in an uncompiled call, only its `mask_mod` decides the result."""
    _require(isinstance(mask, Object) and mask.source and mask.cls.__name__ == "BlockMask")
    assert isinstance(mask, Object) and mask.source
    facts = Applied(_describe, mask.source, label=f"the device and the kind of {mask.source}")
    device, suits_any = found = cx.inputs.example(facts)
    cx.inputs.guard(Equals(facts, found))
    lengths = Attribute(mask.source, "seq_lengths")
    pairs: list[tuple[Any, sizes.Size]] = (
        [] if suits_any else [(Item(lengths, 0), query.shape[2]), (Item(lengths, 1), key.shape[2])]
    )
    if key.shape[0] == 1 != query.shape[0]:
        pairs.append(
            (Applied(_batch, mask.source, label=f"{mask.source}.shape[0]"), query.shape[0])
        )
    for source, length in pairs:
        symbol = cx.inputs.shapes.symbol(source, cx.inputs.example(source))
        _require(cx.builder.decide(sizes.equal(symbol, length)))
    _require(device == str(query.place))


def _describe(block_mask: Any) -> tuple[str, bool]:
    return str(block_mask.kv_num_blocks.device), min(block_mask.BLOCK_SIZE) == _NO_BLOCKS


def _batch(block_mask: Any) -> int:
    return block_mask.kv_num_blocks.size(0)


def _wanted(cx: Context, named: Mapping[str, Variable], query: TensorType) -> tuple[bool, bool]:
    request, has_lse = (cx.constant(named.get(name, NONE)) for name in ("return_aux", "return_lse"))
    if request is None:
        return bool(has_lse), False
    _require(not has_lse and (query.device in TRAINS_ON or not request.max_scores))
    return bool(request.lse), bool(request.max_scores)


# Types


def _wide(kind: TensorType) -> torch.dtype:
    return torch.promote_types(kind.element, torch.float32)


def _like(kind: TensorType, shape: Any, element: torch.dtype, requires_grad: bool) -> TensorType:
    return attrs.evolve(
        kind,
        dtype=tensors.numpy_dtype(element),
        shape=shape,
        strides=contiguous_strides(shape),
        cls=torch.Tensor,
        element=element,
        requires_grad=requires_grad,
    )


def _axis_order(query: TensorType) -> tuple[int, ...]:
    """The result is laid out as the queries are, but with its last axis the fastest."""
    return *sorted(range(3), key=lambda axis: -sizes.estimate(query.strides[axis])), 3


def _cast(cx: Context, operand: Variable, element: torch.dtype) -> Value:
    cast: Any = apply(cx, torch.Tensor.to, [operand, Const(element)], {})
    return cast.value
