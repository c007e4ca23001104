#!/usr/bin/env python3
"""The GPU tests and, where there is a GPU, the fuzzer, the single figures and the benchmark."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from gpukit import has_gpu

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="time JAX and torch.compile as well")
    peers = parser.parse_args().peers
    commands = [["-m", "pytest", "tests/gpu"]]
    if has_gpu():
        commands += [
            *(["tools/fuzz/gpu.py", "--arrays", arrays] for arrays in ("numpy", "cupy")),
            ["tools/benchmark/gpu_figures.py", *["--torch"] * peers],
            ["tools/benchmark/gpu.py", *["--contenders=framefuse"] * (not peers)],
        ]
    else:
        print("No GPU or no CuPy: kernels run in Triton's interpreter and are compiled for sm_90.")
    failed = [each for each in commands if subprocess.call([sys.executable, *each], cwd=ROOT)]
    for command in failed:
        print("Failed:", *command)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
