"""The state of one backward pass, and what a rule sees of the node that it reverses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from framefuse.graph.autodiff.activity import active_values
from framefuse.graph.autodiff.adjoints import Adjoints
from framefuse.graph.autodiff.primals import Primals
from framefuse.graph.autodiff.program import Program
from framefuse.graph.autodiff.sharing import Sharing
from framefuse.graph.autodiff.tapes import Recorder
from framefuse.graph.autodiff.terms import Emitter, Shape, Term
from framefuse.graph.ir import Node, Value

NameOf = Callable[[Any], str | None]  # NumPy's name for a callable: "sort", "linalg.solve"


class Sweep:
    """shadows: for each active list, the list of its items' adjoints.

    updates: additions whose first operand keeps the adjoint that it has, as in `a += b`.
    """

    def __init__(
        self,
        program: Program,
        sharing: Sharing,
        xp: Emitter,
        outputs: Sequence[Value],
        constants: Collection[Value],
        name_of: NameOf,
    ) -> None:
        self.program, self.sharing, self.xp, self.name_of = program, sharing, xp, name_of
        self.active = active_values(program, outputs, constants, sharing.changed)
        self.recorder = Recorder(program, xp)
        self.primals = Primals(program, sharing, self.recorder)
        self.adjoints = Adjoints(program, self.primals, xp, self.active)
        self.shadows: dict[Value, Value] = {}
        self.updates: set[Node] = set()


class Forward:
    """One node of the forward code. Its values cost nothing until a rule asks for them."""

    def __init__(self, sweep: Sweep, node: Node) -> None:
        self.sweep, self.node, self.xp = sweep, node, sweep.xp
        self.adjoints = sweep.adjoints

    def get(self, item: Any) -> Any:
        """Something among the node's arguments, with terms in place of values."""
        return self.sweep.primals.operand(item, self.node)

    def arg(self, position: int) -> Term:
        found = self.get(self.node.args[position])
        return found if isinstance(found, Term) else Term(self.xp, found)

    def shape(self, position: int) -> Shape:
        return self.sweep.primals.shape(self.node.args[position])

    def wants(self, position: int) -> bool:
        return self.adjoints.wants(self.node.args[position])

    def add(self, position: int, g: Term) -> None:
        self.adjoints.add(self.node.args[position], g)

    x = functools.cached_property(lambda self: self.arg(0))
    y = functools.cached_property(lambda self: self.arg(1))
    z = functools.cached_property(lambda self: self.arg(2))

    @functools.cached_property
    def result(self) -> Term:
        return self.sweep.primals.value(self.node.result, self.sweep.program.following[self.node])
