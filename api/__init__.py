"""A just-in-time compiler for unmodified NumPy, CuPy and PyTorch code.

``framefuse.compile(f)`` behaves as ``f`` does, only faster.
"""

import os as _os
import typing as _typing

from framefuse.runtime import VERSION as __version__
from framefuse.runtime.config import config
from framefuse.runtime.errors import (
    BackendCompilerFailed,
    FramefuseError,
    FramefuseWarning,
    GradientError,
    Unsupported,
)
from framefuse.runtime.forks import wait_for_our_imports as _wait_for_our_imports
from framefuse.runtime.logs import set_logs

# ruff: noqa: F405
__all__ = [
    "BackendCompilerFailed",
    "FramefuseError",
    "FramefuseWarning",
    "GradientError",
    "Unsupported",
    "__version__",
    "allow_in_graph",
    "compile",
    "config",
    "custom_op",
    "disable",
    "explain",
    "get_backend",
    "grad",
    "graph_break",
    "is_compiling",
    "list_backends",
    "mark_dynamic",
    "register_backend",
    "reset",
    "set_logs",
    "stats",
    "value_and_grad",
]

_os.register_at_fork(before=_wait_for_our_imports)

if _typing.TYPE_CHECKING:
    from framefuse._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """NumPy is imported no sooner than needed: a program under ``framefuse run`` may not use
        it, or may first set its thread count."""
        if name not in __all__:
            raise AttributeError(f"module 'framefuse' has no attribute {name!r}")
        from framefuse import _public

        globals().update({key: value for key, value in vars(_public).items() if key in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__all__)
