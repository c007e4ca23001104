"""Where a chain of views lies in its root."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.program import Program
from framefuse.graph.autodiff.terms import Shape
from framefuse.graph.ir import Value
from framefuse.graph.sizes import AXES, Apply, Size
from framefuse.graph.types import contiguous_strides

Box = list[tuple[Size, Size]]  # for each axis, a start and a length


@attrs.frozen
class Window:
    """Element AXES of an array of this shape is `root[index]`."""

    shape: Shape
    index: tuple[Size, ...]

    def mapped(self, function: Callable[[Size], Size]) -> Window:
        return Window(tuple(map(function, self.shape)), tuple(map(function, self.index)))

    def at(self, position: Sequence[Size]) -> tuple[Size, ...]:
        places = dict(zip(AXES, position))
        return tuple(sizes.substitute(item, places) for item in self.index)

    def _axes_in(self, position: Size) -> list[int]:
        mentioned = sizes.symbols(position)
        return [k for k, n in enumerate(self.shape) if AXES[k] in mentioned and n != 1]

    @property
    def repeated_axes(self) -> list[int]:
        """Those along which it is broadcast."""
        used = {axis for position in self.index for axis in self._axes_in(position)}
        return [k for k, n in enumerate(self.shape) if k not in used and n != 1]

    @property
    def is_affine(self) -> bool:
        functions = (a for item in self.index for a in sizes.atoms(item) if isinstance(a, Apply))
        return all(atom.symbols.isdisjoint(AXES[: len(self.shape)]) for atom in functions)

    @property
    def is_one_to_one(self) -> bool:
        """For an affine window: whether it is proved that no two elements share memory."""
        told_apart: set[int] = set()
        for position in self.index:
            axes = self._axes_in(position)
            steps = {k: sizes.split_linear(position, AXES[k])[0] for k in axes}  # type: ignore[index]
            reach: Size = 0
            for axis in sorted(axes, key=lambda k: abs(sizes.estimate(steps[k]))):
                step = steps[axis] if sizes.estimate(steps[axis]) > 0 else -steps[axis]
                if len(axes) > 1 and not sizes.nonnegative(step - reach - 1):
                    break
                reach += step * (self.shape[axis] - 1)
            else:
                told_apart.update(axes)
        return all(k in told_apart or n == 1 for k, n in enumerate(self.shape))

    def box(self, whole: Shape) -> tuple[Box, Window] | None:
        """If it fills a block of the root: that block, and where the block lies in this window."""
        box: Box = []
        inverse: list[Size] = [0] * len(self.shape)
        origin = self.at([0] * len(self.shape))
        for place, (position, start) in enumerate(zip(self.index, origin, strict=True)):
            axes = self._axes_in(position)
            if len(axes) > 1 or (axes and inverse[axes[0]] != 0):
                return None
            length = self.shape[axes[0]] if axes else 1
            if axes and position - start == AXES[axes[0]]:
                inverse[axes[0]] = AXES[place]
            elif axes and start - position == AXES[axes[0]]:
                start, inverse[axes[0]] = start - length + 1, length - 1 - AXES[place]
            elif axes:
                return None
            if not (sizes.nonnegative(start) and sizes.nonnegative(whole[place] - start - length)):
                return None
            box.append((start, length))
        return box, Window(tuple(length for _, length in box), tuple(inverse))


def window_of(program: Program, value: Value) -> Window:
    """The real or imaginary part of a complex array counts as the whole."""
    shape = getattr(value.type, "shape", ())
    index: Sequence[Size] = [0 if n == 1 else axis for axis, n in zip(AXES, shape)]
    while (view := program.view_of(value)) is not None:
        base = view.args[0]
        if view.op is ops.VIEW:
            index = Window(value.type.shape, tuple(view.kwargs["index"])).at(index)
        elif view.op is ops.RESHAPE:
            index = _reshaped(index, value.type.shape, base.type.shape)
        value = base
    return Window(shape, tuple(index))


def _reshaped(index: Sequence[Size], shape: Shape, base: Shape) -> list[Size]:
    if 0 in base:
        return [0] * len(base)
    if [n for n in shape if n != 1] == [n for n in base if n != 1]:
        kept = (position for position, n in zip(index, shape) if n != 1)
        return [0 if n == 1 else next(kept) for n in base]
    offset = sum(position * stride for position, stride in zip(index, contiguous_strides(shape)))
    quotients = [offset // stride for stride in contiguous_strides(base)]
    return [q % n if axis else q for axis, (q, n) in enumerate(zip(quotients, base))]
