"""Tuples, lists and deques. Most methods are run for real, on a container of variables."""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.types import BOOL, INT
from framefuse.runtime.sources import Attribute
from framefuse.tracer.code import intrinsics
from framefuse.tracer.context import Context
from framefuse.tracer.dialects import NUMPY
from framefuse.tracer.inputs import LONGEST_CONTAINER
from framefuse.tracer.models import (
    given,
    item_types,
    items,
    iteration,
    numeric,
    open_lists,
    polyfills,
    shared_lists,
    tables,
)
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.operators import identical
from framefuse.tracer.models.registry import Outcome, methods, models, models_each
from framefuse.tracer.recipes import container_base
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    FALSE,
    NONE,
    TRUE,
    Const,
    Data,
    Field,
    Nested,
    Object,
    Slice,
    Suffix,
    Tuple,
    Variable,
)

deque = collections.deque
_MOST_ALTERNATIVES = 8  # an index from the data into this many items is a branch for each
_ALL, _MUTABLE = (tuple, list, deque), (list, deque)
# How each argument of a method is passed: k a constant, v a variable, s a sequence of variables.
_CHANGING = {
    "append": "v",
    "appendleft": "v",
    "insert": "kv",
    "pop": "k",
    "popleft": "",
    "clear": "",
    "reverse": "",
    "rotate": "k",
    "extend": "s",
    "extendleft": "s",
    "__setitem__": "kv",
    "__delitem__": "k",
}


@models(intrinsics.build_tuple)
def _build_tuple(cx: Context, *parts: Variable) -> Variable:
    return Tuple(parts)


@models(intrinsics.build_list)
def _build_list(cx: Context, *parts: Variable) -> Variable:
    return items.new_list(cx, parts)


@models(slice)
def _slice(cx: Context, *parts: Variable) -> Variable:
    if not 1 <= len(parts) <= 3:
        raise LeaveToRaise
    return Slice((NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3])


def collect_first(
    cx: Context, function: Any, args: Sequence[Variable], position: int, kwargs: Any = None
) -> Outcome:
    """Make the call again once the iterable among its arguments has been run into a list."""
    iteration.require_iterable(cx, args[position])
    if cx.class_of(args[position]) is list:  # there is nothing more to collect
        items.sequence_items(cx, args[position])
    before, after = Tuple(tuple(args[:position])), Tuple(tuple(args[position + 1 :]))
    named = tables.new_dict(cx, kwargs or {})
    return inline_ours(cx, polyfills.with_items, function, args[position], before, after, named)


@models_each(tuple, list)
def _convert(cx: Context, cls: type, iterable: Variable = Tuple(())) -> Outcome:
    iterable = cx.resolve(iterable)
    if cls is tuple and isinstance(iterable, Tuple) and iterable.form is None:
        return iterable
    if cls is list and (made := open_lists.copied(cx, iterable)):
        return made
    if open_lists.is_open(cx, iterable) or numeric.is_opaque(iterable):
        return numeric.library_call(cx, cls, [iterable], {})
    found = iteration.all_items(cx, iterable)
    if found is None:
        return collect_first(cx, cls, [iterable], 0)
    return Tuple(tuple(found)) if cls is tuple else items.new_list(cx, found)


@models(np.ndarray.tolist)
def _array_to_list(cx: Context, array: Variable) -> Variable:
    array = cx.resolve(array)
    made = open_lists.from_array(cx, array) if numeric.is_array(array) else None
    return made or numeric.call(cx, NUMPY, np.ndarray.tolist, [array], {})


@models(tuple.__new__)
def _new_tuple(cx: Context, cls: Variable, iterable: Variable = Tuple(())) -> Outcome:
    subclass, found = cx.constant(cls), iteration.all_items(cx, iterable)
    if subclass.__dictoffset__ or not issubclass(subclass, tuple):
        raise GraphBreak(f"{subclass.__name__} is a tuple with attributes of its own")
    if found is None:
        return collect_first(cx, tuple.__new__, [cls, iterable], 1)
    return Tuple(tuple(found), None if subclass is tuple else cx.wrap(subclass))


