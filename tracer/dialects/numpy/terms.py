"""What rules are written in: terms, which stand for arrays and numbers, and their namespace."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops, sizes
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Node, Value, map_leaves
from framefuse.graph.ops import Op
from framefuse.graph.sizes import AXES, Condition, Expr, Size
from framefuse.graph.types import (
    INT,
    PYTHON_SCALARS,
    ArrayType,
    ObjectType,
    ScalarType,
    contiguous_strides,
    is_native,
    scalar_type_of,
)
from framefuse.tracer.dialects.numpy import layout
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS

Shape = tuple[Size, ...]
DType = np.dtype[Any]

BOOL, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, "? i8 u8 f2 f4 f8".split())
NUMPY_VERSION = tuple(map(int, np.__version__.split(".")[:2]))

_MAX_ELEMENTS = 2**46
_MAX_OFFSET = 2**31  # from which `diagonal` raises
_MAX_LISTED = 8  # elements of a vector that stands for a shape or the like
_LOOK_BACK = 64  # nodes searched for a result to reuse; a bound keeps tracing linear


def _forward(name: str) -> Callable[..., Term]:
    return lambda self, *others: EXPANSIONS[name](self.xp, self, *others)


def _reflected(name: str) -> Callable[..., Term]:
    return lambda self, other: EXPANSIONS[name](self.xp, other, self)


class Term:
    """A graph value or a scalar constant, with NumPy's operators.

    cls: the class of a scalar; None for an array.
    given: it is an operand of the user's call, and so defined outside the expansion.
    """

    __slots__ = ("cls", "dtype", "given", "operand", "shape", "strides", "xp")
    __array_ufunc__ = None
    cls: type | None
    dtype: DType
    shape: Shape
    strides: Shape

    def __init__(self, xp: Namespace, operand: Any, *, given: bool = False) -> None:
        self.xp, self.operand, self.given = xp, operand, given
        kind = operand.type if isinstance(operand, Value) else ScalarType(type(operand))
        self.dtype = kind.dtype
        if isinstance(kind, ArrayType):
            self.cls, self.shape, self.strides = None, kind.shape, kind.strides
        else:
            self.cls, self.shape, self.strides = kind.cls, (), ()

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __mod__ = _forward("floor_divide"), _forward("remainder")
    __and__, __or__, __invert__ = (
        _forward("bitwise_and"),
        _forward("bitwise_or"),
        _forward("invert"),
    )
    __neg__, __abs__, __matmul__ = _forward("negative"), _forward("absolute"), _forward("matmul")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __getitem__, __setitem__ = _forward("operator.getitem"), _forward("operator.setitem")
    __iter__ = None

    def __bool__(self) -> bool:
        """An option such as `keepdims` is needed while tracing."""
        return bool(self.xp.static(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_array(self) -> bool:
        return self.cls is None

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.operand, Value)

    @property
    def is_weak(self) -> bool:
        """Whether it adopts the precision of the other operands, as Python numbers do."""
        return self.cls in (int, float, complex)

    @property
    def writeable(self) -> bool:
        return self.is_array and self.operand.type.writeable

    def to(self, dtype: DType) -> Term:
        """As that dtype, and no longer weak. A Python int that does not fit raises."""
        if self.dtype.char == dtype.char and self.cls not in PYTHON_SCALARS:
            return self
        if self.dtype.kind == "c" and dtype.kind not in "bc":
            raise NoRule("discarding an imaginary part warns")
        if self.is_constant:
            return self._convert_constant(dtype)
        source = self
        if self.cls is int and dtype.kind in "iu":
            for condition in within(self.operand.size, dtype):
                self.xp.require(condition)
        elif self.cls is int and dtype.kind in "fc" and dtype != FLOAT64:
            source = self.to(FLOAT64)  # NumPy rounds twice too
        order = layout.order_like(self)
        return self.xp.new(
            ops.CAST, source, dtype=dtype, shape=self.shape, order=order, array=self.is_array
        )

    def _convert_constant(self, dtype: DType) -> Term:
        try:
            with np.errstate(all="raise", under="ignore"):
                return Term(self.xp, np.array(self.operand, dtype)[()])
        except FloatingPointError:  # NumPy warns of it on every call
            return self.xp.stand_in(dtype, ())
        except (OverflowError, ValueError) as error:
            raise WouldRaise(str(error)) from None

    def copy(self, order: Sequence[int] | None = None, dtype: DType | None = None) -> Term:
        """A new array, in C order unless told otherwise."""
        dtype = self.dtype if dtype is None else dtype
        lossy = self.dtype.kind == "c" and dtype.kind != "c"
        source = self.to(dtype) if lossy or not self.is_array else self
        return self.xp.new(ops.CAST, source, dtype=dtype, shape=self.shape, order=order, array=True)

    def view(self, shape: Sequence[Size], index: Sequence[Size], *, writeable: bool = True) -> Term:
        """The view whose element AXES is `self[index]`."""
        _check_rank(len(shape))
        base = self if self.is_array else self.copy()
        strides: list[Size] = [0] * len(shape)
        for position, stride in zip(index, base.strides, strict=True):
            mentioned = sizes.symbols(position)
            for axis in range(len(shape)):
                if AXES[axis] in mentioned:
                    parts = sizes.split_linear(position, AXES[axis])
                    assert parts is not None
                    strides[axis] += parts[0] * stride
        return base.alias(ops.VIEW, shape, strides, writeable=writeable, index=tuple(index))

    def alias(
        self,
        op: Op,
        shape: Sequence[Size],
        strides: Sequence[Size],
        *,
        dtype: DType | None = None,
        writeable: bool = True,
        **options: Any,
    ) -> Term:
        _check_rank(len(shape))
        base = self.operand.type
        dtype = self.dtype if dtype is None else dtype
        writeable = base.writeable and (writeable or base.library == "cupy")
        kind = ArrayType(dtype, tuple(shape), tuple(strides), base.library, base.device, writeable)
        return Term(self.xp, self.xp.builder.emit(op, self.operand, type=kind, **options))

    def permute(self, axes: Sequence[int]) -> Term:
        index = [AXES[axes.index(axis)] for axis in range(self.ndim)]
        return self.view([self.shape[axis] for axis in axes], index)

    def spread(self, axes: Sequence[int], ndim: int) -> Term:
        """With its axes at these places among `ndim`, for broadcasting."""
        if list(axes) == list(range(ndim - self.ndim, ndim)):
            return self
        lengths = dict(zip(axes, self.shape, strict=True))
        return self.view([lengths.get(axis, 1) for axis in range(ndim)], [AXES[a] for a in axes])

    def along(self, axis: int, key: Any) -> Term:
        """`self[:, :, key]`, with `key` at that axis."""
        return self[(*[slice(None)] * axis, key)]

    def element(self) -> Term:
        """The only element, as a scalar."""
        if not self.is_array:
            return self
        return self.xp.new(ops.LOAD, self, dtype=self.dtype, index=(0,) * self.ndim)


def _check_rank(ndim: int) -> None:
    if ndim > sizes.MAX_NDIM:
        raise WouldRaise("too many dimensions")


def within(size: Size, dtype: DType) -> list[Condition]:
    """What it takes for an int64 to fit an integer dtype."""
    low, high = limits(dtype)
    above = [sizes.at_most(low, size)] if low > -(2**63) else []
    return above + ([sizes.at_most(size, high)] if high < 2**63 - 1 else [])


@functools.cache
def limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


class Namespace:
    """The state of one call's expansion. Its other attributes are the rules: `xp.sum(x, 0)`.

    lowered: false once a rule has used a stand-in; the call then keeps only its types.
    silent: set by the rule of a function that reports no float errors.
    assumes: true once an assumption has been left to a check.
    """

    def __init__(self, builder: Builder, library: str) -> None:
        self.builder, self.library = builder, library
        self.device = "cuda" if library == "cupy" else "cpu"
        self.lowered, self.silent, self.assumes = True, False, False
        self._region = builder.nodes

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(EXPANSIONS[name], self)

    # Between the graph and terms

    def wrap(self, arguments: Any) -> Any:
        def wrap_leaf(leaf: Any) -> Any:
            numeric = isinstance(leaf, Value) and not isinstance(leaf.type, ObjectType)
            return Term(self, leaf, given=True) if numeric else leaf

        return map_leaves(wrap_leaf, arguments)

    def unwrap(self, result: Any) -> Any:
        def unwrap_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Expr):
                return self.builder.size_value(leaf)
            if not isinstance(leaf, Term):
                return leaf
            on_host = leaf.is_array or leaf.cls in PYTHON_SCALARS or self.library == "numpy"
            return leaf.operand if on_host else leaf.copy().operand

        return map_leaves(unwrap_leaf, result)

    def array_type(
        self, dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None
    ) -> ArrayType:
        _check_rank(len(shape))
        if math.prod(n if type(n) is int else 0 for n in shape) > _MAX_ELEMENTS:
            raise NoRule("NumPy has its own words for an array that no machine can hold")
        strides = contiguous_strides(shape, order)
        return ArrayType(dtype, tuple(shape), strides, self.library, self.device)

    def emit(self, op: Op, *args: Any, **options: Any) -> Any:
        operands = [item.operand if isinstance(item, Term) else item for item in args]
        return self.builder.emit(op, *operands, **options)

    def new(
        self,
        op: Op,
        *args: Any,
        dtype: DType,
        shape: Sequence[Size] = (),
        order: Sequence[int] | None = None,
        array: bool = False,
        **options: Any,
    ) -> Term:
        """A primitive's result: a dense array, or with no axes a scalar unless `array`."""
        on_device = self.device == "cuda" and op is not ops.LOAD
        if shape or array or (on_device and any(isinstance(a, Term) and a.is_array for a in args)):
            kind: Any = self.array_type(dtype, shape, order)
        else:
            kind = ScalarType(dtype.type)
        return Term(self, self.emit(op, *args, type=kind, **options))

    def stand_in(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Term:
        """A result that no primitive computes, which makes this a library call."""
        self.lowered = False
        return self.new(ops.EMPTY, dtype=dtype, shape=shape, order=order)

    def iota(self, shape: Sequence[Size], position: Size) -> Term:
        return self.new(ops.IOTA, dtype=INT64, shape=shape, array=True, size=position)

    def python(self, x: Term, cls: type) -> Term:
        """A scalar as a Python number, which is known to hold it."""
        if x.cls is cls:
            return x
        if x.is_constant:
            return Term(self, cls(x.operand))
        return Term(self, self.emit(ops.CAST, x, type=ScalarType(cls)))

    def recent_nodes(self) -> Iterator[Node]:
        """The nodes just before this call in its region, latest first."""
        return reversed(self._region[-_LOOK_BACK:])

    # Reading arguments

    def term(self, x: Any) -> Term:
        """Anything array-like. A scalar stays a scalar, and a Python number weak."""
        if isinstance(x, Term):
            return x
        if isinstance(x, Expr):
            return Term(self, self.builder.size_value(x))
        if type(x) is int or scalar_type_of(x) is not None:
            return Term(self, x)
        if type(x) in (list, tuple, range):
            return self.array(x)
        raise NoRule(f"a {type(x).__name__} is not a numeric array")

    def strong(self, x: Any) -> Term:
        """As `term`, with a Python number at its default dtype."""
        x = self.term(x)
        if x.cls is int and x.is_constant and scalar_type_of(x.operand) is None:
            raise NoRule("an int beyond 64 bits")
        return x.to(x.dtype)

    def ndarray(self, x: Any) -> Term:
        """For functions that treat a scalar otherwise than an array with no axes."""
        x = self.term(x)
        if not x.is_array:
            raise NoRule("a scalar in place of an array")
        return x

    def dtype(self, spec: Any, default: Any = FLOAT64) -> DType:
        if spec is None:
            return default
        if not isinstance(spec, np.dtype | type | str):
            raise NoRule("not a plain dtype")
        try:
            dtype = np.dtype(spec)
        except TypeError as error:
            raise WouldRaise(str(error)) from None
        if not is_native(dtype):
            raise NoRule(f"{dtype} is not a native numeric dtype")
        return dtype

    def common_dtype(self, *terms: Term) -> DType:
        return np.result_type(*(x.cls(0) if x.cls and x.is_weak else x.dtype for x in terms))

    def integer(self, x: Any) -> Size:
        """`operator.index(x)`, as a size."""
        if isinstance(x, Term) and x.is_constant:
            x = x.operand
        if isinstance(x, Expr):
            return x
        if type(x) is int or isinstance(x, np.integer):
            return int(x)
        if not isinstance(x, Term) or x.ndim or x.dtype.kind not in "iu":
            raise NoRule("not an integer")
        if x.cls is int:
            return x.operand.size
        if not x.given:
            raise NoRule("a length is computed from an array")
        return self._index_beforehand(x.operand).size

    def _index_beforehand(self, value: Value) -> Value:
        """A call of its own, so that its symbol is in scope for the types of this call."""
        if isinstance(value.type, ScalarType):
            for node in self.recent_nodes():
                if node.call and node.call.target is operator.index and node.args[0] is value:
                    if node.results and node.result.type == INT:
                        return node.result
        # CuPy's functions take its arrays as counts, although these have no `__index__`.
        is_on_device = getattr(value.type, "library", None) == "cupy"
        return self._beforehand(int if is_on_device else operator.index, value)

    def _beforehand(self, function: Any, value: Value, *constants: Any) -> Value:
        side = Builder()
        side.nodes, side.location = self._region, self.builder.location
        xp, rule = Namespace(side, self.library), EXPANSIONS[f"operator.{function.__name__}"]
        given = Term(xp, value)
        return side.call(
            function, [value, *constants], {}, lambda: rule(xp, given, *constants).operand
        )

    def static(self, x: Any) -> int:
        """An integer that shapes the graph itself, such as an axis."""
        if isinstance(x, Term) and not x.is_constant and x.cls is not int:
            raise NoRule("a number that depends on the data is needed while tracing")
        size = self.integer(x)
        return self.builder.specialise(size) if isinstance(size, Expr) else size

    def offset(self, x: Any) -> Size:
        """An integer that is added to positions, which must not overflow."""
        if getattr(x, "dtype", INT64) != INT64:
            raise NoRule("NumPy computes in the integer's own dtype")
        size = self.integer(x)
        self.assume(sizes.less(size, _MAX_OFFSET))
        self.assume(sizes.less(-_MAX_OFFSET, size))
        return size

    def integers(self, x: Any) -> list[Size]:
        """One integer, or a sequence or a short vector of them."""
        if isinstance(x, Term) and x.given and x.ndim == 1 and self.library == "numpy":
            if x.dtype.kind != "i" or x.shape[0] not in range(1, _MAX_LISTED + 1):
                raise NoRule("not a few integers")
            items = (
                self._beforehand(operator.getitem, x.operand, k) for k in range(self.static(x.size))
            )
            x = [Term(self, item, given=True) for item in items]
        return [self.integer(item) for item in (x if type(x) in (tuple, list, range) else [x])]

    def lengths(self, x: Any) -> Shape:
        lengths = tuple(self.integers(x))
        for length in lengths:
            self.require(sizes.at_most(0, length))
        return lengths

    def axis(self, axis: Any, ndim: int) -> int:
        axis = self.static(axis)
        if not -ndim <= axis < ndim:
            raise WouldRaise("axis out of bounds") if ndim else NoRule("an axis of a scalar")
        return axis % ndim

    def axes(self, axes: Any, ndim: int) -> tuple[int, ...]:
        """One axis, a sequence of distinct ones, or None for all."""
        if axes is None:
            return tuple(range(ndim))
        listed = axes if type(axes) in (tuple, list, range) else [axes]
        found = tuple(self.axis(axis, ndim) for axis in listed)
        if len(set(found)) < len(found):
            raise WouldRaise("repeated axis")
        return found

    # Questions about sizes

    def require(self, condition: Condition) -> None:
        self.builder.require(condition)

    def settle(self, condition: Condition, *, expect: bool) -> bool:
        """Whether it holds. Where the data decides, take the expected answer and check it."""
        holds = self.builder.decide(condition)
        if holds is None:
            self.builder.emit(ops.CHECK, condition if expect else ~condition)
        return expect if holds is None else holds

    def assume(self, condition: Condition | Term) -> None:
        """The expansion is right only if this holds; the library deals with the rest."""
        before = len(self.builder.nodes)
        if isinstance(condition, Condition):
            holds = self.settle(condition, expect=True)
        elif condition.is_constant:
            holds = bool(condition.operand)
        else:
            holds = True
            self.emit(ops.CHECK, (self.all(condition) if condition.ndim else condition).element())
        if not holds:
            raise NoRule("a case that the expansion does not cover")
        self.assumes |= len(self.builder.nodes) > before

    def same(self, a: Size, b: Size, *, expect: bool) -> bool:
        if isinstance(a, Expr) or isinstance(b, Expr):
            return a == b or self.settle(sizes.equal(a, b), expect=expect)
        return a == b

    def match(self, a: Size, b: Size) -> Size:
        """The call raises unless two lengths agree. Returns the simpler."""
        if not self.same(a, b, expect=True):
            raise WouldRaise("lengths differ")
        return a if isinstance(b, Expr) else b
