"""The special functions that derivatives need, so that they do not need SciPy."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

_SHIFT = 12  # from here on the asymptotic series are exact to rounding
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # of even index


def namespace(array: Any) -> Any:
    """NumPy, or CuPy for one of its arrays."""
    return sys.modules["cupy"] if type(array).__module__.startswith("cupy") else np


def _reflected(x: Any) -> tuple[Any, Any, Any]:
    """The namespace, where `x` is left of one half, and its mirror image there."""
    xp, wide = namespace(x), x.astype(np.result_type(x.dtype, float))
    return xp, wide.real < 0.5, xp.where(wide.real < 0.5, 1 - wide, wide)


@np.errstate(all="ignore")
def digamma(x: Any) -> Any:
    xp, is_left, y = _reflected(x)
    z = y + _SHIFT
    value = xp.log(z) - 0.5 / z - sum(1 / (y + k) for k in range(_SHIFT))
    value -= sum(b / (2 * k * z ** (2 * k)) for k, b in enumerate(_BERNOULLI, 1))
    return xp.where(is_left, value + math.pi / xp.tan(math.pi * y), value).astype(x.dtype)


@np.errstate(all="ignore")
def trigamma(x: Any) -> Any:
    xp, is_left, y = _reflected(x)
    z = y + _SHIFT
    value = 1 / z + 0.5 / z**2 + sum((y + k) ** -2 for k in range(_SHIFT))
    value += sum(b / z ** (2 * k + 1) for k, b in enumerate(_BERNOULLI, 1))
    return xp.where(is_left, (math.pi / xp.sin(math.pi * y)) ** 2 - value, value).astype(x.dtype)