@models(deque)
def _deque(cx: Context, iterable: Variable = Tuple(()), maxlen: Variable = NONE) -> Outcome:
    found = iteration.all_items(cx, iterable)
    if found is None and open_lists.is_open(cx, cx.resolve(iterable)):
        return inline_ours(cx, polyfills.filled_deque, iterable, maxlen)
    if found is None:
        return collect_first(cx, deque, [iterable, maxlen], 0)
    limit = cx.constant(maxlen)
    if limit is not None and (type(limit) is not int or limit < 0):
        raise LeaveToRaise
    made_from = Tuple((Tuple((Tuple(()), Const(limit))), tables.new_dict(cx, {})))
    kept = Tuple(tuple(deque(found, limit)))
    return cx.new(deque, {Field.ARGUMENTS: made_from, Field.ITEMS: kept})


def maximum_length(cx: Context, target: Object) -> int | None:
    if target.source is not None:
        return cx.constant(cx.inputs.read(Attribute(target.source, "maxlen")))
    return cx.constant(cx.path.heap[target][Field.ARGUMENTS].parts[0].parts[1])  # type: ignore[attr-defined]


@models(*methods(_ALL, "__len__"))
def _length(cx: Context, sequence: Variable) -> Variable:
    sequence = cx.resolve(sequence)
    if open_lists.is_open(cx, sequence):
        return open_lists.length(cx, sequence)  # type: ignore[arg-type]
    return Const(len(items.sequence_items(cx, sequence)))


@models(*methods(_ALL, "__getitem__"))
def _get_item(cx: Context, sequence: Variable, key: Variable) -> Outcome:
    sequence, key = cx.resolve(sequence), cx.resolve(key)
    stored = items.stored_items(cx, sequence) if isinstance(sequence, Object) else None
    if isinstance(stored, Suffix) and isinstance(key, Const) and type(key.value) is int:
        if -len(stored.parts) <= key.value < 0:
            return stored.parts[key.value]
    if open_lists.is_open(cx, sequence):
        return open_lists.get(cx, sequence, key)  # type: ignore[arg-type]
    if comes_from_data(cx, key):
        return _get_by_data(cx, sequence, key)
    index, found = _subscript(cx, key), items.sequence_items(cx, sequence)
    base: Any = container_base(cx.class_of(sequence)) or tuple
    try:
        picked = base(found)[index]
    except (IndexError, TypeError, ValueError) as error:
        raise cx.error(error) from None
    if type(index) is not slice:
        return picked
    return Tuple(picked) if base is tuple else items.new_list(cx, picked)


def comes_from_data(cx: Context, key: Variable) -> bool:
    """Whether an index would stay unknown even if the short loops around it were unrolled."""
    if not isinstance(key, Data) or cx.can_specialise(key.value):
        return False
    return key.value.type != INT or not cx.depends_on_short_loops_only(key.value)


def _get_by_data(cx: Context, sequence: Variable, key: Variable) -> Variable:
    if (
        isinstance(sequence, Object)
        and sequence.cls is list
        and len(sequence.example or ()) > _MOST_ALTERNATIVES
    ):
        given.open_if_table(cx, sequence)
    found, cls = items.sequence_items(cx, sequence), cx.class_of(sequence)
    index = iteration.as_index(cx, key)
    assert isinstance(index, Data)
    if cls in (list, tuple) and (item := open_lists.look_up(cx, found, cls, index)) is not None:
        return item
    if len(found) > _MOST_ALTERNATIVES:
        if cls is list:
            return open_lists.get(cx, sequence, index)  # type: ignore[arg-type]
        raise GraphBreak("a long tuple of objects is indexed by a value from the data")
    positions = range(0 if sizes.nonnegative(index.value.size) else -len(found), len(found) + 1)
    position = cx.which(index.value, positions)
    if position == len(found):
        raise LeaveToRaise
    return found[position]


def _subscript(cx: Context, key: Variable) -> Any:
    if isinstance(key, Data) and not cx.can_specialise(key.value):
        why = "a list or a tuple is indexed by a value that is known only at run time"
        raise GraphBreak(why, "use an array", needs_constant=True)
    index = cx.constant(key)
    if isinstance(key, Object):
        raise GraphBreak(f"a {key.cls.__name__} is used as an index")
    return index


