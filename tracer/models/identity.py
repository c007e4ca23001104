"""`is` and `id`."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from framefuse.graph.ir import Value
from framefuse.graph.types import BOOL, INT, ScalarType, TensorType
from framefuse.runtime.guards import DistinctObjects
from framefuse.runtime.sources import Applied, Fixed, Source
from framefuse.tracer import constants
from framefuse.tracer.context import Context
from framefuse.tracer.models import numeric, shared_lists
from framefuse.tracer.models.registry import models
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    FALSE,
    TRUE,
    Address,
    Compound,
    Const,
    Data,
    Object,
    Unread,
    Variable,
)

_CACHED_INTS = range(-5, 257)  # CPython has one object for each


@models(id)
def _address(cx: Context, subject: Variable) -> Variable:
    subject = cx.resolve(subject)
    if isinstance(subject, Data) and numeric.is_array(subject):
        # Never run, but it shows `set_shape` that the array's identity matters.
        cx.builder.library_call(id, [subject.value], {}, INT, can_fail=False)
    cx.has_addresses = True
    return Address((subject,))


@models(operator.is_)
def identical(cx: Context, a: Variable, b: Variable) -> Variable:
    if isinstance(a, Const):
        a, b = b, a
    if isinstance(a, Unread) and isinstance(b, Const) and _is_singleton(b):
        return Const(cx.excluding(a, b) is None)
    a, b = cx.resolve(a), cx.resolve(b)
    if a is b or (isinstance(a, Data) and isinstance(b, Data) and a.value is b.value):
        return TRUE
    if not _is_unknown(a) and not _is_unknown(b):
        if cx.class_of(a) is not cx.class_of(b):
            return FALSE
        if isinstance(a, Const) and isinstance(b, Const):
            if _is_singleton(a) or not constants.is_plain_data(a.value) or a.value != b.value:
                return Const(a.value is b.value)
            if type(a.value) is int and a.value in _CACHED_INTS:
                return TRUE
        if shared_lists.may_be_same(cx, a, b):
            return cx.effect(operator.is_, a, b, returns=BOOL, can_fail=False)
        if cx.class_of(a) is bool:
            return numeric.apply(cx, operator.eq, a, b)
        first, second = _source(cx, a), _source(cx, b)
        if type(a) is type(b) is Data and first and second and not numeric.is_array(a):
            return cx.inputs.read(Applied(operator.is_, first, second))
        are_arrays = numeric.is_array(a) and numeric.is_array(b)
        if isinstance(a, Object) or isinstance(b, Object) or (are_arrays and first and second):
            if first is not None and second is not None:
                cx.inputs.guard(DistinctObjects((first, second)))
            return FALSE
        if are_arrays and _are_new_or_given(cx, [a.value, b.value]):  # type: ignore[attr-defined]
            return FALSE
    if _has_identity(a) and _has_identity(b):
        return cx.effect(operator.is_, a, b, returns=BOOL, can_fail=False)
    raise GraphBreak("`is` compares values whose identity is not kept", "compare them with ==")


def _are_new_or_given(cx: Context, arrays: Sequence[Value]) -> bool:
    """Whether each is an input, or comes from a call that never returns an existing object."""
    unknown = {array for array in arrays if array not in cx.inputs.inputs}
    for node in cx.regions.body.walk():
        if (call := node.call) is not None:
            if not (call.aliases or call.effect):
                unknown.difference_update(node.results)
            elif call.expansion is not None:  # torch's `contiguous` expands to a view of itself
                unknown -= {v for v in node.results if not isinstance(v.type, TensorType)}
    return not unknown


def _is_singleton(constant: Const) -> bool:
    return any(constant.value is singleton for singleton in constants.SINGLETONS)


def _is_unknown(variable: Variable) -> bool:
    return numeric.is_opaque(variable) and variable.value.type.cls is None  # type: ignore[attr-defined]


def _has_identity(variable: Variable) -> bool:
    if isinstance(variable, Data):
        return not isinstance(variable.value.type, ScalarType)
    if isinstance(variable, Compound):
        return variable.source is not None
    return isinstance(variable, Object) or _is_singleton(variable)  # type: ignore[arg-type]


def _source(cx: Context, variable: Variable) -> Source | None:
    if isinstance(variable, Data):
        return cx.inputs.inputs.get(variable.value)
    return Fixed(variable.value) if isinstance(variable, Const) else variable.source  # type: ignore[attr-defined]
