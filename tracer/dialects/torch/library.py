"""Adds a call that torch runs, with the types of its results."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule, WouldRaise
from framefuse.graph.sizes import Expr, Size
from framefuse.graph.types import INT, ArrayType, TensorType
from framefuse.runtime.tensors import PLAIN_CLASSES
from framefuse.tracer.dialects.torch import catalogue, tensors
from framefuse.tracer.dialects.torch.calls import TriedCall, flatten
from framefuse.tracer.dialects.torch.probing import Operand, Refused, try_call
from framefuse.tracer.dialects.torch.registry import Scope
from framefuse.tracer.dialects.torch.tensors import Observed, example_size

# A shape, and its strides unless they follow from the order of those in the trial.
Layout = tuple[Sequence[Size], Sequence[Size] | None]

# Under other sizes or numbers they may return a view where the trial gave a copy.
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "einsum")


def add_library_call(call: TriedCall) -> Any:
    trial, arrays = call.trial, call.arrays
    is_plain = all(getattr(v.type, "cls", torch.Tensor) in PLAIN_CLASSES for v in arrays)
    writes = [call.operands[position] for position in trial.writes]
    if call.short_name in catalogue.KEEPS_STATISTICS:
        writes += [value for value in arrays[1:] if value.type.cls is torch.Tensor]
    may_share = not is_plain or any(isinstance(kind, Operand) for kind in call.returned)
    is_product = call.short_name == "einsum" and len(arrays) > 1
    may_share |= call.short_name in _MAY_COPY and not is_product
    made = [kind for kind in call.returned if isinstance(kind, ArrayType)]
    typed = (_typed(*pair, is_plain) for pair in zip(made, _layouts(call, made), strict=True))

    def result(kind: Any) -> Any:
        if isinstance(kind, Operand):
            is_same = kind.position in trial.writes or call.short_name.endswith("_")
            return call.operands[kind.position] if is_same else call.operands[kind.position].type
        return next(typed) if isinstance(kind, ArrayType) else kind

    return call.builder.library_call(
        call.target,
        call.args,
        call.kwargs,
        call.rebuild([*map(result, call.returned)]),
        writes=writes,
        aliases=arrays if may_share else [call.operands[k] for k in trial.aliases],
        effect=trial.is_random or trial.is_foreign or trial.changes_gradients or not is_plain,
    )


def _typed(tried: Any, layout: Layout, is_plain: bool) -> ArrayType:
    shape, strides = tuple(layout[0]), layout[1]
    strides = strides or tensors.strides_like(tried, shape)
    if strides is None:
        strides = tried.strides if shape == tried.shape else _observed(tried.strides)
    kind = attrs.evolve(tried, shape=shape, strides=tuple(strides))
    return attrs.evolve(kind, cls=None) if isinstance(kind, TensorType) and not is_plain else kind


def _observed(examples: Sequence[Any]) -> tuple[Size, ...]:
    return tuple(map(Observed, examples))


def _layouts(call: TriedCall, made: list[Any]) -> list[Layout]:
    needs_sizes = call.short_name in catalogue.NEEDS_SIZES
    as_tried: list[Layout] = [(kind.shape, kind.strides) for kind in made]
    if call.trial.reads_values:
        if needs_sizes and made:
            raise NoRule("the number of its results depends on the data")
    elif call.is_static or not (made or needs_sizes):
        return as_tried
    else:
        for infer in (_by_rule, _by_sliding, _by_stretching):
            with contextlib.suppress(NoRule, WouldRaise, Refused):
                return infer(call, made)
    if any(value.type == INT and value.name for value in call.operands):
        raise NoRule("an int that varies may be an axis or a count")
    if not needs_sizes:
        return [(_observed(kind.shape), None) for kind in made]
    for size in (size for value in call.operands for size in value.sizes()):
        call.builder.specialise(size)
    return as_tried


def _by_rule(call: TriedCall, made: list[Any]) -> list[Layout]:
    if not made or not all(isinstance(kind, TensorType) for kind in made):
        raise NoRule("rules give tensors")
    builder, found = call.builder, []

    def expand() -> None:
        for term in call.apply_rule(Scope(builder, made)):
            found.append((term.shape, term.strides if call.trial.aliases else None))

    mark = len(builder.nodes)
    builder.call(call.target, call.args, call.kwargs, expand)
    del builder.nodes[mark:]
    return found  # type: ignore[return-value]


def _by_sliding(call: TriedCall, made: list[Any]) -> list[Layout]:
    """A convolution or a pool over a batch."""
    count = catalogue.SLIDING_AXES.get(call.short_name)
    if count is None or len(call.arrays) < len(call.operands) or made[0].ndim != count + 2:
        raise NoRule("it does not slide over a batch")
    (batch, *image), others = call.arrays[0].type.shape, call.arrays[1:]
    is_fixed = not any(isinstance(n, Expr) for value in others for n in value.type.shape)
    layouts: list[Layout] = []
    for kind in made:
        channels, *extents = kind.shape[1:]
        if not others or not is_fixed:
            channels = Observed(channels) if others else image[0]
        if not is_fixed or any(isinstance(n, Expr) for n in image[1:]):
            extents = [*_observed(extents)]
        layouts.append(((batch, channels, *extents), None))
    return layouts


def _by_stretching(call: TriedCall, made: list[Any]) -> list[Layout]:
    """Where each length is a constant or that of an operand, a second trial tells which."""
    counts = [value.size for value in call.operands if value.type == INT]
    is_by_operands = call.short_name in catalogue.SHAPED_BY_OPERANDS and not counts
    is_by_arguments = call.short_name in catalogue.SHAPED_BY_ARGUMENTS
    if not (is_by_operands or is_by_arguments or call.trial.is_pointwise):
        raise NoRule("its shape may be any function of those of its operands")
    given = [n for value in call.arrays for n in value.type.shape] + counts * is_by_arguments
    arguments = (call.mode, call.target, call.args, call.kwargs, call.operands)
    again = flatten(try_call(*arguments, stretched=True).returns)
    stretched = [kind for kind in again if isinstance(kind, ArrayType)]
    if [kind.ndim for kind in stretched] != [kind.ndim for kind in made]:
        raise NoRule("the trials disagree")

    def length(now: int, then: int) -> Size:
        found = {
            n for n in given if (example_size(n), example_size(n, stretched=True)) == (now, then)
        }
        if now == then:
            return now if all(sizes.symbols(n) == frozenset() for n in found) else Observed(now)
        return found.pop() if len(found) == 1 else Observed(now)

    pairs = zip(made, stretched, strict=True)
    return [(tuple(map(length, first.shape, second.shape)), None) for first, second in pairs]  # type: ignore[arg-type]
