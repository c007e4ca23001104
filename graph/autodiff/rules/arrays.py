"""Rules for the primitives that make arrays or write to them. Views need none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.rules.elementwise import times
from framefuse.graph.autodiff.sweep import Forward
from framefuse.graph.autodiff.terms import INT64, Shape, Term, replaced
from framefuse.graph.autodiff.windows import window_of
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Size, Symbol
from framefuse.graph.types import contiguous_strides

_ADD = ops.OPS["add"]
_EXTREMA = ("maximum", "minimum", "fmax", "fmin")
_WIDEST_PAD = 16  # that is searched for
_EXPONENTIALS = {"logaddexp": "exp", "logaddexp2": "exp2"}


def _no_rule(p: Forward) -> NotDifferentiable:
    why = f"a {p.node.op.name} with {p.node.kwargs['combine']} has no gradient rule"
    return NotDifferentiable(why, p.node.location)


def _pack(g: Term, p: Forward) -> None:
    for position, index in enumerate(itertools.product(*map(range, g.shape))):  # type: ignore[arg-type]
        if p.wants(position):
            p.add(position, g.element(index))


def _concatenate(g: Term, p: Forward) -> None:
    axis, start = p.node.kwargs["axis"], 0
    for position in range(len(p.node.args)):
        length: Any = p.shape(position)[axis]
        if p.wants(position):
            p.add(position, g.slice(axis, start, length))
        start += length


def _load(g: Term, p: Forward) -> None:
    p.adjoints.add_to_element(p.node.args[0], p.get(p.node.kwargs["index"]), g)


def _gather(g: Term, p: Forward) -> None:
    index = p.get(p.node.args[1:])
    if (back := _rolled_back(index, g.shape, p.shape(0))) is not None:
        p.add(0, g.gather(g.shape, back))
        return
    parts: Iterable[tuple[Term, Any]] = [(g, index)]
    if (starts := _padding(index, g.shape, p.shape(0))) is not None:
        p.add(0, g.view(p.shape(0), [axis + start for axis, start in zip(AXES, starts)]))
        parts = _borders(g, index, starts, p.shape(0))
    with p.adjoints.adding_to(p.node.args[0]) as adjoint:
        for part, places in parts:
            adjoint.scatter(part, part.shape, places, combine=_ADD, checked=False)


def _padding(index: Sequence[Any], shape: Shape, source: Shape) -> list[int] | None:
    """If most of the result is the source as it is, where that starts. A scatter runs in order,
    so it is left only the rest."""
    if not shape or len(shape) != len(source) or any(isinstance(item, Term) for item in index):
        return None
    starts = []
    for position, axis, length, inner in zip(index, AXES, shape, source):
        extra = length - inner
        if not isinstance(extra, int) or not 0 <= 2 * extra < sizes.estimate(inner):
            return None
        within = Symbol(lower=0, upper=inner - 1)
        tried = sorted(range(min(extra, _WIDEST_PAD) + 1), key=lambda k: abs(2 * k - extra))
        fits = (k for k in tried if sizes.substitute(position, {axis: within + k}) == within)
        if (start := next(fits, None)) is None:
            return None
        starts.append(start)
    return starts


def _borders(
    g: Term, index: Sequence[Size], starts: Sequence[int], source: Shape
) -> Iterator[tuple[Term, Sequence[Size]]]:
    """The strips around that middle, each with its own index."""
    for axis, (start, inner) in enumerate(zip(starts, source)):
        for first, length in (0, start), (start + inner, g.shape[axis] - start - inner):
            if length != 0:
                yield g.slice(axis, first, length), _moved(index, axis, first)
        g, index = g.slice(axis, start, inner), _moved(index, axis, start)


def _moved(index: Sequence[Size], axis: int, steps: Size) -> list[Size]:
    return [sizes.substitute(position, {AXES[axis]: AXES[axis] + steps}) for position in index]


def _rolled_back(index: Sequence[Any], shape: Shape, source: Shape) -> list[Size] | None:
    """If the index turns each axis by some steps, the one that turns it back."""
    if not shape or shape != source or any(isinstance(item, Term) for item in index):
        return None
    inverse = []
    for position, axis, length in zip(index, AXES, shape):
        is_turn = isinstance(position, sizes.Apply) and position.function == "%"
        is_turn = is_turn and position.right == length
        shift = (position.left if is_turn else position) - axis
        if not sizes.symbols(shift).isdisjoint(AXES) or (shift != 0 and not is_turn):
            return None
        inverse.append(axis if shift == 0 else (axis + -shift % length) % length)
    return inverse


def _reduce(g: Term, p: Forward) -> None:
    xp, name, axes, shape = p.xp, p.node.kwargs["combine"].name, p.node.kwargs["axes"], p.shape(0)
    g = g if g.ndim == len(shape) else g.with_axes(axes)
    if name == "add":
        p.add(0, g.stretch(shape))
    elif name == "multiply":
        p.add(0, g * _product_of_others(p.x, axes))
    elif name in _EXPONENTIALS:
        whole = p.x.reduce(name, axes, keepdims=True)
        p.add(0, times(g, xp.apply(_EXPONENTIALS[name], p.x - whole)))
    elif name in _EXTREMA:
        # Ties share evenly. The extremum is taken again, so that some element is equal to it.
        is_picked = xp.equal(p.x, p.x.reduce(name, axes, keepdims=True))
        if not name.startswith("f"):
            is_picked = is_picked | xp.isnan(p.x)
        count = is_picked.to(g.dtype).reduce("add", axes, keepdims=True)
        p.add(0, xp.where(is_picked, g / xp.maximum(count, 1), 0))
    else:
        raise _no_rule(p)


def _product_of_others(x: Term, axes: Sequence[int]) -> Term:
    xp = x.xp
    is_zero = xp.equal(x, 0)
    nonzero = xp.where(is_zero, 1, x)

    def of_others(term: Term) -> Term:
        return term.reduce("add", axes, keepdims=True) - term

    # A lone zero stays in the product as itself, for the sake of second derivatives.
    zeros = of_others(is_zero.to(INT64))
    vanishing = xp.where(zeros > 1, 0, of_others(xp.where(is_zero, x, 0)))
    factor = xp.where(zeros > 0, vanishing, 1)
    return nonzero.reduce("multiply", axes, keepdims=True) / nonzero * factor


def _scan(g: Term, p: Forward) -> None:
    xp, name, axis = p.xp, p.node.kwargs["combine"].name, p.node.kwargs["axis"]

    def from_here_on(term: Term) -> Term:
        return term.flip(axis).scan("add", axis).flip(axis)

    if name == "add":
        p.add(0, from_here_on(g))
    elif name == "multiply":
        is_zero = xp.equal(p.x, 0)
        is_first_zero = is_zero & xp.equal(is_zero.to(INT64).scan("add", axis), 1)
        skipping = xp.where(is_first_zero, 1, p.x).scan("multiply", axis)
        elsewhere = from_here_on(g * p.result) / xp.where(is_zero, 1, p.x)
        p.add(0, xp.where(is_first_zero, from_here_on(g * skipping), elsewhere))
    elif name in _EXTREMA:
        is_record = xp.equal(p.x, p.x.scan(name, axis))
        latest = xp.where(is_record, xp.iota(g.shape, AXES[axis]), 0).scan("maximum", axis)
        index = [latest if k == axis else AXES[k] for k in range(g.ndim)]
        with p.adjoints.adding_to(p.node.args[0]) as adjoint:
            adjoint.scatter(g, g.shape, index, combine=_ADD, checked=False)
    else:
        raise _no_rule(p)


def _matmul(g: Term, p: Forward) -> None:
    left, right = len(p.shape(0)), len(p.shape(1))
    if left == 1 or right == 1:
        _product_with_vector(g, p, left, right)
        return
    if p.wants(0):
        p.add(0, g @ p.y.mT)
    if p.wants(1) and right == 2:  # one product over the whole batch, and no sum
        rows = sizes.product(g.shape[:-1])
        p.add(1, p.x.reshape((rows, p.x.shape[-1])).mT @ g.reshape((rows, g.shape[-1])))
    elif p.wants(1):
        p.add(1, p.x.mT @ g)


def _product_with_vector(g: Term, p: Forward, left: int, right: int) -> None:
    vector, other = (1, 0) if right == 1 else (0, 1)
    if left == right:
        for own in filter(p.wants, (0, 1)):
            p.add(own, g * p.arg(1 - own))
        return
    if p.wants(other):
        column, row = (g, p.y) if right == 1 else (p.x, g)
        p.add(other, column.with_axes([column.ndim]) * row.with_axes([row.ndim - 1]))
    if p.wants(vector):
        matrix = p.x if right == 1 else p.y.mT
        p.add(vector, (g if g.ndim == 1 else g.with_axes([g.ndim - 1])) @ matrix)


def _compress(g: Term, p: Forward) -> None:
    spread = p.xp.zero(g.dtype).copy(p.shape(0))
    p.xp.emit(ops.PLACE, spread.operand, p.y.operand, g.operand)
    p.add(0, spread)


def _assign(p: Forward) -> None:
    target, source = p.node.args
    if _are_same(p, target, source):
        return  # the second half of `a[i:j] += b`
    if (update := _update(p)) is not None:
        p.sweep.updates.add(update)
        p.add(1, p.adjoints.read(target))
    else:
        p.add(1, p.adjoints.take(target))


def _are_same(p: Forward, a: Any, b: Any) -> bool:
    program = p.sweep.program
    if not isinstance(b, Value) or program.root(a) is not program.root(b):
        return False
    is_whole = a.type.dtype == b.type.dtype == program.root(a).type.dtype
    return is_whole and window_of(program, a) == window_of(program, b)


def _update(p: Forward) -> Node | None:
    """The addition, if the node is the write of `a += b` or of `a[:] = a + b`."""
    program, (target, source) = p.sweep.program, p.node.args
    node = program.producer.get(source)
    if node is None or node.op.name not in ("add", "subtract") or program.uses[source] > 1:
        return None
    if program.owners[node] != program.owners[p.node] or not _are_same(p, target, node.args[0]):
        return None
    between = node
    while between is not p.node and not between.writes and between.region is None:
        between = program.following[between]
    return node if between is p.node else None


def _store(p: Forward) -> None:
    p.add(1, p.adjoints.take_element(p.node.args[0], p.get(p.node.kwargs["index"])))


def _scatter(p: Forward) -> None:
    xp, combine = p.xp, p.node.kwargs.get("combine")
    if combine not in (None, _ADD):
        raise _no_rule(p)
    shape, index = tuple(p.get(p.node.kwargs["shape"])), p.get(p.node.args[2:])
    with p.adjoints.changing(p.node.args[0]) as adjoint:
        g = adjoint.gather(shape, index, checked=False)
        if combine is None:
            adjoint.scatter(xp.zero(g.dtype), shape, index, combine=None, checked=False)
    if combine is None and p.wants(1):
        # Of several writes to one element, only the last counts.
        turns = xp.iota(shape, sum(k * n for k, n in zip(AXES, contiguous_strides(shape))))
        last = xp.empty(INT64, p.shape(0))
        last.scatter(turns, shape, index, combine=None, checked=False)
        g = xp.where(xp.equal(last.gather(shape, index, checked=False), turns), g, 0)
    p.add(1, g)


def _place(p: Forward) -> None:
    xp, mask, shape = p.xp, p.y, p.shape(2)
    with p.adjoints.changing(p.node.args[0]) as adjoint:
        wide = mask.with_axes(range(mask.ndim, adjoint.ndim))
        row = adjoint.shape[mask.ndim :]
        if not p.wants(2):
            g = None
        elif len(shape) > len(row) and shape[0] != 1:
            selected = (Symbol(lower=0), *row)
            g = xp.new(ops.COMPRESS, adjoint, mask, dtype=adjoint.dtype, shape=selected)
            g = g.fit(replaced(selected, 0, shape[0]))
        else:
            g = xp.where(wide, adjoint, 0).reduce("add", range(mask.ndim), keepdims=True)
        adjoint.assign(xp.where(wide, 0, adjoint))
    if g is not None:
        p.add(2, g)


# Given the adjoint of the result.
READS: dict[ops.Op, Callable[[Term, Forward], None]] = {
    ops.PACK: _pack,
    ops.CONCATENATE: _concatenate,
    ops.LOAD: _load,
    ops.GATHER: _gather,
    ops.REDUCE: _reduce,
    ops.SCAN: _scan,
    ops.MATMUL: _matmul,
    ops.COMPRESS: _compress,
}
WRITES: dict[ops.Op, Callable[[Forward], None]] = {
    ops.ASSIGN: _assign,
    ops.STORE: _store,
    ops.SCATTER: _scatter,
    ops.PLACE: _place,
}
