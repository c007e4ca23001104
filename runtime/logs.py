"""Log topics: the loggers ``framefuse.<topic>``, quiet until they are asked for."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from framefuse.runtime.errors import warn_once

if TYPE_CHECKING:
    import logging

TOPICS = (
    "guards",
    "recompiles",
    "graph_breaks",
    "graph",
    "bytecode",
    "dynamic",
    "fusion",
    "output_code",
    "cache",
)

Listener = Callable[[str, object, tuple[object, ...]], None]  # takes what `log` does
_listeners: list[tuple[int | None, Listener]] = []  # each with its thread, or None for all


@contextlib.contextmanager
def listening(listener: Listener, *, all_threads: bool = False) -> Iterator[None]:
    """Hand over all that this thread logs, unformatted, whichever topics are on."""
    _listeners.append(entry := (None if all_threads else _thread.get_ident(), listener))
    try:
        yield
    finally:
        _listeners.remove(entry)


def listener() -> Listener | None:
    """Who is making a report of this compile. A backend may do extra work to tell it more."""
    ours = (None, _thread.get_ident())
    return next((listener for thread, listener in _listeners[::-1] if thread in ours), None)


def enabled(topic: str) -> bool:
    """Whether anybody listens: ask before building a message that is costly."""
    return listener() is not None or _is_on(topic)


def log(topic: str, message: object, *args: object) -> None:
    """Log ``message % args``, which is formatted only when the topic is on."""
    if _listeners and (listen := listener()) is not None:
        listen(topic, message, args)
    if _is_on(topic):
        _logger(topic).debug(message, *args)


def _is_on(topic: str) -> bool:
    """Nobody can have asked for a log without importing `logging`, which takes 10 ms."""
    debug = getattr(sys.modules.get("logging"), "DEBUG", None)
    return debug is not None and _logger(topic).isEnabledFor(debug)


@functools.cache
def _logger(topic: str) -> logging.Logger:
    import logging

    return logging.getLogger(f"framefuse.{topic}")


def _rank() -> str:
    """Tells apart the processes of a torch.distributed job."""
    group = sys.modules.get("torch.distributed")
    is_joined = hasattr(group, "is_initialized") and group.is_initialized()  # type: ignore[union-attr]
    return f"[rank {group.get_rank()}] " if is_joined else ""  # type: ignore[union-attr]


@functools.cache
def _handler() -> logging.Handler:
    """Writes to whatever ``sys.stderr`` is now, unless the application does so itself."""
    import logging

    def writes_to_stderr(handler: logging.Handler) -> bool:
        return getattr(handler, "stream", None) is sys.stderr and handler.level <= logging.DEBUG

    class Stderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not any(map(writes_to_stderr, logging.root.handlers)):
                print(f"{_rank()}[{record.name}] {record.getMessage()}", file=sys.stderr)

    return Stderr()


def offer_timings(read: Callable[[], Mapping[Any, tuple[float, int]]]) -> None:
    """Give the listener a way to read the seconds and runs of the last graph's planned nodes."""
    if (listen := listener()) is not None:
        listen("timings", read, ())


def set_logs(*topics: str, **switches: bool) -> None:
    """Print exactly these topics to stderr, or none when called without arguments.

    ``set_logs("guards,graph")``, ``set_logs("guards", "graph")`` and
    ``set_logs(guards=True, graph=True)`` agree. ``all`` stands for every topic.
    """
    if not all(isinstance(text, str) for text in topics):
        raise TypeError(f"set_logs expects the names of topics: {', '.join(TOPICS)} or all")
    named = [name.strip().lower() for text in topics for name in text.split(",")]
    wanted = dict.fromkeys(filter(None, named), True) | switches
    for name in sorted(wanted.keys() - {*TOPICS, "all"}):
        warn_once(
            f"unknown log topic {name!r} in FRAMEFUSE_LOGS or set_logs; "
            f"the topics are {', '.join(TOPICS)} and all."
        )
    for topic in TOPICS:
        logger = _logger(topic)
        if wanted.get(topic, wanted.get("all", False)):
            logger.setLevel("DEBUG")
            logger.addHandler(_handler())
        else:
            logger.setLevel("NOTSET")
            logger.removeHandler(_handler())


if _requested := os.environ.get("FRAMEFUSE_LOGS"):
    set_logs(_requested)
