"""Turn C source into a loaded library, with the system's compiler, for this CPU."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import platform
import shlex
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from framefuse.runtime.processes import run_all

_THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_COMPILE = ("-pipe", "-fPIC", _THIS_CPU)
_LINK = ("-shared", "-nostdlib")
_LIBRARIES = ("-lm", "-lc", "-lgcc")


class Library:
    """Loaded native code. It is unloaded with this object, so keep that while the code may run."""

    def __init__(self, path: str) -> None:
        self._handle = ctypes.CDLL(path)._handle
        weakref.finalize(self, _ctypes.dlclose, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        return _ctypes.dlsym(self._handle, symbol)


def build_library(source: str | Sequence[str], flags: Sequence[str] = ()) -> Library:
    """Compile and load one translation unit, or several, which are compiled in parallel."""
    units = [source] if isinstance(source, str) else list(source)
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_COMPILE]
    with tempfile.TemporaryDirectory(prefix="framefuse-") as folder:
        inputs = [f"unit{index}.c" for index in range(len(units))]
        for name, unit in zip(inputs, units):
            Path(folder, name).write_text(unit, encoding="utf-8")
        if len(units) > 1:
            run_all([[*compiler, *flags, "-c", name] for name in inputs], folder)
            inputs = [name.removesuffix(".c") + ".o" for name in inputs]
        run_all([[*compiler, *_LINK, *inputs, *flags, *_LIBRARIES, "-o", "library.so"]], folder)
        return Library(os.path.join(folder, "library.so"))
