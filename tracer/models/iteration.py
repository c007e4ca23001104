"""Iterators. Those over sequences are a position, so a loop over one can be counted."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import re
import types
from collections.abc import Sequence
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.types import INERT, INT
from framefuse.runtime.sources import MISSING, Applied, Fixed
from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import PYTHON
from framefuse.tracer.dialects.python import range_length
from framefuse.tracer.libraries import library_of
from framefuse.tracer.models import (
    classes,
    generators,
    given,
    items,
    lazy,
    numeric,
    open_lists,
    polyfills,
    texts,
)
from framefuse.tracer.models.calls import call_special
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import MODELS, Outcome, methods, models
from framefuse.tracer.recipes import check_iterator, container_base
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    Choice,
    Const,
    Data,
    Entries,
    Field,
    Grid,
    Object,
    Opened,
    Range,
    Text,
    Tuple,
    Variable,
    View,
    is_absent,
)

ZERO, ONE = Const(0), Const(1)
_COUNTED = (Range, Grid, Data, Text)
_PEEKABLE: tuple[type, ...] = (type(iter([])), type(iter(())))
_OVER_TABLES: tuple[type, ...] = (*map(type, map(iter, ({0}, {}, {}.values(), {}.items()))),)
_ITERATORS = (types.GeneratorType, *_PEEKABLE, *_OVER_TABLES)
_OVER_LISTS: tuple[type, ...] = (type(iter([])), type(reversed([])))
ITERATOR_OF_ARRAY = type(iter(type("Sequence", (), {"__getitem__": None})()))


@models(range)
def _range(cx: Context, *bounds: Variable) -> Variable:
    if not 1 <= len(bounds) <= 3:
        raise LeaveToRaise
    parts = [as_index(cx, bound) for bound in bounds]
    start, stop, step = (*([ZERO] if len(parts) == 1 else []), *parts, ONE)[:3]
    if cx.decide(compare(cx, operator.eq, step, ZERO)):
        raise LeaveToRaise
    return Range((start, stop, step))


def as_index(cx: Context, number: Variable) -> Variable:
    """As a Python int."""
    number = cx.resolve(number)
    if isinstance(number, Data):
        return number if number.value.type == INT else numeric.apply(cx, operator.index, number)
    if isinstance(number, Const):
        return cx.fold(lambda value: int(operator.index(value)), number)
    raise GraphBreak(f"a {cx.class_of(number).__name__} is used as an index")


def compare(cx: Context, relation: Any, a: Variable, b: Variable) -> Variable:
    a, b = cx.resolve(a), cx.resolve(b)
    if isinstance(a, Const) and isinstance(b, Const):
        return Const(relation(a.value, b.value))
    return numeric.apply(cx, relation, a, b)


@models(range.__len__)
def length_of(cx: Context, sequence: Variable) -> Variable:
    sequence = cx.resolve(sequence)
    if isinstance(sequence, Range):
        if cx.is_static(sequence):
            return cx.fold(len, sequence)
        return numeric.call(cx, PYTHON, range_length, sequence.parts, {})
    if isinstance(sequence, Data):
        return numeric.apply(cx, len, sequence)
    if isinstance(sequence, Text):
        return texts.length(cx, sequence)
    if isinstance(sequence, Grid):
        lengths = [length_of(cx, axis) for axis in sequence.parts]
        return functools.reduce(functools.partial(cx.count, operator.mul), [ONE, *lengths])
    if open_lists.is_open(cx, sequence):
        return open_lists.length(cx, sequence)  # type: ignore[arg-type]
    return Const(len(sequence.value if isinstance(sequence, Const) else _listed(cx, sequence)))


def _listed(cx: Context, sequence: Variable) -> Sequence[Variable]:
    if isinstance(sequence, Object) and items.is_list_like(sequence.cls):
        return items.sequence_items(cx, sequence)
    if isinstance(sequence, Tuple):
        return sequence.parts
    found = items.known_items(cx, sequence)
    if found is None:
        raise GraphBreak(f"a {cx.class_of(sequence).__name__} is too long to go through")
    return found


def _item_at(cx: Context, sequence: Variable, index: Variable) -> Variable:
    if isinstance(sequence, Range):
        start, _, step = sequence.parts
        return cx.count(operator.add, start, cx.count(operator.mul, index, step))
    if isinstance(sequence, Data):
        return numeric.apply(cx, operator.getitem, sequence, index)
    if isinstance(sequence, Text):
        return texts.item(cx, sequence, index)
    if isinstance(sequence, Grid):
        point: list[Variable] = []
        for axis in reversed(sequence.parts):
            length = length_of(cx, axis)
            point.insert(0, _item_at(cx, axis, cx.count(operator.mod, index, length)))
            index = cx.count(operator.floordiv, index, length)
        return Tuple(tuple(point))
    if open_lists.is_open(cx, sequence):
        return open_lists.get(cx, sequence, index)  # type: ignore[arg-type]
    if isinstance(sequence, Const) and isinstance(sequence.value, str | bytes):
        return Const(sequence.value[cx.constant(index)])
    return _listed(cx, sequence)[cx.constant(index)]


def _cursor(cx: Context, sequence: Variable, make: Any = iter) -> Object:
    container = sequence.parts[0] if isinstance(sequence, View) else sequence
    if items.is_open_table(cx, container):
        return MODELS[Opened](cx, sequence)  # type: ignore[return-value]
    cls = cx.class_of(sequence)
    if isinstance(sequence, Data):
        kind = ITERATOR_OF_ARRAY if make is iter else reversed
    elif isinstance(sequence, View):
        kind = type(iter(getattr(container_base(sequence.parts[0].cls)(), sequence.form)()))  # type: ignore[attr-defined,call-overload,misc]
    else:
        kind = type(make(range(0) if cls is range else (container_base(cls) or cls.__mro__[-2])()))
    length = length_of(cx, sequence)
    fields: dict[Any, Variable] = {Field.SEQUENCE: sequence, Field.POSITION: ZERO}
    if make is reversed:
        fields[Field.LAST] = cx.count(operator.sub, length, ONE)
    if not (isinstance(sequence, Object) and issubclass(cls, list)):
        fields[Field.LENGTH] = length
    if not isinstance(container, Object) or not issubclass(
        container.cls, dict | set | collections.deque
    ):
        return cx.new(kind, fields)
    if Field.STALE in cx.opaque:
        raise GraphBreak(cx.opaque[Field.STALE], "iterate over a copy")
    cx.iterators.setdefault(container, []).append(cursor := cx.new(kind, fields))
    return cursor


def cursor_at(cx: Context, sequence: Variable, position: Variable) -> Object:
    cursor = _cursor(cx, sequence)
    cx.path.set_field(cursor, Field.POSITION, position)
    return cursor


def is_cursor(cx: Context, iterator: Variable) -> bool:
    """Whether the tracer steps this iterator itself, with no frame."""
    if not isinstance(iterator, Object) or cx.is_real(iterator):
        return False
    return iterator.cls is zip or cx.path.field(iterator, Field.SEQUENCE) is not None


def _inner(cx: Context, iterator: Object) -> list[Any]:
    if iterator.cls is zip:
        return list(cx.field(iterator, Field.ARGUMENTS).parts[1:])  # type: ignore[union-attr]
    return [cx.field(iterator, Field.SEQUENCE)] if iterator.cls is enumerate else []


def is_countable(cx: Context, iterator: Variable) -> bool:
    """Whether its items can be had from a counter that is known only at run time."""
    if not is_cursor(cx, iterator):
        return False
    assert isinstance(iterator, Object)
    if inner := _inner(cx, iterator):
        distinct = len(set(inner)) == len(inner)
        return distinct and all(is_countable(cx, each) for each in inner)
    sequence = cx.path.heap[iterator][Field.SEQUENCE]
    return isinstance(sequence, _COUNTED) or _is_over_opened_list(cx, iterator)


def _is_over_opened_list(cx: Context, cursor: Object) -> bool:
    fields = cx.path.heap[cursor]
    return Field.LENGTH in fields and getattr(fields[Field.SEQUENCE], "cls", None) is list


def is_over_objects(cx: Context, iterator: Variable) -> bool:
    """Whether it is a cursor over a container of known items, so that a loop must be unrolled."""
    if not is_cursor(cx, iterator):
        return False
    assert isinstance(iterator, Object)
    if inner := _inner(cx, iterator):
        return any(is_over_objects(cx, each) for each in inner)
    sequence: Any = cx.path.field(iterator, Field.SEQUENCE)
    return not isinstance(sequence, (*_COUNTED, Choice)) and not open_lists.is_open(cx, sequence)


def open_sequences(cx: Context, iterator: Object) -> bool:
    """Open each list that a cursor goes through, keeping its length. False if one cannot be."""
    if Field.STALE in cx.opaque:
        return False
    for cursor in cursors(cx, iterator):
        sequence = cx.field(cursor, Field.SEQUENCE)
        if cursor.cls is not enumerate and is_over_objects(cx, cursor):
            if not isinstance(sequence, Object) or sequence.cls is not list:
                return False
            length = length_of(cx, sequence)
            if not open_lists.forget_items(cx, sequence):
                return False
            cx.path.set_field(cursor, Field.LENGTH, length)
            cx.iterators.setdefault(sequence, []).append(cursor)
    return True


def remaining(cx: Context, iterator: Object) -> Variable:
    """How many more items a cursor has."""
    check_iterator(cx.path.heap[iterator])
    if not (inner := _inner(cx, iterator)):
        sequence, position = cx.field(iterator, Field.SEQUENCE), cx.field(iterator, Field.POSITION)
        assert sequence is not None and position is not None
        length = cx.field(iterator, Field.LENGTH)
        is_fixed = not isinstance(sequence, View | Object) or _is_over_opened_list(cx, iterator)
        if not is_fixed or length is None:
            now = length_of(cx, sequence)
            last = cx.field(iterator, Field.LAST)
            if isinstance(now, Data) and last is None:
                return cx.count(operator.sub, now, position)
            if isinstance(now, Data) and last is not None:
                index = cx.count(operator.sub, last, position)
                is_inside = cx.decide(compare(cx, operator.lt, index, now), nested=False)
                return cx.count(operator.add, index, ONE) if is_inside else ZERO
            if length is not None and cx.constant(length) != cx.constant(now):
                raise GraphBreak("a container changes size while it is iterated over")
            if last is not None:
                place = cx.constant(last) - cx.constant(position)
                return Const(place + 1 if place < cx.constant(now) else 0)
            return Const(max(cx.constant(now) - cx.constant(position), 0))
        return cx.count(operator.sub, length, position)
    counts = [remaining(cx, each) for each in inner]
    fewest = counts[0]
    for count in counts[1:]:
        if cx.constant(cx.field(iterator, Field.ARGUMENTS).parts[0]):  # type: ignore[union-attr]
            if not cx.decide(compare(cx, operator.eq, fewest, count)):
                raise LeaveToRaise  # once the shorter one has ended
        else:
            fewest = cx.count(min, fewest, count, sizes.minimum)
    return fewest


def peek(cx: Context, iterator: Object, ahead: Variable) -> Variable:
    """The item that a cursor would give after skipping some. It must have that many."""
    found = [peek(cx, each, ahead) for each in _inner(cx, iterator)]
    if iterator.cls is zip:
        return Tuple(tuple(found))
    position = cx.count(operator.add, cx.path.heap[iterator][Field.POSITION], ahead)
    if iterator.cls is enumerate:
        return Tuple((position, *found))
    if (last := cx.field(iterator, Field.LAST)) is not None:
        position = cx.count(operator.sub, last, position)
    return _item_at(cx, cx.field(iterator, Field.SEQUENCE), position)  # type: ignore[arg-type]


def skip(cx: Context, iterator: Object, count: Variable) -> None:
    for cursor in cursors(cx, iterator):
        position = cx.count(operator.add, cx.path.heap[cursor][Field.POSITION], count)
        cx.path.set_field(cursor, Field.POSITION, position)


def cursors(cx: Context, iterator: Object) -> list[Object]:
    """It and those inside it that have a position."""
    own = [] if iterator.cls is zip else [iterator]
    return own + [cursor for each in _inner(cx, iterator) for cursor in cursors(cx, each)]


@models(iter)
def iterate(cx: Context, iterable: Variable, *sentinel: Variable) -> Outcome:
    if sentinel:
        return inline_ours(cx, lazy.until, iterable, *sentinel)
    if (text := texts.read(cx, iterable)) is not None:
        return _cursor(cx, text)
    iterable = cx.resolve(iterable)
    if isinstance(iterable, Range | View) or numeric.is_array(iterable):
        return _cursor(cx, iterable)
    if isinstance(iterable, Const) and items.known_items(cx, iterable) is not None:
        return _cursor(cx, iterable)
    if _is_iterated_at_run_time(cx, iterable):
        return MODELS[Opened](cx, iterable)
    if isinstance(iterable, Object | Tuple):
        if is_cursor(cx, iterable) or cx.class_of(iterable) in _ITERATORS:
            return iterable
        method = classes.special(cx, iterable, "__iter__")
        if not is_absent(method):
            return call_special(cx, method, iterable)
        if not is_absent(classes.special(cx, iterable, "__getitem__")):
            return inline_ours(cx, polyfills.by_index, iterable)
    raise GraphBreak(f"iteration over a {cx.class_of(iterable).__name__} is not traced")


@models(*methods((tuple, list, set, collections.deque), "__iter__"))
def _iterate_container(cx: Context, container: Variable) -> Variable:
    return _cursor(cx, cx.resolve(container))


@models(dict.__iter__, collections.OrderedDict.__iter__)
def _iterate_keys(cx: Context, mapping: Variable) -> Variable:
    return _cursor(cx, View((cx.resolve(mapping),), "keys"))


@models(reversed)
def _reversed(cx: Context, sequence: Variable) -> Outcome:
    sequence = cx.resolve(sequence)
    if isinstance(sequence, Range):
        start, _, step = sequence.parts
        back = cx.count(operator.mul, step, Const(-1))
        last = _item_at(cx, sequence, cx.count(operator.sub, length_of(cx, sequence), ONE))
        return _cursor(cx, Range((last, cx.count(operator.add, start, back), back)))
    if library_of(sequence) is not None:  # a tensor gives a flipped copy
        return call_special(cx, Const(cx.class_of(sequence).__reversed__), sequence)  # type: ignore[attr-defined]
    if numeric.is_array(sequence) or cx.class_of(sequence) in (list, tuple, str):
        return _cursor(cx, sequence, reversed)
    if isinstance(sequence, View) and sequence.form != "keys":
        return inline_ours(cx, lazy.entries_backwards, *sequence.parts, sequence.form == "items")
    listed = items.known_items(cx, sequence)
    if listed is not None and cx.class_of(sequence) not in (set, frozenset):
        return inline_ours(cx, lazy.from_rows, Tuple(tuple(listed)[::-1]))
    if not is_absent(method := classes.special(cx, sequence, "__reversed__")):
        return call_special(cx, method, sequence)
    if any(is_absent(classes.special(cx, sequence, name)) for name in ("__getitem__", "__len__")):
        raise LeaveToRaise
    return inline_ours(cx, polyfills.backwards, sequence)


@models(next)
def _next(cx: Context, iterator: Variable, *default: Variable) -> Outcome:
    iterator = cx.resolve(iterator)
    if not isinstance(iterator, Object):
        raise GraphBreak(f"next() of a {cx.class_of(iterator).__name__} is not traced")
    if is_cursor(cx, iterator):
        # A symbolic length is tested, not guarded, so that it does not fix a loop's trip count.
        has_more = compare(cx, operator.gt, remaining(cx, iterator), ZERO)
        if cx.decide(has_more, may_guard=not is_countable(cx, iterator)):
            item = peek(cx, iterator, ZERO)
            skip(cx, iterator, ONE)
            return item
        _stay_exhausted(cx, iterator)
    elif iterator.cls is types.GeneratorType:
        return generators.resume(cx, iterator, default=default[0] if default else None)
    elif iterator.cls in _PEEKABLE and iterator.source is not None:
        if not is_absent(item := _take_from_outside(cx, iterator)):
            return item
    elif iterator.cls in _OVER_TABLES and (table := cx.field(iterator, Field.CONTENTS)):
        return MODELS[Entries](cx, iterator, table, *default)
    elif _gives_ints(cx, iterator):
        left: Variable = ONE
        if iterator.cls is not itertools.count:
            left = cx.effect(operator.length_hint, iterator, returns=INT, can_fail=False)
        if cx.decide(compare(cx, operator.gt, left, ZERO)):
            return cx.effect(next, iterator, returns=INT)
    else:
        method = classes.special(cx, iterator, "__next__")
        if isinstance(method, Const):
            raise GraphBreak(f"a {iterator.cls.__name__} from outside is advanced")
        if default:
            return inline_ours(cx, polyfills.next_or, method, iterator, *default)
        return call_special(cx, method, iterator)
    if default:
        return default[0]
    raise cx.error(StopIteration())


def _stay_exhausted(cx: Context, iterator: Object) -> None:
    """A list's iterator that has ended does not go on if the list grows."""
    inner = _inner(cx, iterator)
    if iterator.cls in _OVER_LISTS:
        cx.path.set_field(iterator, Field.SEQUENCE, items.new_list(cx, ()))
    elif inner and not is_countable(cx, iterator):
        _stay_exhausted(cx, inner[0])


