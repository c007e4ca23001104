"""Run an unchanged program, and compile its hot functions."""

from __future__ import annotations

import argparse
import atexit
import os
import sys
import threading  # whichever thread first imports this is taken for the main one
import time
from _thread import start_new_thread
from typing import TYPE_CHECKING

from framefuse._cli import program

if TYPE_CHECKING:
    from framefuse._hot import HotFunctions

_IDLE_SECONDS = 0.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--summary", action="store_true", help="report to stderr at the end")
    program.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    lookout = _Lookout()
    atexit.register(lookout.finish, arguments.summary)  # the program's threads may outlive its end
    lookout.start()
    program.execute(arguments)
    return 0


class _Lookout:
    """A thread that looks for hot functions, once the program has imported NumPy.

    It holds a lock while it works, so that a fork never copies half an import.
    """

    def __init__(self) -> None:
        self._hot: HotFunctions | None = None
        self._working = threading.Lock()
        self._pid = os.getpid()
        self._is_finished = False
        os.register_at_fork(
            before=self._working.acquire,
            after_in_parent=self._working.release,
            after_in_child=self._go_on_in_child,
        )

    def start(self) -> None:
        start_new_thread(self._watch, ())  # unseen by the program's threading.enumerate()

    def finish(self, summarise: bool) -> None:
        with self._working:
            self._is_finished = True
        if self._hot is not None:
            self._hot.stop()
        if summarise and os.getpid() == self._pid:
            nothing = "framefuse: the program did no array work that lasted"
            print(nothing if self._hot is None else self._hot.summary(), file=sys.stderr)

    def _go_on_in_child(self) -> None:
        self._working.release()
        if not self._is_finished:
            self.start()

    def _watch(self) -> None:
        while True:
            modules = len(sys.modules)
            time.sleep(_IDLE_SECONDS if self._hot is None else self._hot.pause)
            with self._working:
                if self._is_finished:
                    return
                if self._hot is not None:
                    self._hot.look()
                elif _has_imported_numpy() and len(sys.modules) == modules:  # imports are over
                    from framefuse._hot import HotFunctions

                    self._hot = HotFunctions()


def _has_imported_numpy() -> bool:
    spec = getattr(sys.modules.get("numpy"), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)
