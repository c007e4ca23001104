"""Integer polynomials over symbols: array sizes, strides, loop counters and index expressions.

A size is a plain `int` or an `Expr` in a canonical form, so `==` tells that two sizes are the
same expression. `Condition` asks what holds of their values.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"

_UNKNOWN_EXTENT = 1024  # what heuristics assume of a size with neither a hint nor a bound
_PROOF_DEPTH = 12
_serials = itertools.count()


class Expr:
    """A sum of integer multiples of products of atoms, and a constant."""

    __slots__ = ("_hash", "constant", "symbols", "terms")
    terms: Mapping[Monomial, int]
    constant: int
    symbols: frozenset[Symbol]
    _hash: int

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        both_sums = type(self) is Expr and type(other) is Expr
        return both_sums and _parts(self) == _parts(other)  # type: ignore[arg-type]

    def __add__(self, other: Size) -> Size:
        terms, constant = _parts(other)
        merged = dict(self.terms)
        for monomial, coefficient in terms.items():
            merged[monomial] = merged.get(monomial, 0) + coefficient
        return _polynomial(merged, self.constant + constant)

    def __mul__(self, other: Size) -> Size:
        terms, constant = _parts(other)
        merged: dict[Monomial, int] = {}
        for left, a in (*self.terms.items(), ((), self.constant)):
            for right, b in (*terms.items(), ((), constant)):
                if a and b:
                    monomial = tuple(sorted(left + right, key=_order))
                    merged[monomial] = merged.get(monomial, 0) + a * b
        constant = merged.pop((), 0)
        return _polynomial(merged, constant)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known; ask through a Condition")

    def __repr__(self) -> str:
        return render(self, lambda symbol: symbol.name)


class Atom(Expr):
    """A factor of a monomial. `order` puts an atom after everything that its bounds mention."""

    __slots__ = ("order",)
    order: tuple[Any, ...]


class Symbol(Atom):
    """An integer known at run time, between inclusive bounds.

    A symbol with a `hint` comes from the inputs, so a guard can settle any question about it.
    One without depends on data or on a loop counter.
    """

    __slots__ = ("hint", "lower", "name", "upper")

    def __init__(
        self,
        name: str = "",
        *,
        hint: int | None = None,
        lower: Size | None = None,
        upper: Size | None = None,
    ) -> None:
        serial = next(_serials)
        self.name = name or f"s{serial}"
        self.hint, self.lower, self.upper = hint, lower, upper
        self.order, self._hash = (serial, 0), serial
        self.terms, self.constant, self.symbols = {(self,): 1}, 0, frozenset([self])


class Apply(Atom):
    """One of `FUNCTIONS` on two sizes, where it does not simplify."""

    __slots__ = ("function", "left", "right")

    def __init__(self, function: str, left: Size, right: Size) -> None:
        self.function, self.left, self.right = function, left, right
        inner = max(atom.order[:2] for atom in (*atoms(left), *atoms(right)))
        self.order = (inner[0], inner[1] + 1, function, _sort_key(left), _sort_key(right))
        self._hash = hash((function, left, right))
        self.terms, self.constant = {(self,): 1}, 0
        self.symbols = symbols(left) | symbols(right)

    __hash__ = Expr.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self.order == other.order


_order = operator.attrgetter("order")

MAX_NDIM = 64
# AXES[k] stands for the position along axis k of a node's result, in its index expressions.
# There are enough for a rule to describe a result with too many dimensions, which is then refused.
AXES = tuple(Symbol(f"@{axis}", lower=0) for axis in range(2 * MAX_NDIM))


def _parts(size: Size) -> tuple[Mapping[Monomial, int], int]:
    return (size.terms, size.constant) if isinstance(size, Expr) else ({}, operator.index(size))


def _sort_key(size: Size) -> tuple[Any, ...]:
    terms, constant = _parts(size)
    return constant, tuple(sorted((tuple(map(_order, m)), c) for m, c in terms.items()))


def _polynomial(terms: Mapping[Monomial, int], constant: int) -> Size:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not terms:
        return constant
    if len(terms) == 1 and not constant:
        ((monomial, coefficient),) = terms.items()
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    expr = Expr()
    expr.terms, expr.constant = terms, constant
    expr.symbols = frozenset().union(*(atom.symbols for monomial in terms for atom in monomial))
    expr._hash = hash((frozenset(terms.items()), constant))
    return expr


def atoms(size: Size) -> list[Atom]:
    return [atom for monomial in _parts(size)[0] for atom in monomial]


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def in_order(found: Iterable[Symbol]) -> list[Symbol]:
    """A set's order would vary, and with it the generated code, which keys the disk cache."""
    return sorted(found, key=_order)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[type-var,arg-type]


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(a, b)` with `size == a * atom + b`, unless `atom` is a factor of some term twice.

    `a` and `b` may still mention the atom inside a function.
    """
    terms, constant = _parts(size)
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms.items():
        others = tuple(factor for factor in monomial if factor != atom)
        if len(monomial) - len(others) > 1:
            return None
        (rest if len(others) == len(monomial) else slope)[others] = coefficient
    slope_constant = slope.pop((), 0)
    return _polynomial(slope, slope_constant), _polynomial(rest, constant)


def _split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `size == q * divisor + r`, moving to `q` the terms that divide evenly."""
    divisor_terms, divisor_constant = _parts(divisor)
    if divisor_terms and (divisor_constant or len(divisor_terms) > 1):
        for atom in dict.fromkeys(atoms(size)):
            parts = split_linear(size, atom)
            if parts and parts[0] == divisor:
                return atom, parts[1]
        return (1, 0) if size == divisor else (0, size)
    ((factors, scale),) = divisor_terms.items() or [((), divisor_constant)]
    terms, constant = _parts(size)
    quotient: Size = 0
    for monomial, coefficient in (*terms.items(), ((), constant)):
        remaining = list(monomial)
        if coefficient % scale == 0 and all(monomial.count(f) >= factors.count(f) for f in factors):
            for factor in factors:
                remaining.remove(factor)
            quotient += coefficient // scale * product(remaining)
    return quotient, size - quotient * divisor


def floordiv(size: Size, divisor: Size) -> Size:
    """Python's `//`. The divisor must not be zero when the result is used."""
    if not isinstance(divisor, Expr) and not isinstance(size, Expr):
        return size // divisor
    quotient, rest = _split_multiples(size, divisor)
    if not isinstance(rest, Expr) and not isinstance(divisor, Expr):
        return quotient + rest // divisor
    if rest == 0 or (nonnegative(rest) and nonnegative(divisor - rest - 1)):
        return quotient
    return quotient + Apply("//", rest, divisor)


