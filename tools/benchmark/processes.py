"""Each measurement gets a process with empty caches. Many may prepare at once, but while one is
being timed all the others are stopped."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

from compare import Mismatch, describe
from results import Result
from workkit import CACHE_VARIABLES

Turn = Callable[[], AbstractContextManager[None]]  # inside it, no other measurement runs

_POLL_SECONDS = 0.2


def answer(channel: str, measure: Callable[[Turn], Result]) -> None:
    """The child's side. `channel` is the last argument on its command line."""
    parent = Connection(int(channel))

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        parent.send("my turn")
        parent.recv()
        yield
        parent.send("over")

    try:
        result = measure(turn)
    except Exception as error:
        status = "wrong" if isinstance(error, Mismatch) else "error"
        result = Result(status, " ".join(describe(error).split())[:300])
    parent.send(result)


class Processes:
    """`timeout` is for one process, and leaves out the time that it was stopped."""

    def __init__(self, timeout: float, verbose: bool) -> None:
        self._timeout, self._verbose = timeout, verbose
        self._lock = threading.Lock()  # held throughout a turn
        self._deadlines: dict[subprocess.Popen[bytes], float] = {}

    def measure(self, arguments: Sequence[str]) -> Result:
        """Run Python on these arguments and a channel, for a script that calls `answer`."""
        ours, theirs = multiprocessing.Pipe()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ours:
            with self._lock, theirs:
                process = subprocess.Popen(
                    [sys.executable, *arguments, str(theirs.fileno())],
                    env=os.environ | dict.fromkeys(CACHE_VARIABLES, folder),
                    stdout=subprocess.DEVNULL,
                    stderr=None if self._verbose else subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                self._deadlines[process] = time.monotonic() + self._timeout
            try:
                return self._serve(process, ours)
            finally:
                with self._lock:
                    del self._deadlines[process]
                    _signal(process, signal.SIGKILL)
                process.wait()

    def _serve(self, process: subprocess.Popen[bytes], child: Connection) -> Result:
        while not isinstance(message := self._receive(process, child, self._lock), Result):
            with self._lock, self._others_stopped(process):
                child.send("go")
                message = self._receive(process, child, contextlib.nullcontext())
            if isinstance(message, Result):
                break
        return message

    def _receive(
        self, process: subprocess.Popen[bytes], child: Connection, lock: AbstractContextManager
    ) -> Result | str:
        while True:
            has_ended = process.poll() is not None
            try:
                if child.poll(0 if has_ended else _POLL_SECONDS):
                    return child.recv()
            except (EOFError, ConnectionError):
                has_ended = True
            if has_ended:
                return Result("crashed", f"exit code {process.wait()}")
            with lock:
                if time.monotonic() > self._deadlines[process]:
                    return Result("timeout", f"no answer in {self._timeout:g} s")

    @contextlib.contextmanager
    def _others_stopped(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        others, start = [each for each in self._deadlines if each is not process], time.monotonic()
        for other in others:
            _signal(other, signal.SIGSTOP)
        try:
            yield
        finally:
            for other in others:
                self._deadlines[other] += time.monotonic() - start
                _signal(other, signal.SIGCONT)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """To its whole group, which holds any compiler that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
