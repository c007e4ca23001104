#!/usr/bin/env python3
"""Compare undecorated workloads under `framefuse run` with decorated ones, once both are warm.

With --no-arrays, measure what `framefuse run` costs programs that have no array work.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from workkit import load_workloads

import framefuse
from framefuse.runtime import background

UNDER_RUN = ("-m", "framefuse", "run")
CALLS = """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
for _ in range(12):
    fib(30)
"""
TEXT = """
import json
def tally(text):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return json.loads(json.dumps(counts))
text = " ".join(f"word{n % 997}" for n in range(20_000))
for _ in range(600):
    tally(text)
"""
WITHOUT_ARRAY_WORK = {
    "calls": CALLS,
    "text": TEXT,
    "calls, NumPy imported": "import numpy" + CALLS,
    "text, NumPy imported": "import numpy" + TEXT,
}


def best_time(name: str, options: argparse.Namespace) -> float:
    """Call it over and over, as a program would. The best call stands for the warm state."""
    workload = load_workloads()[name]
    fn, args = workload.fn, workload.make(options.scale)
    if options.decorated:
        fn = framefuse.compile(fn)
    times = []
    for _ in ("warming up", "warm"):
        deadline = time.perf_counter() + options.seconds / 2
        for count in itertools.count():
            if count >= 4 and time.perf_counter() > deadline:
                break
            fresh = copy.deepcopy(args)
            start = time.perf_counter()
            fn(*fresh)
            times.append(time.perf_counter() - start)
        background.wait()
    return min(times)


def in_a_process(name: str, launcher: tuple[str, ...], *flags: str) -> float:
    command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--only", name, *flags]
    return float(subprocess.check_output(command))


def cost_without_arrays(source: str) -> tuple[float, float]:
    """The best times of the whole process, under `python` and under `framefuse run`."""
    best = dict.fromkeys([(), UNDER_RUN], float("inf"))
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "program.py")).write_text(source)
        for launcher in [*best] * 3:
            start = time.perf_counter()
            subprocess.run([sys.executable, *launcher, script], check=True)
            best[launcher] = min(best[launcher], time.perf_counter() - start)
    return best[()], best[UNDER_RUN]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only workloads whose name contains this")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the work per call")
    parser.add_argument("--seconds", type=float, default=3, help="how long each program runs")
    parser.add_argument("--no-arrays", action="store_true", help="time other programs instead")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--decorated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(best_time(options.only, options))
        return
    if options.no_arrays:
        print(f"{'':<34}{'python':>10}{'under run':>10}{'slower':>8}")
        for name in (name for name in WITHOUT_ARRAY_WORK if options.k in name):
            plain, ours = cost_without_arrays(WITHOUT_ARRAY_WORK[name])
            print(f"{name:<34}{plain:8.2f} s{ours:8.2f} s{ours / plain - 1:8.1%}", flush=True)
        return
    shares = []
    print(f"{'':<34}{'decorated':>12}{'under run':>12}{'speed':>8}")
    for name in (name for name in load_workloads() if options.k in name):
        decorated, found = in_a_process(name, (), "--decorated"), in_a_process(name, UNDER_RUN)
        shares.append(decorated / found)
        times = f"{decorated * 1e3:9.3f} ms{found * 1e3:9.3f} ms"
        print(f"{name:<34}{times}{shares[-1]:8.0%}", flush=True)
    print(f"{'geomean':<58}{geometric_mean(shares):8.0%}")


if __name__ == "__main__":
    main()
