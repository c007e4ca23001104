"""Values that cross to and from Python: inputs, library calls, exits and hand-overs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from framefuse.backends.c.host.writer import (
    CELL,
    INDEX,
    FloatErrors,
    Variable,
    Writer,
    c_type,
)
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value, dtype_of
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType, ScalarType


def identity(out: Writer, value: Value) -> str:
    """The cell of an array or object. A view or an array on the stack may first have to get one."""
    lifetimes = out.program.lifetimes
    is_view, has_variable = value in lifetimes.views, out.knows(("cell", value))
    if has_variable and not (is_view and value in lifetimes.held):
        return out.cell(value)
    base = [identity(out, lifetimes.owner(value))] if is_view else []
    arguments = ["frame", str(out.program.sites.format(value)), *base, out.name(value)]
    made = f"ff_engine->{'view' if is_view else 'borrow'}({', '.join(arguments + out.dims(value))})"
    if not has_variable:
        return out.define_cell(value, made)
    out.line(f"if (!{out.cell(value)}) {out.cell(value)} = {made};")
    return out.cell(value)


def _arguments(out: Writer, operands: Sequence[Any]) -> str:
    """The values among the operands, widened as `ff_word` describes; each after a comma."""
    texts: list[str] = []
    for value in (operand for operand in operands if isinstance(operand, Value)):
        is_scalar = isinstance(value.type, ScalarType)
        texts += word_members(out, value).values() if is_scalar else [identity(out, value)]
    return "".join(f", {text}" for text in texts)


def word_members(out: Writer, scalar: Any) -> dict[str, str]:
    """What each member of an `ff_word` that holds the scalar is set to."""
    text = out.scalar(scalar)
    if dtype_of(scalar).kind == "c":
        return {"parts[0]": f"{text}.re", "parts[1]": f"{text}.im"}
    return {"real": text} if _is_real(scalar) else {"integer": f"({INDEX}){text}"}


def _is_real(scalar: Any) -> bool:
    return dtype_of(scalar).char in "fd"


def unpack(out: Writer, values: Sequence[Value], words: str, *, in_place: bool = False) -> None:
    """Define values from an array of `ff_word`, and bind their symbols.

    in_place: arrays and objects get no variables, and are read from the words at each use.
    """
    for position, value in enumerate(values):
        word = f"{words}[{position}]"
        if not isinstance(value.type, ScalarType):
            if in_place:
                out.scope["cell", value] = Variable(f"{word}.cell", CELL)
            cell = out.cell(value) if in_place else out.define_cell(value, f"{word}.cell")
            if isinstance(value.type, ArrayType):
                if in_place:
                    out.scope[value] = Variable(f"(({c_type(value)}){cell}->data)", c_type(value))
                elif not out.knows(value):
                    out.define(value, f"({c_type(value)}){cell}->data")
                for axis, size in enumerate(value.sizes()):
                    out.bind(size, f"{cell}->dims[{axis}]")
        elif value.type.dtype.kind == "c":
            out.define(value, f"{{{word}.parts[0], {word}.parts[1]}}")
        else:
            out.define(value, f"{word}.{'real' if _is_real(value) else 'integer'}")


def _leave(out: Writer, target: Any, operands: Sequence[Any]) -> None:
    site, operands = out.program.sites.add_way_out(target, operands)
    if out.mode.float_errors is FloatErrors.FLAGS:
        out.line("status |= ff_take_float_errors();")
    out.line(f"ff_engine->leave(frame, {site}, status{_arguments(out, operands)});")
    out.line("return 0;")


def write_exit(out: Writer, node: Node) -> None:
    _leave(out, None, (node.kwargs["index"], *node.args))


def fail_if(out: Writer, node: Node, condition: str) -> None:
    """Hand over at the node's checkpoint. Nodes that share one share the code."""
    checkpoint = node.on_error
    header = f"if ({' && '.join(filter(None, [f'FF_RARELY({condition})', out.mode.chosen]))})"
    assert checkpoint is not None, node
    if out.mode.in_task:
        out.line(f"{header} return FF_FAILED;")
    elif checkpoint in out.scope:
        out.line(f"{header} goto {out.scope[checkpoint]};")
    else:
        label = out.scope[checkpoint] = out.program.fresh("hand_over")
        with out.block(f"{header} {label}:"):
            _leave(out, checkpoint.kwargs["checkpoint"], checkpoint.args)


def write_call(out: Writer, node: Node) -> None:
    site, operands = out.program.sites.add_call(node)
    arguments = _arguments(out, operands)
    words = out.program.fresh("results") if node.results else "0"
    if node.results:
        out.line(f"ff_word {words}[{len(node.results)}];")
    failed = out.local(
        "failed", "int", f"ff_engine->call(frame, {site}, status, {words}{arguments})"
    )
    out.line("status = 0;")
    if node.on_error is None:
        out.line(f"if (FF_RARELY({failed.name})) return FF_FAILED;")
    else:
        fail_if(out, node, failed.name)
    out.line("ff_clear_float_errors();")
    new = {size for value in node.results for size in value.sizes() if out.is_new(size)}
    unpack(out, node.results, words)
    surprises = [text for value in node.results for text in _surprises(out, value, new)]
    if surprises:
        with out.block(f"if (FF_RARELY({' || '.join(surprises)}))"):
            out.line(f"ff_engine->reject(frame, {site}, {words});")
            fail_if(out, node, "1")


def _surprises(out: Writer, value: Value, new: set[Any]) -> Iterator[str]:
    """Ways in which a result may differ from its sizes. The engine has checked all else."""
    for position, size in enumerate(value.sizes()):
        is_array = isinstance(value.type, ArrayType)
        found = f"{out.cell(value)}->dims[{position}]" if is_array else out.name(value)
        if isinstance(size, Symbol) and size in new:
            new.remove(size)
            differs = [
                f"{found} {relation} {out.size(bound)}"
                for relation, bound in (("<", size.lower), (">", size.upper))
                if bound is not None and all(map(out.knows, sizes.symbols(bound)))
            ]
        else:
            differs = [f"{found} != {out.size(size)}"]
        if is_array and position >= value.type.ndim:
            extent = out.size(value.type.shape[position - value.type.ndim])
            matters = f"{extent} > 1 && {out.size(value.type.size)}"
            differs = [f"({text} && {matters})" for text in differs]
        yield from differs
