"""The exceptions that framefuse raises, and the warnings that it issues."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable


class FramefuseError(Exception):
    """The base of every error that framefuse itself raises."""

    def __init__(self, message: str = "", *, remedy: str = "") -> None:
        super().__init__(f"{message}; {remedy}" if remedy else message)
        self.remedy = remedy


class Unsupported(FramefuseError):
    """A function compiled with ``fullgraph=True`` needs a graph break.

    Change the line that the message points at, or drop ``fullgraph=True`` to let the interpreter
    run that line.
    """


class GradientError(Unsupported, TypeError):
    """A gradient cannot be taken. The message names the cause, and the line where there is one."""


class BackendCompilerFailed(FramefuseError):
    """A backend could not compile a graph; ``__cause__`` holds its own error.

    Raised only while ``config.suppress_errors`` is off. Otherwise framefuse warns once and the
    function runs uncompiled.
    """


class UnknownBackend(FramefuseError, ValueError):
    """No backend has this name; the message lists those that exist."""


class ToolchainError(FramefuseError):
    """An external compiler is missing, failed or ran out of time.

    The message is short and names the cause and the remedy. `output` is all that the compiler said.
    """

    def __init__(self, message: str, output: str = "", *, remedy: str = "") -> None:
        super().__init__(message, remedy=remedy)
        self.output = output
        if output:
            self.add_note(output[-4000:])


class FramefuseWarning(UserWarning):
    """Something costs speed, but the results are still right."""


# Tracebacks and pickles then use the public names.
for _class in FramefuseError, Unsupported, GradientError, BackendCompilerFailed, FramefuseWarning:
    _class.__module__ = "framefuse"

_warned: set[Hashable] = set()


def warn_once(message: str, key: Hashable = None) -> None:
    """Warn the first time that `key` (by default the message) comes up.

    Never raises: a filter that turns warnings into errors must not make a fallback fatal.
    """
    key = message if key is None else key
    if key in _warned:
        return
    _warned.add(key)
    try:
        warnings.warn(message, FramefuseWarning, stacklevel=_depth_of_user_code())
    except FramefuseWarning:
        print(f"FramefuseWarning: {message}", file=sys.stderr)


def forget_warnings() -> None:
    _warned.clear()


def _depth_of_user_code() -> int:
    """As `warnings` counts it, which passes over the frames of the import system."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in ("framefuse", "threading"):
            depth += 1
        elif not frame.f_code.co_filename.startswith("<frozen importlib"):
            break
        frame = frame.f_back
    return depth
