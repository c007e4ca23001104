#!/usr/bin/env python3
"""Time Hugging Face models, with random weights, in eager PyTorch and compiled."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

import framefuse

COMPILERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "framefuse": lambda model: framefuse.compile(model, fullgraph=True),
    "torch.compile": lambda model: torch.compile(model),
}
MODELS = ("gpt2", "bert", "vit", "llama")
ROUNDS = 5


def build(name: str, args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """A model of the usual width, and its inputs. Llama has one block."""
    ids = torch.randint(1000, (args.batch, args.length), device=args.device)
    depth = {"num_hidden_layers": args.layers}
    if name == "gpt2":
        return hf.GPT2Model(hf.GPT2Config(**depth)), {"input_ids": ids, "use_cache": False}
    if name == "bert":
        return hf.BertModel(hf.BertConfig(**depth)), {"input_ids": ids}
    if name == "vit":
        images = torch.randn(args.batch, 3, 224, 224, device=args.device, dtype=args.dtype)
        return hf.ViTModel(hf.ViTConfig(**depth)), {"pixel_values": images}
    widths = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = hf.LlamaConfig(vocab_size=1000, num_hidden_layers=1, **widths)
    return hf.LlamaModel(config), {"input_ids": ids, "use_cache": False}


def stepper(model: Any, inputs: dict[str, Any], mode: str) -> Callable[[], Any]:
    def step() -> Any:
        with torch.no_grad() if mode == "inference" else contextlib.nullcontext():
            hidden = model(**inputs).last_hidden_state
        if mode == "training":
            hidden.float().sin().mean().backward()
            for parameter in parameters:
                parameter.grad = None
        return hidden

    parameters = list(model.parameters())
    return step


def seconds(step: Callable[[], Any], calls: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        step()
    if device != "cpu":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def measure(name: str, mode: str, args: argparse.Namespace) -> None:
    """The compilers take turns, so that a busy machine slows them alike."""
    model, inputs = build(name, args)
    model.to(args.device, args.dtype).eval()
    steps = {each: stepper(COMPILERS[each](model), inputs, mode) for each in args.compilers}
    first = {each: seconds(step, 1, args.device) for each, step in steps.items()}
    calls = max(1, int(args.seconds / ROUNDS / seconds(steps["eager"], 2, args.device)))
    rounds = [
        {k: seconds(step, calls, args.device) for k, step in steps.items()} for _ in range(ROUNDS)
    ]
    times = {each: statistics.median(taken[each] for taken in rounds) for each in steps}
    wanted = steps["eager"]().float()
    for each, step in steps.items():
        error = (step().float() - wanted).abs().max() / wanted.abs().max()
        print(
            f"{name:6} {mode:10} {each:14} {1e3 * times[each]:9.2f} ms"
            f" {times['eager'] / times[each]:5.2f}x  first call {first[each]:6.2f} s"
            f"  error {error:.0e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--modes", nargs="+", default=["inference", "training"])
    parser.add_argument("--peer", action="store_true", help="time torch.compile too")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default=torch.float32, type=lambda name: getattr(torch, name))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    args = parser.parse_args()
    args.compilers = [*COMPILERS][: 2 + args.peer]
    framefuse.config.suppress_errors = False
    torch.manual_seed(0)
    for name in args.models:
        for mode in args.modes:
            measure(name, mode, args)


if __name__ == "__main__":
    main()
