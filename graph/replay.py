"""Runs a graph by making the user's own calls, from its start or from any node.

The graph becomes the source of one Python function. Python has no labelled jumps, so a jump sets
the variable `jump`, and code is skipped until the block or loop that it names clears it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

from framefuse.graph import ops
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.liveness import Liveness
from framefuse.graph.tracebacks import point_at_user_code
from framefuse.graph.types import ScalarType

Replay = Callable[..., tuple[Any, ...]]

_INFIX = "add + sub - mul * truediv / floordiv // mod % pow ** matmul @ and_ & or_ | xor ^"
_INFIX += " lshift << rshift >> lt < le <= eq == ne != gt > ge >="
# The interpreter runs these several times faster than it calls the functions.
_SYNTAX: dict[Any, str] = {
    **{
        getattr(operator, name): f"{{}} {sign} {{}}"
        for name, sign in zip(_INFIX.split()[::2], _INFIX.split()[1::2], strict=True)
    },
    operator.neg: "-{}",
    operator.not_: "not {}",
    operator.getitem: "{}[{}]",
    operator.setitem: "{}[{}] = {}",
}


def replay_function(graph: Graph) -> Replay:
    writer = Writer(graph.inputs, Liveness(graph))
    writer.sequence(graph.body.nodes)
    return writer.finish()


def replay_source(graph: Graph, name: str, spell: Callable[[Any], str]) -> str:
    """The graph as the text of a function for people to read; `spell` writes each constant."""
    writer = Writer(graph.inputs, Liveness(graph), spell=spell)
    writer.sequence(graph.body.nodes)
    return writer.readable(name)


def resume_function(
    graph: Graph, node: Node, given: Sequence[Value], *, raising: bool = False
) -> Replay:
    """A function of the values `given` that replays the graph from `node` to an exit.

    A live value that is not given is computed again by its own call, which must be pure and read
    memory that has not changed since. With `raising`, one more argument is an exception that
    `node` has already raised.
    """
    liveness = Liveness(graph)
    writer = Writer(given, liveness, "error" if raising else "")
    handler_needs = node.on_error.operands() if node.on_error else []
    needed = set(handler_needs if raising else liveness.before[node]).difference(given)
    missing = []
    for earlier in reversed(graph.nodes):
        if earlier.call is not None and needed.intersection(earlier.results):
            missing.append(earlier)
            needed = needed.union(earlier.operands()).difference(given, earlier.results)
    assert not needed, f"{needed} is neither given nor the result of a call"
    for earlier in reversed(missing):
        writer.invoke(earlier)
    if raising:
        writer.fail(node)
    else:
        writer.resume(_route(graph.body, node))
    return writer.finish()


def call_function(node: Node) -> Callable[..., Any]:
    """A function of `node.operands()` that makes the call and returns its results.

    One result comes back bare, any other number in a tuple.
    """
    assert node.call is not None
    if node.call.paths == ((),) and not node.kwargs:
        operands = node.operands()
        if len(operands) == len(node.args) and all(a is b for a, b in zip(operands, node.args)):
            return node.call.target
    writer = Writer(node.operands(), None)
    writer.invoke(node)
    results = node.results[0] if len(node.results) == 1 else node.results
    writer.line(f"return {writer.expression(results)}")
    return writer.finish(locate_errors=False)


def _route(region: Region, goal: Node) -> list[tuple[Region, int]]:
    """The position of a node and of each node that encloses it, innermost first."""
    for index, node in enumerate(region.nodes):
        if node is goal:
            return [(region, index)]
        if node.region is not None and (inner := _route(node.region, goal)):
            return [*inner, (region, index)]
    return []


class Writer:
    """Source text holds only generated names; constants, keywords too, are looked up."""

    def __init__(
        self,
        params: Sequence[Value],
        liveness: Liveness | None,
        extra: str = "",
        spell: Callable[[Any], str] | None = None,
    ) -> None:
        self._liveness = liveness
        self._spell = spell
        self._names: dict[Value, str] = {}
        self._constants: dict[str, Any] = {}
        self._targets: dict[Label | None, tuple[int, Sequence[Value]]] = {}
        self._signature = ", ".join(filter(None, [*map(self.expression, params), extra]))
        self._lines: list[tuple[str, Node | None]] = []
        self._depth = 2

    def finish(self, *, locate_errors: bool = True) -> Callable[..., Any]:
        head = [f"def replay({self._signature}):", " try:", "  jump = 0"]
        tail = [" except BaseException as error:", "  locate(error)", "  raise"]
        nodes = {len(head) + 1 + number: node for number, (_, node) in enumerate(self._lines)}

        def locate(error: BaseException) -> None:
            entry = error.__traceback__
            if entry is not None and locate_errors:
                node = nodes.get(entry.tb_lineno)
                error.__traceback__ = entry.tb_next
                point_at_user_code(error, node.location if node else None)

        namespace = {**self._constants, "locate": locate, "__name__": __name__}
        source = "\n".join([*head, *(text for text, _ in self._lines), *tail])
        exec(compile(source, "<framefuse graph>", "exec"), namespace)
        return namespace.pop("replay")

    def readable(self, name: str) -> str:
        lines = [text[1:] for text, _ in self._lines if not text.lstrip().startswith("del ")]
        if any("jump" in text for text in lines):
            lines.insert(0, " jump = 0")
        body = ("    " * (len(text) - len(text.lstrip())) + text.lstrip() for text in lines)
        return "\n".join([f"def {name}({self._signature}):", *body])

    def line(self, text: str, node: Node | None = None) -> None:
        self._lines.append((" " * self._depth + text, node))

    @contextlib.contextmanager
    def _under(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def expression(self, item: Any) -> str:
        cls = type(item)
        if cls is Value:
            return self._names.setdefault(item, f"v{len(self._names)}")
        if cls is tuple or cls is list:
            inner = "".join(f"{self.expression(part)}, " for part in item)
            return f"({inner})" if cls is tuple else f"[{inner}]"
        if cls is dict:
            pairs = (f"{self._constant(k)}: {self.expression(v)}" for k, v in item.items())
            return "{" + ", ".join(pairs) + "}"
        if cls is slice:
            return f"slice{self.expression((item.start, item.stop, item.step))}"
        return self._constant(item)

    def _constant(self, item: Any) -> str:
        if self._spell is not None:
            return self._spell(item)
        name = f"c{len(self._constants)}"
        self._constants[name] = item
        return name

    def _assign(self, targets: Sequence[Value], values: Sequence[Any]) -> None:
        if targets:
            self.line(f"{self.expression(tuple(targets))} = {self.expression(tuple(values))}")

    def sequence(self, nodes: Sequence[Node], *, jumping: bool = False) -> set[Label | None]:
        """Write nodes; `jumping` if a jump may be under way. Returns the labels jumped out to."""
        escaping: set[Label | None] = set()
        base = self._depth
        for node in nodes:
            if jumping:
                self._depth = base
                self.line("if not jump:")
                self._depth += 1
            labels = self.node(node) or set()
            escaping |= labels
            jumping = bool(labels)
        self._depth = base
        return escaping

    def node(self, node: Node) -> set[Label | None] | None:
        """Write one node. A backend that runs on Python extends this with its own ops."""
        return _WRITERS[node.op](self, node)

    def resume(self, route: list[tuple[Region, int]]) -> None:
        enclosing = [region.nodes[index] for region, index in route[1:]]
        for node in enclosing:
            self._open(node)
        region, index = route[0]
        self.sequence(region.nodes[index:])
        for node, (region, index) in zip(enclosing, route[1:], strict=True):
            if node.op is not ops.IF:
                with self._under(f"if jump == {self._targets[node.label][0]}:"):
                    self.line("jump = 0")
                    if node.op is ops.LOOP:
                        self._passes(node, resumed=True)
            self.sequence(region.nodes[index + 1 :], jumping=True)

    def _open(self, node: Node) -> int:
        assert node.region is not None
        params = node.region.params[1:] if node.op is ops.LOOP else node.results
        return self._targets.setdefault(node.label, (len(self._targets) + 1, params))[0]

    def invoke(self, node: Node) -> None:
        assert node.call is not None
        text = self._call_text(node, node.call.target)
        if not node.results:
            self.line(text, node)
        elif node.call.paths == ((),):
            self.line(f"{self.expression(node.result)} = {text}", node)
        else:
            self.line(f"parts = {text}", node)
            for result, path in zip(node.results, node.call.paths, strict=True):
                self.line(f"{self.expression(result)} = parts{''.join(f'[{i}]' for i in path)}")
            self.line("del parts")

    def _call_text(self, node: Node, target: Callable[..., Any]) -> str:
        arguments = [*map(self.expression, node.args)]
        if type(target) is BuiltinFunctionType and target in _SYNTAX and not node.kwargs:
            syntax = _SYNTAX[target]
            if syntax.count("{}") == len(arguments) and not ("] =" in syntax and node.results):
                return syntax.format(*(a if a.isidentifier() else f"({a})" for a in arguments))
        if node.kwargs:
            arguments.append(f"**{self.expression(node.kwargs)}")
        return f"{self._constant(target)}({', '.join(arguments)})"

    def fail(self, node: Node) -> None:
        """Deal with the exception `error`, raised by this node."""
        if node.on_error is None:
            self.line("raise error", node)
        else:
            values = (node.on_error.kwargs["index"], *node.on_error.args)
            self.line(f"return {self.expression(values)} + (error,)")

    def _call(self, node: Node) -> None:
        if node.on_error is None:
            self.invoke(node)
        else:
            with self._under("try:"):
                self.invoke(node)
            with self._under("except BaseException as error:"):
                self.line("error.__traceback__ = error.__traceback__.tb_next")
                self.fail(node)
        assert self._liveness is not None
        live = self._liveness.after[node]
        for value in (*node.operands(), *node.results):
            if value not in live and not isinstance(value.type, ScalarType):
                self.line(f"del {self.expression(value)}")  # free temporaries as NumPy code would

    def _exit(self, node: Node) -> None:
        self.line(f"return {self.expression((node.kwargs['index'], *node.args))}")

    def _jump(self, node: Node) -> set[Label | None]:
        number, params = self._targets[node.label]
        self._assign(params, node.args)
        self.line(f"jump = {number}")
        return {node.label}

    def _if(self, node: Node) -> set[Label | None]:
        assert node.region is not None
        negation = "" if node.kwargs["expected"] else "not "
        with self._under(f"if {negation}{self.expression(node.args[0])}:"):
            return self.sequence(node.region.nodes)

    def _block(self, node: Node) -> set[Label | None]:
        assert node.region is not None
        number = self._open(node)
        escaping = self.sequence(node.region.nodes)
        self.line(f"if jump == {number}: jump = 0")
        return escaping - {node.label}

    def _loop(self, node: Node) -> set[Label | None]:
        assert node.region is not None
        self._open(node)
        self._assign(node.region.params[1:], node.args[1:])
        return self._passes(node, resumed=False)

    def _passes(self, node: Node, *, resumed: bool) -> set[Label | None]:
        assert node.region is not None
        counter, *carried = node.region.params
        start = f"{self.expression(counter)} + 1" if resumed else "0"
        trips = self.expression(2**63 - 1 if node.args[0] is None else node.args[0])
        with self._under(f"for {self.expression(counter)} in range({start}, {trips}):"):
            escaping = self.sequence(node.region.nodes) - {node.label}
            if escaping:
                self.line(f"if jump != {self._targets[node.label][0]}: break")
            self.line("jump = 0")
        if node.results:
            with self._under("else:"):
                self._assign(node.results, carried)
        return escaping


_WRITERS: dict[ops.Op, Callable[[Writer, Node], set[Label | None] | None]] = {
    ops.CALL: Writer._call,
    ops.EXIT: Writer._exit,
    ops.JUMP: Writer._jump,
    ops.IF: Writer._if,
    ops.BLOCK: Writer._block,
    ops.LOOP: Writer._loop,
}
