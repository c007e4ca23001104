"""Runs a program with every freedom that the promise gives the compiler, taken at random.

No fixed tolerance suits a random program: `floor(exp(x))` or a sum that cancels turns the last bit
into anything. So each inexact operation is disturbed by about as much as it may differ, and the
spread of several such runs is the tolerance. What no disturbance moves must match to the bit.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

ULPS = 6
_ROUNDED = set(
    """exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh cbrt arcsin arccos arctan
    arcsinh arccosh arctanh angle sinc arctan2 atan2 hypot power float_power pow ipow""".split()
)
# Their error is relative to their operands, not to their result.
_SUMMED = set(
    "sum mean std nansum nanmean nanstd norm reduce logaddexp logaddexp2 fft rfft".split()
)
_MULTIPLIED = set("var nanvar matmul dot einsum convolve".split())
_PRODUCTS = {"prod"}
_SCANS_AS_REDUCTIONS = {"cumsum": "sum", "nancumsum": "sum", "accumulate": "sum", "cumprod": "prod"}
_SCANS_AS_REDUCTIONS["unwrap"] = "sum"  # of its corrections, which are as large as its operand
_ROUNDED_IF_COMPLEX = set(
    """mul imul truediv itruediv multiply divide square reciprocal sqrt abs sign outer cumprod at
    round isclose""".split()
)
# NumPy itself picks between 0.0 and -0.0 by the lane that an element falls in.
_EITHER_ZERO = set(
    "max min maximum minimum fmax fmin nanmax nanmin clip ptp accumulate sort unique median".split()
)
_OPERATORS = {ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow", ast.MatMult: "matmul"}


class Unstable(BaseException):
    """The program's result is not defined closely enough to be checked."""


class _Instrument(ast.NodeTransformer):
    """Sends each call, and each operator that may be inexact, through `jitter`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("jitter", ast.Load()), [node.func, *node.args], node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in _OPERATORS:
            return node
        operands = f"{ast.unparse(node.left)}, {ast.unparse(node.right)}"
        return ast.parse(f"jitter(operator.{_OPERATORS[type(node.op)]}, {operands})").body[0].value

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in _OPERATORS:
            return node
        name, target = _OPERATORS[type(node.op)], ast.unparse(node.target)
        call = f"jitter(operator.i{name}, {target}, {ast.unparse(node.value)})"
        return ast.parse(f"{target} = {call}").body[0]


def instrumented(source: str) -> str:
    body = ast.parse(source).body
    body = [
        _Instrument().visit(node) if getattr(node, "name", "") == "f" else node for node in body
    ]
    return ast.unparse(ast.Module(body, []))


class Jitter:
    """Run 0 rounds everything up, run 1 rounds everything down, and the others mix the two."""

    def __init__(self, run: int, *, reorders_scans: bool = False) -> None:
        self._renamed = _SCANS_AS_REDUCTIONS if reorders_scans else {}
        self._run, self._rng = run, np.random.default_rng(run)

    def names(self) -> dict[str, Any]:
        return {"jitter": self, "operator": operator}

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name in ("signbit", "copysign", "view") and _has_nan(
            owner if name == "view" else args[-1]
        ):
            raise Unstable  # the bits of a NaN are not promised
        result = function(*args, **kwargs)
        changed = args[0] if name == "at" else result
        if not isinstance(changed, np.ndarray | np.inexact | float | complex):
            return result
        value = np.asarray(changed)
        if value.dtype.kind not in "fc" or function in (sum, max, min):
            return result
        operands = [x for x in (owner, *args) if isinstance(x, np.ndarray | np.number)]
        with np.errstate(all="ignore"):
            moved = self._disturb(name, value, operands, args)
        if moved is None:
            return result
        if isinstance(changed, np.ndarray):
            changed[...] = moved
            return result
        return type(result)(moved)

    def _disturb(self, name: str, value: Any, operands: list[Any], args: Any) -> Any:
        size = np.abs(value).astype(np.float64)
        has_complex = value.dtype.kind == "c" or any(map(np.iscomplexobj, args[:2]))
        terms = max((x.size for x in operands), default=1) / max(value.size, 1)
        if name == "einsum":
            ones = (np.ones(np.shape(x)) for x in args[1:])
            terms = _largest(np.einsum(args[0], *ones, optimize=True))
        if name in self._renamed:
            name, terms = self._renamed[name], value.size
        if name in _SUMMED | _MULTIPLIED | _PRODUCTS:
            largest = [_largest(x) for x in operands]
            reach = math.prod(largest) if name in _MULTIPLIED else max(largest, default=0)
            reach *= reach if "var" in name else 1
            if name in _PRODUCTS:
                logs = np.abs(np.log(np.abs(operands[0]).astype(np.float64)))
                if logs[np.isfinite(logs)].sum() > np.log(np.finfo(value.dtype).max) * 0.9:
                    raise Unstable  # whether it overflows on the way depends on the order
                size *= math.sqrt(terms)
            elif max(reach, *largest) * (reach if name in ("norm", "std") else 1) * terms > float(
                np.finfo(value.dtype).max
            ):
                raise Unstable
            else:
                size = (size + reach) * math.sqrt(max(terms, 1))
        elif name in _ROUNDED or (has_complex and name in _ROUNDED_IF_COMPLEX):
            pass
        elif name in _EITHER_ZERO:
            size = np.zeros_like(size)
        else:
            return None
        if (
            has_complex
            and size.any()
            and not (size < 1e-8 * float(np.finfo(value.dtype).max)).all()
        ):
            raise Unstable  # where a complex result is inf and where nan depends on the formula
        moved = value.copy()
        for part in (moved.real, moved.imag) if value.dtype.kind == "c" else (moved,):
            info = np.finfo(part.dtype)
            sign = self._signs(part.shape)
            step = ULPS * np.where(
                size > 0, np.maximum(size * float(info.eps), float(info.smallest_subnormal)), 0
            )
            part[...] = np.where(np.isfinite(part), part + sign * step, part)
            if name not in _ROUNDED or has_complex:
                part[...] = np.where(part == 0, 0.0 * sign, part)
        return moved

    def _signs(self, shape: tuple[int, ...]) -> Any:
        if self._run < 2:
            return np.full(shape, 1.0 - 2 * self._run)
        return self._rng.uniform(-1, 1, shape)


def _has_nan(value: Any) -> bool:
    return bool(np.any(value != value))


def _largest(value: Any) -> float:
    size = np.abs(np.asarray(value).astype(np.complex128))
    return float(size[np.isfinite(size)].max(initial=0))
