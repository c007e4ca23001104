"""Copies that a loop puts away in an array too large for the caches."""

import numpy as np
import pytest
from checks import check
from planned import Planned

from framefuse.backends.c.host import build
from framefuse.backends.c.kernels import distant
from framefuse.backends.plan.ops import KERNEL
from framefuse.backends.plan.target import Target


def recorded(u, history):
    for step in range(len(history)):
        history[step] = u
        u = u * 0.5 + np.roll(u, 1)
    return u


def read_back(u, history):
    for step in range(1, len(history)):
        history[step] = u
        u = u * 0.5 + history[step - 1]
    return u


def thinned(u, history):
    for step in range(len(history)):
        history[step] = u[::-1]
        u = u * 0.5 + 1
    return u


@pytest.mark.parametrize(("fn", "count"), [(recorded, 1), (read_back, 0), (thinned, 0)])
def test_only_plain_copies_that_the_loop_leaves_alone(fn, count):
    backend = Planned(Target(cache_bytes=1))
    check(fn, np.arange(4096.0), np.ones((17, 4096)), backend=backend, exact=True)
    assert sum(node.kwargs["kernel"].is_deposit for node in backend.nodes(KERNEL)) == count


@pytest.mark.parametrize("length", [4099, 100_003])
def test_native_copies_at_any_alignment(length, monkeypatch):
    for module in (build, distant):
        monkeypatch.setattr(module, "CACHE_BYTES", 1)
    written, write = [], distant.write_deposit
    monkeypatch.setattr(distant, "write_deposit", lambda *args: written.append(write(*args)))
    u, history = np.arange(length, dtype=np.float32), np.ones((17, length), np.float32)
    check(recorded, u, history, backend="c", exact=True)
    assert written
