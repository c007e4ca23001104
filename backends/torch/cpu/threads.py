"""Lends torch's OpenMP team to the engine.

After each of torch's calls its threads spin for milliseconds. Workers of the engine's own would
have to share the cores with them, and then hold up torch's next call in their turn.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from framefuse.runtime import _engine

_FUNCTIONS = ("GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num")


@functools.cache
def find_team() -> None:
    """Looks among torch's own dependencies, since a process may hold several OpenMP libraries."""
    import framefuse.backends.c.host.build  # noqa: F401  It keeps the engine's thread count.

    with contextlib.suppress(OSError, AttributeError):  # a build without OpenMP
        library = ctypes.CDLL(torch._C.__file__)
        found = (ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _FUNCTIONS)
        _engine.know_team(*(function.value or 0 for function in found))


def on_team(kernel: Callable[..., Any]) -> Callable[..., Any]:
    find_team()
    return functools.partial(_engine.on_team, kernel)
