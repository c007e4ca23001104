"""Draws of a few random numbers in a loop, from the generator's own state.

`numpy.random.Generator` exports its distributions to C, so those are called. The streams of
`RandomState` and of Python's `random` are frozen, so theirs are written out.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import random
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from framefuse.backends.c.host import arrays
from framefuse.backends.c.host.shortcuts import arguments
from framefuse.backends.c.host.shortcuts.arguments import REQUIRED, Shortcut
from framefuse.backends.c.host.writer import INDEX, Writer, c_type
from framefuse.graph import sizes
from framefuse.graph.ir import Node, Value, size_of
from framefuse.graph.types import ArrayType, contiguous_strides


class _Distribution(NamedTuple):
    """C text over the parameters, `{stream}`, `{state}` and `{routine}`.

    holds: when Python would not raise.
    routine: the C function of NumPy's that it needs.
    """

    parameters: dict[str, Any]
    draw: str
    holds: str = "1"
    routine: str = ""
    is_integral: bool = False  # its parameters are ints
    beforehand: str = ""  # statements that come before the first draw


def _exported(name: str, holds: str = "1", returns: str = "double", **parameters: Any) -> Any:
    signature = ", ".join(["void *", *["double"] * len(parameters)])
    passed = ", ".join(["{stream}->bits", *(f"{{{name}}}" for name in parameters)])
    draw = f"(({returns} (*)({signature})){{stream}}->routine)({passed})"
    return _Distribution(parameters, draw, holds, f"random_{name}")


def _integers(*, is_masked: bool) -> _Distribution:
    draw = f"ff_draw_integer({{stream}}, {{low}}, {{high}}, {int(is_masked)})"
    parameters = {"low": REQUIRED, "high": None}
    return _Distribution(parameters, draw, "{low} < {high}", "random_bounded_uint64_fill", True)


_MOST_DRAWN = 512  # at once; NumPy is as fast at more, and lets other threads run
_MOST_WEIGHED = 4096  # weights times draws; NumPy sums the weights once for all draws
_MOST_DISTINCT = 64  # each is compared with those before it
_PICKING: dict[str, dict[str, Any]] = {
    "choice": {"a": REQUIRED, "size": None, "replace": True, "p": None},
    "permutation": {"x": REQUIRED},
}
_UNIT = _Distribution({}, "ff_draw_unit({stream})")
_SPREAD: dict[str, Any] = {"loc": 0.0, "scale": 1.0}
_HAS_SCALE = "{scale} > 0"
_HAS_RANGE = "{high} - {low} > 0 && __builtin_isfinite({high} - {low})"
_GAUSS = "ff_draw_gauss({stream}, {state})"
_EXPONENTIAL = "-__builtin_log(1 - ff_draw_unit({stream}))"
_SHARED = {
    "random": _UNIT,
    "poisson": _exported("poisson", "{lam} >= 0 && {lam} < 1e18", INDEX, lam=1.0),
    "laplace": _exported("laplace", _HAS_SCALE, **_SPREAD),
    "logistic": _exported("logistic", _HAS_SCALE, **_SPREAD),
    "gumbel": _exported("gumbel", _HAS_SCALE, **_SPREAD),
    "uniform": _Distribution(
        {"low": 0.0, "high": 1.0},
        "((double (*)(void *, double, double)){stream}->routine)"
        "({stream}->bits, {low}, {high} - {low})",
        _HAS_RANGE,
        "random_uniform",
    ),
}
_GENERATOR = {
    **_SHARED,
    **dict.fromkeys(["integers", *_PICKING], _integers(is_masked=False)),
    "standard_normal": _exported("standard_normal"),
    "standard_exponential": _exported("standard_exponential"),
    "normal": _exported("normal", _HAS_SCALE, **_SPREAD),
    "lognormal": _exported("lognormal", "{sigma} > 0", mean=0.0, sigma=1.0),
    "exponential": _exported("exponential", _HAS_SCALE, scale=1.0),
    "gamma": _exported("gamma", "{shape} > 0 && {scale} > 0", shape=REQUIRED, scale=1.0),
    "beta": _exported("beta", "{a} > 0 && {b} > 0", a=REQUIRED, b=REQUIRED),
    "chisquare": _exported("chisquare", "{df} > 0", df=REQUIRED),
    "standard_t": _exported("standard_t", "{df} > 0", df=REQUIRED),
    "binomial": _Distribution(
        {"n": REQUIRED, "p": REQUIRED},
        # The last argument is where NumPy keeps what it has worked out for one `n` and `p`.
        f"(({INDEX} (*)(void *, double, {INDEX}, void *)){{stream}}->routine)"
        "({stream}->bits, {p}, {n}, (double[32]){{0}})",
        "{n} >= 0 && {n} < 0x1p52 && {p} >= 0 && {p} <= 1",
        "random_binomial",
    ),
    "geometric": _exported("geometric", "{p} > 0 && {p} <= 1", INDEX, p=REQUIRED),
}
_RANDOM_STATE = {
    **_SHARED,
    **dict.fromkeys(["rand", "random_sample"], _UNIT),
    **dict.fromkeys(["randint", *_PICKING], _integers(is_masked=True)),
    "standard_exponential": _Distribution({}, _EXPONENTIAL),
    "exponential": _Distribution({"scale": 1.0}, f"{{scale}} * {_EXPONENTIAL}", _HAS_SCALE),
}
# Elsewhere NumPy's own build may have fused these products and sums.
if platform.machine() == "x86_64":
    _RANDOM_STATE |= {
        **dict.fromkeys(["randn", "standard_normal"], _Distribution({}, _GAUSS)),
        "normal": _Distribution(_SPREAD, f"{{loc}} + {{scale}} * {_GAUSS}", _HAS_SCALE),
        "lognormal": _Distribution(
            {"mean": 0.0, "sigma": 1.0},
            f"__builtin_exp({{mean}} + {{sigma}} * {_GAUSS})",
            "{sigma} > 0",
        ),
    }
_TWISTED = "ff_twister_unit({state})"
_PYTHON = {
    "random": _Distribution({}, _TWISTED),
    "uniform": _Distribution(
        {"a": REQUIRED, "b": REQUIRED},
        f"{{a}} + ({{b}} - {{a}}) * {_TWISTED}",
        "__builtin_fabs({a}) < 0x1p52 && __builtin_fabs({b}) < 0x1p52",
    ),
    "expovariate": _Distribution(
        {"lambd": REQUIRED}, f"-__builtin_log(1 - {_TWISTED}) / {{lambd}}", "{lambd} != 0"
    ),
    "randint": _Distribution(
        {"a": REQUIRED, "b": REQUIRED},
        "{a} + ff_twister_below({state}, {b} - {a} + 1)",
        "{a} <= {b} && (uint64_t){b} - {a} < UINT32_MAX",
        is_integral=True,
    ),
    "randrange": _Distribution(
        {"low": REQUIRED, "high": None},
        "{low} + ff_twister_below({state}, {high} - {low})",
        "{low} < {high} && (uint64_t){high} - {low} <= UINT32_MAX",
        is_integral=True,
    ),
}


def find(out: Writer, node: Node) -> Shortcut | None:
    assert node.call is not None
    if not out.mode.in_loop or len(node.results) != 1 or not _is_drawn(out, node.result):
        return None
    method: Any = node.call.target
    cls: Any
    args = node.args
    generator = getattr(method, "__self__", None)
    if generator is not None:
        cls, method = type(generator), getattr(method, "__func__", None)
    elif args and isinstance(args[0], Value):
        generator, args = args[0], args[1:]
        cls = getattr(generator.type, "cls", None)
    else:
        return None
    name = getattr(method, "__name__", "")
    distribution = _distributions(cls).get(name)
    if distribution is None or getattr(cls, name) is not method:
        return None
    if name in _PICKING:
        return _picks(out, generator, cls, node.result, name, args, node.kwargs)
    is_by_lengths = name in ("rand", "randn")
    sized = {} if cls is random.Random else {"size": None}
    bound = arguments.bind(distribution.parameters | sized, args, node.kwargs)
    if is_by_lengths and not node.kwargs:
        bound = {"size": args or None}
    if bound is None:
        return None
    size, vectors = bound.pop("size", None), list(filter(_is_vector, bound.values()))
    if not _has_shape(node.result, vectors[0].type.size if vectors and size is None else size):
        return None
    if any(each.type.shape != node.result.type.shape for each in vectors):
        return None
    if bound.get("high", 0) is None:
        bound = {"low": 0, "high": bound["low"]}
    for parameter, given in bound.items():
        if distribution.is_integral:
            suits = arguments.is_index(given)
        elif parameter == "n":
            suits = arguments.is_index(given) or arguments.is_array(given, "l", 1)
        else:
            suits = arguments.is_real(given) or _is_vector(given)
        if not suits:
            return None
    return (
        _draw(out, distribution, generator, cls, bound, node.result)
        if _is_at_hand(distribution, cls)
        else None
    )


def _is_vector(parameter: Any) -> bool:
    """With a number for each draw."""
    return arguments.is_array(parameter, "ld", 1)


def _is_drawn(out: Writer, result: Value) -> bool:
    kind = result.type
    if isinstance(kind, ArrayType):
        is_slice = kind.ndim == 1 and out.is_new(kind.strides[0])  # of a longer draw
        return kind.library == "numpy" and (
            is_slice or kind.strides == contiguous_strides(kind.shape)
        )
    return arguments.is_real(result)


def _has_shape(result: Value, size: Any) -> bool:
    """Whether the lengths are known beforehand, and are those asked for."""
    lengths = () if size is None else size if type(size) is tuple else (size,)
    asked = tuple(size_of(n) for n in lengths)
    if not all(isinstance(n, int | sizes.Expr) and sizes.nonnegative(n) for n in asked):
        return False
    return asked == getattr(result.type, "shape", ()) and (size is None) == (not asked)


def _is_at_hand(distribution: _Distribution, cls: Any) -> bool:
    lacks_state = "{state}" in distribution.draw and _state_offset(cls) is None
    return not lacks_state and (not distribution.routine or bool(_address(distribution.routine)))


def _picks(
    out: Writer,
    generator: Any,
    cls: Any,
    result: Value,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Shortcut | None:
    """Items of a vector or of a range."""
    bound = arguments.bind(_PICKING[name], args, kwargs)
    if bound is None:
        return None
    items = next(iter(bound.values()))
    if arguments.is_array(items, arguments.REAL_DTYPES, 1):
        length = items.type.size
        picked = f"{out.name(items)}[{out.size(items.type.strides[0])} * {{}}]"
    elif arguments.is_index(items) and (length := getattr(items, "size", items)) is not None:
        picked = "{}"
    else:
        return None
    if not isinstance(length, int | sizes.Expr) or not _has_shape(
        result, bound.get("size", length)
    ):
        return None
    count, wanted = out.size(length), out.size(getattr(result.type, "size", 1))
    if name == "permutation" or bound["replace"] is False:
        suits = bound.get("p") is None and isinstance(result.type, ArrayType)
        is_shuffled = name == "permutation" or cls is np.random.RandomState
        positions = _distinct(cls, count, wanted, is_shuffled) if suits else None
    else:
        positions = (
            _repeating(out, cls, count, wanted, bound["p"]) if bound["replace"] is True else None
        )
    if positions is None:
        return None
    routine = _distributions(cls)[name].routine
    chosen = positions._replace(draw=picked.format(positions.draw), routine=routine)
    return _draw(out, chosen, generator, cls, {}, result) if _is_at_hand(chosen, cls) else None


def _repeating(
    out: Writer, cls: Any, count: str, wanted: str, weights: Any
) -> _Distribution | None:
    """Positions below `count`, evenly or by weights."""
    if weights is None:
        draw = _distributions(cls)["choice"].draw.format(stream="{stream}", low=0, high=count)
        return _Distribution({}, draw, f"{count} > 0")
    if not arguments.is_array(weights, "d", 1):
        return None
    vector = arguments.vector(out, weights)
    is_quick = f"({wanted} == 1 || {wanted} * {count} <= {_MOST_WEIGHED})"
    holds = f"{count} == {out.size(weights.type.size)} && {is_quick} && ff_are_weights({vector})"
    return _Distribution({}, f"ff_draw_weighted({{stream}}, {vector})", holds)


def _distinct(cls: Any, count: str, wanted: str, is_shuffled: bool) -> _Distribution | None:
    """Different positions below `count`: the first of a permutation, or only those wanted."""
    if cls is np.random.Generator and not _samples_as_known():
        return None
    if is_shuffled:
        call, is_few = f"permutation({{stream}}, {count}", f"{count} <= {_MOST_DRAWN}"
    else:
        call, is_few = f"distinct({{stream}}, {count}, {wanted}", f"{wanted} <= {_MOST_DISTINCT}"
    statements = f"{INDEX} picks[{_MOST_DRAWN}]; ff_draw_{call}, picks);"
    holds = f"{wanted} > 0 && {wanted} <= {count} && {is_few}"
    return _Distribution({}, "picks[at]", holds, beforehand=statements)


@functools.cache
def _samples_as_known() -> bool:
    """NumPy exports neither algorithm, and is free to change them."""
    generator = np.random.Generator(np.random.PCG64(0))
    drawn = generator.choice(9, 6, replace=False).tolist(), generator.permutation(6).tolist()
    return drawn == ([1, 4, 5, 2, 0, 3], [0, 2, 3, 4, 5, 1])


def _distributions(cls: Any) -> dict[str, _Distribution]:
    if cls is random.Random:
        return _PYTHON
    if "numpy.random" not in sys.modules:
        return {}
    return {np.random.Generator: _GENERATOR, np.random.RandomState: _RANDOM_STATE}.get(cls, {})


@contextlib.contextmanager
def _draw(
    out: Writer,
    distribution: _Distribution,
    generator: Any,
    cls: Any,
    bound: dict[str, Any],
    result: Value,
) -> Iterator[None]:
    has_cell = isinstance(generator, Value)
    routine = _address(distribution.routine) if distribution.routine else 0
    slot = out.program.sites.stream(
        None if has_cell else generator, cls is not random.Random, routine
    )
    stream, cell = f"(streams + {slot})", out.cell(generator) if has_cell else "0"
    kind = INDEX if distribution.is_integral else "double"
    words = {
        name: f"({kind}){out.name(given)}[{out.size(given.type.strides[0])} * at]"
        if _is_vector(given)
        else out.local("t", kind, out.scalar(given)).name
        for name, given in bound.items()
    }
    words["stream"] = stream
    if "{state}" in distribution.draw:
        words["state"] = f"(void *)({stream}->object + {_state_offset(cls)})"
    count = out.size(getattr(result.type, "size", 1))
    holds, are_valid = f"{count} <= {_MOST_DRAWN}", distribution.holds.format(**words)
    if any(map(_is_vector, bound.values())):
        holds = out.local("t", "_Bool", f"{holds} && {count} > 0").name
        out.line(f"for ({INDEX} at = 0; {holds} && at < {count}; at++) {holds} = {are_valid};")
    else:
        holds += f" && {are_valid}"
    with out.block(f"if (!FF_RARELY(!({holds} && ff_stream_is_open(frame, {stream}, {cell}))))"):
        drawn = distribution.draw.format(**words)
        if isinstance(result.type, ArrayType):
            for stride in result.type.strides[-1:]:
                out.bind(stride, "1")
            arrays.allocate(out, result)
            if distribution.beforehand:
                out.line(distribution.beforehand.format(**words))
            out.line(f"for ({INDEX} at = 0; at < {count}; at++) {out.name(result)}[at] = {drawn};")
        else:
            out.define(result, f"({c_type(result)})({drawn})")
        yield


@functools.cache
def _address(routine: str) -> int:
    """0 if this build of NumPy does not export it."""
    try:
        found = ctypes.CDLL(sys.modules[np.random.Generator.__module__].__file__)[routine]
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(found, ctypes.c_void_p).value or 0


@functools.cache
def _state_offset(cls: Any) -> int | None:
    """Where an instance keeps what has no C interface, found by looking for a known value.

    That is the twister of Python's generator, and the spare normal of a `RandomState`.
    """
    probe = cls(1)
    if cls is random.Random:
        probe.random()
        *words, position = probe.getstate()[1]
        pattern = struct.pack(f"i{len(words)}I", position, *words)
    else:
        probe.standard_normal()
        pattern = struct.pack("id", 1, probe.get_state()[4])
    offset = ctypes.string_at(id(probe), cls.__basicsize__).find(pattern)
    return offset if offset >= 0 else None
