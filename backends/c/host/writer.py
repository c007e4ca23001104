"""The text of one C function, and the names that are in scope in it."""

from __future__ import annotations

import contextlib
import copy
import enum
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.c import kernels
from framefuse.backends.c.host.assumptions import Assumptions
from framefuse.backends.c.host.program import Program
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Region, Value, dtype_of
from framefuse.graph.sizes import Apply, Condition, Size, Symbol
from framefuse.graph.types import ArrayType, ObjectType

INDEX = "int64_t"
CELL = "ff_cell *"


@attrs.frozen
class Variable:
    name: str
    c_type: str


class FloatErrors(enum.Enum):
    """How the errors of NumPy's float scalars are found."""

    TESTED = enum.auto()  # behind a branch on each result
    SUSPECTED = enum.auto()  # from the flags, if a vector loop made a new infinity or NaN
    FLAGS = enum.auto()  # from the processor's flags alone, after a loop


@attrs.frozen
class Mode:
    """How the code at hand is to be written.

    assumed: what has been tested on the way here.
    chosen: in an arm that is computed either way, the condition under which it counts.
    in_task: on the pool, where Python is out of reach and a failure only returns.
    may_share: loops may go to the pool.
    plain: this version hardly ever runs, so its loops are not worth optimising.
    polled_loop: a loop around this code, between whose passes all polling is done.
    """

    assumed: Assumptions | None = None
    float_errors: FloatErrors = FloatErrors.TESTED
    chosen: str = ""
    in_loop: bool = False
    in_vectors: bool = False
    in_task: bool = False
    may_share: bool = True
    plain: bool = False
    polled_loop: Node | None = None


class Writer:
    """A task's writer has a `parent`, whose variables it captures as it uses them."""

    def __init__(
        self,
        program: Program,
        write_node: Callable[[Writer, Node], None],
        parent: Writer | None = None,
    ) -> None:
        self.program = program
        self.write_node = write_node
        self.mode = Mode()
        self.lines: list[str] = []
        self.captured: dict[Variable, None] = {}
        # Values, symbols and ("cell", value) map to variables; other keys are their users' own.
        self.scope: ChainMap[Any, Any] = ChainMap()
        self._parent = parent
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def changed(self, **changes: Any) -> Iterator[None]:
        outer, self.mode = self.mode, attrs.evolve(self.mode, **changes)
        yield
        self.mode = outer

    @contextlib.contextmanager
    def block(self, header: str = "", **changes: Any) -> Iterator[None]:
        """Braces, within which `changes` apply to the mode."""
        self.line(f"{header} {{".lstrip())
        outer, self.scope = self.scope, self.scope.new_child()
        self._depth += 1
        with self.changed(**changes):
            yield
        self._depth -= 1
        self.scope = outer
        self.line("}")

    @contextlib.contextmanager
    def binding(self, symbol: Symbol, text: str) -> Iterator[None]:
        outer, self.scope = self.scope, self.scope.new_child({symbol: Variable(text, INDEX)})
        yield
        self.scope = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """What is written within is taken back if it raises."""
        length, state = len(self.lines), (self.scope, self.mode, self._depth)
        try:
            yield
        except Exception:
            del self.lines[length:]
            self.scope, self.mode, self._depth = state
            raise

    def is_settled(self, node: Node) -> bool:
        """Whether a node that can fail is known not to."""
        return self.mode.assumed is not None and node in self.mode.assumed.settled

    def region(self, region: Region, alive: frozenset[Value]) -> None:
        """Write the nodes, given the held values that are alive on entry."""
        self.release(alive - self.program.lifetimes.before[region.nodes[0]])
        for node in region.nodes:
            self.write_node(self, node)

    def local(self, prefix: str, c_type: str, initial: str | None = None) -> Variable:
        variable = Variable(self.program.fresh(prefix), c_type)
        self.line(declaration(variable) + (";" if initial is None else f" = {initial};"))
        return variable

    def define(self, value: Value, initial: str | None = None, *, rebind: bool = False) -> str:
        """Declare a scalar, or an array's pointer. An int binds its symbol."""
        variable = self.scope[value] = self.local("v", c_type(value), initial)
        if rebind or self.is_new(value.size):
            self.scope[value.size] = variable
        return variable.name

    def define_cell(self, value: Value, initial: str | None = None) -> str:
        self.scope["cell", value] = self.local("h", CELL, initial)
        return self.cell(value)

    def bind(self, size: Size, initial: str | None = None) -> None:
        """Declare the size, if it is a symbol that nothing has bound."""
        if self.is_new(size):
            self.scope[size] = self.local("s", INDEX, initial)

    def is_new(self, size: Size | None) -> bool:
        return isinstance(size, Symbol) and not self.knows(size)

    def knows(self, key: Any) -> bool:
        return key in self.scope or (self._parent is not None and self._parent.knows(key))

    def present_knowledge(self) -> Callable[[Any], bool]:
        """`knows`, unaffected by the blocks that are opened later."""
        return copy.copy(self).knows

    def name(self, key: Any) -> str:
        if key in self.scope or self._parent is None:
            return self.scope[key].name
        self.captured[self._parent.scope[key]] = None
        return self._parent.name(key)

    def cell(self, value: Value) -> str:
        return self.name(("cell", value))

    def simplify(self, size: Size) -> Size:
        """By what is assumed here, and with the indices that have been wrapped already."""
        size = size if self.mode.assumed is None else self.mode.assumed.simplify(size)
        for atom in dict.fromkeys(sizes.atoms(size)):
            if isinstance(atom, Apply) and atom in self.scope:
                if parts := sizes.split_linear(size, atom):
                    size = parts[0] * self.scope[atom] + parts[1]
        return size

    def size(self, size: Size) -> str:
        return kernels.render_size(self.simplify(size), self.name)

    def dims(self, value: Value) -> list[str]:
        return [f"({INDEX}){self.size(size)}" for size in value.sizes()]

    def condition(self, condition: Condition) -> str:
        return f"{self.size(condition.size)} {condition.relation} 0"

    def scalar(self, operand: Any, dtype: np.dtype[Any] | None = None) -> str:
        if isinstance(operand, Value):
            return self.name(operand)
        return kernels.constant(operand, dtype_of(operand) if dtype is None else dtype)

    def element(self, array: Value, index: Sequence[Size]) -> str:
        offset = sum(position * stride for position, stride in zip(index, array.type.strides))
        return f"{self.name(array)}[{self.size(offset)}]"

    def release(self, values: frozenset[Value]) -> None:
        for value in sorted(values, key=self.program.lifetimes.held.__getitem__):
            self.line(f"ff_release(frame, {self.cell(value)});")

    def spend(self, work: str, before_polling: str = "") -> None:
        """Count work, and poll when enough has been done."""
        if self.mode.polled_loop is not None:
            self.line(f"fuel -= {work};")
            return
        poll = "if (ff_refuel(frame, &fuel)) return FF_FAILED;"
        self.line(f"if (FF_RARELY((fuel -= {work}) < 0)) {{ {before_polling}{poll} }}")


def declaration(variable: Variable) -> str:
    return variable.c_type + ("" if variable.c_type.endswith("*") else " ") + variable.name


def c_type(value: Value) -> str:
    assert not isinstance(value.type, ObjectType)
    return kernels.c_type(value.type.dtype) + (" *" if isinstance(value.type, ArrayType) else "")