def mod(size: Size, divisor: Size) -> Size:
    """Python's `%`. The divisor must not be zero when the result is used."""
    if not isinstance(divisor, Expr) and not isinstance(size, Expr):
        return size % divisor
    _, rest = _split_multiples(size, divisor)
    if not isinstance(rest, Expr) and not isinstance(divisor, Expr):
        return rest % divisor
    if rest == 0 or (nonnegative(rest) and nonnegative(divisor - rest - 1)):
        return rest
    return Apply("%", rest, divisor)


def minimum(a: Size, b: Size) -> Size:
    if nonnegative(b - a):
        return a
    return b if nonnegative(a - b) else Apply("min", *sorted((a, b), key=_sort_key))


def maximum(a: Size, b: Size) -> Size:
    if nonnegative(a - b):
        return a
    return b if nonnegative(b - a) else Apply("max", *sorted((a, b), key=_sort_key))


def wrap(index: Size, extent: Size) -> Size:
    """An index as Python reads it: a negative one counts from the end."""
    if nonnegative(index):
        return index
    return index + extent if nonnegative(-1 - index) else Apply("wrap", index, extent)


FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "//": floordiv,
    "%": mod,
    "min": minimum,
    "max": maximum,
    "wrap": wrap,
}


def fold(size: Size, leaf: Callable[[Any], Any], combine: Callable[[str, Any, Any], Any]) -> Any:
    """Evaluate elsewhere: `leaf` gets ints and symbols, `combine` "+", "*" or a function."""
    if isinstance(size, Apply):
        left, right = fold(size.left, leaf, combine), fold(size.right, leaf, combine)
        return combine(size.function, left, right)
    if isinstance(size, Symbol) or not isinstance(size, Expr):
        return leaf(size)
    summands = []
    for monomial in sorted(size.terms, key=lambda factors: tuple(map(_order, factors))):
        factors = [] if size.terms[monomial] == 1 else [leaf(size.terms[monomial])]
        factors += [fold(atom, leaf, combine) for atom in monomial]
        summands.append(_chain("*", factors, combine))
    return _chain("+", summands + ([leaf(size.constant)] if size.constant else []), combine)


def _chain(function: str, items: list[Any], combine: Callable[[str, Any, Any], Any]) -> Any:
    result = items[0]
    for item in items[1:]:
        result = combine(function, result, item)
    return result


