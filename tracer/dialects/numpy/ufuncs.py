"""Calls of ufuncs: promotion, `out=` and `where=`, and the ufuncs that are not one primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.tracer.dialects.numpy import exponents, layout, special
from framefuse.tracer.dialects.numpy.broadcasting import (
    align,
    check_cast,
    choose,
    elementwise,
    fit,
    writable,
)
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS
from framefuse.tracer.dialects.numpy.terms import (
    BOOL,
    INT64,
    NUMPY_VERSION,
    UINT64,
    DType,
    Namespace,
    Term,
    limits,
    within,
)

COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_POWER_TAKES_ROOTS = NUMPY_VERSION >= (2, 3)
_ROUNDINGS = ("floor", "ceil", "trunc")
_SYNONYMS = {
    "radians": "deg2rad",
    "degrees": "rad2deg",
    "float_power": "power",
    "special.erf": "erf",
    "special.erfc": "erfc",
    "special.cbrt": "cbrt",
}


def call(
    xp: Namespace,
    ufunc: np.ufunc,
    name: str,
    *args: Any,
    out: Any = None,
    where: Any = True,
    casting: str = "same_kind",
    order: str = "K",
    dtype: Any = None,
    subok: bool = True,
) -> Any:
    """`name` is the catalogue's name for the ufunc."""
    inputs, outputs = args[: ufunc.nin], args[ufunc.nin :]
    if out is not None:
        outputs += out if type(out) is tuple else (out,)
    outputs = outputs or (None,) * ufunc.nout
    if len(inputs) != ufunc.nin or len(outputs) != ufunc.nout or ufunc.signature:
        raise NoRule("an unusual call of a ufunc")
    targets = [writable(target) for target in outputs if target is not None]
    operands: Sequence[Term] = [xp.term(x) for x in inputs]
    loop = resolve(xp, ufunc, operands, dtype, casting)
    for produced, target in zip(loop[ufunc.nin :], outputs, strict=True):
        if target is not None:
            check_cast(produced, target.dtype, casting)

    if ufunc in COMPARISONS and dtype is None and all(x.dtype.kind in "iu" for x in operands):
        results: Sequence[Term] = [_compare_integers(xp, ufunc, *operands)]
    else:
        # The layout follows the operands as they were given, not their converted copies.
        shape, operands = align(operands)
        wanted = layout.iteration_order(operands, len(shape))
        converted = [x.to(kind) for x, kind in zip(operands, loop, strict=False)]
        if where is not True:
            harmless = 0 if name == "arctanh" else 1  # masked elements must not warn
            converted = [choose(xp, where, x, x.dtype.type(harmless)) for x in converted]
        results = _compute(xp, ufunc, name, converted, loop[ufunc.nin :])
        if not targets and len(shape) > 1:
            results = [arranged(result, wanted) for result in results]
    if order != "K":
        results = [arranged(x, layout.named_order(order, x.ndim)) for x in results]
    if where is not True or targets:
        results = _write(xp, results, outputs, where)
    return results[0] if ufunc.nout == 1 else tuple(results)


def arranged(x: Term, order: Sequence[int]) -> Term:
    """A new array `x`, copied if it is not laid out in that order."""
    wanted = x.xp.array_type(x.dtype, x.shape, order).strides
    agree = (n == 1 or a == b for n, a, b in zip(x.shape, x.strides, wanted, strict=True))
    return x if all(agree) else x.copy(order)


def _write(xp: Namespace, results: Sequence[Term], outputs: Sequence[Any], where: Any) -> Any:
    if any(target is None for target in outputs):
        raise NoRule("some outputs are left to NumPy")
    values = [fit(x.to(out.dtype), out.shape) for x, out in zip(results, outputs, strict=True)]
    if where is not True:
        mask = mask_argument(xp, where)
        values = [choose(xp, fit(mask, out.shape), x, out) for x, out in zip(values, outputs)]
    for value, target in zip(values, outputs, strict=True):
        xp.emit(ops.ASSIGN, target, value)
    return outputs


def mask_argument(xp: Namespace, where: Any) -> Term:
    mask = xp.term(where)
    if mask.dtype != BOOL:
        raise NoRule("`where` is not boolean")
    return mask


