"""Goes on after a graph has exited with frames still to run.

It alternates between the interpreter and compiled continuations in one loop, so that the stack
does not grow however many breaks a call meets.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from framefuse._settings import Settings
from framefuse.graph.tracebacks import point_at_user_code
from framefuse.runtime import hook
from framefuse.runtime.cache import RETURN_TUPLE, RETURN_VALUE
from framefuse.runtime.sources import MISSING
from framefuse.tracer.concrete import LiveFrames
from framefuse.tracer.exits import Departure, FrameLayout

# A call that comes back to one continuation this often, for less work than this each time, is in a
# loop that breaks on every pass. The interpreter runs that faster.
_MANY_VISITS = 64
_LITTLE_WORK = 20_000


class Continuation(NamedTuple):
    """Where frames stand, and which of their values are empty."""

    frames: tuple[FrameLayout, ...]
    empty: tuple[int, ...]


@attrs.frozen
class Handover:
    """An exit of a cache entry. `resume` finds the entry for a continuation, if there is one."""

    departure: Departure
    settings: Settings
    resume: Callable[[Continuation, tuple[Any, ...]], Any]
    work: float

    def __call__(self, values: list[Any]) -> Any:
        handover: Any = self
        visits: dict[Continuation, int] = collections.Counter()
        while True:
            frames, error = handover._restore(values)
            values.clear()
            found = handover._interpret(frames, error, visits)
            if found is None:
                if frames.error is None:
                    return frames.result
                try:
                    raise frames.error
                finally:
                    frames.error = error = None
            continuation, (entry, inputs) = found
            del frames, found
            index, *values = entry.run(*inputs)
            del inputs
            handover = entry.exits[index]
            if not isinstance(handover, Handover):
                return finish(handover, values)
            visits[continuation] += handover.work < _LITTLE_WORK

    def _restore(self, values: Any) -> tuple[LiveFrames, BaseException | None]:
        departure, error = self.departure, None
        if departure.failed_at is not None:
            *values, error = values
        built = list(departure.recipe(*values))
        if departure.raising:
            error = built.pop()
        if departure.handling:
            hook.set_handled_exception(handled := built.pop())
            if error is not None and error.__context__ is None and error is not handled:
                error.__context__ = handled
        frames = LiveFrames(departure.frames, built)
        if error is not None and departure.failed_at is not None:
            point_at_user_code(error, frames.beyond(departure.failed_at))
        return frames, error

    def _interpret(
        self, frames: LiveFrames, error: BaseException | None, visits: dict[Continuation, int]
    ) -> Any:
        """Run until the frames have ended (None), or can go on in a compiled continuation."""
        departure = self.departure
        may_resume = not departure.handling and not self.settings.fullgraph
        watcher = self._watcher(compiles=departure.cause is not None)
        frames.error = error
        at_continuation = departure.resumes and frames.run_step(watcher)
        while frames:
            if at_continuation and may_resume:
                layouts, args = frames.flatten()
                empty = tuple([k for k, value in enumerate(args) if value is MISSING])
                continuation = Continuation(layouts, empty)
                if visits[continuation] > _MANY_VISITS:
                    may_resume, watcher = False, self._watcher(compiles=False)
                elif (found := self.resume(continuation, args)) is not None:
                    return continuation, found
                del args
            at_continuation = frames.finish_innermost(watcher)
        return None

    def _watcher(self, *, compiles: bool) -> Callable[..., Any]:
        """Under ``framefuse run`` the frames beneath are compiled only on their own merits."""
        if self.settings.is_adopted:
            return functools.partial(hook.call_watched, None)
        if compiles:
            return functools.partial(hook.call_watched, self.settings)
        return hook.call_unwatched


def finish(ending: Any, values: Any) -> Any:
    if callable(ending):
        return ending(values)
    if ending == RETURN_TUPLE:
        return tuple(values)
    return values[0] if ending == RETURN_VALUE else None
