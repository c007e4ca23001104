"""Lets a graph run again and again while its effects and random draws happen once.

The real run records the outcome of every call that has an effect or touches an opaque object.
In later runs a stand-in plays that outcome back, and notes what it was passed.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from framefuse.backends.debug.copies import copy_arrays
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region
from framefuse.graph.replay import call_function
from framefuse.graph.types import ArrayType, ObjectType


class EndOfTape(BaseException):
    """A call was made more often than in the real run. No handler of the user's may catch this."""


@attrs.frozen
class _Outcome:
    results: tuple[Any, ...]
    written: dict[int, Any]  # by position among the operands
    error: type[BaseException] | None


class _Reel(threading.local):
    def __init__(self) -> None:
        self.outcomes: dict[Node, list[_Outcome]] = defaultdict(list)
        self.remaining: dict[Node, Iterator[_Outcome]] = {}
        self.passed: list[tuple[Any, ...]] = []


class Tape:
    """`playing` is the graph with stand-ins. Each thread has its own recording."""

    def __init__(self, graph: Graph) -> None:
        self._reel = _Reel()
        self._recording = rewrite(graph, self._recorder)
        self.playing = rewrite(graph, self._player)
        self._originals = dict(zip(self.playing.nodes, graph.nodes, strict=True))

    def record(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The real run."""
        self._reel.outcomes.clear()
        return self._recording(*inputs)

    def rewind(self) -> list[tuple[Any, ...]]:
        """Get ready for a run of `playing`. Returns the list that its stand-ins' operands join."""
        reel = self._reel
        reel.remaining = {node: iter(outcomes) for node, outcomes in reel.outcomes.items()}
        reel.passed = []
        return reel.passed

    def original(self, node: Node) -> Node:
        """The user's node for one of `playing`."""
        return self._originals[node]

    def restore(self, graph: Graph) -> Graph:
        """A graph made of nodes of `playing`, with the user's own calls again."""
        return rewrite(graph, self.original)

    def _recorder(self, node: Node) -> Node:
        if not _is_taped(node):
            return node
        invoke, operands = call_function(node), node.operands()
        written = [operands.index(v) for v in node.writes if isinstance(v.type, ArrayType)]

        def record(*values: Any) -> tuple[Any, ...]:
            outcomes = self._reel.outcomes[node]
            try:
                returned = invoke(*values)
            except BaseException as error:
                outcomes.append(_Outcome((), {}, type(error)))
                raise
            results = (returned,) if len(node.results) == 1 else returned
            after = dict(zip(written, copy_arrays([values[index] for index in written])))
            outcomes.append(_Outcome(copy_arrays(results), after, None))
            return results

        return _stand_in(node, record)

    def _player(self, node: Node) -> Node:
        if not _is_taped(node):
            return _zero_filled(node)

        def play(*values: Any) -> tuple[Any, ...]:
            self._reel.passed.append(copy_arrays(values))
            outcome = next(self._reel.remaining.get(node, iter(())), None)
            if outcome is None:
                raise EndOfTape
            if outcome.error is not None:
                raise outcome.error.__new__(outcome.error)  # only its class counts
            for index, content in outcome.written.items():
                values[index][...] = content
            return copy_arrays(outcome.results)

        return _stand_in(node, play)


def rewrite(graph: Graph, replace: Callable[[Node], Node]) -> Graph:
    """A copy of the graph with `replace` applied to each call."""

    def region(old: Region) -> Region:
        return Region(old.params, [node(n) for n in old.nodes])

    def node(old: Node) -> Node:
        if old.region is not None:
            return attrs.evolve(old, region=region(old.region))
        return old if old.call is None else replace(old)

    return attrs.evolve(graph, body=region(graph.body))


def _is_taped(node: Node) -> bool:
    assert node.call is not None
    values = (*node.operands(), *node.results)
    return node.call.effect or any(isinstance(value.type, ObjectType) for value in values)


def _stand_in(node: Node, target: Callable[..., tuple[Any, ...]]) -> Node:
    assert node.call is not None
    paths = tuple((index,) for index in range(len(node.results)))
    call = attrs.evolve(node.call, target=target, paths=paths, expansion=None, effect=True)
    return attrs.evolve(node, args=tuple(node.operands()), kwargs={}, call=call)


def _zero_filled(node: Node) -> Node:
    """Two runs agree on what `np.empty` gives only if something fills it."""
    assert node.call is not None
    expansion, allocate = node.call.expansion, node.call.target
    if not expansion or expansion[-1].op is not ops.EMPTY or expansion[-1].results != node.results:
        return node

    def zeros(*args: Any, **kwargs: Any) -> Any:
        array = allocate(*args, **kwargs)
        array[...] = 0
        return array

    fill = Node(ops.ASSIGN, (node.result, node.result.type.dtype.type(0)), location=node.location)
    return attrs.evolve(
        node, call=attrs.evolve(node.call, target=zeros, expansion=[*expansion, fill])
    )
