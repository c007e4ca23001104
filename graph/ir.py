"""Values, nodes, regions and the graph that holds them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from framefuse.graph import ops
from framefuse.graph.ops import Op
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import INT, ArrayType, TensorType, Type


class Value:
    """The result of a node, or a parameter of a region. A Python int also has a `size`."""

    __slots__ = ("name", "size", "type")

    def __init__(self, type: Type, size: Size | None = None, name: str = "") -> None:
        self.type: Any = type
        self.size: Any = Symbol() if size is None and type == INT else size
        self.name = name  # the user's expression, for an input

    def __repr__(self) -> str:
        return f"<value {self.name or hex(id(self))}: {self.type}>"

    def sizes(self) -> tuple[Size, ...]:
        """Every size that describes this value. It binds those that are new symbols."""
        if isinstance(self.type, ArrayType):
            return self.type.shape + self.type.strides
        return () if self.size is None else (self.size,)


def size_of(operand: Any) -> Any:
    """Of a Python int that is a value or a constant."""
    return operand.size if isinstance(operand, Value) else operand


def dtype_of(operand: Any) -> np.dtype[Any]:
    """Of a value or a scalar constant."""
    return operand.type.dtype if isinstance(operand, Value) else np.dtype(type(operand))


class Label:
    """What ties a jump to its block or loop."""

    __slots__ = ()


@attrs.frozen
class Location:
    """A line of the user's code, and the inlined call that led there."""

    filename: str
    line: int
    function: str
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}, in {self.function}"


@attrs.define(eq=False)
class Call:
    """The user's own call, `target(*node.args, **node.kwargs)`.

    paths: for each result, the subscripts that pick it out of what the call returns.
    expansion: primitives that do the same and define the same result values, or None.
    writes: operands whose memory it may change.
    aliases: operands whose memory its results may share.
    effect: it changes or reads something else, such as an attribute, a file or a random stream.
    can_fail: replaying it may raise.
    silent: it reports no float errors, whatever its expansion does.
    assumes: the expansion checks for a case that only the library covers, with no view in it.
    """

    target: Callable[..., Any]
    paths: tuple[tuple[int, ...], ...] = ()
    expansion: list[Node] | None = None
    writes: tuple[Value, ...] = ()
    aliases: tuple[Value, ...] = ()
    effect: bool = False
    can_fail: bool = True
    silent: bool = False
    assumes: bool = False


@attrs.define(eq=False)
class Node:
    """One operation. `args` and `kwargs` nest values and constants in tuples, lists and slices.

    on_error: an EXIT to take if the call raises; the exception follows its values.
    """

    op: Op
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = attrs.Factory(dict)
    results: tuple[Value, ...] = ()
    region: Region | None = None
    label: Label | None = None
    call: Call | None = None
    location: Location | None = None
    on_error: Node | None = None

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def ends_region(self) -> bool:
        return self.op in (ops.JUMP, ops.EXIT) or (self.op is ops.LOOP and self.args[0] is None)

    @property
    def arriving(self) -> tuple[Value, ...]:
        """Of a block or a loop: the values that a jump to it sets."""
        assert self.region is not None
        return self.region.params[1:] if self.op is ops.LOOP else self.results

    @property
    def writes(self) -> tuple[Value, ...]:
        if self.call is not None:
            return self.call.writes
        return self.args[:1] if self.op.kind is ops.Kind.WRITE else ()

    @property
    def aliases(self) -> tuple[Value, ...]:
        if self.call is not None:
            return self.call.aliases
        return self.args[:1] if self.op.kind is ops.Kind.VIEW else ()

    def operands(self) -> list[Value]:
        """The values in `args` and `kwargs`, each once, in order."""
        found = leaves((self.args, self.kwargs) if self.kwargs else self.args)
        return list(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Value)))

    def __repr__(self) -> str:
        return f"<node {self.op.name} at {self.location}>"


@attrs.define(eq=False)
class Region:
    params: tuple[Value, ...] = ()
    nodes: list[Node] = attrs.Factory(list)

    def walk(self) -> Iterator[Node]:
        """Every node in program order, nested regions included and expansions not."""
        for node in self.nodes:
            yield node
            if node.region is not None:
                yield from node.region.walk()

    def walk_back(self) -> Iterator[Node]:
        """The same nodes, last first."""
        for node in reversed(self.nodes):
            if node.region is not None:
                yield from node.region.walk_back()
            yield node


@attrs.define(eq=False, repr=False)
class Graph:
    """Takes `inputs` and returns `(exit index, *values)`. Calling it replays the user's calls.

    overlapping: input arrays that may share memory with another input. Any other input that the
    graph writes to is guarded to share none.
    """

    body: Region
    name: str = "graph"
    overlapping: frozenset[Value] = frozenset()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.body.params

    @property
    def nodes(self) -> list[Node]:
        return list(self.body.walk())

    @property
    def device(self) -> str:
        """Where the arrays live: "cuda" if any does, else "cpu"."""
        values = [*self.inputs, *(result for node in self.body.walk() for result in node.results)]
        devices = {value.type.device for value in values if isinstance(value.type, ArrayType)}
        return "cuda" if "cuda" in devices else "cpu"

    @property
    def holds_tensors(self) -> bool:
        values = [*self.inputs, *(result for node in self.body.walk() for result in node.results)]
        return any(isinstance(value.type, TensorType) for value in values)

    @functools.cached_property
    def replay(self) -> Callable[..., tuple[Any, ...]]:
        from framefuse.graph.replay import replay_function

        return replay_function(self)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.replay(*inputs)

    def __repr__(self) -> str:
        from framefuse.graph.printer import format_graph

        return format_graph(self)


def leaves(structure: Any) -> list[Any]:
    """What is nested in plain tuples, lists, dicts and slices."""
    found: list[Any] = []
    _collect(structure, found)
    return found


def _collect(structure: Any, found: list[Any]) -> None:
    cls = type(structure)
    if cls is slice:
        structure = (structure.start, structure.stop, structure.step)
    elif cls is dict:
        structure = structure.values()
    elif cls is not tuple and cls is not list:
        found.append(structure)
        return
    for item in structure:
        _collect(item, found)


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """The same structure with `function` applied to each leaf."""
    cls = type(structure)
    if cls is tuple or cls is list:
        return cls(map_leaves(function, item) for item in structure)
    if cls is dict:
        return {key: map_leaves(function, item) for key, item in structure.items()}
    if cls is slice:
        return slice(*map_leaves(function, (structure.start, structure.stop, structure.step)))
    return function(structure)
