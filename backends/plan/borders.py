"""Cuts innermost loops where their indices stop being affine.

Rolls, pads and concatenations put remainders, clamps and conditions in a loop. Each of them is
settled on either side of one point, so the pieces between those points are plain loops.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.kernel import Axis, Loop, Reduce, Statement, Term
from framefuse.backends.plan.terms import Rewriter, Terms, applications, sizes_in
from framefuse.graph import sizes
from framefuse.graph.sizes import Size, Symbol

_MIN_EXTENT = 16  # a shorter loop is not worth three copies of its body
_MIN_ROWS = 8  # with fewer, each piece becomes a kernel, so that it has all the parallelism
_MAX_UNROLLED = 2  # a piece this short is written out

_Piece = tuple[Axis | None, Size]  # a loop or one point, and the index of the whole loop in it
Parts = dict[Reduce, list[Reduce | Term]]  # what a reduction has been taken apart into


def split_borders(kernel: ir.Kernel, terms: Terms) -> list[ir.Kernel]:
    """Kernels that together do the same."""
    if not any(isinstance(term, ir.Holds) for term in kernel.terms):
        stored = (i for s in kernel.statements if isinstance(s, ir.Store) for i in s.index)
        if next(iter(applications([*sizes_in(kernel.terms), *stored])), None) is None:
            return [kernel]
    splitter = _Splitter(terms)
    whole = Loop(kernel.axes, kernel.body, scratch=kernel.scratch)
    rows = sizes.estimate(sizes.product(axis.extent for axis in kernel.axes[:-1]))
    if rows < _MIN_ROWS and (pieces := _pieces(whole)):
        outer, kernels = kernel.axes[:-1], []
        body = [s for piece in _unrolled(pieces) for s in splitter.piece(whole, piece, {})]
        if ends := tuple(statement for statement in body if not isinstance(statement, Loop)):
            kernels.append(attrs.evolve(kernel, axes=outer, body=ends))
        loops = (statement for statement in body if isinstance(statement, Loop))
        return kernels + [attrs.evolve(kernel, axes=outer + x.axes, body=x.body) for x in loops]
    (loop,) = splitter.loop(whole, ())
    assert isinstance(loop, Loop)
    results = tuple(map(Mover(terms, {}, splitter.parts), kernel.results))
    return [attrs.evolve(kernel, axes=loop.axes, body=loop.body, results=results)]


class Mover(Rewriter):
    """Moves terms into a piece of a loop, and makes totals of the reductions that now exist."""

    def __init__(self, terms: Terms, values: Mapping[Symbol, Size], parts: Parts) -> None:
        super().__init__(terms, values)
        self._parts = parts

    def rebuild(self, term: Term) -> Term:
        if isinstance(term, ir.Load):
            index = tuple(map(self.size, term.index))
            row = term.symbols.difference(*map(sizes.symbols, term.index), self.values)
            return term if index == term.index else ir.Load(term.array, index, row)
        if isinstance(term, ir.Total) and term.reduce in self._parts:
            row = self._row(term.symbols)
            return _total(term.reduce, self._parts, row, self.terms, term.position)
        if isinstance(term, ir.Running):
            (moved,) = self._parts[term.reduce]
            assert isinstance(moved, Reduce)
            return ir.Running(moved, term.symbols)
        return super().rebuild(term)

    def _row(self, symbols: frozenset[Symbol]) -> frozenset[Symbol]:
        moved = (sizes.symbols(self.values[symbol]) for symbol in symbols & self.values.keys())
        return symbols.difference(self.values).union(*moved)

    def statement(self, statement: ir.Store | Reduce, parts: Parts) -> Statement:
        value, where = self(statement.value), statement.where and self(statement.where)
        if isinstance(statement, ir.Store):
            index = tuple(map(self.size, statement.index))
            return attrs.evolve(statement, index=index, value=value, where=where)
        first = statement.first and self(statement.first)
        moved = attrs.evolve(statement, value=value, where=where, first=first)
        parts.setdefault(statement, []).append(moved)
        return moved


def _total(
    reduce: Reduce, parts: Parts, row: Iterable[Symbol], terms: Terms, position: bool = False
) -> Term:
    totals = [ir.Total(x, row, position) if isinstance(x, Reduce) else x for x in parts[reduce]]
    return functools.reduce(lambda a, b: terms.compute(reduce.combine, (a, b), a.dtype), totals)


class _Splitter:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self.parts: Parts = {}
        self._unmoved = Mover(terms, {}, self.parts)

    def piece(self, loop: Loop, piece: _Piece, parts: Parts) -> list[Statement]:
        axis, index = piece
        mover = Mover(self._terms, {loop.axes[-1].index: index}, self.parts)
        simple = [statement for statement in loop.body if not isinstance(statement, Loop)]
        if axis is not None:
            return [Loop((axis,), tuple(mover.statement(s, parts) for s in simple))]
        for reduce in simple:
            if isinstance(reduce, Reduce):
                value = mover(reduce.value)
                if reduce.where is not None:
                    nothing = self._terms.constant(ir.identity(reduce.combine, value.dtype))
                    value = self._terms.select(mover(reduce.where), value, nothing, in_range=False)
                parts.setdefault(reduce, []).append(value)
        return [mover.statement(s, parts) for s in simple if isinstance(s, ir.Store)]

    def loop(self, loop: Loop, row: tuple[Symbol, ...]) -> list[Statement]:
        outer = loop.axes[:-1]
        pieces = _pieces(loop) if row or outer else []
        if not pieces:
            row += tuple(axis.index for axis in loop.axes)
            body: list[Statement] = []
            for statement in loop.body:
                if isinstance(statement, Loop):
                    body += self.loop(statement, row)
                else:
                    body.append(self._unmoved.statement(statement, self.parts))
            return [attrs.evolve(loop, body=tuple(body))]
        parts: Parts = {}
        if not outer:
            body = [statement for piece in pieces for statement in self.piece(loop, piece, parts)]
            self.parts.update(parts)
            return body
        row += tuple(axis.index for axis in outer)
        body = [s for piece in _unrolled(pieces) for s in self.piece(loop, piece, parts)]
        for reduce in parts:
            body.append(whole := Reduce(reduce.combine, _total(reduce, parts, row, self._terms)))
            self.parts[reduce] = [whole]
        return [Loop(outer, tuple(body))]


def _unrolled(pieces: list[_Piece]) -> list[_Piece]:
    """The loops, and then the points of the short pieces, so that those are one run."""
    loops: list[_Piece] = []
    points: list[_Piece] = []
    for axis, index in pieces:
        if axis and isinstance(axis.extent, int) and axis.extent <= _MAX_UNROLLED:
            points += [(None, sizes.substitute(index, {axis.index: i})) for i in range(axis.extent)]
        else:
            loops.append((axis, index))
    return loops + points


def _pieces(loop: Loop) -> list[_Piece]:
    """The longest plain stretch of an innermost loop, and what lies before and after it."""
    statements = [s for s in loop.body if isinstance(s, ir.Store) or _is_plain_reduce(s)]
    if not loop.axes or loop.ordered or loop.scratch or len(statements) < len(loop.body):
        return []
    index, extent = loop.axes[-1].index, loop.axes[-1].extent
    terms = ir.walk_terms(term for s in statements if not isinstance(s, Loop) for term in s.terms)
    stored = [size for s in statements if isinstance(s, ir.Store) for size in s.index]
    cuts = (_cut(test, index) for test in _tests(terms, stored))
    length = sizes.estimate(extent)
    inside = {sizes.estimate(cut): cut for cut in cuts if cut is not None}
    ends = [0, *sorted(guess for guess in inside if 0 < guess < length), length]
    if len(ends) == 2 or length < _MIN_EXTENT:
        return []
    inside |= {0: 0, length: extent}
    start, stop = (inside[end] for end in max(itertools.pairwise(ends), key=lambda p: p[1] - p[0]))
    first = sizes.maximum(sizes.minimum(start, extent), 0)
    last = sizes.maximum(sizes.minimum(stop, extent), first)
    middle = _piece(first, last)
    if sizes.nonnegative(start) and sizes.nonnegative(extent - stop):
        index = AxisIndex(stop - start)  # the same unless it is empty, and with simpler bounds
        middle = Axis(index, sizes.maximum(stop - start, 0)), index + start
    pieces = [_piece(0, first), middle, _piece(last, extent)]
    return [piece for piece in pieces if piece[0] and piece[0].extent != 0]


def _piece(begin: Size, end: Size) -> _Piece:
    index = AxisIndex(end - begin)
    return Axis(index, end - begin), index + begin


def _is_plain_reduce(statement: Statement) -> bool:
    return isinstance(statement, Reduce) and statement.position is None


def _tests(terms: list[Term], stored: list[Size]) -> Iterator[Size]:
    """Sizes whose signs settle the functions and conditions in a loop."""
    for term in terms:
        if isinstance(term, ir.Holds):
            size = term.condition.size
            yield from [size] if term.condition.relation == ">=" else [size, size - 1]
    for atom in applications([*sizes_in(terms), *stored]):
        if atom.function in ("min", "max"):
            yield atom.left - atom.right
        elif atom.function in ("%", "wrap"):
            yield from (atom.left, atom.left - atom.right)


def _cut(test: Size, index: Symbol) -> Size | None:
    """The first index at which `test >= 0` changes, if that is the same in every row."""
    parts = sizes.split_linear(test, index)
    if parts is None or parts[0] not in (1, -1):
        return None
    slope, rest = parts
    if any(isinstance(symbol, AxisIndex | ir.Indirect) for symbol in sizes.symbols(rest)):
        return None
    return -rest if slope == 1 else rest + 1
