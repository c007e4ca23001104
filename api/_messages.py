"""What the user is told of a break, a recompile, a fallback or a fault.

Each message has one form, of at most 15 lines: the place and its source, the cause, the cost and
the remedy.
"""

from __future__ import annotations

import itertools
import linecache
import re
from collections.abc import Iterator, Sequence
from types import CodeType

import attrs

from framefuse.graph.ir import Location
from framefuse.runtime.config import config
from framefuse.runtime.errors import BackendCompilerFailed, warn_once
from framefuse.runtime.guards import Guard
from framefuse.runtime.hook import is_users_file
from framefuse.tracer.exits import Departure, FrameLayout

_MOST_CALLERS, _MOST_CAUSE_LINES, _LONGEST_LINE = 4, 6, 400
_MOST_DECORATOR_LINES = 20

_AN_INT_CHANGED = re.compile(r" was -?\d+, is now -?\d+$")

# The first whose words are in the reason for a recompile gives the remedy.
_RECOMPILE_REMEDIES = {
    ".dtype was": "convert the arrays to one dtype before the call",
    ".shape was": "if sizes vary, dynamic=True or mark_dynamic compiles for all of them at once",
    ".strides was": "pass arrays of one layout, as np.ascontiguousarray gives",
    "type(": "pass values of one type",
    "": "keep that the same from call to call, or decide on it outside the compiled function",
}


@attrs.frozen
class Note:
    """A message, and the line that it is about."""

    text: str
    location: Location | None
    _lines: frozenset[int] = attrs.field(default=frozenset(), repr=False)  # see `covering`

    def __str__(self) -> str:
        return self.text


@attrs.frozen
class GuardList:
    place: Location
    guards: Sequence[Guard]

    def __str__(self) -> str:
        return "\n    ".join([f"{self.place}: guards", *map(str, self.guards)])


def covering(note: Note, code: CodeType) -> Note:
    """The same, about every line of a function."""
    first = definition_of(code).line
    return attrs.evolve(note, lines=frozenset(n for *_, n in code.co_lines() if n and n >= first))


def definition_of(code: CodeType) -> Location:
    """The ``def`` line of a function, which its decorators precede."""
    first = code.co_firstlineno
    lines = range(first, first + _MOST_DECORATOR_LINES)
    found = (n for n in lines if f"def {code.co_name}" in linecache.getline(code.co_filename, n))
    return Location(code.co_filename, next(found, first), code.co_qualname)


def position_of(frames: Sequence[FrameLayout]) -> Location:
    """Where the innermost of the user's frames stands."""
    frame = next((frame for frame in reversed(frames) if not frame.is_ours), frames[-1])
    code = frame.program.code
    return Location(code.co_filename, frame.program.steps[frame.index].line, code.co_qualname)


def users_line(place: Location) -> Location:
    """Where `place` is in a library that was inlined, the user's call of that, if there is one."""
    return next((at for at in (place, *_callers(place)) if is_users_file(at.filename)), place)


def graph_break(departure: Departure, *, is_forbidden: bool = False) -> Note:
    cause = departure.cause
    assert cause is not None
    cost = "the interpreter runs this step, and nothing is fused across it"
    for frame in departure.frames:
        if not frame.is_ours and (loops := frame.program.flow.loops_around(frame.index)):
            line = frame.program.steps[loops[0].head].line
            cost = f"the loop at line {line} leaves native code whenever it gets here"
    remedy = cause.remedy or "move this step out of the compiled code, or out of its hot part"
    if is_forbidden:
        remedy += "; or drop fullgraph=True, and bear that cost"
    return _note(cause.location, "graph break", cause.why, cost, remedy)


def recompile(place: Location, reasons: Sequence[str], versions: int) -> Note:
    cost = f"version {versions + 1} is compiled, of at most {config.recompile_limit}"
    remedy = _recompile_remedy(reasons[0])
    if versions == 1 and _AN_INT_CHANGED.search(reasons[0]):
        remedy = "none yet: an int that has changed becomes a variable where it can"
    return _note(place, "recompiling", ";\n".join(reasons), cost, remedy)


def too_many_versions(place: Location, reasons: Sequence[str], versions: int) -> Note:
    cause = f"it has been compiled {versions} times, and now {reasons[0]}"
    cost = "calls that fit none of those versions run in the interpreter"
    remedy = f"{_recompile_remedy(reasons[0])}; or raise config.recompile_limit"
    return _note(place, "not compiled again", cause, cost, remedy)


def too_large(place: Location, cause: str) -> Note:
    remedy = "compile the functions that it calls instead, those that do the array work"
    return _uncompiled(place, cause, remedy)


def left_plain(place: Location, reason: str) -> Note:
    """One line, since nothing is lost."""
    return Note(f"{place}: left to the interpreter, as {reason}", place)


def fault(place: Location, error: Exception) -> Note:
    """Also warns, once for each cause."""
    cause = f"framefuse failed with {type(error).__name__}: {error}"
    remedy = "report it, with the details that FRAMEFUSE_VERBOSE=1 adds"
    if isinstance(error, BackendCompilerFailed):
        cause, remedy = error.args[0].removesuffix(f"; {error.remedy}"), error.remedy or remedy
    note = _uncompiled(place, cause, remedy)
    warn_once(note.text + (_traceback(error) if config.verbose else ""), cause.partition("\n")[0])
    return note


def _traceback(error: Exception) -> str:
    import traceback

    return "".join(["\n", *traceback.format_exception(error)])


def _uncompiled(place: Location, cause: str, remedy: str) -> Note:
    cost = "it runs in the interpreter, with the same results"
    return _note(place, "not compiled", cause, cost, remedy)


def _recompile_remedy(reason: str) -> str:
    return next(remedy for words, remedy in _RECOMPILE_REMEDIES.items() if words in reason)


def _note(place: Location | None, event: str, cause: str, cost: str, remedy: str) -> Note:
    innermost, place = place, place and users_line(place)
    lines = [event if place is None else f"{place}: {event}"]
    if place is not None and (source := linecache.getline(place.filename, place.line).strip()):
        lines.append(f"    {source}")
    lines += [f"  inside {innermost}"] * (innermost is not place)
    lines += [f"  called from {c}" for c in itertools.islice(_callers(place), _MOST_CALLERS)]
    first, *rest = cause.splitlines()[:_MOST_CAUSE_LINES] or [""]
    lines += [f"  Cause:  {first}", *(f"          {line}" for line in rest)]
    lines += [f"  Cost:   {cost}", f"  Remedy: {remedy}"]
    return Note("\n".join(map(_clipped, lines)), place)


def _callers(place: Location | None) -> Iterator[Location]:
    while place is not None and (place := place.caller) is not None:
        yield place


def _clipped(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
