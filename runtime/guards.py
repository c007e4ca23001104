"""Guards: the assumptions under which compiled code is right.

A guard prints as a Python condition, lowers itself to steps of the native guard program, and says
in the user's terms why it failed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from framefuse.runtime import _dispatch
from framefuse.runtime.arrays import byte_strides, device_of, may_overlap
from framefuse.runtime.float_errors import float_errors_raise as float_errors_raise
from framefuse.runtime.references import Exactly, Reference, describe, type_name
from framefuse.runtime.sources import MISSING, Applied, Attribute, Item, Source, Step

# An int, an int-valued source, or (operator, a, b) with + * // % min max or wrap.
SizeExpression: TypeAlias = "int | Source | tuple[str, SizeExpression, SizeExpression]"
Fetch: TypeAlias = Callable[[Source], Any]


def _tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """As a converter, the builtin would make attrs parse its signature, which slows the import."""
    return tuple(items)


def _lengths(lengths: Sequence[int | None] | None) -> tuple[int | None, ...] | None:
    return None if lengths is None else tuple(lengths)


class Guard:
    __slots__ = ()

    def steps(self) -> Iterator[Step]:
        raise NotImplementedError

    def explain_failure(self, function: Any, args: Sequence[Any]) -> str:
        """What has changed, given a call on which this guard fails."""
        return self._explain(lambda source: source.fetch(function, args))

    def _explain(self, fetch: Fetch) -> str:
        return f"{self} no longer holds"


def _changed(what: object, was: object, now: object) -> str:
    return f"{what} was {was}, is now {now}"


@attrs.frozen
class HasType(Guard):
    """The exact class, which is held weakly."""

    source: Source
    reference: Reference = attrs.field(converter=Reference, alias="cls")

    @property
    def cls(self) -> type:
        return self.reference.target

    def steps(self) -> Iterator[Step]:
        yield Step("has_type", (self.source,), self.reference.held)

    def __str__(self) -> str:
        return f"type({self.source}) is {type_name(self.cls)}"

    def _explain(self, fetch: Fetch) -> str:
        if (found := fetch(self.source)) is MISSING:
            return f"{self.source} is now missing"
        was, now = type_name(self.cls), type_name(type(found))
        return _changed(f"type({self.source})", was, f"another {now}" if was == now else now)


@attrs.frozen
class IsObject(Guard):
    """Identity with an object that is held weakly where possible. Its death retires the entry."""

    source: Source
    reference: Reference = attrs.field(converter=Reference, alias="obj")

    @property
    def obj(self) -> Any:
        return self.reference.target

    def steps(self) -> Iterator[Step]:
        operation = "is_referent" if self.reference.is_weak else "is"
        yield Step(operation, (self.source,), self.reference.held)

    def __str__(self) -> str:
        return f"{self.source} is {describe(self.obj)}"

    def _explain(self, fetch: Fetch) -> str:
        died = self.reference.is_weak and self.obj is MISSING
        was = "an object that no longer exists" if died else describe(self.obj)
        return _changed(self.source, was, describe(fetch(self.source)))


@attrs.frozen
class Equals(Guard):
    """The same type and value; floats by their bits, containers item by item."""

    source: Source
    constant: Any = attrs.field(eq=Exactly)

    def steps(self) -> Iterator[Step]:
        yield Step("equals", (self.source,), self.constant)

    def __str__(self) -> str:
        return f"{self.source} == {describe(self.constant)}"

    def _explain(self, fetch: Fetch) -> str:
        return _changed(self.source, describe(self.constant), describe(fetch(self.source)))


@attrs.frozen
class HasLength(Guard):
    """The length of a builtin container, whatever a subclass overrides."""

    source: Source
    length: int

    def steps(self) -> Iterator[Step]:
        yield Step("has_length", (self.source,), self.length)

    def __str__(self) -> str:
        return f"len({self.source}) == {self.length}"

    def _explain(self, fetch: Fetch) -> str:
        found = _dispatch.derive("length", fetch(self.source), None)
        return _changed(f"len({self.source})", self.length, describe(found))


@attrs.frozen
class HasKeys(Guard):
    """The keys of a dict or the members of a set, with their order and types."""

    source: Source
    keys: tuple[Any, ...] = attrs.field(converter=_tuple, eq=Exactly)

    def steps(self) -> Iterator[Step]:
        yield Step("has_keys", (self.source,), self.keys)

    def __str__(self) -> str:
        return f"tuple({self.source}) == {describe(self.keys)}"

    def _explain(self, fetch: Fetch) -> str:
        found = _dispatch.derive("keys", fetch(self.source), None)
        return f"the keys of {self.source} were {describe(self.keys)}, are now {describe(found)}"


@attrs.frozen
class IsInt64(Guard):
    """Exactly an ``int``, and one that fits in 64 bits."""

    source: Source

    def steps(self) -> Iterator[Step]:
        yield Step("is_int64", (self.source,))

    def __str__(self) -> str:
        return f"{self.source} is an int of at most 64 bits"

    def _explain(self, fetch: Fetch) -> str:
        return _changed(self.source, "an int of at most 64 bits", describe(fetch(self.source)))


@attrs.frozen
class IsArray(Guard):
    """An array's class and layout, with strides in bytes. Whatever is None goes unchecked."""

    source: Source
    reference: Reference = attrs.field(converter=Reference, alias="cls")
    dtype: Any = attrs.field(eq=Exactly)
    shape: tuple[int | None, ...] | None = attrs.field(converter=_lengths)
    strides: tuple[int | None, ...] | None = attrs.field(default=None, converter=_lengths)
    writeable: bool | None = None  # NumPy only
    aligned: bool | None = None  # NumPy only
    device: Any = None  # other libraries only: see arrays.device_of

    @property
    def cls(self) -> type:
        return self.reference.target

    def steps(self) -> Iterator[Step]:
        yield Step("has_type", (self.source,), self.reference.held)
        if self.cls is MISSING or issubclass(self.cls, np.ndarray):
            layout = (self.dtype, self.shape, self.strides, self.writeable, self.aligned)
            yield Step("has_layout", (self.source,), layout)
        else:
            for guard in self._by_attributes():
                yield from guard.steps()

    def _by_attributes(self) -> Iterator[Guard]:
        array = self.source
        like_cupy = hasattr(self.cls, "strides")  # then no Python helper is needed
        strides = Attribute(array, "strides") if like_cupy else Applied(byte_strides, array)
        if self.dtype is not None:
            yield Equals(Attribute(array, "dtype"), self.dtype)
        for source, lengths in ((Attribute(array, "shape"), self.shape), (strides, self.strides)):
            if lengths is not None:
                yield HasLength(source, len(lengths))
                yield from (
                    Equals(Item(source, axis), length)
                    for axis, length in enumerate(lengths)
                    if length is not None
                )
        if self.device is not None:
            device = Attribute(array, "device")
            yield Equals(Attribute(device, "id") if like_cupy else device, self.device)

    def __str__(self) -> str:
        facts = (f"{name}={_show(value)}" for name, value, _ in self._facts())
        return f"{self.source} is {type_name(self.cls)}({', '.join(facts)})"

    def _facts(self) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
        facts = (
            ("dtype", self.dtype, lambda array: array.dtype),
            ("shape", self.shape, lambda array: tuple(array.shape)),
            ("strides", self.strides, byte_strides),
            ("flags.writeable", self.writeable, lambda array: array.flags.writeable),
            ("flags.aligned", self.aligned, lambda array: array.flags.aligned),
            ("device", self.device, device_of),
        )
        return (fact for fact in facts if fact[1] is not None)

    def _explain(self, fetch: Fetch) -> str:
        array = fetch(self.source)
        if type(array) is not self.cls:
            return HasType(self.source, self.cls)._explain(fetch)
        for name, expected, read in self._facts():
            if not _matches(expected, found := read(array)):
                return _changed(f"{self.source}.{name}", _show(expected), _show(found))
        return super()._explain(fetch)


