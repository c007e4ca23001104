"""A limit on the processor time that plain Python may take: a random program can run for ever."""

import contextlib
import signal
from collections.abc import Iterator


class OutOfTime(BaseException):
    """Not an `Exception`, which the program might catch."""


def _expire(signal_number: int, frame: object) -> None:
    raise OutOfTime


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    previous = signal.signal(signal.SIGPROF, _expire)
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
