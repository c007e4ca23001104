"""Long loops, reversed a segment at a time."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from gradients import check_gradient

import framefuse
from framefuse.graph import ops, sizes
from framefuse.graph.autodiff import segments

PROGRAMS = runpy.run_path(str(Path(__file__).with_name("programs.py")))["PROGRAMS"]
SUITED = """
heat wave_over_three_buffers lorenz_by_runge_kutta schroedinger_by_split_steps kalman_likelihood
recurrence_in_place smoothing_over_swapped_buffers
"""


@pytest.fixture
def segmented(monkeypatch):
    """The loops that were, which is all those that can be."""
    loops, is_worthwhile = [], segments.Segments.is_worthwhile

    def always(self, passes):
        is_worthwhile(self, passes)
        self.length = 7
        loops.append(self)
        return True

    monkeypatch.setattr(segments, "MOST_TAPED", 0)
    monkeypatch.setattr(segments.Segments, "is_worthwhile", always)
    return loops


@pytest.mark.parametrize("name", SUITED.split())
def test_replayed(name, segmented):
    fn, args = PROGRAMS[name]
    check_gradient(fn, *args)
    assert segmented


def forced(start, rate, steps):
    u, source, total = np.asfortranarray(start * 1), start[::-1], 0.0
    inner = u[1:-1]
    for step in range(steps):
        inner += rate * np.sin(u[2:] - u[:-2]) + 0.01 * step * source[1:-1]
        if step % 4 == 1:
            continue
        total += u[step % 3, 0] ** 2
    return total + (u**2).sum()


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_any_number_of_passes(backend, segmented):
    start = np.sin(np.arange(15.0)).reshape(5, 3)
    both = framefuse.grad(lambda start, rate, steps: forced(start, rate, steps), (0, 1))
    compiled = framefuse.compile(both, backend=backend, dynamic=True, fullgraph=True)
    for steps in (30, 28, 22):
        found = compiled(start, 0.1, steps)
        for position, direction in enumerate((np.cos(start), 1.0)):
            given = [[start, 0.1, steps] for _ in range(2)]
            for each, sign in zip(given, (1, -1)):
                each[position] = each[position] + sign * 1e-6 * direction
            slope = (forced(*given[0]) - forced(*given[1])) / 2e-6
            assert np.sum(found[position] * direction) == pytest.approx(slope, rel=1e-5)
    assert len(segmented) == 1


@pytest.mark.parametrize(("argnums", "most_states"), [(0, 0), (1, 250)])
def test_tapes_grow_as_the_root_of_the_passes(argnums, most_states):
    def diffuse(start, rate):
        u = start.copy()
        for _ in range(10_000):
            u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
        return (u**2).sum()

    graphs, gradient = [], framefuse.grad(diffuse, argnums)
    with pytest.raises(framefuse.BackendCompilerFailed):  # so it is not run
        framefuse.compile(gradient, backend=lambda graph, _: graphs.append(graph))(
            np.ones(10**5), 0.2
        )
    primitives = (p for node in graphs[0].nodes if node.call for p in node.call.expansion or ())
    lengths = [p.result.type.shape[0] for p in primitives if p.op is ops.EMPTY]
    assert most_states / 2 <= sum(map(sizes.estimate, lengths)) <= most_states
