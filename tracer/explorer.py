"""Runs every path to its end, in an order that lets paths merge where they meet."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs

from framefuse.graph import ops
from framefuse.graph.ir import Node, Value
from framefuse.graph.types import INT
from framefuse.tracer import exits, interpreter
from framefuse.tracer.code.flow import Loop
from framefuse.tracer.context import Context
from framefuse.tracer.loops import CONSTANT_COUNTERS, Loops, Pass
from framefuse.tracer.merge import Merger, Mismatch
from framefuse.tracer.regions import Span
from framefuse.tracer.signals import GraphBreak, OverBudget, Restart
from framefuse.tracer.state import Path

MAX_PATHS_APART = 12  # paths at one step that cannot merge; the rest leave the graph there
_MOST_IN_ONE_STEP = 256  # paths; each operand of two possible types doubles them


@attrs.frozen
class _Scope:
    """A loop of the frame that is `depth` deep."""

    loop: Loop
    depth: int


class Explorer:
    def __init__(self, cx: Context) -> None:
        self._cx = cx
        self._loops = Loops(cx, self)

    def explore(self, path: Path) -> None:
        """A path that starts inside loops first finishes its pass of each."""
        paths = [path]
        enclosing = [
            _Scope(loop, depth)
            for depth, frame in reversed(list(enumerate(path.frames, 1)))
            for loop in frame.program.flow.loops_around(frame.index)
        ]
        for scope in enclosing:
            done = self._run(paths, scope)
            paths = self.merged(done.again) + done.out
        self._run(paths, None)

    def run_pass(self, path: Path, loop: Loop) -> Pass:
        """From the head of a loop in the innermost frame, or from just past it."""
        scope = _Scope(loop, len(path.frames))
        if path.frame.index != loop.head:
            return self._run([path], scope)
        following = interpreter.step(self._cx, path)
        return self._run([path] if following is None else following, scope)

    def _run(self, paths: Sequence[Path], scope: _Scope | None) -> Pass:
        done = Pass([], [])
        pending: list[Path] = []
        arrived = list(paths)
        while True:
            for path in arrived:
                ending = None if scope is None else _ending(path, scope, done)
                (pending if ending is None else ending).append(path)
            if not pending:
                return done
            path = self._take_first(pending)
            arrived = self._advance(
                path, scope, done, min(map(Path.position, pending), default=None)
            )

    def _take_first(self, pending: list[Path]) -> Path:
        if sum(bool(path.answers) for path in pending) > _MOST_IN_ONE_STEP:
            raise OverBudget("the operands of one call have too many possible types")
        if len(pending) > 1:
            pending.sort(key=lambda path: (path.position(), not path.answers))
            position = pending[0].position()
            meeting = [path for path in pending if path.position() == position]
            if (
                len(meeting) > 1
                and not pending[0].answers
                and pending[0].frame.step.offset is not None
            ):
                pending[: len(meeting)] = self.merged(meeting)
        return pending.pop(0)

    def _advance(
        self, path: Path, scope: _Scope | None, done: Pass, limit: tuple[int, ...] | None
    ) -> list[Path]:
        """Run a path until it forks, ends, leaves the scope or catches up with another."""
        cx = self._cx
        while True:
            frame = path.frames[-1]
            loop = None if path.answers else frame.program.flow.loops.get(frame.index)
            if loop is not None:
                return self._loops.run(path, loop)
            if path.is_stranded and not path.answers and frame.step.name in ("apply", "call"):
                path = self.leave_finished_loops(path)
            following = interpreter.step(cx, path)
            if following is not None:
                return following
            if scope is not None and _ending(path, scope, done) is not None:
                return [path]
            if (
                limit is not None
                and path.frame.step.offset is not None
                and path.position() >= limit
            ):
                return [path]

    def merged(self, paths: Sequence[Path]) -> list[Path]:
        """As few paths as will stand for these, which are all at one step."""
        if len(paths) < 2:
            return list(paths)
        with contextlib.suppress(Mismatch):
            return [self._join(paths)]
        apart: list[Path] = []
        for path in paths:
            for index, other in enumerate(apart if len(paths) > 2 else ()):
                with contextlib.suppress(Mismatch):
                    apart[index] = self._join([other, path])
                    break
            else:
                apart.append(path)
        if len(apart) > MAX_PATHS_APART and self._cx.short_counters:
            raise Restart(CONSTANT_COUNTERS, "too many branches end in different states")
        for path in apart[MAX_PATHS_APART:]:
            self.abandon(path, GraphBreak("too many branches on data end in different states"))
        return apart[:MAX_PATHS_APART]

    def abandon(self, path: Path, reason: GraphBreak) -> None:
        """Leave the rest of the innermost frame to the interpreter."""
        self._cx.begin_step(path)
        path.place.region.nodes.append(exits.break_node(self._cx, reason, resumes=False))

    def _join(self, paths: Sequence[Path]) -> Path:
        return self._jump_out(paths, self._cx.regions.span_around([p.place for p in paths]), ())

    def _jump_out(self, paths: Sequence[Path], span: Span, inner: Any) -> Path:
        cx = self._cx
        merger = Merger(cx, paths, span.born, inner)
        block, merger.path.place = cx.regions.wrap(span)
        block.results = tuple(merger.params)
        for number, path in enumerate(paths):
            passed = tuple(incoming[number] for incoming in merger.params.values())
            path.place.region.nodes.append(Node(ops.JUMP, passed, label=block.label))
        for param, incoming in merger.params.items():
            if param.type == INT:
                self._note_options(param, incoming)
        merger.path.is_stranded = any(path.is_stranded for path in paths)
        return merger.path

    def _note_options(self, param: Value, incoming: Sequence[Any]) -> None:
        known = self._cx.options
        options = [known.get(i) if isinstance(i, Value) else {i} for i in incoming if i is not None]
        if None not in options and len(union := frozenset().union(*options)) <= MAX_PATHS_APART:  # type: ignore[arg-type]
            known[param] = union

    def leave_finished_loops(self, path: Path) -> Path:
        """A path that broke out of a loop is still in its region. Bring it out before it works."""
        around = self._cx.regions.enclosing(path.place.region)
        finished = None
        for loop in (node for node in reversed(around) if node.op is ops.LOOP):
            if loop not in self._loops.finished:
                break
            finished = loop
        if finished is not None:
            span = self._cx.regions.span_from(finished)
            assert finished.region is not None
            inner = set(finished.region.params)
            for node in finished.region.walk():
                inner.update(node.results, node.region.params if node.region else ())
            path = self._jump_out([path], span, inner)
        path.is_stranded = False
        return path


def _ending(path: Path, scope: _Scope, done: Pass) -> list[Path] | None:
    """The list that a path belongs in if its pass is over."""
    frames = path.frames
    if len(frames) < scope.depth or frames[scope.depth - 1].index not in scope.loop.body:
        return done.out
    at_head = len(frames) == scope.depth and frames[-1].index == scope.loop.head
    return done.again if at_head and not path.answers else None
