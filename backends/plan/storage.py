"""Decides which arrays are stored, and which are expressions inside the loops that use them.

A stored array is only a candidate for memory: if all its users end up in one kernel, it lives in
registers or scratch. So the question here is whether an element would be computed too often.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import attrs

from framefuse.backends.plan import indexing
from framefuse.backends.plan.indexing import Axes, Position, Read
from framefuse.backends.plan.memory import NEVER, Memory, is_array
from framefuse.backends.plan.target import Target
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Node, Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.runtime.logs import log

# What an op costs, in additions. Any other costs one.
_COSTS = {
    **dict.fromkeys(["cast", "view", "reshape", "iota", "pack", "real", "imag"], 0),
    **dict.fromkeys(["divide", "reciprocal", "gather", "concatenate"], 4),
    "sqrt": 6,
    **dict.fromkeys(["floor_divide", "remainder", "fmod", "hypot"], 16),
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos"], 32),
    **dict.fromkeys(["tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"], 48),
    **dict.fromkeys(["arcsinh", "arccosh", "arctanh", "erf", "erfc", "cbrt", "power"], 64),
    **dict.fromkeys(["logaddexp", "logaddexp2", "lgamma", "gcd", "lcm"], 96),
}
_COMPLEX_COSTS = {"multiply": 6, "square": 5, "absolute": 16, "divide": 24, "reciprocal": 24}
_BORROWED_COST = 400
_CACHE_BYTES = 1 << 21  # a larger array costs twice as much to store
_EXPANSION = 16  # one this many times larger than its sources costs eight times as much
_MAX_DEPTH = 48  # of an expression, in primitives; lowering recurses
_MAX_DEMANDS = 64
_MAX_PIECES = 8  # of a concatenation that is an expression
_IN_ORDER = (ops.SCAN, ops.SCATTER, ops.COMPRESS, ops.PLACE)


@attrs.frozen
class _Expression:
    """What is known of an array before it is known how it is used."""

    cost: int = 0  # of one element, beyond one load
    footprint: int = 0  # the elements of the largest array that it reads
    expiry: int = NEVER  # the first write to memory that it reads
    temporaries: frozenset[Value] = frozenset()  # the large ones that it keeps alive
    depth: int = 0


@attrs.frozen(eq=False)
class _Nest:
    """The loops of a node that is not an expression. Those with one `key` will likely be fused."""

    node: Node
    points: int
    key: Hashable


class Storage:
    """real: the arrays and views that exist at run time, unless fusion removes them.

    opaque: the views that kernels use as they are, rather than look through.
    """

    def __init__(self, memory: Memory, axes: Axes, target: Target) -> None:
        self.real: set[Value] = set()
        self.opaque: set[Value] = set()
        self._memory, self._axes, self._target = memory, axes, target
        self._uses = Counter(value for operands in memory.operands.values() for value in operands)
        self._expressions: dict[Value, _Expression] = {}
        self._stages: dict[Value, int] = {}  # how many reductions in a row lead to each
        self._demands: dict[Value, dict[tuple[_Nest, Position], None]] = defaultdict(dict)
        self._unknown_indices: dict[Read, Symbol] = {}
        nodes = list(memory.position)
        self._allocations = [memory.position[node] for node in nodes if makes_large_array(node)]
        for node in nodes:
            self._describe(node)
        for node in reversed(nodes):
            self._decide(node)

    def is_expression(self, value: Value) -> bool:
        """Whether its users compute its elements, or look through it if it is a view."""
        node = self._memory.producer.get(value)
        if node is not None and node.op.kind is ops.Kind.VIEW:
            return value not in self.opaque
        return value in self._expressions and value not in self.real

    def _can_be_expression(self, node: Node) -> bool:
        if len(node.results) != 1 or not is_array(node.result) or node.op is ops.REINTERPRET:
            return False
        if node.op.kind is ops.Kind.VIEW:
            return True
        if self._memory.escapes(node.result) or self._memory.clobbers(node.result):
            return False
        if node.op is ops.CONCATENATE:
            return len(node.args) <= _MAX_PIECES
        if node.op is ops.PACK:
            return bool(node.args)
        simple = node.op.kind is ops.Kind.ELEMENTWISE or node.op in (ops.IOTA, ops.GATHER)
        return simple or indexing.is_unrolled(node, self._target)

    def _describe(self, node: Node) -> None:
        memory, operands = self._memory, self._memory.operands[node]
        stage = max((self._stages.get(operand, 0) for operand in operands), default=0)
        if not self._can_be_expression(node):
            is_reduction = node.op in (ops.REDUCE, ops.ARG_REDUCE)
            self._stages.update(dict.fromkeys((*node.results, *node.writes), stage + is_reduction))
            return
        self._stages[node.result] = stage
        position, count = memory.position[node], _count(node.result)
        arrays = list(filter(is_array, operands))
        cost = footprint = depth = 0
        expiry, temporaries = NEVER, frozenset[Value]()
        for array in arrays:
            known = self._expressions.get(array) or self._stored(array)
            temporaries |= known.temporaries
            footprint, depth = max(footprint, known.footprint), max(depth, known.depth)
            is_shared = self._uses[array] > 1 and known.cost > self._target.store_cost
            if not is_shared and _count(array) * 2 > count:
                cost += known.cost
            if known.expiry > position:
                expiry = min(expiry, known.expiry)
            if node.op.kind is not ops.Kind.VIEW:
                expiry = min(expiry, memory.next_write(array, position))
        cost += _cost_of_node(node) + max(len(arrays) - 1, 0)
        if node.op is ops.REDUCE:
            cost *= sizes.estimate(indexing.reduced_count(node))
        if depth < _MAX_DEPTH or node.op.kind is ops.Kind.VIEW:
            described = _Expression(cost, footprint, expiry, temporaries, depth + 1)
            self._expressions[node.result] = described

    def _stored(self, array: Value) -> _Expression:
        is_temporary = array in self._memory.producer and is_large(array)
        return _Expression(footprint=_count(array), temporaries=frozenset([array] * is_temporary))

    def _decide(self, node: Node) -> None:
        operands = self._memory.operands[node]
        if node.op.kind is ops.Kind.VIEW:
            self._decide_view(node)
        elif node.op.kind in (ops.Kind.CONTROL, ops.Kind.CALL) or node.op is ops.MATMUL:
            self.real.update(operands)
        elif node.results and node.result in self._expressions and not self._must_store(node):
            for nest, position in self._demands.pop(node.result, ()):
                self._demand(indexing.reads(node, position, self._locator(nest)), nest)
        elif any(map(is_array, (*operands, *node.results))):
            self.real.update(node.results)
            self._demand_for_nest(node)

    def _decide_view(self, node: Node) -> None:
        view, demands = node.result, self._demands.pop(node.result, {})
        if node.op is ops.REINTERPRET or (
            node.op is ops.RESHAPE and not all(indexing.splits_evenly(node, p) for _, p in demands)
        ):
            self.opaque.add(view)
            self.real.add(view)
        else:
            for nest, position in demands:
                self._demand([indexing.through_view(node, position)], nest)
        if view in self.real:
            self.real.add(node.args[0])

    def _must_store(self, node: Node) -> bool:
        if node.result in self.real:
            return True
        reason = self._reason_to_store(node)
        if reason is not None:
            log("fusion", "%s: the result of %s is kept, as %s", node.location, node.op, reason)
        return reason is not None

    def _reason_to_store(self, node: Node) -> str | None:
        memory, value = self._memory, node.result
        expression, demands = self._expressions[value], self._demands[value]
        born, nests = memory.position[node], {nest for nest, _ in demands}
        if any(memory.reach(nest.node, born) > expression.expiry for nest in nests):
            return "what it reads is overwritten before it is used"
        is_free = not expression.cost and not expression.footprint
        if not is_free and any(memory.enters_loop(nest.node, born) for nest in nests):
            return "it is used inside a loop"
        if len(expression.temporaries) > 1 and self._is_held(node, nests):
            return "it would keep several large arrays in memory"
        if node.op is ops.PACK:
            is_fixed = all(isinstance(i, int) for _, position in demands for i in position)
            return None if is_fixed else "its elements are picked at run time"
        if len(demands) > _MAX_DEMANDS:
            return "it is read in many places"
        limit, count = self._target.store_cost, max(_count(value), 1)
        if expression.cost > 2 * limit and any(nest.node.op in _IN_ORDER for nest in nests):
            return "a sequential loop would compute it slowly"
        likely = {(nest.key, position): nest.points for nest, position in demands}
        repeats = sum(likely.values()) / count - 1
        if repeats <= 0:
            is_shared = len(demands) > len(likely) and expression.cost > limit
            return "several loops share it" if is_shared else None
        if is_large(value):
            limit *= 8 if count > _EXPANSION * expression.footprint else 2
        if repeats * expression.cost > limit:
            return f"each element would be computed {repeats + 1:.3g} times"
        return None

    def _is_held(self, node: Node, nests: set[_Nest]) -> bool:
        """Whether a library makes another large array before the last of these runs."""
        following = bisect.bisect(self._allocations, self._memory.position[node])
        last = max((self._memory.position[nest.node] for nest in nests), default=0)
        return following < len(self._allocations) and self._allocations[following] < last

    def _demand_for_nest(self, node: Node) -> None:
        """Note what a node with loops of its own reads, and where it writes."""
        is_unrolled = indexing.is_unrolled(node, self._target)
        if is_unrolled:
            result = node.result
            loops, point = self._axes.for_array(result.type) if is_array(result) else ((), ())
        else:
            loops, point = self._axes.for_node(node)
        stage = max((self._stages.get(v, 0) for v in self._memory.operands[node]), default=0)
        key = loops, stage, None if is_unrolled else node.kwargs.get("axes")
        nest = _Nest(node, sizes.estimate(sizes.product(loop.extent for loop in loops)), key)
        locate = self._locator(nest)
        if node.op in (ops.LOAD, ops.STORE):
            self._demand([(node.args[0], node.kwargs["index"])], nest)
        elif node.op is ops.SCATTER:
            target, source, *indices = node.args
            self._demand([indexing.indexed(target, indices, point, locate)], nest)
            self._demand([indexing.broadcast(source, point)], nest)
        elif node.op in (ops.COMPRESS, ops.PLACE):
            rank = node.args[1].type.ndim
            self._demand([(node.args[0], point), (node.args[1], point[:rank])], nest)
            for source in node.args[2:]:
                self._demand([indexing.broadcast(source, (Symbol(), *point[rank:]))], nest)
        elif node.op is ops.CONCATENATE:
            for piece in node.args:
                own_nest = _Nest(node, _count(piece), object())
                self._demand([(piece, self._axes.for_array(piece.type)[1])], own_nest)
        elif is_unrolled or node.op is ops.GATHER:
            self._demand(indexing.reads(node, point, locate), nest)
        else:
            operands = self._memory.operands[node]
            self._demand((indexing.broadcast(operand, point) for operand in operands), nest)

    def _demand(self, reads: Iterable[Read], nest: _Nest) -> None:
        for operand, position in reads:
            if is_array(operand):
                self._demands[operand][nest, position] = None

    def _locator(self, nest: _Nest) -> indexing.Locate:
        def locate(read: Read, extent: Size) -> Size:
            self._demand([read], nest)
            return self._unknown_indices.setdefault(read, Symbol())

        return locate


def is_large(array: Value) -> bool:
    return _count(array) * array.type.dtype.itemsize > _CACHE_BYTES


def makes_large_array(node: Node) -> bool:
    """Work is not put off past such a node, or more would be in memory at once than in NumPy."""
    arrays = filter(is_array, node.results)
    return node.op in (ops.CALL, ops.MATMUL) and any(map(is_large, arrays))


def cost_of(op: ops.Op) -> int:
    return _BORROWED_COST if op.borrowed else _COSTS.get(op.name, 1)


def _cost_of_node(node: Node) -> int:
    cost = cost_of(node.op)
    if not any(is_array(operand) and operand.type.dtype.kind == "c" for operand in node.args):
        return cost
    return _COMPLEX_COSTS.get(node.op.name, 2 * cost)


def _count(array: Value) -> int:
    return sizes.estimate(array.type.size)
