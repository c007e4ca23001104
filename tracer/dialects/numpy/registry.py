"""The tables of rules, by NumPy's name for the callable: "sum", "linalg.norm", "ndarray.sum".

A rule has the signature of its function, after a `Namespace`. A call that does not fit that
signature, or whose rule raises `NoRule`, is left to the library.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from framefuse.graph.builder import NoRule

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# Emit the primitives that a call is made of, and return its result.
EXPANSIONS: dict[str, Rule] = {}
# Return the shape of a library call's result, or a list with the shape of each; None stands for a
# length that is not known. Listing a function here also says that it returns no view.
SHAPES: dict[str, Rule] = {}

# Python's complaint about arguments that do not fit. Any other TypeError is a fault in the rule.
_BINDING_ERROR = re.compile(r"\S+\(\) (got|takes|missing) ")


def _registrar(table: dict[str, Rule], names: tuple[str, ...]) -> Callable[[R], R]:
    def register(function: R) -> R:
        for name in names:
            assert name not in table, name
            table[name] = function
        return function

    return register


def expands(*names: str) -> Callable[[R], R]:
    return _registrar(EXPANSIONS, names)


def shapes(*names: str) -> Callable[[R], R]:
    return _registrar(SHAPES, names)


def apply_rule(rule: Rule, xp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return rule(xp, *args, **kwargs)
    except TypeError as error:
        if not _BINDING_ERROR.match(str(error)):
            raise
        raise NoRule("the rule does not take these arguments") from None
