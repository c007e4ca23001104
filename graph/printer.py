"""A graph as text."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from framefuse.graph import sizes
from framefuse.graph.ir import Graph, Label, Node, Region, Value
from framefuse.graph.sizes import AXES, Condition, Expr, Size, Symbol
from framefuse.graph.types import ArrayType, ScalarType, contiguous_strides


def format_graph(graph: Graph, *, expansions: bool = False) -> str:
    printer = Printer(expansions=expansions)
    inputs = ", ".join(map(printer.declaration, graph.inputs))
    return "\n".join([f"graph {graph.name}({inputs}):", *printer.region(graph.body)])


def callable_name(target: Any) -> str:
    name = getattr(target, "__qualname__", None) or getattr(target, "__name__", None)
    module = (getattr(target, "__module__", None) or "").lstrip("_").partition(".")[0]
    if name is None:
        return repr(target)
    return name if module in ("", "builtins", "framefuse") else f"{module}.{name}"


class Printer:
    """Numbers values, symbols and labels in the order that it meets them."""

    def __init__(self, *, expansions: bool = False) -> None:
        self._expansions = expansions
        self._names: dict[str, dict[object, str]] = {"%": {}, "s": {}, "L": {}}

    def _name(self, prefix: str, item: object) -> str:
        names = self._names[prefix]
        return names.setdefault(item, f"{prefix}{len(names)}")

    def size(self, size: Size) -> str:
        def name(symbol: Symbol) -> str:
            return symbol.name if symbol in AXES else self._name("s", symbol)

        return sizes.render(size, name)

    def declaration(self, value: Value) -> str:
        kind = value.type
        if isinstance(kind, ArrayType):
            text = f"{kind.dtype}[{', '.join(map(self.size, kind.shape))}]"
            if kind.strides != contiguous_strides(kind.shape):
                text += f" by ({', '.join(map(self.size, kind.strides))})"
            text += "" if kind.device == "cpu" else f" on {kind.device}"
        elif isinstance(kind, ScalarType):
            text = kind.cls.__name__ if kind.is_python else f"np.{kind.dtype}"
            text += "" if value.size is None else f"({self.size(value.size)})"
        else:
            text = "object" if kind.cls is None else f"object({kind.cls.__name__})"
        origin = f" = {value.name}" if value.name else ""
        return f"{self.operand(value)}: {text}{origin}"

    def operand(self, item: Any) -> str:
        match item:
            case Value():
                return self._name("%", item)
            case Label():
                return self._name("L", item)
            case Expr():
                return self.size(item)
            case Condition():
                return f"{self.size(item.size)} {item.relation} 0"
            case tuple():
                return f"({', '.join(map(self.operand, item))}{',' * (len(item) == 1)})"
            case list():
                return f"[{', '.join(map(self.operand, item))}]"
            case slice():
                parts = (item.start, item.stop, item.step)[: 2 if item.step is None else 3]
                return ":".join("" if part is None else self.operand(part) for part in parts)
        return callable_name(item) if callable(item) else repr(item)

    def node(self, node: Node) -> str:
        arguments = [*map(self.operand, node.args)]
        arguments += [f"{name}={self.operand(item)}" for name, item in node.kwargs.items()]
        name = node.op.name if node.call is None else callable_name(node.call.target)
        if node.label is not None:
            name += f" {self.operand(node.label)}"
        text = f"{name}({', '.join(arguments)})"
        if node.results:
            text = f"{', '.join(map(self.declaration, node.results))} = {text}"
        if node.on_error is not None:
            text += f" except {self.node(node.on_error)}"
        if node.region is not None:
            params = ", ".join(map(self.declaration, node.region.params))
            text += f" with {params}:" if params else ":"
        return text

    def region(self, region: Region, depth: int = 1) -> Iterator[str]:
        for node in region.nodes:
            notes = []
            if node.call is not None and node.location is not None:
                notes.append(f"{os.path.basename(node.location.filename)}:{node.location.line}")
            if node.call is not None and node.call.expansion is None:
                notes.append("effect" if node.call.effect else "library call")
            comment = f"  # {', '.join(notes)}" if notes else ""
            yield "    " * depth + self.node(node) + comment
            if node.region is not None:
                yield from self.region(node.region, depth + 1)
            if self._expansions and node.call is not None and node.call.expansion:
                yield from self.region(Region(nodes=node.call.expansion), depth + 1)
