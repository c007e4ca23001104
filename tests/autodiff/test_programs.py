"""Whole programs: their gradients agree with finite differences, and are fused."""

import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gradients import check_gradient

import framefuse
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.planner import plan
from framefuse.backends.plan.target import Target
from framefuse.graph import ops
from framefuse.graph.autodiff import tapes

PROGRAMS = runpy.run_path(str(Path(__file__).with_name("programs.py")))["PROGRAMS"]
COMPILED = ["wave_over_three_buffers", "particles_with_a_cutoff", "time_warping", "perceptron"]
X = np.linspace(0.1, 2, 50)


def graph_of(fn, *args):
    graphs = []
    with pytest.raises(framefuse.BackendCompilerFailed):  # so it is not run
        framefuse.compile(fn, backend=lambda graph, inputs: graphs.append(graph))(*args)
    (graph,) = graphs
    return graph


def taped_shapes(fn, *args):
    primitives = (p for n in graph_of(fn, *args).nodes if n.call for p in n.call.expansion or ())
    return [primitive.result.type.shape for primitive in primitives if primitive.op is ops.EMPTY]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted({*PROGRAMS} - {*COMPILED}))
def test_replayed(name):
    fn, args = PROGRAMS[name]
    check_gradient(fn, *args)


@pytest.mark.parametrize("name", ["heat", "binomial_tree", "branches_on_arrays", "sparse_rows"])
def test_with_symbolic_sizes(name):
    fn, args = PROGRAMS[name]
    check_gradient(fn, *args, dynamic=True)


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_with_no_library_call(name):
    fn, args = PROGRAMS[name]
    check_gradient(fn, *args, backend="c")
    assert framefuse.stats().library_calls == 0


def test_an_elementwise_loss_and_its_gradient_are_one_kernel():
    check_gradient(lambda x: np.sum(np.tanh(x) ** 2 / (1 + x)), X, backend="c")
    assert framefuse.stats().kernels == 1


def diffuse(start, rate):
    u = start.copy()
    for _ in range(300):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    return (u**2).sum()


def test_a_linear_stencil_needs_no_tape_and_no_more_kernels_backward_than_forward():
    start = np.sin(np.arange(4000.0))
    assert not taped_shapes(framefuse.grad(diffuse), start, 0.2)
    planned = plan(graph_of(framefuse.grad(diffuse), start, 0.2), Target())
    loops = [node for node in planned.nodes if node.op is ops.LOOP]
    forward, backward = (sum(node.op is KERNEL for node in loop.region.walk()) for loop in loops)
    assert backward <= forward


def test_the_views_of_a_stencil_share_one_tape():
    assert taped_shapes(framefuse.grad(diffuse, 1), X, 0.2) == [(300, 50)]


def test_what_an_inner_loop_reads_is_computed_again():
    def pairs(start):
        x = start.copy()
        for _ in range(20):
            pull = np.zeros(50)
            for i in range(50):
                for j in range(50):
                    pull[i] += np.sin(x[i] - x[j]) * np.exp(x[j])
            x += 0.001 * pull
        return x.sum()

    assert taped_shapes(framefuse.grad(pairs), X) == [(20, 50)]


def test_a_loop_over_elements_tapes_elements():
    def recurrence(x):
        a = x.copy()
        for i in range(1, len(a)):
            a[i] *= np.sin(a[i - 1])
        return a.sum()

    assert taped_shapes(framefuse.grad(recurrence), X) == [(49,), (49,)]


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_a_while_loop_outgrows_its_tape(backend, monkeypatch):
    def creep(x, y):
        step = 1.0
        while step > 0.01:
            x, y, step = x + 0.1 * step * np.sin(x * y[0]), y + 0.1 * np.cos(y * x), step * 0.9
        return x + y.sum()

    monkeypatch.setattr(tapes, "_FIRST_RESERVED", 20)
    check_gradient(creep, 0.3, np.array([0.5, 0.2]), backend=backend)


def test_a_generous_limit_on_passes_reserves_little():
    def root(x):
        guess = x
        for _ in range(10**12):
            guess, before = (guess + x / guess) / 2, guess
            if np.abs(guess - before).max() < 1e-12:
                break
        return guess.sum()

    tracemalloc.start()
    try:
        found = framefuse.compile(framefuse.grad(root), backend="eager")(X)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, 0.5 / np.sqrt(X))


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_an_array_that_only_some_passes_have(backend):
    def momentum(x):
        last = 1
        for step in range(20):
            x = np.cos(x) * last
            last = np.sin(x) if x[step] > 0.5 else 1
        return x.sum()

    check_gradient(momentum, X, backend=backend)
