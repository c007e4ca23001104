"""Writes a loop without library calls as instructions for native code.

It takes the variables of the host function that it reads. Wherever control leaves the loop, it
returns the number of that way out and the variables that the host function needs to go on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from framefuse.backends.triton.complexes import Origin
from framefuse.backends.triton.host import calls
from framefuse.backends.triton.host.assembler import Assembler, Place, Register, kind_of
from framefuse.backends.triton.host.shortcuts import shortcut
from framefuse.backends.triton.host.symbols import Symbols
from framefuse.backends.triton.indices import byte_offset, view_offset
from framefuse.backends.triton.programs import Program
from framefuse.backends.triton.scalars import scalar_function
from framefuse.backends.triton.terms import Parameter
from framefuse.graph import ops, sizes
from framefuse.graph.ir import Label, Node, Value
from framefuse.graph.liveness import Liveness, uses
from framefuse.graph.sizes import Condition, Size, Symbol
from framefuse.graph.types import BOOL, INT, OBJECT, ScalarType, Type

_ON_SIZES = {"+": "ADD", "*": "MULTIPLY", "//": "FLOOR_DIVIDE", "%": "REMAINDER"}
_ON_SIZES |= {"min": "MINIMUM", "max": "MAXIMUM", "wrap": "WRAP"}
_RELATIONS = {"==": "EQUAL", "!=": "NOT_EQUAL", ">=": "LESS_EQUAL"}  # of zero to a size


def runs_natively(loop: Node) -> bool:
    assert loop.region is not None
    return not any(node.op is ops.CALL for node in loop.region.walk())


class WayOut(NamedTuple):
    """node: an exit, a jump, a primitive that has failed, or the loop when its passes are over.

    stale: not None if a signal handler has raised `error`. Each array that a loop has not kept up
        to date is followed by the one that holds its contents.
    """

    node: Node
    variables: Sequence[str]
    symbols: Mapping[Symbol, str]
    stale: Sequence[Value] | None = None


class LoopWriter:
    """`function(*parameters)` returns a position in `ways`, and then the variables of that way."""

    def __init__(
        self,
        loop: Node,
        name: Callable[[Value], str],
        symbols: Symbols,
        live: Liveness,
        programs: Mapping[Node, Program],
    ) -> None:
        self._name, self._symbols, self._live, self._programs = name, symbols, live, programs
        self._code = Assembler()
        self._registers: dict[str, Register] = {}
        self._labels: dict[Label | None, tuple[Place, Sequence[Value]]] = {}
        self.parameters: list[str] = []
        self.ways: list[WayOut] = []
        self._queue = self._variable("queue", OBJECT)
        self._none = self._constant(None)
        self._answers_signals = True
        self._node(loop)
        if not loop.ends_region:
            self._leave(loop, loop.results)
        self.function = self._code.finish([self._registers[each] for each in self.parameters])

    # Registers

    def _variable(self, name: str, held: Type, *, is_set: bool = False) -> Register:
        """One that is read before the loop sets it is the host function's."""
        if name not in self._registers:
            self._registers[name] = self._code.register(held)
            self.parameters += [] if is_set else [name]
        return self._registers[name]

    def _target(self, value: Value) -> Register:
        return self._variable(self._name(value), value.type, is_set=True)

    def _constant(self, item: Any, held: Type = OBJECT) -> Register:
        return self._code.register(held, item)

    def _operand(self, item: Any, held: Type = OBJECT) -> Register:
        """`held` is the type of a constant."""
        if isinstance(item, Value):
            return self._variable(self._name(item), item.type)
        return self._constant(item, held)

    def _number(self, item: Any) -> Register:
        return self._operand(item, ScalarType(type(item)))

    def _compute(self, operation: str, held: Type, left: int = 0, right: Any = 0) -> Register:
        result = self._code.register(held)
        self._code.emit(operation, result, left, right)
        return result

    def _size(self, size: Size) -> Register:
        def leaf(item: int | Symbol) -> Register:
            if isinstance(item, Symbol):
                return self._variable(self._symbols.variables[item], INT)
            return self._constant(item, INT)

        return sizes.fold(size, leaf, lambda name, a, b: self._compute(_ON_SIZES[name], INT, a, b))

    def _method(self, result: Register, owner: Register, name: str, *operands: Register) -> None:
        self._code.emit("METHOD", result, self._constant(name), [owner, *operands])

    def _assign(self, targets: Sequence[Value], values: Sequence[Any]) -> None:
        """All at once, since a loop may swap what it carries."""
        sources = [self._operand(value, target.type) for target, value in zip(targets, values)]
        registers = [*map(self._target, targets)]
        for variable, size in self._symbols.passed(targets, values):
            sources.append(self._size(size))
            registers.append(self._variable(variable, INT, is_set=True))
        types = map(self._code.type_of, registers)
        copies = [self._compute("MOVE", held, source) for held, source in zip(types, sources)]
        for register, copy in zip(registers, copies):
            self._code.emit("MOVE", register, copy)
        self._drop(copies)

    def _release(self, values: Iterable[Value], live: Iterable[Value] = ()) -> None:
        kept = set(live)
        dead = (self._name(value) for value in dict.fromkeys(values) if value not in kept)
        self._drop(self._registers[name] for name in dead if name in self._registers)

    def _drop(self, registers: Iterable[Register]) -> None:
        for register in registers:
            if not isinstance(self._code.type_of(register), ScalarType):
                self._code.emit("MOVE", register, self._none)

    # Control flow

    def _node(self, node: Node) -> None:
        if node.region is not None:
            with self._symbols.inside(node):
                {ops.IF: self._if, ops.BLOCK: self._block, ops.LOOP: self._loop}[node.op](node)
        elif node.op is ops.JUMP and node.label in self._labels:
            place, targets = self._labels[node.label]
            self._assign(targets, node.args)
            self._release(node.operands(), [*self._live.at_label[node.label], *targets])
            self._code.emit("JUMP", done=place)
        elif node.op.kind is ops.Kind.CONTROL:
            self._leave(node, node.operands())
        else:
            self._operation(node)
            for result in node.results:
                self._symbols.bind(result)
            self._release([*uses(node), *node.results], self._live.after[node])

    def _body(self, node: Node) -> None:
        assert node.region is not None
        with self._symbols.scope():
            for inner in node.region.nodes:
                self._node(inner)

    def _if(self, node: Node) -> None:
        test, below = self._number(node.args[0]), Place()
        if node.kwargs["expected"]:
            test = self._compute("EQUAL", BOOL, test, self._constant(False, BOOL))
        self._code.emit("IF", left=test, done=below)
        self._body(node)
        self._code.mark(below)

    def _block(self, node: Node) -> None:
        below, _ = self._labels[node.label] = Place(), node.results
        self._assign(node.results, [None] * len(node.results))  # there may be no jump to set them
        self._body(node)
        self._code.mark(below)

    def _loop(self, node: Node) -> None:
        assert node.region is not None
        code, (counter, *carried), (trips, *initial) = self._code, node.region.params, node.args
        first, over, passes = Place(), Place(), self._target(counter)
        self._assign([counter, *carried], [0, *initial])
        code.emit("JUMP", done=first)
        self._labels[node.label] = code.mark(Place()), carried
        self._method(code.unused, self._queue, "end_pass")
        if answers_signals := self._answers_signals:
            self._answer_signals(node)
        code.emit("ADD", passes, passes, self._constant(1, INT))
        code.mark(first)
        if trips is not None:
            is_over = self._compute("LESS_EQUAL", BOOL, self._operand(trips, INT), passes)
            code.emit("IF", left=is_over, done=over)
        self._answers_signals &= "substitutes" not in node.kwargs
        self._body(node)
        self._answers_signals = answers_signals
        code.mark(over)
        self._assign(node.results, carried)
        self._release(carried)

    def _answer_signals(self, loop: Node) -> None:
        assert loop.region is not None
        calm, seen = Place(), self._live.at_label[loop.label]
        self._code.emit("PASS", self._variable("error", OBJECT, is_set=True), done=calm)
        stale = [
            array
            for each in loop.kwargs.get("substitutes", ())
            if each.original in seen and each.carried in loop.region.params
            for array in (each.original, each.carried)
        ]
        self._leave(loop, stale, is_interrupted=True)
        self._code.mark(calm)

    def _leave(self, node: Node, values: Sequence[Value], is_interrupted: bool = False) -> None:
        known = self._symbols.variables
        used = (s for value in values for size in value.sizes() for s in sizes.symbols(size))
        names = {*map(self._name, values), *(known[symbol] for symbol in used if symbol in known)}
        names.update(["error"] * is_interrupted)
        own = [name for name in self._registers if name in names and name not in self.parameters]
        number = self._constant(len(self.ways), INT)
        self._code.emit("LEAVE", right=[number, *(self._registers[name] for name in own)])
        self.ways.append(WayOut(node, own, dict(known), values if is_interrupted else None))

    def _fail(self, node: Node) -> None:
        if node.on_error is not None:
            self._leave(node, node.on_error.operands())

    # Operations

    def _operation(self, node: Node) -> None:
        if node in self._programs:
            self._kernel(node, self._programs[node])
        elif node.op is ops.CHECK:
            self._check(node)
        elif node.op is ops.EMPTY:
            self._allocate(node.result)
        elif node.op is ops.SIZE:
            self._code.emit("MOVE", self._target(node.result), self._size(node.kwargs["size"]))
        elif node.op.kind is ops.Kind.VIEW:
            self._view(self._target(node.result), self._operand(node.args[0]), view_offset(node))
        elif node.op is ops.LOAD:
            (array,), element = node.args, self._code.register(OBJECT)
            self._view(element, self._operand(array), byte_offset(array, node.kwargs["index"]))
            self._read(element, node.results)
        else:
            self._primitive(node)

    def _check(self, node: Node) -> None:
        (test,), holds = node.args, Place()
        if isinstance(test, Condition):
            relation = _RELATIONS[test.relation]
            test = self._compute(relation, BOOL, self._size(0), self._size(test.size))
        else:
            test = self._number(test)
        self._code.emit("IF", left=test, done=holds)
        self._fail(node)
        self._code.mark(holds)

    def _primitive(self, node: Node) -> None:
        function, result, done = scalar_function(node), self._target(node.result), Place()
        assert function is not None, f"the host cannot run {node.op}"
        if quick := shortcut(node):
            left, right = self._number(quick.left), self._number(quick.right)
            self._code.emit(quick.operation, result, left, right, done=done)
        operands = [*map(self._operand, node.args)]
        self._code.emit("CALL", result, self._constant(function), operands, done=done)
        self._fail(node)
        self._code.mark(done)

    def _view(self, result: Register, base: Register, offset: Size) -> None:
        self._method(result, base, "view", self._size(offset))

    def _allocate(self, array: Value) -> None:
        size = self._size(array.type.size * array.type.dtype.itemsize)
        self._method(self._target(array), self._queue, "allocate", size)

    def _kernel(self, node: Node, program: Program) -> None:
        schedule, words = program.schedule, self._code.register(OBJECT)
        for array in schedule.temporaries:
            self._allocate(array)
        if schedule.results:
            size = self._size(calls.WORD * len(schedule.results))
            self._method(words, self._queue, "mailbox", size)
        for position, array in enumerate(schedule.results):
            self._view(self._target(array), words, calls.WORD * position)
        for launch, kernel in zip(program.launches, program.loaded):
            arguments = [self._constant(kernel), self._size(launch.programs)]
            arguments += [self._argument(each, schedule.origins) for each in launch.parameters]
            self._method(self._code.unused, self._queue, "launch", *arguments)
        if schedule.results:
            self._read(words, node.results)
        self._release([*schedule.temporaries, *schedule.results])

    def _argument(self, parameter: Parameter, origins: Mapping[Value, Origin]) -> Register:
        if isinstance(parameter, Symbol):
            return self._size(parameter)
        value, attribute = origins.get(parameter, Origin(parameter))
        if attribute is None:
            return self._operand(value)
        part = self._constant(operator.attrgetter(attribute))
        return self._compute("CALL", parameter.type, part, [self._operand(value)])

    def _read(self, buffer: Register, results: Sequence[Value]) -> None:
        """Wait for scalars that lie a word apart, and let go of their buffer."""
        code = self._code
        size = calls.WORD * (len(results) - 1) + results[-1].type.dtype.itemsize
        code.staging_bytes = max(code.staging_bytes, size)
        staging = self._compute("STAGING", INT)
        self._method(code.unused, self._queue, "download", buffer, staging, self._size(size))
        self._drop([buffer])
        for position, result in enumerate(results):
            if kind_of(result.type) == "O":
                self._decode_complex(result, calls.WORD * position)
            else:
                code.emit("DECODE", self._target(result), right=calls.WORD * position)

    def _decode_complex(self, result: Value, start: int) -> None:
        cls, half = result.type.cls, np.finfo(result.type.dtype).dtype
        offsets = (start, start + half.itemsize)
        parts = [self._compute("DECODE", ScalarType(half.type), right=at) for at in offsets]
        join = self._constant(lambda real, imag: cls(complex(real, imag)))
        self._code.emit("CALL", self._target(result), join, parts)
