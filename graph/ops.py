"""The table of ops.

A traced graph holds only control flow and `CALL`, the user's own call. A call that can be lowered
carries an expansion into the primitives below; one without is a library call.

Primitives convert nothing implicitly. Their operands are values, NumPy or Python scalar constants,
and sizes where a row says so. The result's type gives its shape and layout, and says whether a
result of no dimensions is a scalar or an array. A primitive that `can_fail` never raises: compiled
code stops, and replay runs the user's call to get Python's own result or exception.
"""

from __future__ import annotations

import enum
import functools

import attrs
import numpy as np


class Kind(enum.Enum):
    CONTROL = enum.auto()
    CALL = enum.auto()
    ELEMENTWISE = enum.auto()  # on scalars, or on arrays that broadcast to the result's shape
    VIEW = enum.auto()  # the result shares the memory of the first operand
    ARRAY = enum.auto()  # any other new array, or a reduction to a scalar
    WRITE = enum.auto()  # changes the memory of the first operand
    SCALAR = enum.auto()


@attrs.frozen(eq=False, repr=False)
class Op:
    name: str
    kind: Kind
    ufunc: np.ufunc | None = None  # the meaning of an elementwise op, and its test oracle
    can_fail: bool = False
    borrowed: bool = False  # see `borrow`
    silent: bool = False  # see `silenced`

    def __repr__(self) -> str:
        return self.name

    @property
    def arity(self) -> int:
        assert self.ufunc is not None
        return self.ufunc.nin


OPS: dict[str, Op] = {}


def define(name: str, kind: Kind, ufunc: np.ufunc | None = None, *, can_fail: bool = False) -> Op:
    assert name not in OPS, name
    OPS[name] = Op(name, kind, ufunc, can_fail)
    return OPS[name]


@functools.cache
def silenced(op: Op) -> Op:
    """The same arithmetic, in a function that reports no float errors."""
    return attrs.evolve(op, silent=True)


BORROWED: dict[str, Op] = {}


def borrow(ufunc: np.ufunc) -> Op:
    """The elementwise op that calls a ufunc's own compiled loop, and so has its very results.

    Operands and result share one float or complex dtype. It signals no float error.
    """
    name = f"borrowed_{ufunc.__name__}"
    return BORROWED.setdefault(name, Op(name, Kind.ELEMENTWISE, ufunc, borrowed=True, silent=True))


# Control flow. Every region ends in JUMP, EXIT or a LOOP with no trip count. A value is visible
# from its definition to the end of its region. JUMP and LOOP may pass a scalar constant, or None
# for a value that nothing will read.

# block() {body} -> results: left by a JUMP to its label, which passes the results.
BLOCK = define("block", Kind.CONTROL)
# loop(trips, *initial) {counter, *carried: body} -> carried: a JUMP to its label starts the next
# pass. `counter` runs from 0; after `trips` passes (an int, an int value, or None for no limit)
# control goes on below with the carried values.
LOOP = define("loop", Kind.CONTROL)
# if(condition, expected=) {arm}: runs the arm when the Python bool `condition` is `expected`.
IF = define("if", Kind.CONTROL)
# jump(*values): to the enclosing BLOCK or LOOP that has the same label.
JUMP = define("jump", Kind.CONTROL)
# exit(*values, index=): the graph returns `(index, *values)`.
EXIT = define("exit", Kind.CONTROL)

CALL = define("call", Kind.CALL)

# Elementwise ops take operands of the dtypes of one of their ufunc's loops, and are found by name
# in OPS. An axis broadcasts only if it is missing or its length is the literal 1. With
# `warn_overflow=True` integer overflow warns, as it does between NumPy scalars. Integer `power`
# needs an exponent already checked not to be negative.
_UFUNCS = """
    add subtract multiply divide floor_divide remainder fmod power negative positive absolute fabs
    sign square reciprocal sqrt cbrt conjugate minimum maximum fmin fmax copysign heaviside
    nextafter floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2
    sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh
    deg2rad rad2deg equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor logical_not isnan isinf isfinite signbit bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift bitwise_count gcd lcm
"""
for _name in _UFUNCS.split():
    define(_name, Kind.ELEMENTWISE, getattr(np, _name))
for _name in ("erf", "erfc", "lgamma"):  # as in C
    define(_name, Kind.ELEMENTWISE)

