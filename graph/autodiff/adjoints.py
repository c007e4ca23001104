"""The adjoint of each root, as the backward code builds it up.

Contributions to most of an array are summed as one expression, which makes the transpose of a
stencil a stencil. Those to a small part are added in place, at no more cost than the read.

The adjoint of a complex `z` is the `g` for which the output changes by `(g * dz).real`.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.primals import Primals
from framefuse.graph.autodiff.program import Program
from framefuse.graph.autodiff.terms import DType, Emitter, Shape, Term, replaced
from framefuse.graph.autodiff.windows import Box, Window, window_of
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Size

_ADD = ops.OPS["add"]


class Adjoint:
    """The sum of `terms`, which nothing will change, and of `buffer` while that is current, and of
    `points`, which are gathered so that each element is updated once."""

    def __init__(self, xp: Emitter, dtype: DType, shape: Shape) -> None:
        self._xp, self.dtype, self.shape = xp, dtype, shape
        self.terms: list[Term] = []
        self.buffer: Term | None = None
        self.is_current = False
        self.points: dict[tuple[Size, ...], Term] = {}  # there are none unless it is current

    @property
    def is_zero(self) -> bool:
        return not self.terms and not self.is_current

    def total(self) -> Term:
        """It may be the buffer itself."""
        self._add_points()
        summands = [self.buffer, *self.terms] if self.is_current else self.terms
        if not summands:
            return self._xp.zero(self.dtype).stretch(self.shape)
        if self.terms:
            self.replace(functools.reduce(operator.add, summands))
        return self.terms[0] if self.terms else self.buffer  # type: ignore[return-value]

    def replace(self, total: Term | None) -> None:
        self.terms, self.is_current, self.points = [] if total is None else [total], False, {}

    def add_at(self, index: tuple[Size, ...], g: Term) -> None:
        if not self.is_current:
            self.settled()
        self.points[index] = self.points[index] + g if index in self.points else g

    def _add_points(self) -> None:
        points, self.points = self.points, {}
        for index, g in points.items():
            assert self.buffer is not None
            self.buffer.store(index, self.buffer.element(index) + g)

    def settled(self) -> Term:
        """The buffer, holding all of it. Once there is a buffer, it is always the same one."""
        self._add_points()
        if self.buffer is None:
            self.buffer = self.total().copy()
        elif self.terms or not self.is_current:
            self.buffer.assign(self.total())
        self.terms, self.is_current = [], True
        return self.buffer

    def to_add_to(self) -> Term:
        return self.buffer if self.is_current else self.settled()  # type: ignore[return-value]

    def given_up(self) -> Term:
        """All of it, in memory that whoever gets it may change."""
        return self.settled() if self.is_current else self.total().copy()


class Adjoints:
    def __init__(self, program: Program, primals: Primals, xp: Emitter, active: set[Value]) -> None:
        self._program, self._primals, self._xp, self._active = program, primals, xp, active
        self._by_root: dict[Value, Adjoint] = {}

    def wants(self, item: Any) -> bool:
        """Whether it is a value that has an adjoint."""
        return isinstance(item, Value) and self._program.root(item) in self._active

    def is_zero(self, value: Value) -> bool:
        root = self._program.root(value)
        return root not in self._by_root or self._by_root[root].is_zero

    def of(self, root: Value) -> Adjoint:
        if root not in self._by_root:
            self._by_root[root] = Adjoint(self._xp, root.type.dtype, self._primals.shape(root))
        return self._by_root[root]

    def finish(self, root: Value) -> Term | None:
        """The adjoint of a root at its definition, or None for zero."""
        adjoint = self._by_root.pop(root, None)
        return None if adjoint is None or adjoint.is_zero else adjoint.total()

    def give_up(self, root: Value) -> Term:
        """As `finish`, in an array that may be changed."""
        term = self.of(root).given_up()
        del self._by_root[root]
        return term

    def _window(self, value: Value) -> Window:
        return window_of(self._program, value).mapped(self._primals.size)

    # The reverse of reading

    def add(self, value: Any, g: Term, *, is_given_up: bool = False) -> None:
        """`g` has the shape of `value`, or one that it was broadcast to."""
        if not self.wants(value):
            return
        g = g.sum_to(self._primals.shape(value)).to(value.type.dtype)
        view = self._program.view_of(value)
        if view is None:
            adjoint = self.of(value)
            if is_given_up and adjoint.buffer is None and g.is_array:
                adjoint.buffer, adjoint.is_current = g, True
            else:
                adjoint.terms.append(g)
        elif (whole := self._of_base(view, g)) is not None:
            self.add(view.args[0], whole)
        else:
            self._add_to_part(value, self._window(value), g)

    def _of_base(self, view: Node, g: Term) -> Term | None:
        """The contribution to the base of a view that covers it."""
        shape = self._primals.shape(view.args[0])
        if view.op is ops.RESHAPE:
            return g.reshape(shape)
        if view.op is ops.REINTERPRET:
            return _as_complex(view, g)
        window = Window(g.shape, tuple(map(self._primals.size, view.kwargs["index"])))
        found = window.box(shape)
        if found is None or found[1].shape != shape:
            return None
        inverse = found[1]
        return g.reduce("add", window.repeated_axes, keepdims=True).view(shape, inverse.index)

    def add_to_element(self, array: Value, index: Sequence[Size], g: Term) -> None:
        self._add_to_part(array, Window((), self._window(array).at(index)), g)

    def _add_to_part(self, value: Value, window: Window, g: Term) -> None:
        adjoint = self.of(self._program.root(value))
        if (part := self._complex_part(value)) is not None:
            g = _as_complex(part, g)
        g = g.reduce("add", window.repeated_axes, keepdims=True)
        window = Window(g.shape, window.index)
        if (found := _large_box(window, adjoint.shape)) is not None:
            box, inverse = found
            adjoint.terms.append(_framed(g.view(inverse.shape, inverse.index), box, adjoint.shape))
            return
        if not window.shape:
            adjoint.add_at(tuple(window.index), g)
            return
        buffer = adjoint.to_add_to()
        if window.is_affine and window.is_one_to_one:
            target = buffer.view(window.shape, window.index)
            target.assign(target + g)
        else:
            buffer.scatter(g, window.shape, window.index, combine=_ADD)

    def _complex_part(self, value: Value) -> Node | None:
        view = self._program.view_of(value)
        while view is not None and view.op is not ops.REINTERPRET:
            view = self._program.view_of(view.args[0])
        return view

    @contextlib.contextmanager
    def adding_to(self, array: Value) -> Iterator[Term]:
        """An array of the same shape, such that what is added to it is added to the adjoint."""
        window = self._window(array)
        if window.is_affine and window.is_one_to_one and self._complex_part(array) is None:
            yield self.of(self._program.root(array)).to_add_to().view(window.shape, window.index)
        else:
            yield (zeros := self._xp.zero(array.type.dtype).copy(window.shape))
            self.add(array, zeros)

    # The reverse of writing

    def _written(self, target: Value) -> tuple[Adjoint, Window]:
        window = self._window(target)
        if self._complex_part(target) is not None or window.repeated_axes:
            why = "it writes to a part of a complex array, or to a broadcast one"
            raise NotDifferentiable(why, self._xp.location)
        return self.of(self._program.root(target)), window

    def read(self, target: Value) -> Term:
        """A copy of the adjoint of what has just been written."""
        adjoint, window = self._written(target)
        is_large = _large_box(window, adjoint.shape) is not None
        return _copy_of(adjoint.total() if is_large else adjoint.settled(), window)

    def take(self, target: Value) -> Term:
        """As `read`, leaving zeros, since what was there before did not matter."""
        adjoint, window = self._written(target)
        g = self.read(target)
        if (found := _large_box(window, adjoint.shape)) is None:
            _write(adjoint.settled(), window, self._xp.zero(g.dtype))
        elif found[1].shape == adjoint.shape:
            adjoint.replace(None)
        else:
            zeros = self._xp.zero(g.dtype).copy(found[1].shape)
            adjoint.replace(_framed(zeros, found[0], adjoint.shape, adjoint.total()))
        return g

    def take_element(self, target: Value, index: Sequence[Size]) -> Term:
        adjoint, window = self._written(target)
        buffer, place = adjoint.settled(), window.at(index)
        g = buffer.element(place)
        buffer.store(place, self._xp.zero(g.dtype))
        return g

    @contextlib.contextmanager
    def changing(self, target: Value) -> Iterator[Term]:
        """The adjoint of what has just been written, to change in place."""
        adjoint, window = self._written(target)
        buffer = adjoint.settled()
        if window.is_affine:
            yield buffer.view(window.shape, window.index)
        else:
            yield (copy := _copy_of(buffer, window))
            _write(buffer, window, copy)


def _as_complex(view: Node, g: Term) -> Term:
    return g.xp.make_complex(0, -g) if view.kwargs["offset"] else g.xp.make_complex(g, 0)


def _copy_of(array: Term, window: Window) -> Term:
    if window.is_affine:
        return array.view(window.shape, window.index).copy()
    return array.gather(window.shape, window.index)


def _write(array: Term, window: Window, source: Term) -> None:
    if window.is_affine:
        array.view(window.shape, window.index).assign(source)
    else:
        array.scatter(source, window.shape, window.index, combine=None)


def _large_box(window: Window, whole: Shape) -> tuple[Box, Window] | None:
    count, total = (sizes.estimate(sizes.product(shape)) for shape in (window.shape, whole))
    return window.box(whole) if 2 * count > total and window.is_affine else None


def _framed(block: Term, box: Box, whole: Shape, frame: Term | None = None) -> Term:
    """An array that holds `block` in a box, and elsewhere zeros or the elements of `frame`."""
    xp, starts = block.xp, [start for start, _ in box]

    def border(axis: int, start: Size, length: Size) -> list[Term]:
        shape = replaced(block.shape, axis, length)
        if length == 0 or frame is None:
            return [] if length == 0 else [xp.zero(block.dtype).copy(shape)]
        origin = [*starts[:axis], start, *[0] * (len(box) - axis - 1)]
        return [frame.view(shape, [first + k for first, k in zip(origin, AXES)])]

    for axis, (start, length) in reversed(list(enumerate(box))):
        before, after = (
            border(axis, 0, start),
            border(axis, start + length, whole[axis] - start - length),
        )
        block = xp.concatenate([*before, block, *after], axis)
    return block
