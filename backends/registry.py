"""Backends by name: built in, registered at run time, or installed as entry points."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.runtime.errors import FramefuseError, UnknownBackend, warn_once

# (graph, example_inputs) -> callable; mode= and options= are passed only when the user gave them.
Backend = Callable[..., Callable[..., Any]]

ENTRY_POINT_GROUP = "framefuse.backends"
_BY_DEVICE = {"cpu": "c", "cuda": "triton"}


def auto(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Generate code for the device that the graph's arrays are on."""
    return get_backend(_BY_DEVICE[graph.device])(graph, example_inputs, **settings)


def eager(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Replay the graph with the array library's own functions."""
    return graph


_BUILT_IN = {
    "auto": f"{__name__}:auto",
    "eager": f"{__name__}:eager",
    "c": "framefuse.backends.c:compile_graph",
    "triton": "framefuse.backends.triton.backend:compile_graph",
    "debug": "framefuse.backends.debug:compile_graph",
}
# `auto` passes its options to either device's backend, so each takes the other's. `debug` passes
# on all but its own.
_OPTIONS = ("cuda_graphs", "fastmath")
_DEBUG_OPTIONS = ("backend", "minify", "repro_dir")
_registered: dict[str, Backend] = {}


def register_backend(backend: Any = None, name: Any = None) -> Any:
    """Make a backend known by a name, which by default is its own. Also a decorator.

    The name and the backend may come in either order.
    """
    if isinstance(backend, str):
        backend, name = name, backend
    if backend is None:
        return functools.partial(register_backend, name=name)
    name = name or getattr(backend, "__name__", None)
    if not callable(backend) or not isinstance(name, str):
        raise TypeError("register_backend expects a callable and a name")
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backend; choose another name")
    _registered[name] = backend
    return backend


def get_backend(backend: str | Backend) -> Backend:
    """The backend of this name, or ``ValueError``. A callable is its own backend."""
    if callable(backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"a backend is a name or a callable, not {type(backend).__name__}")
    if backend in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[backend])
    if backend not in _registered:
        _registered[backend] = _load_installed(backend)
    return _registered[backend]


def list_backends() -> list[str]:
    """The names of the built-in, the registered and the installed backends."""
    return sorted({*_BUILT_IN, *_registered, *_installed().names})


def is_built_in(backend: str | Backend) -> bool:
    return isinstance(backend, str) and backend in _BUILT_IN


def is_switch(value: Any) -> bool:
    """True, False, None, or a number equal to one of them."""
    return value is None or (getattr(value, "ndim", 0) == 0 and value in (True, False))


def check_options(backend: str | Backend, options: Mapping[str, Any]) -> None:
    """A misspelt option would otherwise do nothing, and "no" would count as true, unnoticed."""
    known: tuple[str, ...] = _OPTIONS
    if backend == "debug":
        known, backend = known + _DEBUG_OPTIONS, options.get("backend", "auto")
        if not is_built_in(backend):
            get_backend(backend)
    for name, value in options.items() if backend in ("auto", "c", "triton") else ():
        if name not in known:
            warn_once(f"the option {name!r} is ignored; the options are {', '.join(known)}.")
        elif name in _OPTIONS and not is_switch(value):
            raise TypeError(f"the option {name!r} must be True or False, not {value!r}")


def _installed() -> Any:
    import importlib.metadata  # slow, and seldom needed

    return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)


def _load_installed(name: str) -> Backend:
    for entry_point in _installed().select(name=name):
        try:
            return entry_point.load()
        except Exception as error:
            message = f"backend {name!r} could not be loaded from {entry_point.value}: {error}"
            raise FramefuseError(message) from error
    raise UnknownBackend(f"unknown backend {name!r}; the backends are {', '.join(list_backends())}")
