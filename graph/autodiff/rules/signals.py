"""Rules for Fourier transforms, convolutions and interpolation."""

from __future__ import annotations

import functools
from typing import Any

from framefuse.graph.autodiff.rules.library import is_real, reverses

_OPPOSITE_NORM = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(xp: Any, g: Any, axis: int, length: int) -> Any:
    """Undo the cropping or padding of an input."""
    widths = [(0, 0)] * g.ndim
    widths[axis] = (0, max(length - g.shape[axis], 0))
    return xp.pad(g, widths).swapaxes(axis, 0)[:length].swapaxes(axis, 0)


def _along_one(
    name: str,
    xp: Any,
    g: Any,
    result: None,
    a: tuple[int, ...],
    n: Any = None,
    axis: int = -1,
    norm: Any = None,
) -> Any:
    if name == "rfft":
        found = xp.fft.fft(g, a[axis] if n is None else n, axis, norm)
    elif name == "irfft":
        found = xp.fft.rfft(g, None, axis, _OPPOSITE_NORM[norm]).conj()
        found.swapaxes(axis, 0)[1 : (g.shape[axis] + 1) // 2] *= 2  # these stand for two
    else:
        found = getattr(xp.fft, name)(g, None, axis, norm)  # its matrix is symmetric
    return found if found.shape[axis] == a[axis] else _resized(xp, found, axis, a[axis])


def _along_several(
    name: str,
    default_axes: Any,
    xp: Any,
    g: Any,
    result: None,
    a: tuple[int, ...],
    s: Any = None,
    axes: Any = ...,
    norm: Any = None,
) -> Any:
    axes = default_axes if axes is ... else axes
    axes = range(-len(a if s is None else s), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else [None if n == -1 else n for n in s]
    steps = [(name.replace("r", ""), *pair) for pair in zip(lengths, axes, strict=True)]
    steps[-1] = (name, *steps[-1][1:])
    for step, n, axis in reversed(steps) if name == "irfft" else steps:
        g = _along_one(step, xp, g, None, a, n, axis, norm)
    return g


for _name in ("fft", "ifft", "rfft", "irfft"):
    reverses(f"fft.{_name}", by="a", is_linear=True)(functools.partial(_along_one, _name))
    for _suffix, _axes in (("2", (-2, -1)), ("n", None)):
        _rule = functools.partial(_along_several, _name, _axes)
        reverses(f"fft.{_name}{_suffix}", by="a", is_linear=True)(_rule)


def _convolution_shares(xp: Any, g: Any, a: Any, v: Any, *, rounds_up: bool = False) -> Any:
    """`g` belongs to the middle of the full convolution."""
    missing = len(a) + len(v) - 1 - len(g)
    before = (missing + rounds_up) // 2
    g = xp.pad(g, (before, missing - before))
    return (lambda: xp.convolve(g, v[::-1], "valid")), (lambda: xp.convolve(g, a[::-1], "valid"))


@reverses("convolve", by="a v")
def convolve(xp: Any, g: Any, result: Any, a: Any, v: Any, mode: str = "full") -> Any:
    return _convolution_shares(xp, g, *xp.atleast_1d(a, v))


@reverses("correlate", by="a v")
def correlate(xp: Any, g: Any, result: Any, a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = xp.atleast_1d(a, v)
    by_a, by_v = _convolution_shares(xp, g, a, v[::-1].conj(), rounds_up=len(a) < len(v))
    return by_a, lambda: by_v()[::-1].conj()


@reverses("interp", by="x xp fp left right", accepts=is_real)
def interp(
    np: Any, g: Any, result: Any, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None
) -> Any:
    shape, x, g = g.shape, np.asarray(x).ravel(), g.ravel()
    knots, values, count = np.asarray(xp), np.asarray(fp), len(xp)
    is_below, is_above = x < knots[0], x > knots[-1]
    upper = np.minimum(np.maximum(np.searchsorted(knots, x, "right"), 1), count - 1)
    lower = np.maximum(upper - 1, 0)
    width = np.where(knots[upper] == knots[lower], np.inf, knots[upper] - knots[lower])
    along, inside = (x - knots[lower]) / width, np.where(is_below | is_above, 0, g)
    by_x = inside * (values[upper] - values[lower]) / width

    def shared(amounts: Any) -> Any:
        near = np.bincount(lower, amounts * (1 - along), count)
        return near + np.bincount(upper, amounts * along, count)

    by_left, by_right, by_values = g[is_below].sum(), g[is_above].sum(), shared(inside)
    by_values[0] += by_left * (left is None)
    by_values[-1] += by_right * (right is None)
    return by_x.reshape(shape), lambda: -shared(by_x), by_values, by_left, by_right
