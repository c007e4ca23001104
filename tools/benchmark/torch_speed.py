#!/usr/bin/env python3
"""Time Hugging Face models, with random weights, in eager PyTorch and compiled.

For each figure, each compiler gets a process of its own and empty caches. One compiler's first
calls run `--jobs` at a time. Steady timings run one at a time, in turns.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2Model,
    LlamaConfig,
    LlamaModel,
    ViTConfig,
    ViTModel,
)

import framefuse

OURS, PEER = "framefuse", "torch.compile"
MODELS = ("gpt2", "bert", "vit", "llama")
TASKS = ("inference", "training")
ROUNDS = 5
WARM_UP = 4  # calls after the first, in which either compiler may record CUDA graphs

Step = Callable[[], torch.Tensor]


class Case(NamedTuple):
    mode: str
    model: str
    task: str


class Start(NamedTuple):
    first: float  # seconds
    warm_up: float
    error: float  # against eager's result, relative to its largest element


def build(name: str, args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """A model of the usual width, and its inputs. Llama has one block."""
    ids = torch.randint(1000, (args.batch, args.length))
    depth = {"num_hidden_layers": args.layers}
    if name == "gpt2":
        return GPT2Model(GPT2Config(**depth)), {"input_ids": ids, "use_cache": False}
    if name == "bert":
        return BertModel(BertConfig(**depth)), {"input_ids": ids}
    if name == "vit":
        images = torch.randn(args.batch, 3, 224, 224, dtype=args.dtype)
        return ViTModel(ViTConfig(**depth)), {"pixel_values": images}
    widths = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = LlamaConfig(vocab_size=1000, num_hidden_layers=1, **widths)
    return LlamaModel(config), {"input_ids": ids, "use_cache": False}


def steps(case: Case, compiler: str, args: argparse.Namespace) -> tuple[Step, Step]:
    """The eager step and the compiled one, on the same model."""
    torch.manual_seed(0)
    with torch.device(args.device):
        model, inputs = build(case.model, args)
    model.to(args.dtype).train(case.task == "training" and not args.no_dropout)
    parameters = list(model.parameters())

    def stepper(wrap: Callable[[Any], Any]) -> Step:
        forward, update = wrap(model), None
        if args.optimiser != "none":
            update = torch.optim.AdamW(parameters, lr=1e-12).step
            update = wrap(update) if args.optimiser == "compiled" else update

        def infer() -> torch.Tensor:
            with torch.no_grad():
                return forward(**inputs).last_hidden_state

        def train() -> torch.Tensor:
            hidden = forward(**inputs).last_hidden_state
            hidden.float().sin().mean().backward()
            if update is not None:
                update()
            for parameter in parameters:
                parameter.grad = None
            return hidden.detach()

        return infer if case.task == "inference" else train

    compile = framefuse.compile if compiler == OURS else torch.compile
    return stepper(lambda plain: plain), stepper(lambda plain: compile(plain, mode=case.mode))


def seconds(step: Step, calls: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        step()
    if device != "cpu":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def serve(pipe: Any, case: Case, compiler: str, args: argparse.Namespace, folder: str) -> None:
    """Answers each message of a `Worker` in turn."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = folder
    framefuse.config.cache_dir, framefuse.config.suppress_errors = folder, False
    eager, compiled = steps(case, compiler, args)
    seconds(eager, 1, args.device)  # so that no first call pays for loading torch's libraries
    pipe.send(None)
    pipe.recv()
    first, warm_up = (calls * seconds(compiled, calls, args.device) for calls in (1, WARM_UP))
    results = []
    for step in (eager, compiled):
        torch.manual_seed(1)
        results.append(step().float().clone())
    error = (results[1] - results[0]).abs().max() / results[0].abs().max()
    pipe.send(Start(first, warm_up, error.item()))
    calls: dict[Step, int] = {}
    while (is_eager := pipe.recv()) is not None:
        step = eager if is_eager else compiled
        if step not in calls:
            calls[step] = max(1, int(args.seconds / ROUNDS / seconds(step, 2, args.device)))
        pipe.send(seconds(step, calls[step], args.device))


