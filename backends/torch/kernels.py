"""Primitives on tensors, as a graph of plain arrays that a backend compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from framefuse.backends.torch import halves
from framefuse.backends.torch.cpu.threads import on_team
from framefuse.backends.torch.groups import packed
from framefuse.backends.triton.compiler import expect_sources
from framefuse.graph import ops
from framefuse.graph.builder import Builder, can_fail
from framefuse.graph.ir import Call, Graph, Node, Region, Value, map_leaves
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import INT, ArrayType


class Declined(Exception):
    """A check has failed, or an operand does not suit the kernel. Nothing has been written."""


def _decline(*operands: Any) -> None:
    raise Declined


@attrs.frozen(eq=False)
class Computation:
    """outputs: each value to keep, with the type of the tensor that it is kept in."""

    device: str
    symbols: Sequence[Symbol]
    inputs: Sequence[Value]
    primitives: Sequence[Node]
    outputs: Sequence[tuple[Value, Any]]
    overlapping: frozenset[Value] = frozenset()


class Batch:
    """Computations whose kernels are wanted at about the same time.

    Those for a GPU are all compiled when the first is asked for, in processes side by side.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._waiting: dict[Computation, str] = {}
        self._kernels: dict[Computation, Callable[..., Any]] = {}

    def expect(self, work: Computation, name: str) -> None:
        if work.device == "cuda":
            self._waiting[work] = name
            expect_sources(len(self._waiting))

    def compile(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if waiting:
            from framefuse.backends.triton.backend import compile_graphs  # slow to import

            graphs = [_Translation(work, "torch").graph(name) for work, name in waiting.items()]
            self._kernels.update(zip(waiting, compile_graphs(graphs, **self._settings)))

    def kernel(self, work: Computation, name: str) -> Callable[..., Any]:
        """A function of the symbols, inputs and tensors to fill. It may raise `Declined`."""
        if work.device == "cpu":
            from framefuse.backends.c import compile_graph  # slow to import

            graph = _Translation(work, "numpy").graph(name)
            return on_team(compile_graph(graph, (), **self._settings))
        if work not in self._kernels:
            self.expect(work, name)
            self.compile()
        return self._kernels[work]

    def promise(self, work: Computation, name: str) -> Callable[..., Any]:
        """As `kernel`, for use once `compile` has been called."""
        if work.device == "cpu":
            return self.kernel(work, name)
        self.expect(work, name)
        kernels = self._kernels
        return lambda *arguments: kernels[work](*arguments)


class _Translation:
    def __init__(self, work: Computation, library: str) -> None:
        self._work, self._library = work, library
        self._builder = Builder()
        self._values: dict[Value, Value] = {}

    def graph(self, name: str) -> Graph:
        work, builder = self._work, self._builder
        given = [self._input(value) for value in work.inputs]
        targets = [Value(self._stored(kind)) for _, kind in work.outputs]
        for node in work.primitives:
            self._primitive(node)
        for (value, kind), target in zip(work.outputs, targets, strict=True):
            result = self._values[value]
            if halves.is_half(kind):
                result = halves.narrow(builder, result, kind.element)
            builder.emit(ops.ASSIGN, target, result)
        params = (*(Value(INT, symbol) for symbol in work.symbols), *given, *targets)
        call = Call(
            _decline,
            expansion=builder.nodes,
            writes=tuple(filter(self._is_written, params)),
            can_fail=any(map(can_fail, builder.nodes)),
        )
        location = work.primitives[-1].location if work.primitives else None
        nodes = [
            Node(ops.CALL, params, call=call, location=location),
            Node(ops.EXIT, (), {"index": 0}),
        ]
        shared = (param for value, param in zip(work.inputs, given) if value in work.overlapping)
        return Graph(Region(params, nodes), name, frozenset(shared))

    @functools.cached_property
    def _written(self) -> set[Value]:
        changed = {value for node in self._builder.nodes for value in node.writes}
        for node in reversed(self._builder.nodes):
            if changed.intersection(node.results):
                changed.update(node.aliases)
        return changed

    def _is_written(self, value: Value) -> bool:
        return value in self._written

    def _plain(self, kind: Any) -> Any:
        if not isinstance(kind, ArrayType):
            return kind
        return ArrayType(kind.dtype, kind.shape, kind.strides, self._library, self._work.device)

    def _stored(self, kind: Any) -> Any:
        plain = self._plain(kind)
        return (
            attrs.evolve(plain, dtype=halves.stored_dtype(kind)) if halves.is_half(kind) else plain
        )

    def _input(self, value: Value) -> Value:
        kind = value.type
        param = self._values[value] = Value(self._stored(kind), value.size)
        if halves.is_half(kind):
            wide = packed(self._plain(kind))
            self._values[value] = halves.widen(self._builder, param, kind.element, wide)
        return param

    def _primitive(self, node: Node) -> None:
        builder, values = self._builder, self._values
        builder.location = node.location
        args, kwargs = map_leaves(
            lambda leaf: values[leaf] if isinstance(leaf, Value) else leaf, (node.args, node.kwargs)
        )
        if node.op is ops.HELD:
            values[node.result] = args[0]
            return
        if node.op is halves.ROUNDED:
            bits = halves.narrow(builder, args[0], kwargs["element"])
            kind = self._plain(node.result.type)
            values[node.result] = halves.widen(builder, bits, kwargs["element"], kind)
            return
        results = tuple(Value(self._plain(value.type), value.size) for value in node.results)
        values.update(zip(node.results, results, strict=True))
        builder.nodes.append(attrs.evolve(node, args=args, kwargs=kwargs, results=results))


def with_rounding(primitives: Sequence[Node]) -> list[Node]:
    """The same, with each new tensor of half precision rounded."""
    nodes = []
    for node in primitives:
        if len(node.results) != 1 or node.aliases or not halves.is_half(kind := node.result.type):
            nodes.append(node)
            continue
        exact = Value(ArrayType(kind.dtype, kind.shape, kind.strides, kind.library, kind.device))
        options = {"element": kind.element}
        nodes.append(attrs.evolve(node, results=(exact,)))
        nodes.append(Node(halves.ROUNDED, (exact,), options, node.results, location=node.location))
    return nodes
