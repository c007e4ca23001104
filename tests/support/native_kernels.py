"""Builds elementwise kernels by hand, many to a library, and calls them with no host around."""

import ctypes
import warnings
from pathlib import Path

import numpy as np

from framefuse import runtime
from framefuse.backends.c import kernels
from framefuse.backends.c.kernels.machine import MACHINES
from framefuse.backends.plan.kernel import Axis, Compute, Constant, Kernel, Load, Loop, Store
from framefuse.graph.ir import Value
from framefuse.graph.sizes import Symbol
from framefuse.graph.types import ArrayType
from framefuse.runtime import cpu
from framefuse.runtime.toolchain import build_library

RUNNABLE = [machine for machine in MACHINES if machine.features <= cpu.features()]
ABI = Path(runtime.__file__).with_name("engine").joinpath("abi.h").read_text()
STATUS = {"divide by zero": 1, "overflow": 2, "invalid value": 8}


def elementwise_kernel(op, operands, result, *, lanes="own"):
    """`out[i] = op(...)` for i < n. An operand is the dtype of an array, or a constant.

    lanes: "wide" also copies an int64, so that lanes are 8 bytes; "none" makes the loop ordered.
    """
    n = Symbol(lower=0, hint=100_000)
    i = Symbol(lower=0, upper=n - 1)

    def array(dtype):
        return Value(ArrayType(np.dtype(dtype), (n,), (1,)))

    terms = [Constant(x) if isinstance(x, np.generic) else Load(array(x), (i,)) for x in operands]
    body = [Store(array(result), (i,), Compute(op, terms, np.dtype(result)))]
    if lanes == "wide":
        body.append(Store(array(np.int64), (i,), Constant(np.int64(1))))
    if lanes == "none":
        return Kernel((), (Loop((Axis(i, n),), tuple(body), ordered=True),))
    return Kernel((Axis(i, n),), tuple(body))


class Batch:
    def __init__(self, batch, machine):
        self.kernels = list(batch)
        self.library = build_library(self.source(machine), kernels.FLAGS)

    def source(self, machine):
        body = "\n".join(
            kernels.render_kernel(kernel, f"k{k}", serial=True, machine=machine).source
            + f"void *address{k}(void) {{ return k{k}; }}"
            for k, kernel in enumerate(self.kernels)
        )
        return ABI + kernels.prelude(body, machine) + body

    def call(self, k, arrays, length):
        address = ctypes.CFUNCTYPE(ctypes.c_void_p)(self.library.address(f"address{k}"))()
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        return ctypes.CFUNCTYPE(ctypes.c_int)(address)(*pointers, ctypes.c_int64(length))

    def run(self, k, *inputs):
        """The result and the status of the k-th kernel."""
        length = len(inputs[0])
        outputs = [np.zeros(length, array.type.dtype) for array in self.kernels[k].writes]
        status = self.call(k, [*outputs, *map(np.ascontiguousarray, inputs)], length)
        return outputs[0], status


def with_status(function, *inputs):
    """What NumPy returns, and its warnings as the bits of a status."""
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always")
        result = function(*inputs)
    kinds = {str(warning.message).split(" encountered")[0] for warning in log}
    return result, sum(STATUS.get(kind, 0) for kind in kinds)


def special_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [info.min, info.min + 1, -100, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 64, 100]
        return np.array([v for v in values if v >= info.min] + [info.max - 1, info.max], dtype)
    if dtype.kind == "c":
        parts = [0.0, 1.0, -2.5, 0.3, np.nan]
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 11.5, 88.9, 710]
    sizes += [6e4, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes)), np.nan], dtype)


def all_combinations(dtypes):
    return [grid.ravel() for grid in np.meshgrid(*map(special_values, dtypes))]


def ulp_errors(found, exact):
    """`exact` is more precise than `found`. Where they are not finite, they must agree."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        info = np.finfo(found.dtype)
        spacing = np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, 0)))
        errors = np.abs(found.astype(exact.dtype) - exact) / spacing
    same = (found == rounded) & (np.signbit(found) == np.signbit(rounded))
    same |= np.isnan(found) & np.isnan(rounded)
    wrong_zero = (found == 0) & (rounded == 0) & ~same
    errors = np.where(np.isfinite(errors) & ~wrong_zero, errors, np.inf)
    return np.where(same & ~np.isfinite(errors), 0, errors)