class Worker:
    """A process that holds one compiled model. It is forked before any device is in use."""

    def __init__(self, case: Case, compiler: str, args: argparse.Namespace, root: str) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, other = context.Pipe()
        given = (other, case, compiler, args, tempfile.mkdtemp(dir=root))
        self._process = context.Process(target=serve, args=given)
        self._process.start()
        other.close()

    def time(self, *, eager: bool = False) -> float:
        self.pipe.send(eager)
        return self.pipe.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self._process.join(0.2)
        self._process.kill()


def measure(cases: Sequence[Case], args: argparse.Namespace) -> dict[Case, dict[str, float]]:
    """Prints a line for each case, and returns its ratios. One whose process fails is left out."""
    compilers, starts, ratios = [OURS, PEER][: 1 + args.peer], {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        workers = {(c, case): Worker(case, c, args, root) for c in compilers for case in cases}
        try:
            for worker in workers.values():
                with contextlib.suppress(EOFError, OSError):
                    worker.pipe.recv()
            for compiler in compilers:
                for case in cases:
                    with contextlib.suppress(OSError):
                        workers[compiler, case].pipe.send(True)
                for case in cases:
                    with contextlib.suppress(EOFError, OSError):
                        starts[compiler, case] = workers[compiler, case].pipe.recv()
            for case in cases:
                try:
                    ratios[case] = compare(case, compilers, workers, starts)
                except (EOFError, OSError, KeyError):
                    print(*case, "failed:", traceback.format_exc(0), end="", flush=True)
        finally:
            for worker in workers.values():
                worker.close()
    return ratios


def compare(case: Case, compilers: list[str], workers: Any, starts: Any) -> dict[str, float]:
    """The compilers take turns, so that a busy machine slows them alike."""
    rounds = [
        [workers[OURS, case].time(eager=True), *(workers[c, case].time() for c in compilers)]
        for _ in range(ROUNDS)
    ]
    eager, *times = map(statistics.median, zip(*rounds))
    line = f"{case.mode:15} {case.model:5} {case.task:9} eager {1e3 * eager:7.3f} ms"
    for compiler, taken in zip(compilers, times):
        start = starts[compiler, case]
        line += f" | {compiler} {1e3 * taken:7.3f} ms, first {start.first:5.2f} s"
        line += f" +{start.warm_up:.2f}"
        line += f", error {start.error:.0e}" if compiler == OURS else ""
    print(line, flush=True)
    ratios = {"speed against eager": eager / times[0]}
    if PEER in compilers:
        ratios[f"speed against {PEER}"] = times[1] / times[0]
        ratios[f"first call over {PEER}'s"] = starts[OURS, case].first / starts[PEER, case].first
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--modes", nargs="+", default=["default"], help="of both compilers")
    parser.add_argument("--peer", action="store_true", help="time torch.compile too")
    parser.add_argument("--optimiser", default="none", choices=["none", "eager", "compiled"])
    parser.add_argument("--no-dropout", action="store_true", help="train in evaluation mode")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default=torch.float32, type=lambda name: getattr(torch, name))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at once")
    args = parser.parse_args()
    cases = [Case(*each) for each in itertools.product(args.modes, args.models, args.tasks)]
    ratios: dict[Case, dict[str, float]] = {}
    for first in range(0, len(cases), args.jobs):
        ratios |= measure(cases[first : first + args.jobs], args)
    for mode in args.modes:
        found = [each for case, each in ratios.items() if case.mode == mode]
        for name in found[0] if found else ():
            values = [each[name] for each in found]
            print(
                f"{mode}: {name}: geomean {statistics.geometric_mean(values):.2f},"
                f" from {min(values):.2f} to {max(values):.2f}, over {len(values)} cases"
            )


if __name__ == "__main__":
    main()
