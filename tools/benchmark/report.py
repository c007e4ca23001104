#!/usr/bin/env python3
"""Turn the results of `run.py --json` into the table and the chart of docs/performance.rst."""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys
from pathlib import Path
from xml.sax.saxutils import escape

sys.path.append(str(Path(__file__).resolve().parents[1]))

from results import Result, Row, speedup

DOCS = Path(__file__).resolve().parents[2] / "docs"
PEERS = {"numba": "Numba", "jax": "JAX", "torch": "torch.compile"}
COLOURS = {"framefuse": "#0b62a4", "best peer": "#d1600a"}
WIDTH, LEFT, TOP, PITCH = 760, 170, 56, 17
TICKS = (0.5, 1, 3, 10, 30, 100, 300, 1000)


def best_peer(row: Row) -> float:
    return max(1.0, *(speedup(row, peer) for peer in PEERS))


def ratio(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def write_table(rows: dict[str, Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        heads = ["NumPy, ms", *PEERS.values(), "framefuse", "Over the best", "First call, s"]
        table.writerow(["Workload", *heads])
        for name, row in rows.items():
            ours = speedup(row, "framefuse")
            peers = [ratio(speedup(row, p)) if row[p].steady else row[p].status for p in PEERS]
            times = f"{(row['numpy'].steady or 0) * 1e3:.0f}", f"{row['framefuse'].cold:.2f}"
            lead = ratio(ours / best_peer(row))
            table.writerow([name, times[0], *peers, f"**{ratio(ours)}**", lead, times[1]])


def place(value: float) -> int:
    share = math.log(value / TICKS[0]) / math.log(1.5 * TICKS[-1] / TICKS[0])
    return round(LEFT + share * (WIDTH - LEFT))


def chart(rows: dict[str, Row]) -> str:
    bottom = TOP + PITCH * len(rows)
    parts = [f'<rect width="{WIDTH}" height="{bottom}" fill="white"/>']
    for k, (label, colour) in enumerate(COLOURS.items()):
        parts.append(f'<circle cx="{LEFT + 5 + 110 * k}" cy="12" r="4.5" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 15 + 110 * k}" y="16">{label}</text>')
    parts.append(f'<text x="{WIDTH - 8}" y="16" text-anchor="end">speed over NumPy\'s</text>')
    for tick in TICKS:
        shade = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{place(tick)} {TOP - 10}V{bottom}" stroke="{shade}"/>')
        parts.append(f'<text x="{place(tick)}" y="{TOP - 15}" text-anchor="middle">{tick}×</text>')
    for k, (name, row) in enumerate(rows.items()):
        y, label = TOP + PITCH * k, escape(name.partition("::")[2])
        ours, theirs = place(speedup(row, "framefuse")), place(best_peer(row))
        parts.append(f'<text x="{LEFT - 12}" y="{y + 4}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{theirs} {y}H{ours}" stroke="#aaa" stroke-width="2"/>')
        for x, colour in ((theirs, COLOURS["best peer"]), (ours, COLOURS["framefuse"])):
            parts.append(f'<circle cx="{x}" cy="{y}" r="4.5" fill="{colour}"/>')
    frame = f'viewBox="0 0 {WIDTH} {bottom}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from a run with every contender")
    stored = json.loads(parser.parse_args().results.read_text())
    rows = {name: {c: Result(**r) for c, r in row.items()} for name, row in stored.items()}
    write_table(rows, DOCS / "speed.csv")
    (DOCS / "speed.svg").write_text(chart(rows), "utf-8")


if __name__ == "__main__":
    main()
