"""What some instructions do, as functions for the tracer to model and the interpreter to call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from framefuse.runtime import _dispatch
from framefuse.runtime.sources import MISSING

MATCH_SEQUENCE, MATCH_MAPPING, MATCH_SELF = 1 << 5, 1 << 6, 1 << 22  # flags of a class
NOTHING = object()  # the sentinel of our traced code, to which MISSING would look unbound
EXHAUSTED = object()  # what `next` gives a `for` loop in place of raising StopIteration


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return [*items]


def build_set(*items: Any) -> set[Any]:
    return {*items}


def build_dict(*alternating: Any) -> dict[Any, Any]:
    return dict(zip(alternating[::2], alternating[1::2], strict=True))


def build_dict_with_keys(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def build_string(*parts: str) -> str:
    return "".join(parts)


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    """Add `**more` to the keywords of a call."""
    keywords.update((lambda **merged: merged)(**keywords, **more))


def call_with_items(function: Any, items: Any, /, **named: Any) -> Any:
    return function(*items, **named)


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """Values for `before` targets and, unless `after` is None, a starred one and `after` more."""
    return _unpacker(before, after)(iterable)


@functools.cache
def _unpacker(before: int, after: int | None) -> Callable[[Any], tuple[Any, ...]]:
    # A real assignment, so that errors have the interpreter's own wording.
    names = [f"v{k}," for k in range(before if after is None else before + 1 + after)]
    targets = "".join(f"*{name}" if k == before else name for k, name in enumerate(names))
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def unpack(items):\n [{targets}] = items\n return ({''.join(names)})", namespace)
    return namespace["unpack"]


def context_method(manager: Any, name: str) -> Any:
    """The bound `__enter__` or `__exit__`, found on the class."""
    method = _dispatch.derive("class_attribute", type(manager), name)
    if method is MISSING:
        with manager:  # raises the interpreter's own TypeError
            pass
    bind = getattr(type(method), "__get__", None)
    return method if bind is None else bind(method, manager, type(manager))


def exception_matches(error: BaseException, classes: Any) -> bool:
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
    candidates = classes if isinstance(classes, tuple) else (classes,)
    return any(cls in type(error).__mro__ for cls in candidates)


def class_has_flag(subject: Any, flag: int) -> bool:
    return bool(type(subject).__flags__ & flag)


def import_name(level: int, names: Any, function: Any, name: str) -> Any:
    return function.__builtins__["__import__"](name, function.__globals__, None, names, level)


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is MISSING:
        found = sys.modules.get(f"{module.__name__}.{name}", MISSING)
    if found is MISSING:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return found


# The rest are traced as they are written.


def call_exit(exit_method: Any, error: BaseException) -> Any:
    return exit_method(type(error), error, error.__traceback__)


def send_step(receiver: Any, value: Any) -> tuple[bool, Any]:
    """One step of `yield from`: whether the receiver has finished, and what it gave."""
    try:
        return False, next(receiver) if value is None else receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        value = subject.get(key, NOTHING)
        if value is NOTHING:
            return None
        values.append(value)
    return tuple(values)


def match_class(subject: Any, cls: Any, names: tuple[str, ...], count: int) -> Any:
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not isinstance(subject, cls):
        return None
    values = []
    if count:
        positional = getattr(cls, "__match_args__", NOTHING)
        if positional is NOTHING and count == 1 and cls.__flags__ & MATCH_SELF:
            values.append(subject)
        elif type(positional) is not tuple or len(positional) < count:
            raise TypeError(f"{cls.__name__}() does not accept {count} positional sub-patterns")
        else:
            names = positional[:count] + names
    if len(set(names)) < len(names):
        raise TypeError(f"{cls.__name__}() got multiple sub-patterns for an attribute")
    for name in names:
        value = getattr(subject, name, NOTHING)
        if value is NOTHING:
            return None
        values.append(value)
    return tuple(values)
