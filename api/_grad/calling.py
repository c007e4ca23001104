"""Finds or compiles the graph for a gradient that is called from the interpreter.

A gradient has no plain function to fall back on. Where `compile` would run that, it replays the
graph instead.
"""

from __future__ import annotations

import contextlib
import functools
import time
from types import CodeType, MethodType
from typing import Any

import attrs

from framefuse import _messages, _session, _trampoline
from framefuse._grad import Options, tracing
from framefuse._settings import Settings, settings_for
from framefuse.graph.autodiff import NotDifferentiable
from framefuse.runtime import logs, stats
from framefuse.runtime.cache import Cache, Entry, cache_for
from framefuse.runtime.config import config
from framefuse.runtime.directives import Compiled
from framefuse.runtime.errors import BackendCompilerFailed
from framefuse.tracer.shapes import History
from framefuse.tracer.signals import OverBudget
from framefuse.tracer.trace import Trace, trace_call

_MOST_ENTRIES = 64
_OUTERMOST: Any = tracing.outermost
_WRAPPERS: dict[type, str] = {
    Compiled: "_target",
    MethodType: "__func__",
    functools.partial: "func",
}


@attrs.define
class Site:
    """What is remembered of one gradient, for all the callables that run the same code."""

    name: str
    history: History = attrs.Factory(History)
    _code: CodeType | None = None

    def own_copy(self, code: CodeType) -> CodeType:
        """So that `compile` keeps a cache for each gradient, and not one for all."""
        self._code = self._code or code.replace(co_name=self.name, co_qualname=self.name)
        return self._code


@functools.cache
def _key(settings: Settings | None, options: Options) -> Settings:
    """Settings of the gradient's own, since caches are found by their identity."""
    return attrs.evolve(settings or settings_for(), fullgraph=True)


def _cache_of(fn: Any, options: Options) -> tuple[Cache, Settings, CodeType]:
    settings = _key(fn._settings if isinstance(fn, Compiled) else None, options)
    while isinstance(fn, (*_WRAPPERS,)):
        fn = next(getattr(fn, name) for cls, name in _WRAPPERS.items() if isinstance(fn, cls))
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    code = code if isinstance(code, CodeType) else _OUTERMOST.__code__
    return cache_for(code, settings), settings, code


def site_of(fn: Any, options: Options) -> Site:
    cache, _, code = _cache_of(fn, options)
    cache.state = cache.state or Site(f"gradient of {code.co_qualname}")
    return cache.state


def run(fn: Any, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache, settings, code = _cache_of(fn, options)
    given = fn, options, args, kwargs
    if (found := cache.lookup(_OUTERMOST, given)) is None:
        add = functools.cache(lambda: _add_entry(cache, settings, code, given))
        cache.fill(_OUTERMOST, given, add)  # which leaves it to another thread that is at it
        found = cache.lookup(_OUTERMOST, given) or add()
    entry, inputs = found
    index, *values = entry.run(*inputs)
    return _trampoline.finish(entry.exits[index], values)


def _add_entry(cache: Cache, settings: Settings, code: CodeType, given: tuple[Any, ...]) -> Any:
    """Returns it, and its inputs."""
    started, site, place = time.perf_counter(), site_of(*given[:2]), _messages.definition_of(code)
    try:
        trace = _traced(given, site.history, settings.dynamic)
    except NotDifferentiable as error:
        raise tracing.refusal(error.why, error.location or place, error.remedy) from None
    except OverBudget as reason:
        raise tracing.refusal(str(reason), place) from None
    trace.graph.name = site.name
    logs.log("graph", "%s", trace.graph)
    stats.bump("graphs")
    stats.bump("recompiles", bool(cache.added))
    inputs = [source.fetch(_OUTERMOST, given) for source in trace.sources]
    run = trace.graph.replay
    if cache.added >= config.recompile_limit:
        stats.bump("fallbacks")
    elif not config.disable:
        run = _compiled(trace, settings, place, inputs) or run
    del cache.entries[_MOST_ENTRIES:]
    exits = _session.endings(trace, settings, {}, 0)
    cache.add(entry := Entry(trace.guards, trace.sources, run, exits))
    stats.bump("compile_seconds", time.perf_counter() - started)
    return entry, inputs


def _traced(given: tuple[Any, ...], history: History, dynamic: bool | None) -> Trace:
    """A rule may need sizes that are constant, and a short loop over objects a known length."""
    with contextlib.suppress(NotDifferentiable):
        return trace_call(_OUTERMOST, given, history, dynamic)
    return trace_call(_OUTERMOST, given, history, False)


def _compiled(trace: Trace, settings: Settings, place: Any, examples: list[Any]) -> Any:
    try:
        return settings.compile_graph(trace.graph, examples)
    except BackendCompilerFailed as error:
        if not config.suppress_errors:
            raise
        stats.bump("fallbacks")
        _messages.fault(place, error)
        return None
