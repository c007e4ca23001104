"""Sets of constants. A set's order depends on how it was built, so its history is what is kept."""

from __future__ import annotations

from typing import Any

from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.models import items, iteration, tables
from framefuse.tracer.models.registry import Outcome, methods, models, models_each
from framefuse.tracer.models.sequences import collect_first
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import NONE, Const, Field, Members, Object, Tuple, Variable

_ON_ONE = "add discard remove __contains__"
_CHANGING = "add discard remove clear update difference_update intersection_update"
_IN_PLACE = "__ior__ __iand__ __isub__ __ixor__"
_READING = (
    "__len__ __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __or__ __and__ __sub__ __xor__"
    " __ror__ __rand__ __rsub__ __rxor__ copy union difference intersection symmetric_difference"
    " issubset issuperset isdisjoint"
)


def _new_set(cx: Context, history: tuple[Any, ...]) -> Object:
    return cx.new(set, {Field.ITEMS: Members((), history)})


@models(intrinsics.build_set)
def _build(cx: Context, *members: Variable) -> Variable:
    return _new_set(cx, ((set.update, (tuple(tables.key_of(cx, m) for m in members),)),))


def _collection(cx: Context, variable: Variable) -> Any:
    """A constant that a set method treats as it would the variable, or None for an iterator."""
    variable = cx.resolve(variable)
    if isinstance(variable, Object) and variable.cls is set:
        return frozenset(items.members(cx, variable))
    if isinstance(variable, Const):
        return variable.value
    found = iteration.all_items(cx, variable)
    return None if found is None else tuple(tables.key_of(cx, item) for item in found)


@models_each(set, frozenset)
def _convert(cx: Context, cls: type, iterable: Variable = Tuple(())) -> Outcome:
    members = _collection(cx, iterable)
    if members is None:
        return collect_first(cx, cls, [iterable], 0)
    frozen = cx.fold(lambda: frozenset(members))
    return frozen if cls is frozenset else _new_set(cx, ((set.update, (members,)),))


@models_each(*methods(set, f"{_CHANGING} {_IN_PLACE} {_READING}"))
def _method(cx: Context, method: Any, target: Variable, /, *args: Variable) -> Outcome:
    target, name = cx.resolve(target), method.__name__
    if not isinstance(target, Object) or target.cls is not set:
        raise GraphBreak(f"set.{name} is called on a {cx.class_of(target).__name__}")
    if name in _ON_ONE.split():
        arguments = tuple(tables.key_of(cx, argument) for argument in args)
    elif name.startswith("__") and args and not issubclass(cx.class_of(args[0]), set | frozenset):
        return Const(NotImplemented)
    else:
        arguments = tuple(_collection(cx, argument) for argument in args)
        if None in arguments:
            return collect_first(cx, method, (target, *args), arguments.index(None) + 1)
    try:
        result = method(items.members(cx, target), *arguments)
    except (KeyError, TypeError) as error:
        raise cx.error(error) from None
    history = (*items.history(cx, target), (method, arguments))
    if name in _READING.split():
        return _new_set(cx, ((_become, (history,)),)) if type(result) is set else cx.wrap(result)
    cx.write(target, method, *map(Const, arguments))
    cx.path.set_field(target, Field.ITEMS, Members((), history))
    return target if name in _IN_PLACE.split() else NONE


def _become(target: set[Any], history: tuple[Any, ...]) -> None:
    """Fill an empty set with what the last call of a history returns."""
    scratch: set[Any] = set()
    for method, arguments in history:
        result = method(scratch, *arguments)
    target |= result
