"""Runs one case as plain Python and then compiled, and says whether it holds."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from casekit import Case
from compare import Comparison, Mismatch, describe

Verdict = tuple[str, str]
MAX_NODES = 20_000  # no case needs a graph this large unless a loop was unrolled


@dataclass(frozen=True)
class Trial:
    """How to compile a case. With `breaks`, graph breaks are allowed and only results count."""

    compiler: str = "framefuse"
    backend: str | None = None
    breaks: bool = False


def compiler(name: str, backend: str | None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `compile` function of a compiler, and the backend that graphs go to."""
    if name == "torch":
        import torch._dynamo

        return torch.compile, torch._dynamo.lookup_backend(backend or "inductor")
    import framefuse

    framefuse.config.suppress_errors = False
    return framefuse.compile, framefuse.get_backend(backend or "auto")


def observe(case: Case, jit: Callable[..., Any]) -> dict[str, Any]:
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = case.scenario(jit)
    return {"result": result, "stdout": printed.getvalue()}


def judge(case: Case, trial: Trial) -> Verdict:
    try:
        want = observe(case, lambda fn, **_: fn)
    except Exception as error:
        return "BAD-CASE", describe(error)
    graphs = nodes = 0

    def counting(graph: Any, example_inputs: Any, **options: Any) -> Any:
        nonlocal graphs, nodes
        graphs += 1
        nodes = max(nodes, len(getattr(graph, "graph", graph).nodes))
        return backend(graph, example_inputs, **options)

    def jit(fn: Any, **options: Any) -> Any:
        if trial.compiler == "none":
            return fn
        return compile_(fn, backend=counting, fullgraph=case.whole and not trial.breaks, **options)

    if trial.compiler != "none":
        compile_, backend = compiler(trial.compiler, trial.backend)
    try:
        got = observe(case, jit)
    except Exception as error:
        return "ERROR", describe(error)
    try:
        for key in want:
            Comparison(case.exact, case.rtol).check(want[key], got[key], key)
    except Mismatch as error:
        return "WRONG", str(error)
    if trial.compiler != "none" and not trial.breaks:
        if graphs < case.min_graphs:
            return "UNCOMPILED", f"{graphs} graphs, at least {case.min_graphs} expected"
        if nodes > MAX_NODES:
            return "UNROLLED", f"a graph of {nodes} nodes"
        if case.max_graphs is not None and graphs > case.max_graphs:
            return "RECOMPILED", f"{graphs} graphs, at most {case.max_graphs} expected"
    return "ok", ""
