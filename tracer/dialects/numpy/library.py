"""Calls that stay in the graph and are run by the library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Value, leaves
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import (
    BOOL,
    COMPLEX,
    FLOAT,
    INERT,
    INT,
    ArrayType,
    ObjectType,
    ScalarType,
    contiguous_strides,
)
from framefuse.tracer.dialects.numpy import catalogue, random
from framefuse.tracer.dialects.numpy.catalogue import Entry
from framefuse.tracer.dialects.numpy.layout import ForeignStride
from framefuse.tracer.dialects.numpy.probing import Found, probe
from framefuse.tracer.dialects.numpy.registry import SHAPES, apply_rule
from framefuse.tracer.dialects.numpy.terms import Namespace

# What these return is certain, whatever their operands are.
_CERTAIN = {
    **dict.fromkeys(("operator.len", "operator.int", "operator.index", "ndim", "size"), INT),
    **dict.fromkeys(
        ("operator.bool", "operator.truth", "operator.not_", "operator.contains"), BOOL
    ),
    **dict.fromkeys(("allclose", "array_equal", "isscalar", "iscomplexobj", "isrealobj"), BOOL),
    **dict.fromkeys(("shares_memory", "may_share_memory"), BOOL),
    "operator.float": FLOAT,
    "operator.complex": COMPLEX,
}
_OBJECT_DTYPES = {object, np.object_, np.dtype(object), "O", "object"}
# Attributes that hold plain data. Others are methods, or expose memory in ways of their own.
_ATTRIBUTES = {
    **dict.fromkeys("ndim size itemsize nbytes".split(), INT),
    **dict.fromkeys("c_contiguous f_contiguous contiguous writeable aligned".split(), BOOL),
    **dict.fromkeys("shape strides dtype flags T mT real imag kind char name names".split(), INERT),
    **dict.fromkeys("eps max min tiny eigenvalues eigenvectors".split(), INERT),
    "flat": ObjectType(np.flatiter, inert=True),
}


def library_call(
    builder: Builder,
    entry: Entry,
    library: str,
    target: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    operands = leaves((args, kwargs))
    _refuse_foreign(entry, operands)
    values = [operand for operand in operands if isinstance(operand, Value)]
    memory = list(dict.fromkeys(v for v in values if not isinstance(v.type, ScalarType)))
    opaque = any(isinstance(v.type, ObjectType) and v.type.inert for v in memory)
    changed = catalogue.written_arguments(entry, args, kwargs)
    if entry.name == "random.shuffle" and any(type(item) is list for item in changed):
        raise NoRule("a list is changed in place")
    written = leaves(changed)
    writes = [value for value in memory if any(value is item for item in written)]
    if _may_hold_objects(operands, writes) and _has_list((*args, *kwargs.values())):
        raise NoRule("an array of objects may keep a list, which has to stay the same list")

    if entry.name == "operator.getattr":
        returns, fresh = _attribute(*args), False
    elif entry.name in _CERTAIN and (opaque or library == "numpy"):
        returns, fresh = _CERTAIN[entry.name], True
    elif opaque or _cannot_be_probed(entry, library):
        returns, fresh = _unprobed(entry, writes), False
    else:
        returns, fresh = _probed(builder, entry, library, args, kwargs, writes)
    if library == "cupy" and INERT in leaves(returns):
        raise NoRule(f"the result of CuPy's {entry.name} is not known")
    result = builder.library_call(
        target,
        args,
        kwargs,
        returns,
        writes=writes,
        aliases=() if fresh else memory,
        effect=opaque or entry.is_random or entry.name == "datetime64",
        can_fail=opaque or entry.name != "operator.getattr",
    )
    if entry.name in ("operator.len", "size", "ndim"):
        result.size.lower = 0
    return result


def _refuse_foreign(entry: Entry, operands: Sequence[Any]) -> None:
    if entry.name in catalogue.REFUSED:
        raise NoRule(f"numpy.{entry.name} has effects that a graph cannot express")
    if entry.name == "bmat" and any(isinstance(operand, str) for operand in operands):
        raise NoRule("numpy.bmat looks these names up in its caller's frame")
    for operand in operands:
        if isinstance(operand, Value):
            kind = operand.type
            plain = not isinstance(kind, ObjectType) or kind.inert
            plain = plain or (entry.is_random and kind.cls in catalogue.generator_classes())
        else:
            plain = catalogue.is_plain_constant(operand)
        if not plain:
            raise NoRule(f"an argument of {entry.name} is not plain data, so it may run any code")


def _may_hold_objects(operands: Sequence[Any], writes: Sequence[Value]) -> bool:
    dtypes = (x for x in operands if isinstance(x, type | str | np.dtype))
    return any(x in _OBJECT_DTYPES for x in dtypes) or any(x.type == INERT for x in writes)


def _has_list(structure: Any) -> bool:
    return type(structure) is list or (type(structure) is tuple and any(map(_has_list, structure)))


def _attribute(owner: Any, name: Any, *default: Any) -> Any:
    if default or name not in _ATTRIBUTES:
        raise NoRule(f"the attribute {name!r} of an array is not modelled")
    if isinstance(owner, Value) and not isinstance(owner.type, ObjectType):
        if name == "strides":
            return (INT,) * getattr(owner.type, "ndim", 0)
        if name == "imag":
            return INERT if isinstance(owner.type, ScalarType) else _zeros_like(owner.type)
        if name not in ("flags", "flat"):
            raise NoRule(f"an array has no attribute {name!r}")
    return _ATTRIBUTES[name]


def _zeros_like(kind: ArrayType) -> ArrayType:
    strides = tuple(Symbol() for _ in kind.shape)
    return ArrayType(kind.dtype, kind.shape, strides, kind.library, kind.device, writeable=False)


def _cannot_be_probed(entry: Entry, library: str) -> bool:
    makes_stream = entry.is_random and isinstance(entry.twin, type)
    if makes_stream or entry.name in random.CONSTRUCTORS or entry.is_value_typed:
        return True
    return (library, entry.name) == ("cupy", "operator.setitem")


def _unprobed(entry: Entry, writes: Sequence[Value]) -> Any:
    if entry.name in ("operator.setitem", "operator.setattr"):
        return None
    if entry.name in random.CONSTRUCTORS:
        return ObjectType(random.constructed_class(entry.name))
    in_place = entry.name.startswith("operator.") or getattr(entry.twin, "nout", 0) == 1
    return writes[0] if in_place and writes and isinstance(writes[0].type, ArrayType) else INERT


def _probed(
    builder: Builder,
    entry: Entry,
    library: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writes: Sequence[Value],
) -> tuple[Any, bool]:
    """The types of the results, and whether they are certain to have memory of their own."""
    xp = Namespace(builder, library)
    if entry.is_random:
        found = probe(*random.trial(entry, args, kwargs))
    else:
        found = probe(entry.twin, args, kwargs)
    numeric = [item for item in _flatten(found) if isinstance(item, Found | ScalarType)]
    shapes = _shapes(xp, entry, args, kwargs)
    if shapes is not None and [*map(len, shapes)] != [getattr(x, "ndim", 0) for x in numeric]:
        shapes = None
    # With constant arguments the probe was the call itself.
    exact = not entry.is_random and not any(isinstance(x, Value) for x in leaves((args, kwargs)))
    pending = iter(shapes or ())

    def type_of(item: Any) -> Any:
        if isinstance(item, tuple | list):
            return getattr(type(item), "_make", type(item))(map(type_of, item))
        if isinstance(item, ScalarType):
            next(pending, None)
            return item if library == "numpy" or item.is_python else xp.array_type(item.dtype, ())
        if not isinstance(item, Found):
            return item
        lengths = item.shape if exact else next(pending, [None] * item.ndim)
        if item.operand is not None and item.operand in writes:
            return item.operand
        shape = tuple(Symbol(lower=0) if n is None else n for n in lengths)
        order = item.order if library == "numpy" else _order_in_cupy(entry, item, args, kwargs)
        if order is None:
            strides: Sequence[Size] = [(ForeignStride if item.is_view else Symbol)() for _ in shape]
        else:
            strides = contiguous_strides(shape, order)
        writeable = item.writeable or library == "cupy"
        return ArrayType(item.dtype, shape, tuple(strides), library, xp.device, writeable)

    views = any(isinstance(item, Found) and item.is_view for item in numeric)
    only_scalars = all(item is None or isinstance(item, ScalarType) for item in _flatten(found))
    return type_of(found), only_scalars or (shapes is not None and not views)


def _order_in_cupy(
    entry: Entry, found: Found, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[int] | None:
    """The layout of CuPy's result, given NumPy's; None if it is not known."""
    order = list(range(found.ndim))
    if entry.name in ("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft"):
        axis = args[2] if len(args) > 2 else kwargs.get("axis", -1)
        if type(axis) is not int:
            return None
        order[axis], order[-1] = order[-1], order[axis]
        return order
    if found.ndim > 1 and entry.name.startswith(("fft.", "linalg.")):
        return None
    return order if found.order == tuple(order) else None


def _flatten(structure: Any) -> Iterator[Any]:
    if isinstance(structure, tuple | list):
        for item in structure:
            yield from _flatten(item)
    else:
        yield structure


def _shapes(
    xp: Namespace, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Sequence[Size | None]] | None:
    """What a shape rule says. Its checks are dropped: the result is compared with its type."""
    rule = random.shape_rule(entry) if entry.is_random else SHAPES.get(entry.name)
    if rule is None:
        return None
    region, xp.builder.nodes = xp.builder.nodes, []
    try:
        shapes = apply_rule(rule, xp, xp.wrap(tuple(args)), xp.wrap(dict(kwargs)))
    except (NoRule, WouldRaise):
        return None
    finally:
        xp.builder.nodes = region
    return shapes if type(shapes) is list else [shapes]
