"""Finding an attribute on a class, and the `__dict__` of an instance."""

from __future__ import annotations

import types
from collections.abc import Sequence

from framefuse.runtime import _dispatch
from framefuse.runtime.guards import IsObject
from framefuse.runtime.sources import (
    MISSING,
    Attribute,
    ClassAttribute,
    Fixed,
    InstanceAttribute,
    Item,
)
from framefuse.tracer.constants import is_frozen_class
from framefuse.tracer.context import Context
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import (
    ABSENT,
    Const,
    Field,
    Object,
    Table,
    Unread,
    Variable,
    is_absent,
)


def lookup(cx: Context, cls: type, name: str) -> Variable:
    """What the class or one of its bases holds under the name, unbound; or ABSENT."""
    if is_frozen_class(cls):
        return _of_frozen(cx, _dispatch.derive("class_attribute", cls, name))
    if any(_written(cx, base, name) is not None for base in cls.__mro__):
        return lookup_among(cx, cls.__mro__, name)
    return cx.inputs.lookup(ClassAttribute(Fixed(cls), name))


def lookup_among(cx: Context, bases: Sequence[type], name: str) -> Variable:
    for base in bases:
        if is_frozen_class(base):
            found = _of_frozen(cx, vars(base).get(name, MISSING))
        else:
            found = _written(cx, base, name) or cx.inputs.lookup(
                InstanceAttribute(Fixed(base), name)
            )
        if not is_absent(found):
            return found
    return ABSENT


def guard_bases(cx: Context, cls: type) -> None:
    order = Attribute(Fixed(cls), "__mro__")
    for position, base in enumerate(cls.__mro__[1:], 1) if not is_frozen_class(cls) else ():
        cx.inputs.guard(IsObject(Item(order, position), base))


def name_of(cx: Context, cls: type) -> str:
    if is_frozen_class(cls):
        return cls.__name__
    return cx.constant(Unread(Attribute(Fixed(cls), "__name__")))


def _of_frozen(cx: Context, found: object) -> Variable:
    return Const(found) if callable(found) or hasattr(found, "__get__") else cx.wrap(found)


def _written(cx: Context, cls: type, name: str) -> Variable | None:
    known = cx.inputs.known(cls)
    return cx.path.field(known, name) if isinstance(known, Object) else None


def special(cx: Context, instance: Variable, name: str) -> Variable:
    """The unbound method that an operator would use."""
    return cx.resolve(lookup(cx, cx.class_of(instance), name))


def namespace(cx: Context, instance: Object) -> Object | None:
    """The instance's `__dict__`, if it has one."""
    if not instance.cls.__dictoffset__:
        return None
    if instance.source is not None:
        if Field.NAMESPACE not in instance.read:
            if _dispatch.derive("class_attribute", instance.cls, "__dict__") is MISSING:
                raise GraphBreak(f"a {instance.cls.__name__} hides its attributes")
            example = object.__getattribute__(instance.example, "__dict__")
            found = cx.inputs.namespace(Attribute(instance.source, "__dict__"), example)
            instance.read[Field.NAMESPACE] = found
        return instance.read[Field.NAMESPACE]
    if instance.cls is types.FunctionType and not cx.is_real(instance):
        if cx.path.field(instance, Field.NAMESPACE) is None:
            add_namespace(cx, instance)  # few functions ever need theirs
    return cx.path.field(instance, Field.NAMESPACE)  # type: ignore[return-value]


def add_namespace(cx: Context, instance: Object) -> None:
    if instance.cls.__dictoffset__:
        fields = {Field.ITEMS: Table((), ((), True)), Field.OWNER: instance}
        cx.path.set_field(instance, Field.NAMESPACE, cx.new(dict, fields))  # type: ignore[arg-type]
