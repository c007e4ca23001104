"""Triton has no complex numbers, so each complex term becomes a pair of real ones.

A complex array is addressed as a real one with one more axis, of length 2.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.terms import Rewriter, Terms
from framefuse.backends.triton import elementwise
from framefuse.graph import ops
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS
from framefuse.graph.types import ScalarType

_LARGE_EXPONENT = 80  # beyond it exp(x) may overflow where exp(x) * cos(y) does not
_PARTS = ("real", "imag")


class Origin(NamedTuple):
    """What a real parameter stands for: a complex array, or one attribute of a complex scalar."""

    value: Value
    attribute: str | None = None


@attrs.frozen(eq=False)
class _Real:
    """A real or boolean term, with operators for writing formulas."""

    terms: Terms
    term: ir.Term

    def like(self, other: _Real | float) -> _Real:
        if isinstance(other, _Real):
            return other
        return _Real(self.terms, self.terms.constant(self.term.dtype.type(other)))

    def apply(self, name: str, *others: _Real | float) -> _Real:
        operands = [self.term, *(self.like(other).term for other in others)]
        ufunc = OPS[name].ufunc
        assert ufunc is not None
        dtype = ufunc.resolve_dtypes((*(term.dtype for term in operands), None))[-1]
        return _Real(self.terms, self.terms.compute(OPS[name], operands, dtype))

    def pick(self, then: _Real, otherwise: _Real | float) -> _Real:
        operands = (self.term, then.term, then.like(otherwise).term)
        return _Real(self.terms, self.terms.compute(ops.WHERE, operands, then.term.dtype))

    __add__ = functools.partialmethod(apply, "add")
    __sub__ = functools.partialmethod(apply, "subtract")
    __mul__ = functools.partialmethod(apply, "multiply")
    __truediv__ = functools.partialmethod(apply, "divide")
    __neg__ = functools.partialmethod(apply, "negative")
    __abs__ = functools.partialmethod(apply, "absolute")
    __gt__ = functools.partialmethod(apply, "greater")
    __and__ = functools.partialmethod(apply, "logical_and")
    __or__ = functools.partialmethod(apply, "logical_or")


def _multiply(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a * c - b * d, a * d + b * c


def _divide(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Smith's method, which scales by the larger part of the divisor."""
    is_flat = abs(c).apply("greater_equal", abs(d))
    large, small = is_flat.pick(c, d), is_flat.pick(d, c)
    ratio = small / large
    scale = c.like(1) / (large + small * ratio)
    real = is_flat.pick(a + b * ratio, a * ratio + b) * scale
    imag = is_flat.pick(b - a * ratio, b * ratio - a) * scale
    is_zero, endless = c.apply("equal", 0) & d.apply("equal", 0), c.like(np.inf)
    return is_zero.pick(a * endless, real), is_zero.pick(b * endless, imag)


