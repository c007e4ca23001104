"""`sorted` on a few numbers of one type, as straight code."""

from __future__ import annotations

from collections.abc import Sequence

from framefuse.graph import ops
from framefuse.graph.builder import Builder
from framefuse.graph.types import BOOL, ScalarType
from framefuse.tracer.dialects.python.operands import Operand

_MOST_NUMBERS = 25  # a window of five by five


def sorted_numbers(
    builder: Builder, numbers: Sequence[Operand], kind: ScalarType, reverse: bool
) -> list[Operand]:
    call = sorted, [numbers], {"reverse": reverse}
    if len(numbers) > _MOST_NUMBERS or kind.dtype.kind not in "iuf":
        return builder.library_call(*call, [kind] * len(numbers))
    return builder.call(*call, lambda: _by_exchanges(builder, list(numbers), kind, reverse))


def _by_exchanges(
    builder: Builder, numbers: list[Operand], kind: ScalarType, reverse: bool
) -> list[Operand]:
    """Only neighbours change places, so 0.0 and -0.0 keep their order."""
    for number in numbers if kind.dtype.kind == "f" else ():  # a NaN goes where Python puts it
        builder.emit(ops.CHECK, builder.emit(ops.OPS["equal"], number, number, type=BOOL))
    misplaced = ops.OPS["less" if reverse else "greater"]
    for sweep in range(len(numbers)):
        for left in range(sweep % 2, len(numbers) - 1, 2):
            a, b = numbers[left : left + 2]
            swaps = builder.emit(misplaced, a, b, type=BOOL)
            numbers[left] = builder.emit(ops.WHERE, swaps, b, a, type=kind)
            numbers[left + 1] = builder.emit(ops.WHERE, swaps, a, b, type=kind)
    return numbers
