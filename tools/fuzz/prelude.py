"""What every generated program starts with."""

import contextlib
import math  # noqa: F401
from collections import deque  # noqa: F401

import numpy as np

with contextlib.suppress(ImportError):  # without it, no program uses it
    from scipy import special  # noqa: F401

SCALE = 1.5


def data(seed, dtype, shape, values):
    """An array of "plain" values, "small" whole numbers, or with "special" ones mixed in."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        array = np.empty(shape, dtype)
        array.real, array.imag = (data(seed + k, array.real.dtype, shape, values) for k in (0, 1))
        return array
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "f":
        array = rng.integers(-3, 4, shape) if values == "small" else rng.normal(0, 3, shape)
        info = np.finfo(dtype)
        edges = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.tiny / 4]
    else:
        limit = 4 if values == "small" else 100
        array = rng.integers(0 if dtype.kind == "u" else -limit, limit, shape)
        info = np.iinfo(dtype)
        edges = [0, 1, info.min, info.max, info.max - 1, info.max // 2 + 1, info.bits]
    array = np.array(array, dtype)
    if values == "special":
        chosen = rng.random(shape) < 0.3
        array[chosen] = rng.choice(np.array(edges, dtype), np.count_nonzero(chosen))
    return array


def opaque(value):
    """The identity, through a call that no tracer can follow."""
    return eval("value")


class Box:
    def __init__(self, weights, total):
        self.weights = weights
        self.total = total
        self.count = 0
        self.log = []
        self.table = {"x": 1, "y": 2.5}

    @property
    def mean(self):
        return self.total / (self.count + 1)

    def add(self, value):
        self.total += value
        self.count += 1
        return self.total
