"""Process-wide settings. Each can also be given as the variable ``FRAMEFUSE_<NAME>``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from framefuse.runtime.errors import warn_once

_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
_LARGEST = 1_000_000


def _flag(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE + _FALSE:
        raise ValueError(f"one of {', '.join(_TRUE + _FALSE)}")
    return text in _TRUE


def _count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= _LARGEST:
        raise ValueError(f"a whole number from 1 to {_LARGEST}")
    return int(text)


def _seconds(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(str(value))) <= _LARGEST:
            return seconds
    raise ValueError(f"a number of seconds above 0, and at most {_LARGEST}")


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise ValueError("a path")
    return os.path.abspath(os.path.expanduser(value))


def _backend(value: object) -> object:
    if not isinstance(value, str) and not callable(value):
        raise ValueError("a backend or its name")
    return value


# name -> (default, parser). A parser's ValueError says which values are allowed.
_SETTINGS: dict[str, tuple[Any, Callable[[object], Any]]] = {
    "suppress_errors": (True, _flag),
    "recompile_limit": (8, _count),
    "backend": ("auto", _backend),
    "disable": (False, _flag),
    "verbose": (False, _flag),
    "background": (False, _flag),
    "num_threads": (None, _count),
    "compile_timeout": (120.0, _seconds),
    "disk_cache": (True, _flag),
    "cache_dir": (None, _path),
    "cache_megabytes": (256, _count),
}


class Config:
    """The settings, as attributes that are checked when they are set."""

    suppress_errors: bool  # a compiler fault warns once and the code runs uncompiled
    recompile_limit: int  # versions of one function, before further ones run uncompiled
    backend: Any  # what backend="auto" stands for
    disable: bool  # compiled functions run as plain Python
    verbose: bool  # failures show the internal traceback, and a script that reproduces them
    background: bool  # run as plain Python until the compiled code is ready
    num_threads: int | None  # None: see framefuse.runtime.cpu.thread_count
    compile_timeout: float  # seconds for one run of an external compiler
    disk_cache: bool
    cache_dir: str | None  # None: the user's cache folder
    cache_megabytes: int

    _watchers: dict[str, list[Callable[[Any], object]]]

    def __init__(self) -> None:
        vars(self)["_watchers"] = {name: [] for name in _SETTINGS}
        for name in _SETTINGS:
            vars(self)[name] = _from_environment(name)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self)[name] = checked = _checked(name, value)
        for watcher in self._watchers[name]:
            watcher(checked)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _SETTINGS)})"

    @contextlib.contextmanager
    def patch(self, **changes: object) -> Iterator[None]:
        """Change settings for the length of a ``with`` block, or of a decorated function."""
        checked = {name: _checked(name, value) for name, value in changes.items()}
        before = {name: getattr(self, name) for name in changes}
        try:
            for name, value in checked.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


def watch(name: str, watcher: Callable[[Any], object]) -> None:
    """Call `watcher` with a setting's value, now and at every change."""
    config._watchers[name].append(watcher)
    watcher(getattr(config, name))


def _checked(name: str, value: object) -> Any:
    if name not in _SETTINGS:
        raise AttributeError(f"no setting {name!r}; the settings are {', '.join(_SETTINGS)}")
    default, parse = _SETTINGS[name]
    if value is None and default is None:
        return None
    try:
        return parse(value)
    except ValueError as allowed:
        raise ValueError(f"config.{name} must be {allowed}, not {value!r}") from None


def _from_environment(name: str) -> Any:
    default, parse = _SETTINGS[name]
    variable = f"FRAMEFUSE_{name.upper()}"
    if text := os.environ.get(variable):
        try:
            return parse(text)
        except ValueError as allowed:
            warn_once(f"{variable}={text!r} is ignored: it must be {allowed}.")
    return default


def _warn_of_misspelt_variables() -> None:
    known = [f"FRAMEFUSE_{name.upper()}" for name in (*_SETTINGS, "logs")]
    for variable in os.environ:
        if variable.startswith("FRAMEFUSE_") and variable not in known:
            import difflib

            for meant in difflib.get_close_matches(variable, known, n=1, cutoff=0.88):
                warn_once(f"{variable} is ignored; did you mean {meant}?")


_warn_of_misspelt_variables()
config = Config()
