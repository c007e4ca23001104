"""Worker processes for compilers that are Python libraries, such as Triton.

Workers start on demand and stay for further jobs, since importing such a library is slow. They are
fresh interpreters that never import the user's main script.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import shutil
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from framefuse.runtime import processes
from framefuse.runtime.config import config
from framefuse.runtime.cpu import usable_cores
from framefuse.runtime.errors import ToolchainError

_MOST_WORKERS = 8
_IDLE_SECONDS = 120  # then a worker ends, and gives its memory back
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

Job = tuple[str, tuple[Any, ...] | None]  # with None, no answer is sent


class _Worker:
    def __init__(self) -> None:
        self.is_new = True
        self.deadline = 0.0
        self._folder = processes.make_folder()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            command = [sys.executable, "-P", "-c", _START, *map(os.path.abspath, sys.path)]
            self._child = processes.Child(command, self._folder, theirs.fileno(), quiet=True)
            self.connection = Connection(ours.detach())

    def begin(self, job: Job) -> None:
        self.deadline = time.monotonic() + config.compile_timeout
        with contextlib.suppress(OSError):  # its death shows when the answer is read
            self.connection.send(job)

    def cause_of_death(self) -> str:
        return self._child.wait() or "ended"

    def stop(self) -> None:
        processes.remove_folder(self._folder)
        self.connection.close()


_idle: list[_Worker] = []


def run_jobs(function: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Call ``"module:function"`` with each tuple of arguments, in parallel, in other processes.

    Raises `ToolchainError` if a job raises, dies or takes longer than ``config.compile_timeout``.
    """
    results: list[Any] = [None] * len(arguments)
    waiting = list(reversed(range(len(arguments))))
    busy: dict[Any, tuple[_Worker, int]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < min(usable_cores(), _MOST_WORKERS):
                worker, index = _take_worker(), waiting.pop()
                busy[worker.connection] = worker, index
                worker.begin((function, arguments[index]))
            deadline = min(worker.deadline for worker, _ in busy.values())
            if not (ready := wait(list(busy), deadline - time.monotonic())):
                raise processes.out_of_time("a compile worker")
            worker, index = busy[ready[0]]
            try:
                results[index], failure = worker.connection.recv()
            except (EOFError, OSError):
                if worker.is_new:
                    raise ToolchainError(
                        f"a compile worker {worker.cause_of_death()}",
                        remedy="check the free memory, and run `python -m framefuse doctor`",
                    ) from None
                waiting.append(index)  # it may have ended while idle: a new one gets a try
                busy.pop(ready[0])[0].stop()
                continue
            worker.is_new = False
            _idle.append(busy.pop(ready[0])[0])
            if failure:
                raise ToolchainError(*failure)
    finally:
        for worker, _ in busy.values():
            worker.stop()
    return results


def prepare(function: str, jobs: int) -> None:
    """Start workers for jobs that are soon to come. They call `function` in the meantime."""
    while len(_idle) < min(jobs, usable_cores(), _MOST_WORKERS):
        worker = _Worker()
        worker.is_new = False  # it may end while idle
        worker.begin((function, None))
        _idle.insert(0, worker)


def _take_worker() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def serve() -> None:
    """The life of a worker: answer each job with its result, or with how it failed."""
    connection = Connection(os.dup(1))
    os.dup2(2, 1)  # what a job prints goes nowhere
    while connection.poll(_IDLE_SECONDS):
        function, arguments = connection.recv()
        if arguments is None:
            with contextlib.suppress(Exception):  # the first real job reports it
                pkgutil.resolve_name(function)()
            continue
        try:
            connection.send((pkgutil.resolve_name(function)(*arguments), None))
        except Exception as error:
            summary = f"{type(error).__name__}: {str(error).strip()}"
            connection.send((None, (summary[:600], traceback.format_exc())))
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)


os.register_at_fork(after_in_child=_idle.clear)
