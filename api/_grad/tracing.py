"""The tracer's models for gradients.

The function is traced inline, on stand-ins for the arguments that it is differentiated by. A
request for the gradient follows it in the graph, and is fulfilled once the whole graph is known.
"""

from __future__ import annotations

import builtins
import functools
import linecache
import math
from collections.abc import Callable, Container, Hashable, Iterator
from types import BuiltinFunctionType
from typing import Any

import attrs

from framefuse import _grad
from framefuse._grad import scipy_functions
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Location, Value
from framefuse.graph.printer import callable_name
from framefuse.graph.sizes import AXES
from framefuse.graph.types import (
    ArrayType,
    ObjectType,
    ScalarType,
    contiguous_strides,
    scalar_type_of,
)
from framefuse.runtime.errors import GradientError
from framefuse.tracer.code.program import program_of
from framefuse.tracer.context import Context
from framefuse.tracer.dialects.numpy import catalogue
from framefuse.tracer.exits import Departure
from framefuse.tracer.loops import GROWING_LISTS
from framefuse.tracer.models import items, numeric, tables
from framefuse.tracer.models.frames import inline_ours
from framefuse.tracer.models.registry import models, models_each
from framefuse.tracer.recipes import Recipe
from framefuse.tracer.signals import GraphBreak, Restart
from framefuse.tracer.state import Frame
from framefuse.tracer.variables import FALSE, Choice, Const, Data, Object, Tuple, Variable

_MOST_CALLERS = 4
_FIRST = Const(0)


def refusal(why: str, location: Location | None, remedy: str = "") -> GradientError:
    lines = [f"{f'{location}: ' if location else ''}cannot take the gradient, because {why}"]
    if location and (source := linecache.getline(location.filename, location.line).strip()):
        lines.append(f"    {source}")
    for _ in range(_MOST_CALLERS):
        location = location and location.caller
        if location is not None and location.filename not in (__file__, _grad.__file__):
            lines.append(f"  called from {location}")
    return GradientError("\n".join([*lines, *([f"  Remedy: {remedy}"] if remedy else [])]))


# The code that is traced


def outermost(fn: Any, options: _grad.Options, args: Any, kwargs: Any) -> Any:
    return _grad.evaluate(fn, options, args, kwargs)


def gradient(fn: Any, options: _grad.Options, args: Any, kwargs: Any) -> Any:
    argnums, has_aux, with_value = options
    args, inputs, layout = _watch(args, argnums)
    returned = fn(*args, **kwargs)
    output = _output(returned, has_aux)
    found = _gradient(output, inputs, layout)
    if with_value:
        return returned, found
    return (found, returned[1]) if has_aux else found


def _watch(args: Any, argnums: Any) -> Any:
    """The arguments with stand-ins in them, those stand-ins, and the layout of the gradient."""
    raise _left_the_graph()


def _output(returned: Any, has_aux: bool) -> Any:
    raise _left_the_graph()


def _gradient(output: Any, inputs: Any, layout: Any) -> Any:
    raise _left_the_graph()


def _left_the_graph() -> GradientError:
    return refusal("the function handled an exception, and went on outside its graph", None)


# Its models


@models_each(_grad.grad, _grad.value_and_grad)
def _model_grad(
    cx: Context, target: Any, fn: Variable, argnums: Variable = _FIRST, has_aux: Variable = FALSE
) -> Frame:
    try:
        positions = _grad.checked_argnums(numeric.plain_operand(cx, argnums))
    except TypeError:
        raise GraphBreak("argnums is not an int or a tuple of ints") from None
    options = positions, bool(cx.constant(has_aux)), target is _grad.value_and_grad
    return inline_ours(cx, _grad.closure, fn, cx.wrap(options))


@models(_grad.evaluate)
def _model_evaluate(cx: Context, *args: Variable) -> Frame:
    scipy_functions.register()
    frame = inline_ours(cx, gradient, *args)
    frame.is_differentiated = True
    is_outermost = cx.path.frames[0].program is program_of(outermost.__code__)
    cx.graph_passes[gradient] = functools.partial(_fulfil, is_outermost, cx.opaque)
    return frame


