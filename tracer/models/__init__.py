"""Models of Python's builtins and protocols. Importing a module here registers its models.

A model takes the context and the call's variables. It returns the result, or a frame to run for
it, or raises a signal. It changes nothing before its last chance to raise one.
"""

from framefuse.tracer.models import (  # noqa: F401
    attributes,
    builtins,
    combinators,
    context_variables,
    directives,
    generators,
    heaps,
    introspection,
    iteration,
    mappings,
    objects,
    open_tables,
    operators,
    sequences,
    sets,
    sorting,
    standard,
    streams,
)
