#!/usr/bin/env python3
"""The GPU tests and, where there is a GPU, the fuzzer, the single figures and the benchmark."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from gpukit import has_gpu

ROOT = Path(__file__).resolve().parents[2]


def commands(args: argparse.Namespace) -> list[list[str]]:
    jobs = f"--jobs={args.jobs}"
    tests = ["-m", "pytest", "-q", "tests/gpu"]
    tests += [f"-n{args.jobs}"] if importlib.util.find_spec("xdist") else []
    if not has_gpu():
        print("No GPU or no CuPy: kernels run in Triton's interpreter and are compiled for sm_90.")
        return [tests]
    fuzz = ["tools/fuzz/gpu.py", jobs, f"--seconds={args.fuzz_seconds}"]
    timed = [jobs, f"--timeout={args.timeout}"]
    return [
        tests,
        ["tools/benchmark/gpu_figures.py", *timed, *["--peers"] * args.peers],
        ["tools/benchmark/gpu.py", *timed, *["--contenders=framefuse"] * (not args.peers)],
        *([*fuzz, f"--arrays={arrays}"] for arrays in ("numpy", "cupy")),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", action="store_true", help="time JAX and torch.compile as well")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at once")
    add("--timeout", type=float, default=300, help="seconds for one timed process")
    add("--fuzz-seconds", type=float, default=600, help="at most, for each kind of array")
    failures = 0
    for command in commands(parser.parse_args()):
        print("\n$ python", *command, flush=True)
        start = time.monotonic()
        status = subprocess.call([sys.executable, *command], cwd=ROOT)
        print("FAILED" if status else "Passed", f"in {time.monotonic() - start:.0f} s", flush=True)
        failures += bool(status)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
