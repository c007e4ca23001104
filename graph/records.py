"""The items of lists that hold tuples of numbers, or numbers of several classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs


@attrs.frozen
class Record:
    """fields: the classes that each number may have. An item that is no tuple has one field."""

    fields: tuple[frozenset[type], ...]
    is_tuple: bool

    def union(self, other: Record) -> Record | None:
        if (len(self.fields), self.is_tuple) != (len(other.fields), other.is_tuple):
            return None
        return Record(tuple(map(frozenset.union, self.fields, other.fields)), self.is_tuple)


@attrs.frozen(eq=False)
class Take:
    """A call that gets an item out of a list, as values of one type each.

    A field of one class gives its number. A field of several gives the tag of its class, then a
    number for each, of which only that one means anything.
    """

    method: Callable[..., Any]
    tags: Sequence[dict[type, int]]  # for each field
    is_tuple: bool

    @property
    def __name__(self) -> str:
        return self.method.__name__

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        item = self.method(*args)
        return tuple(self._flatten(item if self.is_tuple else (item,)))

    def _flatten(self, numbers: Sequence[Any]) -> Iterator[Any]:
        for number, tags in zip(numbers, self.tags, strict=True):
            if len(tags) == 1:
                yield number
            else:
                yield tags[type(number)]
                yield from (number if cls is type(number) else cls() for cls in tags)
