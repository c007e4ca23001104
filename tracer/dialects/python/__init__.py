"""The dialect of Python's own numbers: `bool`, `int`, `float` and `complex`."""

from framefuse.tracer.dialects.python.dialect import DIALECT, range_length, select
from framefuse.tracer.dialects.python.words import for_library

__all__ = ["DIALECT", "for_library", "range_length", "select"]
