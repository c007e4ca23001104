#!/usr/bin/env python3
"""Attention on CUDA tensors, forward and backward, beside torch.compile in the same process."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Mapping

import torch
import torch._functorch.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import framefuse

SAMPLES, REPEATS = 25, 10


def causal(batch, head, query, key):
    return query >= key


def flex(mask_mod, length, score_mod=None):
    mask = create_block_mask(mask_mod, None, None, length, length)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, mask)


def flex_causal(heads, length):
    return flex(causal, length)


def flex_alibi(heads, length):
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    return flex(causal, length, lambda score, b, h, q, k: score + slopes[h] * (k - q))


def flex_window(heads, length):
    return flex(lambda b, h, q, k: (q >= k) & (q - k < length // 4), length)


def flex_documents(heads, length):
    ids = torch.arange(length, device="cuda") // (length // 3)
    return flex(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), length)


def written_causal(heads, length):
    def attend(q, k, v):
        at = torch.arange(q.size(-2), device=q.device)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        return scores.masked_fill(at[:, None] < at, -math.inf).softmax(-1) @ v

    return attend


def torchs_kernel(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


PROGRAMS = (flex_causal, flex_alibi, flex_window, flex_documents, written_causal)


def operands(shape, dtype) -> list[torch.Tensor]:
    """The queries, keys and values, and the gradient of the result."""
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda", dtype=dtype).requires_grad_(k < 3) for k in range(4)]


def passes(function, tensors) -> tuple[list[Callable[[], object]], list[torch.Tensor]]:
    """The forward and the backward pass, each run once, and the result and the gradients."""
    *given, upstream = tensors
    plain, result = [each.detach() for each in given], function(*given)
    calls = [
        lambda: [function(*plain)],
        lambda: torch.autograd.grad(result, given, upstream, retain_graph=True),
    ]
    return calls, [each for call in calls for each in call()]


def prepare(function, tensors, others: Mapping[str, Callable]) -> dict[str, list[Callable]]:
    """Each contender's passes, once framefuse's results have been checked against them all."""
    framefuse.config.suppress_errors = False
    ours, results = passes(framefuse.compile(function, fullgraph=True), tensors)
    found = {"framefuse": ours}
    for name, other in others.items():
        found[name], expected = passes(other, tensors)
        for got, want in zip(results, expected, strict=True):
            error = (got.float() - want.float()).norm() / want.float().norm()
            assert error < 2e-2, f"framefuse differs from {name} by {error:.3g}"
    return found


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPEATS


def report(title: str, contenders: Mapping[str, list[Callable]]) -> None:
    """The contenders take turns, so that they share any change in the GPU's clock."""
    calls = [call for each in contenders.values() for call in each]
    samples = [[*map(seconds, calls)] for _ in range(SAMPLES)]
    best = [min(column) * 1e6 for column in zip(*samples)]
    for name, forward, backward in zip(contenders, best[::2], best[1::2]):
        print(f"{title:<16}{name:<16}forward {forward:7.0f} us, backward {backward:7.0f} us")


def peers(program, function) -> dict[str, Callable]:
    own = {"torch's kernel": torchs_kernel} if program is flex_causal else {}
    return {"torch.compile": torch.compile(function, dynamic=False), **own}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only programs whose name contains this")
    parser.add_argument("--shape", type=int, nargs=4, default=(4, 16, 4096, 64))
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    tensors = operands(options.shape, getattr(torch, options.dtype))
    for program in (each for each in PROGRAMS if options.k in each.__name__):
        function = program(*options.shape[1:3])
        report(program.__name__, prepare(function, tensors, peers(program, function)))


if __name__ == "__main__":
    main()
