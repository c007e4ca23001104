#!/usr/bin/env python3
"""Single figures on the GPU, each beside its peers: bandwidth, call overhead, loops, templates."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from compare import Comparison
from gpukit import GPU_CONTENDERS, seconds_of, to_host

import framefuse

SAMPLES = 7


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, shift):
    centred = x - x.mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) + shift


def multiply_add(x, y):
    return x * y + 1.0


def relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def causal_attention(q, k, v, position):
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    return softmax(np.where(position[:, None] >= position, scores, -np.inf)) @ v


def int8_linear(x, w, scale):
    return (x @ w.astype(x.dtype).T) * scale


def normal(*shape: int, dtype: Any = np.float32) -> Any:
    return cupy.random.standard_normal(shape, dtype=np.float32).astype(dtype)


def best(call: Callable[[], Any], repeats: int) -> str:
    return f"{min(seconds_of(call, repeats) for _ in range(SAMPLES)) * 1e6:.1f} us"


def report(fn: Any, args: tuple[Any, ...], repeats: int, options: argparse.Namespace) -> None:
    """Checks framefuse's first call against CuPy's result, and times everybody."""

    def copies() -> list[Any]:
        return [a.copy() if isinstance(a, cupy.ndarray) else a for a in args]

    compiled, results, own = framefuse.compile(fn, fullgraph=True, mode=options.mode), [], copies()
    first = seconds_of(lambda: results.append(compiled(*own)))
    rtol = 1e-2 if results[0].dtype == np.float16 else None
    Comparison(rtol=rtol).check(to_host(fn(*copies())), to_host(results.pop()))
    line = f"{fn.__name__}: framefuse {best(lambda: compiled(*own), repeats)} (first {first:.2f} s)"
    line += f", CuPy {best(lambda: fn(*own), max(repeats // 4, 1))}"
    if options.torch and fn is not relax:  # which torch.compile unrolls, for half a minute
        peer = GPU_CONTENDERS["torch"]
        theirs, tensors = peer.wrap(fn), [peer.place(a.get()) for a in args]
        line += f", torch.compile {best(lambda: theirs(*tensors), repeats)}"
    print(line, flush=True)


def bandwidth(options: argparse.Namespace) -> None:
    x, copy = normal(16384, 4096), normal(16384, 4096)
    print("device copy:", best(lambda: copy.data.copy_from_device_async(x.data, x.nbytes), 40))
    for fn, args in [(gelu, (x,)), (softmax, (x,)), (layer_norm, (x, normal(4096), normal(4096)))]:
        report(fn, args, 40, options)


def overhead(options: argparse.Namespace) -> None:
    report(multiply_add, (normal(1024), normal(1024)), 2000, options)


def stencil(options: argparse.Namespace) -> None:
    report(relax, (normal(1024, 1024), 200), 1, options)


def attention(options: argparse.Namespace) -> None:
    q, k, v = (normal(4, 16, 4096, 64, dtype=np.float16) for _ in range(3))
    report(causal_attention, (q, k, v, cupy.arange(4096)), 10, options)
    if options.torch:
        import torch

        kernel = torch.nn.functional.scaled_dot_product_attention
        tensors = [torch.from_dlpack(array) for array in (q, k, v)]
        print("torch's own attention kernel:", best(lambda: kernel(*tensors, is_causal=True), 10))


def int8(options: argparse.Namespace) -> None:
    w = cupy.random.randint(-127, 128, (8192, 8192)).astype(np.int8)
    x, scale = normal(16, 8192, dtype=np.float16) / 8, normal(8192, dtype=np.float16) / 100
    report(int8_linear, (x, w, scale), 100, options)
    wide = w.astype(np.float16)
    print("float16 matmul in cuBLAS:", best(lambda: x @ wide.T, 100))


FIGURES = {f.__name__: f for f in (stencil, bandwidth, overhead, int8, attention)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", default=[*FIGURES], help=", ".join(FIGURES))
    parser.add_argument("--mode", help="as for framefuse.compile")
    parser.add_argument("--torch", action="store_true", help="time torch.compile as well")
    options = parser.parse_args()
    framefuse.config.suppress_errors = framefuse.config.disk_cache = False
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for name in options.figures:
        FIGURES[name](options)


if __name__ == "__main__":
    main()
