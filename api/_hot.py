"""Find the hot functions of a program that has no decorators, and compile those that gain.

The stacks are sampled. Code that shows often is adopted: the hook serves its next calls from
a cache, which fills in the background, and times them. Code that turns out no faster is dropped.

The hook makes every Python call dearer, and tracing stops the program. So both are paid for from a
budget, a share of the time so far plus all the time saved, and the hook is off while that is spent.
"""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import math
import sys
import threading
import time
from collections.abc import Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from framefuse.runtime import _dispatch, background
from framefuse.runtime.hook import SUSPENDS, is_users

_ARRAY_LIBRARIES = ("numpy", "cupy", "torch")

_SAMPLE_SECONDS, _LONGEST_PAUSE = 0.01, 0.1
_DEEPEST_SAMPLE = 50  # frames
_HOT_SAMPLES = 3
_TRIAL_CALLS = 5
_WORTH_KEEPING = 0.95  # compiled time over plain time, at most
_HOOK_SECONDS = 80e-9  # what the hook adds to a Python call
_FIRST_TRACE_SECONDS = 0.15
_USUAL_SHARE = 0.01
_TRIAL_SHARE, _TRIAL_SECONDS = 0.3, 5.0  # for so long after an adoption, in a program with arrays


class _Timing(NamedTuple):
    calls: int
    best: float
    mean_log: float

    @property
    def typical(self) -> float:
        return math.exp(self.mean_log)


class _Candidate:
    def __init__(self, code: CodeType, cache: Any) -> None:
        self.code, self.cache = code, cache
        self.verdict: str | None = None  # why it was dropped

    def timings(self) -> tuple[_Timing, _Timing]:
        plain, compiled = self.cache.timings()
        return _Timing(*plain), _Timing(*compiled)

    @property
    def was_called(self) -> bool:
        return any(timing.calls for timing in self.timings())

    @property
    def runs_compiled(self) -> bool:
        return all(timing.calls for timing in self.timings()) and not self.verdict

    def seconds_saved(self) -> float:
        plain, compiled = self.timings()
        return (plain.typical - compiled.typical) * compiled.calls if self.runs_compiled else 0.0

    def reason_to_drop(self) -> str | None:
        cache, (plain, compiled) = self.cache, self.timings()
        if cache.closed and not cache.entries:
            return "not compiled"
        is_settled = cache.added and plain.calls >= _TRIAL_CALLS and background.wait(0)
        if is_settled and not any(entry.run for entry in list(cache.entries)):
            return "nothing to compile"
        if plain.calls and compiled.calls >= _TRIAL_CALLS:
            # Calls differ in size, which can mislead either measure, but seldom both.
            pairs = (plain.best, compiled.best), (plain.typical, compiled.typical)
            if all(after + _HOOK_SECONDS > _WORTH_KEEPING * before for before, after in pairs):
                return "no faster, so dropped"
        return None

    def __str__(self) -> str:
        code, verdict = self.code, self.verdict or "not compiled"
        if self.runs_compiled:
            plain, compiled = self.timings()
            factor = plain.typical / compiled.typical
            verdict = f"{factor:.1f} times as fast, over {compiled.calls} calls"
        return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno}): {verdict}"


