"""Finds written-out attention: a product, calls on its elements, a softmax and a product."""

from __future__ import annotations

import functools
import operator
import string
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.indexing import Position
from framefuse.backends.torch.attention.elements import MAXIMA, Elements
from framefuse.backends.torch.attention.problem import Operand, Problem
from framefuse.backends.torch.groups import Group, expansion_of, is_tensor, needs_gradient
from framefuse.backends.triton.attention.blocks import itemsize_of, widest_head
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.backends.triton.attention.pattern import logits_of
from framefuse.backends.triton.attention.template import Template, axis_of, sum_of_products
from framefuse.backends.triton.products import SMALLEST_BLOCK
from framefuse.graph import ops, sizes
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import uses
from framefuse.graph.types import ArrayType

_MATMULS = (
    operator.matmul,
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("matmul", "bmm", "mm")),
)
_MOST_CALLS = 48  # between the two products, and again for what those use


class Product(NamedTuple):
    """Two factors, and a letter for each of their axes and of the result's, as `einsum` has."""

    factors: tuple[Value, Value]
    letters: tuple[str, str]
    result: str


def product_of(node: Node) -> Product | None:
    if node.call is None or node.kwargs or len(node.results) != 1:
        return None
    *equation, a, b = (None, None, *node.args)[-max(len(node.args), 2) :]
    if not all(isinstance(x, Value) and is_tensor(x) and x.type.ndim > 1 for x in (a, b)):
        return None
    if not is_tensor(node.result) or node.result.type.dtype.kind != "f":
        return None
    if any(node.call.target is each for each in _MATMULS):
        batch = string.ascii_uppercase[: node.result.type.ndim - 2]
        own = (batch[len(batch) + 2 - x.type.ndim :] + end for x, end in ((a, "ij"), (b, "jk")))
        return Product((a, b), tuple(own), f"{batch}ik")  # type: ignore[arg-type]
    if node.call.target is not torch.einsum or [*map(type, equation)] != [str]:
        return None
    given, arrow, result = equation[0].replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation[0])

    def spelled(letters: str, value: Value) -> str:
        return letters.replace("...", spare[: max(value.type.ndim + 3 - len(letters), 0)][::-1])

    left, right, result = map(spelled, (*given.split(","), result), (a, b, node.result))
    is_plain = all(len(set(letters)) == len(letters) for letters in (left, right))
    return Product((a, b), (left, right), result) if arrow and is_plain else None


class Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.users: dict[Value, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            for value in uses(node):
                self.users[value].add(node)

    @functools.cached_property
    def _aliases(self) -> tuple[Aliases, set[Value]]:
        return Aliases(self._graph), {value for node in self._graph.nodes for value in node.writes}

    def is_changed(self, value: Value, before: Sequence[Node] = ()) -> bool:
        """Whether the graph may write to it, other than in the nodes `before`."""
        aliases, written = self._aliases
        if before:
            later = set(self._graph.nodes).difference(before)
            written = {each for node in later for each in node.writes}
        return is_tensor(value) and any(aliases.may_alias(value, each) for each in written)

    def chain(self, region: Region, first: Node) -> list[Node] | None:
        """The calls from one product up to another, if they reduce what passes between the two."""
        chain, varying = [first], set(first.results)
        start = region.nodes.index(first)
        for position, node in enumerate(region.nodes[start + 1 :], start + 1):
            if varying.isdisjoint(node.operands()):
                continue
            chain.append(node)
            if product_of(node):
                between = region.nodes[start:position]
                break
            is_transparent = expansion_of(node) or (node.call and node.call.target in MAXIMA)
            if not is_transparent or len(chain) > _MOST_CALLS:
                return None
            varying.update(node.results)
        else:
            return None
        if not any(part.op.name == "exp" for node in chain for part in expansion_of(node)):
            return None
        if not all(self.users[value] <= set(chain) for value in varying) or not varying.isdisjoint(
            chain[-1].on_error.operands() if chain[-1].on_error else ()
        ):
            raise NoMatch("other code uses the scores or the weights")
        if any(node.call is None or node.call.effect or node.writes for node in between):
            raise NoMatch("something in between may change its operands")
        return chain

    def with_masks(self, region: Region, chain: list[Node]) -> list[Node]:
        """The chain, and those calls that its middle uses and a kernel can as well make itself."""
        members = set(chain)
        wanted = {value for node in chain[1:-1] for value in node.operands()}
        earlier = region.nodes[: region.nodes.index(chain[-1])]
        for node in reversed(earlier):
            is_wanted = node not in members and not wanted.isdisjoint(node.results)
            if is_wanted and len(members) < len(chain) + _MOST_CALLS and self._is_pointwise(node):
                members.add(node)
                wanted.update(node.operands())
        return [node for node in region.nodes if node in members]

    def _is_pointwise(self, node: Node) -> bool:
        parts, values = expansion_of(node), (*node.operands(), *node.results)
        is_simple = all(
            part.op.kind is ops.Kind.ELEMENTWISE or part.op in (ops.VIEW, ops.IOTA, ops.SIZE)
            for part in parts
        )
        if not (parts and is_simple and all(map(is_tensor, node.results))):
            return False
        return not any(needs_gradient(value) or self.is_changed(value) for value in values)


def written_problem(group: Group, first: Node, library: str) -> Problem:
    """The last of the group's calls is the second product."""
    last = group.nodes[-1]
    scoring, mixing = product_of(first), product_of(last)
    assert scoring is not None and mixing is not None
    made = {value for node in group.nodes for value in node.results}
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
    result = Operand(last.result, tuple(map(axes.__getitem__, mixing.result)))

    elements = Elements([node for node in group.nodes if node not in (first, last)], library, keys)
    scorer = _Scorer(elements, scoring, first.result, [axes[letter] for letter in named])
    elements.given[first.result] = scorer
    softmax = elements.at(weights, tuple(axes[letter].index for letter in named))
    logits = logits_of(softmax, keys)
    scores, (query, key), depth = scorer.found()
    others = {axis for x in (key, values) for axis, n in zip(x.axes, x.value.type.shape) if n != 1}
    free = [axis for axis in query.axes if axis not in others]
    if keys in query.axes or keys not in key.axes or not free or columns not in result.axes:
        raise NoMatch("the products are not those of attention")
    rows = max(reversed(free), key=lambda axis: sizes.estimate(axis.extent))
    batch = tuple(axes[letter] for letter in named if axes[letter] not in (rows, keys))

    operands = query, key, values
    _check_shapes((*operands, result), (rows, keys, depth, columns))
    if (element := result.value.type.element) is not first.result.type.element:
        raise NoMatch("the products are of different dtypes")
    loads = [elements.load(each.value, each.position, element) for each in operands]
    if any(isinstance(t, ir.Total) and t is not scores for t in ir.walk_terms([logits])):
        raise NoMatch("the logits do not come from the scores alone")
    if min(sizes.estimate(axis.extent) for axis in (rows, keys)) < SMALLEST_BLOCK:
        raise NoMatch("there are too few queries or keys to gain by it")
    if max(sizes.estimate(x.extent) for x in (depth, columns)) > widest_head(itemsize_of(loads[0])):
        raise NoMatch("the heads are so wide that torch's products are faster")
    template = Template(
        elements.terms,
        batch,
        *(rows, keys, depth, columns),
        *loads,
        scores=scores,
        logits=elements.terms.cast(logits, scores.dtype),
        is_safe=False,
        sees_biases=True,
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
        return self._places[position][0]

    def _place(self, position: Position) -> tuple[ir.Total, list[Operand], ir.Axis]:
        product, elements = self._product, self._elements
        known = {axis.index: axis for axis in self._axes} | {0: axis_of(1)}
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
        loads = (
            elements.load(each.value, each.position, self._scores.type.element) for each in operands
        )
        return sum_of_products(elements.terms, *loads, depth), operands, depth  # type: ignore[call-arg]


def _rejoined(index: sizes.Size, length: sizes.Size) -> sizes.Size:
    """An index that one reshape took apart and another put together."""
    vector = Value(ArrayType(ir.INT64, (length,), (1,)))
    return 0 if length == 1 else ir.element_offset(vector, [index])
