"""Operations on lists and deques of numbers, or of tuples of numbers."""

from __future__ import annotations

import contextlib
import heapq
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from framefuse.backends.c.host import arrays
from framefuse.backends.c.host.shortcuts.arguments import Shortcut, is_index, is_real, scalar_type
from framefuse.backends.c.host.writer import INDEX, Writer, c_type
from framefuse.backends.c.kernels.spelling import suffix
from framefuse.graph.ir import Node, Value
from framefuse.graph.records import Take
from framefuse.graph.types import ArrayType, ObjectType, ScalarType

_PYTHON_TYPES = {bool: "FF_PYTHON_BOOL", int: "FF_PYTHON_INT", float: "FF_PYTHON_FLOAT"}


class _Operation(NamedTuple):
    """C text over `{list}`, which is a frame, a cell and a width, and `{index}`.

    locate: the item, or NULL.
    finish: what follows once the item is read or written.
    position: the index, if the call gives none.
    """

    locate: str
    finish: str = ""
    position: int | None = None


_APPEND = _Operation("ff_list_append({list})")
_REMOVE = "ff_list_item({list}, {index})", "ff_list_remove({list}, {index});"
_WRITING = {
    list.append: _APPEND,
    deque.append: _APPEND,
    list.__setitem__: _Operation("ff_list_item({list}, {index})"),
    heapq.heappush: _APPEND._replace(finish="ff_heap_pushed({list});"),
}
_READING = {
    operator.getitem: _Operation("ff_list_read({list}, {index}, {room})"),
    list.pop: _Operation(*_REMOVE, position=-1),
    deque.pop: _Operation(*_REMOVE, position=-1),
    deque.popleft: _Operation(*_REMOVE, position=0),
    heapq.heappop: _Operation("ff_list_item({list}, 0)", "ff_heap_remove_top({list});"),
}


def find(out: Writer, node: Node) -> Shortcut | None:
    assert node.call is not None
    target, (listed, *args) = node.call.target, node.args or (None,)
    if node.kwargs or not isinstance(listed, Value) or not isinstance(listed.type, ObjectType):
        return None
    if target is len:
        return _length(out, listed, node.result) if node.results else None
    if target is np.array or target is np.asarray:
        row = getattr(node.result.type, "shape", ())[1:]
        is_typed = isinstance(node.result.type, ArrayType) and [*map(type, row)] in ([], [int])
        is_plain = is_typed and not args and is_real(node.result.type.dtype.type())
        return _to_array(out, listed, node.result) if is_plain else None
    if target is operator.getitem and len(node.results) == 1 and all(map(is_index, args)):
        if node.result.type == ObjectType():
            return _read_row(out, listed, args[0], node.result)
    if target is list.__setitem__ and is_index(args[0]) and is_real(args[1]):
        return _replace(out, listed, *args)
    method = target.method if isinstance(target, Take) else target
    if (operation := _row(_WRITING, method)) and args:
        numbers = args[-1] if type(args[-1]) is tuple else args[-1:]
        if numbers and all(map(is_real, numbers)) and all(map(is_index, args[:-1])):
            return _write(out, operation, listed, args[:-1], args[-1])
    if (operation := _row(_READING, method)) and node.results and all(map(is_index, args)):
        is_taken = isinstance(target, Take) or len(node.results) == 1
        if is_taken and all(map(is_real, node.results)):
            take = target if isinstance(target, Take) else _bare(method, node.result)
            return _read(out, operation, listed, args, take, node.results)
    return None


def _row(table: dict[Any, _Operation], method: Any) -> _Operation | None:
    return next((row for known, row in table.items() if known is method), None)


def _bare(method: Any, result: Value) -> Take:
    return Take(method, [{result.type.cls: 0}], is_tuple=False)


def _code(kind: ScalarType) -> str:
    return _PYTHON_TYPES.get(kind.cls) or str(kind.dtype.num)


def _member(kind: ScalarType) -> str:
    return "real" if kind.dtype.kind == "f" else "integer"


