#!/usr/bin/env python3
"""Single figures on the GPU, each beside its peers: bandwidth, call overhead, loops, templates."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cupy
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from gpukit import GPU_CONTENDERS, check_on_device, measure_all, seconds_of
from processes import Turn, answer
from results import Result, selected
from workkit import Function

import framefuse

SAMPLES, LONGEST_SAMPLE_SECONDS = 7, 0.03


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


def rows() -> tuple[Any, ...]:
    return (normal(16384, 4096),)


def heads() -> tuple[Any, ...]:
    return *(normal(4, 16, 4096, 64, dtype=np.float16) for _ in range(3)), cupy.arange(4096)


def quantised() -> tuple[Any, ...]:
    w = cupy.random.randint(-127, 128, (8192, 8192)).astype(np.int8)
    return normal(16, 8192, dtype=np.float16) / 8, w, normal(8192, dtype=np.float16) / 100


# The same programs as PyTorch's users write them, each as a function of the `torch` module.


def torch_gelu(torch: Any) -> Function:
    return torch.compile(functools.partial(torch.nn.functional.gelu, approximate="tanh"))


def torch_layer_norm(torch: Any) -> Function:
    norm = torch.nn.functional.layer_norm
    return torch.compile(lambda x, gain, shift: norm(x, x.shape[-1:], gain, shift))


def torch_int8_linear(torch: Any) -> Function:
    return torch.compile(lambda x, w, scale: (x @ w.to(x.dtype).T) * scale)


def torch_half_linear(torch: Any) -> Function:
    """The weights are scaled and widened once, before the clock starts."""
    widened = functools.cache(lambda w, scale: (w * scale[:, None]).T)
    return lambda x, w, scale: x @ widened(w, scale)


def torch_attention(torch: Any) -> Function:
    def attention(q, k, v, position):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        return torch.where(position[:, None] >= position, scores, -torch.inf).softmax(-1) @ v

    return torch.compile(attention)


def torch_flex_attention(torch: Any) -> Function:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    causal = flex.create_block_mask(lambda b, h, row, key: row >= key, None, None, 4096, 4096)
    compiled = torch.compile(flex.flex_attention)
    return lambda q, k, v, position: compiled(q, k, v, block_mask=causal)


def torch_attention_kernel(torch: Any) -> Function:
    kernel = torch.nn.functional.scaled_dot_product_attention
    return lambda q, k, v, position: kernel(q, k, v, is_causal=True)


@dataclass(frozen=True)
class Figure:
    """`make` gives CuPy's arrays. `peers` are by name, of which the first word is a package."""

    fn: Function
    make: Callable[[], tuple[Any, ...]]
    repeats: int
    peers: Mapping[str, Callable[[Any], Function]] = field(default_factory=dict)


FIGURES = {
    "copy": Figure(lambda x: x.copy(), rows, 40),
    "gelu": Figure(gelu, rows, 40, {"torch compile": torch_gelu}),
    "softmax": Figure(
        softmax, rows, 40, {"torch compile": lambda torch: torch.compile(lambda x: x.softmax(-1))}
    ),
    "layer_norm": Figure(
        layer_norm,
        lambda: (*rows(), normal(4096), normal(4096)),
        40,
        {"torch compile": torch_layer_norm},
    ),
    "overhead": Figure(
        multiply_add,
        lambda: (normal(1024), normal(1024)),
        2000,
        {
            "torch compile": lambda torch: torch.compile(multiply_add),
            "jax jit": lambda jax: jax.jit(multiply_add),
        },
    ),
    "stencil": Figure(
        relax,
        lambda: (normal(1024, 1024), 200),
        1,
        {"torch compile": lambda torch: torch.compile(relax)},
    ),
    "int8": Figure(
        int8_linear,
        quantised,
        100,
        {"torch compile": torch_int8_linear, "torch float16 matmul": torch_half_linear},
    ),
    "attention": Figure(
        causal_attention,
        heads,
        10,
        {
            "torch compile": torch_attention,
            "torch flex_attention": torch_flex_attention,
            "torch attention kernel": torch_attention_kernel,
        },
    ),
}


def measure(figure: Figure, name: str, mode: str | None, turn: Turn) -> Result:
    """The first call is judged against CuPy's. Only framefuse's has the machine to itself."""
    args, place = figure.make(), cupy.copy
    expected = figure.fn(*(cupy.copy(a) if isinstance(a, cupy.ndarray) else a for a in args))
    cupy.get_default_memory_pool().free_all_blocks()
    if name == "framefuse":
        framefuse.config.suppress_errors = False
        fn = framefuse.compile(figure.fn, fullgraph=True, mode=mode)
    elif name == "cupy":
        fn = figure.fn
    else:
        package = name.split()[0]
        fn = figure.peers[name](importlib.import_module(package))
        place = lambda array: GPU_CONTENDERS[package].place(array.get())  # noqa: E731
    args, results = [place(a) if isinstance(a, cupy.ndarray) else a for a in args], []
    with turn() if name == "framefuse" else contextlib.nullcontext():
        cold = seconds_of(lambda: results.append(fn(*args)))
    rtol = 1e-2 if expected.dtype == np.float16 else None
    check_on_device(expected, results.pop(), rtol, strict=name == "framefuse")
    with turn():
        once = min(seconds_of(lambda: fn(*args)) for _ in range(2))
        repeats = max(min(figure.repeats, int(LONGEST_SAMPLE_SECONDS / once)), 1)
        steady = min(seconds_of(lambda: fn(*args), repeats) for _ in range(SAMPLES))
    return Result("ok", cold=cold, steady=steady)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-k", default="", help=f"only some of {','.join(FIGURES)}")
    add("--mode", help="as for framefuse.compile")
    add("--peers", action="store_true", help="time PyTorch and JAX as well")
    add("--jobs", type=int, default=1, help="processes that prepare at once")
    add("--timeout", type=float, default=300, help="seconds for one process")
    add("-v", "--verbose", action="store_true", help="show what the processes print")
    add("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, contender, channel = args.child
        answer(channel, functools.partial(measure, FIGURES[name], contender, args.mode))
        return 0
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    pairs = {
        name: ["framefuse", "cupy", *(FIGURES[name].peers if args.peers else ())]
        for name in selected(FIGURES, args.k)
    }
    script, statuses = [__file__, *([f"--mode={args.mode}"] if args.mode else [])], set()
    for name, row in measure_all(script, pairs, args):
        for contender, result in row.items():
            found = f"{result.status} {result.detail}"
            if result.steady is not None:
                found = f"{result.steady * 1e6:9.1f} us, first call {result.cold:.2f} s"
            print(f"{name:<12}{contender:<24}{found}", flush=True)
        statuses.add(row["framefuse"].status)
    return 0 if statuses == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main())
