"""Attributes of arrays and scalars, and conversions to Python numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.types import COMPLEX, INT, PYTHON_SCALARS
from framefuse.tracer.dialects.numpy.broadcasting import as_element
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS, expands
from framefuse.tracer.dialects.numpy.terms import FLOAT64, INT64, Namespace, Term

_PYTHON_CLASS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_MAX_LISTED = 64  # elements that `tolist` unpacks in the graph


def _device(x: Term) -> str:
    if x.xp.library != "numpy":
        raise NoRule("an object of CuPy's")
    return "cpu"


ATTRIBUTES: dict[str, Callable[[Term], Any]] = {
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x: x.size,
    "dtype": lambda x: x.dtype,
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.dtype.itemsize,
    "device": _device,
    "T": lambda x: x.xp.transpose(x) if x.is_array else x,
    "mT": lambda x: x.xp.matrix_transpose(x),
    "real": lambda x: x.xp.real(x),
    "imag": lambda x: x.xp.imag(x),
}


@expands("operator.getattr")
def attribute(xp: Namespace, x: Any, name: Any) -> Any:
    if not isinstance(x, Term) or name not in ATTRIBUTES:
        raise NoRule("not an attribute that the type tells")
    return ATTRIBUTES[name](x)


@expands("operator.len")
def length(xp: Namespace, x: Any) -> Any:
    if not xp.term(x).ndim:
        raise WouldRaise("an object of no length")
    return xp.term(x).shape[0]


expands("shape")(lambda xp, a: xp.term(a).shape)
expands("ndim")(lambda xp, a: xp.term(a).ndim)
expands("iscomplexobj")(lambda xp, x: xp.term(x).dtype.kind == "c")
expands("isrealobj")(lambda xp, x: xp.term(x).dtype.kind != "c")
expands("isscalar")(lambda xp, element: isinstance(element, Term) and not element.is_array)
expands("iterable")(lambda xp, y: xp.term(y).ndim > 0)


@expands("size")
def size(xp: Namespace, a: Any, axis: Any = None) -> Any:
    a = xp.term(a)
    return a.size if axis is None else a.shape[xp.axis(axis, a.ndim)]


def _dtype_query(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that looks at no more of an array than its dtype."""

    def sample(x: Any) -> Any:
        if not isinstance(x, Term):
            return x
        return np.zeros(1, x.dtype) if x.cls is None else x.cls(0)

    def query(xp: Namespace, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Term) and args[0].cls is int:
            raise NoRule("the dtype of an int depends on its value")
        try:
            return function(*map(sample, args), **kwargs)
        except (TypeError, ValueError) as error:
            raise WouldRaise(str(error)) from None

    return query


for _function in (np.result_type, np.can_cast, np.common_type, np.finfo, np.iinfo):
    expands(_function.__name__)(_dtype_query(_function))


def _single(xp: Namespace, x: Any) -> Term:
    x = xp.term(x)
    xp.assume(sizes.equal(x.size, 1))
    return x.element()


def _scalar(xp: Namespace, x: Any) -> Term:
    """The operand of `int` or `float`, which are deprecated for arrays with axes."""
    if xp.term(x).ndim:
        raise NoRule("an array with axes as a number")
    return xp.term(x).element()


@expands("operator.truth", "operator.bool")
def truth(xp: Namespace, x: Any) -> Term:
    x = xp.term(x)
    xp.match(x.size, 1)
    return xp.python(x.element(), bool)


@expands("operator.not_")
def negation(xp: Namespace, x: Any) -> Term:
    xp.match(xp.term(x).size, 1)
    return xp.python(xp.logical_not(xp.term(x).element()), bool)


@expands("operator.int")
def to_int(xp: Namespace, x: Any) -> Term:
    x = _scalar(xp, x)
    if x.dtype.kind == "f" and not x.is_constant:
        return Term(xp, xp.emit(python_ops.FLOAT_TO_INT, to_float(xp, x), type=INT))
    if x.dtype.kind == "b" and not x.is_constant:
        x = xp.not_equal(x, False)  # a view of bytes as booleans may hold more than 1
    number = xp.python(as_element(x, INT64), int)
    if x.dtype.kind in "bu":
        number.operand.size.lower = 0
    if x.dtype.kind == "b":
        number.operand.size.upper = 1
    if x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        info = np.iinfo(x.dtype)
        number.operand.size.lower, number.operand.size.upper = int(info.min), int(info.max)
    return number


@expands("operator.index")
def to_index(xp: Namespace, x: Any) -> Term:
    if xp.term(x).dtype.kind not in "iu" or xp.term(x).ndim:
        raise WouldRaise("not an integer")
    return to_int(xp, x)


@expands("operator.float")
def to_float(xp: Namespace, x: Any) -> Term:
    return xp.python(_scalar(xp, x).to(FLOAT64), float)


@expands("operator.complex")
def to_complex(xp: Namespace, real: Any, imag: Any = None) -> Term:
    if imag is None:
        return xp.python(_scalar(xp, real).to(np.dtype(complex)), complex)
    parts = (_scalar(xp, part).to(FLOAT64) for part in (real, imag))
    return Term(xp, xp.emit(ops.MAKE_COMPLEX, *parts, type=COMPLEX))


@expands("operator.round")
def round_scalar(xp: Namespace, number: Any, ndigits: Any = None) -> Term:
    x = xp.term(number)
    if x.is_array or x.cls in PYTHON_SCALARS or x.dtype.kind not in "iuf":
        raise NoRule("not a real NumPy scalar")
    if ndigits is not None:
        return xp.round(x, ndigits)
    return to_int(xp, xp.rint(x) if x.dtype.kind == "f" else x)


def _python_number(x: Term) -> Term:
    return EXPANSIONS[f"operator.{_PYTHON_CLASS[x.dtype.kind].__name__}"](x.xp, x)


@expands("ndarray.item")
def item(xp: Namespace, x: Term, *index: Any) -> Term:
    if not index:
        return _python_number(_single(xp, x))
    if len(index) != x.ndim:
        raise NoRule("a flat index")
    return _python_number(x[tuple(map(xp.integer, index))])


@expands("ndarray.tolist")
def tolist(xp: Namespace, x: Term) -> Any:
    if not isinstance(x.size, int) or not 0 < x.size <= _MAX_LISTED:
        raise NoRule("too many elements to unpack")

    def unpack(index: tuple[int, ...]) -> Any:
        if len(index) == x.ndim:
            return _python_number(x[index] if index else x)
        return [unpack((*index, k)) for k in range(xp.static(x.shape[len(index)]))]

    return unpack(())


def _scalar_constructor(dtype: np.dtype[Any]) -> Callable[..., Term]:
    def construct(xp: Namespace, x: Any, /) -> Term:
        if type(x) in (list, tuple):
            return xp.array(x, dtype)
        x = xp.term(x)
        if x.ndim:
            return xp.asarray(x, dtype)
        return as_element(x, dtype) if x.is_weak else x.element().to(dtype)

    return construct


for _dtype in map(np.dtype, "?bhilqBHILQefdFD"):
    EXPANSIONS[_dtype.type.__name__] = _scalar_constructor(_dtype)
