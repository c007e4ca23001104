"""From a traced graph to a callable: plan, schedule, render, compile, and write the host code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.backends.plan.planner import plan
from framefuse.backends.triton.devices import Device, choose_device
from framefuse.backends.triton.host import Compiled, HostWriter, kernel_of, view_offset
from framefuse.backends.triton.render import Launch, Parameter, render
from framefuse.backends.triton.stages import Schedule, schedule
from framefuse.backends.triton.support import target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType
from framefuse.runtime.cuda.numpy_arrays import CopyingKernel
from framefuse.runtime.logs import log

_ALIGNMENT = 16
_FEWEST_BATCHED = 4  # launches; with fewer, and no loop, a CUDA graph saves nothing


def compile_graph(
    graph: Graph,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    library = "cupy" if graph.device == "cuda" else "numpy"
    device = choose_device(library)
    planned = plan(graph, target(library))
    compiled = _compile_kernels(planned, library, device, _alignment(planned, example_inputs))
    launches = sum(len(kernel.launches) for kernel in compiled.values())
    batched = launches >= _FEWEST_BATCHED or any(node.op is ops.LOOP for node in planned.nodes)
    batched = bool((options or {}).get("cuda_graphs", batched))
    host = HostWriter(graph, planned, device.runner(batched), compiled)
    log("output_code", "%s", host.source)
    return host.function()


def _compile_kernels(
    planned: Graph, library: str, device: Device, is_aligned: Callable[[Parameter], bool]
) -> dict[Node, Compiled]:
    rendered: dict[Node, tuple[Schedule, list[Launch]]] = {}
    for node in planned.nodes:
        if (kernel := kernel_of(node)) is not None:
            scheduled = schedule(kernel, device.tuning)
            launches = [render(stage, library, is_aligned) for stage in scheduled.stages]
            rendered[node] = scheduled, launches
    every = [launch for _, launches in rendered.values() for launch in launches]
    for source in dict.fromkeys(launch.source for launch in every):
        log(
            "output_code",
            "# %s, %d warps\n%s",
            ", ".join(source.signature),
            source.warps,
            source.text,
        )
    loaded = dict(zip(every, device.load([launch.source for launch in every])))
    if library == "numpy":
        loaded = {launch: CopyingKernel(code, launch.writes) for launch, code in loaded.items()}
    return {
        node: Compiled(scheduled, [(launch, loaded[launch]) for launch in launches])
        for node, (scheduled, launches) in rendered.items()
    }


def _alignment(planned: Graph, example_inputs: Sequence[Any]) -> Callable[[Parameter], bool]:
    """Guesses which parameters are multiples of 16. A launch that proves one wrong recompiles."""
    skewed = {
        value
        for value, example in zip(planned.inputs, example_inputs)
        if isinstance(value.type, ArrayType) and _address(example) % _ALIGNMENT
    }
    for node in planned.nodes:
        if node.op.kind is ops.Kind.VIEW:
            if node.args[0] in skewed or view_offset(node) % _ALIGNMENT != 0:
                skewed.add(node.result)

    def is_aligned(parameter: Parameter) -> bool:
        if isinstance(parameter, Symbol):
            return (sizes.hint(parameter) or 1) % _ALIGNMENT == 0
        return isinstance(parameter.type, ArrayType) and parameter not in skewed

    return is_aligned


def _address(array: Any) -> int:
    return array.ctypes.data if hasattr(array, "ctypes") else array.data.ptr
