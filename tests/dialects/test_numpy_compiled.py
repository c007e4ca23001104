"""Composite rules, through the tracer and the C backend."""

import warnings

import numpy as np
import pytest
from checks import check, check_made

import framefuse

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
        lambda x: np.convolve(x.ravel(), x[1], "same"),
        lambda x: np.gradient(np.unwrap(x * 3), np.cumsum(abs(x[0])), axis=1),
        lambda x: np.linalg.solve(x.reshape(-1, 2, 2) + 9 * np.eye(2), x[0, :2]),
        lambda x: np.einsum("ij,kj,k->i", x, x, x[:, 0]),
        lambda x: np.nanstd(np.where(x > 1, np.nan, x), axis=0),
    ],
)
def test_lowered_whole(function):
    check(function, TABLE, library_calls=0)


@pytest.mark.parametrize("length", [2, 5, 9])
def test_short_rows_are_ranked_in_one_kernel_each(length):
    rows = np.where(abs(TABLE) > 2, np.nan, TABLE.round(1))[:, :length]
    check(lambda x: np.median(x, 1), rows, exact=True, kernels=1, library_calls=0)
    check(lambda x: np.sort(x) + 0, rows, exact=True, library_calls=0)


def test_a_contraction_of_an_array_whose_strides_change_stays_native(caplog):
    def rotate(state, gate, steps):
        for _ in range(steps):
            state = np.moveaxis(np.tensordot(gate, state, (1, 1)), 0, 2)
        return state

    caplog.set_level("DEBUG", "framefuse.fusion")
    check(rotate, TABLE[0, :27].reshape(3, 3, 3), TABLE[:3, :3], 20, library_calls=0)
    assert "op by op" not in caplog.text


def test_a_view_with_strides_of_the_users_choosing_is_reshaped_by_numpy(caplog):
    def frames(x):
        down, across = x.strides
        windows = np.lib.stride_tricks.as_strided(x, (40, 28, 3), (down, across, across))
        return np.tanh(windows.reshape(-1, 3) @ x[0, :3])

    caplog.set_level("DEBUG", "framefuse.fusion")
    check(frames, TABLE, kernels=1)
    assert "op by op" not in caplog.text


def test_a_number_stored_under_a_mask_of_the_last_axes_is_fused():
    def causal(x, hidden):
        scores = x * 2
        scores[..., hidden] = -np.inf
        return np.exp(scores)

    check(causal, TABLE.reshape(12, 10, 10), ~np.tri(10, dtype=bool), kernels=1, library_calls=0)


def test_the_data_may_decide_the_number_of_parts():
    def groups(x):
        left, right = np.array_split(x, np.array([-4]), axis=-1)
        cuts = np.flatnonzero(x[:, 0] > 0)
        return [part.sum() for part in np.split(left, cuts[::-1])], np.split(right, cuts)

    check(groups, TABLE, library_calls=0)


@pytest.mark.parametrize("shift", [2**64, -(2**63), 2**63 - 1])
def test_a_huge_shift_rolls_as_in_numpy(shift):
    check(
        lambda x, shifts: np.roll(x, shift) + np.roll(x, shifts[0]),
        TABLE[0, :7],
        np.array([-(2**63)]),
    )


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
        lambda x: np.vectorize(lambda item: item * x[0, 0] if item > 0 else 0.0)(x),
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
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
def test_exponents_are_changed_exactly(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = rng.integers(0, 256, 20_000 * info.bits // 8, np.uint8).view(dtype)
    x[np.isnan(x)] = np.nan
    x[:7] = 0, -0.0, np.inf, -np.inf, info.max, info.smallest_subnormal, -info.tiny
    shifts = rng.integers(-3 * info.maxexp, 3 * info.maxexp, len(x))
    check(lambda x, n: np.ldexp(x, n), x, shifts, exact=True, library_calls=0)
    check(lambda x: (np.spacing(x), np.frexp(x), np.frexp(x[5])), x, exact=True, library_calls=0)


def warnings_of(function, *args, **expectations):
    """Of the plain call and the compiled one together."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(function, *args, **expectations)
    return [str(warning.message) for warning in caught]


def in_order(x, positions):
    folds = np.divide.reduce(x), np.subtract.reduce(x, 1), np.fmod.reduce(x[0])
    scans = np.divide.accumulate(x), np.divide.accumulate(x * 2, 1), np.cumsum(-0.0 * abs(x), 0)
    np.negative.at(x, positions)
    np.reciprocal.at(x[0], positions)
    return folds, scans, np.repeat(x[:4], positions, 0) * 2


def test_ordered_methods_are_exact_and_quiet_past_the_end_of_a_row():
    assert not warnings_of(in_order, TABLE, np.array([3, 0, 3, 5]), exact=True, library_calls=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            np.einsum("ij,ij->i", x, x),
            np.vdot(x, x),
            np.einsum("i,i", x[0, :2], x[1, :2]),
        ),
        lambda x: np.einsum("ij,kj", x, x),
        lambda x: (np.convolve(x[0], x[1, :3]), np.bincount(x[0] > 0, x[1])),
    ],
)
def test_silent_functions_do_not_warn(function):
    assert not warnings_of(function, np.full((40, 30), 1e308), library_calls=0)


def test_arithmetic_beside_a_silent_function_still_warns():
    def both(x):
        return np.einsum("ij,ij->i", x * x, x)

    assert len(warnings_of(both, np.full((40, 30), 1e308), kernels=1)) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loops_borrowed_from_scipy_are_fused(dtype):
    special = pytest.importorskip("scipy.special")

    def mixed(x):
        fused = special.gamma(x * 90) + special.erfinv(x) * special.jv(2, x)
        return fused, special.digamma(x[0] * 1j), special.betainc(2, abs(x[0, 0]), dtype(0.5))

    with np.errstate(invalid="ignore"):
        check(mixed, TABLE.astype(dtype), exact=True, library_calls=0)
    assert not warnings_of(lambda x: special.gamma(x * 900), TABLE.astype(dtype), kernels=1)
    assert len(warnings_of(lambda x: special.gamma(x / 0), TABLE.astype(dtype), kernels=1)) == 2


def test_the_error_state_of_scipy_is_obeyed():
    special = pytest.importorskip("scipy.special")
    compiled = framefuse.compile(lambda x: special.gamma(x) + special.gammaln(x), fullgraph=True)
    compiled(-np.ones(3))
    with special.errstate(all="raise"), pytest.raises(special.SpecialFunctionError):
        compiled(-np.ones(3))


@pytest.mark.parametrize(
    ("function", "library_calls"),
    [
        (lambda x: (x.sum(), x.sum(1), x.T.sum(0), x[:, 0].sum(), x.mean(0)), 0),
        (lambda x: x.sum(0), 1),
        (lambda x: x.var(0), 1),
        (lambda x: x[:, :2].sum(), 1),
        (lambda x: x.sum(where=x > 1), 1),
    ],
)
def test_float16_sums_stall_where_numpys_do(function, library_calls):
    rows = np.tile(np.float16([1, 2, 4]), (3000, 1))
    check(function, rows, exact=True, library_calls=library_calls)


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: x + np.zeros((1,) * 70),
        lambda x: x.reshape((1,) * 70),
        lambda x: np.tensordot(x, x, 0),
        lambda x: np.multiply.outer(x, x),
        lambda x: np.expand_dims(x, tuple(range(40))),
        lambda x: x[x.astype(int) - 1],
    ],
)
def test_too_many_dimensions_raise_as_in_numpy(grow):
    check(
        lambda x: grow(x + 0), np.ones((1,) * 40), raises=(ValueError, IndexError), fullgraph=False
    )
