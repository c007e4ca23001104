"""Hands generated code the inner loops that it borrows from other libraries' ufuncs.

Their addresses differ from one process to the next, so the cached source holds only names.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable

import numpy as np

from framefuse.backends.c.kernels.spelling import DType
from framefuse.graph import ops
from framefuse.runtime.libraries import Library

_VARIABLE = re.compile(r"ff_inner_loop (ff_(borrowed_\w+)_([fc])(\d+));")


class _Ufunc(ctypes.Structure):
    """How `PyUFuncObject` starts, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def inner_loop(op: ops.Op, dtype: DType) -> tuple[int, int] | None:
    """The addresses of the function and of its data."""
    assert op.ufunc is not None
    fields, signature = _Ufunc.from_address(id(op.ufunc)), f"{dtype.char * op.arity}->{dtype.char}"
    if signature not in op.ufunc.types or not fields.functions:
        return None
    index = op.ufunc.types.index(signature)
    function, data = fields.functions[index], fields.data and fields.data[index]
    return (function, data or 0) if function else None


def lend_loops(library: Library, units: Iterable[str]) -> None:
    for variable, name, kind, bits in {
        found for unit in units for found in _VARIABLE.findall(unit)
    }:
        loop = inner_loop(ops.BORROWED[name], np.dtype(f"{kind}{int(bits) // 8}"))
        assert loop is not None
        (ctypes.c_void_p * 2).from_address(library.address(variable))[:] = [*loop]
