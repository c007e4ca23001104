"""How the modelling of a step ends when it has no result. The state is as before the step."""

from __future__ import annotations

from collections.abc import Hashable

from framefuse.graph.ir import Value
from framefuse.tracer.variables import Object


class GraphBreak(Exception):
    """The interpreter must run this step.

    why, remedy: for the user, each a phrase with no capital or full stop.
    needs_constant: it might not happen if the loops around it were unrolled.
    """

    def __init__(self, why: str, remedy: str = "", *, needs_constant: bool = False) -> None:
        super().__init__(why)
        self.why, self.remedy, self.needs_constant = why, remedy, needs_constant


class LeaveToRaise(Exception):
    """This step raises. The interpreter runs it, for the exact exception; that is no break."""


class Raised(Exception):
    """This step raises `error`, and the tracer follows it to its handler.

    is_new: the step has changed nothing, so the interpreter could still run it instead.
    """

    def __init__(self, error: Object, *, is_new: bool = True) -> None:
        self.error, self.is_new = error, is_new


class Fork(Exception):
    """The step depends on a run-time bool. It is modelled again on a path for each answer."""

    def __init__(self, condition: Value, nested: bool = True) -> None:
        self.condition = condition
        self.nested = nested  # the answer whose path comes first, and goes in the arm of the `if`


class Restart(Exception):
    """Trace again from the start, with a break wherever `culprit` would be inlined."""

    def __init__(self, culprit: Hashable, why: str, *, needs_constant: bool = False) -> None:
        self.culprit, self.why, self.needs_constant = culprit, why, needs_constant


class OverBudget(Exception):
    """Tracing has taken too many steps, or the graph too many nodes. The frame is given up."""
