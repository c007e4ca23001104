"""The thread that looks for hot functions under ``framefuse run``."""

from __future__ import annotations

import os
import sys
import threading  # whichever thread first imports this is taken for the main one
import time
from _thread import start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from framefuse._hot import HotFunctions

# A shorter program would end before anything was compiled, and would notice the cost of looking.
_QUIET_SECONDS = 0.5
_BETWEEN_IMPORTS = 0.03


class Lookout:
    """It waits for the program's imports to end before it loads anything.

    It holds a lock while it works, so that a fork never copies half an import.
    """

    def __init__(self) -> None:
        self._hot: HotFunctions | None = None
        self._working = threading.Lock()
        self._is_finished = False
        os.register_at_fork(
            before=self._working.acquire,
            after_in_parent=self._working.release,
            after_in_child=self._go_on_in_child,
        )
        self._start()

    def finish(self) -> HotFunctions | None:
        with self._working:
            self._is_finished = True
        if self._hot is not None:
            self._hot.stop()
        return self._hot

    def _start(self) -> None:
        start_new_thread(self._watch, ())  # unseen by the program's threading.enumerate()

    def _go_on_in_child(self) -> None:
        self._working.release()
        if not self._is_finished:
            self._start()

    def _watch(self) -> None:
        if self._hot is None:
            time.sleep(_QUIET_SECONDS)
        while True:
            modules = len(sys.modules)
            time.sleep(_BETWEEN_IMPORTS if self._hot is None else self._hot.pause)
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
