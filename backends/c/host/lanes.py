"""Nodes of several passes of a loop at once, one pass in each lane of a vector.

Branches and inner loops run under masks. Nothing here is observable: stores go to variables, and a
check that fails or a float that is not finite only marks the work as void.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.c import kernels
from framefuse.backends.c.host import costs, dependence, ranges, scalars
from framefuse.backends.c.host.writer import INDEX, Writer
from framefuse.backends.c.kernels.spelling import component, suffix
from framefuse.backends.c.kernels.vectors import Vectors, is_approximated
from framefuse.backends.plan.kernel import element_offset
from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.ir import Label, Node, Value, dtype_of
from framefuse.graph.sizes import AXES, Condition, Size
from framefuse.graph.types import INT, ScalarType

Pack = tuple[str, ...]  # the vectors that hold one value, side by side
Mask = Pack | None  # None for all lanes
Element = tuple[Value, Size]  # an array from outside the loop, and an offset into it

BOOL = np.dtype(bool)
_UFUNCS = {
    "pow": "power",
    **{f"a{f}": f"arc{f}" for f in "sin cos tan tan2 sinh cosh tanh".split()},
}
_COMPLEX = frozenset("add subtract multiply negative conjugate where cast real imag".split())
_LONGEST_UNGUARDED = 12  # the cost of an arm that is run without asking whether a lane needs it
_APPROXIMATED_GAIN, _SLOW_GAIN, _LOOP_GAIN = 10, 3, 16


class Unsuited(Exception):
    """The node has no form in lanes."""


@attrs.define
class _Landing:
    values: list[Pack]
    arrived: Pack
    depth: int  # of loops
    is_reached: bool = False


class Lanes:
    """Writes nodes for the passes from `first` on.

    may_load: whether an element may be read ahead of the passes before.
    buffers: the elements that nodes store to, with their values and the lanes that have stored.
    gain: an estimate of the operations saved in each pass.
    """

    def __init__(
        self,
        out: Writer,
        loop: Node,
        vectors: Vectors,
        copies: int,
        first: str,
        is_fixed: ranges.IsFixed,
        may_load: Callable[[Element], bool],
    ) -> None:
        self._out, self._vectors, self._copies, self._first = out, vectors, range(copies), first
        self._counter, self._is_fixed, self._may_load = ranges.counter(loop), is_fixed, may_load
        assert loop.region is not None
        nodes = [loop, *loop.region.walk()]
        self._made = {value for node in nodes[1:] for value in node.results}
        self._made.update(value for node in nodes if node.region for value in node.region.params)
        self._views: dict[Value, Element] = {}
        self._landings: dict[Label | None, _Landing] = {}
        self._loops: list[Node] = []
        self.packs: dict[Value, Pack] = {}
        self.buffers: dict[Element, tuple[Pack, Pack]] = {}
        self.gain = 0
        self.void = out.program.fresh("void")
        self._failed = out.local("m", vectors.c_type(BOOL), "{0}").name
        self._poison = out.local("m", f"ff_vector_{vectors.signed}", "{0}").name

    # Values

    def pack(self, dtype: np.dtype[Any], texts: Iterable[str] | None = None) -> Pack:
        if component(dtype).itemsize > self._vectors.width or dtype.char in "eF":
            raise Unsuited
        texts = ["{0}" for _ in self._copies] if texts is None else texts
        return tuple(self._out.local("w", self._vectors.c_type(dtype), t).name for t in texts)

    def is_sized(self, value: Value) -> bool:
        """Whether it is an int that follows from the counters."""
        return value.type == INT and self.is_known(value.size)

    def is_known(self, size: Size) -> bool:
        counters = {self._counter, *map(ranges.counter, self._loops)}
        return all(map(self._is_fixed, sizes.symbols(size) - counters))

    def _operand(self, operand: Any, dtype: np.dtype[Any] | None = None) -> Pack:
        dtype = dtype or dtype_of(operand)
        if not isinstance(operand, Value) or operand not in self._made:
            return self._splat(self._out.scalar(operand, dtype), dtype)
        if self.is_sized(operand):
            return self._by_lane(operand.size, dtype, "{}")
        if operand not in self.packs:
            raise Unsuited
        return self.packs[operand]

    def _splat(self, text: str, dtype: np.dtype[Any]) -> Pack:
        if component(dtype).itemsize > self._vectors.width or dtype.char in "eF":
            raise Unsuited
        return tuple(self._vectors.splat(text, dtype) for _ in self._copies)

    def _at(self, size: Size, lane: int) -> str:
        with self._out.binding(self._counter, f"({self._first} + {lane})"):
            return self._out.size(size)

    def _by_lane(self, size: Size, dtype: np.dtype[Any], template: str) -> Pack:
        if self._counter not in sizes.symbols(size):
            return self.pack(dtype, self._splat(template.format(self._out.size(size)), dtype))
        count, signed = self._vectors.count, self._vectors.signed
        lanes = (range(copy * count, (copy + 1) * count) for copy in self._copies)
        lists = [", ".join(template.format(self._at(size, k)) for k in some) for some in lanes]
        if dtype == BOOL:
            return self.pack(
                BOOL, (f"ff_vnonzero_{signed}((ff_vector_{signed}){{{x}}})" for x in lists)
            )
        return self.pack(dtype, (f"{{{items}}}" for items in lists))

    def _where(self, mask: Pack, dtype: np.dtype[Any], then: Pack, otherwise: Pack) -> list[str]:
        return self._apply(ops.WHERE, [mask, then, otherwise], [BOOL, dtype, dtype], dtype)

    def _apply(
        self, op: ops.Op, packs: Sequence[Pack], dtypes: Sequence[Any], result: Any
    ) -> list[str]:
        texts = [self._vectors.expression(op, each, dtypes, result) for each in zip(*packs)]
        if None in texts:
            raise Unsuited
        return texts  # type: ignore[return-value]

    def _assign(self, targets: Pack, texts: Iterable[str], operator: str = "=") -> None:
        for target, text in zip(targets, texts, strict=True):
            self._out.line(f"{target} {operator} {text};")

    def _full(self, mask: Mask) -> Pack:
        return mask or self._splat("1", BOOL)

    def _any(self, mask: Pack) -> str:
        return self._vectors.any(f"({' | '.join(mask)})")

    @property
    def is_void(self) -> str:
        return self._any((self._failed, f"ff_vnonzero_{self._vectors.signed}({self._poison})"))

    def _require(self, holds: Iterable[str], mask: Mask) -> None:
        for text, active in zip(holds, self._full(mask)):
            self._out.line(f"{self._failed} |= {active} & ~{text};")

    def _require_finite(self, pack: Pack, dtype: np.dtype[Any], mask: Mask) -> None:
        real = component(dtype)
        for part in (".re", ".im") if dtype.kind == "c" else ("",):
            zeros = tuple(f"({vector}{part} - {vector}{part})" for vector in pack)
            for text in self._where(mask, real, zeros, self._splat("0", real)) if mask else zeros:
                self._out.line(f"{self._poison} |= (ff_vector_{self._vectors.signed}){text};")

    def forget_loops(self) -> None:
        """After `Unsuited`."""
        self._loops.clear()

    def _count(self, gain: int) -> None:
        self.gain += gain * (_LOOP_GAIN if self._loops else 1)

    # Nodes

    def write(self, node: Node, mask: Mask = None) -> Mask:
        """Returns the lanes that go on to the next node."""
        is_safe = node.on_error is None or self._out.is_settled(node)
        if node.op in _CONTROL:
            return _CONTROL[node.op](self, node, mask)
        if node.op is ops.CHECK and (is_safe or not isinstance(node.args[0], Condition)):
            self._require(() if is_safe else self._operand(node.args[0]), mask)
        elif node.op in (ops.VIEW, ops.RESHAPE):
            self.note_view(node)
        elif node.op is ops.STORE:
            self._store(node, mask)
        elif len(node.results) != 1 or not isinstance(node.result.type, ScalarType):
            raise Unsuited
        elif not (is_safe and self.is_sized(node.result) and node.op.kind is not ops.Kind.ARRAY):
            self.packs[node.result] = self._compute(node, mask)
        return mask

    def _compute(self, node: Node, mask: Mask) -> Pack:
        dtype = node.result.type.dtype
        if node.op is ops.LOAD:
            return self.load(self.element(node))
        if node.op is python_ops.EXACT_FLOAT:
            pack = self._elementwise(ops.CAST, node.args, dtype)
            limit = self._splat("0x1p53", dtype)
            size = self._apply(ops.OPS["fabs"], [pack], [dtype], dtype)
            self._require(
                self._apply(ops.OPS["less"], [tuple(size), limit], [dtype] * 2, BOOL), mask
            )
            return pack
        op = node.op
        if op is python_ops.LIBM:
            function = node.kwargs["function"]
            if (limit := scalars.threshold_of_modulus(self._out, node)) is not None:
                return self._modulus_beside(node, limit, mask)
            op = ops.OPS[_UFUNCS.get(function, function)]
        if op.kind is not ops.Kind.ELEMENTWISE or node.kwargs.get("warn_overflow"):
            raise Unsuited
        pack = self._elementwise(op, node.args, dtype)
        if node.op is python_ops.LIBM or node in self._out.program.float_checks:
            if dtype.kind not in "fc":
                raise Unsuited
            self._require_finite(pack, dtype, mask)
        return pack

    def _elementwise(self, op: ops.Op, args: Sequence[Any], dtype: np.dtype[Any]) -> Pack:
        dtypes = list(map(dtype_of, args))
        if op is ops.CAST and not (isinstance(args[0], Value) and args[0] in self._made):
            text = kernels.expression(op, [self._out.scalar(args[0])], dtypes, dtype)
            return self._splat(text, dtype)
        if dtypes[-1].kind == "c" and op.name not in _COMPLEX:
            raise Unsuited
        packs = list(map(self._operand, args))
        if dtype.kind == "c" and op.name == "multiply":  # kernels round this differently
            texts = [f"ff_vplain_product_c128({a}, {b})" for a, b in zip(*packs)]
        else:
            texts = self._apply(op, packs, dtypes, dtype)
        if dtype.kind == "f" and dtype.itemsize < self._vectors.width and op is not ops.CAST:
            self._count(-1)  # to round it
        if dtypes[-1].kind in "fc" and op is not ops.CAST:
            is_slow = op.name in ("divide", "sqrt")
            self._count(
                _APPROXIMATED_GAIN if is_approximated(op, dtype) else _SLOW_GAIN if is_slow else 1
            )
        return self.pack(dtype, texts)

    def _modulus_beside(self, node: Node, limit: Any, mask: Mask) -> Pack:
        dtype = node.result.type.dtype
        operands = zip(*(self._operand(operand, dtype) for operand in (*node.args, limit)))
        decided = self.pack(BOOL)
        calls = (f"ff_vhypot_beside_f64({', '.join(x)}, &{d})" for x, d in zip(operands, decided))
        pack = self.pack(dtype, calls)
        self._require(decided, mask)
        return pack

    # Memory

    def note_view(self, node: Node) -> None:
        origin = dict.fromkeys(AXES[: node.result.type.ndim], 0)
        first = [sizes.substitute(position, origin) for position in node.kwargs.get("index", ())]
        self._views[node.result] = self._element(node.args[0], first)

    def element(self, access: Node) -> Element:
        return self._element(access.args[0], access.kwargs["index"])

    def _element(self, array: Value, index: Sequence[Size]) -> Element:
        root, start = self._views.get(array, (array, 0))
        if root in self._made:
            raise Unsuited
        return root, self._out.simplify(start + (element_offset(array, index) if index else 0))

    def load(self, element: Element) -> Pack:
        array, offset = element
        dtype = array.type.dtype
        if not self.is_known(offset) or not self._may_load(element) or dtype.kind == "c":
            raise Unsuited
        if element in self.buffers:
            return self.pack(dtype, self.buffers[element][0])
        if self.is_run(element):
            cast = f"({self._vectors.c_type(dtype)})"
            return self.pack(dtype, (f"{cast}ff_vload_{call})" for call in self._runs(element)))
        name = self._out.name(array)
        if self._counter in sizes.symbols(offset):
            if any(map(dependence.leaves_early, self._loops)):
                raise Unsuited  # lanes that have left would cost as much as those that have not
            self._count(-1)
        return self._by_lane(offset, dtype, f"{name}[{{}}]")

    def is_run(self, element: Element) -> bool:
        """Whether those of the lanes are next to each other, in a form that vectors can move."""
        parts = sizes.split_linear(element[1], self._counter)
        is_next = (
            parts is not None and parts[0] == 1 and self._counter not in sizes.symbols(parts[1])
        )
        return is_next and element[0].type.dtype.kind in "iuf"

    def _runs(self, element: Element) -> list[str]:
        """For each vector, the end of a load's or a store's name, and its first argument."""
        array, dtype = self._out.name(element[0]), element[0].type.dtype
        kinds = f"{suffix(dtype)}_{self._vectors.suffix(dtype).replace('u', 'i')}"
        starts = (self._at(element[1], copy * self._vectors.count) for copy in self._copies)
        return [f"{kinds}(&{array}[{start}]" for start in starts]

    def store(self, element: Element) -> None:
        lane = self._vectors.suffix(element[0].type.dtype).replace("u", "i")
        for call, vector in zip(self._runs(element), self.buffers[element][0]):
            self._out.line(f"ff_vstore_{call}, (ff_vector_{lane}){vector});")

    def _store(self, node: Node, mask: Mask) -> None:
        dtype = node.args[0].type.dtype
        (values, stored), new = self.buffers[self.element(node)], self._operand(node.args[1], dtype)
        self._assign(values, self._where(mask, dtype, new, values) if mask else new)
        self._assign(stored, self._full(mask), "|=")

    # Control

    def _region(self, nodes: Sequence[Node], mask: Mask) -> None:
        for node in nodes:
            mask = self.write(node, mask)

    def _branch(self, node: Node, mask: Mask) -> Mask:
        assert node.region is not None
        rows = list(zip(self._full(mask), self._operand(node.args[0])))
        holds, fails = (
            self.pack(BOOL, (f"{m} & {sign}{c}" for m, c in rows)) for sign in ("", "~")
        )
        taken, others = (holds, fails) if node.kwargs["expected"] else (fails, holds)
        is_long = (costs.fixed_cost(node) or costs.FUEL) > _LONGEST_UNGUARDED
        has_loop = any(inner.op is ops.LOOP for inner in node.region.walk())
        with self._out.block(f"if ({self._any(taken)})" if is_long or has_loop else ""):
            self._region(node.region.nodes, taken)
        return others

    def _land(self, node: Node, values: Sequence[Value]) -> _Landing:
        if not all(isinstance(value.type, ScalarType) for value in values):
            raise Unsuited
        packs = [self.pack(value.type.dtype) for value in values]
        self._landings[node.label] = _Landing(packs, self.pack(BOOL), len(self._loops))
        return self._landings[node.label]

    def _jump(self, node: Node, mask: Mask) -> Mask:
        if (landing := self._landings.get(node.label)) is None:
            raise Unsuited
        is_first = not landing.is_reached and landing.depth == len(self._loops)
        for argument, target in zip(node.args, landing.values):
            if argument is not None:
                dtype, new = dtype_of(argument), self._operand(argument)
                blends = mask is not None and not is_first
                self._assign(target, self._where(mask, dtype, new, target) if blends else new)  # type: ignore[arg-type]
        self._assign(landing.arrived, self._full(mask), "|=")
        landing.is_reached = True
        return mask

    def _block(self, node: Node, mask: Mask) -> Mask:
        assert node.region is not None
        landing = self._land(node, node.results)
        self._region(node.region.nodes, mask)
        self.packs.update(zip(node.results, landing.values))
        return landing.arrived if dependence.leaves_early(node) else mask

    def _loop(self, node: Node, mask: Mask) -> Mask:
        assert node.region is not None
        out, count, (counter, *carried) = self._out, costs.trips(node), node.region.params
        if count is not None and (
            self._counter in sizes.symbols(count) or not self.is_known(count)
        ):
            raise Unsuited
        if not all(isinstance(value.type, ScalarType) for value in carried):
            raise Unsuited
        packs = [
            self.pack(value.type.dtype, None if initial is None else self._operand(initial))
            for value, initial in zip(carried, node.args[1:])
        ]
        self.packs.update([*zip(carried, packs), *zip(node.results, packs)])
        active = self.pack(BOOL, self._full(mask)) if dependence.leaves_early(node) else None
        if active and count is None:  # a pass that is done has other inputs now
            ahead = self._by_lane(self._counter, BOOL, f"{{}} >= {out.name(self._counter)}")
            self._assign(active, ahead, "&=")
        position = out.program.fresh("v")
        test = "" if count is None else f"{position} < {out.size(count)}"
        self._loops.append(node)
        with out.block(f"for ({INDEX} {position} = 0; {test}; {position}++)"):
            with out.binding(counter.size, position):
                if costs.fixed_cost(node) is None:  # void work may never end
                    cost = costs.pass_cost(node.region) * len(self._copies)
                    out.spend(str(cost), f"if ({self.is_void}) goto {self.void};")
                landing = self._land(node, carried)
                self._region(node.region.nodes, active or mask)
            for pack, values in zip(packs, landing.values):
                self._assign(pack, values)
            if active:
                self._assign(active, landing.arrived)
                out.line(f"if (!{self._any(active)}) break;")
        self._loops.pop()
        return active or mask


_CONTROL: dict[ops.Op, Callable[[Lanes, Node, Mask], Mask]] = {
    ops.IF: Lanes._branch,
    ops.JUMP: Lanes._jump,
    ops.BLOCK: Lanes._block,
    ops.LOOP: Lanes._loop,
}
