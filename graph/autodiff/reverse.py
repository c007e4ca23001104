"""Runs through the forward code backwards, and reverses its control flow.

The arm of an `if` never falls through, so a region is a tree of two-way branches with jumps for
leaves. The backward code takes the same branches, and each leaf picks up the adjoints of the values
that its jump defined. A loop runs as many passes as it did, last first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from framefuse.graph import ops, sizes
from framefuse.graph.autodiff.errors import NotDifferentiable
from framefuse.graph.autodiff.program import trips, walk
from framefuse.graph.autodiff.rules import apply_rule
from framefuse.graph.autodiff.rules.lists import shadow_of
from framefuse.graph.autodiff.segments import segments_of
from framefuse.graph.autodiff.sweep import Sweep
from framefuse.graph.autodiff.tapes import Tape
from framefuse.graph.autodiff.terms import BOOL as BOOL_DTYPE
from framefuse.graph.autodiff.terms import INT64, Term
from framefuse.graph.ir import Label, Node, Region, Value
from framefuse.graph.sizes import Size, Symbol
from framefuse.graph.types import BOOL, INT, ArrayType, ObjectType, ScalarType, Type

Arm = Callable[[], Sequence[Any]]  # emits backward code, and returns what it passes on


class Reversal:
    """Across a branch or a pass, the adjoint of an older array stays in its buffer, and that of an
    older scalar is passed along the jump."""

    def __init__(self, sweep: Sweep, *, is_segment: bool = False) -> None:
        self._is_segment = is_segment
        self._sweep, self._xp, self._program = sweep, sweep.xp, sweep.program
        self._primals, self._adjoints = sweep.primals, sweep.adjoints
        # For each label, the adjoints of what its jumps define. One jump gets them, to keep.
        self._arriving: dict[Label | None, Sequence[Any]] = {}

    def run(self, nodes: Sequence[Node]) -> None:
        """For the end of a region, which does not lead away."""
        program = self._program
        forks = (k for k, n in enumerate(nodes) if n.region is not None and program.escapes(n))
        end = next(forks, len(nodes))
        self._primals.enter(nodes[: end + 1])
        if end < len(nodes):
            self._fork(nodes[end], nodes[end + 1 :])
        for node in reversed(nodes[:end]):
            self._xp.location = node.location or self._xp.location
            if node.op is ops.JUMP:
                self._pass_back(node.args, self._arriving[node.label])
            elif node.op in (ops.BLOCK, ops.LOOP):
                self._compound(node, self._departing(self._defined_by(node), may_be_none=True))
            elif node.op is not ops.IF and node is not program.nodes[-1]:
                apply_rule(self._sweep, node)

    def _inner(self, nodes: Sequence[Node]) -> tuple[()]:
        with self._primals.frame(self._xp.nodes):
            self.run(nodes)
        return ()

    def _fork(self, node: Node, rest: Sequence[Node]) -> None:
        """For a node that may jump out, and so skip the rest of its region."""
        assert node.region is not None
        arm, goes_on = node.region.nodes, bool(rest) and not self._program.leads_away(rest)
        if node.op is ops.IF and not goes_on:
            self._inner(arm)
        elif node.op is ops.IF:
            taken = self._primals.condition(node)
            arms = [lambda: self._inner(arm), lambda: self._inner(rest)]
            self._branch(taken, arms[:: 1 if node.kwargs["expected"] else -1], node, [node, *rest])
        elif not goes_on:
            self._compound(node, [None] * len(self._defined_by(node)))
        else:
            self._compound(node, self._if_completed(node, rest))

    def _if_completed(self, node: Node, rest: Sequence[Node]) -> Sequence[Any]:
        """Reverse what follows a block or a loop, if it ran. Returns its results' adjoints."""
        results = self._defined_by(node)
        wanted = [value for value in results if self._adjoints.wants(value)]
        completed = self._record(node, BOOL_DTYPE, True, lambda: False)

        def reverse_rest() -> Sequence[Any]:
            with self._primals.frame(self._xp.nodes):
                self.run(rest)
                return self._departing(wanted)

        arms: list[Arm] = [reverse_rest, lambda: [None] * len(wanted)]
        kinds = self._adjoint_types(wanted, self._program.bound_at[rest[0]])
        found = iter(self._branch(self._primals.load(completed), arms, node, rest, kinds))
        return [next(found) if value in wanted else None for value in results]

    def _record(self, node: Node, dtype: Any, normally: Any, on_escape: Callable[[], Any]) -> Tape:
        """A tape that tells how a block or a loop was left."""
        xp, recorder = self._xp, self._sweep.recorder
        tape = recorder.tape(node, dtype)
        with recorder.before(node):
            tape.store(Term(xp, normally))
        for jump in self._program.escapes(node):
            with recorder.before(jump):
                tape.store(Term(xp, on_escape()))
        return tape

    def _branch(
        self,
        condition: Term,
        arms: Sequence[Arm],
        fork: Node,
        nodes: Sequence[Node],
        kinds: Sequence[Type] = (),
    ) -> Sequence[Value]:
        """Run one arm or the other. Together they reverse `nodes`. Each passes on `kinds`."""
        xp = self._xp
        arrays, scalars = self._older(nodes, fork)
        flag = xp.convert(condition, BOOL)
        before = [self._adjoints.finish(scalar) for scalar in scalars]
        results = tuple(map(Value, [*kinds, *self._adjoint_types(scalars)]))
        block, places = xp.choice(flag)
        block.results = results
        for arm, place in zip(arms, places, strict=True):
            with self._primals.frame(place):
                self._pass_back(scalars, before)
                self._jump(block, arm(), arrays, scalars)
        xp.nodes.append(block)
        self._pass_back(scalars, results[len(kinds) :])
        return results[: len(kinds)]

    def _jump(
        self, target: Node, passed: Sequence[Any], arrays: Sequence[Value], scalars: Sequence[Value]
    ) -> None:
        for array in arrays:
            self._adjoints.of(array).settled()
        args = (*passed, *self._departing(scalars))
        self._xp.nodes.append(Node(ops.JUMP, args, label=target.label))

    def _compound(self, node: Node, adjoints: Sequence[Any]) -> None:
        """For a block or a loop, given the adjoints of its results."""
        assert node.region is not None
        if not any(map(self._adjoints.wants, self._used_in([node]))):
            return
        if node.op is ops.LOOP:
            self._loop(node, adjoints)
        else:
            self._arriving[node.label] = adjoints
            self._inner(node.region.nodes)

    def _loop(self, node: Node, adjoints: Sequence[Any]) -> None:
        assert node.region is not None
        xp, primals = self._xp, self._primals
        counter, *params = node.region.params
        carried = [param for param in params if self._adjoints.wants(param)]
        initial = [g for param, g in zip(params, adjoints, strict=True) if param in carried]
        arrays, scalars = self._older(node.region.nodes, node)
        initial += self._departing(scalars)
        segments = None if self._is_segment else segments_of(self._sweep, node, _reverse_segment)
        if segments is None:
            count, last = self._passes(node)
        else:
            count, last = self._count(segments.count), segments.count - 1
        new_symbols = self._program.bound_at[node.region.nodes[0]]

        def state() -> tuple[Value, ...]:
            kinds = [*self._adjoint_types(carried, new_symbols), *self._adjoint_types(scalars)]
            return tuple(map(Value, kinds))

        body = Region((Value(INT, Symbol(lower=0, upper=last)), *state()))
        loop = Node(ops.LOOP, (count, *initial), {}, state(), body, Label(), location=node.location)
        with primals.frame(body.nodes):
            position = last - body.params[0].size
            arriving = dict(zip(carried, body.params[1:]))
            self._pass_back(scalars, body.params[1 + len(carried) :])
            if segments is None:
                primals.count(counter, position)
                self._arriving[node.label] = [arriving.get(param) for param in params]
                self.run(node.region.nodes)
            else:
                self._pass_back(carried, segments.reverse(position, arriving))
            self._jump(loop, self._departing(carried), arrays, scalars)
        xp.nodes.append(loop)
        starts = [start for param, start in zip(params, node.args[1:]) if param in carried]
        self._pass_back(scalars, loop.results[len(carried) :])
        self._pass_back(starts, loop.results[: len(carried)])

    def _count(self, passes: Size) -> Any:
        return passes if isinstance(passes, int) else self._xp.size_value(passes)

    def _passes(self, loop: Node) -> tuple[Any, Any]:
        """How many passes of a loop began, and the counter of the last."""
        assert loop.region is not None
        xp, counter = self._xp, loop.region.params[0].size
        if not self._program.escapes(loop):
            count = self._primals.size(trips(loop))
            last = count - 1 if counter.upper is None else self._primals.size(counter.upper)
            return self._count(count), last
        tape = self._record(loop, INT64, loop.args[0] or 0, lambda: xp.size_value(counter + 1))
        passes = xp.convert(self._primals.load(tape), INT)
        passes.size = Symbol(lower=0)
        return passes, passes.size - 1

    # Adjoints along jumps

    def _defined_by(self, node: Node) -> Sequence[Value]:
        return node.results or self._program.receivers(node.label)

    def _used_in(self, nodes: Sequence[Node]) -> list[Value]:
        used = (value for node in walk(nodes) for value in node.operands())
        return list(dict.fromkeys(map(self._program.root, used)))

    def _older(self, nodes: Sequence[Node], first: Node) -> tuple[list[Value], list[Value]]:
        """The active arrays and scalars that these nodes use, and that exist before `first`."""
        program, arrays, scalars = self._program, [], []
        for root in filter(self._adjoints.wants, self._used_in(nodes)):
            if (
                root in program.birth
                and program.position[program.birth[root]] > program.position[first]
            ):
                continue
            if isinstance(root.type, ScalarType):
                scalars.append(root)
            elif isinstance(root.type, ArrayType):
                arrays.append(root)
                self._adjoints.of(root).settled()
            else:
                shadow_of(self._sweep, root)
        return arrays, scalars

    def _adjoint_types(self, values: Sequence[Value], changing: Any = ()) -> list[Type]:
        """Each length that is one of the symbols `changing` becomes a symbol of its own."""

        def adjoint_type(kind: Any) -> Type:
            if isinstance(kind, ObjectType):
                why = "a list or another object is replaced in a loop or a branch"
                raise NotDifferentiable(why, self._xp.location, "keep the values in an array")
            if isinstance(kind, ScalarType):
                return self._xp.result_type(kind.dtype, ())
            shape = tuple(
                self._primals.size(n) if sizes.symbols(n).isdisjoint(changing) else Symbol(lower=0)
                for n in kind.shape
            )
            return self._xp.array_type(kind.dtype, shape)

        return [adjoint_type(value.type) for value in values]

    def _departing(self, values: Sequence[Value], *, may_be_none: bool = False) -> list[Any]:
        """Operands for the adjoints of values whose definition has been reached."""
        found: list[Any] = []
        for value in values:
            if may_be_none and not self._adjoints.wants(value):
                found.append(None)
                continue
            (kind,) = self._adjoint_types([value])
            if isinstance(value.type, ArrayType):
                found.append(self._adjoints.give_up(value).operand)
            else:
                total = self._adjoints.finish(value) or self._xp.zero(value.type.dtype)
                found.append(self._xp.convert(total, kind))
        return found

    def _pass_back(self, args: Sequence[Any], adjoints: Sequence[Any]) -> None:
        for arg, g in zip(args, adjoints, strict=True):
            if g is not None and self._adjoints.wants(arg):
                term = g if isinstance(g, Term) else Term(self._xp, g)
                is_array = isinstance(arg.type, ArrayType)
                self._adjoints.add(arg, term.fit(self._primals.shape(arg)), is_given_up=is_array)


def _reverse_segment(sweep: Sweep) -> None:
    Reversal(sweep, is_segment=True).run(sweep.program.nodes)
