"""Judges programs in a child process, since compiled code may crash or hang."""

from __future__ import annotations

import multiprocessing
import signal
from multiprocessing.connection import Connection

from fuzz.oracle import Setup, Verdict, judge

_PROGRAMS_PER_CHILD = 250  # loaded libraries pile up
_WORKING_SECONDS = 20  # of processor time for one program, so that a busy machine is not a hang
_WAITING_SECONDS = 600  # for a deadlock


class Worker:
    """One child serves many programs: a fresh one would spend as long again on filling caches."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._start()

    def judge(self, source: str) -> Verdict:
        self._is_plain_done.clear()
        self._pipe.send(source)
        self._served += 1
        try:
            verdict = self._pipe.recv() if self._pipe.poll(_WAITING_SECONDS) else Verdict("hung")
        except EOFError:
            self._child.join()
            code = self._child.exitcode
            verdict = Verdict(
                "hung" if code == -signal.SIGVTALRM else "crashed", f"exit code {code}"
            )
        if verdict.kind in ("hung", "crashed") or self._served == _PROGRAMS_PER_CHILD:
            self._child.kill()
            self._child.join()
            if verdict.failed and not self._is_plain_done.is_set():
                verdict = Verdict("skipped", f"plain NumPy {verdict.kind}")
            self._start()
        return verdict

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._is_plain_done = context.Event()
        self._child = context.Process(target=self._serve, args=(theirs,), daemon=True)
        self._child.start()
        self._served = 0
        theirs.close()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()
        while True:
            try:
                source = pipe.recv()
            except EOFError:
                return
            signal.setitimer(signal.ITIMER_VIRTUAL, _WORKING_SECONDS)
            pipe.send(judge(source, self._setup, self._is_plain_done.set))
