"""What a measurement gives, and the table and the summary of a benchmark."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from compare import Comparison
from workkit import FILES


@dataclass(frozen=True)
class Result:
    status: str  # ok, missing, error, wrong, timeout or crashed
    detail: str = ""
    cold: float | None = None
    steady: float | None = None


Row = dict[str, Result]  # by contender; the first is the baseline


class ValuesOnly(Comparison):
    """Forgives a peer its own array type, scalar types and dtypes, and the order of dict keys."""

    def check(self, want: Any, got: Any, at: str = "result") -> None:
        if isinstance(want, np.ndarray | np.generic | int | float | complex):
            self.arrays(np.asarray(want), np.asarray(got).astype(np.asarray(want).dtype), at)
        elif isinstance(want, dict) and isinstance(got, dict):
            super().check(dict(sorted(want.items())), dict(sorted(got.items())), at)
        else:
            super().check(want, got, at)


def benchmark_parser(
    description: str | None, contenders: Sequence[str], timeout: float, scale: float
) -> argparse.ArgumentParser:
    """The first of the contenders is the baseline, which always runs."""

    def chosen(text: str) -> list[str]:
        if not set(text.split(",")) <= set(contenders):
            raise argparse.ArgumentTypeError(f"the contenders are {', '.join(contenders)}")
        return list(dict.fromkeys([contenders[0], *text.split(",")]))

    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("paths", nargs="*", type=Path, default=FILES, help="workload files")
    add("-k", default="", help="only workloads whose name contains one of these, between commas")
    add("--contenders", type=chosen, default=",".join(contenders), help="separated by commas")
    add("--json", type=Path, help="write every result to this file")
    add("--timeout", type=float, default=timeout, help="seconds for one process")
    add("--scale", type=float, default=scale, help="multiplies the work per call")
    add("-v", "--verbose", action="store_true", help="say why a pair failed")
    add("--child", nargs="+", help=argparse.SUPPRESS)
    return parser


def selected(names: Iterable[str], patterns: str) -> list[str]:
    return [name for name in names if any(pattern in name for pattern in patterns.split(","))]


def speedup(row: Row, contender: str) -> float:
    """The baseline's time over the contender's; a failure counts as the baseline's time."""
    baseline, steady = next(iter(row.values())).steady, row[contender].steady
    return baseline / steady if baseline and steady else 1.0


def publish(measured: Iterable[tuple[str, Row]], args: argparse.Namespace) -> int:
    """Print the rows as they come, and then the summary. Gives the exit status."""
    contenders, ours = args.contenders, (args.contenders[0], "framefuse")
    print(f"{'speed-up (cold call)':<32}" + "".join(f"{c:>20}" for c in contenders), flush=True)
    rows: dict[str, Row] = {}
    for name, row in measured:
        rows[name] = row
        print(f"{name:<32}" + "".join(f"{_cell(row, c):>20}" for c in contenders), flush=True)
        for contender, result in row.items():
            if result.detail and (args.verbose or contender in ours):
                print(f"    {contender}: {result.detail}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, default=asdict, indent=1) + "\n")
    _summarise(list(rows.values()))
    statuses = {row[name].status for row in rows.values() for name in ours if name in row}
    return 0 if statuses <= {"ok", "missing"} else 1


def _cell(row: Row, contender: str) -> str:
    result = row[contender]
    if result.steady is None:
        return result.status
    if contender == next(iter(row)):
        return f"{result.steady * 1e3:.1f} ms"
    return f"{speedup(row, contender):.2f}x ({result.cold:.1f} s)"


def _summarise(rows: Sequence[Row]) -> None:
    print()
    present = [name for name, result in rows[0].items() if result.status != "missing"]
    for name in rows[0]:
        valid = [row for row in rows if row[name].status == "ok"]
        geomean = geometric_mean(speedup(row, name) for row in rows)
        line = f"{name}: {len(valid)} of {len(rows)} validated, geomean {geomean:.2f}x"
        if valid:
            line += f", slowest {min(speedup(row, name) for row in valid):.2f}x"
            line += f", median cold {median(row[name].cold or 0 for row in valid):.2f} s"
        print(line if name in present else f"{name}: missing")
    if "framefuse" not in present:
        return
    rivals = [name for name in present if name != "framefuse"]
    pairs = [(speedup(row, "framefuse"), max(speedup(row, r) for r in rivals)) for row in rows]
    lead = geometric_mean(ours / best for ours, best in pairs)
    print(f"framefuse against the best of {', '.join(rivals)} per workload, geomean: {lead:.2f}x")
    if contested := [ours / best for ours, best in pairs if best > 1]:
        where = f"the {len(contested)} workloads where a peer beats {rivals[0]}"
        print(f"the same on {where}: {geometric_mean(contested):.2f}x")
