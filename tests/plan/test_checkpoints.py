"""After a failure, replay takes over with exactly the writes that came before it."""

import numpy as np
import pytest
from checks import check
from planned import Planned

from framefuse.graph import ops

GOOD, BAD = np.array([0, -1, 3]), np.array([0, 40, 3])


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float64).reshape(shape)


def outcomes(fn, *args):
    """Check with good and with bad indices as the last argument. Returns the backend."""
    backend = Planned()
    check(fn, *args, GOOD, backend=backend)
    check(fn, *args, BAD, backend=backend, raises=IndexError)
    return backend


def test_writes_before_a_bad_index_stay_and_later_ones_do_not_happen():
    def f(a, b, index):
        a += 1
        b[index] = a[:3]
        a *= 2

    outcomes(f, ramp(20), ramp(20))


def test_an_index_that_depends_on_a_write_is_checked_after_it():
    def f(a, index):
        doubled = a * 2
        index += 1
        a += 1
        return doubled[index] + a[:3]

    outcomes(f, ramp(20))


def test_an_unused_gather_is_still_checked():
    def f(a, index):
        a[index]
        return a + 1

    outcomes(f, ramp(20))


def test_a_check_forces_no_temporary():
    def f(a, index):
        chain = np.exp(a) + 1
        chain *= 2
        return chain[index].sum() + chain.sum()

    assert not outcomes(f, ramp(20) / 8).nodes(ops.EMPTY)


def test_checks_between_updates_do_not_keep_them_apart():
    def f(m, weight, beta, step):
        m *= beta
        weight -= m / (1 / step)

    check(f, ramp(20), ramp(20), 0.5, 2.0, backend=Planned(), kernels=1)
    check(f, ramp(20), ramp(20), 0.5, 0.0, backend=Planned(), raises=ZeroDivisionError)


def test_replay_goes_on_with_values_that_were_never_stored():
    def f(a, x):
        pending = a * 2
        a[0] = 5
        lazy = a + 1
        huge = int(x) * int(x) * int(x)
        return pending + lazy, huge

    check(f, ramp(20), 1e9, backend=Planned(), exact=True)


def test_a_library_call_that_raises_keeps_earlier_writes():
    def f(a):
        a[1:] = 0
        return np.linalg.inv(a) + 1

    check(f, ramp(5, 5), backend=Planned(), raises=np.linalg.LinAlgError)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_number_of_values_for_a_mask_is_checked(count):
    def f(a, values):
        a += 1
        a[a > 17] = values

    check(f, ramp(20), ramp(count), backend=Planned(), raises=() if count == 3 else ValueError)
