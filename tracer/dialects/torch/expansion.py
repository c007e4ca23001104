"""Adds a call with the primitives that its rule gives, in the types that the trial gave."""

from __future__ import annotations

import operator
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.builder import NoRule
from framefuse.graph.ir import Value
from framefuse.graph.types import TensorType
from framefuse.tracer.dialects.numpy import indexing
from framefuse.tracer.dialects.numpy.broadcasting import fit
from framefuse.tracer.dialects.numpy.terms import Term
from framefuse.tracer.dialects.torch import tensors, views
from framefuse.tracer.dialects.torch.calls import TriedCall
from framefuse.tracer.dialects.torch.registry import Scope
from framefuse.tracer.dialects.torch.tensors import example_size


def add_expanded(call: TriedCall) -> Any:
    """Raises `NoRule` or `WouldRaise` where the library must make the call."""
    trial, same = call.trial, call.returned_operand
    made = [] if trial.writes or same else call.returned
    kinds = [*(value.type for value in call.arrays), *made]
    if trial.reads_values or trial.is_random or trial.is_foreign or trial.changes_gradients:
        raise NoRule("it does more than compute")
    if not all(
        isinstance(k, TensorType) and tensors.is_lowerable(k) and k.size != 0 for k in kinds
    ):
        raise NoRule("primitives cannot compute on it")
    if len({kind.place for kind in kinds}) != 1:
        raise NoRule("its tensors are on different devices")
    expand = _write if trial.writes else _keep if same else _compute
    xp = Scope(call.builder, made or [call.arrays[0].type])

    def checked() -> Any:
        result = expand(call, xp)
        if not xp.lowered:
            raise NoRule("the rule gives only a shape")
        return result

    return call.builder.call(call.target, call.args, call.kwargs, checked)


def _compute(call: TriedCall, xp: Scope) -> Any:
    conform = _as_view if call.trial.aliases else _as_new
    terms = call.apply_rule(xp)
    return call.rebuild([conform(call, *pair) for pair in zip(terms, xp.expected, strict=True)])


def _as_view(call: TriedCall, term: Term, tried: TensorType) -> Value:
    strides = map(example_size, term.strides)
    differs = any(n != 1 and a != b for n, a, b in zip(tried.shape, strides, tried.strides))
    is_copy = any(node.op is ops.CAST for node in call.builder.nodes)
    if differs or is_copy or term.given or term.dtype != tried.dtype:
        raise NoRule("the rule and the trial disagree")
    if call.mode.grad and tried.requires_grad != call.arrays[0].type.requires_grad:
        raise NoRule("it stops gradients")
    layout = tried.strides if call.is_static else term.strides
    term.operand.type = attrs.evolve(tried, shape=term.shape, strides=layout)
    return term.operand


def _as_new(call: TriedCall, term: Term, tried: TensorType) -> Value:
    if (layout := tensors.strides_like(tried, term.shape)) is None:
        raise NoRule("the result is not dense")
    wanted = attrs.evolve(tried, shape=term.shape, strides=layout)
    last = call.builder.nodes[-1] if call.builder.nodes else None
    is_new = last is not None and term.operand in last.results and not last.aliases
    if is_new and term.is_array and (term.dtype, term.strides) == (tried.dtype, layout):
        term.operand.type = wanted
        return term.operand
    return term.xp.emit(ops.CAST, term if term.is_array else term.to(tried.dtype), type=wanted)


def _keep(call: TriedCall, xp: Scope) -> Value:
    """It returned its operand, as it may not for other strides. So the call itself stays."""
    (operand, *others) = call.operands
    if others or call.short_name != "contiguous":
        raise NoRule("no expansion")
    result = views.whole(xp, xp.wrap(operand)).operand
    result.type = operand.type
    return result


def _write(call: TriedCall, xp: Scope) -> Value | None:
    """A call that changes its first operand, as its pure twin and an assignment."""
    written = call.args[0] if call.args else None
    if call.trial.writes != (0,) or written is not call.operands[0] or 0 in written.type.strides:
        raise NoRule("it writes to something other than its first operand")
    kinds = [value.type for value in call.arrays]
    if call.mode.grad and (call.mode.gradients_vary or any(k.requires_grad for k in kinds)):
        raise NoRule("autograd records the write")
    is_wider = any(kind.dtype not in (written.type.dtype, bool) for kind in kinds)
    if is_wider or written.type.element in tensors.HALVES:
        raise NoRule("the operation is wider than its target")
    if call.target is operator.setitem:
        target, key, value = xp.wrap(call.args)
        selection = indexing.subscript(xp, target, views.basic_key(key))
        part = target.view(selection.shape, selection.index)
        xp.emit(ops.ASSIGN, part, fit(xp.operand(value), selection.shape))
        return None
    (result,) = call.apply_rule(xp, call.name.replace("operator.i", "operator.").removesuffix("_"))
    xp.emit(ops.ASSIGN, written, xp.operand(result))
    return written