def _matches(expected: Any, found: Any) -> bool:
    if isinstance(expected, tuple):
        return len(expected) == len(found) and all(e in (None, f) for e, f in zip(expected, found))
    return _dispatch.same_constant(expected, found)


def _show(fact: Any) -> str:
    return str(fact).replace("None", "any") if isinstance(fact, tuple) else str(fact)


@attrs.frozen
class SameObject(Guard):
    a: Source
    b: Source

    def steps(self) -> Iterator[Step]:
        yield Step("same", (self.a, self.b))

    def __str__(self) -> str:
        return f"{self.a} is {self.b}"

    def _explain(self, fetch: Fetch) -> str:
        return f"{self.a} and {self.b} were the same object, are now two"


@attrs.frozen
class DistinctObjects(Guard):
    sources: tuple[Source, ...] = attrs.field(converter=_tuple)

    def steps(self) -> Iterator[Step]:
        yield Step("distinct", self.sources)

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.sources))} are distinct objects"

    def _explain(self, fetch: Fetch) -> str:
        seen: dict[int, tuple[Source, Any]] = {}
        for source in self.sources:
            if id(value := fetch(source)) in seen:
                return f"{seen[id(value)][0]} and {source} were two objects, are now the same"
            seen[id(value)] = source, value
        return super()._explain(fetch)


