"""Dialects map a library's calls onto the graph, each with its own promotion rules.

A dialect knows nothing of the tracer. It sees graph values and constants, nested in tuples, lists,
dicts and slices, and answers in the same terms. It raises `NoRule` for a call that it cannot keep
in the graph, and `WouldRaise` for one that is certain to raise.
"""

from __future__ import annotations

import sys

from framefuse.graph.types import ArrayType, TensorType
from framefuse.tracer.dialects import numpy, python
from framefuse.tracer.dialects.protocol import Dialect

NUMPY: Dialect = numpy.DIALECT
PYTHON: Dialect = python.DIALECT


def dialect_knowing(target: object) -> Dialect | None:
    return next((dialect for dialect in (PYTHON, NUMPY) if dialect.knows(target)), None)


def array_class(kind: ArrayType) -> type | None:
    return kind.cls if isinstance(kind, TensorType) else sys.modules[kind.library].ndarray
