"""A call of the user's, together with what a trial showed of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from framefuse.graph.builder import Builder, NoRule
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Expr
from framefuse.graph.types import ArrayType, TensorType
from framefuse.tracer.dialects.numpy.registry import apply_rule
from framefuse.tracer.dialects.torch.modes import Mode
from framefuse.tracer.dialects.torch.probing import Operand, Trial
from framefuse.tracer.dialects.torch.registry import Scope, find_rule
from framefuse.tracer.dialects.torch.tensors import example_size


@attrs.frozen
class TriedCall:
    """name: as `catalogue.qualified_name` gives it.
    operands: the distinct values among the arguments.
    """

    builder: Builder
    mode: Mode
    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Value]
    trial: Trial

    @property
    def short_name(self) -> str:
        return self.name.partition(".")[2]

    @property
    def arrays(self) -> list[Value]:
        return [value for value in self.operands if isinstance(value.type, ArrayType)]

    @property
    def is_static(self) -> bool:
        return is_static(self.operands)

    @property
    def returned(self) -> list[Any]:
        """Each thing that the trial returned: a type, an `Operand` or a constant."""
        return [*flatten(self.trial.returns)]

    @property
    def returned_operand(self) -> Value | None:
        returns = self.trial.returns
        return self.operands[returns.position] if isinstance(returns, Operand) else None

    def apply_rule(self, xp: Scope, name: str = "") -> list[Any]:
        """The terms that the rule for this call, or the one of that name, gives."""
        if not all(isinstance(value.type, TensorType) for value in self.arrays):
            raise NoRule("an array of NumPy's is an operand")
        args = self.args[:1] if self.target is getattr else self.args
        result = apply_rule(find_rule(name or self.name), xp, xp.wrap(args), xp.wrap(self.kwargs))
        terms = [*flatten(result)]
        shapes = [tuple(map(example_size, term.shape)) for term in terms]
        if shapes != [tuple(map(example_size, kind.shape)) for kind in xp.expected]:
            raise NoRule("the rule and the trial disagree")
        return terms

    def rebuild(self, items: list[Any]) -> Any:
        """What the trial returned, with these in place of `returned`."""
        return _rebuild(self.trial.returns, iter(items))


def is_static(operands: list[Value]) -> bool:
    return not any(isinstance(size, Expr) for value in operands for size in value.sizes())


def flatten(structure: Any) -> Iterator[Any]:
    if isinstance(structure, tuple | list):
        for part in structure:
            yield from flatten(part)
    else:
        yield structure


def _rebuild(structure: Any, items: Iterator[Any]) -> Any:
    if isinstance(structure, tuple | list):
        return type(structure)([_rebuild(part, items) for part in structure])
    return next(items)