def _divide_as_cupy(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Scaled by the divisor's 1-norm, so a divisor of zero or infinity gives NaN."""
    shrink = c.like(1) / (abs(c) + abs(d))
    a, b, c, d = (part * shrink for part in (a, b, c, d))
    scale = c.like(1) / (c * c + d * d)
    return (a * c + b * d) * scale, (b * c - a * d) * scale


def _exp(a: Any, b: Any) -> Any:
    has_no_angle = a.apply("isinf") & b.apply("isfinite").apply("logical_not")
    angle = has_no_angle.pick(b.like(0), b)
    is_large = a > _LARGE_EXPONENT
    first = is_large.pick(a * 0.5, a).apply("exp")
    second = is_large.pick(first, 1)
    real, imag = (first * angle.apply(name) * second for name in ("cos", "sin"))
    return real, b.apply("equal", 0).pick(b, imag)


def _reciprocal(a: Any, b: Any) -> Any:
    is_flat = abs(a).apply("greater_equal", abs(b))
    large, small = is_flat.pick(a, b), is_flat.pick(b, a)
    ratio = small / large
    norm = large + small * ratio
    return is_flat.pick(a.like(1), ratio) / norm, -is_flat.pick(ratio, 1) / norm


def _sqrt(a: Any, b: Any) -> Any:
    """Scaled by a square, so that the modulus neither overflows nor loses digits."""
    root = ((abs(a) > 1) | (abs(b) > 1)).pick(a.like(0.5), 2.0**54)
    x, y = (abs(part) * (root * root) for part in (a, b))
    major = ((x + x.apply("hypot", y)) * 0.5).apply("sqrt") / root
    minor = major.apply("equal", 0).pick(major, abs(b) / (major * 2))
    is_left, is_endless = a.like(0) > a, b.apply("isinf")
    real, imag = is_left.pick(minor, major), is_left.pick(major, minor).apply("copysign", b)
    return is_endless.pick(abs(b), real), is_endless.pick(b, imag)


def _log(a: Any, b: Any) -> Any:
    """Near the unit circle the modulus is too coarse, and far from it it may be out of range."""
    large, small = abs(a).apply("maximum", abs(b)), abs(a).apply("minimum", abs(b))
    near = ((large - 1) * (large + 1) + small * small).apply("log1p") * 0.5
    power = (large > 1e30).pick(a.like(-60), (a.like(1e-30) > large).pick(a.like(60), 0))
    scale = power.apply("exp2")
    far = (a * scale).apply("hypot", b * scale).apply("log") - power * math.log(2)
    return ((large > 0.5) & (a.like(2) > large)).pick(near, far), b.apply("arctan2", a)


def _hyperbolic(name: str, a: Any, factor: Any) -> Any:
    """`sinh(a) * factor` or `cosh(a) * factor`, which overflows only if the product does."""
    half = (abs(a) * 0.5).apply("exp")
    signed = half.apply("copysign", a) if name == "sinh" else half
    return (abs(a) > _LARGE_EXPONENT).pick(signed * 0.5 * factor * half, a.apply(name) * factor)


def _sinh(a: Any, b: Any) -> Any:
    real, imag = _hyperbolic("sinh", a, b.apply("cos")), _hyperbolic("cosh", a, b.apply("sin"))
    has_no_angle = b.apply("isfinite").apply("logical_not")
    real = (has_no_angle & a.apply("equal", 0)).pick(a, real)
    return (has_no_angle & a.apply("isinf")).pick(abs(a), real), b.apply("equal", 0).pick(b, imag)


def _cosh(a: Any, b: Any) -> Any:
    real, imag = _hyperbolic("cosh", a, b.apply("cos")), _hyperbolic("sinh", a, b.apply("sin"))
    has_no_angle = b.apply("isfinite").apply("logical_not")
    imag = (has_no_angle & a.apply("equal", 0)).pick(abs(a), imag)
    imag = b.apply("equal", 0).pick(b * a.like(1).apply("copysign", a), imag)
    return (has_no_angle & a.apply("isinf")).pick(abs(a), real), imag


# Each takes the parts of its operands, and gives a pair or one real term.
_FORMULAS: Mapping[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": _multiply,
    "product": _multiply,
    "square": lambda a, b: _multiply(a, b, a, b),
    "divide": _divide,
    "reciprocal": _reciprocal,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "sinh": _sinh,
    "cosh": _cosh,
    "sin": lambda a, b: _sinh(b, a)[::-1],
    "cos": lambda a, b: _cosh(-b, a),
    "negative": lambda a, b: (-a, -b),
    "positive": lambda a, b: (a, b),
    "conjugate": lambda a, b: (a, -b),
    "absolute": lambda a, b: a.apply("hypot", b),
    "real": lambda a, b: a,
    "imag": lambda a, b: b,
    "make_complex": lambda a, b: (a, b),
    "where": lambda test, a, b, c, d: (test.pick(a, c), test.pick(b, d)),
    "equal": lambda a, b, c, d: a.apply("equal", c) & b.apply("equal", d),
    "not_equal": lambda a, b, c, d: a.apply("not_equal", c) | b.apply("not_equal", d),
    "isnan": lambda a, b: a.apply("isnan") | b.apply("isnan"),
    "isinf": lambda a, b: a.apply("isinf") | b.apply("isinf"),
    "isfinite": lambda a, b: a.apply("isfinite") & b.apply("isfinite"),
}
_DEPARTURES: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "cupy": {
        "divide": _divide_as_cupy,
        "reciprocal": lambda a, b: _divide_as_cupy(a.like(1), a.like(0), a, b),
    }
}


def supports(op: ops.Op, dtypes: Sequence[np.dtype[Any]], result: np.dtype[Any]) -> bool:
    """Whether an elementwise op can be rendered, on complex operands or on any others."""
    if any(dtype.kind == "c" for dtype in (*dtypes, result)):
        return op is ops.CAST or op.name in _FORMULAS
    return elementwise.supports(op, dtypes)


def split_complex(kernel: ir.Kernel) -> tuple[ir.Kernel, dict[Value, Origin]]:
    """For a kernel without results. Reductions and scattered updates must be sums."""
    if not any(term.dtype.kind == "c" for term in kernel.terms):
        return kernel, {}
    libraries = {array.type.library for array in kernel.arrays} - {"numpy"}
    splitter = ComplexSplitter(libraries.pop() if libraries else "numpy")
    body = tuple(splitter.statements(kernel.body))
    return attrs.evolve(kernel, body=body), {v: origin for origin, v in splitter.stand_ins.items()}


