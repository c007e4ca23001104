"""Reductions, and the normalisations that are made of them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.tracer.dialects.numpy.terms import BOOL, Term
from framefuse.tracer.dialects.torch.registry import Scope, expands


def _count(xp: Scope, x: Term, axes: tuple[int, ...], less: int = 0) -> Term:
    return xp.operand(sizes.product(x.shape[axis] for axis in axes) - less)


@expands("sum")
def total(
    xp: Scope, input: Term, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> Term:
    if dtype is not None and dtype.itemsize < input.operand.type.element.itemsize:
        xp.give_shape_only()  # each element is rounded first
    return xp.sum(xp.operand(input), xp.dims(dim, input), xp.result_dtype, keepdims=keepdim)


@expands("mean")
def mean(
    xp: Scope, input: Term, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> Term:
    summed = total(xp, input, dim, keepdim, dtype=dtype)
    return summed / _count(xp, input, xp.dims(dim, input))


@expands("var")
def variance(
    xp: Scope,
    input: Term,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Term:
    if type(dim) is bool:
        dim, unbiased = None, dim
    axes, less = xp.dims(dim, input), int(unbiased) if correction is None else xp.static(correction)
    xp.assume(sizes.less(less, sizes.product(input.shape[axis] for axis in axes)))
    centred = input - xp.held(mean(xp, input, axes, True))
    return total(xp, centred * centred, axes, keepdim) / _count(xp, input, axes, less)


@expands("std")
def deviation(xp: Scope, *args: Any, **kwargs: Any) -> Term:
    xp.refuse_gradient()  # torch's is zero where the result is
    return xp.apply("sqrt", variance(xp, *args, **kwargs))


def _extreme(name: str, xp: Scope, input: Term, dim: Any = None, keepdim: Any = False) -> Term:
    xp.refuse_gradient()
    return getattr(xp, name)(input, xp.dims(dim, input), keepdims=keepdim)


def _extreme_of_all(name: str, xp: Scope, input: Term, other: Any = None, /) -> Term:
    if other is None:
        return _extreme(name, xp, input)
    if not isinstance(other, Term) or not other.is_array:
        raise NoRule("it gives positions too")
    return xp.apply(f"{name}imum", input, other)


def _quantify(name: str, xp: Scope, input: Term, dim: Any = None, keepdim: Any = False) -> Term:
    if type(dim) in (tuple, list) and not dim:
        raise NoRule("no axes are reduced")
    return getattr(xp, name)(input.to(BOOL), xp.dims(dim, input), keepdims=keepdim)


for _name in ("max", "min"):
    expands(f"a{_name}")(functools.partial(_extreme, _name))
    expands(_name)(functools.partial(_extreme_of_all, _name))
for _name in ("any", "all"):
    expands(_name)(functools.partial(_quantify, _name))


def _shifted(xp: Scope, input: Term, dim: Any) -> tuple[Term, int]:
    """Less its largest element along the axis, which changes neither result nor gradient."""
    x, axis = xp.operand(input), xp.axis(dim, input.ndim)
    largest = xp.held(xp.max(x, axis, keepdims=True))
    return x - largest, axis


@expands("softmax")
def softmax(xp: Scope, input: Term, dim: Any, dtype: Any = None, **_: Any) -> Term:
    shifted, axis = _shifted(xp, input, dim)
    weights = xp.apply("exp", shifted)
    return weights * (1 / xp.sum(weights, axis, keepdims=True))


@expands("log_softmax")
def log_softmax(xp: Scope, input: Term, dim: Any, dtype: Any = None, **_: Any) -> Term:
    shifted, axis = _shifted(xp, input, dim)
    return shifted - xp.apply("log", xp.sum(xp.apply("exp", shifted), axis, keepdims=True))


def _affine(xp: Scope, x: Term, weight: Any, bias: Any) -> Term:
    x = x if weight is None else xp.apply("multiply", x, weight)
    return x if bias is None else xp.apply("add", x, bias)


def _inverse_root_mean_square(xp: Scope, x: Term, axes: tuple[int, ...], eps: Any) -> Term:
    return 1 / xp.apply("sqrt", xp.apply("add", mean(xp, x * x, axes, True), eps))


def _last_axes(x: Term, shape: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim - (len(shape) if type(shape) in (tuple, list) else 1), x.ndim))


@expands("functional.layer_norm")
def layer_norm(
    xp: Scope,
    input: Term,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Term:
    x, axes = xp.operand(input), _last_axes(input, normalized_shape)
    centre = mean(xp, x, axes, True)
    scale = _inverse_root_mean_square(xp, x - xp.held(centre), axes, eps)
    return _affine(xp, (x - centre) * scale, weight, bias)


@expands("rms_norm")
def rms_norm(
    xp: Scope, input: Term, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Term:
    if eps is None:
        element = input.operand.type.element
        if element.itemsize < input.dtype.itemsize:
            raise NoRule("the default for half precision differs between versions")
        eps = torch.finfo(element).eps
    x, axes = xp.operand(input), _last_axes(input, normalized_shape)
    return _affine(xp, x * _inverse_root_mean_square(xp, x, axes, eps), weight, None)


@expands("functional.batch_norm")
def batch_norm(
    xp: Scope,
    input: Term,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Term:
    if training:
        raise NoRule("it updates its statistics")
    xp.refuse_gradient()  # torch lets the statistics change before the backward pass
    scale = _affine(xp, 1 / xp.apply("sqrt", xp.apply("add", running_var, eps)), weight, None)
    shift = _affine(xp, -xp.operand(running_mean), scale, bias)
    return _affine(xp, input, *(term.spread([1], input.ndim) for term in (scale, shift)))


@expands("functional.mse_loss")
def squared_error(
    xp: Scope, input: Term, target: Term, *, reduction: str = "mean", weight: Any = None
) -> Term:
    if input.shape != target.shape or weight is not None:
        raise NoRule("it warns, or is weighted")
    error = xp.apply("subtract", input, target)
    squares = error * error
    return squares if reduction == "none" else {"mean": mean, "sum": total}[reduction](xp, squares)