def _counts_in_ints(counter: Any) -> bool:
    return re.fullmatch(r"count\([-, 0-9]+\)", repr(counter)) is not None


def _gives_ints(cx: Context, iterator: Object) -> bool:
    if iterator.cls is itertools.count and iterator.source is not None:
        return cx.constant(cx.inputs.read(Applied(_counts_in_ints, iterator.source)))
    return iterator.cls is type(iter(range(0)))


def _upcoming(iterator: Any, ahead: int) -> Any:
    _, (sequence,), *position = iterator.__reduce__()
    index = sum(position) + ahead
    return sequence[index] if index < len(sequence) else MISSING


def _take_from_outside(cx: Context, iterator: Object) -> Variable:
    """The guards look ahead in the sequence, and the graph advances the iterator."""
    assert iterator.source is not None
    ahead = cx.constant(cx.path.field(iterator, Field.POSITION) or ZERO)
    if cx.inputs.has_written(list):
        raise GraphBreak("an iterator from outside is advanced after a list has changed")
    label = f"next({iterator.source})"
    item = cx.inputs.lookup(Applied(_upcoming, iterator.source, Fixed(ahead), label=label))
    cx.write(iterator, next, Const(None))
    cx.path.set_field(iterator, Field.POSITION, Const(ahead + 1))
    return item


