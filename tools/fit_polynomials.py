"""Write the polynomials behind the C backend's vector math. Needs mpmath, which sympy brings.

Each is the shortest Chebyshev fit that is within its share of an ulp on its interval.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parents[1] / "backends/c/kernels/library/vector/polynomials.c"
PRECISIONS = {"f32": np.float32, "f64": np.float64}
LONGEST_PLAIN_HORNER = 5


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable[[Any], Any]
    interval: tuple[float, float]
    ulps: float  # the absolute error allowed, in ulps of 1


def of_root(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


FITS = (
    Fit(
        "exp",
        "exp(x) = 1 + x + x^2 p(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        (-0.347, 0.3471),
        0.6,
    ),
    Fit(
        "log",
        "2 atanh(s) = 2 s + s^3 p(s^2)",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        (0, 0.0295),
        0.1,
    ),
    Fit(
        "sin", "sin(r) = r + r^3 p(r^2)", of_root(lambda r: (mp.sin(r) - r) / r**3), (0, 0.63), 0.3
    ),
    Fit(
        "cos",
        "cos(r) = 1 - r^2 / 2 + r^4 p(r^2)",
        of_root(lambda r: (mp.cos(r) - 1 + r * r / 2) / r**4),
        (0, 0.63),
        0.3,
    ),
    Fit(
        "atan",
        "atan(t) = t + t^3 p(t^2)",
        of_root(lambda t: (mp.atan(t) - t) / t**3),
        (0, 0.2501),
        1,
    ),
    Fit(
        "asin", "asin(s) = s + s^3 p(s^2)", of_root(lambda s: (mp.asin(s) - s) / s**3), (0, 0.25), 1
    ),
    Fit("erf", "erf(x) = x + x p(x^2)", of_root(lambda x: mp.erf(x) / x - 1), (0, 1), 0.1),
    Fit(
        "erfc",
        "(1 + 2 x) exp(x^2) erfc(x) = 1 + p((x - 3) / (x + 3))",
        lambda t: scaled_erfc(t) - 1,
        (-1, 0.8),
        0.15,
    ),
)


def coefficients(fit: Fit, precision: Any) -> list[float]:
    """Highest degree first."""
    for count in range(2, 40):
        found, error = mp.chebyfit(fit.function, fit.interval, count, error=True)
        if error <= fit.ulps * float(np.finfo(precision).eps):
            return [precision(float(each)) for each in found]
    raise ArithmeticError(f"no polynomial fits {fit.name}")


def definition(fit: Fit, suffix: str) -> str:
    found = coefficients(fit, PRECISIONS[suffix])
    listed = textwrap.fill(", ".join(map(str, found)), 94)
    scheme = "horner" if len(found) <= LONGEST_PLAIN_HORNER else "paired_horner"
    return (
        f"/* {fit.meaning} */\n"
        f"FF_INLINE V ff_v{fit.name}_polynomial_T(V x) {{\n"
        f"  static const T c[] = {{\n{textwrap.indent(listed, ' ' * 4)}}};\n"
        f"  return ff_v{scheme}_T(x, c, {len(found)});\n}}"
    )


def main() -> None:
    mp.mp.dps = 80
    blocks = ["/* Written by tools/fit_polynomials.py. */"]
    for suffix in PRECISIONS:
        blocks += [f"// for {suffix}", *(definition(fit, suffix) for fit in FITS)]
    TARGET.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
