"""Rules for random draws, which hold the underlying noise fixed as a finite difference would."""

from __future__ import annotations

from typing import Any

from framefuse.graph.autodiff.rules.library import reverses


@reverses("random.normal", by="loc scale")
def normal(xp: Any, g: Any, x: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return g, lambda: g * (x - loc) / scale


@reverses("random.lognormal", by="mean sigma")
def lognormal(xp: Any, g: Any, x: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return normal(xp, g * x, xp.log(x), mean, sigma)


@reverses("random.uniform", by="low high")
def uniform(xp: Any, g: Any, x: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    by_high = g * (x - low) / xp.subtract(high, low)
    return g - by_high, by_high


@reverses("random.exponential", by="scale")
def exponential(xp: Any, g: Any, x: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return g * x / scale