def can_iterate(cx: Context, iterable: Variable) -> bool:
    """Whether tracing would get through it. If not, the builtin that wants to is the break."""
    if texts.read(cx, iterable) is not None:
        return True
    iterable = cx.resolve(iterable)
    if isinstance(iterable, Const | Data):
        return numeric.is_array(iterable) or items.known_items(cx, iterable) is not None
    if not isinstance(iterable, Object) or is_cursor(cx, iterable):
        return True
    if iterable.cls is types.GeneratorType:
        return iterable.source is None
    if container_base(iterable.cls) is not None:
        return True
    method = classes.special(cx, iterable, "__iter__")
    return is_absent(method) or not isinstance(method, Const) or iterable.cls in _PEEKABLE


def _is_iterated_at_run_time(cx: Context, iterable: Variable) -> bool:
    """Plain data of unknown type. A break would type its items, so this is for `fullgraph` only."""
    return cx.is_patient and numeric.is_opaque(iterable) and items.is_inert(iterable)


def require_iterable(cx: Context, *iterables: Variable) -> None:
    for iterable in iterables:
        if not can_iterate(cx, iterable) and not _is_iterated_at_run_time(cx, cx.resolve(iterable)):
            raise GraphBreak(f"iteration over a {cx.class_of(iterable).__name__} is not traced")


