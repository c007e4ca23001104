"""What the tracer holds in place of Python's objects."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import attrs

from framefuse.graph.ir import Value
from framefuse.runtime.sources import MISSING, Source


class Variable:
    """Immutable. What can change about an `Object` is kept in the heap of each path."""

    __slots__ = ()


@attrs.frozen(eq=False)
class Const(Variable):
    """Something that never changes and has no identity worth keeping: a number, a builtin."""

    value: Any


@attrs.frozen(eq=False)
class Data(Variable):
    """An array, a number or an opaque object that exists only when the graph runs."""

    value: Value


@attrs.frozen(eq=False)
class Unread(Variable):
    """Something from outside that nothing has looked at yet, and so nothing guards."""

    source: Source


@attrs.frozen(eq=False)
class Choice(Variable):
    """One of several kinds of thing, by the path taken: `members[tag]`."""

    tag: Value
    members: dict[int, Variable]


@attrs.frozen(eq=False)
class Compound(Variable):
    """Made of other variables. Two of the same class, `form` and length merge part by part.

    source: where the same object is found outside, if it came from there.
    """

    parts: tuple[Variable, ...]
    form: Any = None
    source: Source | None = None

    def with_parts(self, parts: tuple[Variable, ...]) -> Self:
        return type(self)(parts, self.form)


class Tuple(Compound):
    """Its form is None, or the `Object` for its subclass of tuple."""


class Slice(Compound):
    """start, stop, step"""


class Range(Compound):
    """start, stop, step"""


class Grid(Compound):
    """Ranges, standing for the sequence of their product. It only ever lies behind an iterator."""


class Method(Compound):
    """function, self"""


class Super(Compound):
    """class, instance"""


class View(Compound):
    """The dict. The form is "keys", "values" or "items"."""


class Text(Compound):
    """A string or bytes, and the array of its codes. The form is its class. It lies behind an
    iterator, or lives for one step."""


class Character(Compound):
    """The code point of a string of length one."""


class Address(Compound):
    """The object whose `id` this is."""


class Traceback(Compound):
    """The exception that it belongs to."""


class Suffix(Compound):
    """The last items of a real list of unknown length. The form tells what comes before them."""


class Table(Compound):
    """The values of a dict. The form is `(keys, complete)`; if it is not complete, these are only
    the entries written over those of the source."""


class Opened(Compound):
    """A real dict or set of unknown keys, with no parts. The form is its `Entries`."""


class Members(Compound):
    """A set. The form is the calls that built it, and the parts are the variables in those."""


class Suspended(Compound):
    """A generator's function, variables and stack. The form is `(program, index, names)`."""


@attrs.define(eq=False)
class Object(Variable):
    """Anything with an identity. One from outside has a source and the example it was traced on.

    Its fields are in the heap once written; an outside object's are otherwise read from the source.
    """

    cls: type
    source: Source | None = None
    example: Any = None
    read: dict[Hashable, Any] = attrs.Factory(dict)  # what was already learnt from the source


ABSENT = Const(MISSING)  # an unbound variable, an empty slot of the stack, a missing entry
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)


class Field(enum.Enum):
    """Keys of the heap. Besides these, an attribute that builtin code stores goes by its name."""

    REAL = enum.auto()  # the handle of an object made here, once the graph has made it real
    ITEMS = enum.auto()  # of a container
    FAMILY = enum.auto()  # of a list
    NAMESPACE = enum.auto()  # an instance's `__dict__`
    OWNER = enum.auto()  # the instance whose `__dict__` this is
    CONTENTS = enum.auto()  # of a cell
    HOME = enum.auto()  # the outside function whose globals a function made here shares
    FRAME = enum.auto()  # of a generator: Suspended, None once finished, ABSENT while it runs
    ARGUMENTS = enum.auto()  # what a builtin object was made from
    SEQUENCE = enum.auto()  # what an iterator goes through
    POSITION = enum.auto()  # how many items it has given
    LENGTH = enum.auto()  # of that sequence when the iterator was made, unless it is a list
    LAST = enum.auto()  # the index that a reversed iterator started at
    STALE = enum.auto()  # of an iterator: from here on, only the real one knows what it gives
    RAISED_AT = enum.auto()  # the location of an exception


class Prefix(enum.Enum):
    """What comes before a `Suffix`, unless that is known to be items of one type, or INERT."""

    SOURCE = enum.auto()  # the items that the list had when the call began
    UNKNOWN = enum.auto()


class Entries(NamedTuple):
    """The types of the keys and of the values of an open dict or set; None while it has none."""

    keys: Any
    values: Any


class Family(NamedTuple):
    """origins: the places in the code that may have made a list, or the given tables that hold it.
    is_row: it was read out of a table, so other objects of the tracer's may stand for it too.
    """

    origins: frozenset[Hashable]
    is_row: bool = False


@attrs.frozen
class Nested:
    """The type of items that are lists from these origins, with items of this kind."""

    kind: Any
    origins: frozenset[Hashable]


def is_const(variable: Variable, value: object) -> bool:
    return isinstance(variable, Const) and variable.value is value


def is_absent(variable: Variable) -> bool:
    return is_const(variable, MISSING)
