"""Tensors of one value, and division of integers by a constant. Masks are made of these."""

from __future__ import annotations

import functools
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy.broadcasting import stretch
from framefuse.tracer.dialects.numpy.terms import Term
from framefuse.tracer.dialects.torch.registry import Scope, expands


@expands("torch.full")
def full(xp: Scope, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Term:
    if isinstance(fill_value, Term) and fill_value.is_array:
        raise NoRule("a tensor in place of a number")
    return stretch(xp.operand(fill_value), xp.lengths(size))


def _filled(
    value: int, xp: Scope, size: Any, *rest: Any, dtype: Any = None, device: Any = None
) -> Term:
    return full(xp, (size, *rest) if rest else size, value)


def _new(rule: Any, xp: Scope, model: Term, *args: Any, **options: Any) -> Term:
    return rule(xp, *args, **options)


for _name, _value in (("zeros", 0), ("ones", 1)):
    _rule = expands(f"torch.{_name}")(functools.partial(_filled, _value))
    expands(f"new_{_name}")(functools.partial(_new, _rule))
expands("new_full")(functools.partial(_new, full))


def _divide(name: str, xp: Scope, input: Any, other: Any) -> Term:
    """By a positive number, since torch raises at zero on one device and not on another."""
    if xp.result_dtype.kind != "i" or xp.result_dtype.itemsize < 8:
        raise NoRule("it is not on int64")
    xp.assume(sizes.less(0, xp.integer(other)))
    return xp.apply(name, input, other)


expands("floordiv floor_divide")(functools.partial(_divide, "floor_divide"))
expands("mod remainder")(functools.partial(_divide, "remainder"))
