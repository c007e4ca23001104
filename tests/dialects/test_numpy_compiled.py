"""Composite rules, through the tracer and the C backend."""

import numpy as np
import pytest
from checks import check, check_made

TABLE = np.random.default_rng(0).standard_normal((40, 30))
RECTIFY = np.vectorize(lambda item: item * 2 if item > 0 else 0.0)
LARGER = np.vectorize(lambda a, b: a if a > b else b, otypes=[np.float32])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.hypot(*np.gradient(x, 0.5)),
        lambda x: np.convolve(x[0] * 2, x[1, :5], "same"),
        lambda x: np.histogram(x, 12, weights=x * x),
        lambda x: np.corrcoef(x),
        lambda x: np.einsum("ij,kj,k->i", x, x, x[:, 0]),
        lambda x: np.nanstd(np.where(x > 1, np.nan, x), axis=0),
    ],
)
def test_lowered_whole(function):
    check(function, TABLE, library_calls=0)


def solve_each(matrices, right):
    solutions = np.zeros((len(matrices), 3))
    for k, matrix in enumerate(matrices):
        solutions[k] = np.linalg.solve(matrix, right)
    return solutions


def test_small_systems_are_solved_inside_the_loop():
    check(solve_each, TABLE[:, :9].reshape(-1, 3, 3), np.ones(3), library_calls=0)


def test_a_singular_system_is_left_to_lapack():
    matrices = np.stack([np.eye(3), np.ones((3, 3))])
    check(solve_each, matrices, np.ones(3), raises=np.linalg.LinAlgError)


def test_a_list_in_an_object_array_stays_the_same_list():
    def keep(items, x):
        box = (x * 2).astype(object)
        box[0] = items
        box[0].append(2)
        return box[0] is items

    assert check(keep, [1], TABLE[0], fullgraph=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.fromfunction(lambda i, j: i * 10 + j, x.shape) * x,
        lambda x: np.apply_along_axis(lambda line: [line.min(), line.max()], 0, x),
        lambda x: np.apply_over_axes(np.sum, x, [0, -1]),
        lambda x: np.piecewise(x, [x < 0, x > 1], [-1, np.sqrt, lambda rest: rest * rest]),
        lambda x: RECTIFY(x),
        lambda x: LARGER(x, x[0]),
    ],
)
def test_callbacks_are_compiled_with_their_caller(function):
    check(function, TABLE, library_calls=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.fromiter((item * item for item in x[0] if item > 0), np.float32),
        lambda x: np.fromiter(map(abs, x[0]), int, count=3),
        lambda x: np.apply_along_axis(np.diag, 1, x[:2, :3]),
        lambda x: np.piecewise(x[0], x[0] < 0, [1, 2]),
        lambda x: x[np.mask_indices(4, np.triu, 1)],
        lambda x: np.poly1d(np.polyfit(x[0], x[1], 2))(x),
        lambda x: np.polynomial.Chebyshev([1, 2])(x),
        lambda x: np.broadcast(x, x[0]).shape,
        lambda x: (x.__add__(1), x.__getitem__(2), x.__len__(), x.dtype.newbyteorder()),
        lambda x: np.random.Generator(np.random.Philox(len(x))).random(3) * 2,
        lambda x: np.random.default_rng(np.random.default_rng(1)).spawn(2)[1].random(),
    ],
)
def test_stays_in_the_graph(function):
    check(function, TABLE, backend="eager")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.apply_along_axis(lambda line: np.ma.masked_less(line, 0), 0, x * 2),
        lambda x: RECTIFY((x * 2).T),
        lambda x: np.vectorize(lambda item: (item, "+" * int(abs(item))))(x * 2),
        lambda x, curve=np.poly1d([1, 2, 3]): curve(x * 2),  # noqa: B008
    ],
)
def test_right_through_a_break(function):
    check(function, TABLE, backend="eager", fullgraph=False)


def test_methods_of_an_unaligned_array():
    def unaligned():
        return [np.ones(33, np.uint8)[1:].view(np.int32)]

    check_made(lambda x: (x.astype(float), x.copy(), x.item(0), x.conj()), unaligned)


def test_a_view_that_overlaps_itself_is_written_by_numpy():
    def bump(x):
        repeated = np.lib.stride_tricks.as_strided(x, (4, len(x)), (0, x.itemsize))
        repeated += 1

    check(bump, TABLE[0], exact=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.filterwarnings("ignore:overflow")
def test_exponents_are_changed_exactly(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = rng.integers(0, 256, 20_000 * info.bits // 8, np.uint8).view(dtype)
    x[np.isnan(x)] = np.nan
    x[:7] = 0, -0.0, np.inf, -np.inf, info.max, info.smallest_subnormal, -info.tiny
    shifts = rng.integers(-3 * info.maxexp, 3 * info.maxexp, len(x))
    check(lambda x, n: np.ldexp(x, n), x, shifts, exact=True, library_calls=0)
    if dtype != np.float16:
        check(lambda x: np.spacing(x), x, exact=True, library_calls=0)
