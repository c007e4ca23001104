"""The benchmark's programs, at a small scale: each is one graph, and agrees with NumPy."""

import copy

import pytest
from compare import Comparison
from workkit import load_workloads

import framefuse

SCALE = 0.15
WORKLOADS = load_workloads()
RUNS = [(name, "c") for name in WORKLOADS] + [
    (name, backend)
    for name in WORKLOADS
    if name.startswith("fusion::")
    for backend in ("eager", "debug")
]


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_workload_validates(name, backend):
    workload = WORKLOADS[name]
    compiled = framefuse.compile(workload.fn, backend=backend, fullgraph=True)
    comparison = Comparison(rtol=workload.rtol)
    for seed in (0, 1):
        plain_args = workload.make(SCALE, seed)
        compiled_args = copy.deepcopy(plain_args)
        comparison.check(workload.fn(*plain_args), compiled(*compiled_args), "result")
        comparison.check(plain_args, compiled_args, "arguments")
    stats = framefuse.stats()
    assert stats.graphs >= 1
    assert stats.fallbacks == 0
    if backend == "c" and name.startswith(("fusion::", "stencils::")):
        assert stats.kernels >= 1