# cast(x): to the result's dtype, as `astype`. With the same dtype it copies, broadcasts, or turns
# a scalar into an array or a Python number into a NumPy scalar, and back.
CAST = define("cast", Kind.ELEMENTWISE)
WHERE = define("where", Kind.ELEMENTWISE)  # where(bool, x, y)
CLIP = define("clip", Kind.ELEMENTWISE)  # clip(x, low, high), as NumPy's ufunc
REAL = define("real", Kind.ELEMENTWISE)
IMAG = define("imag", Kind.ELEMENTWISE)
MANTISSA = define("mantissa", Kind.ELEMENTWISE)  # the two results of frexp
EXPONENT = define("exponent", Kind.ELEMENTWISE)
# Between float32 and the bits of a bfloat16, held in a uint16. Ties round to even.
TO_BFLOAT16 = define("to_bfloat16", Kind.ELEMENTWISE)
FROM_BFLOAT16 = define("from_bfloat16", Kind.ELEMENTWISE)
# held(x): x, but no gradient passes. Only rules for tensors use it, and no renderer sees it.
HELD = Op("held", Kind.ELEMENTWISE)
MAKE_COMPLEX = define("make_complex", Kind.ELEMENTWISE)  # make_complex(real, imag)

# view(x, index=): element AXES of the result is x[index]; one size per axis of x, affine in AXES
# and in range. Slices, transposes, new axes, broadcasts, flips, diagonals and windows.
VIEW = define("view", Kind.VIEW)
# reshape(x): the same elements in C order. Only where the result's strides express that.
RESHAPE = define("reshape", Kind.VIEW)
# reinterpret(x, offset=): the memory `offset` bytes past x's first element, under any type.
REINTERPRET = define("reinterpret", Kind.VIEW)

EMPTY = define("empty", Kind.ARRAY)
# iota(size=): an int64 array whose element AXES is `size`.
IOTA = define("iota", Kind.ARRAY)
# pack(*scalars): an array of these elements, in C order.
PACK = define("pack", Kind.ARRAY)
# concatenate(*arrays, axis=)
CONCATENATE = define("concatenate", Kind.ARRAY)
# gather(x, *index): element AXES of the result is x[index]. Each index is a size over AXES, in
# range but not necessarily affine, or an integer array that broadcasts to the result's shape.
# Those wrap once if negative, and fail the op if out of range, unless `checked=False`.
GATHER = define("gather", Kind.ARRAY, can_fail=True)
# reduce(x, combine=, axes=): `combine` is a commutative elementwise op. The result has the dtype
# of x, and keeps the axes with length 1 if it has x's rank. Without an identity, no axis is empty.
REDUCE = define("reduce", Kind.ARRAY)
# arg_reduce(x, combine=, axes=): as argmax or argmin, for `maximum` or `minimum`; the position
# counts through `axes` in C order.
ARG_REDUCE = define("arg_reduce", Kind.ARRAY)
# scan(x, combine=, axis=): inclusive, and in order. With `from_first=True` it starts from the first
# element as it is, and `combine` may be any binary op.
SCAN = define("scan", Kind.ARRAY)
# matmul(a, b): as numpy.matmul, for one dtype.
MATMUL = define("matmul", Kind.ARRAY)
# compress(x, mask): x[mask], for a mask over x's leading axes. It binds the result's length.
COMPRESS = define("compress", Kind.ARRAY)

# assign(target, x): target[...] = x, which broadcasts and is read whole before any write.
ASSIGN = define("assign", Kind.WRITE)
# scatter(target, x, *index, shape=, combine=): for AXES over `shape` in C order, target[index]
# becomes x[AXES], or is combined with it; a unary `combine` ignores x. Indices are as for gather; a
# failure writes nothing.
SCATTER = define("scatter", Kind.WRITE, can_fail=True)
# place(target, mask, x): target[mask] = x, for a mask over the leading axes. If x has that
# selection's rank and a first length other than the literal 1, it fails unless the counts agree.
PLACE = define("place", Kind.WRITE, can_fail=True)
# store(target, scalar, index=): one element, at sizes that are in range.
STORE = define("store", Kind.WRITE)

# load(x, index=): one element, at sizes that are in range.
LOAD = define("load", Kind.SCALAR)
# size(size=): that size as a Python int.
SIZE = define("size", Kind.SCALAR)
# check(condition): fails unless a `Condition`, or a bool scalar, holds.
CHECK = define("check", Kind.SCALAR, can_fail=True)