def resolve(
    xp: Namespace,
    ufunc: np.ufunc,
    operands: Sequence[Term],
    dtype: Any = None,
    casting: str = "same_kind",
) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy picks: inputs, then outputs."""
    if all(x.is_weak for x in operands):
        operands = [xp.strong(x) for x in operands]
    kinds = (*(x.cls if x.is_weak else x.dtype for x in operands), *[None] * ufunc.nout)
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (xp.dtype(dtype),) * ufunc.nout
    if casting in ("no", "equiv") and any(x.is_weak for x in operands):
        raise NoRule("a Python number under a strict casting rule")
    try:
        loop = ufunc.resolve_dtypes(kinds, **options)
    except TypeError as error:
        raise WouldRaise(str(error)) from None
    return tuple(xp.dtype(kind) for kind in loop)


def _compute(
    xp: Namespace, ufunc: np.ufunc, name: str, operands: Sequence[Term], dtypes: Sequence[DType]
) -> Sequence[Term]:
    kind, can_borrow = operands[0].dtype.kind, name in special.BORROWED and xp.library == "numpy"
    name = _SYNONYMS.get(name, name) if kind != "c" or "." not in name else name
    composite = _COMPOSITES.get(name)
    if composite is not None and kind in composite[0]:
        results = composite[1](xp, *operands)
        return results if type(results) is tuple else [results]
    if name in _ROUNDINGS and kind != "f":
        return [elementwise(ops.CAST, dtypes[0], *operands)]
    op = ops.OPS.get(name)
    if op is not None and op.kind is ops.Kind.ELEMENTWISE:
        return [elementwise(op, dtypes[0], *operands)]
    if can_borrow and {*dtypes, *(x.dtype for x in operands)} == {dtypes[0]}:
        return [elementwise(ops.borrow(ufunc), dtypes[0], *operands)]
    shape, operands = align(operands)
    order = layout.iteration_order(operands, len(shape))
    return [xp.stand_in(dtype, shape, order) for dtype in dtypes]


def _compare_integers(xp: Namespace, ufunc: np.ufunc, a: Term, b: Term) -> Term:
    """Integers compare by value, whatever their types."""
    op = ops.OPS[ufunc.__name__]
    if a.is_weak and b.is_weak:
        a, b = xp.strong(a), xp.strong(b)
    for number, other, flipped in ((b, a, False), (a, b, True)):
        if not number.is_weak:
            continue
        low, high = limits(other.dtype)
        if number.is_constant and not low <= number.operand <= high:
            pair = (number.operand > 0, 0.5) if flipped else (0.5, number.operand > 0)
            order = layout.iteration_order([other], other.ndim)
            return xp.new(ops.CAST, ufunc(*pair), dtype=BOOL, shape=other.shape, order=order)
        if number.is_constant or _fits(xp, number, other.dtype):
            return elementwise(op, BOOL, a.to(other.dtype), b.to(other.dtype))
    common = np.promote_types(a.dtype, b.dtype)
    if common.kind != "f":
        return elementwise(op, BOOL, a.to(common), b.to(common))
    a, b = xp.strong(a), xp.strong(b)
    signed, if_negative = (a, ufunc(0, 1)) if a.dtype.kind == "i" else (b, ufunc(1, 0))
    unsigned = elementwise(op, BOOL, a.to(UINT64), b.to(UINT64))
    return choose(xp, signed.to(INT64) < 0, if_negative, unsigned)


def _fits(xp: Namespace, number: Term, dtype: DType) -> bool:
    return all(xp.builder.decide(bound) for bound in within(number.operand.size, dtype))


def _power(xp: Namespace, base: Term, exponent: Term) -> Term:
    dtype = base.dtype
    if dtype.kind == "i":
        xp.assume(exponent >= 0)
    if exponent.is_constant:
        if exponent.operand == 2:
            return elementwise(ops.OPS["multiply"], dtype, base, base)
        if exponent.operand == 3 and dtype.char != "e":
            return base * (base * base)
        if exponent.operand == 4 and dtype.char in "fd":
            return xp.square(base * base)
    power = ops.OPS["power"]
    if dtype.char not in "fd" or not base.ndim or exponent.ndim or not _POWER_TAKES_ROOTS:
        return elementwise(power, dtype, base, exponent)
    # For one exponent of 0.5 NumPy takes square roots, which differ from powers at -0.0 and -inf.
    is_root = xp.equal(exponent, 0.5)
    if is_root.is_constant:
        return xp.sqrt(base) if is_root.operand else elementwise(power, dtype, base, exponent)
    finite = choose(xp, is_root & xp.equal(base, -math.inf), -1, base)
    return choose(
        xp, is_root & xp.equal(base, 0), base, elementwise(power, dtype, finite, exponent)
    )


def _modf(xp: Namespace, x: Term) -> tuple[Term, Term]:
    whole = xp.trunc(x)
    finite = choose(xp, xp.isinf(x), 0, x)
    return xp.copysign(finite - xp.trunc(finite), x), whole


# For each ufunc, the dtype kinds that it is a short program for, and that program.
_COMPOSITES: dict[str, tuple[str, Callable[..., Any]]] = {
    "power": ("iufc", _power),
    "divmod": ("iuf", lambda xp, a, b: (a // b, a % b)),
    "modf": ("f", _modf),
    "frexp": ("f", exponents.frexp),
    "ldexp": ("f", exponents.ldexp),
    "spacing": ("f", exponents.spacing),
    **{f"special.{name}": ("f", program) for name, program in special.UFUNCS.items()},
}


def primitive(name: str) -> ops.Op | None:
    return ops.OPS.get(_SYNONYMS.get(name, name))


def is_lowered(name: str) -> bool:
    return name in _COMPOSITES or name in special.BORROWED or primitive(name) is not None


def rule_for(ufunc: np.ufunc, name: str) -> Callable[..., Any]:
    return lambda xp, *args, **kwargs: call(xp, ufunc, name, *args, **kwargs)


for _ufunc in {item for item in vars(np).values() if isinstance(item, np.ufunc)}:
    if _ufunc.signature is None:
        EXPANSIONS[_ufunc.__name__] = rule_for(_ufunc, _ufunc.__name__)
