"""Sources: where a value that the tracer read can be found again on a later call.

A source is evaluated against ``(function, args)``: the function that is called and its bound
parameters in ``co_varnames`` order, or the live values of a continuation. Whatever is absent is
`MISSING`. No source runs the user's code or raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from framefuse.runtime import _dispatch
from framefuse.runtime._dispatch import MISSING as MISSING
from framefuse.runtime.references import Reference, describe


class Step(NamedTuple):
    """One instruction of the native guard program (runtime/dispatch/program.c)."""

    operation: str
    sources: tuple[Source, ...] = ()
    operand: Any = None


@attrs.frozen(cache_hash=True)
class Source:
    """Prints as the user's own expression, or as `label` when it has one."""

    label: str | None = attrs.field(default=None, eq=False, kw_only=True, repr=False)

    def fetch(self, function: Any, args: Sequence[Any]) -> Any:
        operation, (owner,), operand = self.step()
        return _dispatch.derive(operation, owner.fetch(function, args), operand)

    def step(self) -> Step:
        raise NotImplementedError

    def expression(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.label or self.expression()


@attrs.frozen(cache_hash=True)
class Argument(Source):
    index: int
    name: str

    def fetch(self, function: Any, args: Sequence[Any]) -> Any:
        return args[self.index] if self.index < len(args) else MISSING

    def step(self) -> Step:
        return Step("argument", (), self.index)

    def expression(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True)
class Callee(Source):
    """The function being called."""

    def fetch(self, function: Any, args: Sequence[Any]) -> Any:
        return function

    def step(self) -> Step:
        return Step("callee")

    def expression(self) -> str:
        return "<function>"


@attrs.frozen(cache_hash=True)
class Fixed(Source):
    """A known object, held weakly where possible. Its death retires the entry."""

    reference: Reference = attrs.field(converter=Reference, alias="obj")

    @property
    def obj(self) -> Any:
        return self.reference.target

    def fetch(self, function: Any, args: Sequence[Any]) -> Any:
        return self.obj

    def step(self) -> Step:
        return Step("referent" if self.reference.is_weak else "constant", (), self.reference.held)

    def expression(self) -> str:
        name = _dispatch.derive("attribute", self.obj, "__name__") if self._is_named() else None
        return name if isinstance(name, str) else describe(self.obj)

    def _is_named(self) -> bool:
        return type(self.obj).__module__ == "builtins"


@attrs.frozen(cache_hash=True)
class Attribute(Source):
    """``getattr``, for what builtin descriptors serve: ``__code__``, ``__self__``, slots."""

    owner: Source
    name: str

    def step(self) -> Step:
        return Step("attribute", (self.owner,), self.name)

    def expression(self) -> str:
        return f"{self.owner}.{self.name}"


@attrs.frozen(cache_hash=True)
class InstanceAttribute(Source):
    """An entry of an instance's or a module's ``__dict__``, whatever its class defines."""

    owner: Source
    name: str

    def step(self) -> Step:
        return Step("instance_attribute", (self.owner,), self.name)

    def expression(self) -> str:
        return f"{self.owner}.{self.name}"


@attrs.frozen(cache_hash=True)
class ClassAttribute(Source):
    """What the method resolution order of a class holds under a name, not bound to anything."""

    cls: Source
    name: str

    def step(self) -> Step:
        return Step("class_attribute", (self.cls,), self.name)

    def expression(self) -> str:
        return f"{self.cls}.{self.name}"


@attrs.frozen(cache_hash=True)
class Global(Source):
    """A name in a function's globals, or else in its builtins."""

    function: Source
    name: str

    def step(self) -> Step:
        return Step("global", (self.function,), self.name)

    def expression(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True)
class CellContents(Source):
    cell: Source

    def step(self) -> Step:
        return Step("cell_contents", (self.cell,))

    def expression(self) -> str:
        return f"{self.cell}.cell_contents"


@attrs.frozen(cache_hash=True)
class Item(Source):
    """An item of a dict or a builtin sequence, whatever a subclass overrides."""

    owner: Source
    key: Any

    def step(self) -> Step:
        return Step("item", (self.owner,), self.key)

    def expression(self) -> str:
        return f"{self.owner}[{describe(self.key)}]"


@attrs.frozen(cache_hash=True)
class Dimension(Source):
    array: Source
    axis: int

    def step(self) -> Step:
        return Step("dimension", (self.array,), self.axis)

    def expression(self) -> str:
        return f"{self.array}.shape[{self.axis}]"


@attrs.frozen(cache_hash=True)
class Stride(Source):
    """A stride in elements; MISSING if it is not a whole number of them."""

    array: Source
    axis: int

    def step(self) -> Step:
        return Step("stride", (self.array,), self.axis)

    def expression(self) -> str:
        return f"({self.array}.strides[{self.axis}] // {self.array}.itemsize)"


@attrs.frozen(init=False)
class Applied(Source):
    """What a pure helper of ours makes of other sources. If it raises, the guards fail."""

    fn: Callable[..., Any]
    sources: tuple[Source, ...]

    def __init__(self, fn: Callable[..., Any], *sources: Source, label: str | None = None) -> None:
        self.__attrs_init__(fn, sources, label=label)

    def fetch(self, function: Any, args: Sequence[Any]) -> Any:
        try:
            return self.fn(*(source.fetch(function, args) for source in self.sources))
        except Exception:
            return MISSING

    def step(self) -> Step:
        return Step("apply", self.sources, self.fn)

    def expression(self) -> str:
        name = getattr(self.fn, "__name__", "helper").lstrip("_")
        return f"{name}({', '.join(map(str, self.sources))})"
