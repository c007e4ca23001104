"""Compiled functions in ``pickle`` and ``cloudpickle``: they travel as source and settings."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from framefuse._settings import settings_for
from framefuse.runtime.directives import Compiled, copy_function

_NAMES = ("__module__", "__name__", "__qualname__", "__doc__")


def reduce(compiled: Any) -> tuple[Any, ...]:
    names = {name: vars(compiled)[name] for name in _NAMES if name in vars(compiled)}
    is_decorated = isinstance(compiled._target, FunctionType) and _find(names) is compiled
    target = compiled._plain if is_decorated else compiled._target
    given = compiled._settings
    settings = given.backend, given.fullgraph, given.dynamic, given.mode, given.options
    return restore, (target, settings, names)


def findable_copy(compiled: Any) -> FunctionType:
    """A decorated function has lost its name to the compiled one, and pickle insists on a name.

    This copy has one. Each pickler then follows its own rule on whether to send name or code.
    """
    copy = copy_function(compiled._target)
    copy.__qualname__ += "._plain"
    return copy


def restore(target: Any, settings: tuple[Any, ...], names: dict[str, Any]) -> Any:
    from framefuse._compile import wrap

    existing = _find(names)
    if isinstance(existing, Compiled) and vars(existing).get("_plain") is target:
        return existing
    if isinstance(target, FunctionType):
        target.__qualname__ = target.__qualname__.removesuffix("._plain")
        for function in _sent_along(target, set()):
            function.__code__ = _first_seen(function.__code__, function.__code__.co_filename)
    compiled = wrap(target, settings_for(*settings))
    vars(compiled).update(names)
    return compiled


def _find(names: dict[str, Any]) -> Any:
    found: Any = sys.modules.get(names.get("__module__", ""))
    for part in names.get("__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


@functools.lru_cache(maxsize=512)
def _first_seen(code: CodeType, file: str) -> CodeType:
    """A cluster's worker unpickles the function anew for each task. Giving every copy the same
    code object lets them share one cache; the guards take care of differing globals."""
    return code


def _sent_along(function: FunctionType, seen: set[FunctionType]) -> Iterator[FunctionType]:
    """The function and those it refers to, as far as they were pickled by value."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if function in seen or getattr(module, "__dict__", None) is function.__globals__:
        return
    seen.add(function)
    yield function
    referred = list(function.__globals__.values())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # empty
            referred.append(cell.cell_contents)
    for value in referred:
        if type(value) is FunctionType:
            yield from _sent_along(value, seen)
