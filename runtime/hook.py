"""The frame-evaluation hook (PEP 523), and which frames it offers to the compiler.

``call_watched(settings, fn, args, kwargs)`` calls with the hook on in this thread, for the frame of
``fn`` and those beneath; ``call_unwatched(fn, args, kwargs)`` calls with it off. On a miss the hook
calls ``settings.compile_frame(cache, function, args)``. With None for settings it serves only the
code that ``framefuse run`` has adopted.
"""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType, FunctionType, TracebackType
from typing import Any

from framefuse.runtime import _dispatch
from framefuse.runtime._dispatch import call_unwatched as call_unwatched
from framefuse.runtime._dispatch import call_watched as call_watched
from framefuse.runtime._dispatch import get_handled_exception as get_handled_exception
from framefuse.runtime._dispatch import set_handled_exception as set_handled_exception
from framefuse.runtime._dispatch import trace_libraries as trace_libraries
from framefuse.runtime.config import config, watch
from framefuse.runtime.errors import FramefuseError

# Their own frames gain nothing from compiling; the user's callbacks beneath them still do.
_LIBRARIES = frozenset(
    "numpy scipy pandas matplotlib sklearn sympy torch cupy cupyx triton numba jax dask distributed"
    " attr attrs bytecode IPython ipykernel _pytest pluggy setuptools _distutils_hack".split()
)
# It runs a callback again in the backward pass, which must save the same tensors as the first run.
# The hook may be on for only one of the two.
_REPEATS_CALLBACKS = "torch.utils.checkpoint"
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # functions of their own on 3.11


def skip_code(code: CodeType) -> None:
    """The hook lets frames of this code run plain, and goes on watching beneath them."""
    _dispatch.set_policy(code, _dispatch.SKIP)


def is_library(function: FunctionType) -> bool:
    """Whether a function belongs to the standard library or to a well-known package."""
    return _policy(function) in (_dispatch.LIBRARY, _dispatch.UNWATCHED)


def is_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether the hook would offer a function with this code and these globals."""
    return _policy_of(code, namespace) == _dispatch.TRACE


def is_users_file(file: str) -> bool:
    """As `is_users`, where only the file is known."""
    parts = ("", ".graph", ".runtime", ".tracer")  # folders of their own in a checkout
    ours = (getattr(sys.modules.get(f"framefuse{part}"), "__path__", ()) for part in parts)
    if _is_standard(file) or file.startswith(tuple(f"{p}{os.sep}" for path in ours for p in path)):
        return False
    return file.rpartition("-packages" + os.sep)[2].partition(os.sep)[0] not in _LIBRARIES


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages" + os.sep not in file


def _policy(function: FunctionType) -> int:
    """Asked once for each code object that the hook meets."""
    return _policy_of(function.__code__, function.__globals__)


def _policy_of(code: CodeType, namespace: dict[str, Any]) -> int:
    package, is_standard = _package(namespace), _is_standard(code.co_filename)
    if package == "framefuse" or code.co_name in _COMPREHENSIONS:
        return _dispatch.SKIP
    if package == "torch" and dict.get(namespace, "__name__") == _REPEATS_CALLBACKS:
        return _dispatch.UNWATCHED
    return _dispatch.LIBRARY if is_standard or package in _LIBRARIES else _dispatch.TRACE


def _package(namespace: dict[str, Any]) -> str:
    module = dict.get(namespace, "__name__")
    if type(module) is str and module == "__main__":
        module = dict.get(namespace, "__package__")
    return module.partition(".")[0] if type(module) is str else ""


def _without_our_frames(error: BaseException, head: TracebackType | None) -> TracebackType | None:
    """The traceback of an exception that leaves an exit, as the plain function would give it.

    Frames of ours at its very end stay, since the fault may then be ours.
    """
    if config.verbose or isinstance(error, FramefuseError):
        return head
    kept, link = None, head
    while link is not None:
        if _package(link.tb_frame.f_globals) != "framefuse":
            if kept is None:
                head = link
            elif kept.tb_next is not link:
                kept.tb_next = link
            kept = link
        link = link.tb_next
    return head


def _new_cache() -> _dispatch.Cache:
    from framefuse.runtime.cache import Cache

    return Cache()


_dispatch.set_callbacks(_policy, _new_cache, _without_our_frames)
watch("disable", _dispatch.set_disabled)
os.register_at_fork(after_in_child=_dispatch.forget_other_threads)
