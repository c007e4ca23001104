"""The arguments of one ``compile``, which also name the caches that it uses."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from framefuse.backends.registry import Backend, check_options, get_backend, is_built_in, is_switch
from framefuse.runtime.config import config
from framefuse.runtime.errors import (
    BackendCompilerFailed,
    FramefuseError,
    ToolchainError,
    warn_once,
)
from framefuse.runtime.progress import progress
from framefuse.runtime.references import Exactly
from framefuse.runtime.stats import bump

if TYPE_CHECKING:
    from framefuse.runtime.cache import Cache

MODES = ("default", "reduce-overhead", "max-autotune")


@attrs.frozen(eq=False)
class Settings:
    """Made by `settings_for`, so that equal settings are one object and share compiled code."""

    backend: str | Backend  # a name only for built-in ones, which load when they are first used
    fullgraph: bool
    dynamic: bool | None
    mode: str | None
    options: Mapping[str, Any] | None
    is_adopted: bool = False  # by `framefuse run`

    @property
    def in_background(self) -> bool:
        return self.is_adopted or config.background

    def compile_frame(self, cache: Cache, function: Any, args: tuple[Any, ...]) -> None:
        """What native code calls on a miss, with the hook off."""
        try:
            from framefuse._session import compile_frame
        except Exception as error:
            if not config.suppress_errors:
                raise
            cache.close()
            bump("fallbacks")
            warn_once(
                f"compiled functions run as plain Python, since the compiler cannot be loaded: "
                f"{error!r}. Reinstall framefuse, and check that no file of yours hides a package."
            )
            return

        try:
            cache.fill(function, args, lambda: compile_frame(self, cache, function, args))
        except FramefuseError as error:
            if not config.verbose:  # the message says where; our frames would bury it
                error.__traceback__ = None
                if isinstance(error.__cause__, FramefuseError):
                    error.__cause__.__traceback__ = None
                    vars(error.__cause__).pop("__notes__", None)  # all that a compiler printed
            raise

    def compile_graph(self, graph: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Hand a graph to the backend. Whatever goes wrong there is a `BackendCompilerFailed`."""
        backend = _default_backend() if self.backend == "auto" else self.backend
        given: dict[str, Any] = {} if self.mode is None else {"mode": self.mode}
        if self.options is not None:
            given["options"] = dict(self.options)
        try:
            with progress(f"compiling {getattr(graph, 'name', 'a graph')}"):
                compiled = get_backend(backend)(graph, example_inputs, **given)
            if not callable(compiled):
                raise TypeError(f"it returned {type(compiled).__name__}, which is not callable")
        except Exception as error:
            failure = _failure(backend, error)
            if config.verbose and (script := _script(error, backend, graph, example_inputs, given)):
                failure.add_note(script)
            raise failure from error
        return compiled


def _default_backend() -> str | Backend:
    """A name is looked up this late because the program may register it after the import."""
    try:
        get_backend(config.backend)
    except FramefuseError as error:
        warn_once(f"config.backend, or FRAMEFUSE_BACKEND, is ignored: {error}.")
        return "auto"
    return config.backend


def _failure(backend: str | Backend, error: Exception) -> BackendCompilerFailed:
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", None)
    cause, remedy = f"{type(error).__name__}: {error}", ""
    if not isinstance(backend, str):
        remedy = "FRAMEFUSE_VERBOSE=1 adds its traceback, and a script that reproduces this"
    if isinstance(error, FramefuseError):
        cause = str(error).removesuffix(f"; {error.remedy}")
        remedy = error.remedy or "`python -m framefuse doctor` checks the installation"
    return BackendCompilerFailed(
        f"backend {name or type(backend).__name__!r} failed: {cause}", remedy=remedy
    )


def _script(
    error: Exception, backend: Any, graph: Any, inputs: Sequence[Any], given: dict[str, Any]
) -> str | None:
    """Shrinking takes many compiles, so not for a compiler that is missing, or hangs."""
    if isinstance(error, ToolchainError) and not error.output:
        return None
    from framefuse.backends.debug import reproduce_failure

    try:
        return reproduce_failure(backend, graph, inputs, **given)
    except Exception as second:  # which must not hide the first
        return f"No script could be written for it: {second!r}"


_known: weakref.WeakValueDictionary[tuple[Any, ...], Settings] = weakref.WeakValueDictionary()


def settings_for(
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Settings:
    if mode is not None and not isinstance(mode, str):
        raise TypeError(f"mode must be a string, not {type(mode).__name__}")
    if not is_built_in(backend):
        backend = get_backend(backend)
    elif mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    if not is_switch(dynamic):
        raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
    check_options(config.backend if backend == "auto" else backend, options or {})
    settings = Settings(
        backend,
        bool(fullgraph),
        None if dynamic is None else bool(dynamic),
        mode,
        None if options is None else dict(options),
    )
    key = (
        backend if isinstance(backend, str) else id(backend),
        settings.fullgraph,
        settings.dynamic,
        mode,
        Exactly(None if options is None else tuple(options.items())),
    )
    return _known.setdefault(key, settings)
