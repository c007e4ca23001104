"""What a gradient costs, in compiled runs of its function.

python tools/benchmark/gradient_cost.py [NAME ...]
"""

import sys
import time

import numpy as np

import framefuse

STEPS = 300
RNG = np.random.default_rng(0)


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def heat(start, rate):
    u = start.copy()
    for _ in range(STEPS):
        u[1:-1, 1:-1] += rate * laplacian(u)
    return (u**2).sum()


def jacobi(u):
    for _ in range(STEPS):
        new = u.copy()
        new[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u = new
    return (u**2).sum()


def heat_along_a_rod(start, rate):
    u = start.copy()
    for _ in range(STEPS):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u @ u


def wave(start, speed):
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(STEPS):
        new[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - old[1:-1, 1:-1] + speed * laplacian(now)
        old, now, new = now, new, old
    return (now**2).sum()


def reaction(start):
    u = start.copy()
    for _ in range(STEPS):
        inner = u[1:-1, 1:-1]
        u[1:-1, 1:-1] += 0.1 * laplacian(u) + 0.05 * inner * (1 - inner * inner)
    return (u**2).sum()


def burgers(u):
    for _ in range(STEPS):
        left, right = np.roll(u, 1), np.roll(u, -1)
        u = u - 0.05 * u * (right - left) + 0.2 * (left - 2 * u + right)
    return (u**2).sum()


def heat_by_elements(start):
    u, v = start.copy(), start.copy()
    for _ in range(STEPS):
        for i in range(1, len(u) - 1):
            v[i] = u[i] + 0.2 * (u[i - 1] - 2 * u[i] + u[i + 1])
        u, v = v, u
    return u @ u


def reaction_by_elements(start):
    u, v = start.copy(), start.copy()
    rows, columns = u.shape
    for _ in range(STEPS):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                v[i, j] = 0.6 * u[i, j] + 0.1 * around - 0.05 * u[i, j] ** 3
        u, v = v, u
    return (u**2).sum()


def ring_by_elements(u):
    n = len(u)
    for _ in range(STEPS):
        new = np.empty_like(u)
        for i in range(n):
            new[i] = 0.6 * u[i] + 0.2 * (u[i - 1] + u[(i + 1) % n])
        u = new
    return u @ u


def two_species(u, v, feed):
    def around(a):
        return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a

    for _ in range(STEPS):
        made = u * v * v
        u, v = u + 0.16 * around(u) - made + feed * (1 - u), v + 0.08 * around(v) + made - 0.1 * v
    return (v**2).sum()


def padded(u):
    for _ in range(STEPS):
        u = u + 0.2 * laplacian(np.pad(u, 1, mode="edge"))
    return (u**2).sum()


def pendulum(state, damping):
    for _ in range(10_000):
        state = state + 0.01 * np.array([state[1], -np.sin(state[0]) - damping * state[1]])
    return state[0]


def until_it_settles(x):
    total, step = 0.0, 1.0
    while step > 1e-4:
        total += np.sin(total + x) * step
        step *= 0.999
    return total


def perceptron(layers, x, labels):
    for weights, bias in layers[:-1]:
        x = np.tanh(x @ weights + bias)
    z = x @ layers[-1][0] + layers[-1][1]
    z = z - z.max(1, keepdims=True)
    return np.mean(np.log(np.exp(z).sum(1)) - z[np.arange(len(z)), labels])


def grid(*shape):
    return RNG.uniform(-1, 1, shape)


LAYERS = [(0.1 * grid(m, n), grid(n)) for m, n in ((128, 256), (256, 256), (256, 10))]
# The function, its arguments, and those that it is differentiated by.
CASES = {
    "heat": (heat, (grid(256, 256), 0.2), 0),
    "heat_by_rate_too": (heat, (grid(256, 256), 0.2), (0, 1)),
    "long_rod_by_rate_too": (heat_along_a_rod, (grid(100_000), 0.2), (0, 1)),
    "jacobi": (jacobi, (grid(256, 256),), 0),
    "wave": (wave, (grid(256, 256), 0.2), 0),
    "wave_by_speeds": (wave, (grid(256, 256), 0.2 + 0.1 * grid(254, 254)), 1),
    "reaction": (reaction, (grid(256, 256),), 0),
    "reaction_512": (reaction, (grid(512, 512),), 0),
    "burgers": (burgers, (grid(10_000),), 0),
    "heat_by_elements": (heat_by_elements, (grid(10_000),), 0),
    "reaction_by_elements": (reaction_by_elements, (grid(256, 256),), 0),
    "ring_by_elements": (ring_by_elements, (grid(10_000),), 0),
    "two_species": (two_species, (*(0.4 + 0.1 * grid(2, 128, 128)), 0.04), (0, 1, 2)),
    "padded": (padded, (grid(256, 256),), 0),
    "pendulum": (pendulum, (grid(2), 0.1), (0, 1)),
    "until_it_settles": (until_it_settles, (0.3,), 0),
    "perceptron": (perceptron, (LAYERS, grid(256, 128), RNG.integers(0, 10, 256)), 0),
}


def seconds(fn, args):
    started = time.perf_counter()
    fn(*args)
    return time.perf_counter() - started


def main(names):
    framefuse.config.suppress_errors = False
    print(f"{'':20}{'forward ms':>12}{'gradient ms':>13}{'ratio':>7}{'first call s':>14}")
    for name in names or CASES:
        fn, args, argnums = CASES[name]
        both = framefuse.compile(fn, fullgraph=True), framefuse.value_and_grad(fn, argnums)
        _, first = (seconds(each, args) for each in both)
        forward, gradient = (min(seconds(each, args) for _ in range(5)) for each in both)
        row = f"{forward * 1e3:12.2f}{gradient * 1e3:13.2f}{gradient / forward:7.1f}{first:14.2f}"
        print(f"{name:20}{row}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
