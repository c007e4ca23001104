"""Iterators made from others: `enumerate`, `zip`, `itertools`, and NumPy's grids of indices."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.inputs import LONGEST_CONTAINER
from framefuse.tracer.models import classes, items, lazy, numeric, open_lists, polyfills, texts
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.iteration import (
    ONE,
    ZERO,
    all_items,
    as_index,
    compare,
    is_cursor,
    iterate,
    length_of,
    remaining,
    require_iterable,
)
from framefuse.tracer.models.registry import Outcome, models, models_each
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import (
    FALSE,
    NONE,
    Const,
    Field,
    Grid,
    Object,
    Range,
    Tuple,
    Variable,
    is_absent,
)

_MOST_COUNTED = 2**62
_COMBINATORIC = (
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
    itertools.product,
)


def _as_cursors(cx: Context, iterables: Sequence[Variable]) -> list[Variable] | None:
    """New cursors of their own, if every iterable is a plain sequence or a cursor of that sort."""
    found = []
    for iterable in iterables:
        if texts.read(cx, iterable) is None:
            iterable = cx.resolve(iterable)
            is_plain = isinstance(iterable, Range) or numeric.is_array(iterable)
            is_plain = is_plain or (open_lists.is_open(cx, iterable) and iterable.cls is list)  # type: ignore[attr-defined]
            if not is_plain and items.known_items(cx, iterable) is None:
                return None
        found.append(iterate(cx, iterable))
    return found  # type: ignore[return-value]


@models_each(*lazy.GENERATORS)
def _lazy(cx: Context, builtin: Any, /, *args: Variable, **kwargs: Variable) -> Outcome:
    generator, iterables = lazy.GENERATORS[builtin]
    require_iterable(cx, *args[iterables])
    for bound in args[1:] if builtin is itertools.islice else ():
        least = ONE if len(args) == 4 and bound is args[3] else ZERO
        if cx.excluding(bound, NONE) is not None:
            if cx.decide(compare(cx, operator.lt, as_index(cx, bound), least)):
                raise LeaveToRaise
    if (why := cx.opaque.get(program_of(generator.__code__))) is not None:
        raise GraphBreak(f"{builtin.__name__} cannot be inlined, since {why}")
    return inline_ours(cx, lazy.start, generator, cx.wrap(iterables), *args, **kwargs)


def _makes_its_iterator(cx: Context, iterable: Variable) -> bool:
    """Whether it is a container of the user's, whose iterator may well be a cursor."""
    iterable = texts.read(cx, iterable) or cx.resolve(iterable)
    if not isinstance(iterable, Object) or not is_absent(classes.special(cx, iterable, "__next__")):
        return False
    return not isinstance(classes.special(cx, iterable, "__iter__"), Const)


@models(enumerate)
def _enumerate(cx: Context, iterable: Variable, start: Variable = ZERO) -> Outcome:
    first = as_index(cx, start)
    for relation, bound in ((operator.lt, _MOST_COUNTED), (operator.gt, -_MOST_COUNTED)):
        if not cx.decide(compare(cx, relation, first, Const(bound)), nested=False):
            raise LeaveToRaise  # not an error, but its count may outgrow 64 bits
    if _makes_its_iterator(cx, iterable):
        return inline_ours(cx, polyfills.enumerate_iterator, iterable, first)
    is_iterator = texts.read(cx, iterable) is None and is_cursor(cx, cx.resolve(iterable))
    inner = [iterable] if is_iterator else _as_cursors(cx, [iterable])
    if inner is None:
        return _lazy(cx, enumerate, iterable, first)
    return cx.new(enumerate, {Field.SEQUENCE: inner[0], Field.POSITION: first})


@models(zip)
def _zip(cx: Context, *iterables: Variable, strict: Variable = FALSE) -> Outcome:
    inner = _as_cursors(cx, iterables) if iterables else None
    if inner is None:
        return _lazy(cx, zip, *iterables, strict=strict)
    made = cx.new(zip, {Field.ARGUMENTS: Tuple((Const(bool(cx.constant(strict))), *inner))})
    remaining(cx, made)  # lengths that a strict zip rejects leave the graph here, not in the loop
    return made


@models_each(*_COMBINATORIC)
def _combine(cx: Context, builtin: Any, /, *args: Variable, **kwargs: Variable) -> Outcome:
    if builtin is itertools.product and kwargs.keys() <= {"repeat"} and args:
        axes, repeat = [*map(cx.resolve, args)], cx.constant(kwargs.get("repeat", ONE))
        if all(isinstance(axis, Range) for axis in axes) and type(repeat) is int and repeat > 0:
            if not kwargs or not all(_is_short(cx, axis) for axis in axes):  # type: ignore[arg-type]
                return _over_grid(cx, builtin, axes * repeat)
    if builtin is itertools.combinations and len(args) == 2 and cx.constant(args[1]) == 2:
        if isinstance(pool := cx.resolve(args[0]), Range) and not _is_short(cx, pool):
            if program_of(lazy.pairs_of.__code__) not in cx.opaque:
                return inline_ours(cx, lazy.pairs_of, pool)
    pooled = len(args) if builtin is itertools.product else 1
    pools = [all_items(cx, iterable) for iterable in args[:pooled]]
    if None in pools:
        raise GraphBreak(f"{builtin.__name__} is given an iterator, or a very long sequence")
    named = {name: cx.constant(argument) for name, argument in kwargs.items()}
    try:
        rows = builtin(*pools, *map(cx.constant, args[pooled:]), **named)
    except (TypeError, ValueError):
        raise LeaveToRaise from None
    first = list(itertools.islice(rows, LONGEST_CONTAINER + 1))
    if len(first) > LONGEST_CONTAINER:
        raise GraphBreak(f"{builtin.__name__} gives too many items to unroll", "use nested loops")
    return inline_ours(cx, lazy.from_rows, Tuple(tuple(map(Tuple, first))))


def _is_short(cx: Context, pool: Range) -> bool:
    return cx.is_static(pool) and len(cx.constant(pool)) <= 6


def _over_grid(cx: Context, cls: type, axes: Sequence[Variable]) -> Object:
    grid = Grid(tuple(axes))
    fields: dict[Any, Variable] = {Field.SEQUENCE: grid, Field.LENGTH: length_of(cx, grid)}
    return cx.new(cls, {**fields, Field.POSITION: ZERO})


@models(np.ndindex)
def _indices(cx: Context, *shape: Variable) -> Variable:
    if len(shape) == 1 and isinstance(cx.resolve(shape[0]), Tuple):
        shape = items.sequence_items(cx, shape[0])
    lengths = [as_index(cx, length) for length in shape]
    if any(cx.decide(compare(cx, operator.lt, length, ZERO), nested=True) for length in lengths):
        raise LeaveToRaise
    return _over_grid(cx, np.ndindex, [Range((ZERO, length, ONE)) for length in lengths])


@models(np.ndenumerate)
def _indices_and_elements(cx: Context, array: Variable) -> Outcome:
    if not numeric.is_array(cx.resolve(array)):
        raise GraphBreak("np.ndenumerate is given something other than an array")
    return inline_ours(cx, lazy.with_indices, array)
