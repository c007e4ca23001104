"""The thread that waits for compilers while the program goes on."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    work: Callable[[], object]  # deals with its own failures
    abandon: Callable[[], object]  # called instead in a forked child, which has no such thread


_jobs: collections.deque[Job] = collections.deque()  # the first is running
_changed = threading.Condition()


def submit(job: Job) -> None:
    """Jobs run in order, on a thread that exists only while there are some."""
    with _changed:
        _jobs.append(job)
        if len(_jobs) == 1:
            threading.Thread(target=_serve, name="framefuse-compile", daemon=True).start()


def wait(timeout: float | None = None) -> bool:
    """Until no job is left; false if the time ran out first."""
    with _changed:
        return _changed.wait_for(lambda: not _jobs, timeout)


def _serve() -> None:
    has_more = True
    while has_more:
        try:
            _jobs[0].work()
        finally:
            with _changed:
                _jobs.popleft()
                has_more = bool(_jobs)
                _changed.notify_all()


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition()
    while _jobs:
        _jobs.popleft().abandon()


os.register_at_fork(after_in_child=_start_afresh)
