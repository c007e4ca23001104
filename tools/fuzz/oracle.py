"""Runs a program plain and compiled, and says whether anything that a user could see differs."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import linecache
import re
import sysconfig
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import framefuse
from framefuse import FramefuseError
from fuzz import prelude
from fuzz.jitter import Jitter, Unstable, instrumented
from fuzz.limits import OutOfTime, time_limit

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
JITTERED_RUNS = 12
FAILURES = ("wrong", "error", "crashed", "hung")
OPTIONAL_CHECKS = ("warnings", "layout")

# All that was seen, by where: a float array or number, or anything else that compares exactly.
Observation = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    backend: str = "c"
    checks: tuple[str, ...] = ()
    plain_seconds: float = 2  # of processor time; a slower program is skipped
    around: Callable[[Any], Any] | None = None  # moves the plain and the compiled to CuPy

    def placed(self, function: Any) -> Any:
        return self.around(function) if self.around else function


@dataclass
class _Run:
    """stops: for each call that raised, the program's outermost line.

    doubt: why NumPy's own answer may not be well defined.
    """

    seen: Observation = field(default_factory=dict)
    stops: dict[str, int | None] = field(default_factory=dict)
    doubt: str = ""


@dataclass(frozen=True)
class Verdict:
    """kind: one of `FAILURES`, "ok", or "skipped" when the program has no well-defined answer.

    ran: "natively" (no break, no library call), "with library calls", or "in part".
    """

    kind: str
    detail: str = ""
    ran: str = ""

    @property
    def failed(self) -> bool:
        return self.kind in FAILURES

    @property
    def signature(self) -> str:
        """What stays the same while a program shrinks."""
        if self.kind == "wrong":
            return "wrong " + re.findall(r"\((\w+)\):", self.detail)[0]
        return f"{self.kind} {self.detail.partition(': ')[0]}"


def judge(source: str, setup: Setup, on_plain_done: Callable[[], None] = lambda: None) -> Verdict:
    try:
        with time_limit(setup.plain_seconds):
            plain = _observe(source, setup, lambda fn, **_: setup.placed(fn))
    except (OutOfTime, Exception) as error:
        return Verdict("skipped", repr(error))
    on_plain_done()
    framefuse.reset()

    def jit(fn: Any, **options: Any) -> Any:
        return setup.placed(framefuse.compile(fn, backend=setup.backend, **options))

    with framefuse.config.patch(suppress_errors=False, disk_cache=False):
        try:
            got = _observe(source, setup, jit).seen
        except Exception as error:
            return Verdict("error", _origin(error))
    stats = framefuse.stats()
    ran = "with library calls" if stats.library_calls else "natively"
    if stats.graph_breaks or stats.fallbacks or not stats.graphs:
        ran = "in part"
    if next(_differences(plain.seen, got, []), None) is None:
        return Verdict("ok", ran=ran)
    if plain.doubt:
        return Verdict("skipped", plain.doubt)
    try:
        with time_limit(2 * JITTERED_RUNS * setup.plain_seconds):
            if setup.around and (doubt := _doubt_about_cupy(source, setup, plain)):
                return Verdict("skipped", doubt)
            disturbed = instrumented(source)
            on_gpu = setup.backend == "triton"
            jitters = (Jitter(run, reorders_scans=on_gpu) for run in range(JITTERED_RUNS))
            others = [_observe(disturbed, setup, lambda fn, **_: fn, j.names()) for j in jitters]
    except (OutOfTime, Unstable) as error:
        return Verdict("skipped", repr(error))
    difference = next(_differences(plain.seen, got, [run.seen for run in others]), None)
    return Verdict("ok", ran=ran) if difference is None else Verdict("wrong", difference)


def _doubt_about_cupy(source: str, setup: Setup, on_cupy: _Run) -> str:
    """CuPy warns of no undefined cast, and compiled code may do what CuPy does not implement."""
    on_numpy = _observe(source, setup, lambda fn, **_: fn)
    if on_cupy.stops.items() - on_numpy.stops.items():
        return "CuPy raises where NumPy does not"
    return on_numpy.doubt


def _origin(error: BaseException) -> str:
    while error.__cause__ is not None and error.__cause__.__traceback__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frame for frame in frames if not frame.filename.startswith(_STANDARD_LIBRARY)][-1]
    place = "/".join(frame.filename.split("/")[-2:])
    return f"{type(error).__name__} in {place} {frame.name}: {str(error)[:300]}"


def _observe(
    source: str, setup: Setup, jit: Callable[..., Any], names: dict[str, Any] | None = None
) -> _Run:
    namespace = vars(prelude) | (names or {})
    linecache.cache["<fuzzed>"] = (len(source), None, source.splitlines(True), "<fuzzed>")
    exec(compile(source, "<fuzzed>", "exec"), namespace)
    parameters = inspect.signature(namespace["f"]).parameters
    function = jit(namespace["f"], dynamic=namespace.get("DYNAMIC"))
    run, kept = _Run(), []
    for call in [name for name in namespace if name.startswith("inputs_")]:
        with warnings.catch_warnings(action="ignore"):
            inputs = namespace[call]()
        args = [inputs[name] for name in parameters]
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            try:
                result = function(*args)
            except Exception as error:
                if _is_internal(error):
                    raise
                result = error
                frames = traceback.extract_tb(error.__traceback__)
                lines = (at.lineno for at in frames if at.filename == "<fuzzed>")
                run.stops[call] = next(lines, None)
        kinds = {str(w.message).partition(" encountered")[0] for w in caught}
        if any("invalid value encountered in cast" in str(w.message) for w in caught):
            run.doubt = "a float that no integer can hold was cast to one"
        if "warnings" in setup.checks:
            run.seen[f"{call} (warnings)"] = sorted(
                kinds & {"overflow", "divide by zero", "invalid value"}
            )
        run.seen[f"{call} (output)"] = printed.getvalue()
        kept.append((call, {"result": result, **inputs}))
    for call, objects in kept:  # only now, in case a later call has overwritten a result
        leaves = [leaf for name, item in objects.items() for leaf in _walk(f"{call} {name}", item)]
        run.seen.update(_facts(leaves, "layout" in setup.checks))
    return run


def _is_internal(error: Exception) -> bool:
    """Whether the compiler raised it, rather than the program."""
    modules = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    return "framefuse._session" in modules or isinstance(error, AssertionError | FramefuseError)


def _walk(at: str, item: Any) -> Iterator[tuple[str, Any]]:
    yield at, item
    if isinstance(item, prelude.Box):
        item = vars(item)
    if isinstance(item, deque):
        item = list(item)
    if isinstance(item, dict | list | tuple):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _walk(f"{at}[{key!r}]", part)


def _facts(leaves: list[tuple[str, Any]], layout: bool) -> Iterator[tuple[str, Any]]:
    for at, item in leaves:
        yield f"{at} (type)", _Shown(type(item).__name__, item)
        if isinstance(item, np.ndarray):
            yield f"{at} (dtype)", str(item.dtype)
            yield f"{at} (shape)", item.shape
            yield f"{at} (writeable)", item.flags.writeable
            if layout:
                yield f"{at} (layout)", (item.flags.c_contiguous, item.flags.f_contiguous)
        if isinstance(item, np.ndarray | np.generic | float | complex):
            value = np.asarray(item)
            yield f"{at} (value)", repr(value.tolist()) if value.dtype.hasobject else value
        elif isinstance(item, np.random.Generator):
            yield f"{at} (stream)", item.bit_generator.state
        elif isinstance(item, set):
            yield f"{at} (members)", sorted(item)
        elif isinstance(item, dict | list | tuple | deque):
            yield f"{at} (keys)", list(item) if isinstance(item, dict) else len(item)
        elif isinstance(item, int):
            yield f"{at} (value)", item if item.bit_length() < 999 else hash(item)
    arrays = [(at, item) for at, item in leaves if isinstance(item, np.ndarray)][:30]
    for (at, a), (other, b) in itertools.combinations(arrays, 2):
        yield f"{at} and {other} (aliasing)", "same" if a is b else np.shares_memory(a, b)


class _Shown(str):
    """A type's name, which also prints the message of an exception."""

    def __new__(cls, name: str, item: Any) -> _Shown:
        self = super().__new__(cls, name)
        self.note = f"({str(item)[:200]})" if isinstance(item, Exception) else ""
        return self

    def __repr__(self) -> str:
        return self + self.note


