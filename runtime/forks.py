"""Keeps a fork from copying half an import.

The compiler loads its parts as it needs them. A child that was forked while another thread was
doing so would wait for ever on that module's lock.
"""

from __future__ import annotations

import _thread
import sys
import time

TYPE_CHECKING = False  # every import of framefuse loads this module
if TYPE_CHECKING:
    from types import FrameType

_PATIENCE_SECONDS = 10.0  # the import may in turn be waiting for the thread that forks


def wait_for_our_imports() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        time.sleep(0.002)


def _is_importing_elsewhere() -> bool:
    stacks = sys._current_frames()
    del stacks[_thread.get_ident()]
    return any(map(_imports_for_us, stacks.values()))


def _imports_for_us(frame: FrameType | None) -> bool:
    is_importing = False
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            is_importing = True
        elif is_importing and str(frame.f_globals.get("__name__")).split(".")[0] == "framefuse":
            return True
        frame = frame.f_back
    return False
