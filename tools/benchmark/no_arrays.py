#!/usr/bin/env python3
"""What `framefuse run` costs programs that have no array work, from start to exit.

Each program runs in pairs of processes, with and without it, in alternating order. The figure is
the median over the pairs of the ratio of their times, with its 90% interval. At the default size a
program runs for about a second, so the sampler, which waits for half of one, is at work in it.
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

CALLS = """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
for _ in range(int(30 * SIZE)):
    fib(24)
"""
LOOPS = """
def collatz(limit):
    longest = 0
    for n in range(1, limit):
        steps = 0
        while n != 1:
            n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
        longest = max(longest, steps)
    return longest
for _ in range(int(30 * SIZE)):
    collatz(1500)
"""
TEXT = """
import json
def tally(text):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return json.loads(json.dumps(counts))
text = " ".join(f"word{n % 997}" for n in range(20_000))
for _ in range(int(80 * SIZE)):
    tally(text)
"""
PROGRAMS = {
    "empty": "",
    "calls": CALLS,
    "loops": LOOPS,
    "text": TEXT,
    "NumPy, then nothing": "import numpy",
    "NumPy, then calls": "import numpy" + CALLS,
    "NumPy, then loops": "import numpy" + LOOPS,
    "NumPy, then text": "import numpy" + TEXT,
}
VARIABLES = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # its idle threads spin, and add noise


def in_turn(*commands: list[str]) -> list[float]:
    """The time that each takes."""
    times = []
    for command in commands:
        start = time.perf_counter()
        subprocess.run(command, check=True, env=VARIABLES)
        times.append(time.perf_counter() - start)
    return times


def on_one_core(*commands: list[str]) -> list[float]:
    """The processor time of each. They share the core, and so any change in its speed."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    children = [os.posix_spawnp(command[0], command, VARIABLES) for command in commands]
    ends = [os.wait4(child, 0) for child in children]
    if any(status for _, status, _ in ends):
        sys.exit("A program failed.")
    return [usage.ru_utime + usage.ru_stime for _, _, usage in ends]


def pairs(source: str, options: argparse.Namespace) -> list[tuple[float, float]]:
    """Times under `python` and under `framefuse run`."""
    measure, found = on_one_core if options.processor_time else in_turn, []
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "program.py")).write_text(f"SIZE = {options.size}\n{source}")
        plain = [options.python, str(script)]
        ours = [options.python, "-m", "framefuse", "run", str(script)]
        deadline = time.perf_counter() + options.seconds
        while len(found) < 4 or (time.perf_counter() < deadline and len(found) < 40):
            a, b, c, d = *measure(plain, ours), *measure(ours, plain)
            found += [(a, b), (d, c)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only programs whose name contains this")
    parser.add_argument("--size", type=float, default=4, help="multiplies each program's work")
    parser.add_argument("--seconds", type=float, default=26, help="how long to time each for")
    parser.add_argument("--python", default=sys.executable, help="one that has framefuse")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    print(f"{'':<22}{'pairs':>6}{'python':>11}{'added':>10}{'slower':>8}   90% interval")
    for name in (name for name in PROGRAMS if options.k in name):
        found = pairs(PROGRAMS[name], options)
        costs = [ours / plain - 1 for plain, ours in found]
        resampled = [median(random.choices(costs, k=len(costs))) for _ in range(1000)]
        low, *_, high = quantiles(resampled, n=20)
        plain, added = median(a for a, _ in found), median(b - a for a, b in found)
        times = f"{plain * 1e3:8.1f} ms{added * 1e3:7.1f} ms{median(costs):8.1%}"
        print(f"{name:<22}{len(found):6}{times}   {low:.1%} to {high:.1%}", flush=True)


if __name__ == "__main__":
    main()
