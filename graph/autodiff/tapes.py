"""Where the forward code leaves a value for the backward code, once for each pass of its loops.

A tape is an array with an axis for each loop, so that a store fuses with what computes the value.
Where the number of passes or the shape has no bound beforehand, a dict takes what does not fit.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.program import Program, trips
from framefuse.graph.autodiff.terms import DType, Emitter, Shape, Term
from framefuse.graph.ir import Node, Region, Value
from framefuse.graph.sizes import AXES, Apply, Size, Symbol
from framefuse.graph.types import BOOL, OBJECT, ScalarType, Type

_MOST_RESERVED = 1 << 24  # elements of a tape that may be left mostly unused
_FIRST_RESERVED = 1 << 19  # elements for the first passes of loops that have no bound
_FEWEST_PASSES = 8
_SMALL = 1 << 10  # elements of an array that takes less time to copy than to put in a dict

Translate = Callable[[Size], Size]  # from a size of the forward code to one of the backward code
Limits = dict[Size, int]  # for the counters of some loops, the passes that there is room for


class Recorder:
    """Adds to the forward code: `inserted[node]` is to go before that node."""

    def __init__(self, program: Program, xp: Emitter) -> None:
        self.program, self.xp = program, xp
        self.inserted: dict[Node, list[Node]] = defaultdict(list)

    def before(self, point: Node) -> contextlib.AbstractContextManager[None]:
        return self.xp.into(self.inserted[point])

    def insert_into(self, region: Region) -> None:
        nodes = []
        for node in region.nodes:
            if node.region is not None:
                self.insert_into(node.region)
            nodes += [*self.inserted.get(node, ()), node]
        region.nodes = nodes

    def tape(self, point: Node, dtype: DType, shape: Shape | None = None) -> Tape:
        """For arrays of that shape, or else scalars, with one place for each visit to the point."""
        program, around = self.program, self.program.loops_around(point)
        sites = (
            (program.owners[point] or (point,)) if shape is not None or self.xp.has_scalars else ()
        )
        for site in sites:
            loops = around[len(program.loops_around(site)) :]
            room = self._room(site, loops, shape or ()) if loops or not around else None
            if room is None:
                continue
            lengths, limits = room
            array = _ArrayTape(self, site, loops, lengths, dtype, shape)
            return (
                _Spilling(array, _ShelfTape(self, point, dtype, shape), limits) if limits else array
            )
        return _ShelfTape(self, point, dtype, shape)

    def _room(self, site: Node, loops: Sequence[Node], shape: Shape) -> tuple[Shape, Limits] | None:
        """A shape that is known before `site`, and the loops that may have more passes than it."""
        program = self.program
        wanted = [*(None if loop.args[0] is None else trips(loop) for loop in loops), *shape]
        unknown = program.bound_inside[site]
        bounds = [None if n is None else _bound(n, unknown, upper=True) for n in wanted]
        if any(bound is None for bound in bounds[len(loops) :]):
            return None
        is_loose = [*map(operator.ne, bounds, wanted)]
        for k, loop in enumerate(loops):
            is_loose[k] = is_loose[k] or loop.args[0] is None or bool(program.escapes(loop))
        if any(is_loose) and _estimate(bounds) > _MOST_RESERVED:
            bounds[: len(loops)] = [
                None if x else n for n, x in zip(bounds, is_loose[: len(loops)])
            ]
            if _estimate(bounds) > _MOST_RESERVED:
                return None
        limits: Limits = {}
        if open_ended := [k for k, bound in enumerate(bounds) if bound is None]:
            passes = int((_FIRST_RESERVED / _estimate(bounds)) ** (1 / len(open_ended)))
            if passes < _FEWEST_PASSES or _estimate(shape) > _SMALL or program.loops_around(site):
                return None
            for k in open_ended:
                bounds[k] = limits[_counters(loops)[k].size] = passes
        return tuple(sizes.maximum(n, 0) for n in bounds if n is not None), limits


class Tape(Protocol):
    def store(self, term: Term) -> None:
        """Emitted into the forward code."""

    def load(self, translate: Translate) -> Term:
        """Emitted into the backward code."""


class _ArrayTape:
    def __init__(
        self,
        recorder: Recorder,
        site: Node,
        loops: Sequence[Node],
        room: Shape,
        dtype: DType,
        shape: Shape | None,
    ) -> None:
        self.xp, self._counters, self._shape = recorder.xp, _counters(loops), shape
        with recorder.before(site):
            self._array = recorder.xp.empty(dtype, room)
        # A loop around `site` makes the array anew at each pass.
        self._shelf = Shelf(recorder, site) if recorder.program.owners[site] else None
        if self._shelf is not None:
            with recorder.before(site):
                self._shelf.put(self._array.operand)

    def _place(self, array: Term, translate: Translate) -> tuple[Term, list[Size]]:
        index = [translate(counter.size) for counter in self._counters]
        if self._shape is None:
            return array, index
        shape = [translate(length) for length in self._shape]
        return array.view(shape, [*index, *AXES[: len(shape)]]), []

    def store(self, term: Term) -> None:
        array, index = self._place(self._array, lambda size: size)
        if self._shape is None:
            array.store(index, term.to(array.dtype))
        else:
            array.assign(term)

    def load(self, translate: Translate) -> Term:
        whole, xp = self._array, self.xp
        if self._shelf is not None:
            kind = xp.array_type(whole.dtype, tuple(map(translate, whole.shape)))
            whole = Term(xp, self._shelf.get(kind, translate))
        array, index = self._place(whole, translate)
        return array.element(index) if self._shape is None else array


class _ShelfTape:
    def __init__(self, recorder: Recorder, point: Node, dtype: DType, shape: Shape | None) -> None:
        self._xp, self._shelf = recorder.xp, Shelf(recorder, point)
        self._scalar, self._shape = ScalarType(dtype.type), shape

    def store(self, term: Term) -> None:
        is_scalar = self._shape is None
        self._shelf.put(self._xp.convert(term, self._scalar) if is_scalar else term.copy())

    def load(self, translate: Translate) -> Term:
        kind: Type = self._scalar
        if self._shape is not None:
            kind = self._xp.array_type(self._scalar.dtype, tuple(map(translate, self._shape)))
        return Term(self._xp, self._shelf.get(kind, translate))


class _Spilling:
    """Uses the array for as many passes as it has room for."""

    def __init__(self, array: _ArrayTape, shelf: _ShelfTape, limits: Limits) -> None:
        self._xp, self._limits = array.xp, limits
        self._tapes: list[Tape] = [array, shelf]

    def store(self, term: Term) -> None:
        self._either(lambda tape: tape.store(term), lambda size: size)

    def load(self, translate: Translate) -> Term:
        def load(tape: Tape) -> Any:
            term = tape.load(translate)
            return (term.copy() if term.is_array else term).operand

        return Term(self._xp, *self._either(load, translate))

    def _either(self, use: Callable[[Tape], Any], translate: Translate) -> tuple[Value, ...]:
        xp = self._xp
        excesses = (translate(counter) - limit for counter, limit in self._limits.items())
        excess = xp.size_value(functools.reduce(sizes.maximum, excesses))
        block, arms = xp.choice(xp.emit(ops.OPS["less"], excess, 0, type=BOOL))
        for tape, nodes in zip(self._tapes, arms, strict=True):
            with xp.into(nodes):
                passed = () if (found := use(tape)) is None else (found,)
            nodes.append(Node(ops.JUMP, passed, label=block.label))
        block.results = tuple(Value(value.type) for value in passed)
        xp.nodes.append(block)
        return block.results


class Shelf:
    """A dict of Python objects, by the counters of the loops around a point."""

    def __init__(self, recorder: Recorder, point: Node) -> None:
        program, self._xp = recorder.program, recorder.xp
        self._counters = _counters(program.loops_around(point))
        with recorder.before((*program.owners[point], point)[0]):
            self._entries = self._xp.effect(dict, returns=OBJECT)

    def put(self, item: Any) -> None:
        self._xp.effect(operator.setitem, self._entries, self._counters, item)

    def get(self, kind: Type, translate: Translate) -> Value:
        key = tuple(self._xp.size_value(translate(counter.size)) for counter in self._counters)
        return self._xp.effect(operator.getitem, self._entries, key, returns=kind)


def _counters(loops: Sequence[Node]) -> tuple[Value, ...]:
    return tuple(loop.region.params[0] for loop in loops)  # type: ignore[union-attr]


def _estimate(lengths: Sequence[Size | None]) -> int:
    return max(sizes.estimate(sizes.product(n for n in lengths if n is not None)), 1)


def _bound(size: Size, unknown: set[Symbol], *, upper: bool) -> Size | None:
    """An upper or a lower bound that mentions none of the unknown symbols."""
    for atom in sizes.atoms(size):
        if unknown.isdisjoint(atom.symbols):
            continue
        slope, rest = sizes.split_linear(size, atom) or (None, 0)
        if slope is None or not (sizes.nonnegative(slope) or sizes.nonnegative(-slope)):
            return None
        limit = _limit(atom, unknown, upper=upper == sizes.nonnegative(slope))
        return None if limit is None else _bound(slope * limit + rest, unknown, upper=upper)
    return size


def _limit(atom: Size, unknown: set[Symbol], *, upper: bool) -> Size | None:
    if isinstance(atom, Symbol):
        return atom.upper if upper else atom.lower
    assert isinstance(atom, Apply)
    left, right = (_bound(side, unknown, upper=upper) for side in (atom.left, atom.right))
    if atom.function == ("min" if upper else "max") and (left is None or right is None):
        return right if left is None else left
    divides = atom.function == "//" and isinstance(atom.right, int) and atom.right > 0
    if left is None or right is None or not (divides or atom.function in ("min", "max")):
        return None
    return sizes.FUNCTIONS[atom.function](left, right)
