"""``framefuse.grad`` and ``framefuse.value_and_grad``.

The function that they return calls `evaluate`. In compiled code the tracer has a model for that
(`tracing`), and elsewhere it compiles a graph of its own (`calling`).
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from framefuse.runtime.hook import call_unwatched

Options = tuple[int | tuple[int, ...], bool, bool]  # argnums, has_aux, with_value


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that takes the arguments of `fn`, and returns the gradient of its result.

    `fn` returns a real scalar. The gradient has the structure, shapes and dtypes of the argument:
    a float, an array of floats, or lists, tuples and dicts of them. What cannot be differentiated
    raises `GradientError`.

    :param argnums: the position of the argument, or a tuple of positions for a tuple of gradients.
    :param has_aux: `fn` returns ``(scalar, extra)``, and the new function ``(gradient, extra)``.
    """
    return _public(fn, argnums, has_aux, with_value=False)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the new function returns ``(what fn returns, gradient)``."""
    return _public(fn, argnums, has_aux, with_value=True)


def _public(fn: Any, argnums: Any, has_aux: bool, *, with_value: bool) -> Callable[..., Any]:
    from framefuse._grad import calling

    if not callable(fn):
        raise TypeError(f"grad expects a callable, not {type(fn).__name__}")
    options = checked_argnums(argnums), bool(has_aux), with_value
    gradient = closure(fn, options)
    code = calling.site_of(fn, options).own_copy(gradient.__code__)
    gradient = FunctionType(code, gradient.__globals__, None, None, gradient.__closure__)
    functools.update_wrapper(gradient, fn, assigned=("__module__",), updated=())
    return gradient


def checked_argnums(argnums: Any) -> int | tuple[int, ...]:
    try:
        if not isinstance(argnums, Sequence):
            return operator.index(argnums)
        return tuple(map(operator.index, argnums))
    except TypeError:
        raise TypeError(f"argnums must be an int or a tuple of ints, not {argnums!r}") from None


def closure(fn: Any, options: Options) -> Any:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return evaluate(fn, options, args, kwargs)

    return gradient


def evaluate(fn: Any, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call_unwatched(_calling().run, (fn, options, args, kwargs))


@functools.cache
def _calling() -> Any:
    """It imports the tracer, which takes a while."""
    from framefuse._grad import calling

    return calling
