"""Writes a loop, with its branches and inner loops, as one Triton function.

Lanes go through all the code together. A lane that has jumped is inactive until control gets to
its label, and one that fails sets a flag and stays inactive.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.c.host import costs
from framefuse.backends.plan import kernel as ir
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.triton import complexes, elementwise
from framefuse.backends.triton.lanes import numbers
from framefuse.backends.triton.lanes.registers import RegisterWriter, Unfit
from framefuse.backends.triton.stages import Stage
from framefuse.backends.triton.tiling import Nest, Tile, Tiling
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.ir import Label, Node, Value, dtype_of
from framefuse.graph.ops import OPS
from framefuse.graph.sizes import Condition, Size, Symbol
from framefuse.graph.types import ArrayType, ScalarType

_WARP = 32
_POLL_PERIOD = 1024  # passes of a `while` loop, which might never end in a pass after a failed one
_INT32 = np.dtype(np.int32)


@attrs.frozen
class Spread:
    """A loop whose passes, `extent` at most, go to different lanes if the conditions hold."""

    extent: Size
    conditions: tuple[Condition, ...]


@attrs.frozen
class Surroundings:
    """How a loop meets the rest of the graph.

    flag: an int32 that a lane sets when it fails.
    outputs: for each of the loop's results, an array of no dimensions.
    is_changed: whether the loop may write to an array from before it.
    is_fixed: whether a symbol is bound before it.
    """

    flag: Value
    outputs: Sequence[Value]
    is_changed: Callable[[Value], bool]
    is_fixed: Callable[[Symbol], bool]


def breaks(loop: Node) -> bool:
    assert loop.region is not None
    nodes = list(loop.region.walk())
    inside = {loop.label, *(node.label for node in nodes if node.region is not None)}
    return any(node.op is ops.JUMP and node.label not in inside for node in nodes)


class LaneWriter(RegisterWriter):
    def __init__(
        self,
        loop: Node,
        spread: Mapping[Node, Spread],
        surroundings: Surroundings,
        library: str,
        width: Size = 1,
        per_thread: int = 1,
    ) -> None:
        """There are `width` lanes for each pass of the loops that are spread."""
        assert loop.region is not None
        self._root, self._around, self._flag = loop, surroundings, surroundings.flag
        self._spread_loops = spread
        self._lane = Symbol(lower=0)
        # Lanes in a loop of their own wait for one another, so those take one warp to a program.
        loops = [n for n in (loop, *loop.region.walk()) if n.op is ops.LOOP and n not in spread]
        warps = 4 if all(map(self._is_uniform, loops)) else 1
        lanes = width * sizes.product(each.extent for each in spread.values())
        nest = Nest((Tile(self._lane, lanes, per_thread * warps * _WARP, 0),), {})
        super().__init__(
            Stage(ir.Kernel((), ()), Tiling(nest, {}, 1, warps)), library, surroundings.is_fixed
        )
        self._targets: dict[Label | None, tuple[str, Sequence[Value]]] = {}
        self._made_at: dict[Value, int] = {}  # how many loops deep, for arrays that may be updated
        self._updated_in_loop: set[Value] = set()

    def _kind(self) -> str:
        return "loop"

    def _is_uniform(self, loop: Node) -> bool:
        """Whether every lane takes the same passes, so that none has to ask the others."""
        trips = costs.trips(loop)
        is_fixed = trips is not None and all(map(self._around.is_fixed, sizes.symbols(trips)))
        return is_fixed and not breaks(loop)

    def _body(self) -> None:
        within = self._mask(self._tiles, ())
        self._line(f"nobody = {self._wide(elementwise.constant(np.False_))}")
        self._line(f"active = {within.text if within else 'nobody == 0'}")
        self._work()

    def _work(self) -> None:
        self._node(self._root)
        for output, result in zip(self._around.outputs, self._root.results):
            self._unroll(ir.Kernel((), (ir.Store(output, (), ir.Scalar(result)),)))

    def _region(self, node: Node) -> None:
        assert node.region is not None
        bound = dict(self._bound)
        for inner in node.region.nodes:
            self._node(inner)
        self._bound = bound

    def _node(self, node: Node) -> None:
        writer = _WRITERS.get(node.op)
        if writer is not None:
            writer(self, node)
        elif node.op.kind is ops.Kind.VIEW:
            self._views[node.result] = node
        elif node.op.kind is ops.Kind.ELEMENTWISE:
            self._elementwise(node, node.op)
        else:
            self._checked(node)

    def _fail(self, where: str) -> None:
        failed = self._name(f"active & ({where})", "m")
        self._written[self._flag] = None
        self._line(f"tl.store({self._pointer(self._flag, 0, ())}, 1, {failed})")
        self._line(f"active = active & ({failed} == 0)")

    # Operations

    def _operand(self, item: Any) -> ir.Term:
        return (
            ir.Scalar(item) if isinstance(item, Value) else ir.Constant(dtype_of(item).type(item))
        )

    def _compute(self, node: Node, term: ir.Term) -> None:
        with self._as_numpy():
            self._define(node.result, self._unroll(ir.Kernel((), (), (term,))))

    @contextlib.contextmanager
    def _as_numpy(self) -> Iterator[None]:
        """Scalars follow NumPy's rules whoever owns the arrays."""
        library, self._library = self._library, "numpy"
        yield
        self._library = library

    def _elementwise(self, node: Node, op: ops.Op) -> None:
        operands, dtype = [*map(self._operand, node.args)], node.result.type.dtype
        if not complexes.supports(op, [term.dtype for term in operands], dtype):
            raise Unfit(f"Triton has no {op}")
        self._compute(node, ir.Compute(op, operands, dtype))

    def _checked(self, node: Node) -> None:
        if node.op.kind is not ops.Kind.SCALAR:
            raise Unfit("it calls the library")
        operands = [
            self._name(self._wide(x)) for x in self._texts([*map(self._operand, node.args)])
        ]
        name = f"v{next(self._serial)}"
        if (found := numbers.expressions(node, operands, name)) is None:
            raise Unfit(f"Triton has no {node.op}")
        self._line(f"{name} = {found[0]}")
        self._define(node.result, [name])
        if node.on_error is not None or not node.op.can_fail:
            self._fail(found[1])

    def _check(self, node: Node) -> None:
        (test,) = node.args
        (text,) = self._texts(
            [ir.Holds(test) if isinstance(test, Condition) else self._operand(test)]
        )
        self._fail(f"{text} == 0")

    def _kernel(self, node: Node) -> None:
        texts = self._unroll(node.kwargs["kernel"])
        for result in node.results:
            count = len(self._leaves(result))
            self._define(result, texts[:count])
            del texts[:count]

    def _store_element(self, node: Node) -> None:
        store = ir.Store(node.args[0], tuple(node.kwargs["index"]), self._operand(node.args[1]))
        self._unroll(ir.Kernel((), (store,)))

    def _empty(self, node: Node) -> None:
        self._define(node.result)
        self._made_at[node.result] = self._depth

    # Arrays that meet at a label are copied, which is right only if neither side changes later.

    def _note_update(self, array: Value) -> None:
        if array not in self._made_at:
            raise Unfit("an array with two names is updated")
        if self._depth > self._made_at[array]:
            self._updated_in_loop.add(array)

    def _note_copy(self, value: Value) -> None:
        array, _ = self._locate(value, 0)
        made_at = self._made_at.pop(array, self._depth)
        is_looping = array in self._updated_in_loop and self._depth > made_at
        if is_looping or (array not in self._own and self._around.is_changed(array)):
            raise Unfit("an array with two names is updated")

    def _pass_on(self, targets: Sequence[Value], values: Sequence[Any]) -> None:
        pairs = [(target, value) for target, value in zip(targets, values) if value is not None]
        for _, value in pairs:
            if isinstance(value, Value) and isinstance(value.type, ArrayType):
                self._note_copy(value)
        texts = self._texts([leaf for t, v in pairs for leaf in self._leaves(v, t)])
        for leaf, text in zip((leaf for t, _ in pairs for leaf in self._leaves(t)), texts):
            self._set(self._registers[self._register(leaf)], text)

    # Control flow

    def _open(self, node: Node, targets: Sequence[Value]) -> str:
        """Returns the variable for the lanes that have jumped to the node's label."""
        for value in targets:
            if not isinstance(value.type, ArrayType | ScalarType):
                raise Unfit("it passes Python objects around")
            self._define(value)
        self._targets[node.label] = self._name("nobody", "arrived"), targets
        return self._targets[node.label][0]

    def _jump(self, node: Node) -> None:
        if node.label not in self._targets:
            raise Unfit("it may stop early")
        arrived, targets = self._targets[node.label]
        self._pass_on(targets, node.args)
        self._line(f"{arrived} = {arrived} | active")
        self._line("active = nobody")

    def _if(self, node: Node) -> None:
        (test,) = self._texts([self._operand(node.args[0])])
        taken = f"{test} {'!=' if node.kwargs['expected'] else '=='} 0"
        others = self._name(f"active & (({taken}) == 0)", "m")
        self._line(f"active = active & ({taken})")
        self._region(node)
        self._line(f"active = {others}")

    def _block(self, node: Node) -> None:
        arrived = self._open(node, node.results)
        self._region(node)
        self._line(f"active = {arrived}")
        for result in node.results:
            self._bind(result)

    def _lane_loop(self, node: Node) -> None:
        assert node.region is not None
        counter, *carried = node.region.params
        trips = node.args[0] is not None and self._texts([self._operand(node.args[0])])[0]
        if node in self._spread_loops:
            self._spread_loop(node, counter, str(trips))
            return
        bound, arrived = dict(self._bound), self._open(node, carried)
        self._pass_on(carried, node.args[1:])
        for value in carried:
            self._bind(value)
        step = self._name(elementwise.constant(np.int64(0)), "step")
        finished = self._name("nobody", "finished")

        def begin_pass() -> None:
            if trips:
                self._line(f"{finished} = {finished} | (active & ({step} >= {trips}))")
                self._line(f"active = active & ({step} < {trips})")

        begin_pass()
        if self._is_uniform(node):
            self._line(f"for {step}_count in range({self._size(costs.trips(node)).text}):")  # type: ignore[arg-type]
        else:
            maximum = self._combiner(ir.Reduce(OPS["maximum"], ir.Constant(_INT32.type(0))))
            self._line(f"while fold(active.to(tl.int32), 0, {maximum}, keep_dims=False) > 0:")
        self._depth += 1
        self._line(f"{arrived} = nobody")
        self._define(counter, [step])
        self._region(node)
        self._line(f"active = {arrived}")
        self._line(f"{step} = {step} + 1")
        begin_pass()
        if not trips:
            self._poll(step)
        self._depth -= 1
        self._line(f"active = {finished}")
        self._bound = bound
        for result in node.results:
            self._define(result)
        self._pass_on(node.results, carried)
        for result in node.results:
            self._bind(result)

    def _poll(self, step: str) -> None:
        due = f"active & ({step} % {_POLL_PERIOD} == 0)"
        flag = f"tl.load({self._pointer(self._flag, 0, ())}, {due}, 0, volatile=True)"
        self._line(f"active = active & ({flag} == 0)")

    def _spread_loop(self, node: Node, counter: Value, trips: str) -> None:
        loops, spread = list(self._spread_loops), self._spread_loops[node]
        faster = (self._spread_loops[inner].extent for inner in loops[loops.index(node) + 1 :])
        position = self._lane // sizes.product(faster)
        for text in self._texts([ir.Holds(condition) for condition in spread.conditions]):
            self._fail(f"{text} == 0")
        self._define(counter, self._texts([ir.Index(position % spread.extent)]))
        self._line(f"active = active & ({self._bound[counter.size]} < {trips})")
        self._open(node, ())
        self._region(node)


_WRITERS: Mapping[ops.Op, Callable[[LaneWriter, Node], None]] = {
    KERNEL: LaneWriter._kernel,
    ops.BLOCK: LaneWriter._block,
    ops.CHECK: LaneWriter._check,
    ops.EMPTY: LaneWriter._empty,
    ops.EXIT: lambda writer, node: writer._fail("active"),
    ops.IF: LaneWriter._if,
    ops.JUMP: LaneWriter._jump,
    ops.LOAD: lambda w, node: w._compute(node, ir.Load(node.args[0], tuple(node.kwargs["index"]))),
    ops.LOOP: LaneWriter._lane_loop,
    ops.SIZE: lambda writer, node: writer._compute(node, ir.Index(node.kwargs["size"])),
    ops.STORE: LaneWriter._store_element,
    python_ops.COMPLEX_DIVIDE: lambda writer, node: writer._elementwise(node, OPS["divide"]),
}
