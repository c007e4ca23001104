"""A just-in-time compiler for unmodified NumPy, CuPy and PyTorch code.

``framefuse.compile(f)`` behaves as ``f`` does, only faster.
"""

from framefuse._compile import compile
from framefuse._explain import explain
from framefuse._reset import reset
from framefuse.backends.registry import get_backend, list_backends, register_backend
from framefuse.runtime import VERSION as __version__
from framefuse.runtime.config import config
from framefuse.runtime.directives import (
    allow_in_graph,
    custom_op,
    disable,
    graph_break,
    is_compiling,
    mark_dynamic,
)
from framefuse.runtime.errors import (
    BackendCompilerFailed,
    FramefuseError,
    FramefuseWarning,
    Unsupported,
)
from framefuse.runtime.logs import set_logs
from framefuse.runtime.stats import stats

__all__ = [
    "BackendCompilerFailed",
    "FramefuseError",
    "FramefuseWarning",
    "Unsupported",
    "__version__",
    "allow_in_graph",
    "compile",
    "config",
    "custom_op",
    "disable",
    "explain",
    "get_backend",
    "graph_break",
    "is_compiling",
    "list_backends",
    "mark_dynamic",
    "register_backend",
    "reset",
    "set_logs",
    "stats",
]
