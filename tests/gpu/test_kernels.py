"""Each kind of kernel, in the interpreter and on a GPU. The shapes are ragged on purpose."""

import numpy as np
import pytest
from gpu_machines import WITH_GPU, machines
from gpukit import has_gpu, to_host

import framefuse

machine = machines("interpreter", *WITH_GPU)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def test_broadcasts_and_views_fuse_exactly(machine):
    def f(x, row, alpha):
        return (x[1:, ::-2] * row + alpha) / x[:-1, :1], x.T[:21, 1:].T - row

    machine.check(f, normal(34, 41), normal(21), 0.3, kernels=1, exact=True)


def test_transposed_operands_are_tiled_both_ways(machine):
    machine.check(lambda x, y: x + y.T, normal(70, 90), normal(90, 70), kernels=1, exact=True)
    assert machine.sources[0].text.count("tl.arange(0, 32)") == 2


def test_a_product_and_a_sum_are_not_contracted(machine):
    x = normal(500, dtype=np.float64)
    machine.check(lambda x, y: x * x - y, x, x * x, exact=True)


def test_a_row_softmax_is_one_launch_that_loads_once(machine):
    machine.check(softmax, normal(130, 200), kernels=1)
    (source,) = machine.sources
    assert source.text.count("tl.load") == 1


@pytest.mark.parametrize("shape, axis", [((2, 20_001), 1), ((2_001, 19), 0)])
def test_few_long_rows_and_columns_are_split(machine, shape, axis):
    machine.check(softmax, normal(*shape), axis)
    assert len(machine.sources) > framefuse.stats().kernels


def test_a_thread_goes_down_a_short_column_by_itself(machine):
    machine.check(lambda x: x.sum(axis=0), normal(9, 70_000 if has_gpu() else 2_100), kernels=1)
    assert "fold(" not in machine.sources[0].text


def test_reductions_over_any_axes(machine):
    def f(x):
        return x.sum(axis=(0, 2)), x.max(axis=1), (x > 2).any(axis=(1, 2)), x.mean()

    machine.check(f, normal(11, 13, 37, dtype=np.float64))


def test_extremes_prefer_nan_and_then_the_first(machine):
    x = np.round(normal(3, 9_001))
    x[1, [8_000, 500]], x[2] = np.nan, -np.inf
    machine.check(lambda x: (x.argmax(axis=1), x.min(axis=1)), x, exact=True)


def test_a_long_sum_is_as_accurate_as_numpys(machine):
    machine.check(lambda x: x.sum(), np.full(200_000, 0.1, np.float32), rtol=1e-6)


def test_writes_in_place_read_the_old_values(machine):
    def f(u, v):
        u[1:-1] = u[:-2] + u[2:]
        v -= v.mean(axis=1, keepdims=True)
        v[0, 3] = 7

    machine.check(f, normal(3_000), normal(140, 50))


def test_pads_rolls_and_concatenations_stay_in_range(machine):
    def f(x):
        return np.pad(x, 1)[:-2, 2:] + np.roll(x, (1, -2), (0, 1)), np.concatenate([x, -x]) * 2

    machine.check(f, normal(17, 23), exact=True)


def test_gathers(machine):
    machine.check(lambda t, i: t[i - 20] * 2, normal(40, 12), integers(40, 9, 7), exact=True)


@pytest.mark.parametrize("shape", [(20, 50), (2, 20_001)])
def test_scans(machine, shape):
    machine.check(lambda x: np.cumsum(x, axis=1), integers(9, *shape))


def test_a_running_sum_keeps_leading_negative_zeros(machine):
    machine.check(lambda x: np.cumsum(x), np.full(20_001, -0.0), exact=not machine.cupy)


def test_masks(machine):
    def f(x):
        x[x < -1] = 0
        return x[x > 0.5], x[x < 0].mean()

    machine.check(f, normal(130, 150))


def test_scattered_sums(machine):
    def f(counts, where):
        np.add.at(counts, where, 1)

    machine.check(f, np.zeros(10, np.int32), integers(10, 700), library_calls=None)
    assert machine.cupy or "atomic_add" in machine.sources[-1].text


def test_float16_is_rounded_after_each_step(machine):
    x = normal(300, dtype=np.float16)
    machine.check(lambda x, y: x * y + x / y, x, x[::-1].copy(), exact=True)


def test_complex_arithmetic_is_fused(machine):
    def f(z, x, c):
        w = np.where(x > 0, np.exp(z * c) / (z + 2), z.conj() * x)
        z += 1j
        return w, abs(w), np.cumsum(z, axis=1), z.sum()

    machine.check(f, normal(5, 80).view(np.complex64), normal(40), 0.5 - 0.25j)


def test_dynamic_shapes_share_one_graph(machine):
    for shape in [(130, 48), (141, 33), (200, 2)]:
        machine.check(softmax, normal(*shape), dynamic=True)
    assert framefuse.stats().graphs == 1


def test_empty_arrays(machine):
    machine.check(lambda x: (x + 1, x.sum(axis=0), x.sum(axis=1)), normal(0, 20))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_matrix_product_fuses_with_its_neighbours(machine, dtype):
    def f(x, w, bias):
        return np.maximum((x * 2) @ w.T + bias, 0)

    shapes = [(2, 37, 50), (45, 50), (45,)]
    machine.check(f, *(normal(*shape, dtype=dtype) for shape in shapes))
    assert any("tl.dot" in source.text for source in machine.sources)


def test_a_float64_product_of_narrower_operands(machine):
    machine.check(lambda x, mask: x @ mask, normal(20, 14, dtype=np.float64), normal(14, 15) > 0)
    assert "tl.dot" in machine.sources[0].text


def test_int8_weights_are_never_widened_in_memory(machine):
    def f(x, w, scale):
        return (x @ w.astype(x.dtype).T) * scale

    w = (integers(255, 100, 2_100) - 127).astype(np.int8)
    x, scale = normal(5, 2_100, dtype=np.float16) / 8, normal(100, dtype=np.float16) / 100
    machine.check(f, x, w, scale, kernels=1)
    assert "*i8" in machine.sources[0].signature and "tl.dot" in machine.sources[0].text


def test_what_is_not_lowered_stays_a_library_call(machine):
    machine.check(lambda x: np.sort(x * 2, axis=1)[:, :5] + 1, normal(8, 30), library_calls=1)


def test_a_count_may_be_an_array_on_the_device(machine):
    def f(x, counts):
        return np.repeat(x, counts[0]) * 2, np.repeat(x, counts[1])

    machine.check(f, normal(5), np.array([3, 0]), library_calls=None)


def test_a_handler_catches_what_cupy_does_not_implement(machine):
    def f(x, where):
        try:
            np.floor.at(x, where)
        except NotImplementedError:
            return x + 1
        return x * 2

    plain, own = (machine.place((normal(9), integers(9, 4))) for _ in range(2))
    assert np.array_equal(*to_host((f(*plain), machine.compile(f)(*own))))
