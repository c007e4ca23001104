#!/usr/bin/env python3
"""Run random programs plain and compiled. Each that differs is shrunk and saved as a script."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from framefuse.backends.c import kernels
from fuzz.oracle import OPTIONAL_CHECKS, Setup, Verdict, judge
from fuzz.programs import THEMES, generate
from fuzz.shrink import script, shrink
from fuzz.worker import Worker

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
WARM_UP = """
def f(a):
    for i in range(len(a)):
        a[i] += math.sqrt(np.exp(a).sum())
def inputs_0():
    return {"a": np.ones(3)}
DYNAMIC = True
"""


def restart_with_sanitizers() -> None:
    """Generated code is built with them, so their run-time libraries must be loaded first."""
    compiler = os.environ.get("CC", "cc")
    if SANITIZERS in compiler:
        return
    libraries = [
        subprocess.check_output([*compiler.split(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so")
    ]
    os.environ.update(
        CC=f"env -u LD_PRELOAD {compiler} {SANITIZERS}",
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )
    os.execv(sys.executable, [sys.executable, *sys.argv])


def save(
    seed: int, source: str, verdict: Verdict, worker: Worker, args: argparse.Namespace
) -> None:
    latest = verdict

    def still_fails(candidate: str) -> bool:
        nonlocal latest
        found = worker.judge(candidate)
        if fails := found.signature == verdict.signature:
            latest = found
        return fails

    source = shrink(source, still_fails, 0 if verdict.kind == "hung" else args.shrink)
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / f"{verdict.kind}_{seed}.py"
    path.write_text(script(source, latest.detail, args.backend))
    print(f"\n{path}: {latest.detail}")
    print(*(line for line in source.splitlines() if line and "locals()" not in line), sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the first program; the others follow it")
    add("--count", type=int, default=1000, help="how many programs")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--backend", default="c")
    add("--themes", nargs="+", choices=THEMES, help="use these in every program")
    add("--check", nargs="+", choices=OPTIONAL_CHECKS, default=(), help="compare these too")
    add("--sanitize", action="store_true", help="build with AddressSanitizer and UBSan")
    add("--unoptimised", action="store_true", help="build with -O0, in half the time")
    add("--shrink", type=float, default=60, help="seconds to spend on shrinking one failure")
    add("--output", type=Path, default=Path("fuzz-failures"), help="the folder for the scripts")
    add("--show", action="store_true", help="print the programs instead of running them")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if args.sanitize:
        restart_with_sanitizers()
    seeds = range(args.seed, args.seed + args.count)
    if args.show:
        print(*(generate(seed, args.themes) for seed in seeds), sep="\n\n\n")
        return 0
    warnings.simplefilter("ignore", SyntaxWarning)  # shrinking makes odd programs
    if args.unoptimised:
        kernels.FLAGS += ("-O0",)
    setup = Setup(args.backend, tuple(args.check), plain_seconds=0.1)  # slow ones find no more
    # So that each child starts with the compiler imported.
    if (warm_up := judge(WARM_UP, Setup(args.backend))).failed:
        sys.exit(f"The simplest program fails: {warm_up.detail}")
    worker = Worker(setup)
    deadline = time.monotonic() + args.seconds
    kinds, ran, failures = Counter(), Counter(), Counter()
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        source = generate(seed, args.themes)
        verdict = worker.judge(source)
        kinds[verdict.kind] += 1
        ran[verdict.ran] += verdict.kind == "ok"
        if verdict.failed:
            print(f"seed {seed}: {verdict.signature}", flush=True)
            failures[verdict.signature] += 1
            if verdict.kind == "wrong" or failures[verdict.signature] == 1:
                save(seed, source, verdict, worker, args)
                sys.stdout.flush()
    print(f"\n{kinds.total()} programs: " + ", ".join(f"{n} {k}" for k, n in kinds.most_common()))
    print("Ran " + ", ".join(f"{n / kinds['ok']:.0%} {how}" for how, n in ran.most_common() if n))
    for signature, count in failures.most_common():
        print(f"{count:5} {signature}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
