"""Takes back the iterator of a `for` loop after a graph break, so that the rest is counted again.

The interpreter needed a real iterator. Nothing but the loop has seen it, so its state can be read
and the object dropped.
"""

from __future__ import annotations

from typing import Any

from framefuse.runtime.sources import Applied, Fixed, Item, Source
from framefuse.tracer.context import Context
from framefuse.tracer.models import iteration
from framefuse.tracer.variables import Const, Data, Field, Range, Tuple, Unread, Variable

_OVER_RANGE = type(iter(range(0)))


def _state(iterator: Any) -> tuple[Any, ...]:
    """Its class, how far it has got, and what it goes through."""
    cls, (_, arguments, *rest) = type(iterator), iterator.__reduce__()
    if cls is enumerate:
        return cls, arguments[1], _state(arguments[0])
    if cls is zip:
        return cls, bool(rest), *map(_state, arguments)
    if cls is _OVER_RANGE:
        return cls, 0, arguments[0][rest[0] or 0 :]
    return cls, *rest, *arguments


def iterator_at(cx: Context, source: Source) -> Variable:
    state = Applied(_state, source, label="the loop's state")
    return _cursor(cx, state) or Unread(source)


def _cursor(cx: Context, state: Source) -> Variable | None:
    inputs, example = cx.inputs, cx.inputs.example(state)
    if not isinstance(example, tuple) or len(example) < 3:
        return None
    cls, position, *inner = inputs.items(state, len(example))
    cls = cx.constant(cls)
    if cls in (enumerate, zip):
        cursors: Any = [_cursor(cx, Item(state, k)) for k in range(2, len(example))]
        if None in cursors:
            return None
        if cls is zip:
            return cx.new(zip, {Field.ARGUMENTS: Tuple((cx.resolve(position), *cursors))})
        position = inputs.symbolic_int(Item(state, 1), example[1])
        return cx.new(enumerate, {Field.SEQUENCE: cursors[0], Field.POSITION: position})
    sequence = cx.resolve(inner[0])
    if isinstance(sequence, Range):
        first = Applied(getattr, Item(state, 2), Fixed("start"), label="the loop's position")
        sequence = Range((inputs.symbolic_int(first, example[2].start), *sequence.parts[1:]))
        return iteration.cursor_at(cx, sequence, Const(0))
    if isinstance(sequence, Data) and cls is iteration.ITERATOR_OF_ARRAY:
        return iteration.cursor_at(cx, sequence, inputs.symbolic_int(Item(state, 1), example[1]))
    return None