class HotFunctions:
    """Compiles the hot functions of every thread, while another keeps calling `look`."""

    def __init__(self) -> None:
        self._tracing_seconds = 0.0
        self._samples: collections.Counter[int] = collections.Counter()
        self._candidates: dict[int, _Candidate] = {}
        self._adopted: list[_Candidate] = []
        self._imports_arrays: dict[tuple[int, int], bool] = {}
        self._has_met_arrays = False
        self._earned = 0.0
        self._last_look = self._last_adoption = time.perf_counter()
        self._frames_before = _dispatch.frames_seen()

    def look(self) -> None:
        """Take a sample, judge the adopted functions, and turn the hook on or off."""
        for thread, frame in sys._current_frames().items():
            if thread != threading.get_ident():
                self._sample(frame)
        del frame  # or its locals would outlive it
        for candidate in list(self._adopted):
            if reason := candidate.reason_to_drop():
                candidate.verdict = reason
                _dispatch.adopt(candidate.code, None)
                self._adopted.remove(candidate)
        before, self._last_look = self._last_look, time.perf_counter()
        is_trying = self._has_met_arrays and before - self._last_adoption < _TRIAL_SECONDS
        self._earned += (self._last_look - before) * (_TRIAL_SHARE if is_trying else _USUAL_SHARE)
        _dispatch.serve_adopted(int(self._budget() / _HOOK_SECONDS) if self._adopted else 0)

    def stop(self) -> None:
        _dispatch.serve_adopted(0)

    def compile_frame(self, cache: Any, function: Any, args: tuple[Any, ...]) -> None:
        """What the hook calls on a miss. The compiler is loaded only if it may be of use."""
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        self._has_met_arrays |= _any_of_an_array_library((*args, *named), depth=1)
        if not self._has_met_arrays and self._budget() < _FIRST_TRACE_SECONDS:
            cache.close()
            return
        start = time.perf_counter()
        self._settings.compile_frame(cache, function, args)
        self._tracing_seconds += time.perf_counter() - start

    @functools.cached_property
    def _settings(self) -> Any:
        from framefuse._settings import Settings

        return Settings("auto", False, None, None, None, is_adopted=True)

    @property
    def pause(self) -> float:
        """Seconds until the next look, each of which stops the program for a moment."""
        shortest = _SAMPLE_SECONDS * (1 if self._has_met_arrays or self._adopted else 3)
        return min(max(shortest, (self._last_look - self._last_adoption) / 20), _LONGEST_PAUSE)

    def summary(self) -> str:
        from framefuse.runtime.stats import stats

        called = [c for c in self._candidates.values() if c.was_called]
        called.sort(key=_Candidate.seconds_saved, reverse=True)
        head = (
            f"framefuse: {sum(c.runs_compiled for c in called)} of {len(called)} hot "
            f"functions ran compiled, which saved about {self._seconds_saved():.2f} s; "
            f"compiling took {stats().compile_seconds:.2f} s"
        )
        return "\n  ".join([head, *map(str, called)])

    def _sample(self, innermost: FrameType) -> None:
        codes, near_arrays, frame = {}, False, innermost
        for _ in range(_DEEPEST_SAMPLE):
            if id(frame.f_code) not in codes and is_users(frame.f_code, frame.f_globals):
                codes[id(frame.f_code)] = frame.f_code
                near_arrays = near_arrays or self._uses_arrays(frame.f_globals)
            if frame.f_back is None:
                break
            frame = frame.f_back
        for key, code in codes.items() if near_arrays else ():
            self._samples[key] += 1
            is_plain_function = (
                code.co_flags & (inspect.CO_OPTIMIZED | SUSPENDS) == inspect.CO_OPTIMIZED
            )
            if self._samples[key] == _HOT_SAMPLES and is_plain_function:
                self._adopt(code)

    def _uses_arrays(self, namespace: dict[str, Any]) -> bool:
        key = id(namespace), len(namespace)
        if key not in self._imports_arrays:
            self._imports_arrays[key] = _any_of_an_array_library(list(namespace.values()))
        return self._imports_arrays[key]

    def _adopt(self, code: CodeType) -> None:
        _dispatch.adopt(code, self)
        candidate = _Candidate(code, _dispatch.cache_for(code, self))
        self._candidates[id(code)] = candidate
        self._adopted.append(candidate)
        self._last_adoption = time.perf_counter()

    def _seconds_saved(self) -> float:
        return sum(max(candidate.seconds_saved(), 0) for candidate in list(self._adopted))

    def _budget(self) -> float:
        earned = self._earned + self._seconds_saved()
        spent = (_dispatch.frames_seen() - self._frames_before) * _HOOK_SECONDS
        return earned - spent - (0 if self._has_met_arrays else self._tracing_seconds)


def _any_of_an_array_library(values: Iterable[Any], depth: int = 0) -> bool:
    """Whether one is such a library, or an array or function of one; looks `depth` levels in."""
    for value in values:
        module = value.__name__ if type(value) is ModuleType else type(value).__module__
        if str(module).partition(".")[0] in _ARRAY_LIBRARIES:
            return True
        if depth and _any_of_an_array_library(gc.get_referents(value)[:16], depth - 1):
            return True
    return False