def _spelt(
    out: Writer, operation: _Operation, listed: Value, index: Sequence[Any], width: int
) -> tuple[str, str]:
    words = {
        "list": f"frame, {out.cell(listed)}, {width}",
        "index": out.scalar(index[0]) if index else operation.position,
        "room": f"(ff_number[{max(width, 1)}]){{0}}",
    }
    return operation.locate.format(**words), operation.finish.format(**words)


@contextlib.contextmanager
def _write(
    out: Writer, operation: _Operation, listed: Value, index: Sequence[Any], item: Any
) -> Iterator[None]:
    numbers, width = (item, len(item)) if type(item) is tuple else ((item,), 0)
    locate, finish = _spelt(out, operation, listed, index, width)
    place = out.local("item", "ff_number *", locate).name
    with out.block(f"if (!FF_RARELY(!{place}))"):
        for field, number in enumerate(numbers):
            out.line(f"{place}[{field}] = {_number(out, number)};")
        out.line(finish)
        yield


def _number(out: Writer, number: Any) -> str:
    kind = scalar_type(number)
    assert kind is not None
    return f"(ff_number){{.{_member(kind)} = {out.scalar(number)}, .type = {_code(kind)}}}"


@contextlib.contextmanager
def _replace(out: Writer, listed: Value, index: Any, number: Any) -> Iterator[None]:
    """Also in a list that others can see, such as a row of a table."""
    operands = f"frame, {out.cell(listed)}, {out.scalar(index)}, {_number(out, number)}"
    with out.block(f"if (!FF_RARELY(!ff_list_replace({operands})))"):
        yield


@contextlib.contextmanager
def _read_row(out: Writer, table: Value, index: Any, row: Value) -> Iterator[None]:
    operands = f"frame, {out.cell(table)}, {out.scalar(index)}, {out.program.sites.format(row)}"
    cell = out.define_cell(row, f"ff_engine->row({operands})")
    with out.block(f"if (!FF_RARELY(!{cell}))"):
        yield


@contextlib.contextmanager
def _read(
    out: Writer,
    operation: _Operation,
    listed: Value,
    index: Sequence[Any],
    take: Take,
    results: Sequence[Value],
) -> Iterator[None]:
    locate, finish = _spelt(out, operation, listed, index, len(take.tags) * take.is_tuple)
    place = out.local("item", "const ff_number *", locate).name
    tests, texts = [place], []
    for field, tags in enumerate(take.tags):
        number, kinds = f"{place}[{field}]", list(map(ScalarType, tags))
        matches = [f"{number}.type == {_code(kind)}" for kind in kinds]
        tests.append(f"({' | '.join(matches)})")
        if len(tags) > 1:
            texts.append(" + ".join(f"({m}) * {tag}" for m, tag in zip(matches, tags.values())))
        for kind, match in zip(kinds, matches):
            is_alike = len(set(map(_member, kinds))) == 1
            member = f"{number}.{_member(kind)}"
            texts.append(member if is_alike else f"{match} ? {member} : 0")
    with out.block(f"if (!FF_RARELY(!({' && '.join(tests)})))"):
        for result, text in zip(results, texts, strict=True):
            out.define(result, f"({c_type(result)})({text})")
        out.line(finish)
        yield


@contextlib.contextmanager
def _length(out: Writer, listed: Value, result: Value) -> Iterator[None]:
    length = out.define(result, f"ff_list_length(frame, {out.cell(listed)})")
    with out.block(f"if (!FF_RARELY({length} < 0))"):
        yield


@contextlib.contextmanager
def _to_array(out: Writer, listed: Value, result: Value) -> Iterator[None]:
    """The tracer has found the dtype that the items promote to."""
    held = out.local("list", "ff_list *", f"(ff_list *){out.cell(listed)}->data").name
    length, *row = result.type.shape
    width = out.size(row[0]) if row else 0
    with out.block(f"if ({held} && {held}->length && {held}->width == {width})"):
        out.bind(length, f"{held}->length")
        arrays.allocate(out, result)
        convert = f"ff_number_as_{suffix(result.type.dtype)}"
        out.line(f"for ({INDEX} at = 0; at < {out.size(result.type.size)}; at++)")
        out.line(f"  {out.name(result)}[at] = {convert}({held}->items[at]);")
        yield
