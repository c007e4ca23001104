"""Caches of compiled code. Looking an entry up and running it are native (runtime/dispatch)."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final

from framefuse.runtime import _dispatch, background

if TYPE_CHECKING:
    from framefuse.runtime.guards import Guard
    from framefuse.runtime.sources import Source

# How a call ends once `run` has returned (exit_index, *values). An exit may also be a callable,
# which gives the result from a list of the values. It may empty the list, to let go of them.
RETURN_VALUE: Final = _dispatch.RETURN_VALUE  # values[0]
RETURN_TUPLE: Final = _dispatch.RETURN_TUPLE  # tuple(values)
RETURN_NONE: Final = _dispatch.RETURN_NONE

Exit = int | Callable[..., Any]

# After this long a thread stops waiting for another's compile and runs the plain function. Only
# a backend or an import that in turn waits for that thread takes so long.
_PATIENCE_SECONDS = 20.0


class Entry(_dispatch.Entry):
    """Code that is right for the calls on which all the guards hold, checked in their order.

    On a hit ``run(*inputs)`` returns ``(exit_index, *values)`` and ``exits[exit_index]`` ends the
    call; the hook is off for both. ``run=None`` means the plain function. An `idle` entry gains
    less than its exits cost; while no other kind follows from them, most of its calls go to the
    plain function (see naps.c).

    The collector cannot see through a code object. So nothing here may hold the function's own
    code (keep ``code.replace()``), the function or its globals (ask for them as inputs).
    """

    def __init__(
        self,
        guards: Sequence[Guard],
        inputs: Sequence[Source] = (),
        run: Callable[..., tuple[Any, ...]] | None = None,
        exits: Sequence[Exit] = (),
        *,
        idle: bool = False,
    ) -> None:
        from framefuse.runtime.program import Assembler  # a cache that stays empty does without

        self.guards = tuple(guards)
        self.inputs = tuple(inputs)
        assembler = Assembler(self.guards, self.inputs)
        self._origins = assembler.origins
        super().__init__(assembler.program(), run, tuple(exits), idle)

    def explain_miss(self, function: Any, args: Sequence[Any]) -> str | None:
        """Why this entry does not fit the call, or None if it does."""
        position = self.program.failure(function, tuple(args))
        if position is None:
            return None
        origin = self._origins[position]
        if hasattr(origin, "explain_failure"):
            return origin.explain_failure(function, args)
        return f"{origin} can no longer be read"


class Cache(_dispatch.Cache):
    """The entries of one code object under one set of settings, or those of one continuation.

    Natively it has `entries` (the most recently hit first), `closed` (misses run the plain
    function and ask for no compile) and ``lookup(function, args) -> (entry, inputs) | None``.

    With `keeps_order`, hits move no entry and new ones go last. A call then gets the entry that it
    got before, even when a later one fits too.
    """

    def __init__(self) -> None:
        self.state: Any = None  # for the compiler to remember things about this site
        self.added = 0  # entries so far, retired ones included
        self._turn = _Turn()
        _caches.add(self)

    def add(self, entry: Entry) -> None:
        for dead in [old for old in self.entries if old.program.is_dead()]:
            with contextlib.suppress(ValueError):  # the background thread has replaced it
                self.entries.remove(dead)
        self.entries.insert(len(self.entries) if self.keeps_order else 0, entry)
        self.added += 1

    def add_later(
        self, guards: Sequence[Guard], build: Callable[[], Entry | None], *, idle: bool
    ) -> None:
        """Calls that fit `guards` run plain until `build`, in another thread, has made their entry.

        They go on doing so if it gives None.
        """
        stand_in = Entry(guards, idle=idle)

        def replace_with(*entries: Entry) -> None:
            if stand_in in self.entries:  # unless there has been a reset
                self.entries[:0] = entries
                with contextlib.suppress(ValueError):
                    self.entries.remove(stand_in)

        def work() -> None:
            if stand_in in self.entries and (entry := build()) is not None:
                replace_with(entry)

        self.add(stand_in)
        background.submit(background.Job(work, abandon=replace_with))

    def close(self) -> None:
        self.closed = True

    def clear(self) -> None:
        self.entries.clear()
        self.wake()
        self.closed, self.keeps_order, self.state, self.added = False, False, None, 0

    def explain_miss(self, function: Any, args: Sequence[Any]) -> list[str]:
        """Why each entry does not fit the call, without repeats, the most recently hit first."""
        reasons = (entry.explain_miss(function, args) for entry in list(self.entries))
        return list(dict.fromkeys(filter(None, reasons)))

    def fill(self, function: Any, args: tuple[Any, ...], compile_entry: Callable[[], Any]) -> None:
        """After a miss, call `compile_entry` unless another thread's compile serves this call."""
        turn, thread = self._turn, threading.get_ident()
        if turn.owner == thread:  # the compiler itself has called the function
            return
        try:
            if turn.lock.acquire(timeout=_PATIENCE_SECONDS):
                turn.owner = thread
                if not self.closed and self.lookup(function, args) is None:
                    compile_entry()
        finally:
            if turn.owner == thread:
                turn.owner = None
                turn.lock.release()


class _Turn:
    """The right to compile for one cache."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.owner: int | None = None


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def cache_for(code: Any, settings: object) -> Cache:
    """The cache that lives on a code object for these settings, which compare by identity."""
    return _dispatch.cache_for(code, settings)


def reset_caches(settings: object = None) -> None:
    """All of them, or those for these settings."""
    for cache in list(_caches):
        if settings is None or cache.settings is settings:
            cache.clear()


def _forget_other_threads() -> None:
    for cache in _caches:
        cache._turn = _Turn()


os.register_at_fork(after_in_child=_forget_other_threads)
