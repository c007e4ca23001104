"""Judges programs in a child process, since compiled code may crash or hang."""

from __future__ import annotations

import multiprocessing
from multiprocessing.connection import Connection

from fuzz.oracle import Setup, Verdict, judge

_PROGRAMS_PER_CHILD = 250  # loaded libraries pile up


class Worker:
    """One child serves many programs: a fresh one would spend as long again on filling caches."""

    def __init__(self, setup: Setup, timeout: float = 120) -> None:
        self._setup, self._timeout = setup, timeout
        self._start()

    def judge(self, source: str) -> Verdict:
        self._pipe.send(source)
        self._served += 1
        try:
            verdict = self._pipe.recv() if self._pipe.poll(self._timeout) else Verdict("hung")
        except EOFError:
            self._child.join()
            verdict = Verdict("crashed", f"exit code {self._child.exitcode}")
        if verdict.kind in ("hung", "crashed") or self._served == _PROGRAMS_PER_CHILD:
            self._child.kill()
            self._child.join()
            self._start()
        return verdict

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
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
            pipe.send(judge(source, self._setup))
