"""Builds the kernels of attention, forward and backward, for a caller that has found it already."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import AxisIndex
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.rewriting import dense
from framefuse.backends.plan.terms import Terms
from framefuse.backends.triton.attention.backward import KeyGradient, QueryGradient, Saved
from framefuse.backends.triton.attention.blocks import LOG2_E, itemsize_of
from framefuse.backends.triton.attention.masking import Masking
from framefuse.backends.triton.attention.pattern import Attention, Skipping
from framefuse.backends.triton.attention.slopes import slopes_of
from framefuse.backends.triton.elementwise import PRODUCT
from framefuse.graph import ops
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.ops import OPS
from framefuse.graph.sizes import Size


class Place(NamedTuple):
    """An element of an array. One of uint16 holds bfloat16."""

    array: Value
    position: tuple[Size, ...]


def axis_of(extent: Size) -> ir.Axis:
    return ir.Axis(AxisIndex(extent), extent)


def sum_of_products(terms: Terms, left: ir.Term, right: ir.Term, along: ir.Axis) -> ir.Total:
    dtype = np.promote_types(left.dtype, np.float32)
    product = terms.compute(PRODUCT, (terms.cast(x, dtype) for x in (left, right)), dtype)
    return ir.Total(ir.Reduce(OPS["add"], product), product.symbols - {along.index})


@attrs.frozen(eq=False, slots=False)
class Template:
    """The fields are those of `Attention` and of `Masking`.

    is_safe: a row that is wholly masked gives 0, not NaN.
    """

    terms: Terms
    batch: tuple[ir.Axis, ...]
    rows: ir.Axis
    keys: ir.Axis
    depth: ir.Axis
    columns: ir.Axis
    operands: Sequence[ir.Term]  # the queries, keys and values
    scores: ir.Total
    logits: ir.Term
    is_safe: bool
    guesses: bool

    @property
    def row(self) -> tuple[Size, ...]:
        return tuple(axis.index for axis in (*self.batch, self.rows))

    def forward(
        self, result: Place, saved: Value | None, lse: Value | None, peak: Value | None
    ) -> list[ir.Kernel]:
        """`saved` has a first axis for the fields of `Saved`. Those three are indexed by `row`."""
        bare = self._bare
        top, mass = self._total(bare.peak), self._total(bare.mass)
        if not self.is_safe:
            mass = self._do("add", mass, self._do("subtract", top, top))
        zero, one, lowest = map(self._number, (0, 1, -math.inf))
        divisor = self._choose(mass, zero, one)
        mixed = self._total(bare.mixed, self.columns)
        stores = [
            self._store(result, self._do("multiply", mixed, self._do("divide", one, divisor)))
        ]
        masking = self._masking(self._with(bare, stores))
        kernel = masking.with_skipping()
        if lse is not None:
            stores.append(ir.Store(lse, self.row, self._do("add", top, self._do("log", mass))))
        if peak is not None:
            stores.append(ir.Store(peak, self.row, top))
        if saved is not None:
            unit = self._number(LOG2_E if bare.is_half else 1)
            shift = self._choose(top, lowest, zero)
            spread = self._do("multiply", self._do("negative", self._do("log", divisor)), unit)
            offset = self._do("subtract", spread, self._do("multiply", shift, unit))
            is_sure = self.terms.compute(OPS["equal"], (mass, mass), ir.BOOL)
            if kernel.skipping:
                is_sure = self._do("logical_and", is_sure, kernel.skipping.is_sure)
            fields = Saved(shift, spread, offset, self.terms.cast(is_sure, shift.dtype))
            stores += [ir.Store(saved, (k, *self.row), term) for k, term in enumerate(fields)]
        return [*masking.kernels, self._with(kernel, stores)]

    def backward(
        self,
        skipping: Skipping | None,
        result: ir.Term,
        saved: Value,
        upstream: ir.Term,
        of_lse: ir.Term | None,
        gradients: Sequence[Place],
        learned: Mapping[ir.Term, Place],
    ) -> list[ir.Kernel]:
        """`gradients` are of the queries, keys and values, for each point of `batch`.

        `skipping` is that of the last of the forward kernels. `learned` has parts of the logits,
        and where the gradient of each is to be added up.
        """
        terms, (query, key, _) = self.terms, self.operands
        fields = Saved(*(terms.load(saved, (k, *self.row)) for k in range(len(Saved._fields))))
        pull = ir.Total(ir.Reduce(OPS["add"], self.logits), self.scores.symbols)
        unmasked = skipping.unmasked if skipping else self.logits
        anywhere, *shares = slopes_of(terms, self.logits, pull, [self.scores, *learned])
        slopes = *slopes_of(terms, unmasked, pull, [self.scores]), anywhere
        additions = [
            ir.Store(*place, share, combine=OPS["add"])
            for place, share in zip(learned.values(), shares)
        ]
        clearing = [*map(self._cleared, dict.fromkeys(store.array for store in additions))]
        shared: dict[str, Any] = attrs.asdict(self._bare, recurse=False)
        shared |= {"upstream": upstream, "saved": fields, "pull": pull.reduce, "slopes": slopes}

        agreement = sum_of_products(terms, result, upstream, self.columns)
        mean = agreement if of_lse is None else self._do("subtract", agreement, of_lse)
        means = Value(dense(saved.type, saved.type.shape[1:]))
        sums = [
            sum_of_products(terms, *factors)
            for factors in [
                (slopes[1], key, self.keys),
                (slopes[1], query, self.rows),
                (self.logits, upstream, self.rows),
            ]
        ]
        stores = [*map(self._store, gradients, sums)]
        reductions = [total.reduce for total in (agreement, *sums)]
        known_mean = terms.load(means, self.row)
        read = [*reductions, *(ir.Reduce(OPS["add"], term) for term in (*fields, known_mean))]
        by_rows = self._with(
            QueryGradient(**shared, result=result, mean=mean, sums=(*reductions[:2],)),
            [ir.Store(means, self.row, mean), stores[0], *additions],
            read,
        )
        by_keys = self._with(
            KeyGradient(**shared, mean=known_mean, sums=(*reductions[2:],)), stores[1:], read
        )
        if skipping is None:
            return [*clearing, by_rows, by_keys]
        first, second = self._masking(by_rows), self._masking(by_rows)
        by_rows = self._skipping(by_rows, skipping, first, fields.is_sure, key)
        # The means are finite only if `upstream` is.
        zero = self._number(0)
        is_sure = self._do("where", second.is_finite(known_mean), fields.is_sure, zero)
        (are_sure,) = second.reduce(self.batch, [self.rows], [ir.Reduce(OPS["minimum"], is_sure)])
        by_keys = self._skipping(by_keys, skipping, second, are_sure, query)
        return [*clearing, *first.kernels, by_rows, *second.kernels, by_keys]

    def _skipping(
        self, kernel: Attention, like: Skipping, masking: Masking, is_sure: ir.Term, factor: ir.Term
    ) -> Attention:
        """The zeros of a masked block count for nothing only if their other `factor` is finite."""
        own, along = (self.keys, self.rows)[:: 1 if isinstance(kernel, KeyGradient) else -1]
        first, last, solid = masking.ranges(like.masked, own, along)
        is_finite = masking.is_finite(masking.largest(factor))
        is_sure = self._do("where", is_finite, is_sure, self._number(0))
        ranges = attrs.evolve(like, first=first, last=last, solid=solid, is_sure=is_sure)
        return attrs.evolve(kernel, skipping=ranges)

    @functools.cached_property
    def _bare(self) -> Attention:
        """With no stores."""
        query, key, value = self.operands
        peak = ir.Reduce(OPS["maximum"], self.logits)
        weights = self._do("exp", self._do("subtract", self.logits, self._total(peak)))
        return Attention(
            (*self.batch, self.rows, self.columns),
            (),
            rows=self.rows,
            columns=self.columns,
            keys=self.keys,
            depth=self.depth,
            query=query,
            key=key,
            value=value,
            scores=self.scores.reduce,
            peak=peak,
            mass=ir.Reduce(OPS["add"], weights),
            mixed=sum_of_products(self.terms, weights, value, self.keys).reduce,
            is_half=itemsize_of(query) == 2,
        )

    def _with(
        self, kernel: Attention, stores: Sequence[ir.Store], others: Sequence[ir.Reduce] = ()
    ) -> Attention:
        """Its loop only tells what it reads."""
        scores = ir.Loop((self.depth,), (kernel.scores,))
        loop = ir.Loop((self.keys,), (scores, kernel.peak, kernel.mixed, *others))
        return attrs.evolve(kernel, body=(loop, *stores))

    def _cleared(self, array: Value) -> ir.Kernel:
        axes = tuple(map(axis_of, array.type.shape))
        return ir.Kernel(axes, (ir.Store(array, (*(a.index for a in axes),), self._number(0)),))

    def _masking(self, kernel: Attention) -> Masking:
        return Masking(kernel, self.terms, guesses=self.guesses)

    def _total(self, reduce: ir.Reduce, *more: ir.Axis) -> ir.Term:
        return ir.Total(reduce, [axis.index for axis in (*self.batch, self.rows, *more)])

    def _number(self, number: float) -> ir.Term:
        return self.terms.constant(self.logits.dtype.type(number))

    def _do(self, name: str, *operands: ir.Term) -> ir.Term:
        return self.terms.compute(OPS[name], operands, operands[-1].dtype)

    def _choose(self, term: ir.Term, unwanted: ir.Term, instead: ir.Term) -> ir.Term:
        is_unwanted = self.terms.compute(OPS["equal"], (term, unwanted), ir.BOOL)
        return self._do("where", is_unwanted, instead, term)

    def _store(self, place: Place, value: ir.Term) -> ir.Store:
        dtype = place.array.type.dtype
        op = ops.TO_BFLOAT16 if dtype == np.uint16 else ops.CAST
        return ir.Store(*place, self.terms.compute(op, [value], dtype))


def as_plan(parameters: Sequence[Value], kernels: Sequence[ir.Kernel], name: str) -> Graph:
    """A plan that runs the kernels. What they write is a temporary unless it is a parameter."""
    temporaries = tuple(a for kernel in kernels for a in kernel.writes if a not in parameters)
    nodes = [Node(ops.EMPTY, results=(array,)) for array in temporaries]
    for kernel in kernels:
        operands = dict.fromkeys((*kernel.arrays, *kernel.scalars, *temporaries))
        nodes.append(Node(KERNEL, (*operands,), {"kernel": kernel}))
    return Graph(Region((*parameters,), [*nodes, Node(ops.EXIT, (), {"index": 0})]), name)
