"""What users say to steer the tracer, and the marks by which the tracer knows."""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, Generic, TypeVar

import attrs
import numpy as np

from framefuse.runtime._dispatch import Compiled as Compiled  # the tracer inlines its `_target`
from framefuse.runtime.hook import call_unwatched, skip_code

Mark = TypeVar("Mark")


class _Marks(Generic[Mark]):
    """Marks on objects by identity, which go when the object does."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[object, Mark]] = {}

    def get(self, target: object) -> Mark | None:
        return self._marks.get(id(target), (None, None))[1]

    def set(self, target: object, mark: Mark) -> None:
        key, marks = id(target), self._marks
        try:
            keeper: object = weakref.ref(target, lambda _: marks.pop(key, None))
        except TypeError:  # a ufunc, say; kept alive so that its address is never reused
            keeper = target
        marks[key] = keeper, mark


def graph_break(message: str = "") -> None:
    """End the current graph here and begin another. Does nothing in plain Python."""


def is_compiling() -> bool:
    """True in code that is being compiled, and False in plain Python."""
    return False


def disable(fn: Callable[..., Any] | None = None, *, recursive: bool = True) -> Any:
    """Keep a function in the interpreter: a call to it is a graph break.

    The functions that it calls stay in the interpreter too, unless ``recursive=False``.
    """
    if fn is None:
        return functools.partial(disable, recursive=recursive)
    if not callable(fn):
        raise TypeError(f"disable expects a callable, not {type(fn).__name__}")
    if inspect.isclass(fn):
        raise TypeError("disable expects a function; decorate the methods of the class")
    target = fn._target if isinstance(fn, Compiled) else fn
    if not recursive and inspect.isfunction(target):
        target = _unseen_copy(target)

    def disabled(*args: Any, **kwargs: Any) -> Any:
        if recursive:
            return call_unwatched(target, args, kwargs)
        return target(*args, **kwargs)

    _disabled.set(disabled.__code__, True)
    return functools.wraps(fn)(disabled)


def _unseen_copy(fn: Any) -> Any:
    copy = copy_function(fn)
    copy.__code__ = fn.__code__.replace()
    skip_code(copy.__code__)
    return copy


def copy_function(fn: FunctionType) -> FunctionType:
    copy = FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(fn, name))
    vars(copy).update(vars(fn))
    return copy


def is_disabled(fn: object) -> bool:
    """Decided by the function's code, so a guard on ``__code__`` covers it."""
    return isinstance(fn, FunctionType) and bool(_disabled.get(fn.__code__))


def mark_dynamic(array: Any, axis: int | Iterable[int]) -> None:
    """Compile for any length of these axes from the first call that is given this array."""
    if not hasattr(array, "ndim"):
        raise TypeError(f"mark_dynamic expects an array, not {type(array).__name__}")
    axes = [operator.index(a) for a in (axis if isinstance(axis, Iterable) else [axis])]
    for index in axes:
        if not -array.ndim <= index < array.ndim:
            raise np.exceptions.AxisError(index, array.ndim)
    _dynamic_axes.set(array, dynamic_axes(array) | {index % array.ndim for index in axes})


def dynamic_axes(array: object) -> frozenset[int]:
    return _dynamic_axes.get(array) or frozenset()


@attrs.frozen
class ArraySpec:
    """What a result rule knows of an array. A length may be symbolic; it allows arithmetic."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)


@attrs.frozen
class CustomOp:
    """A function that goes into the graph as one call. Without a `rule` it is a graph break."""

    rule: Callable[..., Any] | None
    written_positions: frozenset[int] = frozenset()
    written_names: frozenset[str] = frozenset()

    def result(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An `ArraySpec`, a scalar type, None or a tuple of those; arrays come in as specs."""
        assert self.rule is not None
        return _normalised(self.rule(*args, **kwargs))

    def written(self, args: Sequence[Mark], kwargs: Mapping[str, Mark]) -> list[Mark]:
        """The arguments of a call that the op writes to."""
        positional = [arg for index, arg in enumerate(args) if index in self.written_positions]
        return positional + [arg for name, arg in kwargs.items() if name in self.written_names]


