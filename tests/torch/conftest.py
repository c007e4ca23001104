"""These tests need torch. With ACCEPTANCE_DEVICE=cuda they run on a GPU."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)  # its idle threads spin, which slows the other tests


@pytest.fixture
def always_fuse(monkeypatch):
    """Fuse even tensors that are too small to gain by it."""
    from framefuse.backends.torch import costs

    free = costs.Costs(call=1, byte=0, launch=0, tensor=0, recording=0, least_gain=0)
    monkeypatch.setattr(costs, "COSTS", dict.fromkeys(costs.COSTS, free))
