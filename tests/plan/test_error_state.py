"""Work stays under the `np.errstate` that the user put it under."""

import warnings

import numpy as np
import pytest
from checks import check

import framefuse


def used_after_the_block(x):
    with np.errstate(divide="ignore"):
        y = 1 / x
    return np.where(x > 0, y, 0)


def used_inside_the_block(x):
    y = 1 / x
    with np.errstate(all="ignore"):
        return y + 1


def repeated_after_the_block(x):
    with np.errstate(all="ignore"):
        first = np.log(x).max()
    return np.log(x).max() + first


def invariant_in_a_loop(x):
    total = x * 0
    for step in range(70):
        with np.errstate(all="ignore"):
            y = np.log(x)
        total += np.where(x > 0, y, step)
    return total


@pytest.mark.parametrize(
    "f",
    [used_after_the_block, used_inside_the_block, repeated_after_the_block, invariant_in_a_loop],
)
def test_it_warns_as_numpy_does(f):
    outcomes = []
    for version in (f, framefuse.compile(f, backend="c", fullgraph=True)):
        with warnings.catch_warnings(record=True) as log:
            warnings.simplefilter("always")
            outcomes.append((version(np.arange(40.0) % 2).tolist(), [w.category for w in log]))
    assert outcomes[0] == outcomes[1]


def test_constants_underflow_where_that_is_an_error():
    def f(x):
        return x + np.float64(1e-300) * np.float64(1e-300)

    compiled = framefuse.compile(f)
    compiled(np.ones(3))
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        compiled(np.ones(3))


@pytest.mark.parametrize(("length", "dtype"), [(1, "float64"), (2, "float32")])
def test_scalar_code_compares_a_nan_without_a_warning(length, dtype):
    def f(a, b):
        q = a / b
        return np.maximum(q, 0), np.minimum(1, q), np.clip(q, -1, 1), np.where(q > b, q, b)

    a, b = np.full(length, np.nan, dtype), np.full(length, 2, dtype)
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(f, a, b, exact=True, library_calls=0, dynamic=length > 1)
    assert not caught
