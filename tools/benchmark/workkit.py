"""The `workload` decorator that workload files import, and the contenders that run them."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

FILES = [
    Path(__file__).resolve().parent / "workloads" / f"{stem}.py"
    for stem in ("fusion", "stencils", "loops", "programs", "library")
]
# Pointed at an empty folder, these give every contender a cold start.
CACHE_VARIABLES = ["TMPDIR", "XDG_CACHE_HOME"] + [
    f"{name}_CACHE_DIR" for name in ("FRAMEFUSE", "NUMBA", "TORCHINDUCTOR", "TRITON")
]

Builder = Callable[[np.random.Generator, float], tuple[Any, ...]]
Function = Callable[..., Any]
Program = TypeVar("Program", bound=Function)


@dataclass(frozen=True)
class Workload:
    fn: Function
    builder: Builder
    gpu: bool
    rtol: float | None

    @property
    def name(self) -> str:
        return f"{self.fn.__module__}::{self.fn.__name__}"

    def make(self, scale: float = 1, seed: int = 0) -> tuple[Any, ...]:
        """The arguments of one call; the work grows about in proportion to `scale`."""
        return self.builder(np.random.default_rng(seed), scale)


WORKLOADS: dict[str, Workload] = {}


def workload(
    builder: Builder, *, gpu: bool = False, rtol: float | None = None
) -> Callable[[Program], Program]:
    """Register a program and hand it back unchanged.

    builder: takes a seeded generator and a scale, returns the positional arguments.
    gpu: sensible on a GPU, with CuPy arrays for arguments and `np` functions dispatching on them.
    rtol: replaces the per-dtype tolerance.
    """

    def register(fn: Program) -> Program:
        entry = Workload(fn, builder, gpu, rtol)
        WORKLOADS[entry.name] = entry
        return fn

    return register


def load_workloads(paths: Iterable[Path] = FILES) -> dict[str, Workload]:
    """Import these workload files, and return every workload registered so far, by name."""
    for path in paths:
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        importlib.import_module(path.stem)
    return WORKLOADS


def side(length: int, scale: float, power: int = 1) -> int:
    """`length`, stretched so that work of order `length ** power` grows by `scale`."""
    return round(length * float(scale ** (1 / power)))


@dataclass(frozen=True)
class Contender:
    """One way to run a program. `wrap` may rewrite its module, so use a process per program.

    place: converts the arguments before the clock starts.
    strict: types and dtypes must match NumPy's, not only the values.
    """

    wrap: Callable[[Function], Function]
    place: Callable[[Any], Any] = lambda args: args
    strict: bool = False


def _compile_with(package: str, fn: Function) -> Any:
    return importlib.import_module(package).compile(fn)


def njit(fn: Function, **options: bool) -> Any:
    """Numba's version of a program, and of the helpers in its module."""
    decorate = importlib.import_module("numba").njit(**options)
    for name, value in list(fn.__globals__.items()):
        if inspect.isfunction(value) and value.__module__ == fn.__module__:
            fn.__globals__[name] = decorate(value)
    return decorate(fn)


def _jax_jit(fn: Function) -> Function:
    """Arrays and floats are traced, in containers and dataclasses too; the rest is static."""
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    fn.__globals__["np"] = jax.numpy
    for value in fn.__globals__.values():
        if is_dataclass(value):
            jax.tree_util.register_dataclass(value)
    traced: Any = None

    def call(*args: Any) -> Any:
        nonlocal traced
        leaves, tree = jax.tree.flatten(args)
        if traced is None:
            static = [i for i, x in enumerate(leaves) if not isinstance(x, jax.Array | float)]
            traced = jax.jit(lambda *flat: fn(*tree.unflatten(flat)), static_argnums=static)
        return jax.block_until_ready(traced(*leaves))

    return call


def _jax_arrays(args: Any) -> Any:
    jax = importlib.import_module("jax")
    placed = jax.tree.map(lambda x: jax.numpy.array(x) if isinstance(x, np.ndarray) else x, args)
    return jax.block_until_ready(placed)


# Keyed by the package that must be importable; the fastest valid variant counts.
CONTENDERS: dict[str, list[Contender]] = {
    "numpy": [Contender(lambda fn: fn, strict=True)],
    "framefuse": [Contender(partial(_compile_with, "framefuse"), strict=True)],
    "numba": [Contender(partial(njit, parallel=parallel)) for parallel in (False, True)],
    "torch": [Contender(partial(_compile_with, "torch"))],
    "jax": [Contender(_jax_jit, place=_jax_arrays)],
}
