"""Which of Python's objects the tracer may treat as constants."""

from __future__ import annotations

import enum
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from framefuse.runtime.sources import MISSING
from framefuse.tracer.code.intrinsics import EXHAUSTED, NOTHING
from framefuse.tracer.dialects import dialect_knowing
from framefuse.tracer.libraries import LIBRARIES, library_knowing

_IMMUTABLE_TYPE = 1 << 8  # a flag of a class

SINGLETONS = (None, True, False, Ellipsis, NotImplemented, MISSING, EXHAUSTED, NOTHING)
_PLAIN_DATA = frozenset({int, float, complex, str, bytes, bool, type(None), type(Ellipsis)})
_FROZEN = (
    types.CodeType,
    types.GenericAlias,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.UnionType,
    re.Pattern,
    np.finfo,
    np.iinfo,
    np.ufunc,
    *map(type, (np.mgrid, np.ogrid, np.r_, np.c_, np.s_, sys.float_info, sys.version_info)),
)


def is_instance(value: object, classes: Any) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return issubclass(type(value), classes)


def is_frozen_class(cls: type) -> bool:
    return all(base.__flags__ & _IMMUTABLE_TYPE for base in (cls, *(cls.__mro__ or ())))


def new_tuple(cls: type, items: Iterable[Any]) -> Any:
    """An instance of a subclass of tuple, made without running any Python."""
    maker: Any = cls if cls.__flags__ & _IMMUTABLE_TYPE else tuple
    return maker.__new__(cls, tuple(items))


def is_plain_data(value: object) -> bool:
    """Immutable, and compared by value."""
    if type(value) is tuple:
        return all(map(is_plain_data, value))
    if type(value) is frozenset:
        return all(is_plain_data(member) or is_frozen_object(member) for member in value)
    if is_instance(value, np.generic):
        return is_frozen_class(type(value)) and type(value) is not np.void
    if type(value) in _PLAIN_DATA or is_instance(value, np.dtype):
        return True
    return any(type(value) in library.plain_data for library in LIBRARIES.values())


def is_annotation(value: object) -> bool:
    """Such as `typing.Optional`, or what subscripting it gives."""
    return type(value).__module__ == "typing" and not is_instance(value, type)


def is_frozen_object(value: object) -> bool:
    """Immutable for our purposes, and compared by identity: builtins and the like."""
    if any(value is singleton for singleton in SINGLETONS) or type(value) in _FROZEN:
        return True
    if is_instance(value, type) and is_frozen_class(value):  # type: ignore[arg-type]
        return True
    if is_annotation(value):
        return True
    if type(value) is types.BuiltinFunctionType:
        owner = value.__self__
        if is_instance(owner, types.ModuleType) or is_frozen_object(owner):
            return True
    if any(type(value) in library.singletons for library in LIBRARIES.values()):
        return True
    return callable(value) and (dialect_knowing(value) or library_knowing(value)) is not None


def is_named(value: object) -> bool:
    """It may change, but there is one of it under its name: guard its identity, not its class."""
    return is_instance(value, (type, types.ModuleType, enum.Enum))


def _is_named_tuple(cls: Any) -> bool:
    """One that is compared, hashed and iterated over as any tuple is."""
    if not issubclass(cls, tuple) or not hasattr(cls, "__match_args__") or cls.__dictoffset__:
        return False
    return all(getattr(cls, n) is getattr(tuple, n) for n in ("__eq__", "__hash__", "__iter__"))


def is_key(value: object) -> bool:
    """Whether hashing and comparing it is free of the user's code."""
    if type(value) in (tuple, frozenset) or _is_named_tuple(type(value)):
        return all(map(is_key, value))  # type: ignore[call-overload]
    if is_plain_data(value):
        return value == value  # a NaN is found by identity, which constants lose
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return cls.__eq__ in (object.__eq__, int.__eq__, str.__eq__)
    return cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__
