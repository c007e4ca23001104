"""Calls that cannot be compared with eager torch, which would start its own compiler."""

import torch

import framefuse


def test_cond_and_while_loop_are_branches_and_loops():
    @framefuse.compile(fullgraph=True)
    def f(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (x[0] * 0, x))

    assert [f(torch.full((2,), k))[1].tolist() for k in (1.0, -1.0)] == [[16, 16], [-16, -16]]
    assert framefuse.stats().graphs == 1
