"""The lazy iterators of `builtins` and `itertools`, as generators for the tracer to inline.

Each takes its iterators ready made, as the builtin does when it is called.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from framefuse.tracer.code.intrinsics import NOTHING
from framefuse.tracer.models.polyfills import same_item

Items = Iterator[Any]


def _enumerate(iterator: Items, start: int = 0) -> Items:
    for item in iterator:
        yield start, item
        start += 1


def _zip(*iterators: Items, strict: bool = False) -> Items:
    while iterators:
        row: list[Any] = []
        for iterator in iterators:
            item = next(iterator, NOTHING)
            if item is NOTHING:
                if strict:
                    _check_lengths(iterators, len(row))
                return
            row.append(item)
        yield tuple(row)


def _check_lengths(iterators: tuple[Items, ...], ended: int) -> None:
    if ended:
        others = " 1" if ended == 1 else f"s 1-{ended}"
        raise ValueError(f"zip() argument {ended + 1} is shorter than argument{others}")
    for index, iterator in enumerate(iterators):
        if index and next(iterator, NOTHING) is not NOTHING:
            others = " 1" if index == 1 else f"s 1-{index}"
            raise ValueError(f"zip() argument {index + 1} is longer than argument{others}")


def _map(function: Any, first: Items, *others: Items) -> Items:
    for row in zip(first, *others, strict=False):
        yield function(*row)


def _starmap(function: Any, iterator: Items) -> Items:
    for row in iterator:
        yield function(*row)


def _filter(function: Any, iterator: Items) -> Items:
    for item in iterator:
        if item if function is None else function(item):
            yield item


def _filterfalse(function: Any, iterator: Items) -> Items:
    for item in iterator:
        if not (item if function is None else function(item)):
            yield item


def _takewhile(function: Any, iterator: Items) -> Items:
    for item in iterator:
        if not function(item):
            return
        yield item


def _dropwhile(function: Any, iterator: Items) -> Items:
    dropping = True
    for item in iterator:
        dropping = dropping and function(item)
        if not dropping:
            yield item


def _compress(data: Items, selectors: Items) -> Items:
    for item, selected in zip(data, selectors, strict=False):
        if selected:
            yield item


def _count(start: Any = 0, step: Any = 1) -> Items:
    while True:
        yield start
        start = start + step


def _repeat(item: Any, times: Any = NOTHING) -> Items:
    while times is NOTHING:
        yield item
    for _ in range(times):
        yield item


def _cycle(iterator: Items) -> Items:
    saved = []
    for item in iterator:
        saved.append(item)
        yield item
    while saved:
        for item in saved:
            yield item


def _chain(*iterables: Any) -> Items:
    return _chain_from(iter(iterables))


def _chain_from(iterables: Items) -> Items:
    for iterable in iterables:
        for item in iterable:  # noqa: UP028
            yield item


def _islice(iterator: Items, *bounds: Any) -> Items:
    window = slice(*bounds)
    wanted, position = window.start or 0, 0
    while window.stop is None or position < window.stop or position < (window.start or 0):
        item = next(iterator, NOTHING)
        if item is NOTHING:
            return
        if position == wanted:
            yield item
            wanted += window.step or 1
        position += 1


def _accumulate(iterator: Items, func: Any = None, *, initial: Any = None) -> Items:
    total = next(iterator, NOTHING) if initial is None else initial
    if total is not NOTHING:
        yield total
        for item in iterator:
            total = (func or operator.add)(total, item)
            yield total


def _pairwise(iterator: Items) -> Items:
    previous = next(iterator, NOTHING)
    if previous is not NOTHING:
        for item in iterator:
            yield previous, item
            previous = item


def _zip_longest(*iterators: Items, fillvalue: Any = None) -> Items:
    running = [True for _ in iterators]
    while iterators:
        row = []
        for index, iterator in enumerate(iterators):
            item = next(iterator, NOTHING) if running[index] else NOTHING
            running[index] = item is not NOTHING
            if not any(running):
                return
            row.append(item if running[index] else fillvalue)
        yield tuple(row)


def _groupby(iterator: Items, key: Any = None) -> Items:
    shared = _Grouping(iterator, key)
    target: Any = NOTHING
    while True:
        shared.group += 1
        while shared.key is NOTHING or (target is not NOTHING and same_item(target, shared.key)):
            if not shared.step():
                return
        target = shared.key
        yield target, _group(shared, shared.group, target)


class _Grouping:
    """What a `groupby` shares with its groups: the item in hand, and which group is current."""

    def __init__(self, iterator: Items, key_of: Any) -> None:
        self.iterator, self.key_of, self.group = iterator, key_of, 0
        self.item = self.key = NOTHING

    def step(self) -> bool:
        item = next(self.iterator, NOTHING)
        if item is not NOTHING:
            self.item, self.key = item, item if self.key_of is None else self.key_of(item)
        return item is not NOTHING


def _group(shared: _Grouping, group: int, target: Any) -> Items:
    while shared.group == group and (shared.item is not NOTHING or shared.step()):
        if not same_item(target, shared.key):
            return
        item, shared.item, shared.key = shared.item, NOTHING, NOTHING
        yield item


def _batched(iterator: Items, n: int, *, strict: bool = False) -> Items:
    if n < 1:
        raise ValueError("n must be at least one")
    while batch := tuple(itertools.islice(iterator, n)):
        if strict and len(batch) < n:
            raise ValueError("batched(): incomplete batch")
        yield batch


def _tee(iterator: Items, n: int = 2) -> Any:
    seen: list[Any] = []
    return tuple([_branch(iterator, seen) for _ in range(n)])


def _branch(iterator: Items, seen: list[Any]) -> Items:
    position = 0
    while True:
        if position == len(seen):
            if (item := next(iterator, NOTHING)) is NOTHING:
                return
            seen.append(item)
        position += 1
        yield seen[position - 1]


def until(function: Any, sentinel: Any) -> Items:
    while (item := attempt(function)) is not NOTHING and not same_item(sentinel, item):
        yield item


def attempt(function: Any) -> Any:
    try:
        return function()
    except StopIteration:
        return NOTHING


# For each builtin: its generator, and which of its positional arguments are iterables.
GENERATORS: dict[Any, tuple[Callable[..., Items], slice]] = {
    enumerate: (_enumerate, slice(1)),
    zip: (_zip, slice(None)),
    map: (_map, slice(1, None)),
    filter: (_filter, slice(1, 2)),
    itertools.accumulate: (_accumulate, slice(1)),
    itertools.chain: (_chain, slice(0)),
    itertools.chain.from_iterable: (_chain_from, slice(1)),
    itertools.compress: (_compress, slice(2)),
    itertools.count: (_count, slice(0)),
    itertools.cycle: (_cycle, slice(1)),
    itertools.dropwhile: (_dropwhile, slice(1, 2)),
    itertools.filterfalse: (_filterfalse, slice(1, 2)),
    itertools.groupby: (_groupby, slice(1)),
    itertools.islice: (_islice, slice(1)),
    itertools.pairwise: (_pairwise, slice(1)),
    itertools.repeat: (_repeat, slice(0)),
    itertools.starmap: (_starmap, slice(1, 2)),
    itertools.takewhile: (_takewhile, slice(1, 2)),
    itertools.tee: (_tee, slice(1)),
    itertools.zip_longest: (_zip_longest, slice(None)),
}
if hasattr(itertools, "batched"):
    GENERATORS[itertools.batched] = (_batched, slice(1))


def start(generator: Any, iterables: slice, /, *args: Any, **kwargs: Any) -> Items:
    ready = list(args)
    ready[iterables] = [iter(iterable) for iterable in args[iterables]]
    return generator(*ready, **kwargs)


def from_rows(rows: tuple[Any, ...]) -> Items:
    for row in rows:  # noqa: UP028
        yield row


def entries_backwards(mapping: Any, with_keys: bool) -> Items:
    for key in reversed(mapping.keys()):
        value = dict.__getitem__(mapping, key)
        yield (key, value) if with_keys else value


def pairs_of(items: range) -> Items:
    for first in range(len(items)):
        for second in range(first + 1, len(items)):
            yield items.start + first * items.step, items.start + second * items.step


def elements(array: Any) -> Items:
    for index in np.ndindex(array.shape):
        yield array[index]


def with_indices(array: Any) -> Items:
    for index in np.ndindex(array.shape):
        yield index, array[index]
