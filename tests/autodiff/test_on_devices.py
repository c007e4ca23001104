"""Gradients of CuPy code, replayed and through Triton, agree with those of the same NumPy code."""

import numpy as np
import pytest
import simulated_gpu
from gpu_machines import machines
from gpukit import to_host
from gradients import flattened

import framefuse

machine = machines("simulated cupy", "gpu cupy")
RNG = np.random.default_rng(0)


class OnSimulatedDevice:
    """A module of NumPy's, for the functions that the simulated CuPy lacks."""

    def __init__(self, original):
        self._original = original

    def __getattr__(self, name):
        return OnSimulatedDevice(getattr(self._original, name))

    def __call__(self, *args, **kwargs):
        return simulated_gpu._forward(self._original)(*args, **kwargs)


def classifier(p, x, labels):
    z = np.maximum(x @ p["weights"] + p["bias"], 0)
    z = z - z.max(1, keepdims=True)
    return (np.log(np.exp(z).sum(1)) - z[:, 0] + p["bias"][labels]).mean()


def diffusion(p):
    u, total = p[0].copy(), 0.0
    for step in range(20):
        u[1:-1] += p[1] * np.tanh(u[2:] - 2 * u[1:-1] + u[:-2])
        u[0] = u[1] * u[step % 3]
        if u[2] > 0:
            total = total + u[3]
    return (u**2).sum() + total


def row_by_row(a):
    out = a * 0
    for i in range(1, len(a)):
        out[i, 1:] = a[i - 1, :-1] * a[i, 0] + 0.1 * i
        out[i, 0] = a[i, 1] ** 2
    return (out**2).sum()


def library(a):
    return np.sort(np.linalg.solve(a @ a.T, a[:, 0]))[1] + np.cumsum(a[a > 0]).sum()


PARAMETERS = {"weights": RNG.normal(size=(4, 3)), "bias": RNG.normal(size=3)}
CASES = [
    (classifier, PARAMETERS, RNG.normal(size=(5, 4)), np.array([0, 2, 2, 1, 0])),
    (diffusion, (RNG.uniform(-1, 1, 12), 0.2)),
    (library, RNG.normal(size=(3, 5))),
    (row_by_row, RNG.normal(size=(20, 3))),
]


@pytest.mark.parametrize("backend", ["eager", "triton"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_agrees_with_numpy(machine, case, backend):
    fn, *args = case
    if machine.cupy.ndarray is simulated_gpu.ndarray:
        machine.cupy.__getattr__ = OnSimulatedDevice(np).__getattr__
    both = framefuse.value_and_grad(fn)
    want = framefuse.compile(both, backend="eager", fullgraph=True)(*args)
    placed = machine.place(args)
    got = framefuse.compile(both, backend=backend, fullgraph=True)(*placed)
    assert [*map(type, flattened(got[1]))] == [*map(type, flattened(placed[0]))]
    for own, wanted in zip(flattened(to_host(got)), flattened(want), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-9, atol=1e-12)
