"""Writes a loop whose passes are independent as work on whole arrays, before it is reversed.

The reverse of a loop over elements adds to its neighbours' adjoints, so each pass waits for the
last. The reverse of the same work on slices is a stencil again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.program import Program, has_memory, trips
from framefuse.graph.autodiff.sharing import Sharing
from framefuse.graph.autodiff.terms import Emitter, Term, operands
from framefuse.graph.autodiff.windows import Window, window_of
from framefuse.graph.builder import can_fail
from framefuse.graph.ir import Node, Value, leaves
from framefuse.graph.sizes import AXES, Expr, Size
from framefuse.graph.types import INT, ObjectType

_FEWEST_PASSES = 16  # a shorter loop is as fast in scalars

_INDEXING = (ops.VIEW, ops.LOAD, ops.STORE, ops.GATHER)


class _Unsuited(Exception):
    """The loop stays as it is."""


def is_candidate(node: Node) -> bool:
    """Whether it is a counted loop of straight code, that cannot fail and carries nothing."""
    if node.op is not ops.LOOP or len(node.args) != 1 or node.args[0] is None:
        return False
    *body, last = node.region.nodes  # type: ignore[union-attr]
    return (
        last.op is ops.JUMP
        and last.label is node.label
        and sizes.nonnegative(trips(node))
        and sizes.estimate(trips(node)) >= _FEWEST_PASSES
        and all(map(_is_plain, body))
    )


def _is_plain(node: Node) -> bool:
    if (call := node.call) is not None:
        is_pure = call.expansion is not None and not (call.can_fail or call.effect)
        return is_pure and not any(map(has_memory, (*node.operands(), *node.results)))
    return node.op.kind is not ops.Kind.CONTROL and not can_fail(node)


def widened(loop: Node, program: Program, sharing: Sharing, xp: Emitter) -> list[Node] | None:
    """Primitives that do what a candidate does, if there are any."""
    nodes: list[Node] = []
    try:
        with xp.into(nodes):
            _Widening(loop, program, sharing, xp).run()
    except _Unsuited:
        return None
    return nodes


class _Widening:
    """Each value that varies from pass to pass gets a first axis, along the passes."""

    def __init__(self, loop: Node, program: Program, sharing: Sharing, xp: Emitter) -> None:
        assert loop.region is not None
        self._program, self._sharing, self._xp = program, sharing, xp
        self._body, self._passes = loop.region.nodes[:-1], trips(loop)
        self._counter = loop.region.params[0].size
        self._wide: dict[Value, Term] = {}
        self._written = {program.root(value) for node in self._body for value in node.writes}

    def run(self) -> None:
        self._check_independence()
        for node in self._body:
            self._xp.location = node.location
            if any(self._mentions(getattr(v.type, "shape", ())) for v in node.results):
                raise _Unsuited
            if not self._varies(node):
                self._xp.nodes.append(node)
            elif not all(self._is_position(value) for value in node.results) or node.writes:
                self._widen(node)

    def _check_independence(self) -> None:
        """Each pass must keep to its own layer, along some axis, of each array that is written."""
        program, inside = self._program, set(self._body)
        used = {program.root(value) for node in self._body for value in node.operands()}
        if any(len(used & self._sharing.changed[node]) > 1 for node in self._body if node.writes):
            raise _Unsuited
        for root in self._written:
            windows = [
                self._window(node, value)
                for node in self._body
                for value in node.operands()
                if node.op is not ops.VIEW and program.root(value) is root
            ]
            layers = (set(positions) for positions in zip(*(each.index for each in windows)))
            if program.producer.get(root) in inside or not any(map(self._is_own_layer, layers)):
                raise _Unsuited

    def _window(self, node: Node, array: Value) -> Window:
        base = array
        while (view := self._program.view_of(base)) is not None:
            if view.op is not ops.VIEW:
                raise _Unsuited
            base = view.args[0]
        if isinstance(array.type, ObjectType):
            raise _Unsuited
        window = window_of(self._program, array)
        if node.op not in _INDEXING or array is not node.args[0]:
            return window
        return Window((), window.at(_index(node)))

    def _is_own_layer(self, positions: set[Size]) -> bool:
        position, *others = positions
        slope, rest = sizes.split_linear(position, self._counter) or (0, 0)
        is_fixed = sizes.symbols(rest).isdisjoint([*AXES, self._counter])
        return not others and isinstance(slope, int) and slope != 0 and is_fixed

    def _mentions(self, structure: Any) -> bool:
        return any(isinstance(s, Expr) and self._counter in s.symbols for s in leaves(structure))

    def _is_position(self, value: Value) -> bool:
        return value.type == INT and self._mentions(value.size)

    def _varies(self, node: Node) -> bool:
        return (
            node.op is ops.LOAD  # with no passes, its index may be out of range
            or self._mentions((node.args, node.kwargs, [value.size for value in node.results]))
            or any(value in self._wide or self._is_position(value) for value in node.operands())
        )

    def _widen(self, node: Node) -> None:
        xp = self._xp
        if node.call is not None or any(value.type == INT for value in node.results):
            raise _Unsuited
        if node.op is ops.STORE:
            self._part(node, ()).assign(self._operand(node.args[1], 0))
        elif node.op is ops.ASSIGN and not node.kwargs:
            target, source = node.args
            self._wide[target].assign(self._operand(source, target.type.ndim))
        elif node.op in _INDEXING:
            part = self._part(node, _shape(node.result))
            is_overwritten = self._program.root(node.args[0]) in self._written
            is_copied = node.op is ops.GATHER or (node.op is ops.LOAD and is_overwritten)
            self._wide[node.result] = part.copy() if is_copied else part
        elif node.op is ops.IOTA:
            shape = (self._passes, *_shape(node.result))
            iota = xp.iota(shape, self._moved(node.kwargs["size"]))
            self._wide[node.result] = iota.to(node.result.type.dtype)
        elif node.op.kind is ops.Kind.ELEMENTWISE and not node.kwargs:
            shape = _shape(node.result)
            args = operands([self._operand(arg, len(shape)) for arg in node.args])
            kind = node.result.type.dtype
            self._wide[node.result] = xp.new(
                node.op, *args, dtype=kind, shape=(self._passes, *shape)
            )
        else:
            raise _Unsuited

    def _moved(self, size: Size) -> Size:
        return sizes.substitute(size, {self._counter: AXES[0]} | dict(zip(AXES, AXES[1:])))

    def _part(self, node: Node, shape: Sequence[Size]) -> Term:
        """What a node picks from its first operand in all the passes; if it can be, as a view."""
        array, index = node.args[0], [*map(self._moved, _index(node))]
        base = self._wide.get(array)
        if base is None:
            base = Term(self._xp, array)
        else:
            index.insert(0, AXES[0])
        window = Window((self._passes, *shape), tuple(index))
        steps = (sizes.split_linear(position, AXES[0]) or (AXES[0],) for position in index)
        if window.is_affine and all(sizes.symbols(step[0]).isdisjoint(AXES) for step in steps):
            return base.view(window.shape, index)
        if node.op in (ops.VIEW, ops.STORE) and self._program.root(array) in self._written:
            raise _Unsuited
        return base.gather(window.shape, index, checked=False)

    def _operand(self, item: Any, rank: int) -> Term:
        """One that broadcasts against the passes and `rank` more axes."""
        if isinstance(item, Value) and self._is_position(item):
            term = self._xp.iota((self._passes,), self._moved(item.size))
        elif isinstance(item, Value) and item in self._wide:
            term = self._wide[item]
        else:
            term = Term(self._xp, item)
            return term.to(term.dtype)
        if term.ndim > rank + 1:
            raise _Unsuited
        return term.with_axes(range(1, rank + 2 - term.ndim))


def _shape(value: Value) -> tuple[Size, ...]:
    return getattr(value.type, "shape", ())


def _index(node: Node) -> Sequence[Size]:
    index = node.args[1:] if node.op is ops.GATHER else node.kwargs["index"]
    if any(isinstance(item, Value) for item in index) or node.kwargs.keys() - {"index", "checked"}:
        raise _Unsuited
    return index
