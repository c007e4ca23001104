"""From a traced graph to a loaded native function."""

from __future__ import annotations

import functools

from framefuse.backends.c import borrowing, kernels
from framefuse.backends.c.blas import plan_beside_blas
from framefuse.backends.c.host import nodes
from framefuse.backends.c.host.interchange import interchange_loops
from framefuse.backends.c.host.program import ENTRY, Program
from framefuse.backends.c.host.retreat import prepare_retreat
from framefuse.backends.c.host.simplify import simplify
from framefuse.backends.c.kernels.distant import CACHE_BYTES
from framefuse.backends.c.rows import share_out_rows
from framefuse.backends.plan.target import Target
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, dtype_of
from framefuse.runtime import _engine, cpu, logs
from framefuse.runtime.config import watch
from framefuse.runtime.toolchain import build_library

# Not -fassociative-math, which would also undo the rounding steps of the C library's functions.
_FASTMATH = ("-fno-signed-zeros", "-ffp-contract=fast")

watch("num_threads", lambda _: _engine.set_thread_count(cpu.thread_count()))


def build(graph: Graph, *, fastmath: bool = False) -> _engine.Function:
    target = Target(supports=_supports, warns=True, cache_bytes=CACHE_BYTES)
    planned = plan_beside_blas(graph, target)
    simplify(planned, graph)
    interchange_loops(planned)
    share_out_rows(planned)
    program = Program(planned, graph, timed=logs.listener() is not None, reorders_sums=fastmath)
    nodes.write_entry(program)
    units = program.units(cpu.usable_cores())
    logs.log("output_code", "%s:\n%s", graph.name, "\n".join(units))
    library = build_library(units, (*kernels.FLAGS, *(_FASTMATH if fastmath else ())))
    borrowing.lend_loops(library, units)
    if program.stopwatch:
        logs.offer_timings(functools.partial(program.stopwatch.read, library))
    function = program.sites.function(library.address(ENTRY), program.cell_count, graph, library)
    prepare_retreat(function, planned, graph, functools.partial(build, graph, fastmath=fastmath))
    return function


def _supports(primitive: Node) -> bool:
    if primitive.op is ops.MATMUL:
        return _engine.has_matmul(primitive.result.type.dtype.num)
    if primitive.op.borrowed:
        return borrowing.inner_loop(primitive.op, primitive.result.type.dtype) is not None
    if primitive.op.kind is ops.Kind.ELEMENTWISE:
        dtypes = [dtype_of(operand) for operand in primitive.args]
        return kernels.supports(primitive.op, dtypes, primitive.result.type.dtype)
    if (combine := primitive.kwargs.get("combine")) is not None:
        dtype = dtype_of(primitive.args[0])
        return kernels.supports(combine, [dtype, dtype], dtype)
    return True
