"""Rewrites that do less work for the same bits."""

import numpy as np
import pytest
from checks import check
from planned import Planned

from framefuse.backends.plan.kernel import Compute, Reduce
from framefuse.backends.plan.ops import KERNEL


def kernels_of(f, *args):
    backend = Planned()
    check(f, *args, backend=backend)
    return [node.kwargs["kernel"] for node in backend.nodes(KERNEL)]


@pytest.mark.parametrize(
    ("value", "rows", "dtype"),
    [(np.uint8(255), 127, "i2"), (np.uint8(255), 129, "i4"), (np.int16(-(2**15)), 20, "i4")],
)
def test_short_integers_are_summed_in_what_holds_their_sum(value, rows, dtype):
    (kernel,) = kernels_of(lambda x: (x.sum(axis=0), x.mean(axis=0)), np.full((rows, 9), value))
    assert {s.value.dtype for s in kernel.statements if isinstance(s, Reduce)} == {np.dtype(dtype)}


def test_a_function_of_one_coordinate_is_not_computed_over_the_grid():
    def f(x, y):
        across, down = np.meshgrid(x, y)
        return np.sin(2 * across) * np.cos(np.mgrid[:20, :12][1]) * down + down

    *lines, grid = kernels_of(f, np.linspace(0, 1, 12), np.linspace(0, 1, 20))
    assert [len(kernel.axes) for kernel in lines] == [1]
    assert {t.op.name for t in grid.terms if isinstance(t, Compute)} == {"multiply", "add"}


def test_a_grid_that_is_written_to_varies_everywhere():
    def f(x):
        across, _ = np.meshgrid(x, x)
        view = across[::-1]
        across[3] = 7
        return np.sin(across), np.cos(view)

    kernels_of(f, np.linspace(0, 1, 20))