@attrs.frozen
class Disjoint(Guard):
    """The memory of each written array overlaps that of no other listed array, by bounds."""

    written: tuple[Source, ...] = attrs.field(converter=_tuple)
    others: tuple[Source, ...] = attrs.field(converter=_tuple)

    def _arrays(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(self.written + self.others))

    def steps(self) -> Iterator[Step]:
        yield Step("disjoint", self._arrays(), len(set(self.written)))

    def __str__(self) -> str:
        written, arrays = (", ".join(map(str, group)) for group in (self.written, self._arrays()))
        return f"the memory of {written} is not shared among {arrays}"

    def _explain(self, fetch: Fetch) -> str:
        for first, second in itertools.combinations(self._arrays(), 2):
            if first in self.written and may_overlap(fetch(first), fetch(second)):
                return f"{first} and {second} were apart in memory, now overlap"
        return super()._explain(fetch)


@attrs.frozen
class SizeHolds(Guard):
    """A relation between sizes and ints, in Python's arithmetic. Overflow of 64 bits fails it.

    ``wrap(i, n)`` is ``i + n`` for a negative ``i``, else ``i``.
    """

    expression: SizeExpression
    relation: str = attrs.field(validator=attrs.validators.in_(("==0", "!=0", ">=0")))
    text: str = attrs.field(eq=False)

    def steps(self) -> Iterator[Step]:
        yield Step(self.relation, (), self.expression)

    def __str__(self) -> str:
        return self.text

    def _explain(self, fetch: Fetch) -> str:
        leaves = dict.fromkeys(_leaves(self.expression))
        values = ", ".join(f"{source} is {describe(fetch(source))}" for source in leaves)
        return f"{self} no longer holds: {values}"


def _leaves(expression: SizeExpression) -> Iterator[Source]:
    if isinstance(expression, Source):
        yield expression
    elif isinstance(expression, tuple):
        yield from _leaves(expression[1])
        yield from _leaves(expression[2])


@attrs.frozen
class FloatErrorsRaise(Guard):
    """Whether ``np.errstate`` or a warning filter makes a float error raise or call user code."""

    expected: bool

    def steps(self) -> Iterator[Step]:
        yield Step("float_errors_raise", (), int(self.expected))

    def __str__(self) -> str:
        return f"float errors {'raise' if self.expected else 'do not raise'}"

    def _explain(self, fetch: Fetch) -> str:
        now = "no longer" if self.expected else "now"
        return f"np.errstate or a warning filter {now} makes float errors raise"


@attrs.frozen
class Predicate(Guard):
    """A pure helper of ours returns true. If it raises, the guard fails."""

    fn: Callable[..., object]
    sources: tuple[Source, ...] = attrs.field(converter=_tuple)
    text: str = attrs.field(eq=False)

    def steps(self) -> Iterator[Step]:
        yield Step("predicate", self.sources, self.fn)

    def __str__(self) -> str:
        return self.text