_ARITHMETIC: Mapping[str, Callable[[Any, Any], Any]] = {
    **FUNCTIONS,
    "+": operator.add,
    "*": operator.mul,
}


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """Replace symbols, all at once, and simplify."""
    if not isinstance(size, Expr) or not any(symbol in values for symbol in size.symbols):
        return size
    return fold(
        size,
        lambda leaf: values.get(leaf, leaf) if isinstance(leaf, Symbol) else leaf,
        lambda function, a, b: _ARITHMETIC[function](a, b),
    )


def render(size: Size, name: Callable[[Symbol], str]) -> str:
    def combine(function: str, a: str, b: str) -> str:
        if function == "+":
            return f"{a} - {b[1:]}" if b.startswith("-") else f"{a} + {b}"
        if function == "*":
            return f"-{b}" if a == "-1" else f"{a}*{b}"
        if function.isalpha():
            return f"{function}({a}, {b})"
        a, b = (part if part.replace("_", "").isalnum() else f"({part})" for part in (a, b))
        return f"({a} {function} {b})"

    return fold(size, lambda leaf: name(leaf) if isinstance(leaf, Symbol) else str(leaf), combine)


def hint(size: Size) -> int | None:
    """The value in the call being traced, if it follows from the inputs alone."""
    hints = {symbol: symbol.hint for symbol in symbols(size) if symbol.hint is not None}
    if len(hints) < len(symbols(size)):
        return None
    return substitute(size, hints)  # type: ignore[return-value]


def estimate(size: Size) -> int:
    """A likely value, for heuristics only."""

    def guess(symbol: Symbol) -> int:
        if symbol.hint is not None:
            return symbol.hint
        return _UNKNOWN_EXTENT if symbol.upper is None else max(estimate(symbol.upper) // 2, 1)

    try:
        return substitute(size, {s: guess(s) for s in symbols(size)})  # type: ignore[return-value]
    except ZeroDivisionError:
        return _UNKNOWN_EXTENT


def nonnegative(size: Size, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `size >= 0` is proved, by replacing atoms with their bounds, newest first."""
    if not isinstance(size, Expr):
        return size >= 0
    if not depth:
        return False
    depth -= 1
    atom = max(atoms(size), key=_order)
    parts = split_linear(size, atom)
    if parts is None:
        positive = size.constant >= 0 and min(size.terms.values()) > 0
        return positive and all(nonnegative(factor, depth) for factor in atoms(size))
    slope, rest = parts
    rising = nonnegative(slope, depth)
    if not rising and not nonnegative(-slope, depth):
        return False

    def holds_at(bound: Size | None) -> bool:
        return bound is not None and nonnegative(slope * bound + rest, depth)

    if isinstance(atom, Symbol):
        return holds_at(atom.lower if rising else atom.upper)
    assert isinstance(atom, Apply)
    left, right = atom.left, atom.right
    if atom.function in ("min", "max"):
        quantifier = all if (atom.function == "min") == rising else any
        return quantifier(map(holds_at, (left, right)))
    if atom.function == "wrap":
        return holds_at(left if rising else left + right)
    if not nonnegative(right - 1, depth):
        return False
    if atom.function == "%":
        return holds_at(0 if rising else right - 1)
    # Scaled by the divisor, a quotient lies between left - right + 1 and left.
    scaled = slope * (left - right + 1 if rising else left) + right * rest + right - 1
    if nonnegative(scaled, depth):
        return True
    if scaled == left or (not rising and isinstance(right, int)):
        return False  # what follows adds nothing, and doubles the work for each nested quotient
    return nonnegative(left, depth) and holds_at(0 if rising else left)


@attrs.frozen
class Condition:
    """A comparison of a size with zero."""

    size: Size
    relation: Literal["==", "!=", ">="]

    def __invert__(self) -> Condition:
        if self.relation == ">=":
            return Condition(-1 - self.size, ">=")
        return Condition(self.size, "!=" if self.relation == "==" else "==")

    def __bool__(self) -> bool:
        raise TypeError(f"ask for the truth of {self} through truth() or Builder.decide()")

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"

    def truth(self) -> bool | None:
        """True or False where proved for every value of the symbols, else None."""
        negative = nonnegative(-1 - self.size)
        if self.relation == ">=":
            return False if negative else nonnegative(self.size) or None
        if negative or nonnegative(self.size - 1):
            return self.relation == "!="
        if nonnegative(self.size) and nonnegative(-self.size):
            return self.relation == "=="
        return None


def equal(a: Size, b: Size) -> Condition:
    return Condition(a - b, "==")


def at_most(a: Size, b: Size) -> Condition:
    return Condition(b - a, ">=")


def less(a: Size, b: Size) -> Condition:
    return Condition(b - a - 1, ">=")
