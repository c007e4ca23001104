"""Joins the parts: on a miss, traces the frame, compiles its graph and adds a cache entry."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import attrs

from framefuse import _messages, _worth
from framefuse._grad import tracing as _gradient_models  # noqa: F401  (registers them)
from framefuse._settings import Settings
from framefuse._trampoline import Continuation, Handover
from framefuse.graph.ir import Location
from framefuse.runtime import logs, stats
from framefuse.runtime.cache import RETURN_NONE, RETURN_TUPLE, RETURN_VALUE, Cache, Entry
from framefuse.runtime.config import config
from framefuse.runtime.errors import Unsupported
from framefuse.runtime.guards import Equals, Guard, HasType, IsArray, IsInt64, SizeHolds
from framefuse.runtime.progress import progress
from framefuse.tracer.exits import Departure, Exit, Return
from framefuse.tracer.landings import with_landings
from framefuse.tracer.shapes import History
from framefuse.tracer.signals import OverBudget
from framefuse.tracer.trace import Trace, trace_call, trace_continuation

_MOST_CONTINUATIONS = 256  # of one function; past them the interpreter finishes its frames


@attrs.define
class _Site:
    """What is remembered of one cache. A function shares `continuations` with its own."""

    history: History = attrs.Factory(History)
    continuations: dict[Continuation, Cache] = attrs.Factory(dict)


def compile_frame(settings: Settings, cache: Cache, function: Any, args: tuple[Any, ...]) -> None:
    site = cache.state = cache.state or _Site()
    session = _Session(settings, cache, function, args, _messages.definition_of(function.__code__))
    dynamic, fullgraph = settings.dynamic, settings.fullgraph
    session.compile(lambda: trace_call(function, args, site.history, dynamic, fullgraph))


@attrs.frozen
class _Resumer:
    """Finds or compiles the entry that goes on after a graph break."""

    settings: Settings
    continuations: dict[Continuation, Cache]

    def __call__(self, continuation: Continuation, args: tuple[Any, ...]) -> Any:
        cache = self.continuations.get(continuation)
        if cache is None:
            if len(self.continuations) >= _MOST_CONTINUATIONS:
                return None
            cache = Cache()
            cache.state = _Site(continuations=self.continuations)
            cache = self.continuations.setdefault(continuation, cache)
        found = cache.lookup(None, args)
        if found is None and not cache.closed:
            cache.fill(None, args, lambda: self._compile(cache, continuation, args))
            found = cache.lookup(None, args)
        return found if found and found[0].run is not None else None

    def _compile(self, cache: Cache, continuation: Continuation, args: tuple[Any, ...]) -> None:
        layouts, history, dynamic = continuation.frames, cache.state.history, self.settings.dynamic
        session = _Session(self.settings, cache, None, args, _messages.position_of(layouts))
        session.compile(lambda: trace_continuation(layouts, args, history, dynamic))


@attrs.frozen
class _Session:
    """One miss. `function` is None for a continuation."""

    settings: Settings
    cache: Cache
    function: Any
    args: tuple[Any, ...]
    place: Location

    def compile(self, trace: Callable[[], Trace]) -> None:
        started = time.perf_counter()
        try:
            if self._may_compile_again():
                with progress(f"compiling {self.place.function}"):
                    self._add_entry(trace())
        except OverBudget as reason:
            note = _messages.too_large(self.place, str(reason))
            if self.settings.fullgraph:
                raise Unsupported(note.text) from None
            self._give_up(note)
        except Unsupported:
            raise
        except RecursionError:
            self._give_up(_messages.too_large(self.place, "the stack is too deep to compile in"))
        except Exception as error:
            if not config.suppress_errors:
                error.add_note(f"framefuse was compiling {self.place}")
                raise
            self._give_up(_messages.fault(self.place, error))
        finally:
            stats.bump("compile_seconds", time.perf_counter() - started)

    def _may_compile_again(self) -> bool:
        if not self.cache.added:
            return True
        is_over = self.cache.added >= config.recompile_limit
        if is_over or logs.enabled("recompiles"):
            reasons = self.cache.explain_miss(self.function, self.args) or ["what it used is gone"]
            if is_over:
                self._give_up(_messages.too_many_versions(self.place, reasons, self.cache.added))
                return False
            logs.log("recompiles", "%s", _messages.recompile(self.place, reasons, self.cache.added))
        stats.bump("recompiles")
        return True

    def _give_up(self, note: _messages.Note) -> None:
        self.cache.close()
        stats.bump("fallbacks")
        for topic in ("graph_breaks", "recompiles"):
            if logs.enabled(topic):
                logs.log(topic, "%s", note if self.cache.added else self._about_all(note))
                break

    def _about_all(self, note: _messages.Note) -> _messages.Note:
        return note if self.function is None else _messages.covering(note, self.function.__code__)

    def _add_plain(self, guards: list[Guard], reason: str) -> None:
        if logs.enabled("graph"):
            logs.log("graph", "%s", self._about_all(_messages.left_plain(self.place, reason)))
        self.cache.add(Entry(guards, idle=True))

    def _add_entry(self, trace: Trace) -> None:
        departures = (way for way in trace.exits if isinstance(way, Departure))
        breaks = list({way.cause: way for way in departures if way.cause}.values())
        if breaks and self.settings.fullgraph:
            raise Unsupported(_messages.graph_break(breaks[0], is_forbidden=True).text)
        stats.bump("graph_breaks", len(breaks))
        for way in breaks if logs.enabled("graph_breaks") else ():
            logs.log("graph_breaks", "%s", _messages.graph_break(way))
        if not self.settings.fullgraph and _worth.is_slower_compiled(trace.graph):
            self._add_plain(trace.guards, "its loops mostly work on objects, and not on arrays")
            return
        work = _worth.elements(trace.graph)
        if not work and not breaks and not self.settings.fullgraph and self.function is not None:
            self._leave_plain(trace)
            return
        logs.log("graph", "%s", trace.graph)
        logs.log("guards", "%s", _messages.GuardList(self.place, trace.guards))
        exits = endings(trace, self.settings, self.cache.state.continuations, work)
        if not work and not self.settings.fullgraph:
            self.cache.add(Entry(trace.guards, trace.sources, trace.graph.replay, exits, idle=True))
            return
        examples = [source.fetch(self.function, self.args) for source in trace.sources]
        is_slight = _worth.is_slight(trace.graph, has_breaks=bool(breaks) or self.function is None)
        is_mostly_small = (
            trace.recurs_on_data and work < math.inf
        )  # as most levels of a recursion are
        is_idle = not self.settings.fullgraph and (is_slight or is_mostly_small)
        stats.bump("graphs")
        # torch's `checkpoint` repeats a call, and expects the same tensors to be saved.
        if any(getattr(value.type, "requires_grad", False) for value in trace.graph.inputs):
            self.cache.keeps_order = True

        def build() -> Entry:
            run = self.settings.compile_graph(trace.graph, examples)
            run = with_landings(run) if trace.has_landings else run
            return Entry(trace.guards, trace.sources, run, exits, idle=is_idle)

        if self.settings.in_background:
            self.cache.add_later(trace.guards, lambda: self._build_or_warn(build), idle=is_idle)
        else:
            self.cache.add(build())

    def _build_or_warn(self, build: Callable[[], Entry]) -> Entry | None:
        """In the background, where there is no call to raise to."""
        started = time.perf_counter()
        try:
            return build()
        except Exception as error:
            self._give_up(_messages.fault(self.place, error))
            return None
        finally:
            stats.bump("compile_seconds", time.perf_counter() - started)

    def _leave_plain(self, trace: Trace) -> None:
        """There is nothing to compile. With no array or loop in sight, no number changes that."""
        guards = trace.guards
        sees_arrays = any(isinstance(guard, IsArray) for guard in guards) or any(
            hasattr(type(argument), "__array_ufunc__") for argument in self.args
        )
        if not sees_arrays and not trace.has_counted_loops:
            guards = [_of_class_only(guard) for guard in guards if not isinstance(guard, SizeHolds)]
        self._add_plain(guards, "it has no array work, and no loop that could be compiled")
        never_compiled = not any(entry.run for entry in self.cache.entries)
        if never_compiled and self.cache.added >= max(config.recompile_limit, 2):
            self.cache.entries.clear()
            self.cache.close()


def _of_class_only(guard: Guard) -> Guard:
    if isinstance(guard, Equals):
        return HasType(guard.source, type(guard.constant))
    return HasType(guard.source, int) if isinstance(guard, IsInt64) else guard


def endings(
    trace: Trace, settings: Settings, continuations: dict[Continuation, Cache], work: float
) -> list[Any]:
    """The exits of a trace, as a cache entry takes them."""
    resumer = _Resumer(settings, continuations)
    return [_ending(way, settings, resumer, work) for way in trace.exits]


def _ending(way: Exit, settings: Settings, resumer: _Resumer, work: float) -> Any:
    if isinstance(way, Departure):
        return Handover(way, settings, resumer, work)
    assert isinstance(way, Return)
    if way.recipe is not None:
        return way.recipe.only
    return RETURN_TUPLE if way.is_tuple else RETURN_VALUE if way.count else RETURN_NONE