@attrs.frozen
class _Layout:
    """Builds the gradient from those of the inputs, in their order."""

    build: Callable[[Context, Iterator[Variable]], Variable]


@models(_watch)
def _model_watch(cx: Context, args: Variable, argnums: Variable) -> Variable:
    given, wanted = list(items.sequence_items(cx, args)), cx.constant(argnums)
    positions = wanted if type(wanted) is tuple else (wanted,)
    if not all(-len(given) <= position < len(given) for position in positions):
        raise GraphBreak(f"argnums is {wanted}, and there are {len(given)} positional arguments")
    positions = tuple(position % len(given) for position in positions)
    if len(set(positions)) < len(positions):
        raise GraphBreak(f"argnums is {wanted}, which names an argument twice")
    numbers: list[Any] = []
    layouts = {k: _flattened(cx, given[k], f"argument {k}", numbers) for k in positions}
    inputs = [Data(_stand_in(cx, number)) for number in numbers]
    stand_ins = iter(inputs)
    for position, layout in layouts.items():
        given[position] = layout.build(cx, stand_ins)

    def build(cx: Context, gradients: Iterator[Variable]) -> Variable:
        found = {position: layout.build(cx, gradients) for position, layout in layouts.items()}
        parts = tuple(found[position] for position in positions)
        return Tuple(parts) if type(wanted) is tuple else parts[0]

    return Tuple((Tuple(tuple(given)), Tuple(tuple(inputs)), Const(_Layout(build))))


def _flattened(cx: Context, tree: Variable, name: str, numbers: list[Any]) -> _Layout:
    """Adds the floats and arrays in it to `numbers`."""
    tree = cx.resolve(tree)
    cls = None if isinstance(tree, Data) else cx.class_of(tree)
    if isinstance(tree, Tuple) or cls is list or cls is dict:
        if isinstance(tree, Object) and cls is dict:
            entries = tables.entries(cx, tree)
        else:
            entries = dict(enumerate(items.sequence_items(cx, tree)))
        parts = {k: _flattened(cx, part, f"{name}[{k!r}]", numbers) for k, part in entries.items()}

        def build(cx: Context, leaves: Iterator[Variable]) -> Variable:
            found = {key: part.build(cx, leaves) for key, part in parts.items()}
            if isinstance(tree, Tuple):
                return tree.with_parts(tuple(found.values()))
            return (
                tables.new_dict(cx, found) if cls is dict else items.new_list(cx, [*found.values()])
            )

        return _Layout(build)
    if cls is type(None):
        return _Layout(lambda cx, leaves: tree)
    kind = _type_of(tree)
    if kind is None or kind.dtype.kind != "f":
        remedy = "pass floats, NumPy or CuPy arrays of floats, or lists, tuples and dicts of them"
        raise GraphBreak(f"{name} is {_described(cx, tree)}", remedy)
    numbers.append(tree.value)  # type: ignore[attr-defined]
    return _Layout(lambda cx, leaves: next(leaves))


def _type_of(variable: Variable) -> ArrayType | ScalarType | None:
    if isinstance(variable, Const):
        return scalar_type_of(variable.value)
    kind = variable.value.type if isinstance(variable, Data) else None
    return kind if type(kind) in (ArrayType, ScalarType) else None


def _described(cx: Context, variable: Variable) -> str:
    kind = _type_of(variable)
    if isinstance(kind, ArrayType):
        return f"an array of {kind.dtype} and shape {kind.shape}"
    if numeric.is_opaque(variable):
        return f"of a type that is not known while tracing{_untyped_call(cx, variable.value)}"  # type: ignore[attr-defined]
    return f"of type {cx.class_of(variable).__name__}"


def _untyped_call(cx: Context, value: Any) -> str:
    """Words for the call at which the tracer lost track of types."""
    producers = {result: node for node in cx.regions.body.walk() for result in node.results}
    first = None
    while (node := producers.get(value)) is not None and node.call is not None:
        first = node.call.target, node.location
        untyped = (v for v in node.operands() if isinstance(v.type, ObjectType) and v.type.inert)
        value = next(untyped, None)
    return f" (from {callable_name(first[0])} at {first[1]})" if first else ""


