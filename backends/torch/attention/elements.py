"""One element of what some calls compute, as a term that a kernel evaluates without storing it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from framefuse.backends.plan import indexing
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Position
from framefuse.backends.plan.terms import Terms
from framefuse.backends.torch import halves
from framefuse.backends.torch.attention import integers
from framefuse.backends.torch.attention.writes import IN_PLACE
from framefuse.backends.torch.groups import expansion_of, is_tensor
from framefuse.backends.torch.kernels import with_rounding
from framefuse.backends.triton import elementwise
from framefuse.backends.triton.attention.inlining import NoMatch, has_total
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.printer import callable_name
from framefuse.graph.sizes import Condition, Size
from framefuse.graph.types import ArrayType
from framefuse.runtime.flex import subscript

_MAXIMA = (torch.amax, torch.Tensor.amax, torch.max, torch.Tensor.max)
_DETACHMENTS = (torch.detach, torch.Tensor.detach)
_LOG_SUMS = (torch.logsumexp, torch.Tensor.logsumexp)
# Calls that need no expansion, which many of them lack where their gradient is recorded.
KNOWN_CALLS = (*_MAXIMA, *_DETACHMENTS, *_LOG_SUMS, *IN_PLACE)
_SINGLE = np.dtype(np.float32)


class Elements:
    """What follows from the scores, or from what is learned, is not rounded to half precision.

    given: values that are neither computed nor loaded.
    parameters: the array or scalar of the kernel for each other operand of the calls.
    conditions: what must hold of the sizes, for every index to be in range.
    keys: the axis of any reduction.
    learned: the terms that are loaded from tensors that need gradients, and from which.
    """

    def __init__(self, nodes: Sequence[Node], library: str, keys: ir.Axis) -> None:
        self.terms, self.keys, self._library = Terms(), keys, library
        self.given: dict[Value, Callable[[Position], ir.Term]] = {}
        self.parameters: dict[Value, Value] = {}
        self.conditions: list[Condition] = []
        self.learned: dict[ir.Term, tuple[Value, Position]] = {}
        self._producers: dict[Value, Node] = {}
        self._totals: dict[tuple[ops.Op, ir.Term], ir.Term] = {}
        self._are_held: set[bool] = set()
        self._known: dict[tuple[Value, Position], ir.Term] = {}
        for node in nodes:
            is_whole = not expansion_of(node) or self._is_lookup(node) or _is_peak(node)
            for part in [node] if is_whole else with_rounding(expansion_of(node)):
                self._producers.update(dict.fromkeys(part.results, part))
                if part.op is ops.CHECK and isinstance(part.args[0], Condition):
                    self.conditions.append(part.args[0])
                elif not part.results:
                    raise NoMatch(f"a kernel for attention cannot {part.op}")

    def _is_lookup(self, node: Node) -> bool:
        """Whether it subscripts by a tensor, or subscripts further what that gave."""
        target = node.call and node.call.target
        source = self._producers.get(node.args[0]) if target is operator.getitem else None
        return target is subscript or (source is not None and self._is_lookup(source))

    def parameter(self, value: Value) -> Value:
        if value not in self.parameters:
            kind = value.type
            if is_tensor(value):
                dtype = halves.stored_dtype(kind)
                kind = ArrayType(dtype, kind.shape, kind.strides, self._library, kind.device)
            self.parameters[value] = Value(kind)
        return self.parameters[value]

    def load(self, value: Value, position: Position, element: Any = None) -> ir.Term:
        """A float16 stays one, and a bfloat16 is widened. Autocast may choose the `element`."""
        term: ir.Term = self.terms.load(self.parameter(value), position)
        if value.type.element is torch.bfloat16:
            term = self.terms.compute(ops.FROM_BFLOAT16, [term], _SINGLE)
        if element in (None, value.type.element):
            return term
        rounded = self._rounded(self.terms.cast(term, _SINGLE), element)
        return rounded if element is torch.bfloat16 else rounded.operands[0]

    def at(self, item: Any, position: Position = ()) -> ir.Term:
        if not isinstance(item, Value):
            return self.terms.constant(item)
        if (item, position) not in self._known:
            self._known[item, position] = self._evaluate(item, position)
        return self._known[item, position]

    def _evaluate(self, value: Value, position: Position) -> ir.Term:
        if value in self.given:
            return self.given[value](position)
        if (node := self._producers.get(value)) is not None:
            return self._call(node, value, position) if node.call else self._compute(node, position)
        if not is_tensor(value):
            return self.terms.scalar(self.parameter(value))
        term = self.terms.cast(self.load(value, position), value.type.dtype)
        if value.type.requires_grad:
            self.learned[term] = value, position
        return term

    def _compute(self, node: Node, position: Position) -> ir.Term:
        op, dtype = node.op, node.result.type.dtype
        if op in (ops.IOTA, ops.SIZE):
            return self.terms.index(indexing.at([node.kwargs["size"]], position)[0])
        if op is ops.VIEW or (op is ops.RESHAPE and indexing.reshape_groups(node) is not None):
            return self.at(*indexing.through_view(node, position))
        if op is ops.REDUCE:
            along_keys = self._along_keys(node.args[0], node.kwargs["axes"], position)
            return self._total(node.kwargs["combine"], along_keys)
        if op.kind is not ops.Kind.ELEMENTWISE:
            raise NoMatch(f"a kernel for attention cannot {op}")
        operands = [self.at(*indexing.broadcast(operand, position)) for operand in node.args]
        if op is ops.HELD:
            return operands[0]
        if op is halves.ROUNDED:
            (term,) = operands
            is_exact = has_total(term) or not self.learned.keys().isdisjoint(ir.walk_terms([term]))
            return term if is_exact else self._rounded(term, node.kwargs["element"])
        return self.apply(op, operands, dtype)

    def number(self, item: Any, position: Position, dtype: np.dtype[Any]) -> ir.Term:
        """An element of an operand that is broadcast and converted."""
        if not isinstance(item, Value):
            return self.terms.constant(dtype.type(item))
        return self.terms.cast(self.at(*indexing.broadcast(item, position)), dtype)

    def apply(self, op: ops.Op, operands: list[ir.Term], dtype: np.dtype[Any]) -> ir.Term:
        if not elementwise.supports(op, [term.dtype for term in operands]):
            raise NoMatch(f"a kernel for attention cannot {op}")
        if op.name == "divide" and has_total(operands[0]) and not operands[1].symbols:
            op, operands[1] = ops.OPS["multiply"], self._reciprocal(operands[1])  # as torch does
        return integers.simplified(self.terms, op, operands) or self.terms.compute(
            op, operands, dtype
        )

    def _reciprocal(self, term: ir.Term) -> ir.Term:
        if isinstance(term, ir.Constant) and term.value != 0:
            return self.terms.constant(term.dtype.type(1) / term.value)
        return self.terms.compute(ops.OPS["reciprocal"], [term], term.dtype)

    def _rounded(self, term: ir.Term, element: torch.dtype) -> ir.Term:
        if element is torch.float16:
            return self.terms.cast(self.terms.cast(term, np.dtype(np.float16)), _SINGLE)
        bits = self.terms.compute(ops.TO_BFLOAT16, [term], np.dtype(np.uint16))
        return self.terms.compute(ops.FROM_BFLOAT16, [bits], _SINGLE)

    def _along_keys(self, x: Value, axes: Sequence[Any], at: Position) -> ir.Term:
        """What a reduction folds, for the element of its result that is `at`."""
        shape = x.type.shape
        if [*map(type, axes)] != [int] or shape[axes[0]] != self.keys.extent:
            raise NoMatch("a reduction is not along the keys")
        axis, is_kept = axes[0] % len(shape), len(at) == len(shape)
        return self.at(x, (*at[:axis], self.keys.index, *at[axis + is_kept :]))

    def _total(self, combine: ops.Op, term: ir.Term) -> ir.Term:
        if (combine, term) not in self._totals:
            row = term.symbols - {self.keys.index}
            self._totals[combine, term] = ir.Total(ir.Reduce(combine, term), row)
        return self._totals[combine, term]

    def _call(self, node: Node, result: Value, position: Position) -> ir.Term:
        assert node.call is not None
        target, dtype = node.call.target, result.type.dtype
        if self._is_lookup(node):
            return self._look_up(*node.args, position)  # type: ignore[call-arg]
        if node.writes:
            op = IN_PLACE[target]
            dtypes = [ir.BOOL if op is ops.WHERE else dtype, dtype, dtype]
            operands = [self.number(x, position, kind) for x, kind in zip(node.args, dtypes)]
            return self.apply(op, operands, dtype)
        if target in _DETACHMENTS and (source := self._made_by(node.args[0], _MAXIMA)):
            return self._extreme(source, node.args[0], position, is_held=True)
        return self._extreme(node, result, position, is_held=not result.type.requires_grad)

    def _made_by(self, value: Value, targets: Sequence[Any]) -> Node | None:
        node = self._producers.get(value)
        return node if node and node.call and node.call.target in targets else None

    def _extreme(self, node: Node, result: Value, position: Position, is_held: bool) -> ir.Term:
        """A softmax is the same whatever is subtracted, so the gradients of its maxima cancel."""
        assert node.call is not None
        target = node.call.target
        if target not in (*_MAXIMA, *_LOG_SUMS) or not node.args or result is not node.results[0]:
            raise NoMatch(f"{callable_name(target)} has no expansion")
        x, axis = node.args[0], node.args[1] if node.args[1:] else node.kwargs.get("dim")
        if target in _MAXIMA:
            self._are_held.add(is_held)
            x = source.args[0] if (source := self._made_by(x, _DETACHMENTS)) else x
        if len(self._are_held) > 1:
            raise NoMatch("only some of its maxima are detached")
        term = self._along_keys(x, axis if isinstance(axis, tuple | list) else [axis], position)
        peak = self._total(ops.OPS["maximum"], term)
        return peak if target in _MAXIMA else self._log_sum(term, peak)

    def _log_sum(self, term: ir.Term, peak: ir.Term) -> ir.Term:
        def do(name: str, *operands: ir.Term) -> ir.Term:
            return self.terms.compute(ops.OPS[name], operands, term.dtype)

        mass = self._total(ops.OPS["add"], do("exp", do("subtract", term, peak)))
        return do("add", peak, do("log", mass))

    # Subscripts

    def _look_up(self, table: Value, key: Any, position: Position) -> ir.Term:
        index, rest = [], iter(position)
        for item, length in zip(self._items(table, key), self._shape(table), strict=True):
            index.append(next(rest) if item == slice(None) else self._index(item, length))
        return self.at(table, tuple(index))

    def _items(self, table: Value, key: Any) -> list[Any]:
        """One for each axis."""
        items = [*key] if type(key) is tuple else [key]
        items += [Ellipsis] * (Ellipsis not in items)
        place = items.index(Ellipsis)
        items[place : place + 1] = [slice(None)] * (table.type.ndim - len(items) + 1)
        if not all(item == slice(None) or _is_integer(item) for item in items):
            raise NoMatch("a subscript holds more than integers and whole axes")
        return items

    def _shape(self, table: Value) -> Sequence[Size]:
        """The type of a subscript by a tensor has lengths that only the data knows."""
        node = self._producers.get(table)
        if node is None or not self._is_lookup(node):
            return table.type.shape
        pairs = zip(self._items(*node.args), self._shape(node.args[0]))
        return [length for item, length in pairs if item == slice(None)]

    def _index(self, item: Any, length: Size) -> Size:
        """An index that only the kernel knows is kept in range, since a kernel cannot fail."""
        term = self.terms.cast(self.at(item), ir.INT64)
        index = integers.size_of(term)
        if index is not None and (ends := integers.extremes(index)) is not None:
            self.conditions += [sizes.at_most(-length, ends[0]), sizes.less(ends[1], length)]
            return sizes.wrap(index, length)
        if index is not None:
            return sizes.minimum(sizes.maximum(sizes.wrap(index, length), 0), length - 1)
        do = functools.partial(self.terms.compute, dtype=ir.INT64)
        zero, count, last = map(self.terms.index, (0, length, length - 1))
        is_negative = self.terms.compute(ops.OPS["less"], [term, zero], ir.BOOL)
        wrapped = do(ops.WHERE, [is_negative, do(ops.OPS["add"], [term, count]), term])
        return self.terms.as_size(do(ops.CLIP, [wrapped, zero, last]), 0, length - 1)


def _is_peak(node: Node) -> bool:
    is_reduced = any(part.op is ops.REDUCE for part in expansion_of(node))
    return is_reduced and node.call is not None and node.call.target in _MAXIMA


def _is_integer(item: Any) -> bool:
    if isinstance(item, Value):
        return item.type.dtype.kind == "i" and not getattr(item.type, "ndim", 0)
    return type(item) is int
