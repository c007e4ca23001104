"""Writes a planned graph as the Python function that drives the GPU.

Its scalars are Python's and NumPy's own. An array on the device is a `Buffer`, which becomes an
array of the library only when a library call or an exit needs it. The function itself only fills
the native queue, so it runs ahead of the GPU and waits just where it reads a value. A loop
with no library call in it is one call to native code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.triton.complexes import Origin
from framefuse.backends.triton.devices import Runner
from framefuse.backends.triton.host import calls
from framefuse.backends.triton.host.loops import LoopWriter, WayOut, runs_natively
from framefuse.backends.triton.host.symbols import Symbols
from framefuse.backends.triton.indices import byte_offset, view_offset
from framefuse.backends.triton.programs import Program
from framefuse.backends.triton.scalars import python_expression, scalar_function
from framefuse.backends.triton.terms import Parameter
from framefuse.graph import ops, replay, sizes
from framefuse.graph.ir import Graph, Label, Node, Value, dtype_of
from framefuse.graph.liveness import Liveness, uses
from framefuse.graph.sizes import Condition, Size, Symbol
from framefuse.graph.types import ArrayType, ObjectType, ScalarType, contiguous_strides


def kernel_of(node: Node) -> ir.Kernel | None:
    """What a node runs on the device. Storing one element is a kernel so that nobody waits."""
    if node.op is not ops.STORE:
        return node.kwargs["kernel"] if node.op is KERNEL else None
    array, number = node.args
    value = (
        ir.Scalar(number)
        if isinstance(number, Value)
        else ir.Constant(dtype_of(number).type(number))
    )
    return ir.Kernel((), (ir.Store(array, tuple(node.kwargs["index"]), value),))


def _fits(name: str) -> str:
    return f"{-(2**63)} <= {name} < {2**63}"


class HostWriter(replay.Writer):
    def __init__(
        self, original: Graph, planned: Graph, runner: Runner, programs: Mapping[Node, Program]
    ) -> None:
        self._live = Liveness(planned)
        super().__init__(planned.inputs, self._live)
        self._original, self._runner, self._programs = original, runner, programs
        self._symbols = Symbols(self.expression)
        self._loops: set[Label | None] = set()
        for value in planned.inputs:
            self._receive(value)
        self.sequence(planned.body.nodes)

    @property
    def source(self) -> str:
        head = [
            f"def run({self._signature}):",
            " queue = open_queue()",
            f" if queue is None: return original({self._signature})",
            " try:",
            "  jump = 0",
        ]
        body = (text for text, _ in self._lines)
        return "\n".join([*head, *body, " finally:", "  queue.flush()"])

    def function(self) -> Callable[..., tuple[Any, ...]]:
        helpers = {name: getattr(calls, name) for name in calls.__all__}
        namespace = {**self._constants, **helpers, "__name__": __name__, "original": self._original}
        namespace |= {"open_queue": self._runner.open_queue, "box": self._runner.box}
        exec(compile(self.source, "<framefuse host>", "exec", dont_inherit=True), namespace)
        return namespace.pop("run")

    # Values and symbols

    def _on_device(self, item: Any) -> bool:
        is_array = isinstance(item, Value) and isinstance(item.type, ArrayType)
        return is_array and item.type.library == self._runner.library

    def _size(self, size: Size) -> str:
        return sizes.render(size, self._symbols.variables.__getitem__)

    def _sizes(self, items: Iterable[Size]) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in items)})"

    def _boxed(self, item: Any) -> str:
        """An operand as the user's code would see it."""
        if not self._on_device(item):
            return self.expression(item)
        kind = item.type
        strides = self._sizes(stride * kind.dtype.itemsize for stride in kind.strides)
        strides = "None" if kind.strides == contiguous_strides(kind.shape) else strides
        layout = f"{self._constant(kind.dtype)}, {self._sizes(kind.shape)}, {strides}"
        name = self.expression(item)  # None, if it comes from a branch that gave it no value
        return f"{name} and box({name}, {layout}, {kind.writeable})"

    def _receive(self, value: Value) -> None:
        """Take in an object of the user's or the library's, which is of the value's type."""
        name = self.expression(value)
        for variable, place in self._symbols.bind(value):
            axis = place - value.type.ndim
            stride = f"{name}.strides[{axis}] // {value.type.dtype.itemsize}"
            stride = f"{name}.stride({axis})" if value.type.library == "torch" else stride
            self.line(f"{variable} = {f'{name}.shape[{place}]' if axis < 0 else stride}")
        if self._on_device(value):
            self.line(f"{name} = queue.adopt({name})")

    def _assign(self, targets: Sequence[Value], values: Sequence[Any]) -> None:
        pairs = [(self.expression(t), self.expression(v)) for t, v in zip(targets, values)]
        pairs += [(name, self._size(size)) for name, size in self._symbols.passed(targets, values)]
        if pairs:
            self.line(" = ".join(", ".join(side) for side in zip(*pairs)))

    def _release(self, values: Iterable[Value], live: Iterable[Value]) -> None:
        """Let go of what is dead, so that its memory is used again."""
        kept = set(live)
        dead = [
            v for v in dict.fromkeys(values) if v not in kept and not isinstance(v.type, ScalarType)
        ]
        if dead:
            self.line(" = ".join([*map(self.expression, dead), "None"]))

    # Control flow

    def sequence(self, nodes: Sequence[Node], *, jumping: bool = False) -> set[Label | None]:
        with self._symbols.scope():
            return super().sequence(nodes, jumping=jumping)

    def node(self, node: Node) -> set[Label | None] | None:
        if node.op is ops.EXIT:
            self.line(f"return ({node.kwargs['index']}, {', '.join(map(self._boxed, node.args))})")
        elif node.op.kind is ops.Kind.CONTROL:
            return self._control(node)
        else:
            self._operation(node)
            self._release([*uses(node), *node.results], self._live.after[node])
        return None

    def _control(self, node: Node) -> set[Label | None] | None:
        if node.op is ops.JUMP:
            escaping = super().node(node)
            kept = [*self._live.at_label[node.label], *self._targets[node.label][1]]
            self._release(node.operands(), kept)
            if node.label in self._loops:
                self.line("queue.end_pass()")
            return escaping
        if node.op is ops.LOOP:
            if runs_natively(node):
                return self._native_loop(node)
            self._loops.add(node.label)
        with self._symbols.inside(node):
            return super().node(node)

    def _native_loop(self, loop: Node) -> set[Label | None]:
        native = LoopWriter(loop, self.expression, self._symbols, self._live, self._programs)
        self.line(f"way = {self._constant(native.function)}({', '.join(native.parameters)})")
        escaping: set[Label | None] = set()
        for number, way in enumerate(native.ways):
            with self._under(f"{'elif' if number else 'if'} way[0] == {number}:"):
                self.line(f"{', '.join(['way', *way.variables])}, = way")
                escaping |= self._go_on(way)
        return escaping

    def _go_on(self, way: WayOut) -> set[Label | None]:
        with self._symbols.scope(way.symbols):
            if way.stale is not None:
                stale = "".join(f", {self._boxed(array)}" for array in way.stale)
                self.line(f"return leave(queue, interrupt, error{stale})")
            elif way.node.op in (ops.JUMP, ops.EXIT):
                return self.node(way.node) or set()
            elif way.node.op is not ops.LOOP:
                self.line(self._resume(way.node, "resume"))
        return set()

    def _resume(self, node: Node, how: str, *extra: str) -> str:
        """The statement that hands over to replay at the node's checkpoint."""
        assert node.on_error is not None
        checkpoint = self._constant(node.on_error.kwargs["checkpoint"])
        values = [*map(self._boxed, node.on_error.args), *extra]
        return f"return leave(queue, {checkpoint}.{how}, {', '.join(values)})"

    # Operations

    def _operation(self, node: Node) -> None:
        if node in self._programs:
            self._kernel(node, self._programs[node])
        elif node.op is ops.CALL:
            self._library_call(node)
        elif node.op is ops.CHECK:
            (test,) = node.args
            is_size = isinstance(test, Condition)
            holds = (
                f"{self._size(test.size)} {test.relation} 0" if is_size else self.expression(test)
            )
            self.line(f"if not {holds}: {self._resume(node, 'resume')}")
        elif node.op is ops.EMPTY:
            self._allocate(node.result)
        elif isinstance(node.result.type, ScalarType) and (template := python_expression(node)):
            name = self.expression(node.result)
            self.line(f"{name} = {template.format(*map(self.expression, node.args))}")
            if node.on_error is not None:
                self.line(f"if not {_fits(name)}: {self._resume(node, 'resume')}")
            self._symbols.bind(node.result)
        else:
            name = self.expression(node.result)
            self.line(f"{name} = {self._primitive(node)}")
            if node.on_error is not None:
                self.line(f"if {name} is None: {self._resume(node, 'resume')}")
            assert not self._symbols.bind(node.result), "a view has the sizes of its base"

    def _primitive(self, node: Node) -> str:
        if node.op is ops.SIZE:
            return self._size(node.kwargs["size"])
        operands = [*map(self.expression, node.args)]
        if node.op.kind is ops.Kind.VIEW:
            return f"{operands[0]}.view({self._size(view_offset(node))})"
        if node.op is ops.LOAD:
            offset = self._size(byte_offset(node.args[0], node.kwargs["index"]))
            classes = self._constant((node.result.type.cls,))
            return f"read(queue, {operands[0]}.view({offset}), {classes})[0]"
        function = scalar_function(node)
        assert function is not None, f"the host cannot run {node.op}"
        return f"{self._constant(function)}({', '.join(operands)})"

    def _allocate(self, array: Value) -> None:
        size = self._size(array.type.size * array.type.dtype.itemsize)
        self.line(f"{self.expression(array)} = queue.allocate({size})")

    def _kernel(self, node: Node, program: Program) -> None:
        schedule = program.schedule
        for array in schedule.temporaries:
            self._allocate(array)
        if schedule.results:
            self.line(f"words = queue.mailbox({calls.WORD * len(schedule.results)})")
        for position, array in enumerate(schedule.results):
            self.line(f"{self.expression(array)} = words.view({calls.WORD * position})")
        for launch, code in zip(program.launches, program.loaded):
            arguments = [self._size(launch.programs)]
            arguments += [self._argument(each, schedule.origins) for each in launch.parameters]
            self.line(f"queue.launch({self._constant(code)}, {', '.join(arguments)})")
        if schedule.results:
            classes = self._constant(tuple(result.type.cls for result in node.results))
            self.line(f"{self.expression(node.results)} = read(queue, words, {classes})")
        self._release([*schedule.temporaries, *schedule.results], ())
        for result in node.results:
            self._symbols.bind(result)

    def _argument(self, parameter: Parameter, origins: Mapping[Value, Origin]) -> str:
        if isinstance(parameter, Symbol):
            return self._size(parameter)
        value, attribute = origins.get(parameter, Origin(parameter))
        return self.expression(value) + (f".{attribute}" if attribute else "")

    def _library_call(self, node: Node) -> None:
        self.line(f"operands = ({''.join(f'{self._boxed(v)}, ' for v in node.operands())})")
        if self._may_read_arrays(node):
            self.line("queue.flush()")
        names = [*map(self.expression, node.results)]
        call = f"{self._constant(replay.call_function(node))}(*operands)"
        call = f"{', '.join(names)} = {call}" if names else call
        if node.on_error is None:
            self.line(call)
        else:
            with self._under("try:"):
                self.line(call)
            with self._under("except BaseException as error:"):
                self.line("error.__traceback__ = error.__traceback__.tb_next")
                self.line(self._resume(node, "resume_raising", "error"))
            with self._symbols.scope():
                for result in node.results:
                    self._verify(result, self._resume(node, "resume_after", *names))
        self.line("operands = None")
        for result in node.results:
            self._receive(result)

    def _may_read_arrays(self, node: Node) -> bool:
        """An effect that cannot fail only keeps or compares references, as `self.x = x` does."""
        assert node.call is not None
        if node.call.effect:
            return node.call.can_fail
        operands = (value for value in node.operands() if not isinstance(value.type, ScalarType))
        return any(self._on_device(v) or isinstance(v.type, ObjectType) for v in operands)

    def _verify(self, result: Value, otherwise: str) -> None:
        name, kind = self.expression(result), result.type
        if isinstance(kind, ArrayType):
            cls = self._runner.array_class if self._on_device(result) else np.ndarray
            self.line(f"found = layout({name}, {self._constant(cls)}, {self._constant(kind)})")
            for variable, place in self._symbols.bind(result):
                self.line(f"{variable} = found and found[{place}]")
            expected = self._sizes(result.sizes())
            self.line(f"if found is None or not agrees(found, {expected}): {otherwise}")
        elif kind.cls is not None:
            too_big = f" or not {_fits(name)}" * (kind.cls is int)
            self.line(f"if type({name}) is not {self._constant(kind.cls)}{too_big}: {otherwise}")
            self._symbols.bind(result)
