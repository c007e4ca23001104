"""The table of how each op of a planned graph is written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from framefuse.backends.c.host import arrays, boundary, control, indices, loops, scalars, shortcuts
from framefuse.backends.c.host.program import ENTRY, Program
from framefuse.backends.c.host.writer import Variable, Writer, c_type
from framefuse.backends.plan import ops as plan_ops
from framefuse.graph import ops, python_ops
from framefuse.graph.ir import Node

_PARAMETERS = {
    "frame": "ff_frame *frame",
    "inputs": "const ff_word *inputs",
    "stores": "ff_store *stores",
    "streams": "ff_stream *streams",
}
_WRITERS: dict[ops.Op | ops.Kind, Callable[[Writer, Node], None]] = {
    ops.BLOCK: control.write_block,
    ops.IF: control.write_if,
    ops.JUMP: control.write_jump,
    ops.LOOP: loops.write_loop,
    ops.EXIT: boundary.write_exit,
    ops.CALL: shortcuts.write_call,
    ops.EMPTY: arrays.write_empty,
    ops.MATMUL: arrays.write_matmul,
    ops.Kind.VIEW: arrays.write_view,
    plan_ops.KERNEL: arrays.write_kernel,
    ops.Kind.ELEMENTWISE: scalars.write_elementwise,
    ops.LOAD: scalars.write_load,
    ops.STORE: scalars.write_store,
    ops.SIZE: scalars.write_size,
    ops.CHECK: indices.write_check,
    python_ops.LIBM: scalars.write_libm,
    **dict.fromkeys(scalars.CHECKED, scalars.write_checked),
    **dict.fromkeys(scalars.TOTAL, scalars.write_total),
}


def write_node(out: Writer, node: Node) -> None:
    stopwatch = None if out.mode.in_task or out.mode.in_vectors else out.program.stopwatch
    with stopwatch.timing(node, out.line) if stopwatch else contextlib.nullcontext():
        if node in out.scope:  # it has been computed ahead
            out.scope[node]()
        else:
            (_WRITERS.get(node.op) or _WRITERS[node.op.kind])(out, node)
    if out.mode.in_loop and not out.mode.in_vectors:
        for value in filter(out.program.computed_indices.__contains__, node.results):
            out.line(f"{out.name(value)} = ff_opaque({out.name(value)});")
    if not node.ends_region:
        lifetimes = out.program.lifetimes
        alive = lifetimes.before[node] if node.label is None else lifetimes.at_label[node.label]
        results = (value for value in node.results if value in lifetimes.held)
        out.release(alive.union(results) - lifetimes.after[node])


def write_entry(program: Program) -> None:
    """The body is a function of its own, since only parameters are trusted to be `restrict`."""
    out, inputs = Writer(program, write_node), program.graph.inputs
    parameters, arguments = list(_PARAMETERS.values()), list(_PARAMETERS)
    for position, value in enumerate(inputs):
        if value in program.unaliased:
            variable = out.scope[value] = Variable(program.fresh("v"), c_type(value))
            parameters.append(f"{variable.c_type}restrict {variable.name}")
            arguments.append(f"(void *)inputs[{position}].cell->data")
    out.line("int status = 0;")
    out.line("int64_t fuel = FF_FUEL;")
    out.line("ff_clear_float_errors();")
    if program.stopwatch:
        program.definitions.append(program.stopwatch.definitions)
        out.line(program.stopwatch.START)
    boundary.unpack(out, inputs, "inputs", in_place=program.has_many_inputs_and_no_loop)
    out.region(program.graph.body, frozenset())
    lines = [
        f"static __attribute__((noinline)) int run({', '.join(parameters)}) {{",
        *out.lines,
        "}\n",
        f"int {ENTRY}(const ff_engine_table *engine, {', '.join(_PARAMETERS.values())}) {{",
        "  ff_engine = engine;",
        f"  return run({', '.join(arguments)});",
        "}\n",
    ]
    program.definitions.append("\n".join(lines))
