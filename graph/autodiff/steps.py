"""Makes bare primitives into calls, so that a graph that holds them can be replayed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.evaluation import Evaluation, Failed
from framefuse.graph.autodiff.rules.special import namespace
from framefuse.graph.builder import can_fail
from framefuse.graph.ir import Call, Location, Node, Region, Value, leaves, map_leaves
from framefuse.graph.sizes import Condition, Expr, Symbol

Refusal = Callable[[str, Location | None], Exception]  # makes the error that the user gets
Binders = Mapping[Symbol, tuple[Value, int]]  # a value, and the symbol's place among its sizes

_FAILURES = (ValueError, IndexError, OverflowError, ZeroDivisionError)


def wrap_primitives(
    region: Region, origins: Mapping[Node, Node], refuse: Refusal, outer: Binders
) -> None:
    """origins: the user's call that each primitive came from, if it did."""
    binders = dict(_bound_by(region.params)) | dict(outer)
    for position, node in enumerate(region.nodes):
        if node.region is not None:
            wrap_primitives(node.region, origins, refuse, binders)
        elif node.op.kind not in (ops.Kind.CONTROL, ops.Kind.CALL):
            region.nodes[position] = _as_call(node, origins.get(node), binders, refuse)
        for symbol, binder in _bound_by(node.results):
            binders.setdefault(symbol, binder)


def _bound_by(values: Sequence[Value]) -> Iterator[tuple[Symbol, tuple[Value, int]]]:
    """Strides make no difference to a step."""
    for value in values:
        for place, size in enumerate(getattr(value.type, "shape", value.sizes())):
            if isinstance(size, Symbol):
                yield size, (value, place)


def _symbols_in(primitive: Node) -> set[Symbol]:
    found = leaves((primitive.args, primitive.kwargs))
    found = [leaf.size if isinstance(leaf, Condition) else leaf for leaf in found]
    for value in (*primitive.results, *primitive.operands()):
        found += getattr(value.type, "shape", ())
    return set().union(*(size.symbols for size in found if isinstance(size, Expr)))


def _expansion(call: Node) -> list[Node]:
    return call.call.expansion  # type: ignore[union-attr,return-value]


def _as_call(primitive: Node, origin: Node | None, binders: Binders, refuse: Refusal) -> Node:
    if origin is not None and len(_expansion(origin)) == 1:
        return origin
    origin = origin if can_fail(primitive) else None
    mentioned = set().union(*map(_symbols_in, _expansion(origin) if origin else [primitive]))
    needed = {s: binders[s] for s in sizes.in_order(mentioned) if s in binders}
    operands = [*primitive.operands(), *(value for value, _ in needed.values())]
    operands = list(dict.fromkeys(operands + (origin.operands() if origin else [])))
    step = Step(primitive, operands, needed, origin, refuse)
    paths = ((),) * len(primitive.results)
    call = Call(
        step, paths, [primitive], primitive.writes, primitive.aliases, can_fail=bool(origin)
    )
    node = Node(ops.CALL, tuple(operands), {}, primitive.results, call=call)
    node.location, node.on_error = primitive.location, handler_like(origin)
    return node


def handler_like(node: Node | None) -> Node | None:
    """A copy of its `on_error`, since each has an index of its own."""
    handler = node and node.on_error
    return handler and attrs.evolve(handler, kwargs=dict(handler.kwargs))


@attrs.frozen(eq=False)
class Step:
    """The target of such a call. `origin` is the user's call, if the primitive may fail."""

    _primitive: Node
    _operands: Sequence[Value]
    _binders: Binders
    _origin: Node | None
    _refuse: Refusal

    @property
    def __name__(self) -> str:
        return self._primitive.op.name

    def __call__(self, *given: Any) -> Any:
        objects = dict(zip(self._operands, given, strict=True))
        numbers = {s: _size_in(objects[value], k) for s, (value, k) in self._binders.items()}
        try:
            return _evaluate(self._primitive, objects, numbers)
        except _FAILURES as error:
            if self._origin is None and not isinstance(error, Failed):
                raise
        if self._origin is None or not _holds_anyway(self._origin, objects, numbers):
            why = "this call met a special case that has no rule"
            raise self._refuse(why, self._primitive.location)
        return None


def _evaluate(primitive: Node, objects: Mapping[Value, Any], numbers: dict[Symbol, int]) -> Any:
    condition = primitive.args[0] if primitive.op is ops.CHECK else None
    if isinstance(condition, Condition) and not sizes.symbols(condition.size) <= numbers.keys():
        return None  # it is about strides
    return Evaluation(primitive, numbers).result(objects)


def _size_in(binder: Any, place: int) -> int:
    """A jump may have passed None, where compiled code has zeros."""
    return binder.shape[place] if hasattr(binder, "shape") else binder or 0


def _holds_anyway(origin: Node, objects: dict[Value, Any], numbers: dict[Symbol, int]) -> bool:
    """After a failure, make the user's call, which may well raise. If it does not, a check has
    excluded a case such as an empty selection, for which the expansion may be right all the same.
    """
    assert origin.call is not None
    args, kwargs = map_leaves(
        lambda leaf: objects[leaf] if isinstance(leaf, Value) else leaf,
        (origin.args, origin.kwargs),
    )
    returned = origin.call.target(*args, **kwargs)
    if origin.writes:
        return False
    try:
        for primitive in (p for p in _expansion(origin) if p.op is not ops.CHECK):
            with np.errstate(all="ignore"):
                objects.update(zip(primitive.results, [_evaluate(primitive, objects, numbers)]))
            for symbol, (value, place) in _bound_by(primitive.results):
                numbers.setdefault(symbol, _size_in(objects[value], place))
    except _FAILURES:
        return False
    wanted = (functools.reduce(operator.getitem, path, returned) for path in origin.call.paths)
    return all(
        np.shape(a) == np.shape(b) and namespace(a).allclose(a, b, atol=0, equal_nan=True)
        for a, b in zip(wanted, (objects[value] for value in origin.results), strict=True)
    )
