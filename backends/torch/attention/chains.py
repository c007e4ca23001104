"""Finds the calls of written-out attention: a product, calls on its elements, and a product."""

from __future__ import annotations

import functools
import operator
import string
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from framefuse.backends.torch.attention import is_exponential
from framefuse.backends.torch.attention.elements import KNOWN_CALLS
from framefuse.backends.torch.groups import expansion_of, is_tensor, needs_gradient
from framefuse.backends.triton.attention.inlining import NoMatch
from framefuse.graph import ops
from framefuse.graph.aliases import Aliases
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.liveness import uses

_MATMULS = (
    operator.matmul,
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("matmul", "bmm", "mm")),
)
_ADDING = (torch.baddbmm, torch.addmm, torch.Tensor.baddbmm, torch.Tensor.addmm)
_MOST_CALLS = 48  # between the two products, and again for what those use


class Product(NamedTuple):
    """Two factors, and a letter for each of their axes and of the result's, as `einsum` has.

    added: the `input`, `beta` and `alpha` of `baddbmm`.
    """

    factors: tuple[Value, Value]
    letters: tuple[str, ...]
    result: str
    added: tuple[Any, ...] = ()


def product_of(node: Node) -> Product | None:
    if node.call is None or len(node.results) != 1 or not is_tensor(node.result):
        return None
    target, args, options, kind = node.call.target, node.args, node.kwargs, node.result.type
    added: tuple[Any, ...] = ()
    equation = None
    if _is_among(target, _ADDING) and len(args) == 3 and options.keys() <= {"alpha", "beta"}:
        added, args = (args[0], options.get("beta", 1), options.get("alpha", 1)), args[1:]
    elif options:
        return None
    elif target is torch.einsum and type(args[0]) is str:
        equation, args = args[0], args[1] if type(args[1]) in (list, tuple) else args[1:]
    elif target is torch.nn.functional.linear:
        equation = "...j,kj->...k"
    elif not _is_among(target, _MATMULS):
        return None
    are_matrices = [isinstance(x, Value) and is_tensor(x) and x.type.ndim > 1 for x in args]
    if are_matrices != [True, True] or kind.dtype.kind != "f":
        return None
    given, arrow, result = (equation or "...ij,...jk->...ik").replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in given)

    def spelled(letters: str, value: Value) -> str:
        return letters.replace("...", spare[: max(value.type.ndim + 3 - len(letters), 0)][::-1])

    *letters, result = map(spelled, (*given.split(","), result), (*args, node.result))
    is_plain = all(len(set(each)) == len(each) for each in letters)
    return Product((args[0], args[1]), (*letters,), result, added) if arrow and is_plain else None


def outcomes(node: Node) -> tuple[Value, ...]:
    return node.results or node.writes


def _is_among(target: Any, known: Sequence[Any]) -> bool:
    return any(target is each for each in known)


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
        """The calls from one product up to another, with an exponential between the two.

        It goes on, as to a late division, until nothing else uses what its calls pass on.
        """
        chain, varying, is_mixed = [first], set(first.results), False
        start = region.nodes.index(first)
        for node in region.nodes[start + 1 :]:
            if varying.isdisjoint(node.operands()):
                continue
            if product_of(node) and not is_mixed:
                if not any(map(is_exponential, chain)):
                    return None
                is_mixed = True
            elif not _is_transparent(node, varying) or len(chain) > _MOST_CALLS:
                break
            chain.append(node)
            varying.update(node.results)
            hidden = varying.difference(outcomes(node))
            if is_mixed and all(self.users[value] <= set(chain) for value in hidden):
                if node.on_error and not varying.isdisjoint(node.on_error.operands()):
                    break
                self._check_order(chain, region.nodes[start : region.nodes.index(node)])
                return chain
        if is_mixed:
            raise NoMatch("other code uses the scores or the weights")
        return None

    def _check_order(self, chain: list[Node], between: list[Node]) -> None:
        """The chain's calls can all wait for the last, if nothing changes what they read."""
        read: list[Value] = []
        for node in between:
            written = () if node in chain else node.writes
            is_changed = any(self._aliases[0].may_alias(a, b) for a in written for b in read)
            if node.call is None or node.call.effect or is_changed:
                raise NoMatch("something in between may change its operands")
            read += filter(is_tensor, node.operands() if node in chain else ())

    def with_masks(self, region: Region, chain: list[Node]) -> list[Node]:
        """The chain, and those calls that it uses and a kernel can as well make itself."""
        members = set(chain)
        wanted = {value for node in chain for value in node.operands()}
        products = [*filter(None, map(product_of, chain))]
        wanted -= {value for product in products for value in product.factors}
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


def _is_transparent(node: Node, varying: set[Value]) -> bool:
    if node.call is None or node.call.effect:
        return False
    is_known = _is_among(node.call.target, KNOWN_CALLS)
    if node.writes:
        return is_known and node.writes == node.args[:1] and node.writes[0] in varying
    return is_known or bool(expansion_of(node))
