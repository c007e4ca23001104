"""Gives an exception from a graph the traceback that the user's own frames would have given it."""

from __future__ import annotations

import sys
import types
from typing import Any

from framefuse.graph.ir import Location


def _own_frame() -> Any:
    # A generator's frame has no caller, so it keeps none of our frames and their arrays alive.
    yield sys._getframe()


def point_at_user_code(error: BaseException, location: Location | None) -> None:
    """Put an entry for each frame of `location` at the head of the error's traceback."""
    while location is not None:
        code = _own_frame.__code__.replace(
            co_filename=location.filename,
            co_name=location.function,
            co_qualname=location.function,
            co_firstlineno=location.line,
        )
        frame = next(types.FunctionType(code, {"sys": sys})())
        error.__traceback__ = types.TracebackType(error.__traceback__, frame, -1, location.line)
        location = location.caller
