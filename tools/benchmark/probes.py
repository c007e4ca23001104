"""The measurements that `figures.py` runs, one to a process: `probes.py NAME JSON_ARGUMENTS`."""

from __future__ import annotations

import copy
import ctypes
import gc
import importlib
import json
import os
import re
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from workkit import CONTENDERS, Function, load_workloads, njit


def multiply_add(x: Any, y: Any) -> Any:
    return x * y + 1.0


def warm_call(compiler: str) -> float:
    fn = CONTENDERS[compiler][0].wrap(multiply_add)
    timer = timeit.Timer("fn(x, y)", globals={"fn": fn, "x": np.ones(8), "y": np.ones(8)})
    timer.timeit(10)
    return min(timer.repeat(200, 5_000)) / 5_000


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def _nbytes(result: Any) -> int:
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return sum(map(_nbytes, result))
    return getattr(result, "nbytes", 0)


def peak_memory(compiler: str, name: str, scale: float) -> tuple[int, int]:
    """The bytes in a call's results, and how far the first call raises the resident set.

    Only the first call shows buffers that later ones reuse. It also holds the compiler's own
    objects, so a call at a small scale loads the compiler beforehand.
    """
    workload = load_workloads()[name]
    fn = workload.fn
    if compiler == "framefuse":
        fn = importlib.import_module(compiler).compile(fn, dynamic=False)
    fn(*workload.make(0.15))
    args = workload.make(scale)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    before = _resident("VmRSS")
    result = fn(*args)
    return _nbytes(result), _resident("VmHWM") - before


def cost(compiler: str, name: str, scale: float) -> tuple[float, int]:
    """A warm call's time, and the first call's peak memory."""
    _, peak = peak_memory(compiler, name, scale)
    workload = load_workloads()[name]
    fn = workload.fn
    if compiler == "framefuse":
        fn = importlib.import_module(compiler).compile(fn, dynamic=False)
    (seconds,) = _best_times([fn], workload.make(scale), rounds=1 if compiler == "numpy" else 5)
    return seconds, peak


def _best_times(functions: list[Function], args: Any, rounds: int) -> list[float]:
    """Takes turns, so that a busy spell on the machine slows all of them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, fn in enumerate(functions):
            fresh = copy.deepcopy(args)
            start = time.perf_counter()
            fn(*fresh)
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def dynamic_over_static(name: str, scale: float) -> float:
    import framefuse

    workload = load_workloads()[name]
    variants = [framefuse.compile(workload.fn, dynamic=dynamic) for dynamic in (True, False)]
    dynamic, static = _best_times(variants, workload.make(scale), rounds=25)
    return dynamic / static


def word_counts(text: str) -> list[tuple[str, int]]:
    counts: dict[str, int] = {}
    for word in text.split():
        counts[word.lower()] = counts.get(word.lower(), 0) + 1
    return sorted(counts.items(), key=lambda item: -item[1])


def tree_depth(tree: Any) -> int:
    return 1 + max(map(tree_depth, tree), default=0)


def round_trip(record: Any) -> Any:
    return json.loads(json.dumps(record, indent=1))


def nothing_to_compile() -> dict[str, float]:
    import framefuse

    tree: Any = ()
    for _ in range(12):
        tree = (tree, tree)
    programs = {
        word_counts: " ".join(f"Word{n % 997}" for n in range(20_000)),
        tree_depth: tree,
        round_trip: [{"id": n, "tags": ["a", "b"]} for n in range(500)],
    }
    ratios = {}
    for fn, argument in programs.items():
        plain, ours = _best_times([fn, framefuse.compile(fn)], (argument,), rounds=60)
        ratios[fn.__name__] = ours / plain
    return ratios


def tracing_time(operations: int) -> float:
    import framefuse

    def straight_line(count: int) -> Function:
        namespace: dict[str, Any] = {}
        exec("def f(x, y):\n" + "    x = x * y + 1.0\n" * (count // 2) + "    return x", namespace)
        return namespace["f"]

    reached = []

    def stopwatch(graph: Any, example_inputs: Any) -> Any:
        reached.append(time.perf_counter())
        return graph

    for count in (10, operations):  # the first loads the tracer
        fn = framefuse.compile(straight_line(count), backend=stopwatch, fullgraph=True)
        start = time.perf_counter()
        fn(np.ones(8), np.zeros(8))
    return reached[1] - start


def _footprint() -> tuple[float, int, int]:
    gc.collect()  # functions and their code
    gc.collect()  # what the code's caches held
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return _resident("VmRSS") / 2**20, len(os.listdir("/proc/self/fd")), mappings


def footprints(calls: int, functions: int) -> dict[str, tuple[float, int, int]]:
    """The functions are all new, and each loads a library; but only ten need the C compiler."""
    import framefuse

    def compile_and_drop(count: int) -> None:
        for number in range(count):
            framefuse.compile(eval(f"lambda x: x * x + {number % 10}"), fullgraph=True)(x)

    x, fn = np.ones(8), framefuse.compile(multiply_add)
    fn(x, x)
    compile_and_drop(200)
    found = {"warm": _footprint()}
    for _ in range(calls):
        fn(x, x)
    found[f"{calls:,} calls later"] = _footprint()
    compile_and_drop(functions)
    return found | {f"{functions:,} functions later": _footprint()}


def import_and_call(compiler: str, name: str | None, scale: float) -> float:
    fn: Function = multiply_add
    args: Any = (np.ones(8), np.ones(8))
    if name is not None:
        workload = load_workloads()[name]
        fn, args = workload.fn, workload.make(scale)
    start = time.perf_counter()
    fn = njit(fn, cache=True) if compiler == "numba" else CONTENDERS[compiler][0].wrap(fn)
    fn(*args)
    return time.perf_counter() - start


PROBES = {
    probe.__name__: probe
    for probe in (
        warm_call,
        peak_memory,
        cost,
        dynamic_over_static,
        nothing_to_compile,
        tracing_time,
        footprints,
        import_and_call,
    )
}

if __name__ == "__main__":
    print(json.dumps(PROBES[sys.argv[1]](*json.loads(sys.argv[2]))))
