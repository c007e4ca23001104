"""The part of the public interface that needs NumPy. `framefuse` loads it on first use."""

# ruff: noqa: F401
from framefuse._compile import compile
from framefuse._explain import explain
from framefuse._grad import grad, value_and_grad
from framefuse._reset import reset
from framefuse.backends.registry import get_backend, list_backends, register_backend
from framefuse.runtime.directives import (
    allow_in_graph,
    custom_op,
    disable,
    graph_break,
    is_compiling,
    mark_dynamic,
)
from framefuse.runtime.stats import stats