def _stand_in(cx: Context, number: Any) -> Value:
    """A value of its own: the same array may be reached in ways that are not differentiated by."""
    builder, kind = cx.builder, number.type if isinstance(number, Value) else scalar_type_of(number)

    def expand() -> Value:
        if isinstance(kind, ArrayType):
            return builder.emit(ops.VIEW, number, type=kind, index=AXES[: kind.ndim])
        return builder.emit(ops.CAST, number, type=kind)

    return builder.call(watched, [number], {}, expand)


def watched(number: Any) -> Any:
    return number


@models(_output)
def _model_output(cx: Context, returned: Variable, has_aux: Variable) -> Variable:
    if cx.constant(has_aux):
        is_pair = issubclass(cx.class_of(returned), tuple | list)
        if not is_pair or len(pair := items.sequence_items(cx, returned)) != 2:
            raise GraphBreak("has_aux is set, and the function does not return a pair")
        returned = pair[0]
    output = cx.resolve(returned)
    kind = _type_of(output)
    # An int may stand for a float in some branches, as in `max(0, x)`.
    kinds = "fiu" if isinstance(returned, Choice | Const) else "f"
    is_array = isinstance(kind, ArrayType) and kind.ndim > 0
    if kind is None or is_array or kind.dtype.kind not in kinds:
        remedy = "pass has_aux=True" if isinstance(output, Tuple) else "return a sum or a mean"
        raise GraphBreak(f"the result is {_described(cx, output)}, not a real scalar", remedy)
    return numeric.apply(cx, float, output) if isinstance(returned, Choice) else output


@models(_gradient)
def _model_gradient(cx: Context, output: Any, inputs: Any, layout: Any) -> Variable:
    from framefuse.graph.autodiff import Request  # every compile imports this module

    if not cx.path.frame.is_differentiated:
        raise GraphBreak("the function has left its graph")
    values = [stand_in.value for stand_in in inputs.parts]
    request = Request(is_nested=sum(frame.is_differentiated for frame in cx.path.frames) > 1)
    kinds = [*map(_gradient_type, values)]
    found = cx.builder.library_call(request, [output.value, *values], {}, kinds) if values else []
    return layout.value.build(cx, map(Data, found))


def _gradient_type(value: Value) -> Any:
    kind = value.type
    if isinstance(kind, ArrayType):
        return attrs.evolve(kind, strides=contiguous_strides(kind.shape), writeable=True)
    return kind


def _fulfil(is_outermost: bool, opaque: Container[Hashable], graph: Graph) -> None:
    """After a failure, try without lists that exist at run time. After that, within compiled code,
    make the gradient a graph break, which raises if it is ever reached."""
    from framefuse.graph.autodiff import NotDifferentiable, differentiate

    program = program_of(gradient.__code__)
    try:
        for node in graph.body.walk():
            way = node.kwargs["index"] if node.op is ops.EXIT else None
            if isinstance(way, Departure) and way.cause is not None:
                if any(frame.program is program for frame in way.frames):
                    raise NotDifferentiable(*_break_inside(way))
        differentiate(graph, _name_of, refusal)
    except NotDifferentiable as error:
        why = f"{error.why} ({error.location})" if error.location else error.why
        has_objects = any(isinstance(n.call and n.call.target, Recipe) for n in graph.body.walk())
        if has_objects and GROWING_LISTS not in opaque:
            raise Restart(GROWING_LISTS, why) from None
        if is_outermost:
            raise
        raise Restart(program, why) from None


def _break_inside(way: Departure) -> tuple[str, Location | None, str]:
    cause = way.cause
    assert cause is not None
    if way.frames[-1].program is program_of(gradient.__code__):
        return cause.why, None, cause.remedy
    return f"of a graph break: {cause.why}", cause.location, ""


def _name_of(target: Any) -> str | None:
    if type(target) is BuiltinFunctionType and any(target.__self__ is m for m in (math, builtins)):
        return f"{target.__module__}.{target.__name__}"
    entry = catalogue.identify(target)
    return entry and entry.name
