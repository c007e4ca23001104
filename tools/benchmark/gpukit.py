"""The contenders on a GPU, how arguments get there, and how results are judged and timed."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import io
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from compare import RTOL, Comparison, Mismatch
from processes import Processes
from results import Result, Row, ValuesOnly
from workkit import CONTENDERS, Function

_LARGE = 1 << 18  # elements; fewer are compared on the host


@functools.cache
def has_gpu() -> bool:
    try:
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


def convert_arrays(structure: Any, is_array: Callable[[Any], bool], convert: Function) -> Any:
    """A deep copy of any objects, with each array in them converted once."""
    converted: dict[int, Any] = {}

    class Taker(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if is_array(item) and id(item) not in converted:
                converted[id(item)] = convert(item)
            return id(item) if is_array(item) else None

    class Giver(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return converted[key]

    stream = io.BytesIO()
    Taker(stream).dump(structure)
    return Giver(io.BytesIO(stream.getvalue())).load()


def to_device(structure: Any, place: Function) -> Any:
    return convert_arrays(structure, lambda item: type(item) is np.ndarray, place)


def is_on_device(item: Any) -> bool:
    library = type(item).__module__.partition(".")[0]
    return library in ("cupy", "jaxlib", "torch") and hasattr(item, "shape")


def to_host(structure: Any) -> Any:
    def fetch(array: Any) -> Any:
        if hasattr(array, "get"):
            return array.get()
        return np.asarray(array.cpu() if hasattr(array, "cpu") else array)

    return convert_arrays(structure, is_on_device, fetch)


def check_on_device(want: Any, got: Any, rtol: float | None, strict: bool) -> None:
    """As `Comparison` if `strict`, or else as `ValuesOnly`. Large arrays stay where they are."""
    on_host = (Comparison if strict else ValuesOnly)(rtol=rtol)

    class Walk(type(on_host)):
        def check(self, want: Any, got: Any, at: str = "result") -> None:
            if not (is_on_device(want) or is_on_device(got)):
                super().check(want, got, at)
            elif strict and type(want) is not type(got):
                raise Mismatch(f"{at}: {type(want)} expected, got {type(got)}")
            elif not _agree_on_device(want, got, rtol, strict):
                on_host.check(to_host(want), to_host(got), at)

    Walk(rtol=rtol).check(want, got)


def _agree_on_device(want: Any, got: Any, rtol: float | None, strict: bool) -> bool:
    """Whether two large arrays are sure to pass. If not, the host judges and says where."""
    if getattr(want, "size", 0) < _LARGE or want.shape != getattr(got, "shape", None):
        return False
    cupy = importlib.import_module("cupy")
    want, got = (cupy.from_dlpack(a) if is_on_device(a) else cupy.asarray(a) for a in (want, got))
    if strict and want.dtype != got.dtype:
        return False
    if want.dtype.kind not in "fc":
        return bool((want == got).all())
    rtol, scale = rtol or RTOL[want.real.dtype.itemsize], float(abs(want).max())
    return math.isfinite(scale) and float(abs(want - got).max()) <= rtol * scale


def wait() -> None:
    """Until the GPU has done all that any library has asked of it."""
    importlib.import_module("cupy").cuda.runtime.deviceSynchronize()


def seconds_of(call: Callable[[], Any], repeats: int = 1) -> float:
    """The host's time for one call, from an idle GPU to an idle GPU."""
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


@dataclass(frozen=True)
class GpuContender:
    """`place` moves one NumPy array to the GPU, and `clone` copies one that is there."""

    wrap: Callable[[Function], Function]
    place: Function
    clone: Function = lambda array: array.copy()


def _cupy_array(array: Any) -> Any:
    return importlib.import_module("cupy").asarray(array)


def _jax_jit(fn: Function) -> Function:
    importlib.import_module("jax").config.update("jax_default_matmul_precision", "highest")
    return CONTENDERS["jax"][0].wrap(fn)


def _framefuse(fn: Function) -> Function:
    framefuse = importlib.import_module("framefuse")
    framefuse.config.suppress_errors = False
    return framefuse.compile(fn)


def _torch_compile(fn: Function) -> Function:
    torch = importlib.import_module("torch")
    # Under `torch.device("cuda")`, which is a function mode, Dynamo fails on NumPy's operators.
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    return torch.compile(torch.compiler.wrap_numpy(fn))


# Keyed by the package that must be importable. Nobody is allowed TF32.
GPU_CONTENDERS = {
    "cupy": GpuContender(lambda fn: fn, _cupy_array),
    "framefuse": GpuContender(_framefuse, _cupy_array),
    "jax": GpuContender(_jax_jit, CONTENDERS["jax"][0].place),
    "torch": GpuContender(
        _torch_compile,
        lambda array: importlib.import_module("torch").from_numpy(array).cuda(),
        lambda tensor: tensor.clone(),
    ),
}


def measure_all(
    script: Sequence[str], pairs: Mapping[str, Sequence[str]], args: argparse.Namespace
) -> Iterator[tuple[str, Row]]:
    """A row for each name, from a child process for each of its contenders, `args.jobs` at once."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if args.jobs > 1:  # or each would start as many threads as there are cores
        for name in ("TORCHINDUCTOR_COMPILE_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, "1")
    processes, pool = Processes(args.timeout, args.verbose), ThreadPoolExecutor(args.jobs)

    def measure(name: str, contender: str) -> Result:
        if importlib.util.find_spec(contender.split()[0]) is None:
            return Result("missing")
        return processes.measure([*script, "--child", name, contender])

    order = [(name, contender) for name in pairs for contender in pairs[name]]
    if args.jobs > 1:  # the slowest to compile start first
        order.sort(key=lambda pair: not pair[1].startswith("torch"))
    pending = {pair: pool.submit(measure, *pair) for pair in order}
    try:
        for name, contenders in pairs.items():
            yield name, {contender: pending[name, contender].result() for contender in contenders}
    finally:
        pool.shutdown(cancel_futures=True)
