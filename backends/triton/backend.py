"""From a traced graph to a callable: plan, schedule, render, compile, and write the host code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framefuse.backends.triton.attention.planning import plan_with_attention
from framefuse.backends.triton.autotune import Autotuner
from framefuse.backends.triton.contest import Contest
from framefuse.backends.triton.devices import Gpu, choose_device
from framefuse.backends.triton.host.writer import HostWriter, kernel_of
from framefuse.backends.triton.indices import view_offset
from framefuse.backends.triton.lanes.loops import run_loops_in_lanes
from framefuse.backends.triton.products import beats_library
from framefuse.backends.triton.programs import Builder, Program
from framefuse.backends.triton.terms import Parameter
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType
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
    """The backend. With `options={"cuda_graphs": False}` each launch goes out by itself."""
    if graph.holds_tensors:
        from framefuse.backends import torch

        return torch.compile_graph(graph, mode=mode, options=options)
    planned = _plan(graph, library := _library(graph), mode)
    return compile_plan(graph, planned, library, example_inputs, mode=mode, options=options)


def compile_graphs(
    graphs: Sequence[Graph], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> list[Callable[..., tuple[Any, ...]]]:
    """For graphs of one library's arrays. All their kernels are compiled side by side."""
    library = _library(graphs[0])
    plans = [(graph, _plan(graph, library, mode), ()) for graph in graphs]
    return _compile_plans(plans, library, mode, options)


def _plan(graph: Graph, library: str, mode: str | None) -> Graph:
    device = choose_device(library)
    contest = None
    if library == "cupy" and isinstance(device, Gpu):
        contest = Contest(graph, device, mode == "max-autotune")

    def inlines_matmul(node: Node) -> bool:
        return contest.is_won(node) if contest and contest.is_open(node) else beats_library(node)

    planned = plan_with_attention(graph, library, inlines_matmul)
    run_loops_in_lanes(planned, library)
    return planned


def compile_plan(
    original: Any,
    planned: Graph,
    library: str,
    example_inputs: Sequence[Any] = (),
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """`original` is called instead where the current device is another."""
    return _compile_plans([(original, planned, example_inputs)], library, mode, options)[0]


def _compile_plans(
    plans: Sequence[tuple[Any, Graph, Sequence[Any]]],
    library: str,
    mode: str | None,
    options: Mapping[str, Any] | None,
) -> list[Callable[..., tuple[Any, ...]]]:
    device = choose_device(library)
    rendered: dict[Node, Program] = {}
    for _, planned, example_inputs in plans:
        builder = Builder(device, library, _alignment(planned, example_inputs))
        tuner = Autotuner(builder, device, mode == "max-autotune")
        kernels = {
            node: kernel for node in planned.nodes if (kernel := kernel_of(node)) is not None
        }
        rendered.update(zip(kernels, tuner.choose(list(kernels.values()))))
    loaded = dict(zip(rendered, builder.load(list(rendered.values()))))
    functions = []
    for original, planned, _ in plans:
        programs = {node: loaded[node] for node in planned.nodes if node in loaded}
        launches = sum(len(program.launches) for program in programs.values())
        batched = launches >= _FEWEST_BATCHED or any(node.op is ops.LOOP for node in planned.nodes)
        runner = device.runner(bool((options or {}).get("cuda_graphs", batched)))
        host = HostWriter(original, planned, runner, programs)
        log("output_code", "%s", host.source)
        functions.append(host.function())
    return functions


def _library(graph: Graph) -> str:
    """Whose arrays the kernels work on: those that are on a GPU already, or else NumPy's."""
    made = (value for node in graph.nodes for value in node.results)
    kinds = (value.type for value in itertools.chain(graph.inputs, made))
    on_gpu = (kind for kind in kinds if isinstance(kind, ArrayType) and kind.device == "cuda")
    return next((kind.library for kind in on_gpu), "numpy")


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
    if hasattr(array, "data_ptr"):
        return array.data_ptr()
    return array.ctypes.data if hasattr(array, "ctypes") else array.data.ptr
