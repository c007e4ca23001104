"""Rough estimates of what compiling a graph is worth."""

from __future__ import annotations

import math
import operator

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Graph, Node, Region, Value, size_of
from framefuse.graph.sizes import Expr, Size
from framefuse.graph.types import ArrayType, ObjectType, ScalarType
from framefuse.tracer.recipes import Recipe

# Nanoseconds saved against the interpreter. Native code pays to call back into Python.
_PYTHON_NUMBER, _NUMPY_SCALAR, _ARRAY, _ELEMENT = 25, 70, 600, 0.5
_CALLBACK, _BUILDING_OBJECTS = -150, -1000
_NOTICEABLE_LOSS, _BREAK = -100_000, 10_000
_USUAL_PASSES = 100  # of a loop with no trip count


def elements(graph: Graph) -> float:
    """How many the graph computes. Zero if a backend could gain nothing."""
    total = 0.0
    for node in graph.body.walk():
        if node.op is ops.LOOP:
            return math.inf
        if node.call is not None and (not node.call.effect or node.results):
            for kind in (value.type for value in (*node.results, *node.writes)):
                if isinstance(kind, ArrayType):
                    total += 1 + sizes.estimate(kind.size)
                elif isinstance(kind, ScalarType) and not kind.is_python:
                    total += 1
    return total


def is_slower_compiled(graph: Graph) -> bool:
    """Whether its loops mostly work on strings, dicts or new objects."""
    return _saved(graph.body) < _NOTICEABLE_LOSS


def is_slight(graph: Graph, *, has_breaks: bool) -> bool:
    """Whether it saves less on any call than it costs to break, or else to build its result."""
    values = [*graph.inputs, *(result for node in graph.body.walk() for result in node.results)]
    varies = any(isinstance(size, Expr) for value in values for size in _lengths(value))
    cost = _BREAK if has_breaks else _ARRAY
    return not varies and elements(graph) < math.inf and _saved(graph.body) < cost


def _lengths(value: Value) -> tuple[Size, ...]:
    return value.type.shape if isinstance(value.type, ArrayType) else ()


def _saved(region: Region) -> float:
    total = 0.0
    for node in region.nodes:
        if node.region is None:
            total += _saved_by_call(node) if node.call is not None else 0
        elif node.op is ops.LOOP:
            total += _passes(node) * (_PYTHON_NUMBER + _saved(node.region))
        else:
            total += _saved(node.region) * (0.25 if node.op is ops.IF else 1)
    return total


def _passes(loop: Node) -> int:
    count = loop.args[0]
    if count is None:
        return _USUAL_PASSES
    return max(sizes.estimate(size_of(count)), 0)


def _saved_by_call(node: Node) -> float:
    assert node.call is not None
    kinds = [value.type for value in (*node.results, *node.operands())]
    arrays = [kind for kind in kinds[: len(node.results)] if isinstance(kind, ArrayType)]
    if node.call.expansion is not None:
        if any(isinstance(kind, ArrayType) for kind in kinds) and not _is_one_element(node):
            touched = arrays or [kind for kind in kinds if isinstance(kind, ArrayType)]
            return _ARRAY + _ELEMENT * sizes.estimate(touched[0].size)
        is_python = all(isinstance(kind, ScalarType) and kind.is_python for kind in kinds)
        return _PYTHON_NUMBER if is_python else _NUMPY_SCALAR
    if isinstance(node.call.target, Recipe):
        return _BUILDING_OBJECTS
    if node.call.target is operator.getitem and kinds[0] == ObjectType():
        if ObjectType() not in kinds[2:]:
            return 0  # a row of a table, which native code reads itself
    is_by_key = getattr(node.call.target, "__objclass__", None) in (dict, set)
    makes_object = any(isinstance(result.type, ObjectType) for result in node.results)
    return _CALLBACK if makes_object or (is_by_key and str not in map(type, node.args)) else 0


def _is_one_element(node: Node) -> bool:
    assert node.call is not None
    return any(primitive.op in (ops.LOAD, ops.STORE) for primitive in node.call.expansion or ())
