"""The calls of written-out attention, as a problem for the template."""

from __future__ import annotations

from collections.abc import Sequence

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Position
from framefuse.backends.torch.attention.chains import Product, product_of
from framefuse.backends.torch.attention.elements import Elements
from framefuse.backends.torch.attention.problem import Operand, Problem
from framefuse.backends.torch.attention.writes import without_writes
from framefuse.backends.torch.groups import Group
from framefuse.backends.triton.attention.blocks import itemsize_of, widest_head
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.backends.triton.attention.softmax import Softmax
from framefuse.backends.triton.attention.template import Template, axis_of, sum_of_products
from framefuse.backends.triton.products import SMALLEST_BLOCK
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Value
from framefuse.graph.ops import OPS
from framefuse.graph.types import ArrayType


def written_problem(group: Group, library: str) -> Problem:
    nodes = without_writes(group.nodes)
    first, second, *more = filter(product_of, nodes)
    scoring, mixing = product_of(first), product_of(second)
    assert scoring is not None and mixing is not None
    made = {value for node in nodes for value in node.results}
    if more or mixing.added or sum(x in made for x in (*scoring.factors, *mixing.factors)) != 1:
        raise NoMatch("the products are not those of attention")
    side = int(mixing.factors[0] not in made)
    weights, value = mixing.factors[side], mixing.factors[1 - side]
    named, own = mixing.letters[side], mixing.letters[1 - side]
    axes = dict(zip(named, map(axis_of, weights.type.shape)))
    summed, added = set(named) - set(mixing.result), set(own) - set(named)
    if len(summed) != 1 or len(added) != 1 or not summed <= set(own) - (added - set(mixing.result)):
        raise NoMatch("the second product is not one of matrices")
    keys, (letter,) = axes[summed.pop()], added
    columns = axes[letter] = axis_of(value.type.shape[own.index(letter)])
    values = Operand(value, tuple(map(axes.__getitem__, own)))
    result = Operand(group.outputs[0], tuple(map(axes.__getitem__, mixing.result)))

    if group.outputs[0].type.shape != second.result.type.shape:
        raise NoMatch("the result is rearranged")
    elements = Elements([node for node in nodes if node not in (first, second)], library, keys)
    scorer = _Scorer(elements, scoring, first.result, [axes[letter] for letter in named])
    elements.given[first.result] = scorer
    weight = elements.at(weights, tuple(axes[letter].index for letter in named))
    scores, (query, key), depth = scorer.found()
    others = {axis for x in (key, values) for axis, n in zip(x.axes, x.value.type.shape) if n != 1}
    free = [axis for axis in query.axes if axis not in others]
    if keys in query.axes or keys not in key.axes or not free or columns not in result.axes:
        raise NoMatch("the products are not those of attention")
    rows = max(reversed(free), key=lambda axis: sizes.estimate(axis.extent))
    batch = tuple(axes[letter] for letter in named if axes[letter] not in (rows, keys))

    operands = query, key, values
    _check_shapes((*operands, result), (rows, keys, depth, columns))
    element = result.value.type.element
    if any(node.result.type.element is not element for node in (first, second)):
        raise NoMatch("the products are of different dtypes")
    loads = [elements.load(each.value, each.position, element) for each in operands]
    product = sum_of_products(elements.terms, weight, loads[2], keys)

    def mixed(position: Position) -> ir.Term:
        if tuple(map(_rejoined, position, result.value.type.shape)) != result.position:
            raise NoMatch("the result is rearranged")
        return product

    elements.given[second.result] = mixed
    softmax = Softmax(elements.terms, product, keys)
    softmax.check_plain(elements.at(nodes[-1].results[0], result.position))
    if min(sizes.estimate(axis.extent) for axis in (rows, keys)) < SMALLEST_BLOCK:
        raise NoMatch("there are too few queries or keys to gain by it")
    if max(sizes.estimate(x.extent) for x in (depth, columns)) > widest_head(itemsize_of(loads[0])):
        raise NoMatch("the heads are so wide that torch's products are faster")
    template = Template(
        elements.terms,
        batch,
        *(rows, keys, depth, columns),
        loads,
        scores=scores,
        logits=elements.terms.cast(softmax.logits, scores.dtype),
        is_safe=False,
        guesses=True,
    )
    return Problem(group, elements, template, operands, result)


