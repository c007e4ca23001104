"""The tables by which the engine boxes and unboxes: formats of values, and sites that pass them.

Generated code mentions only positions in these tables, so no user's object or name is in it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from framefuse.graph import replay
from framefuse.graph.ir import Graph, Node, Value
from framefuse.graph.python_ops import WORD
from framefuse.graph.types import BOOL, COMPLEX, FLOAT, INT, ArrayType, ObjectType
from framefuse.runtime import _engine

_PYTHON_KINDS = {
    BOOL: _engine.KIND_BOOL,
    INT: _engine.KIND_INT,
    WORD: _engine.KIND_WORD,
    FLOAT: _engine.KIND_FLOAT,
    COMPLEX: _engine.KIND_COMPLEX,
}

Format = tuple[int, Any, int, bool]  # kind, detail, number of axes, writeable


@attrs.frozen
class _Input:
    position: int


class Sites:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._formats: list[Format] = []
        self._positions: dict[tuple[int, int, int, bool], int] = {}
        self._sites: list[tuple[Any, tuple[int, ...], tuple[int, ...]]] = []
        self._deferrals: dict[tuple[Any, Value, str, int], tuple[int, int]] = {}
        self._draws: list[tuple[Any, bool, int]] = []
        self._input_positions = {value: position for position, value in enumerate(inputs)}
        self._inputs = tuple(map(self.format, inputs))

    def format(self, item: Any) -> int:
        """The position of the format of a value or a constant."""
        kind, detail, ndim, writeable = described = _describe(item)
        position = self._positions.setdefault(
            (kind, id(detail), ndim, writeable), len(self._formats)
        )
        if position == len(self._formats):
            self._formats.append(described)
        return position

    def add_way_out(self, checkpoint: Any, operands: Sequence[Any]) -> tuple[int, list[Any]]:
        """The site of an exit or a hand-over, and what to pass: the engine has the inputs."""
        places = self._input_positions
        described = [
            _Input(places[x]) if isinstance(x, Value) and x in places else x for x in operands
        ]
        return self.add(checkpoint, described), described

    def add(self, target: Any, operands: Sequence[Any], results: Sequence[Value] = ()) -> int:
        """`target` is a callable, a `Checkpoint`, or None for an exit."""
        formats = tuple(map(self.format, operands)), tuple(map(self.format, results))
        self._sites.append((target, *formats))
        return len(self._sites) - 1

    def add_call(self, node: Node) -> tuple[int, Sequence[Any]]:
        """The site of a library call, and the operands to pass."""
        assert node.call is not None
        is_flat = not node.kwargs and not any(map(_holds_values, node.args))
        if is_flat and node.call.paths in ((), ((),)):  # no Python frame in between
            return self.add(node.call.target, node.args, node.results), node.args
        operands = node.operands()
        return self.add(replay.call_function(node), operands, node.results), operands

    def defer(self, setter: Any, target: Value, key: str, value: Value) -> int:
        """The position of the `ff_store` for `setter(target, key, value)`."""
        described = setter, target, key, self.format(value)
        if described not in self._deferrals:
            keys = [other for _, _, other, _ in (*self._deferrals, described)]
            self._deferrals[described] = self.add(setter, (target, key, value)), keys.index(key)
        return list(self._deferrals).index(described)

    def stream(self, generator: Any, is_numpy: bool, routine: int) -> int:
        """The position of a new `ff_stream`. `generator` is None for one that has a cell."""
        self._draws.append((generator, is_numpy, routine))
        return len(self._draws) - 1

    @property
    def most_held(self) -> int:
        """The values that the sites may keep in cells at one time."""
        passed = max((len(operands) for _, operands, _ in self._sites), default=0)
        return passed + 2 * len(self._deferrals)

    def function(
        self, address: int, cell_count: int, fallback: Graph, library: object
    ) -> _engine.Function:
        """`fallback` runs when an input does not fit its format, as a very large int does not."""
        formats, sites = tuple(self._formats), tuple(self._sites)
        slots = tuple(self._deferrals.values()), tuple(self._draws)
        return _engine.Function(
            address, formats, self._inputs, sites, cell_count, fallback, library, *slots
        )


def _describe(item: Any) -> Format:
    if isinstance(item, _Input):
        return _engine.KIND_INPUT, None, item.position, False
    if not isinstance(item, Value):
        return _engine.KIND_CONSTANT, item, 0, False
    kind = item.type
    if isinstance(kind, ArrayType):
        return _engine.KIND_ARRAY, kind.dtype, kind.ndim, kind.writeable
    if isinstance(kind, ObjectType):
        return _engine.KIND_OBJECT, kind.cls, 0, False
    if kind.is_python:
        return _PYTHON_KINDS[kind], None, 0, False
    return _engine.KIND_SCALAR, kind.dtype, 0, False


def _holds_values(argument: Any) -> bool:
    """Whether it is a container that has to be built anew for each call."""
    if type(argument) is slice:
        argument = (argument.start, argument.stop, argument.step)
    if type(argument) is tuple:
        return any(isinstance(item, Value) or _holds_values(item) for item in argument)
    return type(argument) in (list, dict)
