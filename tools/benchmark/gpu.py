#!/usr/bin/env python3
"""Time each `gpu=True` workload under each contender, in fresh processes, against CuPy."""

from __future__ import annotations

import functools
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from gpukit import (
    GPU_CONTENDERS,
    check_on_device,
    convert_arrays,
    has_gpu,
    is_on_device,
    measure_all,
    seconds_of,
    to_device,
)
from processes import Turn, answer
from results import Result, benchmark_parser, publish, selected
from workkit import WORKLOADS, Workload, load_workloads

# Calls go on for the shorter time, and up to the longer one until there are enough.
ENOUGH_CALLS, SHORTEST_SECONDS, LONGEST_SECONDS = 8, 0.05, 0.5


def measure(load: Workload, name: str, scale: float, turn: Turn) -> Result:
    """CuPy is judged against NumPy, and the others against CuPy: at first, and last on new data."""
    contender = GPU_CONTENDERS[name]
    inputs = [load.make(scale, seed) for seed in ((0,) if name == "cupy" else (0, 1))]
    place = np.copy if name == "cupy" else GPU_CONTENDERS["cupy"].place
    expected = [(load.fn(*args), args) for args in (to_device(each, place) for each in inputs)]
    fn = contender.wrap(load.fn)
    placed = [to_device(args, contender.place) for args in inputs]

    def call(seed: int, judged: bool = False) -> float:
        args, results = convert_arrays(placed[seed], is_on_device, contender.clone), []
        seconds = seconds_of(lambda: results.append(fn(*args)))
        if judged:
            check_on_device(expected[seed], (results[0], args), load.rtol, name == "framefuse")
        return seconds

    cold, times = call(0, judged=True), []
    with turn():
        start, limit = time.perf_counter(), LONGEST_SECONDS
        while time.perf_counter() - start < limit:
            times.append(call(0))
            limit = LONGEST_SECONDS if len(times) < ENOUGH_CALLS else SHORTEST_SECONDS
    call(len(inputs) - 1, judged=True)
    return Result("ok", cold=cold, steady=min(times))


def main() -> int:
    parser = benchmark_parser(__doc__, list(GPU_CONTENDERS), timeout=300, scale=8)
    parser.add_argument("--jobs", type=int, default=1, help="processes that prepare at once")
    args = parser.parse_args()
    load_workloads(args.paths)
    if args.child:
        name, contender, channel = args.child
        answer(channel, functools.partial(measure, WORKLOADS[name], contender, args.scale))
        return 0
    if not has_gpu():
        parser.error("this needs a GPU and CuPy: pip install 'framefuse[gpu]'")
    if not (names := selected((name for name, load in WORKLOADS.items() if load.gpu), args.k)):
        parser.error("no workload matches")
    script = [__file__, *map(str, args.paths), f"--scale={args.scale}"]
    return publish(measure_all(script, dict.fromkeys(names, args.contenders), args), args)


if __name__ == "__main__":
    sys.exit(main())
