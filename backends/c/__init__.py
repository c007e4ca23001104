"""The `c` backend: a whole graph as one native function, built for this CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.graph.ir import Graph


def compile_graph(
    graph: Graph,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """A callable that does what `graph` does, for inputs of the graph's types.

    Every mode gives the same code. The one option is `fastmath`.
    """
    if graph.holds_tensors:
        from framefuse.backends import torch

        return torch.compile_graph(graph, mode=mode, options=options)
    from framefuse.backends.c.host.build import build

    return build(graph, fastmath=bool((options or {}).get("fastmath")))
