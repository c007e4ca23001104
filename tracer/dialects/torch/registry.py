"""The table of rules, and the namespace that rules work in.

A name such as "sum" serves the function, the method and the operator, and the method `sum_` too.
One such as "functional.embedding" serves only that callable. A rule takes the call's arguments
after a `Scope`. torch has accepted them in a trial, so only numbers that vary may need a check. It
returns a term or a sequence of them, whose dtypes and layouts are put right afterwards.

Rules are differentiated as they are written, so each is written to have torch's gradient: at kinks,
and where a plainer formula would give `0 * inf`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from framefuse.graph import ops
from framefuse.graph.builder import Builder, NoRule
from framefuse.graph.sizes import Size
from framefuse.graph.types import TensorType
from framefuse.tracer.dialects.numpy.broadcasting import elementwise
from framefuse.tracer.dialects.numpy.terms import BOOL, FLOAT64, DType, Namespace, Term
from framefuse.tracer.dialects.torch.tensors import torch_dtype

Rule = Callable[..., Any]

EXPANSIONS: dict[str, Rule] = {}

_SHARING_NAMES = ("torch", "Tensor", "functional", "operator")


def expands(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        EXPANSIONS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def find_rule(name: str) -> Rule:
    prefix, _, short = name.partition(".")
    rule = EXPANSIONS.get(name) or (EXPANSIONS.get(short) if prefix in _SHARING_NAMES else None)
    if rule is None:
        raise NoRule("no expansion")
    return rule


class Scope(Namespace):
    """Its other attributes are NumPy's rules. `expected` is what the trial returned."""

    def __init__(self, builder: Builder, expected: Sequence[TensorType]) -> None:
        super().__init__(builder, "torch")
        self.expected, self.device = expected, expected[0].device

    @property
    def result_dtype(self) -> DType:
        return self.expected[0].dtype

    def give_shape_only(self) -> None:
        """The rule goes on, but the library makes the call."""
        self.lowered = False

    def refuse_gradient(self) -> None:
        """The primitives' gradient would not be torch's."""
        if self.expected[0].requires_grad:
            self.give_shape_only()

    def integer(self, x: Any) -> Size:
        if isinstance(x, Term) and x.is_array:
            raise NoRule("a tensor in place of an int")
        return super().integer(x)

    def operand(self, x: Any, dtype: DType | None = None) -> Term:
        """A tensor or a number, in the dtype of the result unless another is given."""
        return self.term(x).to(self.result_dtype if dtype is None else dtype)

    def checked(self, x: Any) -> Term:
        """As `operand`, where torch raises for a number that half precision cannot hold.

        On a GPU the check would make the host wait.
        """
        element = self.expected[0].element
        if is_number(x) and element is torch.float16 and self.device == "cpu":
            size = abs(self.operand(x, FLOAT64))
            self.assume((size <= torch.finfo(element).max) | self.isinf(size))
        return self.operand(x)

    def apply(self, name: str, *operands: Any) -> Term:
        """An elementwise primitive, on operands converted to the dtype of the result."""
        return elementwise(ops.OPS[name], self.result_dtype, *map(self.operand, operands))

    def held(self, x: Term) -> Term:
        """For a term whose share of the gradient is known to cancel out."""
        return elementwise(ops.HELD, x.dtype, x) if self.expected[0].requires_grad else x

    def pick(self, condition: Any, a: Any, b: Any) -> Term:
        choices = self.operand(a), self.operand(b)
        return elementwise(ops.WHERE, self.result_dtype, self.operand(condition, BOOL), *choices)

    def promoted(self, a: Any, b: Any) -> torch.dtype:
        """The dtype in which torch combines two operands."""
        return torch.result_type(*(_sample(self.term(x)) for x in (a, b)))

    def dims(self, dim: Any, x: Term) -> tuple[int, ...]:
        """The axes of a reduction. An empty sequence means all of them, as None does."""
        if not x.ndim:
            raise NoRule("a reduction of a tensor with no axes")
        return self.axes(None if type(dim) in (tuple, list) and not dim else dim, x.ndim)


def is_constant(x: Any, value: Any) -> bool:
    return not isinstance(x, Term) and x == value


def is_number(x: Any) -> bool:
    """Whether it is a number that varies, for which the trial had a stand-in."""
    return isinstance(x, Term) and not x.is_array


def _sample(x: Term) -> Any:
    if x.cls is not None:
        return x.dtype.type(1).item()
    element = getattr(x.operand.type, "element", None) or torch_dtype(x.dtype)
    return torch.empty((0,) * min(x.ndim, 1), dtype=element)
