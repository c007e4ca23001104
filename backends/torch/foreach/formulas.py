"""Reads a `torch._foreach_*` call as a formula over rows of tensors and numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from framefuse.backends.torch.groups import is_tensor
from framefuse.graph.ir import Node, Value

Row = tuple[Any, ...]  # an item for each column: all tensors, or all numbers

ELEMENTS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

_NAN = "propagate_nan=tl.PropagateNan.ALL"
# By name: the operands after the first, and the result in Triton. torch's kernels contract alike.
_FORMULAS = {
    "add": ("other alpha", "tl.fma({2}, {1}, {0})"),
    "sub": ("other alpha", "tl.fma(-{2}, {1}, {0})"),
    "mul": ("other", "{0} * {1}"),
    "div": ("other", "tl.div_rn({0}, {1})"),
    "addcmul": ("tensor1 tensor2 value", "tl.fma({3}, {1} * {2}, {0})"),
    "addcdiv": ("tensor1 tensor2 value", "tl.fma({3}, tl.div_rn({1}, {2}), {0})"),
    "lerp": (
        "tensors1 weight",
        "tl.where(tl.abs({2}) < 0.5, tl.fma({2}, {1} - {0}, {0}), tl.fma({2} - 1, {1} - {0}, {1}))",
    ),
    "maximum": ("other", f"tl.maximum({{0}}, {{1}}, {_NAN})"),
    "minimum": ("other", f"tl.minimum({{0}}, {{1}}, {_NAN})"),
    "sqrt": ("", "tl.sqrt_rn({0})"),
    "neg": ("", "{0} * -1.0"),  # Triton's `-x` is `0 - x`, which loses the sign of zero
    "abs": ("", "tl.abs({0})"),
}
_FACTORS = ("alpha", "value")  # 1 unless they are given
_NAMES = {getattr(torch, f"_foreach_{name}{end}"): name for name in _FORMULAS for end in ("", "_")}


class Formula(NamedTuple):
    name: str
    text: str
    operands: list[Row]
    target: Row


def formula_of(node: Node) -> Formula | None:
    target = node.call and node.call.target
    name = _NAMES.get(target) if type(target) is type(torch.add) else None
    if name is None or not node.args or not is_of_tensors(first := _row(node.args[0], 0)):
        return None
    names = _FORMULAS[name][0].split()
    given = dict(zip(names, node.args[1:])) | node.kwargs
    if len(given) != len(node.args) - 1 + len(node.kwargs) or given.keys() - names:
        return None
    others = (given.get(each, 1 if each in _FACTORS else None) for each in names)
    operands = [first, *(_row(item, len(first)) for item in others)]
    if any(len(row) != len(first) for row in operands):
        return None
    return Formula(name, _FORMULAS[name][1], operands, node.results or first)


def is_of_tensors(row: Row) -> bool:
    return bool(row) and all(type(item) is Value and is_tensor(item) for item in row)


def _row(item: Any, width: int) -> Row:
    """Empty for what is neither a list of tensors, nor of numbers, nor one number."""
    if type(item) not in (list, tuple):
        return (item,) * width if _is_number(item) else ()
    return tuple(item) if is_of_tensors(item) or all(map(_is_number, item)) else ()


def _is_number(item: Any) -> bool:
    return (item.type.cls if type(item) is Value else type(item)) in (int, float)
