"""A just-in-time compiler for unmodified NumPy, CuPy and PyTorch code.

``framefuse.compile(f)`` behaves as ``f`` does, only faster.
"""

import os as _os

from framefuse.runtime import VERSION as __version__
from framefuse.runtime.forks import wait_for_our_imports as _wait_for_our_imports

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

if any(variable.startswith("FRAMEFUSE_") for variable in _os.environ):
    from framefuse import _basics  # noqa: F401  (reads them, and warns of mistakes)

TYPE_CHECKING = False  # `typing` would take as long to import as Python takes to start
if TYPE_CHECKING:
    from framefuse._basics import *  # noqa: F403
    from framefuse._public import *  # noqa: F403
else:
    del TYPE_CHECKING

    def __getattr__(name: str) -> object:
        """Nothing is imported sooner than needed: a program under ``framefuse run`` may not use
        NumPy, or may first set its thread count."""
        if name not in __all__:
            raise AttributeError(f"module 'framefuse' has no attribute {name!r}")
        from importlib import import_module

        for part in ("_basics", "_public"):
            if name not in globals():
                found = vars(import_module(f"framefuse.{part}"))
                globals().update({key: found[key] for key in __all__ if key in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__all__)