def all_items(cx: Context, iterable: Variable) -> Sequence[Variable] | None:
    """As `known_items`, but also for a short range or array, guarding its length."""
    iterable = cx.resolve(iterable)
    found = items.known_items(cx, iterable)
    if found is None and (isinstance(iterable, Range) or numeric.is_array(iterable)):
        length = sizes.hint(cx.size_of(count := length_of(cx, iterable)))
        if length is not None and length <= given.LONG:
            if cx.inputs.shapes.has_varied(cx.size_of(count)) and given.may_open_short_lists(cx):
                return None
            return [_item_at(cx, iterable, Const(k)) for k in range(cx.constant(count))]
    return found


@models(intrinsics.unpack)
def _unpack(cx: Context, iterable: Variable, before: Variable, after: Variable) -> Outcome:
    iterable, head, tail = cx.resolve(iterable), cx.constant(before), cx.constant(after)
    if tail is None and numeric.is_array(iterable):
        if not cx.decide(compare(cx, operator.eq, length_of(cx, iterable), before)):
            raise LeaveToRaise
        return Tuple(tuple(_item_at(cx, iterable, Const(k)) for k in range(head)))
    if open_lists.is_open(cx, iterable) and cx.class_of(iterable) is list:
        return inline_ours(cx, polyfills.unpack_list, iterable, before, after)
    if tail is None and (numeric.is_opaque(iterable) or open_lists.is_open(cx, iterable)):
        return numeric.library_call(
            cx, intrinsics.unpack, (iterable, before, after), {}, (INERT,) * head
        )
    found = all_items(cx, iterable)
    if found is None:
        require_iterable(cx, iterable)
        return inline_ours(cx, polyfills.unpack_iterable, iterable, before, after)
    if len(found) < head + (tail or 0) or (tail is None and len(found) > head):
        raise LeaveToRaise
    if tail is None:
        return Tuple(tuple(found))
    end = len(found) - tail
    return Tuple((*found[:head], items.new_list(cx, found[head:end]), *found[end:]))
