"""A planned graph as SVG: its steps in order, loops as frames, and an arc for each array."""

from __future__ import annotations

from html import escape

from framefuse._explain.record import CompiledGraph, lines_of, source_line
from framefuse._explain.text import duration, label
from framefuse.backends.plan.ops import KERNEL
from framefuse.graph import ops
from framefuse.graph.ir import Node, Region, Value
from framefuse.graph.types import ArrayType

_WIDTH, _MARGIN, _LINE, _GAP, _INSET = 720, 130, 18, 8, 14
_CHARACTER = 7.3
_MOST_STEPS, _MOST_LINES = 150, 12


def picture(compiled: CompiledGraph) -> str:
    canvas = _Canvas(compiled)
    canvas.region(compiled.as_run.body, 0)
    if not canvas.shapes:
        return ""
    size = f'viewBox="0 0 {_WIDTH + _MARGIN} {canvas.y}" width="{_WIDTH + _MARGIN}"'
    return f'<svg {size} role="img" aria-label="The graph">{"".join(canvas.shapes)}</svg>'


class _Canvas:
    def __init__(self, compiled: CompiledGraph) -> None:
        self._timings, self._calls = compiled.timings, set(compiled.calls)
        self.shapes: list[str] = []
        self.y = 1
        self._steps = 0
        self._bases: dict[Value, Value] = {}
        self._written_at: dict[Value, tuple[int, int]] = {}

    def region(self, region: Region, depth: int) -> None:
        for node in region.nodes:
            if node.op.kind is ops.Kind.VIEW:
                self._bases[node.result] = self._base(node.args[0])
            elif self._steps > _MOST_STEPS:
                return
            elif node.op is ops.LOOP:
                self._loop(node, depth)
            elif node.region is not None:
                self.region(node.region, depth)
            elif node.op is KERNEL:
                kernel = node.kwargs["kernel"]
                self._step("native", self._caption(node), depth, kernel.reads, kernel.writes)
            elif node.call is not None or node.op is ops.MATMUL:
                reads, made = tuple(node.operands()), (*node.results, *node.writes)
                is_group = node.call is not None and node not in self._calls
                kind = "native" if is_group else "library_call"
                self._step(kind, self._caption(node), depth, reads, made)

    def _caption(self, step: Node) -> list[str]:
        time = f": {duration(self._timings[step])}" if step in self._timings else ""
        return [label(step) + time, *(f"{at.line}: {source_line(at)}" for at in lines_of(step))]

    def _base(self, array: Value) -> Value:
        return self._bases.get(array, array)

    def _loop(self, node: Node, depth: int) -> None:
        assert node.region is not None
        top, position = self.y, len(self.shapes)
        self._texts(self._caption(node), depth)
        for initial, *carried in zip(node.args[1:], node.region.params[1:], node.results):
            if isinstance(initial, Value):
                self._bases.update(dict.fromkeys(carried, self._base(initial)))
        self.region(node.region, depth + 1)
        self.shapes.insert(position, _box("loop", depth, top, self.y - top))
        self.y += _GAP

    def _step(
        self,
        kind: str,
        lines: list[str],
        depth: int,
        reads: tuple[Value, ...],
        writes: tuple[Value, ...],
    ) -> None:
        self._steps += 1
        top, position = self.y, len(self.shapes)
        self._texts(lines if self._steps <= _MOST_STEPS else ["and further steps"], depth)
        self.shapes.insert(position, _box(kind, depth, top, self.y - top))
        x, y = _WIDTH - depth * _INSET, (top + self.y) // 2
        for x0, y0 in sorted(
            {self._written_at.get(self._base(v), (0, 0)) for v in reads} - {(0, 0)}
        ):
            bend = _WIDTH + min(20 + (y - y0) // 3, _MARGIN + 30)
            self.shapes.append(f'<path d="M{x0} {y0 + 5}C{bend} {y0} {bend} {y} {x} {y - 5}"/>')
            self.shapes.append(f'<circle cx="{x}" cy="{y - 5}" r="3"/>')
        for value in writes:
            if isinstance(value.type, ArrayType):
                self._written_at[self._base(value)] = x, y
        self.y += _GAP

    def _texts(self, lines: list[str], depth: int) -> None:
        room = int((_WIDTH - 2 * depth * _INSET - 20) / _CHARACTER)
        if len(lines) > _MOST_LINES:
            lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more lines"]
        for index, line in enumerate(lines):
            self.y += _LINE
            weight = "" if index else ' font-weight="bold"'
            text = escape(line if len(line) <= room else line[: room - 3] + "...")
            self.shapes.append(
                f'<text x="{depth * _INSET + 10}" y="{self.y}"{weight}>{text}</text>'
            )
        self.y += _GAP + 2


def _box(kind: str, depth: int, top: int, height: int) -> str:
    left, width = 1 + depth * _INSET, _WIDTH - 2 * depth * _INSET
    return f'<rect class="{kind}" x="{left}" y="{top}" width="{width}" height="{height}" rx="5"/>'
