"""The dialect of Python's own numbers: `bool`, `int`, `float` and `complex`."""

from framefuse.tracer.dialects.python.dialect import DIALECT, range_length, select

__all__ = ["DIALECT", "range_length", "select"]
