"""``framefuse.explain``. The report and its renderers load when it is first used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from framefuse._compile import wrap
from framefuse._modules import CompiledModule
from framefuse._settings import settings_for
from framefuse.runtime.directives import Compiled

if TYPE_CHECKING:
    from framefuse._explain.explanation import Explanation


def explain(fn: Callable[..., Any]) -> Callable[..., Explanation]:
    """``explain(fn)(*args)`` compiles `fn` afresh, calls it once, and reports what happened.

    The call is real: its effects happen. A function that is already compiled keeps its backend and
    options, but its graph breaks are reported rather than raised.
    """
    if not callable(fn):
        raise TypeError(f"explain expects a callable, not {type(fn).__name__}")
    owner = fn._compiled_call if isinstance(fn, CompiledModule) else getattr(fn, "__func__", fn)
    settings = owner._settings if isinstance(owner, Compiled) else settings_for()

    def run(*args: Any, **kwargs: Any) -> Explanation:
        from framefuse._explain.explanation import Explanation
        from framefuse._explain.record import Record
        from framefuse.runtime.cache import reset_caches

        record = Record()
        # Settings compare by identity, so a copy finds nothing in the caches.
        fresh = attrs.evolve(settings, fullgraph=False)
        try:
            with record.gathering():
                result = wrap(fn, fresh)(*args, **kwargs)
        finally:
            reset_caches(fresh)
        return Explanation(record, result)

    return run
