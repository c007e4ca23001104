"""Which variable of the host holds each symbol, at the place that is being written."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import ScalarType


class Symbols:
    """`name` gives the variable of a value. That of an int holds its symbol too."""

    def __init__(self, name: Callable[[Value], str]) -> None:
        self.variables: dict[Symbol, str] = {}
        self._name = name
        self._binds: dict[Value, list[tuple[str, int]]] = {}
        self._serial = itertools.count(1)

    def bind(self, value: Value) -> list[tuple[str, int]]:
        """Name a value's new symbols. Gives the variables to assign, and places in `sizes()`."""
        found = self._binds[value] = []
        for place, size in enumerate(value.sizes()):
            if isinstance(size, Symbol) and size not in self.variables:
                if isinstance(value.type, ScalarType):
                    self.variables[size] = self._name(value)
                else:
                    self.variables[size] = f"n{next(self._serial)}"
                    found.append((self.variables[size], place))
        return found

    def passed(self, targets: Sequence[Value], values: Sequence[Any]) -> list[tuple[str, Size]]:
        """What the variables that the targets bind become, when the values are assigned to them."""
        return [
            (variable, 0 if value is None else value.sizes()[place])
            for target, value in zip(targets, values)
            for variable, place in self._binds[target]
        ]

    @contextlib.contextmanager
    def scope(self, variables: Mapping[Symbol, str] | None = None) -> Iterator[None]:
        """What is bound inside is forgotten afterwards. It may start from other `variables`."""
        outer = self.variables
        self.variables = dict(outer if variables is None else variables)
        yield
        self.variables = outer

    @contextlib.contextmanager
    def inside(self, node: Node) -> Iterator[None]:
        """The parameters of a node's region are bound within, and its results afterwards."""
        assert node.region is not None
        outer = dict(self.variables)
        for value in node.results:
            self.bind(value)
        with self.scope(outer):
            for value in node.region.params:
                self.bind(value)
            yield
