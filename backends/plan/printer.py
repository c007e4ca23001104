"""Kernels and planned graphs as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import sizes
from framefuse.graph.ir import Graph, Node, Region, Value
from framefuse.graph.printer import Printer
from framefuse.graph.sizes import Size, Symbol

_INDENT = "    "


def format_kernel(kernel: ir.Kernel, names: Printer | None = None) -> str:
    return "\n".join(_KernelPrinter(kernel, names or Printer()).lines())


def format_plan(graph: Graph) -> str:
    printer = _PlanPrinter()
    inputs = ", ".join(map(printer.declaration, graph.inputs))
    return "\n".join([f"plan {graph.name}({inputs}):", *printer.region(graph.body)])


@attrs.frozen
class Listing:
    """A planned graph in a log record, where it prints as a plan."""

    graph: Graph

    def __str__(self) -> str:
        return format_plan(self.graph)


class _PlanPrinter(Printer):
    def region(self, region: Region, depth: int = 1) -> Iterator[str]:
        for node in region.nodes:
            if node.op is KERNEL:
                yield from (_INDENT * depth + line for line in self._kernel(node))
            else:
                yield from super().region(Region(nodes=[node]), depth)

    def _kernel(self, node: Node) -> list[str]:
        header, *body = _KernelPrinter(node.kwargs["kernel"], self).lines()
        results = ", ".join(map(self.declaration, node.results))
        return [f"{results} = {header}" if results else header, *body]


class _KernelPrinter:
    """A term with several uses gets a name and a line; any other is written where it is used."""

    def __init__(self, kernel: ir.Kernel, names: Printer) -> None:
        self._kernel, self._names = kernel, names
        users: list[Any] = [s for s in kernel.statements if not isinstance(s, ir.Loop)]
        self._uses = Counter(term for statement in users for term in statement.terms)
        self._uses.update(operand for term in kernel.terms for operand in term.operands)
        self._labels: dict[str, dict[object, str]] = {"i": {}, "r": {}, "t": {}}
        self._lines: list[str] = []
        self._depth = 0

    def lines(self) -> list[str]:
        kernel = self._kernel
        self._open(f"kernel over {self._axes(kernel.axes)}" if kernel.axes else "kernel")
        self._body(kernel.body, kernel.scratch)
        if kernel.results:
            self._line(f"return {', '.join(map(self._term, kernel.results))}")
        return self._lines

    def _label(self, prefix: str, item: object) -> str:
        labels = self._labels[prefix]
        return labels.setdefault(item, f"{prefix}{len(labels)}")

    def _line(self, text: str) -> None:
        self._lines.append(_INDENT * self._depth + text)

    def _open(self, header: str) -> None:
        self._line(f"{header}:")
        self._depth += 1

    def _axes(self, axes: Iterable[ir.Axis]) -> str:
        return ", ".join(f"{self._label('i', a.index)} < {self._size(a.extent)}" for a in axes)

    def _body(self, body: Iterable[ir.Statement], scratch: Iterable[Value]) -> None:
        for array in scratch:
            self._line(f"scratch {self._names.declaration(array)}")
        for statement in body:
            if isinstance(statement, ir.Loop):
                self._open(f"for {self._axes(statement.axes)}{' in order' * statement.ordered}")
                self._body(statement.body, statement.scratch)
                self._depth -= 1
            else:
                where = "" if statement.where is None else f" if {self._term(statement.where)}"
                self._line(self._statement(statement) + where)

    def _statement(self, statement: ir.Store | ir.Reduce) -> str:
        value = self._term(statement.value)
        if isinstance(statement, ir.Store):
            operator = "=" if statement.combine is None else f"{statement.combine}="
            return f"{self._element(statement.array, statement.index)} {operator} {value}"
        at = "" if statement.position is None else f" at {self._size(statement.position)}"
        return f"{self._label('r', statement)} = reduce {statement.combine} {value}{at}"

    def _element(self, array: Value, index: Iterable[Size]) -> str:
        return f"{self._names.operand(array)}[{', '.join(map(self._size, index))}]"

    def _size(self, size: Size) -> str:
        def name(symbol: Symbol) -> str:
            if isinstance(symbol, ir.Indirect):
                return self._term(symbol.term)
            return self._labels["i"].get(symbol) or self._names.size(symbol)

        return sizes.render(size, name)

    def _term(self, term: ir.Term) -> str:
        if term in self._labels["t"]:
            return self._labels["t"][term]
        text = self._expression(term)
        if self._uses[term] < 2 or not isinstance(term, ir.Compute | ir.Select):
            return text
        self._line(f"{self._label('t', term)} = {text}")
        return self._label("t", term)

    def _expression(self, term: ir.Term) -> str:
        match term:
            case ir.Constant():
                return str(term.value)
            case ir.Scalar():
                return self._names.operand(term.value)
            case ir.Index():
                return self._size(term.size)
            case ir.Holds():
                return f"{self._size(term.condition.size)} {term.condition.relation} 0"
            case ir.Load():
                return self._element(term.array, term.index)
            case ir.Total():
                return self._label("r", term.reduce) + ".position" * term.position
            case ir.Running():
                return f"{self._label('r', term.reduce)}.running"
            case ir.Select():
                condition, then, otherwise = map(self._term, term.operands)
                return f"({then} if {condition} else {otherwise})"
        assert isinstance(term, ir.Compute)
        name = term.dtype.name if term.op.name == "cast" else term.op.name
        return f"{name}({', '.join(map(self._term, term.operands))})"
