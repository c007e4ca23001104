"""Rules for a list that exists when the graph runs, as one that grows in a loop does.

Its shadow is a list of its items' adjoints, with None for zero, which shrinks as the list grew.
The adjoint of a tuple of numbers is a vector. The dicts that are tapes have shadows too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops
from framefuse.graph.autodiff.sweep import Forward, Sweep
from framefuse.graph.autodiff.terms import Term
from framefuse.graph.ir import Node, Value, leaves
from framefuse.graph.records import Take
from framefuse.graph.types import OBJECT, ObjectType

Shadow = list[Any]


def shadow_of(sweep: Sweep, items: Value) -> Value:
    """It is first asked for in backward code that encloses every other use."""
    if items not in sweep.shadows:
        real = sweep.primals.value(items, sweep.program.birth.get(items, sweep.program.nodes[0]))
        sweep.shadows[items] = sweep.xp.effect(_new_shadow, real, returns=OBJECT)
    return sweep.shadows[items]


# What the backward code calls


def _new_shadow(items: Any) -> Any:
    return dict.fromkeys(items) if type(items) is dict else [None] * len(items)


def _add_at(shadow: Shadow, position: int, g: Any) -> None:
    shadow[position] = g if shadow[position] is None else shadow[position] + g


def _add_rows(shadow: Shadow, g: Any) -> None:
    for position, row in enumerate(g):
        _add_at(shadow, position, row)


def _pop(shadow: Shadow) -> list[Any]:
    return [shadow.pop()]


def _take_at(shadow: Shadow, position: int) -> list[Any]:
    g, shadow[position] = shadow[position], None
    return [g]


def _every(shadow: Shadow, start: int, step: int) -> list[Any]:
    return shadow[start::step]


def _sum_of(zeros: Any, take: Callable[..., list[Any]], *args: Any) -> Any:
    return sum((g for g in take(*args) if g is not None), zeros)[...].astype(zeros.dtype)


def _as_vector(shadow: Shadow, dtype: Any) -> Any:
    return np.array([0 if g is None else g for g in shadow], dtype)


# Rules


def _hand_to(p: Forward, item: Any, take: Callable[..., list[Any]], *args: Any) -> None:
    """Add to the adjoint of an item what `take(*args)` gets out of a shadow."""
    xp, numbers = p.xp, leaves(item)
    wanted = list(filter(p.adjoints.wants, numbers))
    if not wanted:
        xp.effect(take, *args)
        return
    shape = (len(item),) if type(item) is tuple else p.sweep.primals.shape(item)
    zeros = xp.zero(np.result_type(*(value.type.dtype for value in wanted))).copy(shape)
    g = Term(xp, xp.effect(_sum_of, zeros, take, *args, returns=zeros.type))
    for position, number in enumerate(numbers):
        p.adjoints.add(number, g.element([position]) if type(item) is tuple else g)


def _append(p: Forward) -> None:
    items, item = p.node.args
    _hand_to(p, item, _pop, shadow_of(p.sweep, items))


def _set_item(p: Forward) -> None:
    items, position, item = p.node.args
    _hand_to(p, item, _take_at, shadow_of(p.sweep, items), p.get(position))


def _get_item(p: Forward) -> None:
    xp, (items, position), target = p.xp, p.node.args, p.node.call.target  # type: ignore[union-attr]
    found = [p.adjoints.finish(value) for value in p.node.results]
    if not any(found):
        return
    dtype = np.result_type(*(g.dtype for g in found if g is not None))
    widths = [len(tags) + (len(tags) > 1) for tags in getattr(target, "tags", [[None]])]
    fields = []
    for width in widths:  # of the results of one field, only one is in use
        shares, found = [g.to(dtype) for g in found[:width] if g is not None], found[width:]
        fields.append(sum(shares[1:], shares[0]) if shares else xp.zero(dtype))
    is_tuple = getattr(target, "is_tuple", False)
    g = xp.new(ops.PACK, *fields, dtype=dtype, shape=(len(fields),)) if is_tuple else fields[0]
    xp.effect(_add_at, shadow_of(p.sweep, items), p.get(position), g.copy())


def _stack(p: Forward) -> None:
    if (g := p.adjoints.finish(p.node.result)) is not None:
        p.xp.effect(_add_rows, shadow_of(p.sweep, p.node.args[0]), g.copy())


def _repeat(p: Forward) -> None:
    items, shadow = p.node.args[0], shadow_of(p.sweep, p.node.result)
    for position, item in enumerate(items):
        _hand_to(p, item, _every, shadow, position, len(items))


def _from_vector(p: Forward) -> None:
    xp, dtype = p.xp, p.node.args[0].type.dtype
    shadow, kind = shadow_of(p.sweep, p.node.result), xp.array_type(dtype, p.shape(0))
    p.add(0, Term(xp, xp.effect(_as_vector, shadow, dtype, returns=kind)))


def _build(p: Forward) -> None:
    for result, items in zip(p.node.results, _built(p.node), strict=True):
        for item in reversed(items) if p.adjoints.wants(result) else ():
            _hand_to(p, item, _pop, shadow_of(p.sweep, result))


def _built(node: Node) -> Sequence[Any]:
    """What the tracer's call makes real, with values in place of arrays and numbers."""
    try:
        return node.call.target(*node.args)  # type: ignore[union-attr]
    except (TypeError, ValueError):  # it is more than containers
        return [None]


def _is_number(item: Any) -> bool:
    """Or an array of them."""
    return not isinstance(item.type, ObjectType) if isinstance(item, Value) else np.isscalar(item)


def _is_item(item: Any) -> bool:
    if type(item) is not tuple:
        return _is_number(item)
    return all(
        _is_number(part) and not getattr(getattr(part, "type", 0), "ndim", 0) for part in item
    )


_RULES: dict[Any, Callable[[Forward], None]] = {
    list.append: _append,
    list.__setitem__: _set_item,
    operator.setitem: _set_item,
    operator.getitem: _get_item,
    list.__mul__: _repeat,
    np.ndarray.tolist: _from_vector,
    **dict.fromkeys((np.array, np.asarray, np.stack), _stack),
}


def rule_for(node: Node) -> Callable[[Forward], None] | None:
    assert node.call is not None
    target = node.call.target
    if getattr(target, "__name__", "") == "build_objects":
        built = _built(node) if all(map(_is_number, node.args)) else [None]
        return _build if all(type(x) is list and all(map(_is_item, x)) for x in built) else None
    rule = _RULES.get(target.method if isinstance(target, Take) else target)
    objects = [v for v in (*node.operands(), *node.results) if isinstance(v.type, ObjectType)]
    is_on_one_list = node.call.effect and [value.type for value in objects] == [OBJECT]
    return rule if is_on_one_list and all(map(_is_item, node.args[1:])) else None
