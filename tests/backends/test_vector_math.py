"""Errors of the vector functions in ulps, against a wider precision."""

import math

import numpy as np
import pytest
from native_kernels import RUNNABLE, Batch, elementwise_kernel, ulp_errors

from framefuse.graph import ops

LIMIT = 4
# For each argument, a range that is sampled evenly. Magnitudes are sampled within it too.
DOMAINS = {
    "exp": [(-750, 710)],
    "exp2": [(-1080, 1024)],
    "expm1": [(-50, 710)],
    "log": [(0, 1e30)],
    "log2": [(0, 1e30)],
    "log10": [(0, 1e30)],
    "log1p": [(-1, 1e30)],
    "cbrt": [(-1e30, 1e30)],
    "sin": [(-1e13, 1e13)],
    "cos": [(-1e13, 1e13)],
    "tan": [(-1e13, 1e13)],
    "arcsin": [(-1, 1)],
    "arccos": [(-1, 1)],
    "arctan": [(-1e20, 1e20)],
    "sinh": [(-710, 710)],
    "cosh": [(-710, 710)],
    "tanh": [(-25, 25)],
    "arcsinh": [(-1e20, 1e20)],
    "arccosh": [(1, 1e20)],
    "arctanh": [(-1, 1)],
    "erf": [(-7, 7)],
    "erfc": [(-7, 27)],
    "arctan2": [(-100, 100), (-100, 100)],
    "hypot": [(-1e20, 1e20), (-1e20, 1e20)],
    "power": [(0, 1e6), (-70, 70)],
}


def arguments(rng, low, high, count):
    sizes = np.exp(rng.uniform(-30, math.log(max(-low, high)), count)) * rng.choice([-1, 1], count)
    turns = rng.integers(0, 60_000, count) * (np.pi / 2)
    near = [rng.uniform(-4, 4, count), 1 + sizes * 1e-3 / high, turns]
    drawn = np.concatenate([rng.uniform(low, high, count), sizes, *near])
    return np.resize(rng.permutation(drawn[(low <= drawn) & (drawn <= high)]), 4 * count)


def exact(name, *inputs):
    if name in ("erf", "erfc"):
        mpmath = pytest.importorskip("mpmath")
        with mpmath.workdps(25):
            return np.array(
                [np.longdouble(str(getattr(mpmath, name)(float(x)))) for x in inputs[0]]
            )
    with np.errstate(all="ignore"):
        return getattr(np, name)(*(x.astype(np.longdouble) for x in inputs))


def build(machine, dtype):
    cases = [(ops.OPS[name], [dtype] * len(domain), dtype) for name, domain in DOMAINS.items()]
    return Batch((elementwise_kernel(*case) for case in cases), machine)


def worst_errors(batch, dtype, count):
    rng, worst = np.random.default_rng(0), {}
    for k, (name, domain) in enumerate(DOMAINS.items()):
        drawn = count // 40 if name.startswith("erf") else count
        inputs = [arguments(rng, *ends, drawn).astype(dtype) for ends in domain]
        worst[name] = float(ulp_errors(batch.run(k, *inputs)[0], exact(name, *inputs)).max())
    return worst


@pytest.fixture(scope="module", params=["f4", "f8"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(scope="module", params=RUNNABLE[:-1], ids=lambda machine: machine.name)
def batch(request, dtype):
    return build(request.param, dtype)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="no precision wider than float64")
def test_errors_are_within_four_ulp(batch, dtype):
    assert {name: e for name, e in worst_errors(batch, dtype, 4000).items() if e > LIMIT} == {}


def test_a_result_does_not_depend_on_its_neighbours(batch, dtype):
    rng = np.random.default_rng(1)
    for k, domain in enumerate(DOMAINS.values()):
        inputs = [arguments(rng, *ends, 12).astype(dtype) for ends in domain]
        alone = [batch.run(k, *(x[[at]] for x in inputs))[0][0] for at in range(48)]
        np.testing.assert_array_equal(batch.run(k, *inputs)[0], alone)


def test_whole_answers_are_exact(batch, dtype):
    def run(name, *inputs):
        return batch.run(list(DOMAINS).index(name), *(np.asarray(x, dtype) for x in inputs))[0]

    counts = np.arange(11)
    np.testing.assert_array_equal(run("log10", 10**counts), counts)
    np.testing.assert_array_equal(run("log2", 2.0**-counts), -counts)
    np.testing.assert_array_equal(run("exp2", counts), 2**counts)
    np.testing.assert_array_equal(run("cbrt", (-counts) ** 3), -counts)
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-25, 26), np.arange(6)))
    np.testing.assert_array_equal(run("power", bases, exponents), bases**exponents)
    assert run("cos", [0]) == run("exp", [0]) == run("sin", [np.pi / 2]) == run("tanh", [50]) == 1
