"""What rules are written in: terms with NumPy's operators, which emit primitives."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import Builder
from framefuse.graph.ir import Label, Node, Region, Value, map_leaves
from framefuse.graph.ops import Op
from framefuse.graph.sizes import AXES, Size
from framefuse.graph.types import ArrayType, ScalarType, Type, contiguous_strides

Shape = tuple[Size, ...]
DType = np.dtype[Any]

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_PREDICATES = frozenset("equal not_equal less less_equal greater greater_equal isfinite".split())


def _operator(name: str) -> Callable[..., Term]:
    return lambda self, *others: self.xp.apply(name, self, *others)


def _reflected(name: str) -> Callable[..., Term]:
    return lambda self, other: self.xp.apply(name, other, self)


class Term:
    """An array, a scalar or a scalar constant. Operations give new arrays, in C order."""

    __array_ufunc__ = None

    def __init__(self, xp: Emitter, operand: Any) -> None:
        self.xp, self.operand = xp, operand
        self.is_constant = not isinstance(operand, Value)
        self.type: Any = ScalarType(type(operand)) if self.is_constant else operand.type
        self.is_array = isinstance(self.type, ArrayType)
        self.dtype: DType = self.type.dtype
        self.shape: Shape = getattr(self.type, "shape", ())
        self.ndim = len(self.shape)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __neg__, __abs__ = _operator("negative"), _operator("absolute")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __invert__ = _operator("logical_not")

    def to(self, dtype: DType) -> Term:
        """As a NumPy value of that dtype. A real dtype drops an imaginary part."""
        if self.dtype == dtype and (self.is_array or not self.type.is_python):
            return self
        if self.is_constant:
            return Term(
                self.xp, dtype.type(self.operand if dtype.kind == "c" else self.operand.real)
            )
        if self.dtype.kind == "c" and dtype.kind != "c":
            return self.part("real").to(dtype)
        return self.xp.new(ops.CAST, self, dtype=dtype, shape=self.shape)

    def part(self, name: str) -> Term:
        """The "real" or "imag" part of a complex term."""
        dtype = np.dtype(self.dtype.char.lower())
        return self.xp.new(ops.OPS[name], self.to(self.dtype), dtype=dtype, shape=self.shape)

    def copy(self, shape: Shape | None = None) -> Term:
        """A new array, broadcast to `shape` if that is given."""
        kind = self.xp.array_type(self.dtype, self.shape if shape is None else shape)
        return self.xp.emit_term(ops.CAST, self.to(self.dtype), type=kind)

    def stretch(self, shape: Shape) -> Term:
        return self if self.shape == shape else self.copy(shape)

    def view(self, shape: Sequence[Size], index: Sequence[Size]) -> Term:
        """The view whose element AXES is `self[index]`."""
        base = self if self.is_array else self.copy()
        if tuple(shape) == self.shape and tuple(index) == AXES[: self.ndim]:
            return base
        offset = sum(position * stride for position, stride in zip(index, base.type.strides))
        strides = tuple(sizes.split_linear(offset, axis)[0] for axis in AXES[: len(shape)])  # type: ignore[index]
        return base._alias(ops.VIEW, shape, strides, index=tuple(index))

    def _alias(self, op: Op, shape: Sequence[Size], strides: Shape, **options: Any) -> Term:
        base = self.type
        kind = ArrayType(self.dtype, (*shape,), strides, base.library, base.device, base.writeable)
        return self.xp.emit_term(op, self, type=kind, **options)

    def fit(self, shape: Shape) -> Term:
        """Under other names for the same lengths."""
        return self if self.shape == shape else self.view(shape, AXES[: self.ndim])

    def reshape(self, shape: Shape) -> Term:
        if self.shape == shape:
            return self
        is_dense = self.is_array and self.type.strides == contiguous_strides(self.shape)
        base = self if is_dense else self.copy()
        return base._alias(ops.RESHAPE, shape, contiguous_strides(shape))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Term:
        index: list[Size] = list(AXES[: self.ndim])
        index[axis] = start + step * AXES[axis]
        return self.view(replaced(self.shape, axis, length), index)

    def flip(self, axis: int) -> Term:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def with_axes(self, axes: Sequence[int]) -> Term:
        """With axes of length 1 at these places of the result."""
        if not self.ndim:
            return self  # it broadcasts as it is
        kept = [axis for axis in range(self.ndim + len(axes)) if axis not in axes]
        lengths = dict(zip(kept, self.shape, strict=True))
        shape = [lengths.get(axis, 1) for axis in range(self.ndim + len(axes))]
        return self.view(shape, [AXES[axis] for axis in kept])

    @property
    def mT(self) -> Term:
        *batch, rows, columns = AXES[: self.ndim]
        return self.view([*self.shape[:-2], *self.shape[:-3:-1]], [*batch, columns, rows])

    def element(self, index: Sequence[Size]) -> Term:
        """On a device it stays there, as an array with no axes."""
        if not self.is_array:
            return self
        if not self.xp.has_scalars:
            return self.view((), index).copy()
        return self.xp.new(ops.LOAD, self, dtype=self.dtype, index=tuple(index))

    def reduce(self, name: str, axes: Sequence[int], *, keepdims: bool = False) -> Term:
        if not axes:
            return self
        lengths = enumerate(self.shape)
        shape = tuple(1 if k in axes else n for k, n in lengths if keepdims or k not in axes)
        options = {"combine": ops.OPS[name], "axes": tuple(axes)}
        return self.xp.new(ops.REDUCE, self, dtype=self.dtype, shape=shape, **options)

    def scan(self, name: str, axis: int) -> Term:
        options = {"combine": ops.OPS[name], "axis": axis}
        return self.xp.new(ops.SCAN, self, dtype=self.dtype, shape=self.shape, **options)

    def sum_to(self, shape: Shape) -> Term:
        """Undo the broadcasting of that shape."""
        extra = self.ndim - len(shape)
        stretched = [k for k, n in enumerate(shape, extra) if n == 1 and self.shape[k] != 1]
        if not stretched:
            return self.reduce("add", range(extra)).fit(shape)
        total = self.reduce("add", [*range(extra), *stretched], keepdims=True)
        return total.view(shape, [*[0] * extra, *AXES[: len(shape)]])

    def __matmul__(self, other: Term) -> Term:
        rows = self.shape[-2:-1]
        columns = other.shape[-1:] if other.ndim > 1 else ()
        shape = (*broadcast(self.shape[:-2], other.shape[:-2]), *rows, *columns)
        return self.xp.new(ops.MATMUL, self, other, dtype=self.dtype, shape=shape)

    def assign(self, source: Term) -> None:
        self.xp.emit(ops.ASSIGN, self.operand, source.operand)

    def store(self, index: Sequence[Size], scalar: Term) -> None:
        if scalar.is_array and self.xp.has_scalars:
            scalar = scalar.element(())
        if self.xp.has_scalars:
            self.xp.emit(ops.STORE, self.operand, scalar.operand, index=tuple(index))
        else:
            self.view((), index).assign(scalar)

    def gather(self, shape: Shape, index: Sequence[Any], **options: Any) -> Term:
        kind = self.xp.array_type(self.dtype, shape)
        return self.xp.emit_term(ops.GATHER, self, *index, type=kind, **options)

    def scatter(self, source: Term, shape: Shape, index: Sequence[Any], **options: Any) -> None:
        self.xp.emit(ops.SCATTER, *operands((self, source, *index)), shape=shape, **options)


class Zeros(enum.Enum):
    """What an adjoint of zero makes of an infinite or undefined derivative."""

    PLAIN = enum.auto()  # NaN, as in PyTorch
    ABSORBING = enum.auto()  # zero
    SMOOTH = enum.auto()  # zero, by longer code that can be differentiated in turn


class Emitter(Builder):
    """Adds bare primitives to `nodes`. Other attributes are the elementwise ops: `xp.cos(x)`."""

    def __init__(self, library: str, device: str, zeros: Zeros) -> None:
        super().__init__()
        self.library, self.device, self.zeros = library, device, zeros
        self.has_scalars = library == "numpy"  # else a result with no axes is an array

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in ops.OPS:
            raise AttributeError(name)
        return lambda *args: self.apply(name, *args)

    @contextlib.contextmanager
    def into(self, nodes: list[Node]) -> Iterator[None]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer

    def array_type(self, dtype: DType, shape: Shape) -> ArrayType:
        return ArrayType(dtype, shape, contiguous_strides(shape), self.library, self.device)

    def result_type(self, dtype: DType, shape: Shape) -> Type:
        if shape or not self.has_scalars:
            return self.array_type(dtype, shape)
        return ScalarType(dtype.type)

    def emit_term(self, op: Op, *args: Any, type: Type, **options: Any) -> Term:
        return Term(self, self.emit(op, *operands(args), type=type, **options))

    def new(self, op: Op, *args: Any, dtype: DType, shape: Shape = (), **options: Any) -> Term:
        return self.emit_term(op, *args, type=self.result_type(dtype, shape), **options)

    def convert(self, term: Term, kind: Type) -> Any:
        """An operand of exactly that type, for a jump or a tape."""
        if term.type == kind:
            return term.operand
        if term.is_array and isinstance(kind, ScalarType):
            term = self.emit_term(ops.LOAD, term, type=ScalarType(term.dtype.type), index=())
        return term.operand if term.type == kind else self.emit(ops.CAST, term.operand, type=kind)

    def effect(self, function: Any, *args: Any, returns: Type | None = None) -> Any:
        """A call, in program order, on containers of our own."""
        return self.library_call(function, operands(args), {}, returns, effect=True, can_fail=False)

    def choice(self, flag: Value) -> tuple[Node, tuple[list[Node], list[Node]]]:
        """A block, still to be added, and the nodes that it runs if `flag` is true and false."""
        arm = Region()
        body = Region(nodes=[Node(ops.IF, (flag,), {"expected": True}, region=arm)])
        block = Node(ops.BLOCK, region=body, label=Label(), location=self.location)
        return block, (arm.nodes, body.nodes)

    def zero(self, dtype: DType) -> Term:
        return Term(self, dtype.type(0))

    def empty(self, dtype: DType, shape: Shape) -> Term:
        return self.emit_term(ops.EMPTY, type=self.array_type(dtype, shape))

    def iota(self, shape: Shape, position: Size) -> Term:
        return self.emit_term(ops.IOTA, type=self.array_type(INT64, shape), size=position)

    def concatenate(self, pieces: Sequence[Term], axis: int) -> Term:
        pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
        return self.new(ops.CONCATENATE, *pieces, dtype=pieces[0].dtype, shape=shape, axis=axis)

    def apply(self, name: str, *args: Any) -> Term:
        """An elementwise op, in the widest dtype among the terms. Python numbers adopt it."""
        mask, args = (args[:1], args[1:]) if name == "where" else ((), args)
        dtype = np.result_type(*(x.dtype if isinstance(x, Term) else x for x in args))
        terms = [*mask, *((x if isinstance(x, Term) else Term(self, x)).to(dtype) for x in args)]
        op = ops.OPS[name]
        if all(x.is_constant for x in terms) and (op.ufunc is not None or mask):
            with np.errstate(all="ignore"):
                return Term(self, np.asarray((op.ufunc or np.where)(*operands(terms)))[()])
        if name in _PREDICATES or name.startswith("is"):
            dtype = BOOL
        elif name == "absolute":
            dtype = np.dtype(dtype.char.lower())
        elif name == "make_complex":
            dtype = np.dtype(dtype.char.upper())
        return self.new(op, *terms, dtype=dtype, shape=broadcast(*(x.shape for x in terms)))


def operands(structure: Any) -> Any:
    return map_leaves(lambda leaf: leaf.operand if isinstance(leaf, Term) else leaf, structure)


def replaced(shape: Shape, axis: int, length: Size) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    """Of shapes that are known to agree wherever they are not the literal 1."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            result[axis] = length if result[axis] == 1 else result[axis]
    return tuple(result)