@models_each(*methods(_MUTABLE, " ".join(_CHANGING)))
def _change(cx: Context, method: Any, target: Variable, /, *args: Variable) -> Outcome:
    target, base = cx.resolve(target), method.__objclass__
    if not isinstance(target, Object) or not issubclass(target.cls, base):
        raise LeaveToRaise
    if base is deque:
        cx.resize(target)
    stored = items.stored_items(cx, target)
    if target.cls in open_lists.OPENING and _is_splice_of_open_lists(cx, method, target, args):
        return open_lists.splice(cx, method, target, [*map(cx.resolve, args)])
    if isinstance(stored, Suffix) and method is list.append and len(args) == 1:
        open_lists.append(cx, target, *args)
        return NONE
    kinds = _CHANGING[method.__name__]
    if target.cls in open_lists.OPENING and "s" not in kinds and method is not list.append:
        is_by_data = kinds[:1] == "k" and any(comes_from_data(cx, cx.resolve(a)) for a in args[:1])
        if is_by_data or open_lists.is_open(cx, target):
            return open_lists.change(cx, method, target, args)
    if kinds == "kv" and args and isinstance(cx.resolve(args[0]), Slice):
        kinds = "ks"
    if len(args) > len(kinds):
        raise LeaveToRaise
    concrete: list[Any] = []
    passed: list[Variable] = []
    for position, (kind, argument) in enumerate(zip(kinds, args, strict=False)):
        if kind == "s":
            if (found := iteration.all_items(cx, argument)) is None:
                return _change_from_iterator(cx, method, target, args, position)
            concrete.append(found)
            passed.append(Tuple(tuple(found)))
        else:
            concrete.append(_subscript(cx, cx.resolve(argument)) if kind == "k" else argument)
            passed.append(cx.wrap(concrete[-1]) if kind == "k" else argument)
    if isinstance(stored, Suffix) and method is list.extend and passed:
        cx.write(target, method, *passed)
        shared_lists.store(cx, target, stored.with_parts((*stored.parts, *concrete[0])))
        return NONE
    found = items.sequence_items(cx, target)
    scratch = list(found) if base is list else deque(found, maximum_length(cx, target))
    try:
        result = method(scratch, *concrete)
    except (IndexError, TypeError, ValueError) as error:
        raise cx.error(error) from None
    cx.write(target, method, *passed)
    shared_lists.store(cx, target, Tuple(tuple(scratch)))
    return result or NONE


def _is_splice_of_open_lists(cx: Context, method: Any, target: Object, args: Any) -> bool:
    if method is list.__setitem__:
        takes_items = len(args) == 2 and isinstance(cx.resolve(args[0]), Slice)
    else:
        takes_items = len(args) == 1 and _CHANGING[method.__name__] == "s"
    if not takes_items:
        return False
    if open_lists.is_open(cx, cx.resolve(args[-1])):
        return True
    keeps_suffix = method is list.extend
    is_known = cx.class_of(args[-1]) in (list, tuple)
    return is_known and not keeps_suffix and open_lists.is_open(cx, target)


def _change_from_iterator(
    cx: Context, method: Any, target: Object, args: Sequence[Variable], position: int
) -> Outcome:
    if method is list.extend:
        iteration.require_iterable(cx, args[0])
        return inline_ours(cx, polyfills.extend, list.append, target, args[0])
    return collect_first(cx, method, (target, *args), position + 1)


@models(list.__init__)
def _initialise_list(cx: Context, target: Variable, iterable: Variable = Tuple(())) -> Outcome:
    if items.sequence_items(cx, target):
        raise GraphBreak("a list is initialised again")
    return _change(cx, list.extend, target, iterable)


@models_each(*methods(_MUTABLE, "__iadd__"))
def _extend_in_place(cx: Context, method: Any, target: Variable, more: Variable) -> Outcome:
    return inline_ours(cx, polyfills.extend_in_place, method.__objclass__, target, more)


@models(list.copy)
def _copy(cx: Context, target: Variable) -> Variable:
    made = open_lists.copied(cx, cx.resolve(target))
    return made or items.new_list(cx, items.sequence_items(cx, target))


def _are_lists_and_one_is_open(cx: Context, *operands: Variable) -> bool:
    are_lists = all(cx.class_of(each) is list for each in operands)
    return are_lists and any(open_lists.is_open(cx, cx.resolve(each)) for each in operands)


