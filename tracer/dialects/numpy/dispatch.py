"""Takes a call to the first of these that can have it: folding, an expansion, the library."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph import ops
from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Node, Value, leaves
from framefuse.graph.types import ArrayType, ObjectType
from framefuse.tracer.dialects.numpy import callbacks, catalogue, random, ufuncs
from framefuse.tracer.dialects.numpy.catalogue import Entry
from framefuse.tracer.dialects.numpy.library import library_call
from framefuse.tracer.dialects.numpy.operators import IN_PLACE
from framefuse.tracer.dialects.numpy.registry import EXPANSIONS, Rule, apply_rule
from framefuse.tracer.dialects.numpy.terms import Namespace, Term

_NOT_FOLDED = object()
# NumPy's functions that do not defer to CuPy, and raise when given its arrays.
_HOST_ONLY = frozenset("array asarray asanyarray ascontiguousarray asfortranarray full".split())
# Primitives on floats that never signal an error.
_QUIET = frozenset(
    """
    negative positive fabs conjugate copysign floor ceil trunc rint minimum maximum fmin fmax
    where clip real imag make_complex mantissa exponent
    """.split()
)
# On complex numbers these signal at a NaN.
_ORDERINGS = frozenset(
    "less less_equal greater greater_equal minimum maximum fmin fmax clip".split()
)


class NumpyDialect:
    """NumPy's functions, methods and operators, on its own arrays and on CuPy's."""

    def knows(self, target: object) -> bool:
        if target is callbacks.by_numpy:
            return True
        entry = catalogue.identify(target)
        if entry is not None:
            return not entry.name.startswith("operator.")
        is_function = callable(target) and not isinstance(target, type)
        return is_function and catalogue.is_library_code(target)

    def call(
        self,
        builder: Builder,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        args, kwargs = tuple(args), dict(kwargs)
        if target is callbacks.by_numpy:
            target, args = args[0], args[1:]
        if not any(isinstance(x, str | bytes | None) for x in args):  # NotImplemented could return
            target = catalogue.as_operator(target)
        if target is setattr and args[1] not in ("real", "imag", "flat"):
            raise NoRule(f"setting {args[1]!r} changes the type of an array")
        entry = _identify(target, args)
        if entry.name in IN_PLACE and type(args[0]) is list:
            raise NoRule("a list is changed in place")
        if entry.name == "random.default_rng" and (
            generator := random.given_generator(args, kwargs)
        ):
            return generator
        values = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
        if not values and entry.is_folded:
            folded = _fold(target, args, kwargs)
            if folded is not _NOT_FOLDED:
                return folded
        library = _library(entry, args, kwargs, values)
        mark = len(builder.nodes)
        try:
            try:
                return _expand(builder, entry, library, target, args, kwargs)
            except NoRule:
                return library_call(builder, entry, library, target, args, kwargs)
        except (NoRule, WouldRaise):
            del builder.nodes[mark:]
            raise


def _identify(target: Any, args: tuple[Any, ...]) -> Entry:
    if target is operator.getitem:
        for name, subscripted in catalogue.SUBSCRIPTED.items():
            if args[0] is subscripted:
                return Entry(name, target)
    entry = catalogue.identify(target)
    if entry is None:
        raise NoRule(f"{getattr(target, '__qualname__', 'this object')} has no rule")
    return entry


def _fold(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a pure call on constants, unless it is an array or comes with a warning."""
    if not all(map(catalogue.is_plain_constant, leaves((args, kwargs)))):
        return _NOT_FOLDED
    try:
        with warnings.catch_warnings(), np.errstate(all="raise"):
            warnings.simplefilter("error")
            result = target(*args, **kwargs)
    except (FloatingPointError, Warning):
        return _NOT_FOLDED
    except Exception as error:
        raise WouldRaise(str(error)) from None
    mutable = any(isinstance(leaf, np.ndarray | np.void) for leaf in leaves(result))
    return _NOT_FOLDED if mutable else result


def _library(
    entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any], values: Sequence[Value]
) -> str:
    if entry.twin in (operator.getitem, operator.setitem) and _is_on_device(args[0]):
        # CuPy takes NumPy's arrays as subscripts.
        values = [leaf for leaf in leaves((args[0], args[2:])) if isinstance(leaf, Value)]
    libraries = {value.type.library for value in values if isinstance(value.type, ArrayType)}
    if entry.library == "numpy" and "cupy" in libraries and not _defers(entry, args, kwargs):
        raise NoRule("NumPy does not hand this call to CuPy")
    if entry.library == "cupy":
        libraries.add("cupy")
    if len(libraries) > 1 or not libraries <= {"numpy", "cupy"}:
        raise NoRule("the arrays belong to different libraries")
    return libraries.pop() if libraries else "numpy"


