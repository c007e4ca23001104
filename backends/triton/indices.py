"""Index expressions in Triton: their width, their text, and which loads could go out of range."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.triton import elementwise
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.tiling import sizes_of
from framefuse.graph import ops, sizes
from framefuse.graph.intervals import interval
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Apply, Size, Symbol

_NARROW = 2**31 - 2**20  # the lanes past the end of a ragged tile must fit as well

_FUNCTIONS = {
    "//": "floor_divide({0}, {1})",
    "%": "floor_remainder({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "wrap": "tl.where({0} < 0, {0} + {1}, {0})",
    "wrap down": "tl.where({0} < {1}, {0}, {0} - {1})",
}


def index_dtype(stage: Stage) -> np.dtype[Any]:
    """int32 where every index is proved to fit, since it is much the faster."""
    nests = [stage.tiling.outer, *stage.tiling.loops.values()]
    used = sizes_of(stage.kernel) + [term.offset for term in _loads(stage.totals.values())]
    used += [sizes.product(tile.extent for tile in nest.tiles) for nest in nests]
    used += [tile.extent for nest in nests for tile in nest.tiles]
    return np.dtype(np.int32 if all(map(_is_narrow, used)) else np.int64)


def _is_narrow(size: Size) -> bool:
    """Whether it fits, and so does each sum and product on the way to it."""
    if isinstance(size, int):
        return abs(size) < _NARROW
    reach: float = abs(size.constant)
    for monomial, coefficient in size.terms.items():
        for atom in monomial:
            if isinstance(atom, Apply) and not (_is_narrow(atom.left) and _is_narrow(atom.right)):
                return False
        reach += abs(coefficient) * interval(sizes.product(monomial)).magnitude
    return reach < _NARROW


def view_offset(node: Node) -> Size:
    """How many bytes past its base's first element a view starts."""
    if node.op is not ops.VIEW:
        return node.kwargs.get("offset", 0)
    origin = dict.fromkeys(AXES[: node.result.type.ndim], 0)
    return byte_offset(node.args[0], [sizes.substitute(i, origin) for i in node.kwargs["index"]])


def byte_offset(array: Value, index: Iterable[Size]) -> Size:
    return ir.element_offset(array, index) * array.type.dtype.itemsize


def render(size: Size, name: Callable[[Symbol], str], dtype: np.dtype[Any]) -> str:
    """Text that needs no parentheses. A size that is an int stays a bare literal."""

    def operand(size: Size) -> str:
        return elementwise.constant(dtype.type(size)) if isinstance(size, int) else text(size)

    def text(size: Size) -> str:
        if isinstance(size, int):
            return str(size) if size >= 0 else f"({size})"
        if isinstance(size, Symbol):
            return name(size)
        if isinstance(size, Apply):
            function = _simplest_function(size)
            if function in ("//", "%") and all(map(sizes.nonnegative, (size.left, size.right))):
                return f"({text(size.left)} {function} {text(size.right)})"
            return _FUNCTIONS[function].format(operand(size.left), operand(size.right))
        summands = []
        for monomial in sorted(size.terms, key=lambda factors: [atom.order for atom in factors]):
            scale = size.terms[monomial]
            factors: list[Size] = [*monomial] if scale == 1 else [*monomial, scale]
            summands.append(" * ".join(map(text, factors)))
        summands += [text(size.constant)] if size.constant else []
        return f"({' + '.join(summands)})"

    return text(size)


def _simplest_function(size: Apply) -> str:
    """The remainder in a roll is at most one period away, so it needs no division."""
    left, right = size.left, size.right
    if size.function == "%" and not isinstance(left, int):
        if sizes.nonnegative(left + right) and sizes.nonnegative(right - 1 - left):
            return "wrap"
        if sizes.nonnegative(left) and sizes.nonnegative(2 * right - 1 - left):
            return "wrap down"
    return size.function


def risky_terms(terms: Iterable[ir.Term]) -> set[ir.Term]:
    """Those that may be evaluated only where they are needed, given each after its operands."""
    risky: set[ir.Term] = set()
    for term in terms:
        if not risky.isdisjoint(term.operands) or (isinstance(term, ir.Load) and _may_stray(term)):
            risky.add(term)
    return risky


def _may_stray(load: ir.Load) -> bool:
    return bool(load.operands) or not all(
        sizes.nonnegative(position) and sizes.nonnegative(extent - position - 1)
        for position, extent in zip(load.index, load.array.type.shape)
    )


def _loads(terms: Iterable[ir.Term]) -> list[ir.Load]:
    return [term for term in terms if isinstance(term, ir.Load)]
