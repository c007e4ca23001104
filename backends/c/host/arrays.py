"""Nodes that make, view or fill arrays."""

from __future__ import annotations

from collections.abc import Sequence

from framefuse.backends.c import kernels
from framefuse.backends.c.host import costs
from framefuse.backends.c.host.writer import INDEX, Variable, Writer, c_type
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import AXES, Size
from framefuse.graph.types import ArrayType


def write_empty(out: Writer, node: Node) -> None:
    array = node.result
    if (elements := out.program.lifetimes.on_stack.get(array)) is not None:
        name = out.program.fresh("v")
        out.line(f"{kernels.c_type(array.type.dtype)} {name}[{elements}];")
        out.scope[array] = Variable(name, c_type(array))
    else:
        allocate(out, array)


def allocate(out: Writer, array: Value) -> None:
    arguments = ["frame", str(out.program.sites.format(array)), *out.dims(array)]
    cell = out.define_cell(array, f"ff_engine->allocate({', '.join(arguments)})")
    out.line(f"if (FF_RARELY(!{cell})) return FF_NO_MEMORY;")
    if array in out.program.unaliased and out.program.has_scalar_accesses:
        # Storing the pointer back tells the compiler that the engine can still reach the memory.
        name = out.define(array, f"ff_unaliased({cell}->data)")
        out.line(f"{cell}->data = (char *){name};")
    else:
        out.define(array, f"({c_type(array)}){cell}->data")


def write_view(out: Writer, node: Node) -> None:
    base, view = node.args[0], node.result
    if node.op is ops.VIEW:
        origin = dict.fromkeys(AXES[: view.type.ndim], 0)
        first = [sizes.substitute(position, origin) for position in node.kwargs["index"]]
        out.define(view, f"&{out.element(base, first)}")
    elif node.op is ops.REINTERPRET:
        offset = out.size(node.kwargs.get("offset", 0))
        out.define(view, f"({c_type(view)})((char *){out.name(base)} + {offset})")
    else:
        out.define(view, out.name(base))
    if view in out.program.lifetimes.held:
        out.define_cell(view, "0")


def write_kernel(out: Writer, node: Node) -> None:
    kernel = node.kwargs["kernel"]
    name, code = out.program.kernel(kernel, serial=out.mode.in_task, repeated=out.mode.in_loop)
    if costs.fixed_cost(node) is None:
        out.spend(out.size(costs.array_work(node)))
    if node in out.program.after_comparisons:
        out.line("ff_clear_float_errors();")
    arguments = list(map(out.name, (*node.args, *kernel.symbols)))
    arguments += [f"&{out.define(result)}" for result in node.results]
    out.line(f"status |= {name}({', '.join(arguments)});")
    if "ff_malloc" in code.source:
        out.line("if (FF_RARELY(status & FF_NO_MEMORY)) return FF_NO_MEMORY;")


def write_matmul(out: Writer, node: Node) -> None:
    a, b = node.args
    result = node.result
    if isinstance(result.type, ArrayType):
        write_empty(out, node)
        target, shape, strides = out.name(result), result.type.shape, result.type.strides
    else:
        target, shape, strides = f"&{out.define(result)}", (), ()
    # A vector is a matrix of one row on the left, and of one column on the right.
    has_rows, has_columns = a.type.ndim > 1, b.type.ndim > 1
    batch = len(shape) - has_rows - has_columns
    rows, columns = a.type.shape[-2] if has_rows else 1, b.type.shape[-1] if has_columns else 1
    core = [strides[batch] if has_rows else 0, strides[-1] if has_columns else 0]
    steps = [
        *_batch_strides(a, batch), *(a.type.strides[-2:] if has_rows else (0, *a.type.strides)),
        *_batch_strides(b, batch), *(b.type.strides[-2:] if has_columns else (*b.type.strides, 0)),
        *strides[:batch], *core,
    ]  # fmt: skip
    extents = [*shape[:batch], rows, a.type.shape[-1], columns]
    if costs.fixed_cost(node) is None:
        out.spend(out.size(costs.array_work(node)))
    kind = f"{result.type.dtype.num}{' | FF_BY_BLAS' * ('by_blas' in node.kwargs)}"
    operands = f"{kind}, {out.name(a)}, {out.name(b)}, {target}"
    tables = f"{_table(out, extents)}, {_table(out, steps)}"
    noted = "" if "silent" in node.kwargs else "status |= "
    out.line(f"{noted}ff_engine->matmul({operands}, {batch}, {tables});")


def _batch_strides(array: Value, batch: int) -> list[Size]:
    axes = zip(array.type.shape[:-2], array.type.strides)
    own = [0 if extent == 1 else stride for extent, stride in axes]
    return [0] * (batch - len(own)) + own


def _table(out: Writer, items: Sequence[Size]) -> str:
    return f"(const {INDEX}[]){{{', '.join(map(out.size, items))}}}"
