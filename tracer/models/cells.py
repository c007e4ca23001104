"""Closure cells and globals."""

from __future__ import annotations

import types

from framefuse.runtime.sources import MISSING, Attribute, CellContents, Global
from framefuse.tracer.context import Context
from framefuse.tracer.models import tables
from framefuse.tracer.signals import GraphBreak, LeaveToRaise
from framefuse.tracer.variables import ABSENT, Const, Field, Object, Variable, is_absent


def new_cell(cx: Context, held: Variable) -> Object:
    return cx.new(types.CellType, {Field.CONTENTS: held})


def contents(cx: Context, cell: Variable, name: str) -> Variable:
    cell = cx.resolve(cell)
    assert isinstance(cell, Object)
    found = cx.path.field(cell, Field.CONTENTS)
    if found is None:
        assert cell.source is not None
        found = cx.inputs.lookup(CellContents(cell.source, label=name.partition(" ")[0]))
    return bound(cx, found)


def bound(cx: Context, variable: Variable) -> Variable:
    """The variable, on the paths where it has a value. On the others the interpreter raises."""
    found = cx.excluding(variable, ABSENT)
    if found is None:
        raise LeaveToRaise
    return found


def store(cx: Context, cell: Variable, held: Variable) -> None:
    cell = cx.resolve(cell)
    assert isinstance(cell, Object)
    if is_absent(held):
        cx.write(cell, delattr, Const("cell_contents"))
    else:
        cx.write(cell, setattr, Const("cell_contents"), held)
    cx.path.set_field(cell, Field.CONTENTS, held)


def home(cx: Context, function: Variable) -> Variable:
    """The function from outside, or of ours, whose globals this one uses."""
    function = cx.resolve(function)
    is_made_here = isinstance(function, Object) and function.source is None
    return cx.path.heap[function][Field.HOME] if is_made_here else function  # type: ignore[index]


def globals_of(cx: Context, function: Variable) -> Object:
    function = home(cx, function)
    assert isinstance(function, Object) and function.source is not None
    if "__globals__" not in function.read:
        example = function.example.__globals__
        if type(example) is not dict:
            raise GraphBreak("the function's globals are not a plain dict")
        source = Attribute(function.source, "__globals__")
        function.read["__globals__"] = cx.inputs.namespace(source, example)
    return function.read["__globals__"]


def load_global(cx: Context, function: Variable, name: str) -> Variable:
    function = home(cx, function)
    if isinstance(function, Const):
        ours = function.value
        return Const(ours.__globals__.get(name, ours.__builtins__.get(name, MISSING)))
    assert isinstance(function, Object) and function.source is not None
    written, complete = tables.written(cx, globals_of(cx, function))
    if name in written:
        return written[name]
    if complete and name in function.example.__globals__:
        raise GraphBreak(f"the global {name} is read after it was deleted")
    return bound(cx, cx.inputs.lookup(Global(function.source, name)))
