"""Array work inside the user's loops."""

import numpy as np
import pytest
from checks import check
from planned import GPU_LIKE, Planned

from framefuse.backends.plan import loops
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops


@pytest.fixture(autouse=True)
def small_arrays_alternate(monkeypatch):
    monkeypatch.setattr(loops, "_MIN_ELEMENTS", 0)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def kernels_in_loop(backend):
    (loop,) = backend.nodes(ops.LOOP)
    return sum(node.op is KERNEL for node in loop.region.walk())


def relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


@pytest.mark.parametrize("target", [None, GPU_LIKE])
def test_a_stencil_in_place_is_one_kernel_for_each_pass(target):
    backend = Planned(target)
    check(relax, noise(10, 17), 9, backend=backend, exact=True)
    assert kernels_in_loop(backend) == 1


def test_an_alternating_array_is_up_to_date_after_a_break():
    def f(u):
        for step in range(50):
            u[0] = step
            u[1:-1] = (u[2:] + u[:-2]) / 2
            if u[3] > 1:
                break
        return step

    check(f, noise(20) / 9, backend=Planned(), exact=True)


def test_an_alternating_array_is_up_to_date_after_a_failure():
    def f(u, forcing):
        for step in range(40):
            u[1:-1] = (u[2:] + u[:-2]) / 2
            u[0] = forcing[step]

    check(f, noise(20), noise(6), backend=Planned(), raises=IndexError, exact=True)


def test_swapped_buffers_need_no_temporary():
    def f(a):
        now, then = a.copy(), a.copy()
        for _ in range(40):
            then[1:-1] = now[2:] + now[:-2] - then[1:-1]
            now, then = then, now
        return now

    backend = Planned()
    check(f, noise(20), backend=backend, exact=True)
    assert kernels_in_loop(backend) == 1


def test_buffers_that_may_become_one_are_not_taken_to_be_apart():
    def f(a):
        now, then = a.copy(), a.copy()
        for _ in range(40):
            then[1:-1] = now[2:] + now[:-2]
            now = then
        return now

    check(f, noise(20), backend=Planned(), exact=True)


def test_invariant_work_is_done_once():
    def f(x, rate):
        for _ in range(40):
            x *= np.exp(-rate) / rate.max()

    backend = Planned()
    check(f, noise(20), noise(20), backend=backend)
    (loop,) = backend.nodes(ops.LOOP)
    (kernel,) = (node.kwargs["kernel"] for node in loop.region.walk() if node.op is KERNEL)
    assert "exp" not in repr(kernel) and "reduce" not in repr(kernel)


def test_a_value_from_before_the_loop_is_not_read_late():
    def f(x):
        first = x + 1
        for _ in range(40):
            x += first
        return first * 2

    check(f, noise(20), backend=Planned(), exact=True)
