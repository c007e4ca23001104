"""Scalar primitives on the host, between launches: Python functions of Python and NumPy numbers.

One that fails returns None.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.backends.triton.elementwise import COMPARISONS
from framefuse.graph import ops, python_ops
from framefuse.graph.ir import Node, Value, dtype_of
from framefuse.graph.ops import Kind, Op

Function = Callable[..., Any]


def _checked(function: Function) -> Function:
    def call(*operands: Any) -> Any:
        try:
            result = function(*operands)
        except (ArithmeticError, ValueError):
            return None
        return result if type(result) is float or -(2**63) <= result < 2**63 else None

    return call


def _difference(n: int, x: float) -> float:
    return x if math.isnan(x) else float((n > x) - (n < x))


_PYTHON_OPS: dict[Op, Function] = {
    python_ops.CHECKED_ADD: _checked(operator.add),
    python_ops.CHECKED_SUBTRACT: _checked(operator.sub),
    python_ops.CHECKED_MULTIPLY: _checked(operator.mul),
    python_ops.CHECKED_FLOOR_DIVIDE: _checked(operator.floordiv),
    python_ops.CHECKED_LEFT_SHIFT: _checked(lambda a, n: a << min(n, 64)),
    python_ops.CHECKED_POWER: _checked(lambda a, n: a**n if 0 <= n < 64 else 2**63),
    python_ops.FLOAT_TO_INT: _checked(int),
    python_ops.EXACT_FLOAT: lambda n: float(n) if abs(n) <= 2**53 else None,
    python_ops.EXACT_DIFFERENCE: _difference,
    python_ops.COMPLEX_DIVIDE: operator.truediv,
}

_WITHOUT_UFUNC: dict[str, Function] = {
    "where": lambda condition, then, otherwise: then if condition else otherwise,
    "clip": np.clip,
    "real": np.real,
    "imag": np.imag,
    "make_complex": complex,
    "erf": math.erf,
    "erfc": math.erfc,
}

# Many times quicker than the ufuncs, and the same on floats.
_OPERATORS: dict[str, Function] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": operator.abs,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_SYMBOLS = {
    name: f"{{0}} {symbol} {{1}}"
    for name, symbol in {"add": "+", "subtract": "-", "multiply": "*", **COMPARISONS}.items()
}
_CHECKED_SYMBOLS = {ops.OPS[f"checked_{n}"]: _SYMBOLS[n] for n in ("add", "subtract", "multiply")}


def scalar_function(node: Node) -> Function | None:
    """What computes the primitive from its `args`, if the host can."""
    if node.op is python_ops.LIBM:
        name = node.kwargs["function"]
        return _checked(getattr(math, name)) if hasattr(math, name) else None
    if node.op.kind is not Kind.ELEMENTWISE:
        return _PYTHON_OPS.get(node.op)
    cls, dtypes = node.result.type.cls, [dtype_of(operand) for operand in node.args]
    if node.op is ops.CAST:
        return _cast(dtypes[0], cls)
    exact = node.op.ufunc or _WITHOUT_UFUNC.get(node.op.name)
    if exact is None:
        return None
    quick = _OPERATORS.get(node.op.name)
    if quick and node.kwargs.get("warn_overflow"):
        return lambda *operands: quick(*(d.type(x) for d, x in zip(dtypes, operands)))
    if node.result.type.is_python:  # Python's numbers never warn
        exact = np.errstate(all="ignore")(exact)
    is_same = all(dtype.kind == "f" or (dtype.kind in "iu" and cls is bool) for dtype in dtypes)
    first_try = quick if quick and is_same else exact

    def compute(*operands: Any) -> Any:
        try:
            return cls(first_try(*operands))
        except ZeroDivisionError:
            return cls(exact(*operands))

    return compute


def python_expression(node: Node) -> str | None:
    """A template of the operands, where Python's own operator means the same and cannot raise.

    That of a primitive that can fail may give an int that does not fit.
    """
    if node.op.name not in _SYMBOLS and node.op not in _CHECKED_SYMBOLS:
        return None
    classes = {arg.type.cls if isinstance(arg, Value) else type(arg) for arg in node.args}
    if node.op in _CHECKED_SYMBOLS:
        return _CHECKED_SYMBOLS[node.op] if classes == {int} else None
    result, template = node.result.type.cls, _SYMBOLS[node.op.name]
    is_exact = classes == {float} or (classes == {int} and result is bool)
    return template if is_exact and result in (float, bool) else None


def _cast(source: np.dtype[Any], cls: Any) -> Function:
    if np.can_cast(source, cls) or source.kind == np.dtype(cls).kind == "f":
        return cls
    return lambda number: cls(np.asarray(number, source).astype(cls)[()])
