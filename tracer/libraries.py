"""Array libraries that the tracer supports through a package of models each."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import attrs

from framefuse.graph.ir import Value
from framefuse.graph.types import ArrayType
from framefuse.tracer.variables import Data, Variable

_PACKAGES = {"torch": "framefuse.tracer.models.torch"}


@attrs.frozen
class Library:
    """What the tracer asks of one. Callables that need a model of their own go in `MODELS`.

    array: the base class of its arrays.
    plain_data, singletons: classes of its constants, compared by value and by identity.
    instance_checks: those of its metaclasses that may be answered from the class alone.
    knows: whether a callable goes to `call`, and is not inlined.
    is_glue: whether one of its Python functions is inlined.
    read(inputs, source, array): guards an array from outside, and gives its variable.
    call(cx, target, args, kwargs): for those callables, and operators or methods on its arrays.
    attribute(cx, array, name), set_attribute(cx, array, name, value)
    """

    array: type
    plain_data: tuple[type, ...]
    singletons: tuple[type, ...]
    instance_checks: tuple[Any, ...]
    knows: Callable[[object], bool]
    is_glue: Callable[[FunctionType], bool]
    read: Callable[..., Variable]
    call: Callable[..., Any]
    attribute: Callable[..., Variable]
    set_attribute: Callable[..., Variable]


LIBRARIES: dict[str, Library] = {}


def load() -> None:
    """Add those that the user has finished importing."""
    for name, package in _PACKAGES.items():
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if name not in LIBRARIES and spec and not getattr(spec, "_initializing", False):
            LIBRARIES[name] = importlib.import_module(package).LIBRARY


def library_knowing(target: object) -> Library | None:
    return next((library for library in LIBRARIES.values() if library.knows(target)), None)


def is_glue(function: FunctionType) -> bool:
    return any(library.is_glue(function) for library in LIBRARIES.values())


def library_among(operands: Iterable[Any]) -> Library | None:
    """The one that some of these values and constants are arrays of."""
    found = (library_of(Data(operand)) for operand in operands if isinstance(operand, Value))
    return next(filter(None, found), None)


def library_of(variable: Variable) -> Library | None:
    """The one that a resolved variable is an array of."""
    if isinstance(variable, Data) and isinstance(variable.value.type, ArrayType):
        return LIBRARIES.get(variable.value.type.library)
    return None
