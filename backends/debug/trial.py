"""Runs a graph twice on copies of its inputs, replayed and compiled, and compares the runs."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from framefuse.backends.debug.copies import copy_arrays, is_array, is_tensor
from framefuse.backends.debug.tape import EndOfTape, Tape
from framefuse.graph.ir import Graph

# By bytes per real component, and relative to the largest value too: sums may be reordered.
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}


@attrs.frozen
class Fault:
    description: str
    cause: Exception | None = None  # what the backend raised, if it could not compile

    def is_like(self, other: Fault | None) -> bool:
        return other is not None and type(self.cause) is type(other.cause)


@attrs.frozen
class Run:
    outputs: tuple[Any, ...]
    error: BaseException | None
    inputs: tuple[Any, ...]  # as the run left them
    passed: list[tuple[Any, ...]]  # to each call on the tape


@attrs.frozen
class Trial:
    graph: Graph
    inputs: tuple[Any, ...]
    tape: Tape
    backend: Callable[..., Any]
    _compiled: weakref.WeakKeyDictionary[Graph, Any] = attrs.Factory(weakref.WeakKeyDictionary)

    def run(self, function: Callable[..., tuple[Any, ...]]) -> Run:
        inputs, passed = copy_arrays(self.inputs), self.tape.rewind()
        with warnings.catch_warnings():  # the real run has issued them; those that raise still do
            warnings.showwarning = lambda *args, **kwargs: None
            try:
                return Run(function(*inputs), None, inputs, passed)
            except (Exception, EndOfTape) as error:
                return Run((), error, inputs, passed)

    def fault(self) -> Fault | None:
        if self.graph not in self._compiled:
            try:
                self._compiled[self.graph] = self.backend(self.graph, copy_arrays(self.inputs))
            except Exception as error:
                summary = str(error).partition("\n")[0]
                return Fault(f"it raised {type(error).__name__}: {summary}", error)
        want, got = self.run(self.graph), self.run(self._compiled[self.graph])
        return next(map(Fault, _differences(self.graph, want, got)), None)


def _differences(graph: Graph, want: Run, got: Run) -> Iterator[str]:
    for expected, found in zip(want.passed, got.passed):
        yield from _each("operand {} of an effect", range(len(expected)), expected, found)
    if type(want.error) is not type(got.error):
        yield f"it raised {got.error!r} where replay raised {want.error!r}"
    if len(want.passed) != len(got.passed):
        yield f"it had {len(got.passed)} effects where replay had {len(want.passed)}"
    if want.outputs[:1] != got.outputs[:1] or len(want.outputs) != len(got.outputs):
        yield "it took another exit than replay"
    yield from _each("result {}", range(len(want.outputs)), want.outputs[1:], got.outputs[1:])
    names = [value.name or index for index, value in enumerate(graph.inputs)]
    yield from _each("input {}", names, want.inputs, got.inputs)


def _each(
    subject: str, names: Sequence[object], want: Sequence[Any], got: Sequence[Any]
) -> Iterator[str]:
    for name, expected, found in zip(names, want, got):
        if difference := _difference(expected, found):
            yield f"{subject.format(name)} {difference}"


def _difference(want: Any, got: Any) -> str | None:
    if type(want) is not type(got):
        return f"is a {type(got).__name__}, not a {type(want).__name__}"
    if is_tensor(want):
        if want.dtype != got.dtype:
            return f"is {got.dtype}, not {want.dtype}"
        size = want.element_size() // (1 + want.is_complex())
        return _array_difference(_on_host(want), _on_host(got), size)
    if isinstance(want, int):
        return None if want == got else f"is {got}, not {want}"
    if not is_array(want) and not isinstance(want, np.number | np.bool_ | float | complex):
        return None  # an opaque object, which both runs take from the tape
    want, got = (np.asarray(x.get() if hasattr(x, "get") else x) for x in (want, got))
    return _array_difference(want, got, want.real.itemsize)


def _on_host(tensor: Any) -> Any:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def _array_difference(want: Any, got: Any, component_bytes: int) -> str | None:
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind not in "biufc":
        return None
    same = want == got
    if want.dtype.kind in "fc":
        tolerance = _TOLERANCE.get(component_bytes, 0.0)
        with np.errstate(all="ignore"):
            floor = tolerance * float(np.abs(want[np.isfinite(want)]).max(initial=0))
            same |= np.isclose(got, want, tolerance, min(floor, 1e300), equal_nan=True)
    if same.all():
        return None
    index = tuple(map(int, np.argwhere(~same)[0]))
    return f"is {got[index]}{f' at {list(index)}' if index else ''}, not {want[index]}"
