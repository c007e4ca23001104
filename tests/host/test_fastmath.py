"""`fastmath` frees the order of the user's sums, and costs no other accuracy."""

import numpy as np
import pytest
from checks import check

FAST = {"options": {"fastmath": True}, "library_calls": 0}


def dot_and_distance(a, b):
    dot = distance = 0.0
    for i in range(len(a)):
        dot += a[i] * b[i]
        distance -= abs(a[i] - b[i])
    return dot, distance


def sum_of_some(a, b):
    total, count = a[0], 0
    for x in b:
        if x > 3:
            total, count = total + x, count + 1
    return total, count


def running_sum(a, b):
    total = 0.0
    for i in range(len(a)):
        total += a[i]
        b[i] = total


def alternating_sum(a, b):
    total = 0.0
    for x in a:
        total = x - total
    return total


def sum_that_restarts(a, b):
    total = 0.0
    for i in range(len(a)):
        total = a[i] if b[i] > 7 else total + a[i]
    return total


def sum_of_sums(a, b):
    first = second = 0.0
    for x in a:
        first += x
        second += first
    return second


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "is_reordered"),
    [
        (dot_and_distance, True),
        (sum_of_some, True),
        (running_sum, False),
        (alternating_sum, False),
        (sum_that_restarts, False),
        (sum_of_sums, False),
    ],
)
def test_only_plain_sums_run_in_lanes(function, is_reordered, dtype, generated):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 9, (2, 1003)).astype(dtype)  # whose sums are exact in any order
    check(function, a, b, exact=True, **FAST)
    assert ("reduction(+" in generated()) == is_reordered


def test_sums_keep_their_order_without_it(generated):
    check(dot_and_distance, *np.random.default_rng(0).random((2, 1003)), exact=True)
    assert "reduction(+" not in generated()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_keep_their_accuracy(dtype):
    def f(x, counts):
        tiny = x * 1e-9
        converted = counts + 0.3, (counts + x) - 0.25, counts.astype(np.int64) + 0.3
        small = np.log1p(tiny) * 1e9, np.expm1(tiny) * 1e9, np.arcsinh(tiny) * 1e9
        return converted, small, np.exp(x), np.sin(x), x**x, x % 0.7, counts // 7

    check(f, np.linspace(0.1, 8, 500, dtype=dtype), np.arange(500, dtype=np.int32), **FAST)