def _defers(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether NumPy surely leaves a call with CuPy's arrays to CuPy, or makes no array in it."""
    if entry.name in _HOST_ONLY or entry.is_scalar_type:
        return False
    if (
        entry.is_folded
        or _is_ufunc_method(entry)
        or entry.name.startswith(("operator.", "ndarray."))
    ):
        return True
    if not hasattr(entry.twin, "_implementation"):  # which marks `__array_function__` dispatch
        return _is_on_device(kwargs.get("like"))
    # A count, such as that of `linspace`, takes no part in the dispatch.
    others = [leaf.type for leaf in leaves((args[1:], kwargs)) if _is_on_device(leaf)]
    only_counts = all(kind.ndim == 0 and kind.dtype.kind in "iu" for kind in others)
    return any(map(_is_on_device, leaves(args[:1]))) or not only_counts


def _is_ufunc_method(entry: Entry) -> bool:
    return isinstance(getattr(entry.twin, "__self__", None), np.ufunc)


def _is_on_device(operand: Any) -> bool:
    return isinstance(operand, Value) and getattr(operand.type, "library", None) == "cupy"


def _rule(entry: Entry) -> Rule:
    if entry.name in EXPANSIONS:
        return EXPANSIONS[entry.name]
    if isinstance(entry.twin, np.ufunc):
        return ufuncs.rule_for(entry.twin, entry.name)
    raise NoRule("no expansion")


def _expand(
    builder: Builder,
    entry: Entry,
    library: str,
    target: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    xp = Namespace(builder, library)
    rule, operands = _rule(entry), xp.wrap(args)
    is_ufunc = entry.library == "cupy" and hasattr(target, "nin")
    if is_ufunc and not any(map(_is_on_device, args)):
        raise NoRule("CuPy's ufuncs make arrays of scalars")
    if entry.name.startswith("ndarray.") and operands and not isinstance(operands[0], Term):
        if not isinstance(operands[0], np.generic):
            raise NoRule("a method of an array that is not modelled")
        operands = (xp.term(operands[0]), *operands[1:])
    if target in (operator.getitem, operator.setitem) and (base := _flat_base(xp, args[0])):
        rule, operands = EXPANSIONS[f"flat.{target.__name__}"], (Term(xp, base), *operands[1:])

    def expand() -> Any:
        return xp.unwrap(apply_rule(rule, xp, operands, xp.wrap(kwargs)))

    before = len(builder.nodes)
    result = builder.call(target, args, kwargs, expand)
    call = builder.nodes[-1].call if len(builder.nodes) > before else None
    if call is not None and call.expansion is not None:
        call.silent, call.assumes = xp.silent, xp.assumes and not call.aliases
        # CuPy lacks most methods of ufuncs, and a backend may leave the call to it.
        call.can_fail |= library == "cupy" and _is_ufunc_method(entry)
        raises = builder.float_errors_raise and library == "numpy"
        if not xp.lowered or (raises and any(map(_may_signal, call.expansion))):
            call.expansion, call.can_fail = None, True
    return result


def _flat_base(xp: Namespace, iterator: Any) -> Value | None:
    """The array `x`, if this is `x.flat`."""
    if isinstance(iterator, Value) and iterator.type == ObjectType(np.flatiter, inert=True):
        for node in xp.recent_nodes():
            if iterator in node.results and node.call and isinstance(node.args[0].type, ArrayType):
                return node.args[0]
    return None


def _may_signal(primitive: Node) -> bool:
    op = primitive.kwargs.get("combine") or primitive.op
    if op.name in _ORDERINGS and _dtype(primitive.args[0]).kind == "c":
        return True
    if (op.kind is not ops.Kind.ELEMENTWISE and op is not ops.MATMUL) or op.name in _QUIET:
        return False
    produced = (primitive.results or primitive.args)[0].type.dtype
    if op is ops.CAST:
        return produced.kind != "b" and not np.can_cast(_dtype(primitive.args[0]), produced)
    divides = op.name in ("floor_divide", "remainder", "fmod", "reciprocal")
    return produced.kind in "fc" or divides or "warn_overflow" in primitive.kwargs


def _dtype(operand: Any) -> np.dtype[Any]:
    return operand.type.dtype if isinstance(operand, Value) else np.asarray(operand).dtype
