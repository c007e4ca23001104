"""What the tracer asks of a dialect."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from framefuse.graph.builder import Builder


class Dialect(Protocol):
    def knows(self, target: object) -> bool:
        """Whether this callable is the library's own, so that the tracer must not inline it."""

    def call(
        self,
        builder: Builder,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Add `target(*args, **kwargs)` to the graph, and return its result.

        `target` is a callable that the dialect knows; or, with one of its values as an operand, a
        function of `operator` or `math`, an unbound method like `numpy.ndarray.sum`, or a builtin
        such as `getattr`, `len`, `abs` or `float`. Integers arrive as constants or as values with a
        `size`. Results that are the same on every call (a dtype, a rank) come back as constants.
        """