def _differences(want: Observation, got: Observation, others: list[Observation]) -> Iterator[str]:
    """Where `got` is further from `want` than the disturbed runs `others` explain."""
    for at, expected in want.items():
        found, variants = got.get(at), [other.get(at) for other in others]
        if at.endswith("(warnings)") and set(found) <= set(expected):
            continue  # work whose result is not used may be dropped, with its warning
        if not isinstance(expected, np.ndarray):
            if expected != found:
                if any(variant != expected for variant in variants):
                    return  # and nothing that follows from it can be judged
                yield f"{at}: {expected!r} expected, got {found!r}"
        elif not all(_same_form(expected, other) for other in (found, *variants)):
            continue
        elif (wrong := _outliers(expected, found, variants)).any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            yield f"{at}: {expected[index]!r} expected at {list(index)}, got {found[index]!r}"


def _same_form(array: np.ndarray, other: Any) -> bool:
    return isinstance(other, np.ndarray) and (array.dtype, array.shape) == (
        other.dtype,
        other.shape,
    )


def _outliers(want: np.ndarray, got: np.ndarray, variants: list[np.ndarray]) -> np.ndarray:
    if want.dtype.kind == "c":
        real = _outliers(want.real, got.real, [v.real for v in variants])
        return real | _outliers(want.imag, got.imag, [v.imag for v in variants])

    def moved(other: np.ndarray) -> np.ndarray:
        if want.dtype.kind != "f":
            return np.asarray(want != other)
        same = (want == other) & (np.signbit(want) == np.signbit(other))
        return np.asarray(~(same | (np.isnan(want) & np.isnan(other))))

    wrong = moved(got)
    with np.errstate(all="ignore"):
        for variant in variants if wrong.any() else ():
            spread = np.abs(variant.astype(float) - want) if want.dtype.kind == "f" else np.inf
            near = np.abs(got.astype(float) - want) <= 4 * spread
            wrong = wrong & ~(moved(variant) & (near | ~np.isfinite(spread)))
    return np.asarray(wrong)
