"""Check this installation, and run a kernel on each backend."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import framefuse
from framefuse._cli import cache
from framefuse.runtime import cpu, diskcache, toolchain
from framefuse.runtime.config import config
from framefuse.runtime.errors import FramefuseError, ToolchainError

_PACKAGES = re.compile(
    r"(numpy|bytecode|attrs|platformdirs|cloudpickle|scipy|triton|torch|cupy.*)-[^-]+$"
)
_VECTOR_FEATURES = ("sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "asimd", "sve")
_REPORT_IT = "Run again with FRAMEFUSE_VERBOSE=1, and send the output with a bug report."


@attrs.frozen
class Finding:
    name: str
    status: str  # "ok", "absent" for something optional, or "fault"
    detail: str  # with the remedy, unless all is well


class _Absent(Exception):
    """Something optional is not there."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(arguments: argparse.Namespace) -> int:
    findings = []
    for name, check in _checks().items():
        findings.append(finding := _examine(name, check))
        if not arguments.json:
            print(f"{finding.status:<7}{finding.name:<16}{finding.detail}", flush=True)
    is_well = all(finding.status != "fault" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": is_well, "checks": list(map(attrs.asdict, findings))}, indent=2))
    return 0 if is_well else 1


def _checks() -> dict[str, Callable[[], str]]:
    facts = {
        "python": _python,
        "packages": _packages,
        "settings": _settings,
        "cpu": _cpu,
        "threads": _threads,
        "blas": _blas,
        "c compiler": _compiler,
        "cache": _cache,
        "gpu": _gpu,
        "ptxas": _ptxas,
    }
    names = (name for name in framefuse.list_backends() if name not in ("auto", "debug"))
    return facts | {f"backend {name}": functools.partial(_backend, name) for name in names}


def _examine(name: str, check: Callable[[], str]) -> Finding:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a backend that prints would spoil the JSON
            return Finding(name, "ok", check())
    except _Absent as absent:
        return Finding(name, "absent", str(absent))
    except Exception as error:
        if config.verbose:
            traceback.print_exc()
        known = isinstance(error, FramefuseError)
        detail = str(error) if known else f"{type(error).__name__}: {error}. {_REPORT_IT}"
        return Finding(name, "fault", detail)


def _python() -> str:
    return f"{platform.python_version()} on {platform.platform()}, {sys.executable}"


def _packages() -> str:
    installed = (f"{d.name}-{d.version}".lower() for d in importlib.metadata.distributions())
    relevant = sorted(set(filter(_PACKAGES.match, installed)))
    return ", ".join([f"framefuse-{framefuse.__version__}", *relevant])


def _settings() -> str:
    framefuse.get_backend(config.backend)
    if config.disable:
        raise _Absent("nothing is compiled while FRAMEFUSE_DISABLE is on. Unset it.")
    given = (name for name in sorted(os.environ) if name.startswith("FRAMEFUSE_"))
    return " ".join(f"{name}={os.environ[name]}" for name in given) or "the defaults"


def _cpu() -> str:
    return " ".join([f"{cpu.model()}:", *(f for f in _VECTOR_FEATURES if f in cpu.features())])


def _threads() -> str:
    return f"{cpu.thread_count()}, on {cpu.usable_cores()} usable cores"


def _blas() -> str:
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    if not blas.get("found"):
        raise _Absent("NumPy has no BLAS, so matrix products are slow. Install NumPy's own wheel.")
    return f"{blas.get('name')} {blas.get('version')}"


def _output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=config.compile_timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{error}. Reinstall it, or name another.") from None
    return done.stdout.decode(errors="replace")


def _compiler() -> str:
    command = toolchain.find_compiler()
    with config.patch(disk_cache=False):
        toolchain.build_library("int probe(void) { return 0; }")
    version = _output_of(*command, "--version").partition("\n")[0]
    return f"{command[0]}: {version}"


def _cache() -> str:
    if not config.disk_cache:
        raise _Absent("turned off, so every process compiles anew. Unset FRAMEFUSE_DISK_CACHE.")
    if problem := diskcache.diagnose():
        raise FramefuseError(problem)
    return cache.describe()


def _driver_version() -> tuple[int, int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise _Absent("no NVIDIA driver; only GPU code needs one.") from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _gpu() -> str:
    major, minor = _driver_version()
    from framefuse.runtime.cuda.driver import current_device

    gpu = current_device()
    return f"{gpu.name}, sm_{gpu.capability}; the driver supports CUDA {major}.{minor}"


def _triton_folder() -> Path:
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:
        raise _Absent("Triton is not installed. For GPU code: pip install 'framefuse[gpu]'.")
    return Path(found.origin).parent


def _ptxas() -> str:
    path = os.environ.get("TRITON_PTXAS_PATH") or _triton_folder() / "backends/nvidia/bin/ptxas"
    release = re.search(r"release (\d+)\.\d+", _output_of(str(path), "--version"))
    if release is None:
        raise FramefuseError(f"{path} gave no version. Reinstall Triton.")
    with contextlib.suppress(_Absent):
        if (driver := _driver_version()[0]) < int(release[1]):
            raise FramefuseError(
                f"CUDA {release[0]} makes kernels that this CUDA {driver} driver cannot load. "
                "Update the driver, or set TRITON_PTXAS_PATH to an older ptxas."
            )
    return f"CUDA {release[0]}, {path}"


def _probe(x: Any, y: Any) -> Any:
    return (x * y + 1.0).max(axis=1)


def _backend(name: str) -> str:
    if name == "triton":
        _triton_folder()
        if os.environ.get("TRITON_INTERPRET") != "1":
            _driver_version()
    x = np.arange(4096, dtype=np.float32).reshape(64, 64)
    start, graphs = time.perf_counter(), framefuse.stats().graphs
    with config.patch(suppress_errors=False, disk_cache=False, background=False, disable=False):
        result = framefuse.compile(_probe, backend=name, fullgraph=True)(x, x)
    if framefuse.stats().graphs == graphs:
        raise FramefuseError("nothing was compiled. Turn off the debugger or coverage tool.")
    if not np.array_equal(result, _probe(x, x)):
        raise FramefuseError(f"a kernel gave a wrong result. {_REPORT_IT}")
    return f"compiled and ran a kernel in {time.perf_counter() - start:.2f} s"
