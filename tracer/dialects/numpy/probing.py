"""Finds the types that a library call returns, by running it on small stand-in arguments.

Dtypes, ranks, classes and layouts are read off the result. Lengths are not: a rule in `SHAPES`
gives them, or they are left to run time.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.graph import sizes
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.sizes import Size
from framefuse.graph.types import ArrayType, ObjectType, ScalarType, is_native, scalar_type_of

_KEPT = 8  # a length up to this may mean something, as the 3 of a cross product does
_MAX_ELEMENTS = 1 << 26  # of a stand-in at the arguments' real size
_MAX_RESULTS = 64


@attrs.frozen
class Found:
    """An array that a probe returned.

    order: its axes from slowest to fastest, if it is dense and has memory of its own.
    operand: the argument that it is, if any.
    """

    dtype: np.dtype[Any]
    ndim: int
    writeable: bool
    shape: tuple[int, ...] = attrs.field(eq=False)
    order: tuple[int, ...] | None = attrs.field(eq=False)
    is_view: bool = attrs.field(eq=False)
    operand: Value | None = attrs.field(eq=False)


UNKNOWN = ObjectType(inert=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def probe(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result's structure, with `Found` for arrays and types for the rest; or `UNKNOWN`."""
    values = list(dict.fromkeys(v for v in leaves((args, kwargs)) if isinstance(v, Value)))
    lengths = {n for v in values if isinstance(v.type, ArrayType) for n in v.type.shape}

    def attempt(length: Callable[[Size], int], variation: int) -> Any:
        try:
            samples = {value: _sample(value, length, variation) for value in values}
            given = map_leaves(lambda x: samples[x] if isinstance(x, Value) else x, (args, kwargs))
            return _describe(function(*given[0], **given[1]), samples)
        except Exception:  # the stand-ins do not suit it, or the real call raises too
            return UNKNOWN

    with _quietly():
        found = attempt(_shrinker(lengths, 0), 0)
        if found is UNKNOWN and any(sizes.estimate(n) > _KEPT for n in lengths):
            found, other = attempt(sizes.estimate, 0), UNKNOWN
        else:
            other = attempt(_shrinker(lengths, 1), 1) if found is not UNKNOWN and values else found
    # What changes with a length or a number is not a type, and the length of a list often does.
    is_settled = other == found or (other is UNKNOWN and type(found) is not list)
    return found if is_settled else UNKNOWN


def _shrinker(lengths: set[Size], variation: int) -> Callable[[Size], int]:
    """Small lengths that are equal, and ordered, as the real ones are."""
    large = sorted({hint for n in lengths if (hint := sizes.hint(n)) is not None and hint > _KEPT})

    def shrink(length: Size) -> int:
        hint = sizes.hint(length)
        if hint is not None and hint <= _KEPT:
            return hint if isinstance(length, int) else max(hint, 2) + variation
        return _KEPT + 1 + variation + (0 if hint is None else large.index(hint))

    return shrink


def _sample(value: Value, length: Callable[[Size], int], variation: int) -> Any:
    kind = value.type
    if isinstance(kind, ObjectType):
        generator = np.random.default_rng if kind.cls is np.random.Generator else kind.cls
        return generator(0)  # type: ignore[misc]
    if isinstance(kind, ArrayType):
        return _sample_array(kind, [length(n) for n in kind.shape], variation)
    if kind.cls is int and (hint := sizes.hint(value.size)) is not None:
        return (-1 if hint > 0 else 1) if variation else hint
    return kind.cls(
        {"b": variation, "i": 1 + variation, "u": 1 + variation}.get(
            kind.dtype.kind, 0.5 - 0.5 * variation
        )
    )


def _sample_array(kind: ArrayType, shape: Sequence[int], variation: int) -> np.ndarray[Any, Any]:
    """Values that most functions accept: valid indices, and probabilities in rising order.

    Square matrices are positive definite.
    """
    count = int(np.prod(shape))
    if count > _MAX_ELEMENTS:
        raise MemoryError
    if kind.dtype.kind in "fc":
        ramp = np.arange(1.0, count + 1)
        data = (ramp / max(ramp.sum(), 1)).reshape(shape) if shape else np.array(1.0 - variation)
    else:
        data = np.full(shape, 1 - variation)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        data = data + np.eye(shape[-1]) * (1 if kind.dtype.kind in "fc" else shape[-1])
    order = sorted(range(kind.ndim), key=lambda axis: -abs(sizes.estimate(kind.strides[axis])))
    sample = np.empty([shape[axis] for axis in order], kind.dtype).transpose(np.argsort(order))
    sample[...] = data
    sample.flags.writeable = kind.writeable
    return sample


def _describe(result: Any, samples: Mapping[Value, Any]) -> Any:
    cls = type(result)
    if result is None:
        return None
    if cls is np.ndarray and is_native(result.dtype):
        return _describe_array(result, samples)
    if isinstance(result, tuple | list) and len(result) <= _MAX_RESULTS:
        parts = [_describe(part, samples) for part in result]
        return getattr(cls, "_make", cls)(parts)
    if cls.__module__.startswith("numpy.random"):
        return ObjectType(cls)
    return ScalarType(int) if cls is int else scalar_type_of(result) or UNKNOWN


def _describe_array(array: np.ndarray[Any, Any], samples: Mapping[Value, Any]) -> Found:
    operand = next((value for value, sample in samples.items() if sample is array), None)
    owner = array if array.base is None else array.base
    bases = (sample.base for sample in samples.values() if isinstance(sample, np.ndarray))
    is_view = any(owner is base for base in bases) or not isinstance(owner, np.ndarray)
    order = tuple(range(array.ndim))
    if not array.flags.c_contiguous:
        order = tuple(sorted(order, key=lambda axis: -array.strides[axis]))
    dense = not is_view and array.transpose(order).flags.c_contiguous and array.size == owner.size
    writeable = bool(array.flags.num & _WRITEABLE)  # `flags.writeable` can warn
    return Found(
        array.dtype, array.ndim, writeable, array.shape, order if dense else None, is_view, operand
    )


_WRITEABLE = 0x400
