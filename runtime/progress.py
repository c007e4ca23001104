"""Shows on a terminal that something slow is going on. Silent when stderr is piped."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.5
_ERASE_LINE = "\r\x1b[K"

_is_showing = False  # only the main thread looks


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """After two seconds, keep a line with the time so far, and erase it at the end.

    Where they nest, the outermost speaks.
    """
    global _is_showing
    if not _has_audience() or _is_showing:
        yield
        return
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(activity, done), daemon=True)
    ticker.start()
    try:
        _is_showing = True
        yield
    finally:
        _is_showing = False
        done.set()
        ticker.join()


def _has_audience() -> bool:
    """Nobody waits for a background thread, and its line would garble the program's output."""
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # None, or closed
        return False


def _tick(activity: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    text = "".join(filter(str.isprintable, activity))[:50]
    while not done.is_set():
        _show(f"framefuse: {text} ({time.monotonic() - start:.0f} s)")
        done.wait(_TICK_SECONDS)
    _show("")


def _show(line: str) -> None:
    print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
