"""Random draws. Each is a library call with an effect, so the streams are NumPy's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framefuse.graph.builder import NoRule
from framefuse.graph.ir import Value, leaves, map_leaves
from framefuse.graph.types import ArrayType, ObjectType
from framefuse.tracer.dialects.numpy import catalogue
from framefuse.tracer.dialects.numpy.broadcasting import broadcast_shapes
from framefuse.tracer.dialects.numpy.catalogue import Entry
from framefuse.tracer.dialects.numpy.registry import Rule
from framefuse.tracer.dialects.numpy.terms import Namespace, Shape

CONSTRUCTORS = ("random.default_rng", "random.Generator", "random.RandomState")
_SYNONYMS = {"ranf": "random_sample", "sample": "random_sample"}
_BY_LENGTHS = ("random.rand", "random.randn")
# Draws of vectors, by the parameter that has a vector's length.
_VECTORS = {
    "random.dirichlet": "alpha",
    "random.multinomial": "pvals",
    "random.multivariate_normal": "mean",
    "random.multivariate_hypergeometric": "colors",
}
_OPTIONS = ("self", "size", "dtype", "out", "method", "endpoint")


def constructed_class(name: str) -> type:
    return np.random.RandomState if name == "random.RandomState" else np.random.Generator


def given_generator(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value | None:
    """The argument of `default_rng`, if it is one that comes back as it is."""
    seed, *others = (*args, *kwargs.values()) or (None,)
    is_generator = isinstance(seed, Value) and seed.type == ObjectType(np.random.Generator)
    return seed if is_generator and not others and set(kwargs) <= {"seed"} else None


def _is_method(entry: Entry) -> bool:
    name = entry.name.removeprefix("random.")
    return any(vars(cls).get(name) is entry.twin for cls in catalogue.generator_classes())


def _named(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    parameters = catalogue.positional_parameters(entry.twin)
    if parameters is None or len(args) > len(parameters):
        return None
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def trial(
    entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    """A cheap call with the same result types, which leaves every real stream alone."""
    name = entry.name.removeprefix("random.")
    function = entry.twin
    if not _is_method(entry):
        function = getattr(np.random.RandomState(np.random.PCG64(0)), _SYNONYMS.get(name, name))
        if name in ("seed", "set_state"):
            return lambda: None, (), {}
    if entry.name in _BY_LENGTHS:
        skipped = _is_method(entry)
        return function, (*args[:skipped], *[2] * len(args[skipped:])), kwargs
    named = _named(entry, args, kwargs)
    if named is None or named.get("size") is None:
        return function, args, kwargs
    has_arrays = any(isinstance(x, Value) and isinstance(x.type, ArrayType) for x in leaves(named))
    if has_arrays or any(type(x) in (list, tuple) for key, x in named.items() if key != "size"):
        return function, args, kwargs
    named["size"] = map_leaves(lambda length: 1, named["size"])
    return function, [named.pop("self")] if "self" in named else [], named


def shape_rule(entry: Entry) -> Rule:
    return functools.partial(_shape, entry)


def _shape(entry: Entry, xp: Namespace, *args: Any, **kwargs: Any) -> Shape:
    if entry.name in _BY_LENGTHS:
        return xp.lengths(args[_is_method(entry) :])
    named = _named(entry, args, kwargs)
    if named is None:
        raise NoRule("an unknown signature")
    size = None if named.get("size") is None else xp.lengths(named["size"])
    if entry.name in ("random.permutation", "random.permuted"):
        return xp.shape(named.get("x")) or xp.lengths(named.get("x"))
    if entry.name == "random.choice":
        population = xp.shape(named.get("a"))
        axis = xp.axis(named.get("axis", 0), max(len(population), 1))
        return (*population[:axis], *(size or ()), *population[axis + 1 :])
    if entry.name in _VECTORS:
        vector = xp.shape(named.get(_VECTORS[entry.name]))
        if len(vector) != 1:
            raise NoRule("several distributions at once")
        return (*(size or ()), *vector)
    if "size" not in (catalogue.positional_parameters(entry.twin) or ()):
        raise NoRule("not a draw")
    parameters = (x for key, x in named.items() if key not in _OPTIONS and x is not None)
    return broadcast_shapes(xp, (), *map(xp.shape, parameters)) if size is None else size
