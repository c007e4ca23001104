"""The dialect of NumPy, which serves CuPy's arrays too.

`dispatch` folds a call, expands it by a rule, or hands it to `library`. Rules are short NumPy
programs over `terms`, and importing their modules enters them in the tables of `registry`.
"""

from framefuse.tracer.dialects.numpy import (  # noqa: F401
    attributes,
    creation,
    editing,
    einsum,
    histograms,
    indexing,
    neighbours,
    networks,
    operators,
    pointwise,
    products,
    ranges,
    rearranging,
    reductions,
    searching,
    shapes,
    small_systems,
    statistics,
    ufunc_methods,
    views,
)
from framefuse.tracer.dialects.numpy.dispatch import NumpyDialect

DIALECT = NumpyDialect()
