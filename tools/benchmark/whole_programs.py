#!/usr/bin/env python3
"""Compare undecorated workloads under `framefuse run` with decorated ones, once both are warm."""

from __future__ import annotations

import argparse
import copy
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import Any

from workkit import Function, load_workloads

import framefuse
from framefuse.runtime import background

UNDER_RUN = ("-m", "framefuse", "run")
PATIENCE_SECONDS = 10  # for a function to be noticed; past that it is timed as it is


def warm_time(name: str, options: argparse.Namespace) -> float:
    """Call it over and over, as a program would; the median call, once compiling is over."""
    workload = load_workloads()[name]
    fn, args = workload.fn, workload.make(options.scale)
    if options.decorated:
        fn = framefuse.compile(fn)
    calls, deadline = call_times(fn, args), time.perf_counter() + PATIENCE_SECONDS
    while not framefuse.stats().graphs and time.perf_counter() < deadline:
        next(calls)
    for _ in range(3):  # a second version may follow the first
        background.wait()
        next(calls)
    times: list[float] = []
    deadline = time.perf_counter() + options.seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(next(calls))
    return median(times)


def call_times(fn: Function, args: tuple[Any, ...]) -> Iterator[float]:
    """A generator, so that it is not itself compiled, in the middle of the timing."""
    while True:
        fresh = copy.deepcopy(args)
        start = time.perf_counter()
        fn(*fresh)
        yield time.perf_counter() - start


def in_a_process(name: str, launcher: tuple[str, ...], *flags: str) -> float:
    command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--only", name, *flags]
    return float(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only workloads whose name contains this")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the work per call")
    parser.add_argument("--seconds", type=float, default=0.7, help="how long to time each for")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--decorated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(warm_time(options.only, options))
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
