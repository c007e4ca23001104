"""Turns each distinct group into a function that does what its calls do."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from framefuse.backends.torch import attention, costs
from framefuse.backends.torch.groups import Group
from framefuse.backends.torch.kernels import Batch, Computation, with_rounding
from framefuse.backends.torch.launch import launcher
from framefuse.graph.ir import Value
from framefuse.graph.printer import callable_name


class Fuser:
    """What `partition` asks for the groups of one graph."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name, self._forward, self._backward = name, Batch(settings), Batch(settings)
        self._known: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, group: Group, overlapping: frozenset[Value]) -> Callable[..., Any] | None:
        if not costs.is_worth_fusing(group):
            return None
        key = group.key(), tuple(value in overlapping for value in group.inputs)
        if key not in self._known:
            self._known[key] = self._compile(group, overlapping)
        return self._known[key]

    def finish(self) -> None:
        """No function of its making may be called before this."""
        self._forward.compile()

    def made(self, function: object) -> bool:
        is_attention = type(function).__module__.startswith(attention.__name__)
        return is_attention or any(function is each for each in self._known.values())

    def _compile(self, group: Group, overlapping: frozenset[Value]) -> Callable[..., Any]:
        name = f"{_describe(group)} in {self._name}"
        outputs = [(value, value.type) for value in group.outputs]
        primitives = with_rounding(group.primitives)
        work = Computation(
            group.device, group.symbols, group.inputs, primitives, outputs, overlapping
        )
        calls, skipped = group.as_graph().replay, len(group.symbols)

        def by_torch(*arguments: Any) -> tuple[Any, ...]:
            return calls(*arguments[skipped:])[1:]

        kernel = self._forward.promise(work, name)
        function = launcher(
            work, kernel, by_torch, written=group.written, checks_gradients=not group.is_recorded
        )
        if group.is_recorded:
            from framefuse.backends.torch.gradients import Backward, recorded  # slow to import

            function = recorded(function, Backward(work, by_torch, name, self._backward))
        function.__qualname__ = _describe(group)
        return function


def _describe(group: Group) -> str:
    names = (callable_name(node.call.target) for node in group.nodes if node.call)
    return f"fused[{', '.join(name.rpartition('.')[2] for name in names)}]"