class _Pair(ir.Term):
    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[ir.Term]) -> None:
        self.parts = tuple(parts)
        super().__init__(np.promote_types(self.parts[0].dtype, np.complex64))


def parts_of(term: ir.Term) -> tuple[ir.Term, ...]:
    return term.parts if isinstance(term, _Pair) else (term,)


def _join(parts: Iterable[ir.Term]) -> ir.Term:
    first, *rest = parts
    return _Pair((first, *rest)) if rest else first


def _real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.finfo(dtype).dtype


class ComplexSplitter(Rewriter):
    def __init__(self, library: str) -> None:
        super().__init__(Terms())
        self._formulas = {**_FORMULAS, **_DEPARTURES.get(library, {})}
        self.stand_ins: dict[Origin, Value] = {}
        self._reductions: dict[ir.Reduce, list[ir.Reduce]] = {}

    def statements(self, body: Iterable[ir.Statement]) -> Iterator[ir.Statement]:
        for old in body:
            if isinstance(old, ir.Loop):
                yield attrs.evolve(old, body=tuple(self.statements(old.body)))
                continue
            values, where = parts_of(self(old.value)), old.where and self(old.where)
            if isinstance(old, ir.Store):
                for value, (array, index) in zip(values, self._elements(old.array, old.index)):
                    yield ir.Store(array, index, value, where, old.combine)
            else:
                position = None if old.position is None else self.size(old.position)
                self._reductions[old] = [
                    attrs.evolve(old, value=v, where=where, position=position) for v in values
                ]
                yield from self._reductions[old]

    def real_array(self, array: Value) -> Value:
        kind = array.type
        if kind.dtype.kind != "c":
            return array
        shape, strides = (*kind.shape, 2), (*(2 * stride for stride in kind.strides), 1)
        real = attrs.evolve(kind, dtype=_real_dtype(kind.dtype), shape=shape, strides=strides)
        return self.stand_ins.setdefault(Origin(array), Value(real))

    def _elements(self, array: Value, index: Iterable[Any]) -> list[tuple[Value, tuple[Any, ...]]]:
        index, real = tuple(map(self.size, index)), self.real_array(array)
        return [(array, index)] if real is array else [(real, (*index, part)) for part in (0, 1)]

    def rebuild(self, term: ir.Term) -> ir.Term:
        is_complex = term.dtype.kind == "c"
        match term:
            case ir.Load():  # made afresh, since equal loads may see different stores
                return _join(ir.Load(*each) for each in self._elements(term.array, term.index))
            case ir.Total():
                reductions = self._reductions[term.reduce]
                return _join(ir.Total(each, term.symbols, term.position) for each in reductions)
            case ir.Running():
                return _join(
                    ir.Running(each, term.symbols) for each in self._reductions[term.reduce]
                )
            case ir.Constant() if is_complex:
                return _Pair(self.terms.constant(getattr(term.value, part)) for part in _PARTS)
            case ir.Scalar() if is_complex:
                kind = ScalarType(_real_dtype(term.dtype).type)
                values = (
                    self.stand_ins.setdefault(Origin(term.value, p), Value(kind)) for p in _PARTS
                )
                return _Pair(map(ir.Scalar, values))
            case ir.Select() if is_complex:
                test, then, otherwise = map(self, term.operands)
                arms = zip(parts_of(then), parts_of(otherwise))
                return _Pair(self.terms.select(test, a, b, term.in_range) for a, b in arms)
            case ir.Compute() if is_complex or term.operands[-1].dtype.kind == "c":
                parts = [part for operand in term.operands for part in parts_of(self(operand))]
                if term.op is ops.CAST:
                    return self._cast(parts, term.dtype)
                result = self._formulas[term.op.name](*(_Real(self.terms, part) for part in parts))
                return _Pair(part.term for part in result) if is_complex else result.term
        return super().rebuild(term)

    def _cast(self, parts: list[ir.Term], dtype: np.dtype[Any]) -> ir.Term:
        if dtype.kind == "c":
            real = _real_dtype(dtype)
            parts = [*parts, self.terms.constant(real.type(0))][:2]
            return _Pair(self.terms.cast(part, real) for part in parts)
        cast = [self.terms.cast(part, dtype) for part in parts]
        return self.terms.compute(OPS["logical_or"], cast, dtype) if dtype == ir.BOOL else cast[0]
