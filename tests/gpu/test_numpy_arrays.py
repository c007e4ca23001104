"""NumPy arrays go over and come back with their identity, aliasing and errors intact."""

import numpy as np
import pytest
from checks import check, check_made
from gpu_machines import machines

machine = machines("interpreter", "gpu numpy")


def test_results_keep_identity_views_and_layout(machine):
    def f(x):
        x += 1
        y = x.T * 2
        return x, x[1:, ::2], y, y, y[::-1]

    x = np.arange(12.0).reshape(3, 4)
    same, view, y, again, flipped = machine.compile(f)(x)
    assert same is x and y is again and x[0, 0] == 1
    assert view.base is x.base and np.array_equal(view, x[1:, ::2])
    assert flipped.base is y and y.flags.f_contiguous and y.flags.owndata
    assert np.array_equal(y, x.T * 2)


def test_overlapping_inputs_overlap_on_the_device(machine):
    def f(a, b):
        a *= 2
        return b + 1

    def overlapping():
        whole = np.arange(50.0)
        return whole[3:30], whole[20:]

    check_made(f, overlapping, backend="triton", library_calls=0, exact=True)


def test_the_gaps_of_a_strided_array_are_left_alone(machine):
    def f(column):
        column[...] = column[::-1] + 1

    table = np.arange(30).reshape(10, 3)
    expected = table.copy()
    f(expected[:, 1])
    machine.compile(f)(table[:, 1])
    assert np.array_equal(table, expected)


def test_a_library_call_sees_earlier_writes_and_later_kernels_see_its_own(machine):
    def f(x):
        x *= -1
        x.sort()
        return x + 1

    check(f, np.arange(40.0), backend="triton", library_calls=1, exact=True)


def test_a_bad_index_raises_after_the_earlier_writes(machine):
    def f(x, where):
        x += 1
        picked = x[where]
        x += 1
        return picked

    check(f, np.zeros(20), np.array([3, 20] * 5), backend="triton", raises=IndexError)


def test_an_array_that_only_one_branch_makes(machine):
    def f(x, count):
        for step in range(count):
            x = np.asfortranarray(x + 1, np.float32) if step else x * 2
        return x

    for count in (1, 20, 0):
        check(f, np.ones((3, 9)), count, backend="triton")


def test_scalars_come_back_with_their_types(machine):
    def f(x, n):
        total = x.sum()
        return total, int(x.argmax()) * n, x[n], bool(total > 0)

    check(f, np.arange(30, dtype=np.float32), 4, backend="triton")


@pytest.mark.parametrize("limit", [0.5, 1e9])
def test_loops_and_branches_on_data(machine, limit):
    def f(x, limit):
        passes = 0
        while x.max() > limit:
            x = x[1:] / 2
            passes += 1
        return x, passes

    check(f, np.arange(40.0), limit, backend="triton", library_calls=0, exact=True)
