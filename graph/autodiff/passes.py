"""The two ways in: for requests in a traced graph, and for a list of primitives."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from framefuse.graph import ops
from framefuse.graph.autodiff import rules, widening
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.preparation import emitter_for, prepare, sharing_in
from framefuse.graph.autodiff.program import Program, symbols_bound_by, walk
from framefuse.graph.autodiff.reverse import Reversal
from framefuse.graph.autodiff.steps import Refusal, handler_like, wrap_primitives
from framefuse.graph.autodiff.sweep import NameOf
from framefuse.graph.autodiff.terms import Term, Zeros
from framefuse.graph.ir import Graph, Node, Region, Value, leaves
from framefuse.graph.sizes import Expr, Symbol, symbols
from framefuse.graph.types import ArrayType

Route = list[tuple[Region, int]]  # a node's place and those of the nodes around it, outermost first


@attrs.frozen
class Request:
    """Stands in a graph, as the target of a call, for a gradient that is still to be taken.

    The call's arguments are a real scalar and the inputs that it was computed from, and its results
    are the gradient by each of those. They are values of their own, defined in this order.
    is_nested: it lies within what another request covers.
    """

    is_nested: bool = False

    def __call__(self, *args: object) -> None:
        raise AssertionError("a request is never run")


def differentiate(graph: Graph, name_of: NameOf, refuse: Refusal) -> None:
    """Put backward code in place of each request. `refuse` makes errors at run time."""
    origins: dict[Node, Node] = {}
    requests = [n for n in graph.body.walk() if n.call and isinstance(n.call.target, Request)]
    for request in requests:
        _inline(graph, request, origins, name_of)
        _fulfil(graph, request, name_of)
    wrap_primitives(graph.body, origins, refuse, {})


def backward(
    primitives: Sequence[Node],
    inputs: Sequence[Value],
    cotangents: Mapping[Value, Value],
    constants: Collection[Value] = (),
) -> tuple[list[Node], list[Value | None]]:
    """Primitives that compute the adjoint of each input, or None for zero, from the operands of
    the given ones and a cotangent for each of their outputs."""
    end = Node(ops.EXIT, tuple(cotangents))
    program = Program([*primitives, end], inputs, set())
    sweep = prepare(program, list(cotangents), constants, lambda target: None, Zeros.PLAIN)
    for output, cotangent in cotangents.items():
        sweep.adjoints.add(output, Term(sweep.xp, cotangent))
    Reversal(sweep).run(program.nodes)
    found = [sweep.adjoints.finish(value) for value in inputs]
    gradients = [None if g is None else g.copy().operand for g in found]
    region = Region(nodes=[*program.nodes])
    sweep.recorder.insert_into(region)
    return _needed([*region.nodes[:-1], *sweep.xp.nodes], filter(None, gradients)), gradients


def _needed(primitives: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that lead to the outputs. Every write is taken to."""
    used: set[object] = set(outputs)
    kept = []
    for node in reversed(primitives):
        binds = symbols_bound_by(node.results) if node.op in (ops.COMPRESS, ops.CAST) else ()
        if node.writes or not used.isdisjoint([*node.results, *binds]):
            kept.append(node)
            sizes = [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Expr)]
            used.update(node.operands(), *map(symbols, sizes))
    return kept[::-1]


def _route(region: Region, goal: Node) -> Route:
    for index, node in enumerate(region.nodes):
        if node is goal:
            return [(region, index)]
        if node.region is not None and (inner := _route(node.region, goal)):
            return [(region, index), *inner]
    return []


def _stretches(graph: Graph, request: Node) -> tuple[list[tuple[Region, int, int]], set[Symbol]]:
    """The runs of nodes from the start of a request to it, and the symbols bound before."""
    start = next(node for node in graph.body.walk() if request.args[-1] in node.results)
    bound: set[Symbol] = set()
    stretches: list[tuple[Region, int, int]] = []
    for region, end in _route(graph.body, request):
        before = region.nodes[:end]
        first = 0 if stretches else before.index(start) + 1 if start in before else end
        if not stretches:
            bound.update(symbols_bound_by(region.params))
            bound.update(
                symbols_bound_by(value for node in before[:first] for value in node.results)
            )
        if stretches or start in before:
            stretches.append((region, first, end))
    if not stretches or any(region.nodes[end].op is ops.LOOP for region, _, end in stretches):
        why = "its branches end in states that cannot be merged"
        raise NotDifferentiable(why, request.location, "return one type from every branch")
    return stretches, bound


