#!/usr/bin/env python3
"""The fuzzer on a GPU and on every core, with NumPy's arrays or with CuPy's."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

sys.path.append(str(Path(__file__).resolve().parents[1]))

from fuzz import prelude
from fuzz.oracle import Setup, Verdict
from fuzz.programs import THEMES, generate
from fuzz.worker import Worker


class Crossing:
    """Moves the arrays of one call to the GPU and back, so that what overlapped still does."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._twins: dict[int, tuple[Any, Any]] = {}  # by id: an array, and that on the other side
        self._blocks: dict[int, tuple[Any, Any]] = {}  # by device address: bytes here, and there

    def move(self, item: Any, cls: type, convert: Callable[[Any], Any]) -> Any:
        """Containers are changed in place, since the program may change them too."""
        if type(item) is cls:
            if id(item) not in self._twins:
                twin = convert(item)
                self._twins |= {id(item): (item, twin), id(twin): (twin, item)}
            return self._twins[id(item)][1]
        if type(item) is tuple:
            return tuple(self.move(part, cls, convert) for part in item)
        parts = vars(item) if isinstance(item, prelude.Box) else item
        if type(parts) in (list, deque, dict):
            for key in parts if type(parts) is dict else range(len(parts)):
                parts[key] = self.move(parts[key], cls, convert)
        return item

    def upload(self, array: Any) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if not array.size:
            return self._cupy.empty(array.shape, array.dtype)
        start = byte_bounds(root)[0]
        found = [there for here, there in self._blocks.values() if here.ctypes.data == start]
        here = root.ravel("K").view(np.uint8)
        there = found[0] if found else self._cupy.asarray(here)
        self._blocks[there.data.ptr] = here, there
        pointer = there.data + (array.ctypes.data - start)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def download(self, array: Any) -> Any:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        memory = array.data.mem
        if memory.ptr not in self._blocks:
            there = self._cupy.ndarray(
                memory.size, np.uint8, array.data + (memory.ptr - array.data.ptr)
            )
            self._blocks[memory.ptr] = there.get(), there
        here = self._blocks[memory.ptr][0]
        return np.ndarray(
            array.shape, array.dtype, here, array.data.ptr - memory.ptr, array.strides
        )

    def write_back(self) -> None:
        for here, there in self._blocks.values():
            here[...] = there.get()


def on_cupy(function: Callable[..., Any]) -> Callable[..., Any]:
    import cupy

    def call(*args: Any) -> Any:
        crossing = Crossing(cupy)
        placed = crossing.move(args, np.ndarray, crossing.upload)
        try:
            result = function(*placed)
        finally:
            crossing.write_back()
            crossing.move(placed, cupy.ndarray, crossing.download)
        return crossing.move(result, cupy.ndarray, crossing.download)

    return call


# CuPy compiles its own kernels as the plain program runs, so that gets longer.
SETUPS = {
    "numpy": Setup("triton", plain_seconds=0.3),
    "cupy": Setup("triton", around=on_cupy, plain_seconds=4),
}


def work(job: int, args: argparse.Namespace) -> list[Verdict]:
    """Judge one job's share of the programs. Only its worker, a child, opens the GPU."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[job % len(cores)]])  # which also leaves it one compile worker
    deadline, verdicts = time.monotonic() + args.seconds, []
    worker = Worker(SETUPS[args.arrays])
    for seed in range(args.seed + job, args.seed + args.count, args.jobs):
        if time.monotonic() > deadline:
            break
        source, start = generate(seed, args.themes), time.monotonic()
        verdicts.append(verdict := worker.judge(source))
        if args.verbose:
            print(
                f"{seed} {verdict.kind} in {time.monotonic() - start:.1f} s\n", end="", flush=True
            )
        if verdict.failed:
            args.output.mkdir(parents=True, exist_ok=True)
            (args.output / f"{args.arrays}_{seed}.py").write_text(source)
            print(f"seed {seed}: {verdict.kind} {verdict.detail}", flush=True)
            worker = Worker(SETUPS[args.arrays])  # a GPU's errors are sticky
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arrays", choices=SETUPS, default="numpy", help="whose arrays the programs get")
    add("--seed", type=int, default=0, help="of the first program; the others follow it")
    add("--count", type=int, default=1000, help="how many programs")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--themes", nargs="+", choices=THEMES, help="use these in every program")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="programs at once")
    add("--output", type=Path, default=Path("fuzz-failures"), help="the folder for what fails")
    add("-v", "--verbose", action="store_true", help="print a line for each program")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:
        shares = pool.map(functools.partial(work, args=args), range(args.jobs))
        verdicts = [verdict for share in shares for verdict in share]
    kinds = Counter(verdict.kind for verdict in verdicts)
    ran = Counter(verdict.ran for verdict in verdicts if verdict.kind == "ok")
    print(f"{len(verdicts)} programs: " + ", ".join(f"{n} {k}" for k, n in kinds.most_common()))
    print("Ran " + ", ".join(f"{n} {how}" for how, n in ran.most_common()))
    return 1 if any(verdict.failed for verdict in verdicts) else 0


if __name__ == "__main__":
    sys.exit(main())
