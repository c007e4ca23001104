"""The kernel of some formulas. It finds each column's tensors in a table of their addresses."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from framefuse.backends.torch.foreach.formulas import ELEMENTS, Formula, Row, is_of_tensors
from framefuse.backends.triton.source import KernelSource, function_text
from framefuse.runtime import logs

_BLOCK, _WARPS = 2048, 8
_ALIGNMENT = 16
_LARGEST = float(np.finfo(np.float32).max)  # torch refuses a larger number


class Program:
    """read: the rows of tensors that exist beforehand, of which the `written` are changed.
    made: the new rows that are kept.
    """

    def __init__(self, formulas: Sequence[Formula], needed: set[Any]) -> None:
        self.formulas = formulas
        self.read: list[Row] = []
        targets: dict[Row, None] = {}
        for formula in formulas:
            fresh = (row for row in formula.operands if row not in targets and row not in self.read)
            self.read += dict.fromkeys(filter(is_of_tensors, fresh))
            targets[formula.target] = None
        self.written = [row for row in self.read if row in targets]
        self.made = [row for row in targets if row not in self.read and needed.intersection(row)]
        self.numbers = [row for each in formulas for row in each.operands if not is_of_tensors(row)]

    def source(self) -> KernelSource:
        rows, kind = [*self.read, *self.made], self.read[0][0].type
        pointer = f"tl.pointer_type(tl.{ELEMENTS[kind.element]})"
        lines = [
            "program = tl.program_id(0)",
            "column = tl.load(columns + program)",
            f"start = (program - tl.load(extents + 2 * column)) * {_BLOCK}",
            "length = tl.load(extents + 2 * column + 1)",
            f"index = start + tl.arange(0, {_BLOCK})",
            *(
                f"p{k} = tl.multiple_of(tl.load(table + {k} * width + column).to({pointer}), 16)"
                for k in range(len(rows))
            ),
            f"if start + {_BLOCK} <= length:",  # with no mask, loads are vectors
            *(f"    {line}" for line in self._body(rows, "whole", "")),
            "else:",
            *(f"    {line}" for line in self._body(rows, "part", ", mask=index < length")),
        ]
        numbers = [f"s{k}" for k in range(len(self.numbers))]
        entry = "_".join(["foreach", *dict.fromkeys(each.name for each in self.formulas)])
        text = function_text(entry, ["table", "columns", "extents", "width", *numbers], lines)
        signature = ("*i64", "*i32", "*i64", "i32", *["fp32"] * len(numbers))
        return KernelSource(text, entry, signature, (False,) * len(signature), _WARPS)

    def _body(self, rows: Sequence[Row], prefix: str, mask: str) -> list[str]:
        element = f"tl.{ELEMENTS[rows[0][0].type.element]}"
        names = {row: f"{prefix}{k}" for k, row in enumerate(self.read)}
        lines = [
            f"{name} = tl.load(p{k} + index{mask}).to(tl.float32)"
            for k, name in enumerate(names.values())
        ]
        numbers = (f"tl.broadcast_to(s{k}, ({_BLOCK},))" for k in range(len(self.numbers)))
        for formula in self.formulas:
            operands = [names[x] if is_of_tensors(x) else next(numbers) for x in formula.operands]
            name = names.setdefault(formula.target, f"{prefix}{len(names)}")
            lines.append(
                f"{name} = ({formula.text.format(*operands)}).to({element}).to(tl.float32)"
            )
        for row in (*self.written, *self.made):
            lines.append(f"tl.store(p{rows.index(row)} + index, {names[row]}.to({element}){mask})")
        return lines


class Kernel:
    def __init__(self, program: Program) -> None:
        kinds = [value.type for value in program.read[0]]
        self._place, self._width = kinds[0].place, len(kinds)
        self._written = [program.read.index(row) for row in program.written]
        self._made = len(program.made)
        self._unguarded = [
            (row, column, (value.type.shape, value.type.strides, value.type.element))
            for row, values in enumerate(program.read)
            for column, value in enumerate(values)
            if not value.name
        ]
        lengths = np.array([kind.size for kind in kinds], np.int64)
        blocks = -(-lengths // _BLOCK)
        columns = np.repeat(np.arange(len(kinds), dtype=np.int32), blocks)
        extents = np.stack([blocks.cumsum() - blocks, lengths], 1)
        self._fixed = [torch.from_numpy(each).to(self._place) for each in (columns, extents)]
        source, device = program.source(), _device()
        logs.log("output_code", "%s", source)
        (self._code,) = device.load([source])
        self._open_queue = device.runner(False).open_queue

    def __call__(self, rows: Sequence[Row], numbers: Sequence[Row]) -> list[Row] | None:
        """The new rows, or None if it has done nothing."""
        tensors = [tensor for row in rows for tensor in row]
        written = [tensor for k in self._written for tensor in rows[k]]
        queue = self._open_queue()
        if (
            queue is None
            or _is_watched()
            or any(row.count(row[0]) < len(row) or not abs(row[0]) <= _LARGEST for row in numbers)
            or any(_layout(rows[row][k]) != layout for row, k, layout in self._unguarded)
            or any(map(torch.Tensor.is_neg, tensors))
            or any(map(torch.Tensor.is_inference, written))
            or (torch.is_grad_enabled() and any(map(operator.attrgetter("requires_grad"), tensors)))
        ):
            return None
        made = [tuple(map(torch.empty_like, rows[0])) for _ in range(self._made)]
        tensors += [tensor for row in made for tensor in row]
        addresses = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))
        if np.bitwise_or.reduce(addresses) % _ALIGNMENT:
            return None
        tables = map(queue.adopt, (_upload(addresses, self._place), *self._fixed))
        blocks = len(self._fixed[0])
        queue.launch(self._code, blocks, *tables, self._width, *[row[0] for row in numbers])
        queue.flush()
        torch.autograd.graph.increment_version(written)
        return made


def _device() -> Any:
    from framefuse.backends.triton.devices import choose_device  # slow to import

    return choose_device("torch")


def _is_watched() -> bool:
    """A capture would keep the address of the table's staging memory."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._cuda_isCurrentStreamCapturing()


def _upload(table: np.ndarray[Any, Any], place: torch.device) -> torch.Tensor:
    return torch.from_numpy(table).pin_memory().to(place, non_blocking=True)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
