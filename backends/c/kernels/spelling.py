"""How dtypes, constants and sizes are written in C."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.sizes import Size, Symbol

DType: TypeAlias = "np.dtype[Any]"

_NAMED_TYPES = {
    "b8": "uint8_t",
    "f16": "ff_f16",  # its bits
    "f32": "float",
    "f64": "double",
    "c64": "ff_c64",
    "c128": "ff_c128",
}
_SIZE_FUNCTIONS = {"//": "quotient", "%": "modulo", "min": "min", "max": "max", "wrap": "wrap"}


class Literal(str):
    """The text of a constant. It remembers the value, so that an operation can specialise on it."""

    value: Any


def suffix(dtype: DType) -> str:
    """What ends the name of a library function for this dtype."""
    return f"{dtype.kind}{8 * dtype.itemsize}"


def c_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    return _NAMED_TYPES[suffix(dtype)]


def component(dtype: DType) -> DType:
    """The dtype of the real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def constant(value: Any, dtype: DType) -> Literal:
    """`value` as a `dtype`, bit for bit."""
    with np.errstate(all="ignore"):
        value = np.asarray(value).astype(dtype)[()]
    literal = Literal(_spell(value, dtype))
    literal.value = value
    return literal


def _spell(value: Any, dtype: DType) -> str:
    if dtype.kind == "b":
        return str(int(value))
    if dtype.kind in "iu":
        digits = str(value) if abs(int(value)) < 2**63 else f"{int(value) % 2**64:#x}u"
        return f"(({c_type(dtype)}){digits})"
    if dtype.kind == "c":
        real, imag = (_spell(part, component(dtype)) for part in (value.real, value.imag))
        return f"(({c_type(dtype)}){{{real}, {imag}}})"
    bits = int(value.view(f"u{dtype.itemsize}"))
    if dtype.itemsize == 2:
        return f"((ff_f16){bits:#x})"
    if not math.isfinite(value):
        return f"ff_from_bits_{suffix(dtype)}({bits:#x}u)"
    # The shortest decimal of the double is read back exactly, in single precision too.
    digits = repr(float(value)) + ("f" if dtype.itemsize == 4 else "")
    return f"({digits})" if digits.startswith("-") else digits


def render_size(size: Size, name: Callable[[Symbol], str]) -> str:
    """An `int64_t` expression that binds tighter than any binary operator."""
    if isinstance(size, Symbol):
        return name(size)
    if not isinstance(size, sizes.Expr):
        return str(size) if 0 <= size < 2**31 else constant(size, np.dtype(np.int64))
    if isinstance(size, sizes.Apply):
        left, right = render_size(size.left, name), render_size(size.right, name)
        plain = size.function in ("//", "%") and sizes.nonnegative(size.left)
        if plain and sizes.nonnegative(size.right - 1):
            return f"((int64_t)((uint64_t){left} {size.function[0]} {right}))"
        return f"ff_size_{_SIZE_FUNCTIONS[size.function]}({left}, {right})"
    terms = []
    for monomial in sorted(size.terms, key=lambda atoms: [atom.order for atom in atoms]):
        factors = [render_size(atom, name) for atom in monomial]
        terms.append(_signed_term(size.terms[monomial], factors))
    if size.constant:
        terms.append(_signed_term(size.constant, []))
    return "(" + " ".join(terms).removeprefix("+ ") + ")"


def _signed_term(coefficient: int, factors: list[str]) -> str:
    if coefficient == -(2**63):
        return "+ " + " * ".join(["INT64_MIN", *factors])
    if abs(coefficient) != 1 or not factors:
        factors = [str(abs(coefficient)), *factors]
    return ("- " if coefficient < 0 else "+ ") + " * ".join(factors)