def _normalised(result: Any) -> Any:
    match result:
        case None | ArraySpec():
            return result
        case type() if result in (bool, int, float, complex) or issubclass(result, np.generic):
            return result
        case np.dtype():
            return result.type
        case (tuple() | list() as shape, np.dtype() | type() | str() as dtype) if not any(
            isinstance(length, ArraySpec | tuple | list | np.dtype | type) for length in shape
        ):
            return ArraySpec(tuple(shape), np.dtype(dtype))
        case tuple():
            return tuple(map(_normalised, result))
    raise TypeError(
        f"a result rule returned {result!r}; it must return an array argument, (shape, dtype), "
        "a scalar type, None, or a tuple of those"
    )


def custom_op(
    fn: Callable[..., Any] | None = None,
    *,
    result: Callable[..., Any],
    writes: str | int | Iterable[str | int] = (),
) -> Any:
    """Let a function that cannot be traced stay in the graph, as one call.

    ``result`` takes the function's arguments, where each array has only ``shape``, ``ndim`` and
    ``dtype``. It describes what the function returns: ``(shape, dtype)`` or one of the array
    arguments for a new C-contiguous array like it, a scalar type, None, or a tuple of those.
    ``writes`` gives the names or positions of the arrays that the function changes. It must have no
    other effect that the compiled code could see.
    """
    if fn is None:
        return functools.partial(custom_op, result=result, writes=writes)
    if not callable(fn) or not callable(result):
        raise TypeError("custom_op expects a callable, and another as its result rule")
    parameters = (
        [writes] if isinstance(writes, str) or not isinstance(writes, Iterable) else list(writes)
    )
    _custom_ops.set(fn, CustomOp(result, *_positions_and_names(fn, parameters)))
    return fn


def _positions_and_names(fn: Any, parameters: list[Any]) -> tuple[frozenset[int], frozenset[str]]:
    names = {p for p in parameters if isinstance(p, str)}
    positions = {p for p in parameters if not isinstance(p, str)}
    if not all(type(p) is int and p >= 0 for p in positions):
        raise TypeError("writes= takes the names of parameters, or their positions from 0")
    try:
        known = inspect.signature(fn).parameters
    except ValueError:  # native code need not have a signature
        if names:
            raise ValueError("this function has no signature: give writes= as positions") from None
        return frozenset(positions), frozenset()
    if unknown := names - known.keys():
        raise ValueError(f"writes= names {min(unknown)!r}; the parameters are {', '.join(known)}")
    kinds = [parameter.kind for parameter in known.values()]
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    if positions and max(positions) >= count and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise ValueError(f"writes= has position {max(positions)}, and the function takes {count}")
    for position, (name, parameter) in enumerate(known.items()):
        if parameter.kind < parameter.VAR_POSITIONAL and (name in names or position in positions):
            positions.add(position)
            names.add(name)
    return frozenset(positions), frozenset(names)


def allow_in_graph(fn: Any = None, *, result: Callable[..., Any] | None = None) -> Any:
    """Put calls of a function without effects into the graph, instead of tracing it.

    ``result`` is as for `custom_op`. Without it, each call is a graph break that asks for one.
    """
    if fn is None:
        return functools.partial(allow_in_graph, result=result)
    if isinstance(fn, list | tuple):
        return [allow_in_graph(each, result=result) for each in fn]
    if not callable(fn):
        raise TypeError(f"allow_in_graph expects a callable, not {type(fn).__name__}")
    if result is not None and not callable(result):
        raise TypeError(f"result= expects a callable, not {type(result).__name__}")
    _custom_ops.set(fn, CustomOp(result))
    return fn


def custom_op_of(fn: object) -> CustomOp | None:
    return _custom_ops.get(fn)


_disabled: _Marks[bool] = _Marks()
_dynamic_axes: _Marks[frozenset[int]] = _Marks()
_custom_ops: _Marks[CustomOp] = _Marks()
