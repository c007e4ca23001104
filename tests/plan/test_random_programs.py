"""Random programs give the same results under any of the planner's choices."""

import array_programs
import pytest
from checks import check_made
from planned import GPU_LIKE, Planned

from framefuse.backends.plan import borders, loops, reuse
from framefuse.backends.plan.target import Target

TARGETS = [Target(), Target(unroll_limit=2, scalar_limit=0, store_cost=1), GPU_LIKE]


@pytest.fixture(autouse=True)
def small_arrays_count_as_large(monkeypatch):
    monkeypatch.setattr(borders, "_MIN_EXTENT", 4)
    monkeypatch.setattr(borders, "_MIN_ROWS", 4)
    monkeypatch.setattr(loops, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(reuse, "_MIN_BYTES", 0)


def check_seed(seed, backend, **options):
    f = array_programs.define(array_programs.program(seed))
    try:
        f(*array_programs.inputs(seed))
    except IndexError:
        options["raises"] = IndexError
    check_made(f, lambda: array_programs.inputs(seed), backend=backend, fullgraph=False, **options)


@pytest.mark.parametrize("seed", range(90))
def test_random_program(seed):
    check_seed(seed, Planned(TARGETS[seed % 3]), dynamic=seed % 4 == 0 or None)
