"""How a library call is reversed: by one more library call, to a NumPy function of ours.

A rule has the signature of its function, after `xp`, `g` and `result`. `xp` is NumPy or CuPy, and
for a function with several results `g` and `result` are tuples. It returns, for each parameter that
it is `by`, the adjoint or a function that computes it. A call that does not fit has no rule.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from framefuse.graph.autodiff.program import is_random_stream
from framefuse.graph.autodiff.rules.special import namespace
from framefuse.graph.autodiff.sweep import Forward
from framefuse.graph.autodiff.terms import Shape, Term, operands
from framefuse.graph.ir import Node, Value, leaves
from framefuse.graph.types import ArrayType, ObjectType

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = dict[str, Any]


@attrs.frozen
class Rule:
    """by: the parameters that it has adjoints for.

    is_linear: it reads no more than the shapes of those, and nothing of the result.
    accepts: whether it covers a call, given its arguments by name.
    """

    function: Callable[..., Any]
    signature: inspect.Signature
    by: tuple[str, ...]
    is_linear: bool
    accepts: Callable[[Arguments], bool]

    def arguments(self, node: Node) -> Arguments:
        args = [arg for arg in node.args if not is_random_stream(arg)]
        bound = self.signature.bind(None, None, None, *args, **node.kwargs)
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[3:])

    def covers(self, node: Node, wants: Callable[[Any], bool]) -> bool:
        try:
            given = self.arguments(node)
        except TypeError:
            return False
        others = leaves([given[name] for name in given if name not in self.by])
        is_plain = is_typed(node) and not node.writes
        return is_plain and not any(map(wants, others)) and self.accepts(given)


RULES: dict[str, Rule] = {}


def reverses(
    *names: str,
    by: str,
    is_linear: bool = False,
    accepts: Callable[[Arguments], bool] = lambda given: True,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        rule = Rule(function, inspect.signature(function), tuple(by.split()), is_linear, accepts)
        RULES.update(dict.fromkeys(names, rule))
        return function

    return register


def is_typed(node: Node) -> bool:
    values = (value for value in (*node.operands(), *node.results) if not is_random_stream(value))
    return not any(isinstance(value.type, ObjectType) for value in values)


def is_real(given: Arguments) -> bool:
    return all(v.type.dtype.kind != "c" for v in leaves(given) if isinstance(v, Value))


def shape_of(item: Any) -> Shape:
    """Of an argument of a call: a value, a constant, or nested sequences of them."""
    if type(item) in (list, tuple):
        return (len(item), *shape_of(item[0])) if item else (0,)
    return getattr(getattr(item, "type", None), "shape", ())


@attrs.frozen(eq=False, repr=False)
class _Pullback:
    """The target of the backward call.

    wanted: for each result, the parameter and the subscripts that lead to its value, and its dtype.
    """

    name: str
    rule: Rule
    wanted: Sequence[tuple[int, tuple[int, ...], np.dtype[Any]]]

    def __repr__(self) -> str:
        return f"gradient of {self.name}"

    def __call__(self, g: Any, result: Any, given: Arguments, shapes: Any) -> list[Any]:
        rule, xp = self.rule, namespace(leaves(g)[0])
        first = dict(zip(rule.signature.parameters, (xp, g, result)))
        bound = inspect.BoundArguments(rule.signature, first | given)  # type: ignore[arg-type]
        found = rule.function(*bound.args, **bound.kwargs)
        parts = list(found) if len(rule.by) > 1 else [found]
        adjoints = []
        for (position, path, dtype), shape in zip(self.wanted, shapes, strict=True):
            if callable(part := parts[position]):
                part = parts[position] = part()
            for step in path:
                part = part[step]
            part = _summed_to(xp.asarray(part), shape)
            adjoints.append(xp.array(part if dtype.kind == "c" else part.real, dtype, order="C"))
        return adjoints


def _summed_to(g: Any, shape: tuple[int, ...]) -> Any:
    extra = g.ndim - len(shape)
    stretched = [k for k, n in enumerate(shape, extra) if n == 1 and g.shape[k] != 1]
    axes = (*range(extra), *stretched)
    return (g.sum(axes) if axes else g).reshape(shape)


def apply(rule: Rule, name: str, p: Forward) -> None:
    xp, node, primals = p.xp, p.node, p.sweep.primals
    found = [p.adjoints.finish(result) for result in node.results]
    if not any(found):
        return

    def lengths(item: Any) -> tuple[Any, ...]:
        shape = map(primals.size, shape_of(item))
        return tuple(n if isinstance(n, int) else xp.size_value(n) for n in shape)

    given = rule.arguments(node)
    wanted = [
        (position, path, value)
        for position, parameter in enumerate(rule.by)
        for path, value in _paths(given[parameter])
        if p.adjoints.wants(value)
    ]
    values = [value for *_, value in wanted]
    gs = [
        (g or xp.zero(result.type.dtype)).copy(primals.shape(result))
        for g, result in zip(found, node.results, strict=True)
    ]
    after = p.sweep.program.following[node]
    results = None if rule.is_linear else _one_or_all(primals.exactly(node.results, after))
    for key, item in given.items():
        is_unread = rule.is_linear and key in rule.by
        given[key] = lengths(item) if is_unread else primals.exactly(item, node)
    target = _Pullback(name, rule, [(k, path, value.type.dtype) for k, path, value in wanted])
    args = (_one_or_all(operands(gs)), results, given, [*map(lengths, values)])
    kinds = [xp.array_type(value.type.dtype, primals.shape(value)) for value in values]
    for value, g in zip(values, xp.library_call(target, args, {}, kinds), strict=True):
        p.adjoints.add(value, Term(xp, g), is_given_up=isinstance(value.type, ArrayType))


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _paths(item: Any, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Any]]:
    if type(item) not in (list, tuple):
        return [(path, item)]
    return [found for k, part in enumerate(item) for found in _paths(part, (*path, k))]
