"""Builtins that call back into the user's code, written in Python for the tracer to inline.

They are real functions too: after a graph break the interpreter finishes them.
"""

from __future__ import annotations

import collections
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from framefuse.tracer.code.intrinsics import NOTHING, merge_keywords, unpack

CLOSE_RETURNS = sys.version_info >= (3, 13)
COMPENSATES = sum([1e100, 1.0, -1e100]) == 1.0

# Attributes


def attribute_or(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def has_attribute(owner: Any, name: str) -> bool:
    return attribute_or(owner, name, NOTHING) is not NOTHING


def attribute_with_fallback(getter: Any, fallback: Any, owner: Any, name: str) -> Any:
    try:
        return getter(owner, name)
    except AttributeError:
        pass
    return fallback(owner, name)


# Operators


def first_implemented(candidates: Any, function: Any, a: Any, b: Any) -> Any:
    for method, owner, other in candidates:
        result = method(owner, other)
        if result is not NotImplemented:
            return result
    return unsupported_operands(function, a, b)


def unsupported_operands(function: Any, a: Any, b: Any) -> Any:
    """Raises the interpreter's own TypeError, from stand-ins with the operands' names."""
    return function(*(type(type(operand).__name__, (), {})() for operand in (a, b)))


def not_equal(a: Any, b: Any) -> Any:
    result = getattr(type(a), "__eq__")(a, b)  # noqa: B009
    return result if result is NotImplemented else not result


def truth_by_method(method: Any, operand: Any) -> bool:
    result = method(operand)
    if type(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
    return result


def length_by_method(method: Any, container: Any) -> int:
    length = operator.index(method(container))
    if length < 0:
        raise ValueError("__len__() should return >= 0")
    return length


def is_not_empty(container: Any) -> bool:
    return len(container) != 0


def is_false(operand: Any) -> bool:
    return not operand


def contains_by_method(container: Any, item: Any) -> bool:
    return bool(type(container).__contains__(container, item))


def same_item(a: Any, b: Any) -> bool:
    """How containers compare their items."""
    return a is b or bool(a == b)


def are_equal(a: Any, b: Any) -> bool:
    return bool(a == b)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    for item in items:
        if same_item(item, wanted):
            return True
    return False


def index_of(items: Any, wanted: Any) -> int:
    for index, item in enumerate(items):
        if same_item(item, wanted):
            return index
    return type(items)().index(wanted)  # raises


def count_of(items: Any, wanted: Any) -> int:
    return sum([same_item(item, wanted) for item in items])


def remove(items: list[Any], unwanted: Any) -> None:
    for index, item in enumerate(items):
        if same_item(item, unwanted):
            del items[index]
            return
    type(items)().remove(unwanted)  # raises


def compare_as_sets(compare: Any, a: Any, b: Any) -> Any:
    return compare(set(a), set(b))


def compare_sequences(compare: Any, a: tuple[Any, ...], b: tuple[Any, ...]) -> Any:
    for left, right in zip(a, b, strict=False):
        if not same_item(left, right):
            if compare is operator.eq or compare is operator.ne:
                return compare is operator.ne
            return compare(left, right)
    return compare(len(a), len(b))


# Objects


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if cls in type(instance).__mro__:
        initialise(type(instance).__init__, instance, *args, **kwargs)
    return instance


def initialise(method: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = method(instance, *args, **kwargs)
    if result is not None:
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def get_items(owner: Any, keys: tuple[Any, ...]) -> Any:
    return owner[keys[0]] if len(keys) == 1 else tuple([owner[key] for key in keys])


def get_attributes(owner: Any, names: tuple[str, ...]) -> Any:
    found = [reduce(getattr, name.split("."), owner) for name in names]
    return found[0] if len(names) == 1 else tuple(found)


def call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def convert_by_method(cls: Any, method: Any, /, *args: Any) -> Any:
    result = method(*args)
    if not isinstance(result, cls):
        raise TypeError(f"{method.__name__} returned non-{cls.__name__}")
    return cls(result) if cls in (int, float) else result


def escaped(subject: Any) -> str:
    return repr(subject).encode("ascii", "backslashreplace").decode()


def exception_text(error: BaseException) -> str:
    shown = f"({error.args[0]!r})" if len(error.args) == 1 else repr(error.args)
    return type(error).__name__ + shown


def key_error_text(error: KeyError) -> str:
    return repr(error.args[0]) if len(error.args) == 1 else BaseException.__str__(error)


def by_index_method(function: Any, owner: Any, key: Any, *value: Any) -> Any:
    return function(owner, operator.index(key), *value)


def by_plain_int(
    function: Any, array: Any, before: Any, number: Any, after: Any, *value: Any
) -> Any:
    position = operator.index(number)
    return function(array, (*before, position, *after), *value)


# Containers


def with_items(function: Any, iterable: Any, before: Any, after: Any, kwargs: Any) -> Any:
    """Call a builtin that takes all of an iterable, once its items are in a list."""
    return function(*before, [item for item in iterable], *after, **kwargs)  # noqa: C416


def extend(add: Any, container: Any, iterable: Iterable[Any]) -> None:
    for item in iterable:
        add(container, item)


def filled_deque(iterable: Iterable[Any], maxlen: int | None) -> Any:
    items: Any = collections.deque((), maxlen)
    items.extend(iterable)
    return items


def filled_set(iterable: Iterable[Any]) -> set[Any]:
    return {item for item in iterable}  # noqa: C416


def unpack_list(items: list[Any], before: int, after: int | None) -> tuple[Any, ...]:
    """For a list whose length is known only at run time."""
    end = len(items) - (after or 0)
    if end < before or (after is None and end > before):
        return raising(unpack, items, before, after)
    head = [items[k] for k in tuple(range(before))]
    if after is None:
        return tuple(head)
    return (*head, items[before:end], *[items[k - after] for k in tuple(range(after))])


def raising(function: Any, /, *args: Any) -> Any:
    """A call that is certain to raise, and is left to the interpreter."""
    return function(*args)


def extend_in_place(base: Any, items: Any, more: Iterable[Any]) -> Any:
    base.extend(items, more)
    return items


def repeat_in_place(items: list[Any], times: int) -> list[Any]:
    items[:] = items * times
    return items


def unpack_iterable(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    items = []
    for item in iterable:
        items.append(item)
        if after is None and len(items) > before:
            break
    return unpack(items, before, after)


def is_read_directly(mapping: Any) -> bool:
    return isinstance(mapping, dict) and type(mapping).__iter__ is dict.__iter__


def update(setter: Any, mapping: Any, other: Any = (), /, **named: Any) -> None:
    if is_read_directly(other):
        for key, value in dict.items(other):
            setter(mapping, key, value)
    elif hasattr(other, "keys"):
        for key in list(other.keys()):
            setter(mapping, key, other[key])
    else:
        update_from_pairs(setter, mapping, other)
    for key, value in named.items():
        setter(mapping, key, value)


def update_from_pairs(setter: Any, mapping: Any, pairs: Iterable[Any]) -> None:
    for key, value in pairs:
        setter(mapping, key, value)


def merge_mapping(keywords: dict[str, Any], mapping: Any) -> None:
    merge_keywords(keywords, dict(mapping))


def update_in_place(mapping: Any, other: Any) -> Any:
    mapping.update(other)
    return mapping


def from_keys(keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
    return {key: value for key in keys}  # noqa: C420


def make_default(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


# Reductions


def total(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    """From Python 3.12, a run of Python floats is added with Neumaier's correction."""
    if isinstance(start, str | bytes):
        return sum((), start)  # type: ignore[call-overload]  # raises
    correction: Any = 0.0 if COMPENSATES and type(start) in (int, float) else None
    for item in iterable:
        if correction is not None and type(start) is float and type(item) is float:
            exact = start + item
            large, small = (start, item) if abs(start) >= abs(item) else (item, start)
            correction += (large - exact) + small
            start = exact
            continue
        if correction is not None and type(item) not in (int, bool, float):
            start, correction = _corrected(start, correction), None
        start = start + item
    return start if correction is None else _corrected(start, correction)


def _corrected(so_far: Any, correction: float) -> Any:
    if type(so_far) is float and correction and math.isfinite(correction):
        return so_far + correction
    return so_far


def product(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def any_of(iterable: Iterable[Any]) -> bool:
    for item in iterable:
        if item:
            return True
    return False


def all_of(iterable: Iterable[Any]) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


def extreme(builtin: Any, iterable: Any, *, key: Any = None, default: Any = NOTHING) -> Any:
    iterator = iter(iterable)
    for best in iterator:  # noqa: B007
        break
    else:
        return builtin(()) if default is NOTHING else default
    if key is None:
        for item in iterator:
            best = builtin(best, item)
        return best
    best_key = key(best)
    for item in iterator:
        item_key = key(item)
        if item_key < best_key if builtin is min else item_key > best_key:
            best, best_key = item, item_key
    return best


def extreme_of_two(builtin: Any, a: Any, b: Any) -> Any:
    return b if (b < a if builtin is min else b > a) else a


def reduce(function: Any, iterable: Iterable[Any], initial: Any = NOTHING, /) -> Any:
    iterator = iter(iterable)
    value = initial
    if initial is NOTHING:
        for value in iterator:  # noqa: B007
            break
        else:
            raise TypeError("reduce() of empty iterable with no initial value")
    for item in iterator:
        value = function(value, item)
    return value


# Iterators


def next_or(method: Callable[[Any], Any], iterator: Any, default: Any) -> Any:
    try:
        return method(iterator)
    except StopIteration:
        return default


def close(generator: Any) -> Any:
    try:
        generator.throw(GeneratorExit())
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if CLOSE_RETURNS else None
    raise RuntimeError("generator ignored GeneratorExit")


def enumerate_iterator(iterable: Any, start: int) -> Any:
    return enumerate(iter(iterable), start)


def backwards(sequence: Any) -> Iterator[Any]:
    return _down_from(sequence, len(sequence) - 1)


def _down_from(sequence: Any, last: int) -> Iterator[Any]:
    for index in range(last, -1, -1):
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item


def by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1
