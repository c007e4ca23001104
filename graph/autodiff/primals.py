"""Gives the backward code the values and sizes of the forward code, as they were at the time.

Each is used as it is if it is still there, computed again if that is cheap, and otherwise taped.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from framefuse.graph import ops, python_ops, sizes
from framefuse.graph.autodiff.program import Program, is_complex_part, trips
from framefuse.graph.autodiff.sharing import Sharing
from framefuse.graph.autodiff.tapes import Recorder, Shelf, Tape
from framefuse.graph.autodiff.terms import INT64, Shape, Term, operands
from framefuse.graph.ir import Node, Value, map_leaves
from framefuse.graph.sizes import Expr, Size, Symbol
from framefuse.graph.types import INT, ArrayType, ObjectType, ScalarType

_CHEAP = (ops.EMPTY, ops.IOTA, ops.PACK, ops.CONCATENATE, ops.COMPRESS, python_ops.LIBM)
_SMALL = 64  # elements, up to which a reduction or a product is cheap too
_DEEPEST = 40  # recomputations within one another; the search recurses
_SNAPSHOT_SHARE = 4  # an array is taped whole if at least one part in this many would be read
_LIKELY_PASSES = 16  # of a loop with no trip count

_LIBM_NAMES = {"pow": "power"} | {
    f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()
}


def elementwise_op(node: Node) -> ops.Op:
    """The node's op, with NumPy's twin in place of a function of `math`."""
    if node.op is not python_ops.LIBM:
        return node.op
    return ops.OPS[_LIBM_NAMES.get(node.kwargs["function"], node.kwargs["function"])]


@attrs.define
class Frame:
    """The backward code for a stretch of forward code that runs to its end once it has started.

    sizes: for each symbol of the forward code that is not visible, the size that stands for it, or
    until that is needed the point where it is bound.
    """

    nodes: list[Node]
    sizes: collections.ChainMap[Symbol, Any] = attrs.Factory(collections.ChainMap)
    known: dict[tuple[Value, Node], Any] = attrs.Factory(dict)


class Primals:
    """Whatever it emits goes to the outermost frame that it can, so that it is done only once."""

    def __init__(self, program: Program, sharing: Sharing, recorder: Recorder) -> None:
        self._program, self._sharing, self._recorder = program, sharing, recorder
        self._xp = recorder.xp
        self._frame = Frame(self._xp.nodes)
        self._frames: dict[Node, Frame] = {}
        self._depth = 0

    def frame(self, nodes: list[Node]) -> contextlib.AbstractContextManager[None]:
        """Go on in a new frame, inside the current one, which emits into `nodes`."""
        return self._inside(Frame(nodes, self._frame.sizes.new_child()))

    @contextlib.contextmanager
    def _inside(self, frame: Frame) -> Iterator[None]:
        outer, self._frame = self._frame, frame
        with self._xp.into(frame.nodes):
            yield
        self._frame = outer

    def enter(self, points: Sequence[Node]) -> None:
        """These belong to the current frame."""
        for point in points:
            self._frames[point] = self._frame
            for symbol in self._program.bound_at[point] if self._program.owners[point] else ():
                self._frame.sizes.maps[0].setdefault(symbol, point)

    def count(self, counter: Value, size: Size) -> None:
        self._frame.sizes[counter.size] = size

    # Sizes

    def size(self, size: Size) -> Size:
        known = self._frame.sizes
        return sizes.substitute(
            size, {s: self._symbol(s) for s in sizes.in_order(sizes.symbols(size)) if s in known}
        )

    def shape(self, item: Any) -> Shape:
        return tuple(map(self.size, getattr(getattr(item, "type", None), "shape", ())))

    def _symbol(self, symbol: Symbol) -> Size:
        point = self._frame.sizes[symbol]
        if not isinstance(point, Node):
            return point
        binder = self._program.bound_at[point][symbol]
        with self._inside(self._frames[point]):
            producer = self._program.producer.get(binder)
            if producer is not None and producer.op is ops.COMPRESS:
                self._frame.sizes[symbol] = self._new_symbol(symbol)
                self._frame.known[binder, point] = self._computed(producer)
            else:
                tape = self._recorder.tape(point, INT64)
                with self._recorder.before(point):
                    tape.store(Term(self._xp, self._xp.size_value(symbol)))
                loaded = self._xp.convert(self.load(tape), INT)
                loaded.size = self._frame.sizes[symbol] = self._new_symbol(symbol)
            return self._frame.sizes[symbol]

    def _new_symbol(self, model: Symbol) -> Symbol:
        lower, upper = (
            self.size(bound) if bound is not None and self._is_known(bound) else None
            for bound in (model.lower, model.upper)
        )
        return Symbol(lower=lower, upper=upper)

    def _is_known(self, size: Size) -> bool:
        """Whether the backward code has it without another tape."""
        return not any(isinstance(self._frame.sizes.get(s), Node) for s in sizes.symbols(size))

    # Values

    def load(self, tape: Tape) -> Term:
        return tape.load(self.size)

    def condition(self, branch: Node) -> Term:
        """It is never computed again, where rounding might decide otherwise."""
        flag = branch.args[0]
        return Term(self._xp, flag) if self._program.is_visible(flag) else self.taped(flag, branch)

    def operand(self, item: Any, reader: Node) -> Any:
        """Anything in the arguments of a node, with terms in place of numeric values."""

        def translate(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self.value(leaf, reader)
            return self.size(leaf) if isinstance(leaf, Expr) else leaf

        return map_leaves(translate, item)

    def value(self, value: Value, reader: Node) -> Any:
        """As it was just before `reader`: a term, or a value for an object."""
        program = self._program
        if value.type == INT and not program.is_visible(value) and self._is_known(value.size):
            return Term(self._xp, self._xp.size_value(self.size(value.size)))
        root = program.root(value)
        version = self._sharing.version(root, reader)
        if self._is_there(root, version) and program.is_visible(value):
            return value if isinstance(value.type, ObjectType) else Term(self._xp, value)
        if root in program.optional and not self._is_there(root, version):
            return self._once(value, reader, self.taped)
        if value is not root and not self._is_worth_having(value, reader, value):
            return self._once(value, reader, self.taped)
        if (view := program.view_of(value)) is None:
            return self._once(root, version, self._restored)
        return self._viewed(view, self._whole(view.args[0], reader))

    def _whole(self, value: Value, reader: Node) -> Term:
        """As `value`, by way of its root."""
        if (view := self._program.view_of(value)) is None:
            return self.value(value, reader)
        return self._viewed(view, self._whole(view.args[0], reader))

    def _viewed(self, view: Node, base: Term) -> Term:
        shape = self.shape(view.result)
        if view.op is ops.VIEW:
            return base.view(shape, [self.size(position) for position in view.kwargs["index"]])
        if view.op is ops.RESHAPE:
            return base.reshape(shape)
        if is_complex_part(view):
            return base.part("imag" if view.kwargs["offset"] else "real")
        return self._once(view.result, self._program.birth[view.result], self.taped)

    def _is_there(self, root: Value, version: Node) -> bool:
        return self._program.is_visible(root) and self._sharing.is_final(root, version)

    def _once(self, value: Value, point: Node, make: Any) -> Any:
        frame = self._frames[point]
        if (value, point) not in frame.known:
            with self._inside(frame):
                self.shape(value)  # which may be what makes it
                if (value, point) not in frame.known:
                    frame.known[value, point] = make(value, point)
        return frame.known[value, point]

    def _restored(self, root: Value, version: Node) -> Any:
        if self._is_cheap(root, version):
            return self._computed(self._program.producer[root])
        return self.taped(root, version)

    def _is_cheap(self, root: Value, version: Node) -> bool:
        node = self._program.producer.get(root)
        if node is None or version is not self._program.birth[root] or self._depth > _DEEPEST:
            return False
        if node.op in (ops.LOAD, ops.GATHER):
            return self._is_worth_having(node.args[0], node, root)
        if node.op in (ops.REDUCE, ops.MATMUL):
            return all(_elements(operand) <= _SMALL for operand in node.args)
        is_cheap = node.op in _CHEAP or node.op.kind is ops.Kind.ELEMENTWISE
        return is_cheap and root.type != INT  # which would bind a symbol

    def _is_worth_having(self, array: Value, reader: Node, read: Value) -> bool:
        """Whether to get at the root of an array, rather than tape the part that is read."""
        program = self._program
        root = program.root(array)
        version = self._sharing.version(root, reader)
        if self._is_there(root, version) or (root, version) in self._frames[version].known:
            return True
        count = 0 if root in program.optional else _elements(read)
        for loop in program.loops_around(reader)[len(program.loops_around(version)) :]:
            count *= _LIKELY_PASSES if loop.args[0] is None else sizes.estimate(trips(loop))
        return count * _SNAPSHOT_SHARE >= _elements(root) or self._is_cheap(root, version)

    def _computed(self, node: Node) -> Term:
        xp, kind = self._xp, node.result.type
        self._depth += 1
        args, options = operands(self.operand((node.args, node.kwargs), node))
        self._depth -= 1
        args = [self._as_before(new, old) for new, old in zip(args, node.args, strict=True)]
        if isinstance(kind, ArrayType):
            kind = xp.array_type(kind.dtype, self.shape(node.result))
        op = elementwise_op(node)
        return xp.emit_term(op, *args, type=kind, **(options if op is node.op else {}))

    def _as_before(self, new: Any, old: Any) -> Any:
        """A scalar as the class that it had, since tapes and terms hold NumPy's."""
        if isinstance(old, Value) and isinstance(old.type, ScalarType):
            return self._xp.convert(Term(self._xp, new), old.type)
        return new

    def exactly(self, item: Any, reader: Node) -> Any:
        """As `operand`, for a library call: values of their own types, and no terms."""

        def restore(leaf: Any) -> Any:
            return self._as_before(operands(self.operand(leaf, reader)), leaf)

        return map_leaves(restore, item)

    def taped(self, value: Value, point: Node) -> Any:
        """What the forward code had at that point, by whose frame the current one is enclosed."""
        xp, recorder = self._xp, self._recorder
        if isinstance(value.type, ObjectType):
            shelf = Shelf(recorder, point)
            with recorder.before(point):
                shelf.put(value)
            return shelf.get(value.type, self.size)
        term = Term(xp, value)
        if not self._program.owners[point]:
            with recorder.before(point):
                return term.copy() if term.is_array else term
        tape = recorder.tape(point, term.dtype, term.shape if term.is_array else None)
        with recorder.before(point):
            tape.store(term)
        return self.load(tape)


def _elements(item: Any) -> int:
    return sizes.estimate(getattr(getattr(item, "type", None), "size", 1))
