"""Python's operators on arrays and NumPy scalars."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from framefuse.graph import ops
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy import ufuncs
from framefuse.tracer.dialects.numpy.broadcasting import elementwise
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS, expands
from framefuse.tracer.dialects.numpy.terms import NUMPY_VERSION, Namespace, Term

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_OTHERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
    "inv": np.invert,
    "divmod": np.divmod,
}
_WARN_ON_OVERFLOW = (np.add, np.subtract, np.multiply, np.negative, np.absolute)


def _operate(ufunc: np.ufunc, xp: Namespace, *args: Any, **options: Any) -> Any:
    if not any(isinstance(x, Term) and x.is_array for x in args):
        if any(type(x) in (list, tuple, range) for x in args):
            raise NoRule("a sequence may be repeated, not multiplied")
        return _operate_on_scalars(ufunc, xp, *map(xp.term, args))
    if ufunc is np.power and len(args) == 2 and isinstance(args[0], Term):
        shortcut = _power_shortcut(*args)
        if shortcut is not None:
            return EXPANSIONS[shortcut](xp, args[0], **options)
    return EXPANSIONS[ufunc.__name__](xp, *args, **options)


def _power_shortcut(base: Term, exponent: Any) -> str | None:
    """The ufunc that `**` calls in place of `power`."""
    if base.dtype.kind == "b":
        raise NoRule("the dtype of a power of booleans depends on the exponent")
    is_numpy_scalar = isinstance(exponent, Term | np.generic) and not base.xp.term(exponent).is_weak
    if is_numpy_scalar and not exponent.ndim and NUMPY_VERSION < (2, 3):
        raise NoRule("the dtype of the power depends on the exponent's value")
    if base.dtype.kind not in "fc" or type(exponent) not in (int, float):
        return None
    return "sqrt" if exponent == 0.5 else "reciprocal" if exponent == -1 else None


def _operate_on_scalars(ufunc: np.ufunc, xp: Namespace, *operands: Term) -> Any:
    if ufunc is np.matmul or len(operands) != ufunc.nin:
        raise NoRule("not an operation on scalars")
    if operands[0].cls is complex and operands[-1].cls is np.float64:
        # A float64 is a Python float, so the complex number's own method answers.
        if ufunc not in (np.add, np.subtract, np.multiply):
            raise NoRule("Python's complex arithmetic")
        return xp.python(EXPANSIONS[ufunc.__name__](xp, *operands), complex)
    if ufunc in _WARN_ON_OVERFLOW and operands[0].cls is not np.bool_:
        dtype = ufuncs.resolve(xp, ufunc, operands)[-1]
        # With no operand of the result's dtype, NumPy takes the silent path of arrays.
        if dtype.kind in "iu" and any(x.dtype == dtype and not x.is_weak for x in operands):
            converted = [x.to(dtype) for x in operands]
            return elementwise(ops.OPS[ufunc.__name__], dtype, *converted, warn_overflow=True)
    return EXPANSIONS[ufunc.__name__](xp, *operands)


def _operate_in_place(ufunc: np.ufunc, xp: Namespace, target: Any, other: Any) -> Any:
    if isinstance(target, Term) and target.is_array:
        return _operate(ufunc, xp, target, other, out=target)
    return _operate(ufunc, xp, target, other)


for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    expands(f"operator.{_name}")(functools.partial(_operate, _ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    expands(f"operator.i{_name.rstrip('_')}")(functools.partial(_operate_in_place, _ufunc))

IN_PLACE = frozenset(f"operator.i{name.rstrip('_')}" for name in _ARITHMETIC)


@expands("operator.contains")
def contains(xp: Namespace, container: Any, item: Any) -> Term:
    if not isinstance(container, Term):
        raise NoRule("not an array")
    return xp.python(xp.any(xp.equal(xp.ndarray(container), item)).element(), bool)
