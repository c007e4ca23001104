"""The keys of dicts and the members of sets.

A key is a constant. An object made in the traced call, and an `id`, are their own variables.
A tensor from outside, which is hashed by its identity, is an `Unread`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from framefuse.graph.types import INT
from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models import classes, numeric
from framefuse.tracer.models.identity import identical
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import Address, Character, Const, Data, Object, Variable, is_const

_MOST_COMPARED = 16  # a number from the data is looked for among this many keys, a branch for each
_LOWEST_ADDRESS = 2**16

Known = Callable[[], Collection[Any]]  # the keys so far; asking may cost a guard on all of them


def to_store(cx: Context, variable: Variable, known: Known) -> Any:
    variable = cx.resolve(variable)
    if isinstance(variable, Address):
        for other in (key for key in known() if isinstance(key, Address)):
            if cx.decide(identical(cx, *other.parts, *variable.parts)):
                return other
        return cx.constant(variable) if int in map(type, known()) else variable
    if isinstance(variable, Object) and variable.source is None:
        for name in ("__eq__", "__hash__"):
            if not is_const(classes.special(cx, variable, name), getattr(object, name)):
                raise GraphBreak(f"a {variable.cls.__name__} with its own {name} is used as a key")
        return variable
    if isinstance(variable, Data) and library_of(variable) and variable.value in cx.inputs.inputs:
        return cx.inputs.identify(variable.value)
    key = cx.constant(variable)
    cx.inputs.require_lasting(key)
    for name in ("__eq__", "__hash__") if isinstance(variable, Object) else ():
        classes.special(cx, variable, name)  # guards what `is_key` finds
    if not constants.is_key(key):
        raise GraphBreak(f"a {type(key).__name__} is used as a key")
    if cx.has_addresses and type(key) is int and key > _LOWEST_ADDRESS:
        if any(isinstance(other, Address) for other in known()):
            raise GraphBreak("a number is looked for among id()s")
    return key


def can_be_compared(cx: Context, variable: Variable, known: Collection[Any]) -> bool:
    is_real_number = issubclass(cx.class_of(variable), int | float | np.integer | np.floating)
    are_numbers = {*map(type, known)} <= {bool, int, float}
    return is_real_number and are_numbers and len(known) <= _MOST_COMPARED


def to_find(cx: Context, variable: Variable, known: Known) -> Any:
    """As `to_store`, or for a number from the data, the key that it equals on this path.

    If it equals none, the result is the variable itself, which no container has.
    """
    variable = cx.resolve(variable)
    if isinstance(variable, Character):
        for key in (key for key in known() if type(key) is str and len(key) == 1):
            if cx.decide(numeric.apply(cx, operator.eq, *variable.parts, Const(ord(key)))):
                return key
        return variable
    is_int = isinstance(variable, Data) and variable.value.type == INT
    varies = is_int and cx.inputs.shapes.has_varied(cx.size_of(variable))
    varies = varies and cx.may_try("comparing a key that varies")
    is_known = not isinstance(variable, Data) or (cx.can_specialise(variable.value) and not varies)
    if is_known or library_of(variable) or not can_be_compared(cx, variable, known()):
        return to_store(cx, variable, known)
    is_integer = issubclass(cx.class_of(variable), np.integer)
    number = numeric.to_python(cx, variable, integral=is_integer)
    for key in known():
        if cx.decide(numeric.apply(cx, operator.eq, number, Const(key)), may_guard=varies):
            return key
    return variable
