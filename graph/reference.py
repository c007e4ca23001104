"""The meaning of each primitive, as a slow interpreter over NumPy.

It is the oracle between the two halves of the compiler: a dialect's expansion must agree here with
the user's call, and a backend must agree with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value, map_leaves
from framefuse.graph.sizes import AXES, Condition, Size, Symbol
from framefuse.graph.types import INT, ArrayType, ScalarType

Array = np.ndarray[Any, Any]


class CheckFailed(Exception):
    """A primitive that can fail did so; compiled code would hand over to replay."""


class TypeMismatch(AssertionError):
    """An object is not what the type of its value says."""


def _quiet(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.errstate(all="ignore")(np.vectorize(function, [float]))


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


_SIZE_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "wrap": lambda index, extent: np.where(index < 0, index + extent, index),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "cast": np.asarray,
    "where": np.where,
    "clip": np.clip,
    "real": np.real,
    "imag": np.imag,
    "make_complex": np.vectorize(complex, [complex]),
    "mantissa": lambda x: np.frexp(x)[0],
    "exponent": lambda x: np.frexp(x)[1],
    "erf": _quiet(math.erf),
    "erfc": _quiet(math.erfc),
    "lgamma": _quiet(_lgamma),
}


class Interpreter:
    """Holds the object of each value and the number of each symbol."""

    def __init__(self) -> None:
        self.objects: dict[Value, Any] = {}
        self._numbers: dict[Symbol, int] = {}

    def bind(self, value: Value, found: Any) -> None:
        """Give a value its object, which binds its new symbols and must fit the rest."""
        self.objects[value] = found
        kind = value.type
        if isinstance(kind, ScalarType):
            _expect(type(found) is kind.cls, value, found)
            numbers = [(value.size, found, True)] if kind == INT else []
        elif isinstance(kind, ArrayType):
            _expect(type(found) is np.ndarray, value, found)
            _expect((found.dtype, found.ndim) == (kind.dtype, kind.ndim), value, found)
            numbers = [(*pair, True) for pair in zip(kind.shape, found.shape, strict=True)]
            for stride, length, step in zip(kind.strides, found.shape, found.strides, strict=True):
                numbers.append((stride, step // found.itemsize, length > 1 and found.size > 0))
        else:
            return
        for size, number, _ in numbers:
            if isinstance(size, Symbol):
                self._numbers.setdefault(size, number)
        _expect(all(self.size(size) == n for size, n, matters in numbers if matters), value, found)

    def size(self, size: Size, shape: Sequence[int] = ()) -> Any:
        """A size as an int, or one that mentions AXES at every position of `shape`."""
        positions = dict(zip(AXES, np.indices(shape, sparse=True), strict=False))

        def leaf(item: Any) -> Any:
            return item if isinstance(item, int) else positions.get(item, self._numbers.get(item))

        result = sizes.fold(size, leaf, lambda function, a, b: _SIZE_FUNCTIONS[function](a, b))
        return np.broadcast_to(result, shape) if shape else int(result)

    def run(self, nodes: Iterable[Node]) -> None:
        """Run calls through their expansions where they have them, and primitives."""
        for node in nodes:
            if node.call is not None and node.call.expansion is not None:
                self.run(node.call.expansion)
                continue
            args = map_leaves(self._object, node.args)
            if node.call is not None:
                returned = node.call.target(*args, **map_leaves(self._object, node.kwargs))
                for result, path in zip(node.results, node.call.paths, strict=True):
                    self.bind(result, _follow(returned, path))
                continue
            name = "elementwise" if node.op.kind is ops.Kind.ELEMENTWISE else node.op.name
            found = getattr(self, f"_{name}")(node, *args, **node.kwargs)
            if node.results:
                is_view = node.op.kind is ops.Kind.VIEW
                self.bind(node.result, found if is_view else self._stored(node.result, found))

    def _object(self, leaf: Any) -> Any:
        return self.objects[leaf] if isinstance(leaf, Value) else leaf

    def _shape(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self.size, getattr(node.result.type, "shape", ())))

    def _strided(self, memory: Array, kind: ArrayType) -> Array:
        shape = [self.size(length) for length in kind.shape]
        strides = [self.size(stride) * kind.dtype.itemsize for stride in kind.strides]
        return as_strided(memory, shape, strides, writeable=kind.writeable)

    def _stored(self, value: Value, data: Any) -> Any:
        """Data as a new object of the value's type."""
        kind = value.type
        if isinstance(kind, ScalarType):
            scalar = np.asarray(data).astype(kind.dtype).reshape(())[()]
            return scalar.item() if kind.is_python else scalar
        if kind.shape and isinstance(kind.shape[0], Symbol) and np.ndim(data) == kind.ndim:
            self._numbers.setdefault(kind.shape[0], len(data))
        array = self._strided(np.empty(self.size(kind.size), kind.dtype), kind)
        np.copyto(array, data, casting="unsafe")
        return array

    def _expect_broadcast(self, operands: Iterable[Any], shape: Sequence[int]) -> None:
        """Only a literal 1 stretches."""
        for operand in operands:
            lengths = getattr(getattr(operand, "type", None), "shape", ())
            pairs = zip(reversed(lengths), reversed(shape), strict=False)
            fits = all(length == 1 or self.size(length) == wanted for length, wanted in pairs)
            _expect(fits and len(lengths) <= len(shape), operand, shape)

    def _elementwise(self, node: Node, *args: Any, warn_overflow: bool = False) -> Any:
        self._expect_broadcast(node.args, self._shape(node))
        ufunc = node.op.ufunc
        if ufunc is None:
            return _ELEMENTWISE[node.op.name](*args)
        loop = (*(np.asarray(x).dtype for x in args), node.result.type.dtype)
        result = ufunc(*map(np.asarray, args), signature=loop, casting="no")
        if warn_overflow and ufunc(*map(int, args), dtype=object) != int(result):
            np.int8(127) + np.int8(1)  # signals through NumPy's error state
        return result

    def _view(self, node: Node, x: Array, index: Sequence[Size]) -> Array:
        shape, kind = self._shape(node), node.result.type
        if 0 in shape:
            return self._strided(x, kind)
        positions = [np.asarray(self.size(item, shape)) for item in index]
        _expect(all(map(_in_range, positions, x.shape)), node.result, "out of range")
        origin: Any = (*(int(p.flat[0]) for p in positions), ...)
        view = self._strided(x[origin], kind)
        _expect(
            view.tobytes() == np.broadcast_to(x[(*positions,)], shape).tobytes(), node.result, x
        )
        return view

    def _reshape(self, node: Node, x: Array) -> Array:
        view = self._strided(x, node.result.type)
        _expect(view.tobytes() == x.tobytes(), node.result, x)
        return view

    def _reinterpret(self, node: Node, x: Array, offset: int) -> Array:
        dtype = node.result.type.dtype
        count = -(-(offset + dtype.itemsize) // x.itemsize)
        memory = as_strided(x, [count], [x.itemsize]).view(np.uint8)
        return self._strided(memory[offset : offset + dtype.itemsize].view(dtype), node.result.type)

    def _empty(self, node: Node) -> Any:
        return 0

    def _iota(self, node: Node, size: Size) -> Any:
        return self.size(size, self._shape(node))

    def _pack(self, node: Node, *scalars: Any) -> Array:
        _expect_dtype(node.result.type.dtype, *scalars)
        return np.array(scalars).reshape(self._shape(node))

    def _concatenate(self, node: Node, *arrays: Array, axis: int) -> Array:
        return np.concatenate(arrays, axis, dtype=node.result.type.dtype, casting="no")

    def _index(self, x: Array, index: Sequence[Any], shape: Sequence[int], checked: bool) -> Any:
        positions = []
        for item, length in zip(index, x.shape, strict=True):
            from_data = isinstance(item, np.ndarray | np.generic)
            found = np.broadcast_to(item if from_data else self.size(item, shape), shape).astype(
                int
            )
            found = np.where(found < 0, found + length, found) if from_data else found
            if not _in_range(found, length):
                raise CheckFailed if from_data and checked else TypeMismatch("out of range")
            positions.append(found)
        return tuple(positions)

    def _gather(self, node: Node, x: Array, *index: Any, checked: bool = True) -> Any:
        self._expect_broadcast(node.args[1:], self._shape(node))
        return x[self._index(x, index, self._shape(node), checked)]

    def _reduce(self, node: Node, x: Array, combine: ops.Op, axes: tuple[int, ...]) -> Any:
        assert combine.ufunc is not None
        _expect_dtype(node.result.type.dtype, x)
        return np.reshape(combine.ufunc.reduce(x, axes, x.dtype), self._shape(node))

    def _arg_reduce(self, node: Node, x: Array, combine: ops.Op, axes: tuple[int, ...]) -> Any:
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        rows = moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
        found = rows.argmax(-1) if combine.name == "maximum" else rows.argmin(-1)
        return np.reshape(found, self._shape(node))

    def _scan(self, node: Node, x: Array, combine: ops.Op, axis: int, **_: bool) -> Array:
        assert combine.ufunc is not None
        _expect_dtype(node.result.type.dtype, x)
        return combine.ufunc.accumulate(x, axis, x.dtype)

    def _matmul(self, node: Node, a: Array, b: Array) -> Any:
        _expect_dtype(node.result.type.dtype, a, b)
        return a @ b

    def _compress(self, node: Node, x: Array, mask: Array) -> Array:
        return x[mask]

    def _assign(self, node: Node, target: Array, x: Any) -> None:
        _expect_dtype(target.dtype, x)
        self._expect_broadcast(node.args[1:], target.shape)
        target[...] = np.array(x)

    def _scatter(
        self,
        node: Node,
        target: Array,
        x: Any,
        *index: Any,
        shape: Sequence[Size],
        combine: ops.Op | None = None,
        checked: bool = True,
    ) -> None:
        _expect_dtype(target.dtype, x)
        lengths = [self.size(length) for length in shape]
        self._expect_broadcast(node.args[1:], lengths)
        positions = tuple(p.ravel() for p in self._index(target, index, lengths, checked))
        values = np.broadcast_to(x, lengths).flatten()
        if combine is None or combine.ufunc is None:
            target[positions] = values
        else:
            combine.ufunc.at(target, positions, *[values][: combine.arity - 1])

    def _place(self, node: Node, target: Array, mask: Array, x: Any) -> None:
        _expect_dtype(target.dtype, x)
        counted = np.ndim(x) > target.ndim - mask.ndim and node.args[2].type.shape[0] != 1
        if counted and len(x) != np.count_nonzero(mask):
            raise CheckFailed
        target[mask.copy()] = np.array(x)

    def _store(self, node: Node, target: Array, scalar: Any, index: Sequence[Size]) -> None:
        _expect_dtype(target.dtype, scalar)
        target[self._index(target, index, (), False)] = scalar

    def _load(self, node: Node, x: Array, index: Sequence[Size]) -> Any:
        return x[self._index(x, index, (), False)]

    def _size(self, node: Node, size: Size) -> int:
        return self.size(size)

    def _float_to_int(self, node: Node, x: float) -> int:
        if not -(2.0**63) <= x < 2.0**63:
            raise CheckFailed
        return int(x)

    def _check(self, node: Node, condition: Any) -> None:
        if isinstance(condition, Condition):
            condition = Condition(self.size(condition.size), condition.relation).truth()
        if not condition:
            raise CheckFailed


def _follow(returned: Any, path: Sequence[int]) -> Any:
    for step in path:
        returned = returned[step]
    return returned


def _in_range(positions: Array, length: int) -> bool:
    return bool(((positions >= 0) & (positions < length)).all())


def _expect(holds: bool, value: Any, found: Any) -> None:
    if not holds:
        layout = f" with strides {found.strides}" if isinstance(found, np.ndarray) else ""
        raise TypeMismatch(f"{value!r} does not describe {found!r}{layout}")


def _expect_dtype(dtype: np.dtype[Any], *operands: Any) -> None:
    for operand in operands:
        _expect(np.asarray(operand).dtype == dtype, dtype, operand)
