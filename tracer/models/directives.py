"""What users say to steer the tracer, and `np.errstate`, which steers the dialects."""

from __future__ import annotations

from typing import Any

import numpy as np

from framefuse.graph import sizes
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.printer import callable_name
from framefuse.graph.types import (
    INERT,
    INT,
    OBJECT,
    ArrayType,
    ScalarType,
    contiguous_strides,
    is_native,
)
from framefuse.runtime import directives
from framefuse.runtime.directives import ArraySpec
from framefuse.tracer.context import Context
from framefuse.tracer.models import numeric
from framefuse.tracer.models.registry import MODELS, models
from framefuse.tracer.signals import GraphBreak
from framefuse.tracer.variables import NONE, TRUE, Const, Field, Object, Variable


@models(directives.graph_break)
def _graph_break(cx: Context, message: Variable = NONE) -> Variable:
    said = cx.constant(message)
    raise GraphBreak(f"graph_break() is called{f': {said}' if said else ''}", "remove that call")


@models(directives.is_compiling)
def _is_compiling(cx: Context) -> Variable:
    return TRUE


def call_custom_op(cx: Context, target: Any, /, *args: Variable, **kwargs: Variable) -> Variable:
    declared, name = directives.custom_op_of(target), callable_name(target)
    if declared is None or declared.rule is None:
        raise GraphBreak(
            f"{name} is allowed in the graph but has no rule for the type of its result",
            "pass result= to allow_in_graph or custom_op",
        )
    positional = [numeric.plain_operand(cx, argument) for argument in args]
    named = {key: numeric.plain_operand(cx, argument) for key, argument in kwargs.items()}
    arrays = [v for v in leaves((positional, named)) if isinstance(v, Value) and _is_array(v)]
    try:
        described = declared.result(*map_leaves(_describe, (positional, named)))
    except Exception as error:
        raise GraphBreak(f"the result rule of {name} raised {error!r}") from None
    written = [v for v in leaves(declared.written(positional, named)) if isinstance(v, Value)]
    returns = _result_type(described, arrays[0].type if arrays else None)
    result = cx.builder.library_call(
        target, positional, named, returns, writes=written, aliases=arrays, effect=bool(written)
    )
    return cx.wrap(result)


MODELS[directives.CustomOp] = call_custom_op


def _is_array(value: Value) -> bool:
    return isinstance(value.type, ArrayType)


def _describe(leaf: Any) -> Any:
    if not isinstance(leaf, Value):
        return leaf
    if _is_array(leaf):
        return ArraySpec(leaf.type.shape, leaf.type.dtype)
    return leaf.size if leaf.type == INT else leaf.type.cls


def _result_type(described: Any, like: ArrayType | None) -> Any:
    if isinstance(described, tuple):
        return tuple(_result_type(part, like) for part in described)
    if not isinstance(described, ArraySpec):
        return described and ScalarType(described)
    if not is_native(described.dtype):
        return INERT
    shape = tuple(n if isinstance(n, sizes.Expr) else int(n) for n in described.shape)
    where = () if like is None else (like.library, like.device)
    return ArrayType(described.dtype, shape, contiguous_strides(shape), *where)


@models(np.errstate)
def _errstate(cx: Context, **modes: Variable) -> Variable:
    constants = {name: cx.constant(mode) for name, mode in modes.items()}
    if "call" in constants.values() or "log" in constants.values():
        raise GraphBreak("np.errstate has float errors call a function of yours")
    # Even "warn" may raise, if a warning filter says so.
    is_strict = any(mode not in ("ignore", None) for mode in constants.values())
    named: dict[str, Variable] = {name: cx.wrap(mode) for name, mode in constants.items()}
    real = cx.effect(np.errstate, returns=OBJECT, named=named)
    return cx.new(np.errstate, {Field.REAL: real, Field.CONTENTS: Const(is_strict)})


def _strictness(cx: Context, manager: Variable) -> bool:
    manager = cx.resolve(manager)
    is_strict = cx.field(manager, Field.CONTENTS) if isinstance(manager, Object) else None
    if is_strict is None:
        raise GraphBreak("an np.errstate from outside the compiled code is entered or left")
    return cx.constant(is_strict)


@models(np.errstate.__enter__)
def _enter_errstate(cx: Context, manager: Variable) -> Variable:
    is_strict = _strictness(cx, manager)
    cx.effect(np.errstate.__enter__, manager)
    cx.path.strict_floats += (is_strict,)
    return NONE


@models(np.errstate.__exit__)
def _leave_errstate(cx: Context, manager: Variable, *error: Variable) -> Variable:
    _strictness(cx, manager)
    cx.effect(np.errstate.__exit__, manager, can_fail=False)
    cx.path.strict_floats = cx.path.strict_floats[:-1]
    return NONE
