"""How guards and sources hold on to objects without keeping them alive."""

from __future__ import annotations

import weakref
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

from framefuse.runtime._dispatch import MISSING, same_constant


class Reference:
    """Names one object by its identity, weakly if the object allows that."""

    __slots__ = ("_address", "held", "is_weak")

    def __init__(self, target: object) -> None:
        self._address = id(target)
        self.held: Any
        try:
            self.held, self.is_weak = weakref.ref(target), True
        except TypeError:
            self.held, self.is_weak = target, False

    @property
    def target(self) -> Any:
        """The object, or MISSING once it has died."""
        if not self.is_weak:
            return self.held
        target = self.held()
        return MISSING if target is None else target

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Reference)
            and self._address == other._address
            and self.target is other.target
        )

    def __hash__(self) -> int:
        return self._address

    def __repr__(self) -> str:
        return f"Reference({describe(self.target)})"


class Exactly:
    """Compares constants as guards do: 1, 1.0 and True differ, and a NaN equals itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Exactly) and same_constant(self.value, other.value)

    def __hash__(self) -> int:
        return hash(self.value) if type(self.value) in (int, str) else id(type(self.value))


_PRINTS_ITSELF = ("builtins", "numpy", "torch")
_LONGEST = 60


def describe(value: Any) -> str:
    """A short text for any object, made without running the user's code."""
    cls = type(value)
    if value is MISSING:
        return "missing"
    if issubclass(cls, type):
        return type_name(value)
    if cls is tuple:
        items = [describe(item) for item in value]
        text = f"({', '.join(items)}{',' * (len(items) == 1)})"
    elif cls is CodeType:
        text = f"<code of {value.co_qualname} at {id(value):#x}>"
    elif cls in (ModuleType, BuiltinFunctionType):
        text = f"<{'module' if cls is ModuleType else 'builtin'} {getattr(value, '__name__', '')}>"
    elif cls.__module__ == "builtins" and isinstance(name := getattr(value, "__name__", 0), str):
        text = f"<{cls.__name__} {name} at {id(value):#x}>"
    elif cls in (str, bytes) or (_prints_itself(cls) and not hasattr(cls, "__iter__")):
        text = repr(value) if cls is not int or value.bit_length() < 200 else "a huge int"
    else:
        text = f"<{type_name(cls)} at {id(value):#x}>"
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def _prints_itself(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in _PRINTS_ITSELF


def type_name(cls: Any) -> str:
    if cls is MISSING:
        return "a class that no longer exists"
    return type.__dict__["__name__"].__get__(cls)
