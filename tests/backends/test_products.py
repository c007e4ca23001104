"""Matrix products on the pool. Sums of small whole numbers are exact in any order."""

import numpy as np
import pytest
from checks import check_made

import framefuse


def operand(dtype, shape, layout):
    rng = np.random.default_rng(shape)
    if layout == "strided":
        return rng.integers(-4, 5, (*shape[:-1], 2 * shape[-1])).astype(dtype)[..., ::-1, ::2]
    array = rng.integers(-4, 5, shape).astype(dtype)
    return array.swapaxes(-1, -2).copy().swapaxes(-1, -2) if layout == "F" else array


SHAPES = [
    ((5, 601), (601, 43)),
    ((201, 300), (300, 35)),
    ((13, 17), (17, 700)),
    ((3, 1, 20, 9), (4, 9, 23)),
    ((7, 30, 11), (11, 18)),
    ((40, 1, 33), (33, 9)),
    ((9, 33), (40, 33, 1)),
]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("layouts", [("C", "C"), ("F", "strided"), ("strided", "F")])
def test_products_are_exact(dtype, layouts):
    def f(pairs):
        return [a @ b for a, b in pairs]

    def make():
        return ([[operand(dtype, *each) for each in zip(pair, layouts)] for pair in SHAPES],)

    check_made(f, make, exact=True, kernels=0, library_calls=0)


def test_a_product_does_not_depend_on_the_thread_count():
    a, b = np.random.default_rng(0).random((2, 150, 700))
    f = framefuse.compile(lambda a, b: (a @ b.T, a[:9].T @ b[:9]), fullgraph=True)
    outcomes = []
    for count in (1, 2, 5):
        with framefuse.config.patch(num_threads=count):
            outcomes.append([product.tobytes() for product in f(a, b)])
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_a_product_warns_only_of_its_own_errors():
    f = framefuse.compile(lambda a, b: a @ b, fullgraph=True)
    a, b = np.ones((31, 40)), np.ones((40, 13))
    a[-1, -1] = b[-1, -1] = np.inf
    with np.errstate(all="ignore"):
        want = a @ b
    np.testing.assert_array_equal(f(a, b), want)
    a[0, 0] = b[0, 0] = 1e200
    with pytest.warns(RuntimeWarning, match="overflow"):
        f(a, b)


def test_beside_lapack_large_products_are_those_of_blas():
    def f(a, b):
        return np.linalg.solve(a, b[:120]), b @ a, b @ a[0]

    rng = np.random.default_rng(0)
    a, b = rng.random((120, 120)), rng.random((4500, 120))
    check_made(f, lambda: (a, b), exact=True, kernels=0, library_calls=1)
