"""What is fused and what is stored, with the results checked by interpreting the plan."""

import numpy as np
import pytest
from checks import check
from planned import GPU_LIKE, Planned

from framefuse.graph import ops

CASES = []


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def picks(limit, *shape):
    return np.random.default_rng(1).integers(-limit, limit, shape)


def case(*args, kernels, arrays):
    """A program, with how many kernels it takes on a CPU and how many arrays it allocates."""

    def register(fn):
        CASES.append(pytest.param(fn, args, kernels, arrays, id=fn.__name__))
        return fn

    return register


@case(noise(9, 11), noise(11), kernels=1, arrays=1)
def broadcast_chain(x, row):
    return np.tanh(x * row + 1) / (1 + np.abs(x))


@case(noise(20), kernels=1, arrays=3)
def outputs_share_expensive_work(x):
    tail = np.exp(-x * x)
    return tail * x, 1 - tail, np.where(x > 0, tail, -tail)


@case(noise(9, 11), kernels=1, arrays=1)
def views_of_an_expression(x):
    y = (x * 2).T
    return y[1:, ::2] - y[:-1, ::-2]


@case(noise(9, 11), kernels=1, arrays=1)
def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    e /= e.sum(axis=1, keepdims=True)
    return e


@case(noise(2, 5, 11), noise(11), kernels=1, arrays=1)
def layer_norm(x, gain):
    h = np.tanh(x)
    return gain * (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)


@case(noise(9, 11), picks(11, 9), kernels=2, arrays=1)
def one_element_of_each_row_is_updated(x, labels):
    rows = np.arange(len(x))
    p = np.exp(x - x.max(axis=1, keepdims=True))
    p[rows, labels] -= 1
    return x[rows, labels].sum(), p / 2


@case(noise(12, 10), kernels=1, arrays=2)
def column_statistics_share_a_pass(x):
    return x.max(axis=0) - x.min(axis=0), (x * x).sum(axis=0)


@case(noise(30), kernels=1, arrays=1)
def map_and_totals_share_a_pass(x):
    y = np.sin(x)
    return y, y.mean(), (y * y).mean(), x.argmax()


@case(noise(10, 3), noise(13, 3), kernels=1, arrays=1)
def pairwise_distances_are_not_stored(a, b):
    distance = np.sqrt(((a[:, None] - b) ** 2).sum(axis=2))
    return distance.argmin(axis=1), distance.min(axis=1).sum()


@case(noise(20), noise(20, seed=1), noise(20, seed=2), kernels=1, arrays=0)
def updates_in_place_are_one_pass(weight, m, grad):
    m *= 0.9
    m += 0.1 * grad
    weight -= 0.01 * m


@case(noise(20), kernels=1, arrays=1)
def old_values_are_read_before_the_write(x):
    before = x * 2
    x[:] = -1
    return before + x


@case(noise(20), kernels=2, arrays=1)
def shifted_write_goes_through_a_temporary(x):
    x[1:] += x[:-1]


@case(noise(20), kernels=1, arrays=0)
def interleaved_write_is_in_place(x):
    x[::2] += x[1::2]


@case(noise(9, 9), kernels=2, arrays=1)
def transposed_write(x):
    x += x.T


@case(noise(9, 11), kernels=1, arrays=0)
def rows_are_divided_by_their_first_element(x):
    x /= x[:, :1]
    x -= x.max(axis=1, keepdims=True)


@case(noise(9, 11), kernels=1, arrays=1)
def masked_assignment_to_a_new_array(x):
    inverse, near = np.zeros_like(x), x > 0
    inverse[near] = 1 / np.sqrt(x[near])
    return inverse * 2


@case(noise(9, 11), noise(9, 11, seed=1), kernels=1, arrays=0)
def masked_updates(x, y):
    low = x < 0
    old = x[low]
    x[low] = np.exp(old)
    y[low] += old
    x[x > 1] = 0


@case(noise(12, 10), kernels=1, arrays=0)
def masked_total(x):
    return x[x > 0].sum(), (x[x > 0] ** 2).sum()


@case(noise(12, 10), kernels=2, arrays=2)
def selections_share_a_count(x):
    keep = x[:, 0] > 0
    return x[keep], (x * 2)[keep]


@case(noise(20), kernels=3, arrays=2)
def values_are_placed_in_order(x):
    x[np.arange(20) % 4 == 0] = np.arange(5.0)


@case(noise(7), picks(7, 30), kernels=2, arrays=1)
def gather_is_checked_first(table, index):
    return table[index] * 2


@case(noise(256), picks(100, 30).astype(np.uint8), kernels=1, arrays=1)
def bytes_need_no_check_in_a_full_table(table, index):
    return table[index] * 2


@case(noise(7), picks(7, 30), kernels=3, arrays=1)
def repeated_indices_count_once(x, index):
    x[index] += 1


@case(noise(7), picks(7, 30), noise(30), kernels=2, arrays=0)
def repeated_indices_accumulate(x, index, values):
    np.add.at(x, index, values)


@case(noise(9, 11), kernels=1, arrays=1)
def running_sums(x):
    return np.cumsum(x * 2, axis=1) + 1


@case(noise(9, 17), kernels=1, arrays=1)
def rolls_and_pads(x):
    edged = np.pad(x, 1, mode="edge")
    return np.roll(x, (1, -1), axis=(0, 1)) + edged[:-2, 2:] + np.pad(x, 1)[2:, :-2]


@case(noise(20), kernels=2, arrays=1)
def concatenation_is_an_expression(x):
    return np.concatenate([x[-1:], x, x[:2] * 2])[1:] + 1


@case(noise(9, 11), kernels=1, arrays=0)
def flattened_dot_joins_the_update(x):
    x *= 2
    return np.vdot(x, x)


@case(noise(5, 6), noise(6, 6), kernels=1, arrays=1)
def tiny_products(a, b):
    return a @ b @ b.T + 1


@case(noise(3), kernels=1, arrays=0)
def tiny_arrays_need_no_temporary(x):
    x[:] = x[::-1] * x.sum()


@case(noise(20), kernels=1, arrays=2)
def equal_results_are_separate(x):
    return np.exp(x), np.exp(x)


@case(noise(7, 5), kernels=2, arrays=0)
def a_count_is_an_index_only_after_its_kernel(x):
    x[x[x <= 1].size % 7, 0:1] = x[-1, -1:]


@pytest.mark.parametrize(("fn", "args", "kernels", "arrays"), CASES)
def test_on_a_cpu(fn, args, kernels, arrays):
    backend = Planned()
    check(fn, *args, backend=backend, kernels=kernels, library_calls=0)
    assert len(backend.nodes(ops.EMPTY)) == arrays


@pytest.mark.parametrize(("fn", "args", "kernels", "arrays"), CASES)
def test_with_symbolic_sizes(fn, args, kernels, arrays):
    check(fn, *args, backend=Planned(), dynamic=True)


@pytest.mark.parametrize(("fn", "args", "kernels", "arrays"), CASES)
def test_without_nested_loops_or_scratch(fn, args, kernels, arrays):
    backend = Planned(GPU_LIKE)
    check(fn, *args, backend=backend, library_calls=0)
    for kernel in backend.kernels:
        loops = [statement for statement in kernel.statements if hasattr(statement, "body")]
        assert all(loop in kernel.body and not loop.scratch for loop in loops)
        assert not kernel.scratch
