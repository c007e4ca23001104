"""Sorting a list. Python's own sort decides the order, whatever the keys."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from framefuse.graph.types import INT, ScalarType
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.python.sorting import sorted_numbers
from framefuse.tracer.models import item_types, items, iteration, numeric, open_lists
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import Outcome, models, models_each
from framefuse.tracer.signals import GraphBreak, LeaveToRaise, Restart
from framefuse.tracer.variables import NONE, Const, Nested, Tuple, Variable

_MOST_COMPARED = 16  # objects whose own comparisons are traced
_MOST_FORKS = 32  # of those comparisons; each order that the data allows is a path


@models(list.sort)
def _sort_in_place(cx: Context, target: Variable, **options: Variable) -> Outcome:
    if open_lists.is_open(cx, listed := cx.resolve(target)):
        is_plain = not item_types.holds_objects(open_lists.item_type(cx, listed))  # type: ignore[arg-type]
    else:
        is_plain = all(
            items.is_inert(cx.resolve(each)) for each in items.sequence_items(cx, target)
        )
    is_unseen = is_plain and "key" not in options
    return inline_ours(cx, sort_in_place if is_unseen else sort_out_of_sight, target, **options)


@models(sorted)
def _sorted(cx: Context, iterable: Variable, **options: Variable) -> Outcome:
    if numeric.is_opaque(cx.resolve(iterable)):
        return numeric.library_call(cx, sorted, [iterable], options)
    iteration.require_iterable(cx, iterable)
    return inline_ours(cx, sort, iterable, **options)


@models_each(heapq.nsmallest, heapq.nlargest)
def _extremes(cx: Context, which: Any, n: Variable, iterable: Variable, key: Any = NONE) -> Outcome:
    return inline_ours(cx, first_sorted, n, iterable, key, which is heapq.nlargest)


@models(functools.cmp_to_key)
def _key_from_comparison(cx: Context, mycmp: Variable) -> Outcome:
    return inline_ours(cx, comparison_key, mycmp)


# Inlined, as those of `polyfills` are.


def sort_in_place(listed: list[Any], *, reverse: bool = False) -> None:
    list.__setitem__(listed, slice(None), sort(list.copy(listed), reverse=reverse))


def sort_out_of_sight(listed: list[Any], *, key: Any = None, reverse: bool = False) -> None:
    """Keys and comparisons find the list empty, and must leave it so."""
    held = list.copy(listed)
    list.clear(listed)
    try:
        held = sort(held, key=key, reverse=reverse)
        if list.__len__(listed):
            raise ValueError("list modified during sort")
    finally:
        list.__setitem__(listed, slice(None), held)


def sort(iterable: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    listed = list(iterable)
    return arranged(listed, listed if key is None else [key(item) for item in listed], reverse)


def first_sorted(count: int, iterable: Iterable[Any], key: Any, reverse: bool) -> list[Any]:
    return sorted(iterable, key=key, reverse=reverse)[: max(count, 0)]


def comparison_key(compare: Any) -> Any:
    return functools.partial(ByComparison, compare)


class ByComparison:
    def __init__(self, compare: Any, obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: ByComparison) -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: ByComparison) -> Any:
        return self.compare(self.obj, other.obj) > 0


def arranged(listed: list[Any], keys: list[Any], reverse: bool) -> list[Any]:
    return picked(listed, order_of(keys, reverse))


def order_of(keys: Sequence[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def _sorted_by(listed: list[Any], keys: list[Any], reverse: bool) -> list[Any]:
    if keys is listed:
        return sorted(listed, reverse=reverse)
    return picked(listed, order_of(keys, reverse))


def picked(listed: list[Any], order: Sequence[int]) -> list[Any]:
    return [listed[position] for position in order]


def arranged_by_asking(listed: list[Any], keys: list[Any], reverse: bool) -> list[Any]:
    answers: tuple[bool, ...] = ()
    for _ in (None,) * len(keys) ** 2:
        is_done, found = rehearse(len(keys), reverse, answers)
        if is_done:
            break
        answers += (True,) if keys[found[0]] < keys[found[1]] else (False,)
    return picked(listed, found)


def rehearse(count: int, reverse: bool, answers: tuple[bool, ...]) -> tuple[bool, Any]:
    """The order, if a sort needs no more answers; or else the next pair that it compares."""
    known = iter(answers)

    def compare(left: int, right: int) -> int:
        if (is_less := next(known, None)) is None:
            raise LookupError(left, right)
        return -is_less

    try:
        return True, tuple(sorted(range(count), key=functools.cmp_to_key(compare), reverse=reverse))
    except LookupError as question:
        return False, question.args


@models(rehearse)
def _rehearse(cx: Context, *args: Variable) -> Variable:
    cx.recursions[rehearse].add(cx.forks)
    if len(cx.recursions[rehearse]) > _MOST_FORKS:
        raise Restart(cx.path.frame.program, "the order of its objects depends on the data")
    return cx.fold(rehearse, *args)


@models(arranged)
def _arranged(cx: Context, listed: Variable, keys: Variable, reverse: Variable) -> Outcome:
    if open_lists.is_open(cx, cx.resolve(listed)):
        return _arranged_at_run_time(cx, cx.resolve(listed), cx.resolve(keys), reverse)
    found, ranks = items.sequence_items(cx, listed), Tuple(items.sequence_items(cx, keys))
    backwards = cx.constant(reverse)
    if len(found) < 2:
        return items.new_list(cx, found)
    if cx.is_static(ranks):
        try:
            order = order_of(cx.constant(ranks), backwards)
        except TypeError:
            raise LeaveToRaise from None
        return items.new_list(cx, picked(list(found), order))
    kind = item_types.common_type(cx, [Tuple(found)])
    if cx.resolve(keys) is cx.resolve(listed) and isinstance(kind, ScalarType):
        numbers = numeric.operand(cx, ranks)
        return cx.wrap(sorted_numbers(cx.builder, numbers, kind, backwards))
    if all(items.is_inert(cx.resolve(rank)) or _is_list_of_data(cx, rank) for rank in ranks.parts):
        returns = [INT] * len(found)
        positions = numeric.library_call(cx, order_of, [ranks, Const(backwards)], {}, returns)
        return inline_ours(cx, picked, listed, positions)
    if len(found) > _MOST_COMPARED:
        raise GraphBreak(f"over {_MOST_COMPARED} objects are sorted by their own comparisons")
    return inline_ours(cx, arranged_by_asking, listed, keys, backwards)


def _is_list_of_data(cx: Context, rank: Variable) -> bool:
    """Lists of constants are better compared while tracing."""
    found = items.known_items(cx, rank) if cx.class_of(rank) is list else None
    if found is None or cx.is_static(Tuple(tuple(found))):
        return False
    return all(items.is_inert(cx.resolve(item)) for item in found)


def _arranged_at_run_time(cx: Context, listed: Any, keys: Any, reverse: Variable) -> Variable:
    ranks = open_lists.item_type(cx, keys)
    if item_types.holds_objects(ranks) and not isinstance(ranks, Nested):
        raise GraphBreak("a list of unknown length is sorted by objects", needs_constant=True)
    arguments = [keys, Const(cx.constant(reverse))]
    return open_lists.made_by(cx, _sorted_by, listed, arguments, open_lists.item_type(cx, listed))
