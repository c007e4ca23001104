"""Graphs of tensors: torch runs the graph, and groups of its calls run as generated kernels.

The kernels come from the `c` or the `triton` backend, by the device of each group. Those see only
arrays, so views, identity, version counters and the autograd tape all stay torch's own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from framefuse.backends.plan.planner import is_library_call
from framefuse.backends.torch.attention import fuse_attention
from framefuse.backends.torch.capture.program import with_captures
from framefuse.backends.torch.checkpoints import apply_checkpoints
from framefuse.backends.torch.cpu.substitutes import substitute_cpu_calls
from framefuse.backends.torch.foreach.runs import fuse_foreach
from framefuse.backends.torch.fused import Fuser
from framefuse.backends.torch.masks import share_attention_masks
from framefuse.backends.torch.partition import partition
from framefuse.graph.ir import Graph
from framefuse.runtime import logs, stats


def compile_graph(
    graph: Graph, *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., tuple[Any, ...]]:
    """`mode` and `options` go on to the backend that generates the kernels."""
    options = options or {}
    # CUDA graphs are made of whole stretches, not of each group's few launches.
    settings = {"mode": mode, "options": {**options, "cuda_graphs": False}}
    fuser = Fuser(graph.name, settings)
    fused = partition(fuse_attention(graph), fuser)
    fuser.finish()
    left = (node for node in fused.body.walk() if node.call and not fuser.made(node.call.target))
    stats.bump("library_calls", sum(map(is_library_call, left)))
    logs.log("fusion", "%s", fused)
    share_attention_masks(fused)
    substitute_cpu_calls(fused)
    apply_checkpoints(fused)
    fuse_foreach(fused)
    return with_captures(fused, mode, options.get("cuda_graphs"))
