"""Which sizes and ints from outside are symbols, and the guards that keep symbols honest."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import attrs

from framefuse.graph import sizes
from framefuse.graph.sizes import Condition, Expr, Size, Symbol
from framefuse.graph.types import contiguous_strides
from framefuse.runtime import logs
from framefuse.runtime.guards import Guard, Predicate, SizeHolds
from framefuse.runtime.sources import Applied, Dimension, Source, Stride


@attrs.define
class History:
    """What earlier traces of one site saw. A number becomes a symbol once it has changed."""

    _first: dict[Source, Hashable] = attrs.Factory(dict)
    _changed: set[Source] = attrs.Factory(set)
    lengths: dict[Source, int] = attrs.Factory(dict)  # of containers, when first read in full

    def is_changing(self, source: Source) -> bool:
        return source in self._changed

    def has_changed(self, source: Source, value: Hashable) -> bool:
        first = self._first.setdefault(source, value)
        if first != value and source not in self._changed:
            told = "%s was %.40r, is now %.40r: it becomes a symbol"
            logs.log("dynamic", told, source, first, value)
            self._changed.add(source)
        return source in self._changed


def _fits_64_bits(leaf: Size) -> bool:
    return not isinstance(leaf, int) or -(2**63) <= leaf < 2**63


def _ends_in_channels(lengths: Sequence[int]) -> bool:
    """As xyz or RGBA do. Such an axis seldom changes, and kernels gain much by unrolling it."""
    return lengths[-1] <= 4 and math.prod(lengths[:-1]) >= 256


def _computed(size: Size, sources: dict[Symbol, Source]) -> Source:
    symbols = list(sizes.symbols(size))

    def compute(*values: int) -> Size:
        return sizes.substitute(size, dict(zip(symbols, values, strict=True)))

    label = sizes.render(size, lambda symbol: str(sources[symbol]))
    return Applied(compute, *map(sources.__getitem__, symbols), label=label)


class Shapes:
    """dynamic: whether lengths and ints are symbols at once, never, or (None) on a change."""

    def __init__(
        self, history: History, dynamic: bool | None, add_guard: Callable[[Guard], None]
    ) -> None:
        self._history, self._dynamic, self._add_guard = history, dynamic, add_guard
        self._sources: dict[Symbol, Source] = {}
        self._lengths: dict[int, Symbol] = {}

    def varies(self, source: Source, value: int) -> bool:
        changed = self._history.has_changed(source, value)
        return changed if self._dynamic is None else self._dynamic

    def has_changed(self, array: Source, lengths: Sequence[int]) -> bool:
        seen = [self._history.has_changed(Dimension(array, k), n) for k, n in enumerate(lengths)]
        return any(seen)

    def has_varied(self, size: Size) -> bool:
        """Whether fixing it would be likely to cost a recompile for each call."""
        sources = (self._sources.get(symbol) for symbol in sizes.symbols(size))
        return any(source and self._history.is_changing(source) for source in sources)

    def note_length(self, container: Source, length: int) -> None:
        self._history.lengths.setdefault(container, length)

    def length_varies(self, container: Any, length: int) -> bool:
        return self._history.lengths.get(container, length) != length and self._dynamic is not False

    def text_varies(self, source: Source, text: str | bytes) -> bool:
        return self._history.has_changed(source, text) and self._dynamic is not False

    def symbol(self, source: Source, value: int, lower: int | None = None) -> Symbol:
        symbol = Symbol(hint=value, lower=lower)
        self._sources[symbol] = source
        return symbol

    def guard(self, condition: Condition) -> None:
        self._guard(condition, {})

    def _guard(self, condition: Condition, extra: dict[Symbol, Source]) -> None:
        sources = self._sources | extra if extra else self._sources

        def leaf(item: Any) -> Any:
            return sources[item] if isinstance(item, Symbol) else item

        expression = sizes.fold(condition.size, leaf, lambda function, a, b: (function, a, b))
        constant = condition.size.constant if isinstance(condition.size, Expr) else 0
        left = sizes.render(condition.size - constant, lambda symbol: str(sources[symbol]))
        text = f"{left} {condition.relation} {-constant}"
        if sizes.fold(condition.size, _fits_64_bits, lambda _, a, b: a and b):
            self._add_guard(SizeHolds(expression, f"{condition.relation}0", text))
            return

        def holds(size: int) -> bool | None:
            return Condition(size, condition.relation).truth()

        self._add_guard(Predicate(holds, [_computed(condition.size, sources)], text))

    def source_of(self, size: Size) -> Source:
        """For a size that follows from the inputs."""
        return self._sources[size] if isinstance(size, Symbol) else _computed(size, self._sources)

    def _guard_equal(self, source: Source, size: Size) -> None:
        found = Symbol()
        self._guard(sizes.equal(found, size), {found: source})

    def shape(self, array: Source, lengths: Sequence[int], marked: Collection[int]) -> list[Size]:
        """Lengths of 0 and 1 stay constant, since they change what operations mean.

        Symbolic lengths that are equal now share a symbol, so that their loops can fuse.
        """
        shape: list[Size] = []
        for axis, length in enumerate(lengths):
            source = Dimension(array, axis)
            varies = self.varies(source, length)
            if varies and axis == len(lengths) - 1 and _ends_in_channels(lengths):
                varies = self._history.has_changed(source, length)
            if not (varies or axis in marked) or length < 2:
                shape.append(length)
            elif length in self._lengths:
                self._guard_equal(source, self._lengths[length])
                shape.append(self._lengths[length])
            else:
                symbol = self._lengths[length] = self.symbol(source, length)
                self.guard(sizes.at_most(2, symbol))
                symbol.lower = 2
                shape.append(symbol)
        return shape

    def strides(self, array: Source, shape: Sequence[Size], steps: Sequence[int]) -> list[Size]:
        """In terms of the shape where the array is dense; otherwise as they are, or as symbols."""
        strides: list[Size] = list(contiguous_strides(shape))
        if 0 in shape:
            return strides
        dense: Size = 1
        for axis in sorted(range(len(shape)), key=lambda axis: (abs(steps[axis]), -axis)):
            source, step = Stride(array, axis), steps[axis]
            changed = self._history.has_changed(source, step) and self._dynamic is not False
            if shape[axis] == 1:
                strides[axis] = dense
                continue
            if step == sizes.hint(dense):
                strides[axis] = dense
                if isinstance(dense, Expr):
                    self._guard_equal(source, dense)
            elif (step > 1 and isinstance(dense, Expr)) or (changed and abs(step) > 2):
                strides[axis] = self._stride_symbol(source, step)
            else:
                strides[axis] = step
            if step:
                dense = strides[axis] * shape[axis]
        return strides

    def _stride_symbol(self, source: Source, step: int) -> Symbol:
        """Its sign is guarded, since the layout of results follows from it."""
        symbol = self.symbol(source, step)
        self.guard(sizes.at_most(2, symbol) if step > 0 else sizes.at_most(symbol, -2))
        symbol.lower, symbol.upper = (2, None) if step > 0 else (None, -2)
        return symbol
