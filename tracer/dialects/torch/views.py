"""Views, subscripts and joins."""

from __future__ import annotations

import itertools
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.builder import NoRule
from framefuse.graph.sizes import AXES, Size
from framefuse.tracer.dialects.numpy import indexing
from framefuse.tracer.dialects.numpy.broadcasting import stretch
from framefuse.tracer.dialects.numpy.terms import Term
from framefuse.tracer.dialects.torch.registry import Scope, expands


def _listed(xp: Scope, given: tuple[Any, ...]) -> list[Size]:
    """For methods that take a sequence or its items."""
    return xp.integers(given[0] if len(given) == 1 else given)


@expands("detach")
def whole(xp: Scope, input: Term) -> Term:
    return input.view(input.shape, AXES[: input.ndim])


@expands("reshape view")
def reshape(xp: Scope, input: Term, *shape: Any) -> Term:
    return xp.reshape(input, _listed(xp, shape))


expands("view_as reshape_as")(lambda xp, input, other: xp.reshape(input, other.shape))


@expands("flatten")
def flatten(xp: Scope, input: Term, start_dim: Any = 0, end_dim: Any = -1) -> Term:
    first, end = xp.axis(start_dim, input.ndim), xp.axis(end_dim, input.ndim) + 1
    shape = input.shape
    return xp.reshape(input, (*shape[:first], sizes.product(shape[first:end]), *shape[end:]))


@expands("unflatten")
def unflatten(xp: Scope, input: Term, dim: Any, sizes: Any) -> Term:
    axis = xp.axis(dim, input.ndim)
    return xp.reshape(input, (*input.shape[:axis], *xp.integers(sizes), *input.shape[axis + 1 :]))


expands("transpose swapaxes swapdims")(lambda xp, x, dim0, dim1: xp.swapaxes(x, dim0, dim1))
expands("t T")(lambda xp, x: xp.transpose(x))
expands("mT")(lambda xp, x: xp.swapaxes(x, -1, -2))
expands("permute")(lambda xp, x, *dims: xp.transpose(x, _listed(xp, dims)))
expands("movedim moveaxis")(lambda xp, x, source, destination: xp.moveaxis(x, source, destination))
expands("unsqueeze")(lambda xp, x, dim: xp.expand_dims(x, dim))
expands("expand_as")(lambda xp, x, other: stretch(x, other.shape))
expands("unbind")(lambda xp, x, dim=0: xp.unstack(x, axis=dim))
expands("select")(lambda xp, x, dim, index: x.along(xp.axis(dim, x.ndim), xp.integer(index)))


@expands("squeeze")
def squeeze(xp: Scope, input: Term, dim: Any = None) -> Term:
    lengths = {axis: input.shape[axis] for axis in xp.axes(dim, input.ndim)}
    are_ones = {axis: xp.builder.decide(sizes.equal(n, 1)) for axis, n in lengths.items()}
    if None in are_ones.values():
        raise NoRule("the rank depends on the data")
    return xp.squeeze(input, tuple(axis for axis, is_one in are_ones.items() if is_one))


@expands("expand broadcast_to")
def expand(xp: Scope, input: Term, *size: Any) -> Term:
    wanted = _listed(xp, size)
    own = (*[1] * (len(wanted) - input.ndim), *input.shape)
    is_given = [xp.settle(sizes.at_most(0, n), expect=True) for n in wanted]
    return stretch(input, [n if given else kept for n, kept, given in zip(wanted, own, is_given)])


@expands("repeat")
def repeat(xp: Scope, input: Term, *repeats: Any) -> Term:
    xp.refuse_gradient()
    return xp.tile(input, _listed(xp, repeats))


@expands("narrow")
def narrow(xp: Scope, input: Term, dim: Any, start: Any, length: Any) -> Term:
    axis = xp.axis(dim, input.ndim)
    first = sizes.wrap(xp.integer(start), input.shape[axis])
    return input.along(axis, slice(first, first + xp.integer(length)))


@expands("split split_with_sizes")
def split(xp: Scope, input: Term, split_size: Any, dim: Any = 0) -> list[Term]:
    axis = xp.axis(dim, input.ndim)
    length = input.shape[axis]
    if type(split_size) in (tuple, list):
        cuts = list(itertools.accumulate(xp.integers(split_size)))[:-1]
    else:
        each = xp.integer(split_size)
        cuts = [each * k for k in range(1, xp.static((length + each - 1) // each))]
    return xp.array_split(input, cuts, axis)


@expands("chunk")
def chunk(xp: Scope, input: Term, chunks: Any, dim: Any = 0) -> list[Term]:
    count = xp.static(chunks)
    return split(xp, input, (input.shape[xp.axis(dim, input.ndim)] + count - 1) // count, dim)


def basic_key(key: Any) -> Any:
    """The key, if it selects a view."""
    for item in key if type(key) is tuple else (key,):
        if type(item) in (list, tuple, bool, range) or (isinstance(item, Term) and item.is_array):
            raise NoRule("the subscript copies")
    return key


def _selection(xp: Scope, x: Term, key: Any) -> indexing.Selection:
    """What NumPy would select, where torch agrees."""
    items = key if type(key) is tuple else (key,)
    arrays = [item for item in items if isinstance(item, Term) and item.is_array]
    if any(array.dtype.kind != "i" or not array.ndim for array in arrays):
        raise NoRule("a mask, or a tensor in place of an int")
    others = basic_key(tuple(item for item in items if not any(item is a for a in arrays)))
    if arrays and any(isinstance(item, int | Term) for item in others):
        raise NoRule("torch applies ints before index tensors")
    return indexing.subscript(xp, x, key)


def _gather(xp: Scope, x: Term, selection: indexing.Selection) -> Term:
    xp.refuse_gradient()
    if xp.device != "cpu":
        xp.give_shape_only()  # checking the indices would make the host wait
    return indexing.gather(x, selection.shape, selection.index, checked=True)


@expands("operator.getitem")
def get_item(xp: Scope, x: Term, key: Any) -> Term:
    selection = _selection(xp, x, key)
    return (
        _gather(xp, x, selection) if selection.arrays else x.view(selection.shape, selection.index)
    )


@expands("functional.embedding")
def embedding(
    xp: Scope, input: Term, weight: Term, padding_idx: Any = None, max_norm: Any = None, *_: Any
) -> Term:
    if max_norm is not None:
        raise NoRule("it changes the table")
    xp.assume(input >= 0)
    return _gather(xp, weight, _selection(xp, weight, input))


@expands("cat concat concatenate")
def concatenate(xp: Scope, tensors: Any, dim: Any = 0) -> Term:
    rank = xp.expected[0].ndim  # an empty vector may be joined to anything
    return xp.concatenate([xp.operand(x) for x in tensors if x.ndim == rank], dim)


@expands("stack")
def stack(xp: Scope, tensors: Any, dim: Any = 0) -> Term:
    return xp.stack([*map(xp.operand, tensors)], dim)


@expands("functional.pad")
def pad(xp: Scope, input: Term, pad: Any, mode: str = "constant", value: Any = None) -> Term:
    shape, widths = list(input.shape), xp.integers(pad)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        shape[-axis] += before + after
    return xp.stand_in(input.dtype, tuple(shape))
