"""Facts about this machine's processor."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

from framefuse.runtime.config import config

_CGROUP, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_count() -> int:
    """Threads for a parallel loop.

    ``config.num_threads`` decides, then ``OMP_NUM_THREADS``, then the cores that may be used.
    """
    if config.num_threads is not None:
        return config.num_threads
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return usable_cores()


def usable_cores() -> int:
    """The cores that CPU affinity and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, *map(_quota, _groups(_CGROUP, _MEMBERSHIPS)))))


@functools.cache
def _groups(root: Path, memberships: Path) -> list[Path]:
    """Ours and those above it. A container sees its own as the root; a batch job does not."""
    with contextlib.suppress(OSError):
        for line in memberships.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [root / group for group in (own, *own.parents)]
    return [root]


@functools.cache
def _quota(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" and -1 both mean no quota
            allowed, period = (int(n) for f in files for n in (cgroup / f).read_text().split())
            if allowed > 0:
                return allowed / period
    return math.inf


@functools.cache
def _description() -> dict[str, str]:
    fields = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():  # the first core stands for all
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def model() -> str:
    return _description().get("model name") or platform.machine()


def vendor() -> str:
    return _description().get("vendor_id", "")


def features() -> frozenset[str]:
    """Instruction set extensions, as Linux names them: ``avx2``, ``avx512f``, ``asimd``."""
    return frozenset((_description().get("flags") or _description().get("Features", "")).split())
