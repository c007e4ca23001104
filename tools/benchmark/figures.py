#!/usr/bin/env python3
"""Measure what the table of speed-ups leaves out: call overhead, memory, leaks, start-up.

Each measurement runs in a fresh process with empty cache folders.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from workkit import CACHE_VARIABLES, load_workloads

PROBES = Path(__file__).with_name("probes.py")
HAS_NUMBA = importlib.util.find_spec("numba") is not None
COMPILERS = ("framefuse", "numba") if HAS_NUMBA else ("framefuse",)
MEGABYTE = 2**20


def probe(name: str, *arguments: object, runs: int = 1) -> list[Any]:
    """What `runs` processes report, one after another, on one cache. None where one failed."""
    command = [sys.executable, str(PROBES), name, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(CACHE_VARIABLES, folder)
        environment["FRAMEFUSE_SUPPRESS_ERRORS"] = "0"  # or a fault would be timed as NumPy
        processes = [
            subprocess.run(command, env=environment, capture_output=True, text=True)
            for _ in range(runs)
        ]
    if processes[0].returncode and "numba" not in arguments:  # Numba refuses many programs
        sys.exit(f"{name}{arguments} failed:\n{processes[0].stderr}")
    return [None if p.returncode else json.loads(p.stdout.splitlines()[-1]) for p in processes]


def overhead(options: argparse.Namespace) -> Iterator[str]:
    """A warm call of x * y + 1.0 on 8 elements"""
    for compiler in ("numpy", *COMPILERS):
        (seconds,) = probe("warm_call", compiler)
        yield f"{compiler:<32}{seconds * 1e9:8.0f} ns"


def memory(options: argparse.Namespace) -> Iterator[str]:
    """Peak extra memory of a call, in MB: its results, NumPy, framefuse"""
    for name in options.workloads:
        ((results, plain),) = probe("peak_memory", "numpy", name, options.scale)
        ((_, ours),) = probe("peak_memory", "framefuse", name, options.scale)
        yield f"{name:<32}" + "".join(f"{n / MEGABYTE:10.1f}" for n in (results, plain, ours))


def growth(options: argparse.Namespace) -> Iterator[str]:
    """At ten times the scale: how the time grows, and the peak extra memory in MB"""
    titles = ("NumPy time", "our time", "NumPy MB", "our MB", "our MB at 1")
    yield " " * 32 + "".join(f"{title:>12}" for title in titles)
    for name in options.workloads:
        (plain, _), (plain_large, plain_peak), (ours, peak), (ours_large, peak_large) = (
            probe("cost", compiler, name, options.scale * factor)[0]
            for compiler in ("numpy", "framefuse")
            for factor in (1, 10)
        )
        times = f"{plain_large / plain:11.1f}x{ours_large / ours:11.1f}x"
        peaks = "".join(f"{n / MEGABYTE:12.1f}" for n in (plain_peak, peak_large, peak))
        yield f"{name:<32}{times}{peaks}"


def dynamic(options: argparse.Namespace) -> Iterator[str]:
    """Time with dynamic=True over time with dynamic=False"""
    ratios = []
    for name in options.workloads:
        if options.k or name.startswith("fusion::"):
            ratios += probe("dynamic_over_static", name, options.scale)
            yield f"{name:<32}{ratios[-1]:8.2f}x"
    yield f"{'geomean':<32}{geometric_mean(ratios):8.2f}x"


def idle(options: argparse.Namespace) -> Iterator[str]:
    """Functions with nothing to compile: time over plain Python's"""
    (ratios,) = probe("nothing_to_compile")
    for name, ratio in ratios.items():
        yield f"{name:<32}{ratio:8.2f}x"


def tracing(options: argparse.Namespace) -> Iterator[str]:
    """Time to trace a straight line of array operations"""
    seconds = {count: min(probe("tracing_time", count, runs=3)) for count in (1_000, 10_000)}
    for count, taken in seconds.items():
        yield f"{f'{count:,} operations':<32}{taken:8.3f} s"
    yield f"{'ratio':<32}{seconds[10_000] / seconds[1_000]:8.1f}x"


def leaks(options: argparse.Namespace) -> Iterator[str]:
    """After many calls, and many functions compiled and dropped: MB, open files, mappings"""
    (footprints,) = probe("footprints", 10_000_000, 2_000)
    for moment, (megabytes, files, mappings) in footprints.items():
        yield f"{moment:<32}{megabytes:10.1f}{files:10}{mappings:10}"


def startup(options: argparse.Namespace) -> Iterator[str]:
    """Import and first call in a second process, on a warm disk cache, in seconds"""
    yield " " * 32 + "".join(f"{compiler:>12}" for compiler in COMPILERS)
    columns: dict[str, list[float]] = {compiler: [] for compiler in COMPILERS}
    for name in (None, *options.workloads):
        row = f"{name or 'x * y + 1.0':<32}"
        for compiler in COMPILERS:
            first, *later = probe("import_and_call", compiler, name, options.scale, runs=3)
            row += f"{'error':>12}" if first is None else f"{min(later):12.3f}"
            if name and first is not None:
                columns[compiler].append(min(later))
        yield row
    medians = (median(column) if column else float("nan") for column in columns.values())
    yield f"{'median of the workloads':<32}" + "".join(f"{value:12.3f}" for value in medians)


FIGURES: dict[str, Callable[[argparse.Namespace], Iterator[str]]] = {
    figure.__name__: figure
    for figure in (overhead, memory, growth, dynamic, idle, tracing, leaks, startup)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(FIGURES)} (default: all)")
    parser.add_argument("-k", default="", help="only workloads whose name contains this")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the work per call")
    options = parser.parse_args()
    if not set(options.figures) <= set(FIGURES):
        parser.error(f"the figures are {', '.join(FIGURES)}")
    options.workloads = [name for name in load_workloads() if options.k in name]
    if not options.workloads:
        parser.error("no workload matches")
    for name in options.figures or FIGURES:
        print(f"\n{FIGURES[name].__doc__}")
        for line in FIGURES[name](options):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
