"""Library routines on small operands in a loop, where calling NumPy costs more than the work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from framefuse.backends.c.host import arrays
from framefuse.backends.c.host.shortcuts import arguments
from framefuse.backends.c.host.shortcuts.arguments import REQUIRED, Shortcut, is_array, vector
from framefuse.backends.c.host.writer import INDEX, Writer, c_type
from framefuse.backends.c.kernels.spelling import suffix
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import ArrayType, contiguous_strides

_LARGEST_SYSTEM = 12


@contextlib.contextmanager
def _computed(out: Writer, result: Value, call: str) -> Iterator[None]:
    """`call` lacks its last argument, where it stores the result unless it declines."""
    with out.block(f"if (!FF_RARELY(!{call}, &{out.define(result)})))"):
        yield


def _searchsorted(out: Writer, result: Value, a: Any, v: Any, side: Any) -> Shortcut | None:
    kind = arguments.scalar_type(v)
    if not is_array(a, "bhilqBHILQfd", 1) or kind is None or side not in ("left", "right"):
        return None
    if np.result_type(a.type.dtype, kind.dtype) != a.type.dtype:
        return None
    passed = f"{vector(out, a)}, {out.scalar(v)}, {int(side == 'right')}"
    return _computed(out, result, f"ff_search_{suffix(a.type.dtype)}({passed}")


def _interp(out: Writer, result: Value, x: Any, xp: Any, fp: Any) -> Shortcut | None:
    if not arguments.is_real(x) or not all(is_array(table, "d", 1) for table in (xp, fp)):
        return None
    passed = f"{out.scalar(x)}, {vector(out, xp)}, {vector(out, fp)}"
    return _computed(out, result, f"ff_interpolate({passed}")


def _median(out: Writer, result: Value, a: Any) -> Shortcut | None:
    if not is_array(a, "fd", 1, 2):
        return None
    row = "" if a.type.ndim == 2 else "0, 1, "
    axes = ", ".join(out.size(size) for axis in zip(a.type.strides, a.type.shape) for size in axis)
    call = f"ff_median_{suffix(a.type.dtype)}({out.name(a)}, {row}{axes}"
    return _computed(out, result, call)


def _order(a: Any) -> int | None:
    """Of a small square matrix of doubles."""
    if not is_array(a, "d", 2) or a.type.shape[0] != a.type.shape[1]:
        return None
    order = a.type.shape[0]
    return order if isinstance(order, int) and 0 < order <= _LARGEST_SYSTEM else None


@contextlib.contextmanager
def _eliminated(out: Writer, result: Value, a: Value, right: Callable[..., str]) -> Iterator[None]:
    """The solution of `a @ result == right`, or for a scalar the determinant."""
    order, has_columns = a.type.shape[0], isinstance(result.type, ArrayType)
    columns = result.type.size // order if has_columns else 0
    system, determinant = out.program.fresh("system"), out.local("t", "double").name
    (down, across), cells = map(out.size, a.type.strides), f"{INDEX} row = 0; row < {order}; row++"
    out.line(f"double {system}[{order}][{order + columns}];")
    with out.block(f"for ({cells})"):
        out.line(f"for ({INDEX} column = 0; column < {order}; column++)")
        out.line(f"  {system}[row][column] = {out.name(a)}[row * {down} + column * {across}];")
        out.line(f"for ({INDEX} column = 0; column < {columns}; column++)")
        out.line(f"  {system}[row][{order} + column] = {right('row', 'column')};")
    solved = f"ff_eliminate({order}, {order + columns}, {system}[0], &{determinant})"
    with out.block(f"if (!FF_RARELY(!{solved}))"):
        if has_columns:
            arrays.allocate(out, result)
            out.line(f"for ({cells}) for ({INDEX} column = 0; column < {columns}; column++)")
            element = f"{out.name(result)}[row * {columns} + column]"
            out.line(f"  {element} = {system}[row][{order} + column];")
        else:
            out.define(result, f"({c_type(result)}){determinant}")
        yield


def _is_small_and_dense(result: Value) -> bool:
    kind = result.type
    if not isinstance(kind, ArrayType) or not isinstance(kind.size, int):
        return False
    return 0 < kind.size <= _LARGEST_SYSTEM**2 and kind.strides == contiguous_strides(kind.shape)


def _solve(out: Writer, result: Value, a: Any, b: Any) -> Shortcut | None:
    order = _order(a)
    if order is None or not is_array(b, "d", 1, 2) or b.type.shape[0] != order:
        return None

    def element(*index: str) -> str:
        steps = (f"{at} * {out.size(stride)}" for at, stride in zip(index, b.type.strides))
        return f"{out.name(b)}[{' + '.join(steps)}]"

    return _eliminated(out, result, a, element) if _is_small_and_dense(result) else None


def _inverse(out: Writer, result: Value, a: Any) -> Shortcut | None:
    suits = _order(a) is not None and _is_small_and_dense(result)
    return _eliminated(out, result, a, "{} == {}".format) if suits else None


def _determinant(out: Writer, result: Value, a: Any) -> Shortcut | None:
    return None if _order(a) is None else _eliminated(out, result, a, lambda *_: "0")


_SEARCH = _searchsorted, {"a": REQUIRED, "v": REQUIRED, "side": "left"}
_ROUTINES: dict[Any, tuple[Callable[..., Shortcut | None], dict[str, Any]]] = {
    np.searchsorted: _SEARCH,
    np.ndarray.searchsorted: _SEARCH,
    np.interp: (_interp, dict.fromkeys(["x", "xp", "fp"], REQUIRED)),
    np.median: (_median, {"a": REQUIRED}),
    np.linalg.solve: (_solve, {"a": REQUIRED, "b": REQUIRED}),
    np.linalg.inv: (_inverse, {"a": REQUIRED}),
    np.linalg.det: (_determinant, {"a": REQUIRED}),
}


def find(out: Writer, node: Node) -> Shortcut | None:
    assert node.call is not None
    row = next((row for known, row in _ROUTINES.items() if known is node.call.target), None)
    if row is None or not out.mode.in_loop or len(node.results) != 1:
        return None
    bound = arguments.bind(row[1], node.args, node.kwargs)
    is_typed = isinstance(node.result.type, ArrayType) or arguments.is_real(node.result)
    return row[0](out, node.result, **bound) if bound is not None and is_typed else None
