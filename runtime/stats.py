"""Counters of what the compiler has done since the start, or since the last reset."""

from __future__ import annotations

import attrs


@attrs.frozen
class Stats:
    graphs: int = 0  # handed to a backend
    graph_breaks: int = 0
    recompiles: int = 0
    fallbacks: int = 0  # frames given up
    kernels: int = 0  # fused groups generated
    library_calls: int = 0  # nodes left to the array library
    disk_hits: int = 0
    compile_seconds: float = 0.0


_counters = attrs.asdict(Stats())


def bump(counter: str, amount: float = 1) -> None:
    _counters[counter] += amount


def stats() -> Stats:
    """A snapshot of the counters."""
    return Stats(**_counters)


def reset_stats() -> None:
    _counters.update(attrs.asdict(Stats()))
