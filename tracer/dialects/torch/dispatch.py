"""Takes a call to the first of these that can have it: its type, an expansion, the library."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from framefuse.graph.builder import Builder, NoRule, WouldRaise
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.sizes import Expr
from framefuse.graph.types import BOOL, INT, ArrayType, ObjectType, ScalarType
from framefuse.runtime.tensors import PLAIN_CLASSES
from framefuse.tracer.dialects.torch import catalogue
from framefuse.tracer.dialects.torch.calls import TriedCall, is_static
from framefuse.tracer.dialects.torch.expansion import add_expanded
from framefuse.tracer.dialects.torch.library import add_library_call
from framefuse.tracer.dialects.torch.modes import Mode
from framefuse.tracer.dialects.torch.probing import Refused, try_call
from framefuse.tracer.dialects.torch.queries import QUERIES
from framefuse.tracer.dialects.torch.tensors import is_tensor

_CONVERSIONS = (len, abs, bool, int, float, complex, pow, divmod)
_NEEDS_CONSTANT = "a number that depends on the data is needed while tracing"


@attrs.define
class TorchDialect:
    """torch's functions, methods and operators. A call may change `mode`."""

    mode: Mode

    @staticmethod
    def knows(target: object) -> bool:
        return catalogue.qualified_name(target) is not None

    def call(
        self,
        builder: Builder,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if self.mode.is_intercepted:
            raise NoRule("a mode or a transform of torch's is active")
        name, args, kwargs = _name(target, args), tuple(args), dict(kwargs)
        short_name = name.partition(".")[2]
        operands = [*dict.fromkeys(x for x in leaves((args, kwargs)) if isinstance(x, Value))]
        if short_name in QUERIES and args and is_tensor(args[0]):
            if len(operands) > 1:
                raise NoRule(_NEEDS_CONSTANT)
            return self._query(builder, short_name, target, args, kwargs)
        _check_operands(name, operands)
        try:
            trial = try_call(self.mode, target, args, kwargs, operands)
        except Refused as error:
            is_certain = is_static(operands) and all(map(is_tensor, operands))
            raise (WouldRaise if is_certain else NoRule)(f"torch says: {error}") from None
        if short_name in catalogue.CHECKS_VALUES:
            trial = attrs.evolve(trial, reads_values=False)
        if short_name in catalogue.READS_VALUES or _hides_sizes(name, operands):
            trial = attrs.evolve(trial, reads_values=True)
        result = _add(TriedCall(builder, self.mode, name, target, args, kwargs, operands, trial))
        if trial.changes_gradients:
            self.mode = attrs.evolve(self.mode, gradients_vary=True)
        return result

    def _query(self, builder: Builder, name: str, target: Any, args: Any, kwargs: Any) -> Any:
        if name == "requires_grad" and self.mode.gradients_vary:
            return builder.library_call(target, args, {}, BOOL, effect=True)
        try:
            answer = QUERIES[name](args[0].type, *(() if target is getattr else args[1:]), **kwargs)
        except (IndexError, TypeError) as error:
            raise WouldRaise(str(error)) from None

        def expand() -> Any:
            return map_leaves(lambda n: builder.size_value(n) if isinstance(n, Expr) else n, answer)

        return builder.call(target, args, kwargs, expand)


def _name(target: Any, args: Sequence[Any]) -> str:
    if target is getattr and (args[1] in QUERIES or args[1] in catalogue.PROPERTIES):
        return f"Tensor.{args[1]}"
    if getattr(target, "__module__", None) == "_operator" or target in _CONVERSIONS:
        if not is_tensor(args[0]) and isinstance(getattr(args[0], "type", None), ArrayType):
            raise NoRule("an operator of NumPy's is applied to a tensor")
        return f"operator.{target.__name__.rstrip('_')}"
    if target in catalogue.CONSTRUCTORS:
        return "torch.Tensor"
    if (name := catalogue.qualified_name(target)) is None:
        raise NoRule("it does more than compute with tensors")
    return name


def _check_operands(name: str, operands: Sequence[Value]) -> None:
    prefix, _, short_name = name.partition(".")
    is_arithmetic = prefix == "operator" and not short_name.endswith("item")
    for kind in (value.type for value in operands):
        if isinstance(kind, ObjectType):
            raise NoRule("the type of an operand is not known while tracing")
        if isinstance(kind, ArrayType) and kind.library not in ("torch", "numpy"):
            raise NoRule("the arrays belong to different libraries")
        if isinstance(kind, ScalarType) and kind != INT and not is_arithmetic:
            # A trial has no value for it, and it might be a length, an axis or an option.
            if kind.dtype.kind in "biu" or short_name in catalogue.NEEDS_FLOATS:
                raise NoRule(_NEEDS_CONSTANT)


def _hides_sizes(name: str, operands: Sequence[Value]) -> bool:
    """Whether an operand that is not a tensor may hold what the result's shape follows from."""
    others = [value.type for value in operands if not is_tensor(value) and value.type != INT]
    if name.startswith("ops."):
        return bool(others)
    is_converted = name.partition(".")[2] in catalogue.CONVERTS_ARRAYS
    return not is_converted and any(
        isinstance(k, ArrayType) and k.dtype.kind != "f" for k in others
    )


def _add(call: TriedCall) -> Any:
    if _does_nothing(call):
        return call.returned_operand
    with contextlib.suppress(NoRule, WouldRaise):
        return add_expanded(call)
    return add_library_call(call)


def _does_nothing(call: TriedCall) -> bool:
    """Whether it returns an operand as it is, and would for any strides, sizes and numbers."""
    trial, name = call.trial, call.short_name
    if call.returned_operand is None or trial.writes or trial.changes_gradients:
        return False
    by_layout = name == "contiguous" or "memory_format" in call.kwargs
    by_state = name.endswith("_") or name.startswith("resolve_")
    is_plain = all(is_tensor(v) and v.type.cls in PLAIN_CLASSES for v in call.operands)
    return is_plain and not (by_layout or by_state or trial.is_random or trial.reads_values)