def _inline(graph: Graph, request: Node, origins: dict[Node, Node], name_of: NameOf) -> None:
    """Put their primitives in place of the calls that a request covers."""

    def flattened(nodes: Sequence[Node]) -> list[Node]:
        found: list[Node] = []
        for node in nodes:
            if node.region is not None:
                node.region.nodes = flattened(node.region.nodes)
            if _is_inlined(node, name_of):
                found += node.call.expansion  # type: ignore[union-attr,arg-type]
                origins.update(dict.fromkeys(node.call.expansion, node))  # type: ignore[union-attr,arg-type]
            else:
                found.append(node)
        return found

    for region, first, end in _stretches(graph, request)[0]:
        region.nodes[first:end] = flattened(region.nodes[first:end])


def _is_inlined(node: Node, name_of: NameOf) -> bool:
    """A call on integers alone stays whole if it may fail, since replay can then go on with it."""
    call = node.call
    if call is None or call.expansion is None or rules.is_kept_whole(node, name_of):
        return False
    kinds = [value.type for value in (*node.results, *call.writes)]
    if any(kind.dtype.kind in "fc" for kind in kinds):
        return True
    is_indexing = all(p.op in (ops.CHECK, ops.LOAD, ops.VIEW, ops.GATHER) for p in call.expansion)
    return is_indexing or (not call.can_fail and any(isinstance(k, ArrayType) for k in kinds))


def _program(graph: Graph, request: Node) -> Program:
    stretches, bound = _stretches(graph, request)
    nodes = [node for region, first, end in stretches for node in region.nodes[first:end]]
    return Program([*nodes, request], request.args[1:], bound)


def _widen_loops(graph: Graph, request: Node, name_of: NameOf) -> Program:
    """From the innermost outwards. Returns the code that the request then covers."""
    tried: set[Node] = set()
    while True:
        program = _program(graph, request)
        loops = [n for n in program.position if n not in tried and widening.is_candidate(n)]
        if not loops:
            return program
        tried.update(loops)
        sharing, xp = sharing_in(program, name_of), emitter_for(program, Zeros.PLAIN)
        for loop in loops:
            if (nodes := widening.widened(loop, program, sharing, xp)) is not None:
                region, place = _route(graph.body, loop)[-1]
                region.nodes[place : place + 1] = nodes


def _fulfil(graph: Graph, request: Node, name_of: NameOf) -> None:
    program = _widen_loops(graph, request, name_of)
    stretches, _ = _stretches(graph, request)
    output, *inputs = request.args
    outputs = [output] if isinstance(output, Value) else []
    zeros = Zeros.SMOOTH if request.call.target.is_nested else Zeros.ABSORBING  # type: ignore[union-attr]
    sweep = prepare(program, outputs, (), name_of, zeros)
    xp = sweep.xp
    xp.location = request.location
    for value in outputs:
        sweep.adjoints.add(value, Term(xp, 1.0).to(value.type.dtype))
    Reversal(sweep).run(program.nodes)
    for value, result in zip(inputs, request.results, strict=True):
        g = sweep.adjoints.finish(value) or xp.zero(value.type.dtype)
        operand = g.operand if isinstance(result.type, ArrayType) else xp.convert(g, result.type)
        xp.nodes.append(Node(ops.CAST, (operand,), {}, (result,), location=xp.location))
    for node in walk(xp.nodes):
        if node.call is not None and node.call.can_fail:
            node.on_error = handler_like(request)
    sweep.recorder.inserted[request] += xp.nodes
    sweep.recorder.insert_into(stretches[0][0])
    stretches[-1][0].nodes.remove(request)
