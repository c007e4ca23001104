"""Library routines on small operands in a loop, where calling NumPy costs more than the work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from framefuse.backends.c import kernels
from framefuse.backends.c.host import arrays
from framefuse.backends.c.host.shortcuts import arguments
from framefuse.backends.c.host.shortcuts.arguments import REQUIRED, Shortcut, is_array, vector
from framefuse.backends.c.host.writer import INDEX, Writer
from framefuse.backends.c.kernels.spelling import suffix
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Size
from framefuse.graph.types import ArrayType, contiguous_strides

_LARGEST_SYSTEM = 12
_LONGEST_SORTED = 96  # as in `ff_argsort`
_SORTED_DTYPES = "bhilqBHILQfd"


@contextlib.contextmanager
def _computed(out: Writer, result: Value, call: str) -> Iterator[None]:
    """`call` lacks its last argument, where it stores the result unless it declines."""
    with out.block(f"if (!FF_RARELY(!{call}, &{out.define(result)})))"):
        yield


def _searchsorted(out: Writer, result: Value, a: Any, v: Any, side: Any) -> Shortcut | None:
    kind = arguments.scalar_type(v)
    if not is_array(a, _SORTED_DTYPES, 1) or kind is None or side not in ("left", "right"):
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


def _table(out: Writer, a: Value) -> str:
    """The pointer, and the stride and length of two axes, of a vector or a matrix."""
    row = "" if a.type.ndim == 2 else "0, 1, "
    axes = ", ".join(out.size(size) for axis in zip(a.type.strides, a.type.shape) for size in axis)
    return f"{out.name(a)}, {row}{axes}"


def _median(out: Writer, result: Value, a: Any) -> Shortcut | None:
    if not is_array(a, "fd", 1, 2):
        return None
    return _computed(out, result, f"ff_median_{suffix(a.type.dtype)}({_table(out, a)}")


def _buffer(out: Writer, kind: str, length: int) -> str:
    name = out.program.fresh("buffer")
    out.line(f"{kind} {name}[{length}];")
    return name


def _fill(out: Writer, result: Value, element: str) -> None:
    """Allocate a dense array. `element` is C text over its position, `at`."""
    arrays.allocate(out, result)
    count = out.size(result.type.size)
    out.line(f"for ({INDEX} at = 0; at < {count}; at++) {out.name(result)}[at] = {element};")


def _is_vector(result: Value, length: Size | None) -> bool:
    kind = result.type
    return isinstance(kind, ArrayType) and (kind.shape, kind.strides) == ((length,), (1,))


@contextlib.contextmanager
def _interpolated(out: Writer, result: Value, a: Value, shares: list[str]) -> Iterator[None]:
    found = _buffer(out, "double", len(shares))
    calls = (f"ff_quantile({_table(out, a)}, {q}, {found} + {k})" for k, q in enumerate(shares))
    with out.block(f"if (!FF_RARELY(!({' && '.join(calls)})))"):
        if isinstance(result.type, ArrayType):
            _fill(out, result, f"{found}[at]")
        else:
            out.define(result, f"{found}[0]")
        yield


def _quantile(whole: float, out: Writer, result: Value, a: Any, q: Any) -> Shortcut | None:
    is_listed = type(q) in (list, tuple)
    given = q if is_listed else [q]
    kinds = [arguments.scalar_type(share) for share in given]
    if (
        not is_array(a, "d", 1, 2)
        or not kinds
        or not all(k and k.dtype.char in "dl" for k in kinds)
    ):
        return None
    if not (_is_vector(result, len(q)) if is_listed else arguments.is_real(result)):
        return None
    return _interpolated(out, result, a, [f"{out.scalar(share)} / {whole}" for share in given])


@contextlib.contextmanager
def _ordered(out: Writer, result: Value, a: Value, allows_ties: bool, pick: str) -> Iterator[None]:
    order = _buffer(out, INDEX, _LONGEST_SORTED)
    call = f"ff_argsort_{suffix(a.type.dtype)}({vector(out, a)}, {int(allows_ties)}, {order})"
    with out.block(f"if ({call})"):
        _fill(out, result, pick.format(f"{order}[at]"))
        yield


def _may_be_short(a: Any) -> bool:
    if not is_array(a, _SORTED_DTYPES, 1):
        return False
    return not isinstance(a.type.size, int) or a.type.size <= _LONGEST_SORTED


def _sort(
    gives_values: bool, out: Writer, result: Value, a: Any, axis: Any, kind: Any
) -> Shortcut | None:
    is_stable = kind in ("stable", "mergesort")
    if (
        not _may_be_short(a)
        or not _is_vector(result, a.type.size)
        or not (is_stable or kind is None)
    ):
        return None
    if axis not in (0, -1, None):
        return None
    pick = f"{out.name(a)}[{out.size(a.type.strides[0])} * {{}}]" if gives_values else "{}"
    return _ordered(out, result, a, gives_values or is_stable, pick)


@contextlib.contextmanager
def _counted(out: Writer, results: Sequence[Value], a: Value) -> Iterator[None]:
    dtype = a.type.dtype
    buffers = [_buffer(out, kind, _LONGEST_SORTED) for kind in (kernels.c_type(dtype), INDEX)]
    call = f"ff_distinct_{suffix(dtype)}({vector(out, a)}, {', '.join(buffers)})"
    found = out.local("t", INDEX, call).name
    with out.block(f"if ({found} >= 0)"):
        out.bind(results[0].type.size, found)
        for result, buffer in zip(results, buffers, strict=False):
            _fill(out, result, f"{buffer}[at]")
        yield


def _unique(
    out: Writer, *results: Value, ar: Any, return_counts: Any, **others: Any
) -> Shortcut | None:
    if any(option is not False for option in others.values()):
        return None
    length = getattr(results[0].type, "size", None)
    if (
        not _may_be_short(ar)
        or not out.is_new(length)
        or len(results) != 1 + (return_counts is True)
    ):
        return None
    return _counted(out, results, ar) if all(_is_vector(x, length) for x in results) else None


def _order(a: Any) -> int | None:
    """Of a small square matrix of doubles."""
    if not is_array(a, "d", 2) or a.type.shape[0] != a.type.shape[1]:
        return None
    order = a.type.shape[0]
    return order if isinstance(order, int) and 0 < order <= _LARGEST_SYSTEM else None


@contextlib.contextmanager
def _eliminated(
    out: Writer, a: Value, right: Callable[..., str], *results: tuple[Value, str]
) -> Iterator[None]:
    """An array is the solution of `a @ result == right`; a scalar, its text of the determinant."""
    order, (result, _) = a.type.shape[0], results[0]
    has_columns = isinstance(result.type, ArrayType)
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
            for scalar, text in results:
                out.define(scalar, text.format(determinant))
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

    return _eliminated(out, a, element, (result, "")) if _is_small_and_dense(result) else None


def _inverse(out: Writer, result: Value, a: Any) -> Shortcut | None:
    suits = _order(a) is not None and _is_small_and_dense(result)
    return _eliminated(out, a, "{} == {}".format, (result, "")) if suits else None


def _determinant(out: Writer, result: Value, a: Any) -> Shortcut | None:
    return None if _order(a) is None else _eliminated(out, a, lambda *_: "0", (result, "{}"))


def _slogdet(out: Writer, *results: Value, a: Any) -> Shortcut | None:
    if _order(a) is None or len(results) != 2:
        return None
    texts = "__builtin_copysign(1, {})", "__builtin_log(__builtin_fabs({}))"
    return _eliminated(out, a, lambda *_: "0", *zip(results, texts, strict=True))


@contextlib.contextmanager
def _factorised(out: Writer, result: Value, a: Value) -> Iterator[None]:
    factor, strides = _buffer(out, "double", result.type.size), map(out.size, a.type.strides)
    call = f"ff_cholesky({a.type.shape[0]}, {out.name(a)}, {', '.join(strides)}, {factor})"
    with out.block(f"if (!FF_RARELY(!{call}))"):
        _fill(out, result, f"{factor}[at]")
        yield


def _cholesky(out: Writer, result: Value, a: Any) -> Shortcut | None:
    suits = _order(a) is not None and _is_small_and_dense(result)
    return _factorised(out, result, a) if suits else None


_SEARCH = _searchsorted, {"a": REQUIRED, "v": REQUIRED, "side": "left"}
_UNIQUE_OPTIONS = ("return_index", "return_inverse", "return_counts")
_ARGSORT = functools.partial(_sort, False), {"a": REQUIRED, "axis": -1, "kind": None}
_ROUTINES: dict[Any, tuple[Callable[..., Shortcut | None], dict[str, Any]]] = {
    np.searchsorted: _SEARCH,
    np.ndarray.searchsorted: _SEARCH,
    np.interp: (_interp, dict.fromkeys(["x", "xp", "fp"], REQUIRED)),
    np.median: (_median, {"a": REQUIRED}),
    np.quantile: (functools.partial(_quantile, 1.0), {"a": REQUIRED, "q": REQUIRED}),
    np.percentile: (functools.partial(_quantile, 100.0), {"a": REQUIRED, "q": REQUIRED}),
    np.sort: (functools.partial(_sort, True), _ARGSORT[1]),
    np.argsort: _ARGSORT,
    np.ndarray.argsort: _ARGSORT,
    np.unique: (_unique, {"ar": REQUIRED} | dict.fromkeys(_UNIQUE_OPTIONS, False)),
    np.linalg.cholesky: (_cholesky, {"a": REQUIRED}),
    np.linalg.slogdet: (_slogdet, {"a": REQUIRED}),
    np.linalg.solve: (_solve, {"a": REQUIRED, "b": REQUIRED}),
    np.linalg.inv: (_inverse, {"a": REQUIRED}),
    np.linalg.det: (_determinant, {"a": REQUIRED}),
}


def find(out: Writer, node: Node) -> Shortcut | None:
    assert node.call is not None
    row = next((row for known, row in _ROUTINES.items() if known is node.call.target), None)
    if row is None or not out.mode.in_loop or not node.results:
        return None
    bound = arguments.bind(row[1], node.args, node.kwargs)
    is_typed = all(isinstance(x.type, ArrayType) or arguments.is_real(x) for x in node.results)
    return row[0](out, *node.results, **bound) if bound is not None and is_typed else None
