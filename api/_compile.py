"""``framefuse.compile``, and the callable that it returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar, overload

from framefuse import _pickling
from framefuse._modules import CompiledModule, compiled_module
from framefuse._settings import Settings, settings_for
from framefuse.backends.registry import Backend
from framefuse.runtime.directives import Compiled, is_disabled
from framefuse.runtime.hook import SUSPENDS

Function = TypeVar("Function", bound=Callable[..., Any])

_OWN_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "__signature__")


class CompiledFunction(Compiled):
    """Stands for the callable in ``__wrapped__``, whose attributes it shares. See compiled.c."""

    def __init__(self, target: Any, settings: Settings, *function_and_first: Any) -> None:
        super().__init__(target, settings, *function_and_first)
        functools.update_wrapper(self, target, updated=())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_ATTRIBUTES:
            vars(self)[name] = value
        else:
            setattr(self._target, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN_ATTRIBUTES:
            super().__delattr__(name)
        else:
            delattr(self._target, name)

    def __repr__(self) -> str:
        return f"<compiled {self._target!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickling.reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        import copy

        target = copy.deepcopy(self._target, memo)
        return self if target is self._target else wrap(target, self._settings)

    @functools.cached_property
    def _plain(self) -> FunctionType:
        return _pickling.findable_copy(self)


@overload
def compile(fn: Function, **arguments: Any) -> Function: ...
@overload
def compile(fn: None = None, **arguments: Any) -> Callable[[Function], Function]: ...
def compile(  # type: ignore[misc]
    fn: Any = None,
    *,
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """Make a callable that behaves as `fn` does, only faster. Also a decorator.

    Nothing is compiled until the first call. Generator and coroutine functions are returned as they
    are.

    :param backend: a name from `list_backends`, or ``(graph, example_inputs) -> callable``.
    :param fullgraph: raise `Unsupported` where a graph break would be needed.
    :param dynamic: whether sizes are symbolic from the start, never, or (None) once they change.
        Lengths of 0 and 1 stay constant, and so at first does a last axis of 4 or less.
    :param mode: ``"default"``, ``"reduce-overhead"`` or ``"max-autotune"``.
    :param options: for the backend, such as ``{"fastmath": True}``.
    :param disable: return `fn` itself.
    """
    settings = settings_for(backend, fullgraph, dynamic, mode, options)

    def decorate(fn: Any) -> Any:
        if not callable(fn) and not isinstance(fn, classmethod):
            hint = f"; did you mean backend={fn!r}?" if isinstance(fn, str) else ""
            raise TypeError(f"compile expects a callable, not {type(fn).__name__}{hint}")
        if disable:
            return fn
        is_module = isinstance(fn, getattr(sys.modules.get("torch.nn"), "Module", ()))
        return compiled_module(wrap(fn, settings)) if is_module else wrap(fn, settings)

    return decorate if fn is None else decorate(fn)


def wrap(target: Any, settings: Settings) -> Any:
    match target:
        case Compiled():
            return wrap(target._target, settings)
        case CompiledModule():
            return wrap(target._compiled_call, settings)
        case staticmethod() | classmethod():
            return type(target)(wrap(target.__func__, settings))
        case MethodType(__func__=Compiled() as compiled):
            return wrap(MethodType(compiled._target, target.__self__), settings)
        case FunctionType() as function if not str(function.__module__).startswith("torch.nn."):
            first = []
        case MethodType(__func__=FunctionType() as function):
            first = [target.__self__]
        case _:
            function, first = FunctionType(_calling_code(target), {}), [target]
    if function.__code__.co_flags & SUSPENDS or is_disabled(function):
        return target
    return CompiledFunction(target, settings, function, *first)


def _call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


_calling_codes: weakref.WeakKeyDictionary[Any, CodeType] = weakref.WeakKeyDictionary()


def _calling_code(target: Any) -> CodeType:
    """A frame to trace for a callable that has none of its own, and so a place for its caches.

    Callables that run the same code share one, as closures share their code object.
    """
    kind = target
    while isinstance(kind, functools.partial):
        kind = kind.func
    if not inspect.isroutine(kind) and not inspect.isclass(kind):
        kind = type(kind) if inspect.isfunction(type(kind).__call__) else None
    name = getattr(kind or target, "__name__", type(target).__name__)
    code = _call.__code__.replace(co_name=name, co_qualname=name)
    with contextlib.suppress(TypeError):  # it cannot be referred to weakly
        return _calling_codes.setdefault(kind, code)
    return code
