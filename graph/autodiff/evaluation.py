"""Does what a primitive does, with NumPy or CuPy."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Condition, Expr, Size, Symbol
from framefuse.graph.types import ArrayType, ScalarType

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "wrap": lambda index, extent: index + extent * (index < 0),
}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


class Failed(ValueError):
    """As compiled code would."""


class Evaluation:
    """Of one primitive. The method for each op has its name, and takes its operands and options."""

    def __init__(self, node: Node, numbers: dict[Symbol, Any]) -> None:
        kinds = [item.type for item in (*node.results, *node.args) if isinstance(item, Value)]
        libraries = [kind.library for kind in kinds if isinstance(kind, ArrayType)]
        self._node, self._xp, self._numbers = node, sys.modules[[*libraries, "numpy"][0]], numbers
        self._kind: Any = node.result.type if node.results else None

    def result(self, objects: Mapping[Value, Any]) -> Any:
        op, kind = self._node.op, self._kind
        args = [objects[arg] if isinstance(arg, Value) else arg for arg in self._node.args]
        for arg, found in zip(self._node.args, args):
            if isinstance(arg, Value) and isinstance(own := arg.type, ArrayType):
                if (found.dtype, found.shape) != (own.dtype, tuple(map(self.size, own.shape))):
                    raise Failed  # a library call has not returned what its rule said
        method = self._elementwise if op.kind is ops.Kind.ELEMENTWISE else getattr(self, op.name)
        if isinstance(kind, ScalarType) and kind.is_python:
            with np.errstate(all="ignore"):
                return kind.cls(method(*args, **self._node.kwargs))
        found = method(*args, **self._node.kwargs)
        if isinstance(kind, ScalarType):
            return kind.cls(found.item() if hasattr(found, "item") else found)
        return found if kind is None or op.kind is ops.Kind.VIEW else self._laid_out(found)

    def _laid_out(self, data: Any) -> Any:
        """A new array of the result's type. Later views may count on its strides."""
        if self._node.op is ops.COMPRESS:
            self._numbers.setdefault(self._kind.shape[0], len(data))
        shape, strides = self._shape(), [sizes.estimate(step) for step in self._kind.strides]
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        array = self._xp.empty([shape[axis] for axis in order], self._kind.dtype)
        array = array.transpose([order.index(axis) for axis in range(len(shape))])
        if data is not None:
            array[...] = data
        return array

    def size(self, size: Size, positions: Sequence[Any] = ()) -> Any:
        if isinstance(size, int):
            return size
        if size in self._numbers:
            return self._numbers[size]  # type: ignore[index]
        known = self._numbers | dict(zip(AXES, positions))
        return sizes.fold(size, lambda x: known.get(x, x), lambda f, a, b: _ON_SIZES[f](a, b))

    def _shape(self) -> list[int]:
        return [self.size(length) for length in getattr(self._kind, "shape", ())]

    def _index(self, index: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
        xp, last = self._xp, len(shape) - 1
        grid = [xp.arange(n).reshape(-1, *[1] * (last - axis)) for axis, n in enumerate(shape)]
        found = (self.size(item, grid) if isinstance(item, Expr) else item for item in index)
        return tuple(xp.broadcast_to(xp.asarray(item), shape) for item in found)

    def _elementwise(self, *args: Any, warn_overflow: bool = False) -> Any:
        name, xp = self._node.op.name, self._xp
        if name == "cast":
            return xp.asarray(args[0]).astype(self._kind.dtype, copy=False)
        if name == "make_complex":
            found = xp.empty(self._shape(), self._kind.dtype)
            found.real, found.imag = args
            return found
        if name in ("erf", "erfc", "lgamma"):
            host = args[0].get() if hasattr(args[0], "get") else args[0]
            return xp.asarray(np.vectorize(getattr(math, name), [float])(host))
        if name in ("mantissa", "exponent"):
            return xp.frexp(args[0])[name == "exponent"]
        if self._node.op.borrowed:
            return self._node.op.ufunc(*args)  # type: ignore[misc]
        return getattr(xp, name)(*(args if xp is np else map(xp.asarray, args)))

    def view(self, x: Any, index: Sequence[Size]) -> Any:
        shape = self._shape()
        if 0 in shape:
            return self._xp.empty(shape, x.dtype)

        points = np.eye(len(shape) + 1, len(shape), -1, dtype=int).tolist()
        places = np.array([[self.size(item, point) for item in index] for point in points], int)
        origin, moves = places[0], places[1:] - places[0]
        spans = moves * (np.array(shape, int)[:, None] - 1)
        if any(origin + spans.clip(None, 0).sum(0) < 0) or any(
            origin + spans.clip(0).sum(0) >= x.shape
        ):
            raise Failed
        origin, steps = origin.tolist(), (moves @ np.array(x.strides, int)).tolist()
        return self._xp.lib.stride_tricks.as_strided(x[(*origin, ...)], shape, steps)

    def reshape(self, x: Any) -> Any:
        return x.reshape(self._shape())

    def reinterpret(self, x: Any, offset: int) -> Any:
        if (
            x.dtype.kind == "c"
            and x.dtype.char.lower() == self._kind.dtype.char
            and [*x.shape] == self._shape()
        ):
            return x.imag if offset else x.real
        return x.view(self._kind.dtype)

    def empty(self) -> None:
        return None

    def iota(self, size: Size) -> Any:
        return self._index([size], self._shape())[0]

    def pack(self, *scalars: Any) -> Any:
        return self._xp.asarray(scalars).reshape(self._shape())

    def concatenate(self, *arrays: Any, axis: int) -> Any:
        return self._xp.concatenate(arrays, axis)

    def gather(self, x: Any, *index: Any, checked: bool = True) -> Any:
        return x[self._index(index, self._shape())]

    def reduce(self, x: Any, combine: ops.Op, axes: tuple[int, ...]) -> Any:
        if combine.name in _REDUCTIONS:  # CuPy has few of the methods of ufuncs
            return getattr(x, _REDUCTIONS[combine.name])(axes).reshape(self._shape())
        host = x.get() if hasattr(x, "get") else x
        return self._xp.asarray(combine.ufunc.reduce(host, axes)).reshape(self._shape())  # type: ignore[union-attr]

    def arg_reduce(self, x: Any, combine: ops.Op, axes: tuple[int, ...]) -> Any:
        axis = axes[0] if len(axes) == 1 else None
        return getattr(x, f"arg{_REDUCTIONS[combine.name]}")(axis).reshape(self._shape())

    def scan(self, x: Any, combine: ops.Op, axis: int, **_: bool) -> Any:
        host = x.get() if hasattr(x, "get") else x
        return self._xp.asarray(combine.ufunc.accumulate(host, axis, x.dtype))  # type: ignore[union-attr]

    def matmul(self, a: Any, b: Any) -> Any:
        return a @ b

    def compress(self, x: Any, mask: Any) -> Any:
        return x[mask]

    def assign(self, target: Any, x: Any) -> None:
        target[...] = x.copy() if hasattr(x, "copy") else x

    def scatter(
        self,
        target: Any,
        x: Any,
        *index: Any,
        shape: Sequence[Size],
        combine: ops.Op | None = None,
        checked: bool = True,
    ) -> None:
        xp, lengths = self._xp, [self.size(length) for length in shape]
        places = tuple(item.ravel() for item in self._index(index, lengths))
        values = xp.broadcast_to(xp.asarray(x), lengths).flatten()
        if not places:
            target, places = target[None], (xp.zeros(len(values), int),)
        if combine is None:
            target[places] = values
        else:
            getattr(xp, combine.name).at(target, places, *[values][: combine.arity - 1])

    def place(self, target: Any, mask: Any, x: Any) -> None:
        target[mask] = x

    def store(self, target: Any, scalar: Any, index: Sequence[Size]) -> None:
        target[tuple(map(self.size, index))] = scalar

    def load(self, x: Any, index: Sequence[Size]) -> Any:
        return x[tuple(map(self.size, index))]

    def check(self, condition: Any) -> None:
        if isinstance(condition, Condition):
            condition = Condition(self.size(condition.size), condition.relation).truth()
        if not condition:
            raise Failed

    # Those of `python_ops` that calls with a float result expand to.

    def libm(self, *args: float, function: str) -> float:
        return getattr(math, function)(*args)

    def exact_float(self, n: int) -> float:
        return float(n)

    def complex_divide(self, a: complex, b: complex) -> complex:
        return a / b

    real_over_complex = complex_divide
