"""Loops over scalars, and over points that keep to themselves, become kernels."""

import math

import numpy as np
import pytest
from gpu_machines import WITH_GPU, WITHOUT_GPU, machines

machine = machines(*WITHOUT_GPU, *WITH_GPU)
some_machine = machines("simulated cupy", *WITH_GPU)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape)


def loop_kernels(machine):
    return [source for source in machine.sources if source.entry.startswith("loop")]


def escape_times(out, xs, ys):
    for i in range(len(ys)):
        for j in range(len(xs)):
            z, c, count = 0j, xs[j] + 1j * ys[i], 0
            while count < 12 and abs(z) < 2:
                z, count = z * z + c, count + 1
            out[i, j] = count


def rectified_triangle(out, a, b):
    for i in range(len(a)):
        for j in range(i + 1):
            total = 0.0
            for k in range(len(b)):
                total += a[i, k] * b[k, j]
            out[i, j] = total if total > 0 else math.sqrt(j)


def pulls(out, points):
    for i in range(len(points)):
        for j in range(len(points)):
            if i != j:
                offset = points[j] - points[i]
                out[i] += offset / (1 + (offset * offset).sum())


def recurrence(x, rates):
    for i in range(1, len(x)):
        x[i] += x[i - 1] * rates[i % 3]


@pytest.mark.parametrize(
    "fn, args",
    [
        (escape_times, (np.zeros((5, 9), int), 2 * uniform(9), uniform(5))),
        (rectified_triangle, (np.zeros((7, 7)), uniform(7, 6), uniform(6, 7))),
        (pulls, (np.zeros((6, 3)), uniform(6, 3))),
        (recurrence, (uniform(20), uniform(3))),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_a_nest_is_one_kernel(machine, fn, args):
    machine.check(fn, *args, exact=fn is not pulls)
    assert len(loop_kernels(machine)) == 1


def test_the_host_runs_the_steps_and_a_kernel_each_sweep(machine):
    def f(u, v, steps):
        for _ in range(steps):
            for i in range(1, len(u) - 1):
                v[i] = (u[i - 1] + u[i + 1]) / 2
            for i in range(1, len(u) - 1):
                u[i] = v[i]

    machine.check(f, uniform(30), np.zeros(30), 9, exact=True)
    assert [
        ("range(" in source.text.replace("arange", "")) for source in loop_kernels(machine)
    ] == [False, False]


@pytest.mark.parametrize("factor", [75, 2**60])
def test_carried_numbers_come_back_and_ints_never_wrap(machine, factor):
    def f(counts, factor):
        state = 1
        for _ in range(40):
            state = state * factor % 65_537
            counts[state % 8] += 1
        return state

    machine.check(f, np.zeros(8, np.int64), factor, exact=True)
    assert loop_kernels(machine)


def test_a_failure_leaves_the_writes_before_it_and_none_after(machine):
    def f(x):
        for i in range(len(x)):
            x[i] += 1
            x[i] += math.log(10 - i)

    x, expected = machine.place(np.zeros(14)), np.zeros(14)
    for function, array in [(f, expected), (machine.compile(f), x)]:
        with pytest.raises(ValueError):
            function(array)
    assert loop_kernels(machine)
    assert np.allclose(x.get() if machine.cupy else x, expected, rtol=1e-15, atol=0)


def escape_counts(c):
    z, counts, alive = np.zeros_like(c), np.zeros_like(c, np.int32), np.ones_like(c, bool)
    for _ in range(20):
        z[alive] = z[alive] ** 2 + c[alive]
        alive &= abs(z) < 2
        counts += alive
    return counts, z


def chebyshev(x, weights, dt):
    before, now, total, time = np.ones_like(x), x, np.zeros_like(x), 0.0
    for order in range(len(weights)):
        before, now, time = now, 2 * x * now - before, time + dt
        total += weights[order] * now if order % 2 else time * before
    return before, now, total


def orbit(places, speeds):
    for _ in range(20):
        speeds -= places / (1 + (places * places).sum(axis=1, keepdims=True))
        places += speeds / 8


def rotate(state):
    for _ in range(20):
        state = state + np.concatenate([state[1:], -state[:1]]) / 4
    return state


def sweep_columns(heat, air):
    for hour in range(len(air)):
        heat[:, :, 0] = air[hour]
        for level in range(1, heat.shape[2]):
            heat[:, :, level] += heat[:, :, level - 1] / 2


@pytest.mark.parametrize(
    "fn, args",
    [
        (escape_counts, (uniform(9, 30).view(complex),)),
        (chebyshev, (uniform(12, 12), uniform(20), 0.25)),
        (orbit, (uniform(50, 3), uniform(3, 50).T)),
        (rotate, (uniform(3, 50),)),
        (rotate, (uniform(5),)),
        (sweep_columns, (uniform(5, 7, 20), uniform(4))),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_points_that_keep_to_themselves_take_every_pass_in_one_kernel(some_machine, fn, args):
    some_machine.check(fn, *args, exact=fn not in (escape_counts, orbit), library_calls=None)
    assert len(loop_kernels(some_machine)) == 1


def shifting(x):
    for step in range(20):
        x[step : step + 20] *= 1.5
        x[step : step + 20] += step


def transposing(x):
    for _ in range(20):
        x = x + x.T / 2
    return x


def sharing_a_result(x):
    for _ in range(20):
        x = y = x / 2 + 1
    x += 1
    return y


def overlapping(x):
    ahead, behind = x[1:], x[:-1]
    for _ in range(20):
        ahead += 1
        behind *= 2


def swapping(x):
    y, z = x, x + 1
    for _ in range(20):
        y += z
        y, z = z, y
    return y


@pytest.mark.parametrize("fn", [shifting, transposing, sharing_a_result, overlapping, swapping])
def test_points_that_meet_and_arrays_with_two_names_stay_right(some_machine, fn):
    some_machine.check(fn, uniform(30, 30) if fn is transposing else uniform(300), exact=True)