@models_each(*methods((tuple, list), "__add__ __mul__ __rmul__"))
def _join_or_repeat(cx: Context, method: Any, sequence: Variable, other: Variable) -> Variable:
    if method is list.__add__ and _are_lists_and_one_is_open(cx, sequence, other):
        return open_lists.joined(cx, cx.resolve(sequence), cx.resolve(other))  # type: ignore[arg-type]
    listed: Any = cx.resolve(sequence)
    if (
        method.__name__ != "__add__"
        and _are_lists_and_one_is_open(cx, listed)
        and cx.class_of(other) is int
    ):
        return open_lists.made_by(cx, method, listed, [other], open_lists.item_type(cx, listed))
    found = items.sequence_items(cx, sequence)
    if method.__name__ == "__add__":
        joined = found + items.sequence_items(cx, other)
    elif method.__objclass__ is list and (made := open_lists.repeated(cx, found, other)):
        return made
    elif len(found) * (times := cx.constant(other)) > LONGEST_CONTAINER:
        raise GraphBreak("a very long list is built", "use an array")
    else:
        joined = found * times
    return Tuple(joined) if method.__objclass__ is tuple else items.new_list(cx, joined)


@models_each(*methods((tuple, list), "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"))
def _compare(cx: Context, method: Any, a: Variable, b: Variable) -> Outcome:
    if not issubclass(cx.class_of(b), method.__objclass__):
        return Const(NotImplemented)
    relation = getattr(operator, method.__name__)
    if _are_lists_and_one_is_open(cx, a, b):
        kinds = [open_lists.item_type(cx, cx.resolve(each)) for each in (a, b)]  # type: ignore[arg-type]
        if all(item_types.holds_numbers(kind) or isinstance(kind, Nested) for kind in kinds):
            if relation in (operator.eq, operator.ne):  # an order may be a NumPy bool
                return cx.effect(relation, a, b, returns=BOOL)
    left, right = Tuple(items.sequence_items(cx, a)), Tuple(items.sequence_items(cx, b))
    if cx.is_static(left) and cx.is_static(right):
        return cx.fold(relation, left, right)
    if method in (list.__eq__, list.__ne__) and len(left.parts) != len(right.parts):
        return Const(method is list.__ne__)
    return inline_ours(cx, polyfills.compare_sequences, relation, left, right)


@models(polyfills.same_item)
def _same_item(cx: Context, a: Variable, b: Variable) -> Outcome:
    """Identity matters only for what may differ from itself or has its own `__eq__`."""
    a, b = cx.resolve(a), cx.resolve(b)
    are_given_floats = all(
        isinstance(item, Data)
        and item.value in cx.inputs.inputs
        and issubclass(cx.class_of(item), float)
        for item in (a, b)
    )
    has_object = any(isinstance(item, Object) or numeric.is_array(item) for item in (a, b))
    if has_object or are_given_floats or a is b:
        if cx.decide(identical(cx, a, b)):
            return TRUE
    return inline_ours(cx, polyfills.are_equal, a, b)


@models(*methods(_ALL, "__contains__"))
def _contains(cx: Context, sequence: Variable, item: Variable) -> Outcome:
    if open_lists.is_searchable(cx, sequence, item):
        return open_lists.call_method(cx, operator.contains, cx.resolve(sequence), [item], BOOL)  # type: ignore[arg-type]
    found = Tuple(items.sequence_items(cx, sequence))
    if not found.parts:
        return FALSE
    if cx.is_static(item) and cx.is_static(found):
        return cx.fold(operator.contains, found, item)
    return inline_ours(cx, polyfills.contains, found, item)


_SEARCHES = {"index": polyfills.index_of, "count": polyfills.count_of, "remove": polyfills.remove}


@models_each(*methods((tuple, list), " ".join(_SEARCHES)), deque.index, deque.remove)
def _search(cx: Context, method: Any, sequence: Variable, item: Variable) -> Outcome:
    if cx.class_of(sequence) is not method.__objclass__:
        raise GraphBreak(f"{method.__name__} is called on a subclass")
    if open_lists.is_searchable(cx, sequence, item):
        listed: Any = cx.resolve(sequence)
        if method.__name__ == "remove":
            return open_lists.change(cx, method, listed, [item])
        return open_lists.call_method(cx, method, listed, [item], INT)
    if not items.sequence_items(cx, sequence) and method.__name__ != "count":
        raise LeaveToRaise
    return inline_ours(cx, _SEARCHES[method.__name__], sequence, item)
