#!/usr/bin/env python3
"""Time each `gpu=True` workload under each contender, in fresh processes, against CuPy."""

from __future__ import annotations

import argparse
import contextlib
import copy
import fcntl
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean, median

sys.path.append(str(Path(__file__).resolve().parents[1]))

from compare import Comparison, Mismatch, describe
from gpukit import GPU_CONTENDERS, convert_arrays, is_on_device, seconds_of, to_device, to_host
from run import Result, Row, ValuesOnly
from workkit import CACHE_VARIABLES, FILES, WORKLOADS, Workload, load_workloads

MIN_CALLS, MAX_CALLS, STEADY_SECONDS = 8, 100, 0.2


def measure(load: Workload, name: str, scale: float, turn: Path) -> Result:
    """Values are judged against NumPy's, on the first call and on new data after the last."""
    contender = GPU_CONTENDERS[name]
    inputs = [load.make(scale, seed) for seed in (0, 1)]
    expected = [(load.fn(*args), args) for args in copy.deepcopy(inputs)]
    fn = contender.wrap(load.fn)
    placed = [to_device(args, contender.place) for args in inputs]
    outcome: list[object] = []

    def call(seed: int) -> float:
        outcome.clear()
        args = convert_arrays(placed[seed], is_on_device, contender.clone)
        return seconds_of(lambda: outcome.extend((fn(*args), args)))

    cold = call(0)
    ValuesOnly(rtol=load.rtol).check(expected[0], to_host(tuple(outcome)))
    times: list[float] = []
    with turn.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one process is timed at a time
        deadline = time.perf_counter() + STEADY_SECONDS
        while len(times) < MIN_CALLS or (len(times) < MAX_CALLS and time.perf_counter() < deadline):
            times.append(call(0))
    call(1)
    ValuesOnly(rtol=load.rtol).check(expected[1], to_host(tuple(outcome)))
    if name == "framefuse":  # whose types and dtypes must be CuPy's, too
        args = placed[1]
        Comparison(rtol=load.rtol).check(to_host((load.fn(*args), args)), to_host(tuple(outcome)))
    return Result("ok", cold=cold, steady=min(times))


def child(name: str, contender: str, report: str, turn: str, scale: float) -> None:
    if contender == "framefuse":
        importlib.import_module("framefuse").config.suppress_errors = False
    try:
        result = measure(WORKLOADS[name], contender, scale, Path(turn))
    except Exception as error:
        status = "wrong" if isinstance(error, Mismatch) else "error"
        result = Result(status, " ".join(describe(error).split())[:300])
    Path(report).write_text(json.dumps(asdict(result)))


def isolated(name: str, contender: str, turn: str, args: argparse.Namespace) -> Result:
    if importlib.util.find_spec(contender) is None:
        return Result("missing")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, __file__, *map(str, args.paths), f"--scale={args.scale}"]
        process = subprocess.Popen(
            [*command, "--child", name, contender, str(report), turn],
            env=os.environ | dict.fromkeys([*CACHE_VARIABLES, "TRITON_CACHE_DIR"], folder),
            stdout=subprocess.DEVNULL,
            stderr=None if args.verbose else subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            process.wait(args.timeout)
        except subprocess.TimeoutExpired:
            return Result("timeout", f"no answer in {args.timeout:g} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode or not report.exists():
            return Result("crashed", f"exit code {process.returncode}")
        return Result(**json.loads(report.read_text()))


def speedup(row: Row, contender: str) -> float:
    """CuPy's time over the contender's; a failure counts as CuPy's time."""
    baseline, steady = row["cupy"].steady, row[contender].steady
    return baseline / steady if baseline and steady else 1.0


def cell(row: Row, contender: str) -> str:
    result = row[contender]
    if result.steady is None:
        return result.status
    detail = f" {speedup(row, contender):.1f}x ({result.cold:.1f} s)" * (contender != "cupy")
    return f"{result.steady * 1e6:.0f} us{detail}"


def summarise(rows: list[Row], contenders: list[str]) -> None:
    print()
    for name in contenders:
        if valid := [row for row in rows if row[name].status == "ok"]:
            print(
                f"{name}: {len(valid)} of {len(rows)} validated, "
                f"geomean {geometric_mean(speedup(row, name) for row in rows):.2f}x, "
                f"slowest {min(speedup(row, name) for row in valid):.2f}x, "
                f"median cold {median(row[name].cold or 0 for row in valid):.2f} s"
            )
    peers = [name for name in contenders if name not in ("cupy", "framefuse")]
    leads = [
        min(times) / row["framefuse"].steady
        for row in rows
        if "framefuse" in row and row["framefuse"].steady
        if (times := [steady for peer in peers if (steady := row[peer].steady)])
    ]
    if leads:
        where = f"the better of {' and '.join(peers)} on the {len(leads)} workloads that one runs"
        print(f"framefuse against {where}, geomean: {geometric_mean(leads):.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("paths", nargs="*", type=Path, default=FILES, help="workload files")
    add("-k", default="", help="only workloads whose name contains one of these, between commas")
    add("--contenders", default=",".join(GPU_CONTENDERS), help="separated by commas")
    add("--json", type=Path, help="write every result to this file")
    add("--timeout", type=float, default=300, help="seconds for one process")
    add("--scale", type=float, default=8, help="multiplies the work per call")
    add("--jobs", type=int, default=1, help="processes at once; they disturb each other's timing")
    add("-v", "--verbose", action="store_true", help="say why a pair failed")
    add("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    load_workloads(args.paths)
    if args.child:
        name, contender, report, turn = args.child
        child(name, contender, report, turn, args.scale)
        return 0
    if importlib.util.find_spec("cupy") is None:
        parser.error("this needs a GPU and CuPy: pip install 'framefuse[gpu]'")
    contenders = list(dict.fromkeys(["cupy", *args.contenders.split(",")]))
    if not set(contenders) <= set(GPU_CONTENDERS):
        parser.error(f"the contenders are {', '.join(GPU_CONTENDERS)}")
    wanted = args.k.split(",")
    names = [
        name for name, load in WORKLOADS.items() if load.gpu and any(k in name for k in wanted)
    ]
    if not names:
        parser.error("no workload matches")
    print(
        f"{'time, speed-up (cold call)':<32}" + "".join(f"{c:>26}" for c in contenders), flush=True
    )
    rows: dict[str, Row] = {}
    with tempfile.NamedTemporaryFile() as turn, ThreadPoolExecutor(args.jobs) as pool:
        pending = {
            name: {c: pool.submit(isolated, name, c, turn.name, args) for c in contenders}
            for name in names
        }
        for name, futures in pending.items():
            row = rows[name] = {c: future.result() for c, future in futures.items()}
            print(f"{name:<32}" + "".join(f"{cell(row, c):>26}" for c in contenders), flush=True)
            for contender, result in row.items():
                if result.detail and (args.verbose or contender in ("cupy", "framefuse")):
                    print(f"    {contender}: {result.detail}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows, default=asdict, indent=1) + "\n")
    summarise(list(rows.values()), contenders)
    ours = (row["framefuse"].status for row in rows.values() if "framefuse" in row)
    return 0 if all(status == "ok" for status in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
