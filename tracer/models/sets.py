"""Sets. A set's order depends on how it was built, so its history is what is kept."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from framefuse.graph.ir import leaves
from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.models import items, iteration, keys, open_lists, polyfills
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, methods, models, models_each
from framefuse.tracer.models.sequences import collect_first
from framefuse.tracer.recipes import set_from
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    NONE,
    Address,
    Const,
    Field,
    Members,
    Object,
    Tuple,
    Variable,
    View,
)

_ON_ONE = "add discard remove __contains__"
_CHANGING = "add discard remove clear update difference_update intersection_update"
_CHANGING += " symmetric_difference_update"
_IN_PLACE = "__ior__ __iand__ __isub__ __ixor__"
_READING = (
    "__len__ __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __or__ __and__ __sub__ __xor__"
    " __ror__ __rand__ __rsub__ __rxor__ copy union difference intersection symmetric_difference"
    " issubset issuperset isdisjoint"
)


def _new_set(cx: Context, history: tuple[Any, ...]) -> Object:
    return cx.new(set, {Field.ITEMS: _members(history)})


def _members(history: tuple[Any, ...]) -> Members:
    variables = (leaf for leaf in leaves(history) if isinstance(leaf, Variable))
    return Members(tuple(dict.fromkeys(variables)), history)


def _keys(cx: Context, variables: Sequence[Variable]) -> tuple[Any, ...]:
    if any(isinstance(cx.resolve(variable), Address) for variable in variables):
        raise GraphBreak("several id()s are put in a set at once")
    return tuple(keys.to_store(cx, variable, tuple) for variable in variables)


@models(intrinsics.build_set)
def _build(cx: Context, *members: Variable) -> Variable:
    return _new_set(cx, ((set.update, (_keys(cx, members),)),))


def _collection(cx: Context, variable: Variable) -> Any:
    """A constant that a set method treats as it would the variable, or None for an iterator."""
    variable = cx.resolve(variable)
    if isinstance(variable, Object) and variable.cls is set:
        members = items.members(cx, variable)
        if any(isinstance(key, Variable) for key in members):
            raise GraphBreak("a set of objects made in the compiled code is combined with another")
        return members
    if isinstance(variable, Const):
        return variable.value
    found = iteration.all_items(cx, variable)
    if found is None:
        return None
    listed = _keys(cx, found)
    if cx.class_of(variable) is dict and not _members(listed).parts:
        return dict.fromkeys(listed)  # a set makes room for all of a dict's keys at once
    return listed


@models_each(set, frozenset)
def _convert(cx: Context, cls: type, iterable: Variable = Tuple(())) -> Outcome:
    members = _collection(cx, iterable)
    if members is None and cls is set and open_lists.is_open(cx, cx.resolve(iterable)):
        return inline_ours(cx, polyfills.filled_set, iterable)
    if members is None:
        return collect_first(cx, cls, [iterable], 0)
    if cls is frozenset or not isinstance(members, Iterable):
        return cx.fold(lambda: frozenset(members))
    return _new_set(cx, ((set.update, (members,)),))


@models_each(*methods(set, f"{_CHANGING} {_IN_PLACE} {_READING}"))
def _method(cx: Context, method: Any, target: Variable, /, *args: Variable) -> Outcome:
    target, name = cx.resolve(target), method.__name__
    if not isinstance(target, Object) or target.cls is not set:
        raise GraphBreak(f"set.{name} is called on a {cx.class_of(target).__name__}")
    if name in _ON_ONE.split():
        key_of = keys.to_find if name == "__contains__" else keys.to_store
        arguments = tuple(key_of(cx, key, lambda: items.members(cx, target)) for key in args)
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
        if type(result) is set and _members(history).parts:
            return _new_set(cx, ((set.update, (tuple(result),)),))  # addresses fix its order
        return _new_set(cx, history) if type(result) is set else cx.wrap(result)
    cx.resize(target)
    frozen = (frozenset(each) if type(each) is set else each for each in arguments)
    cx.write(target, method, *(cx.wrap(tuple(x) if type(x) is dict else x) for x in frozen))
    cx.path.set_field(target, Field.ITEMS, _members(history))
    return target if name in _IN_PLACE.split() else NONE


@models(View)
def _on_keys(cx: Context, function: Any, *operands: Variable) -> Variable:
    """An operator with a dict's keys on one side."""
    concrete: list[Any] = []
    for operand in operands:
        if isinstance(operand, View) and operand.form == "keys":
            concrete.append((_keys_view, _keys(cx, items.view_items(cx, operand))))
        elif isinstance(operand, Object) and operand.cls is set:
            concrete.append((set_from, items.history(cx, operand)))
        else:
            raise GraphBreak(f"a dict's view is combined with a {cx.class_of(operand).__name__}")
    history = ((_result_of, (function, *concrete)),)
    if _members(history).parts:
        raise GraphBreak("the keys of a dict are combined, and some are objects")
    return _new_set(cx, history)


def _keys_view(found: Sequence[Any]) -> Any:
    return dict.fromkeys(found).keys()


def _result_of(empty: set[Any], function: Any, *operands: Any) -> set[Any]:
    return function(*[make(argument) for make, argument in operands])
