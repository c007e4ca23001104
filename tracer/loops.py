"""Decides whether a loop is rolled or unrolled, and rolls it.

To roll a loop, its body is traced from a state in which everything that a pass changes is a
parameter. Each attempt that shows more changing widens that state, until it settles.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from framefuse.graph import ops, sizes
from framefuse.graph.ir import Label, Node, Region, Value
from framefuse.graph.sizes import Apply, Expr, Size, Symbol
from framefuse.graph.types import INT, ArrayType, ScalarType, scalar_type_of
from framefuse.tracer import landings
from framefuse.tracer.code.flow import Loop
from framefuse.tracer.context import Context
from framefuse.tracer.merge import Merger, Mismatch
from framefuse.tracer.models import iteration
from framefuse.tracer.recipes import check_iterator
from framefuse.tracer.regions import next_serial
from framefuse.tracer.signals import Fork, GraphBreak, LeaveToRaise, OverBudget, Restart
from framefuse.tracer.state import Path
from framefuse.tracer.variables import Choice, Const, Data, Field, Unread, Variable

# Unrolling keeps the loop variable a constant and lists at known lengths, so it comes first for a
# loop that is short and small. Other loops are unrolled only if they cannot be rolled.
SHORT_TRIPS, SHORT_NODES = 16, 64
SHORT_TRIPS_FOR_LISTS, SHORT_NODES_FOR_LISTS = 64, 512
MOST_TRIPS = 1024
# Past these a loop is left to the interpreter. Where a break is an error, the first is lifted and
# the others are five times as large.
MOST_UNROLLED_NODES, MOST_STEPS_RETRACED, MOST_FORKS = 2000, 30_000, 1000
GROWING_LISTS = "growing lists"  # a culprit: under a gradient, loops that fill lists are unrolled
CONSTANT_COUNTERS = "constant counters"  # a culprit: unrolling a loop for its keys or indices
_DEEPEST = 15  # replay is Python source, in which blocks nest 20 deep at most
_MOST_PEELS = 2
_MOST_UNSETTLED_PASSES = 8  # with paths that will not merge, or of a `while` on data
_MOST_ATTEMPTS = 8


class Pass(NamedTuple):
    """The paths of one pass that go round again, and those that have left the loop."""

    again: list[Path]
    out: list[Path]


class Runner(Protocol):
    def run_pass(self, path: Path, loop: Loop) -> Pass: ...
    def merged(self, paths: Sequence[Path]) -> list[Path]: ...
    def leave_finished_loops(self, path: Path) -> Path: ...
    def abandon(self, path: Path, reason: GraphBreak) -> None: ...


class _CannotRoll(Exception):
    """peel: it may be possible after one pass, when types and containers have settled."""

    def __init__(self, why: str, remedy: str = "", *, peel: bool = False) -> None:
        self.why, self.remedy, self.peel = why, remedy, peel


@attrs.frozen
class _Mark:
    """A point that tracing can go back to."""

    path: Path
    region: Region
    length: int
    breaks: int
    nodes: int
    steps: int
    retraced: int


class Loops:
    def __init__(self, cx: Context, runner: Runner) -> None:
        self._cx, self._runner = cx, runner
        self.finished: set[Node] = set()
        self._rolled = self._retraced = self._forks_before = 0
        self._outermost: Hashable = None
        self._most_nodes = math.inf if cx.is_patient else MOST_UNROLLED_NODES
        # Kept across the attempts of an enclosing loop, so that nesting does not multiply work.
        self._too_big: set[Hashable] = set()
        self._carried: dict[Hashable, dict[str, Variable]] = {}

    def run(self, path: Path, loop: Loop, peeled: int = 0) -> list[Path]:
        """Trace a loop from its head. Returns the paths that leave it."""
        path = self._runner.leave_finished_loops(path)
        if (why := self._cx.opaque.get(path.site())) is not None:
            self._runner.abandon(path, GraphBreak(why, "move its body into a function"))
            return []
        if self._outermost is not None:
            return self._run(path, loop, peeled)
        self._outermost, self._retraced, self._forks_before = path.site(), 0, self._cx.forks
        out = self._run(path, loop, peeled)
        self._outermost = None
        return out

    def _run(self, path: Path, loop: Loop, peeled: int) -> list[Path]:
        cx = self._cx
        cx.begin_step(path)
        iterator = path.frame.stack[-1] if loop.item is not None else None
        trips = _trip_count(cx, iterator)
        is_counted = trips is not None
        if iterator is not None and iteration.is_over_objects(cx, iterator):
            return self._over_objects(path, loop, iterator)
        cx.has_counted_loops = True
        known = trips.value if isinstance(trips, Const) else None
        mark, site = self._mark(path), path.site()
        if not peeled and site not in self._too_big:
            if not is_counted or (known is not None and known <= SHORT_TRIPS):
                limits = (SHORT_TRIPS, SHORT_NODES)
                if not is_counted and iterator is not None:
                    limits = (SHORT_TRIPS_FOR_LISTS, SHORT_NODES_FOR_LISTS)
                if (out := self._unroll(path, loop, *limits, trips=known)) is not None:
                    return out
                self._too_big.add(site)
        if known is not None and known < 2:
            return self._unroll(self._rewind(mark), loop, known + 1, math.inf, anyhow=True) or []
        try:
            return self._roll(mark, loop, trips, peeled)
        except Restart as restart:
            if not restart.needs_constant:
                raise
            return self._unroll_instead(mark, loop, trips, _CannotRoll(restart.why))
        except _CannotRoll as failure:
            if failure.peel and peeled < _MOST_PEELS:
                done = self._runner.run_pass(self._rewind(mark), loop)
                rest = (self.run(p, loop, peeled + 1) for p in self._runner.merged(done.again))
                return done.out + [path for out in rest for path in out]
            if failure.peel and peeled == _MOST_PEELS:
                if (out := self._roll_in_stages(mark, loop, trips)) is not None:
                    return out
            return self._unroll_instead(mark, loop, trips, failure)

    def _over_objects(self, path: Path, loop: Loop, iterator: Any) -> list[Path]:
        """Unrolled, unless it is long and its objects are alike enough to be read at run time."""
        cx, mark = self._cx, self._mark(path)
        count = _items_left(cx, iterator)
        if count > SHORT_TRIPS:
            out = self._unroll(path, loop, math.inf, SHORT_NODES_FOR_LISTS, count, anyhow=True)
            if out is not None:
                return out
            path = self._rewind(mark)
            if iteration.open_sequences(cx, iterator) and cx.may_try("rolling a loop over a list"):
                return self._run(path, loop, 0)
            path = self._rewind(mark)
        most_nodes = self._most_nodes if count > SHORT_TRIPS_FOR_LISTS else math.inf
        if (out := self._unroll(path, loop, math.inf, most_nodes, count, anyhow=True)) is None:
            why = f"a loop over {count:,} objects cannot be unrolled"
            self._runner.abandon(self._rewind(mark), GraphBreak(why, "keep their fields in arrays"))
        return out or []

    def _unroll_instead(
        self, mark: _Mark, loop: Loop, trips: Variable | None, failure: _CannotRoll
    ) -> list[Path]:
        count = None if trips is None else sizes.hint(self._cx.size_of(trips))
        if trips is None or (count is not None and count <= MOST_TRIPS) or not failure.why:
            path = self._rewind(mark)
            if count is not None and failure.why:
                self._cx.builder.specialise(self._cx.size_of(trips))  # type: ignore[arg-type]
            limit = SHORT_TRIPS_FOR_LISTS if loop.item is None else MOST_TRIPS
            most_nodes = self._most_nodes if (count or limit) > SHORT_TRIPS_FOR_LISTS else math.inf
            out = self._unroll(path, loop, limit + 1, most_nodes, trips=count, anyhow=True)
            if out is not None:
                return out
        why = f"the loop cannot be compiled, since {failure.why or 'it breaks on every pass'}"
        self._runner.abandon(
            self._rewind(mark), GraphBreak(why, failure.remedy, needs_constant=True)
        )
        return []

    def _mark(self, path: Path) -> _Mark:
        cx, region = self._cx, path.place.region
        counts = len(cx.breaks), cx.nodes, cx.steps, self._retraced
        return _Mark(path.copy(), region, len(region.nodes), *counts)

    def _check_effort(self) -> None:
        patience = 5 if self._cx.is_patient else 1
        forks = self._cx.forks - self._forks_before
        if self._retraced > patience * MOST_STEPS_RETRACED or forks > patience * MOST_FORKS:
            raise Restart(self._outermost, "the loop takes too long to trace")

    def _rewind(self, mark: _Mark) -> Path:
        self._retraced = mark.retraced + self._cx.steps - mark.steps
        self._check_effort()
        path = mark.path.copy()
        path.place = self._cx.regions.cut(mark.region, mark.length)
        del self._cx.breaks[mark.breaks :]
        self._cx.nodes = mark.nodes
        self._cx.begin_step(path)
        return path

    def _unroll(
        self,
        path: Path,
        loop: Loop,
        most_passes: float,
        most_nodes: float,
        trips: int | None = None,
        *,
        anyhow: bool = False,
    ) -> list[Path] | None:
        """None if it goes past the limits or, unless `anyhow`, looks better rolled."""
        cx, rolled, nodes = self._cx, self._rolled, self._cx.nodes
        paths, out, passes, unsettled = [path], [], 0, 0
        knew_items = self._knows_items(path, loop)
        while paths:
            done = [self._runner.run_pass(path, loop) for path in paths]
            paths = self._runner.merged([path for each in done for path in each.again])
            leaving = [path for each in done for path in each.out]
            out += leaving
            for opened in [p for p in paths if knew_items and not self._knows_items(p, loop)]:
                paths.remove(opened)  # the pass has changed its list at a place from the data
                out += self.run(opened, loop, peeled=1)
            passes += 1
            self._check_effort()
            grown = (cx.nodes - nodes) * max((trips or 0) / passes, 1)
            unsettled += len(paths) > 2 or bool(leaving and loop.item is None)
            if paths and (passes > most_passes or grown > most_nodes):
                return None
            if paths and unsettled > _MOST_UNSETTLED_PASSES:
                return None
            depends_on_data = len(paths) > 1 or (leaving and trips is None)
            if paths and not anyhow and (depends_on_data or self._rolled > rolled):
                return None
        return out

    def _knows_items(self, path: Path, loop: Loop) -> bool:
        self._cx.begin_step(path)
        return loop.item is not None and iteration.is_over_objects(self._cx, path.frame.stack[-1])

    def _roll_in_stages(self, mark: _Mark, loop: Loop, trips: Variable | None) -> list[Path] | None:
        """Passes that change its state for good, as from `best = None`, start a second loop."""
        is_short = isinstance(trips, Const) and trips.value <= SHORT_TRIPS_FOR_LISTS
        if is_short or mark.path.is_differentiated():
            return None
        moved: list[Path] = []
        try:
            out = self._roll(mark, loop, trips, _MOST_PEELS, moved)
        except _CannotRoll:
            return None
        out = [path for path in out if path not in moved]
        for path in self._runner.merged(moved):
            out += self.run(path, loop, _MOST_PEELS + 1)
        return out if len(self._cx.breaks) == mark.breaks else None

    def _roll(
        self,
        mark: _Mark,
        loop: Loop,
        trips: Variable | None,
        peeled: int,
        moved: list[Path] | None = None,
    ) -> list[Path]:
        """moved: if given, it gets the passes that end in another state, which leave the loop."""
        entry = self._rewind(mark)
        head, given = self._merge([entry, self._guess(entry, loop)]), 0
        for _ in range(_MOST_ATTEMPTS):
            rolled = self._rolled
            initial = [incoming[given] for incoming in head.params.values()]
            node, done = self._trace_body(entry, head, initial, loop, trips)
            if moved is not None:
                moved[:] = [path for path in done.again if self._has_moved_on(head.path, path)]
                done = Pass([path for path in done.again if path not in moved], done.out + moved)
            for path in done.again if trips is not None else ():
                self._cx.begin_step(path)
                for cursor in iteration.cursors(self._cx, path.frame.stack[-1]):  # type: ignore[arg-type]
                    path.heap[cursor] = head.path.heap[cursor]
            self._check_breaks(mark, done, trips)
            try:
                after = self._merge_passes(head.path, entry, done.again)
            except Mismatch as mismatch:
                mark = self._make_real(mark, mismatch, loop, trips)
                if isinstance(mark, list):
                    return mark
                entry = self._rewind(mark)
                head, given = self._merge([entry, self._guess(entry, loop)]), 0
                continue
            if _has_settled(head, after):
                return self._commit(node, entry, head, after, done, loop, trips)
            if after.changes_type and not peeled and self._rolled == rolled:
                raise _CannotRoll("the types of its variables change", peel=True)
            head, given, entry = after, 1, self._rewind(mark)
        raise _CannotRoll("its variables do not settle on types")

    def _has_moved_on(self, head: Path, path: Path) -> bool:
        try:
            Merger(self._cx, [head, path], math.inf)
        except Mismatch as mismatch:
            return not mismatch.to_make_real
        return False

    def _merge_passes(self, head: Path, entry: Path, again: Sequence[Path]) -> Merger:
        """A new object that takes the place of a real one is built at the end of its pass."""
        cx = self._cx
        while True:
            try:
                return Merger(cx, [head, entry, *again], math.inf)
            except Mismatch as mismatch:
                placed = zip([head, entry, *again], mismatch.to_make_real, strict=False)
                unreal = [(path, made) for path, made in placed if not path.field(made, Field.REAL)]
                is_early = any(path is head or path is entry for path, _ in unreal)
                if is_early or not unreal or head.is_differentiated():
                    raise
            for path, made in unreal:
                cx.begin_step(path)
                cx.make_real([made])

    def _merge(self, paths: Sequence[Path]) -> Merger:
        try:
            return Merger(self._cx, paths, math.inf)
        except Mismatch as mismatch:
            raise _CannotRoll(str(mismatch)) from None

    def _guess(self, entry: Path, loop: Loop) -> Path:
        """The state after a pass, supposing that it changes the numbers that it assigns to."""
        guess = entry.copy()
        frame, before = guess.frame, self._carried.get(entry.site(), {})
        for name in loop.stored:
            if not frame.program.is_live(name, loop.head):
                frame.variables.pop(name, None)
                continue
            held, learnt = frame.variables.get(name), before.get(name)
            if isinstance(held, Unread) and self._cx.class_of(held) in (int, float, bool):
                held = self._cx.inputs.read(held.source)
            kind = scalar_type_of(held.value) if isinstance(held, Const) else None
            kind = held.value.type if isinstance(held, Data) else kind
            if isinstance(learnt, Choice | Data) and _holds_scalars(learnt):
                frame.variables[name] = learnt
            elif isinstance(kind, ScalarType) or (isinstance(kind, ArrayType) and learnt):
                frame.variables[name] = Data(Value(kind, Symbol(lower=0) if kind == INT else None))
        return guess

    def _trace_body(
        self, entry: Path, head: Merger, initial: list[Any], loop: Loop, trips: Variable | None
    ) -> tuple[Node, Pass]:
        cx = self._cx
        if (
            sum(node.op is ops.LOOP for node in cx.regions.enclosing(entry.place.region))
            >= _DEEPEST
        ):
            raise OverBudget(f"its loops nest more than {_DEEPEST} deep")
        born = min([next_serial(), *(s.order[0] for s in _new_symbols(head))]) - 1
        last = None if trips is None else _if_positive(cx.size_of(trips)) - 1
        counter = Value(INT, Symbol(lower=0, upper=last))
        if last is not None and (sizes.hint(last + 1) or math.inf) <= SHORT_TRIPS_FOR_LISTS:
            if CONSTANT_COUNTERS not in cx.opaque:
                cx.short_counters.add(counter.size)
        count = None if trips is None else trips.value  # type: ignore[attr-defined]
        body = Region((counter, *head.params))
        node = Node(ops.LOOP, (count, *initial), region=body, label=Label())
        node.location = entry.location()
        path = head.path.copy()
        path.place = cx.regions.open(entry.place, node, born)
        if trips is None:
            return node, self._runner.run_pass(path, loop)
        cx.begin_step(path)
        iterator: Any = path.frame.stack[-1]
        try:
            path.frame.stack.append(iteration.peek(cx, iterator, Data(counter)))
        except (GraphBreak, LeaveToRaise):  # as for an empty array; a step can deal with it
            raise _CannotRoll("") from None
        path.frame.index = loop.item + 1  # type: ignore[operator]
        iteration.skip(cx, iterator, cx.count(operator.add, Data(counter), iteration.ONE))
        positions = {c: path.field(c, Field.POSITION) for c in iteration.cursors(cx, iterator)}
        done = self._runner.run_pass(path, loop)
        for again in done.again:
            for cursor, position in positions.items():
                if again.field(cursor, Field.POSITION) is not position or again.field(
                    cursor, Field.REAL
                ):
                    raise _CannotRoll("its body uses its iterator")
                check_iterator(again.heap[cursor])
        return node, done

    def _check_breaks(self, mark: _Mark, done: Pass, trips: Variable | None) -> None:
        breaks = self._cx.breaks[mark.breaks :]
        count = None if trips is None else sizes.hint(self._cx.size_of(trips))
        can_unroll = trips is None or (count is not None and count <= MOST_TRIPS)
        for cause in breaks:
            if cause.needs_constant and (can_unroll or not done.again):
                raise _CannotRoll(cause.why, cause.remedy)
        if not done.again:
            raise _CannotRoll("")

    def _make_real(
        self, mark: _Mark, mismatch: Mismatch, loop: Loop, trips: Variable | None
    ) -> Any:
        """Build before the loop an object that grows or escapes in it; or unroll a short loop."""
        cx, target = self._cx, next(iter(mismatch.to_make_real), None)
        path = self._rewind(mark)
        if target is None or target not in path.heap or cx.is_real(target):
            raise _CannotRoll(str(mismatch), peel=True)
        if isinstance(trips, Const) and trips.value <= SHORT_TRIPS_FOR_LISTS:
            limits = (SHORT_TRIPS_FOR_LISTS, SHORT_NODES_FOR_LISTS)
            if (out := self._unroll(path, loop, *limits, trips=trips.value)) is not None:
                return out
            path = self._rewind(mark)
        can_unroll = isinstance(trips, Const) and trips.value <= MOST_TRIPS
        if can_unroll and GROWING_LISTS in cx.opaque and path.is_differentiated():
            raise _CannotRoll(cx.opaque[GROWING_LISTS])
        cx.make_real([target])
        return self._mark(path)

    def _commit(
        self,
        node: Node,
        entry: Path,
        head: Merger,
        after: Merger,
        done: Pass,
        loop: Loop,
        trips: Variable | None,
    ) -> list[Path]:
        cx = self._cx
        results = {incoming[0]: result for result, incoming in after.params.items()}
        for number, path in enumerate(done.again, 2):
            passed = tuple(after.params[results[param]][number] for param in head.params)
            path.place.region.nodes.append(Node(ops.JUMP, passed, label=node.label))
        self.finished.add(node)
        self._rolled += 1
        self._carried[entry.site()] = {
            name: held
            for name, held in head.path.frame.variables.items()
            if isinstance(held, Choice) or (isinstance(held, Data) and held.value in head.params)
        }
        if trips is None:
            for path in done.out:
                path.is_stranded = True
            landings.protect(cx, node, head.path, entry, done.out)
            return done.out
        node.results = tuple(results[param] for param in head.params)
        path = after.path
        path.place = entry.place
        cx.begin_step(path)
        iteration.skip(cx, path.frame.stack.pop(), trips)  # type: ignore[arg-type]
        path.frame.index = path.frame.program.steps[loop.item].argument[0]  # type: ignore[index]
        landings.protect(cx, node, head.path, entry, [*done.out, path])
        return [*done.out, path]


def _trip_count(cx: Context, iterator: Any) -> Variable | None:
    try:
        is_countable = iterator is not None and iteration.is_countable(cx, iterator)
        return iteration.remaining(cx, iterator) if is_countable else None
    except (Fork, GraphBreak, LeaveToRaise):  # each pass will meet the same, as an ordinary step
        cx.path.answers = ()
        return None


def _items_left(cx: Context, iterator: Any) -> int:
    """For a cursor over objects; 0 where that is not known."""
    try:
        return sizes.hint(cx.size_of(iteration.remaining(cx, iterator))) or 0
    except (Fork, GraphBreak, LeaveToRaise):
        cx.path.answers = ()
        return 0


def _holds_scalars(variable: Variable) -> bool:
    if isinstance(variable, Choice):
        return all(map(_holds_scalars, variable.members.values()))
    return not isinstance(variable, Data) or isinstance(variable.value.type, ScalarType)


def _new_symbols(merger: Merger) -> list[Symbol]:
    counts = [param.size for param in merger.params if isinstance(param.size, Symbol)]
    return [symbol for symbol in (*counts, *merger.extents.values()) if symbol.hint is None]


def _has_settled(head: Merger, after: Merger) -> bool:
    """Whether the parameters and symbols that a pass changes are exactly those of the head."""
    carried = [incoming[0] for incoming in after.params.values()]
    if after.is_wider or not all(isinstance(value, Value) for value in carried):
        return False
    extents = [column[0] for column in after.extents]
    same_values = len(carried) == len(head.params) and set(carried) == set(head.params)
    return (
        same_values and len(extents) == len(head.extents) and {*extents} == {*head.extents.values()}
    )


def _if_positive(trips: Size) -> Size:
    """A trip count without its `max(0, ...)`, which makes no difference inside the loop."""
    if isinstance(trips, Expr) and trips.constant <= 0:
        atom = trips - trips.constant
        if isinstance(atom, Apply) and atom.function == "max" and 0 in (atom.left, atom.right):
            return atom.left + atom.right + trips.constant
    return trips