def _check_shapes(operands: Sequence[Operand], whole: Sequence[ir.Axis]) -> None:
    for each in operands:
        for axis, length in zip(each.axes, each.value.type.shape, strict=True):
            may_broadcast = each is not operands[-1] and axis not in whole
            if length != axis.extent and not (length == 1 and may_broadcast):
                raise NoMatch("the lengths of its operands are not known to agree")


class _Scorer:
    """Gives the scores, which must be asked for at one place, whose indices are those of axes."""

    def __init__(
        self, elements: Elements, product: Product, scores: Value, axes: Sequence[ir.Axis]
    ) -> None:
        self._elements, self._product, self._scores, self._axes = elements, product, scores, axes
        self._places: dict[Position, tuple[ir.Total, list[Operand], ir.Axis]] = {}

    def found(self) -> tuple[ir.Total, list[Operand], ir.Axis]:
        """The scores, the queries and keys, and the axis that is summed over."""
        if len(self._places) != 1:
            raise NoMatch("the scores are rearranged")
        return next(iter(self._places.values()))

    def __call__(self, position: Position) -> ir.Term:
        position = tuple(map(_rejoined, position, self._scores.type.shape))
        if position not in self._places:
            self._places[position] = self._place(position)
        scores = self._places[position][0]
        return self._with_input(scores, position) if self._product.added else scores

    def _with_input(self, scores: ir.Term, position: Position) -> ir.Term:
        """As `baddbmm` does, which does not read its input if `beta` is zero."""
        elements, dtype, (given, *factors) = self._elements, scores.dtype, self._product.added
        if given.type.element is not self._scores.type.element:
            raise NoMatch("the products are of different dtypes")
        zero, beta, alpha = (elements.number(number, (), dtype) for number in (0, *factors))
        scores = elements.apply(OPS["multiply"], [scores, alpha], dtype)
        if beta is zero:
            return scores
        bias = elements.number(given, position, dtype)
        if not isinstance(beta, ir.Constant) or beta.value != 1:
            bias = elements.apply(OPS["multiply"], [bias, beta], dtype)
            is_unread = elements.apply(OPS["equal"], [beta, zero], ir.BOOL)
            bias = elements.apply(ops.WHERE, [is_unread, zero, bias], dtype)
        return elements.apply(OPS["add"], [scores, bias], dtype)

    def _place(self, position: Position) -> tuple[ir.Total, list[Operand], ir.Axis]:
        product, elements = self._product, self._elements
        known: dict[sizes.Size, ir.Axis] = {axis.index: axis for axis in self._axes}
        known[0] = axis_of(1)
        axes = dict(zip(product.result, map(known.get, position)))
        summed = set("".join(product.letters)).difference(axes)
        extents = tuple(axis and axis.extent for axis in axes.values())
        if extents != self._scores.type.shape or summed != set.intersection(
            summed, *product.letters
        ):
            raise NoMatch("the scores are rearranged")
        if len(summed) != 1:
            raise NoMatch("the first product is not one of matrices")
        (letter,) = summed
        depth = axes[letter] = axis_of(
            product.factors[0].type.shape[product.letters[0].index(letter)]
        )
        pairs = zip(product.factors, product.letters)
        operands = [Operand(x, tuple(map(axes.__getitem__, own))) for x, own in pairs]  # type: ignore[arg-type]
        operands.sort(key=lambda operand: elements.keys in operand.axes)
        query, key = (
            elements.load(each.value, each.position, self._scores.type.element) for each in operands
        )
        return sum_of_products(elements.terms, query, key, depth), operands, depth


def _rejoined(index: sizes.Size, length: sizes.Size) -> sizes.Size:
    """An index that one reshape took apart and another put together."""
    vector = Value(ArrayType(ir.INT64, (length,), (1,)))
    return 0 if length == 1 else ir.element_offset(vector, [index])
