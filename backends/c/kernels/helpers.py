"""The part of the C library in `library/` that a translation unit uses.

The library is a sequence of definitions between blank lines. One whose name ends in `_T` is
generic: it exists for the dtypes named by the last `// for` line above it, and is written with

    T       the C type                  BITS      its width
    S, U    integers of that width      W         an unsigned type that C does not promote
    R       the type of the real part   LIBM(f)   libm's `f` for R

Other definitions are reached as `ff_name_T` or `ff_name_R`, and need no declaration.
"""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from framefuse.backends.c.kernels.spelling import c_type, component, suffix

FLAGS: tuple[str, ...] = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-fno-tree-slp-vectorize",
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-fno-plt",
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
)

_LIBRARY = Path(__file__).with_name("library")
_DTYPES = {suffix(dtype): dtype for dtype in map(np.dtype, "?bhiqBHIQefdFD")}
_NAME = re.compile(r"\bff_\w+")
_COMMENT = re.compile(r"/\*.*?\*/\n?", re.DOTALL)
_PLACEHOLDER = re.compile(r"\b(?:[TSUWR]|BITS)\b|_[TR]\b|LIBM\((\w+)\)")


def prelude(source: str) -> str:
    """The types and functions that `source` names, each after those that it needs."""
    found: dict[str, str] = {}
    seen: set[str] = set()

    def visit(text: str) -> None:
        for name in _NAME.findall(text):
            if name not in seen:
                seen.add(name)
                if (code := definition(name)) is not None:
                    visit(code)
                    found[name] = code

    visit(source)
    return "\n".join([_read("preamble.h"), *found.values(), ""])


@functools.cache
def definition(name: str) -> str | None:
    entry = _definitions().get(name)
    if entry is None:
        return None
    code, dtype = entry
    code = _COMMENT.sub("", code)
    return code if dtype is None else _instantiate(code, dtype)


@functools.cache
def _read(filename: str) -> str:
    return (_LIBRARY / filename).read_text(encoding="utf-8")


@functools.cache
def _definitions() -> dict[str, tuple[str, np.dtype[Any] | None]]:
    table: dict[str, tuple[str, np.dtype[Any] | None]] = {}
    for path in sorted(_LIBRARY.glob("*.c")):
        suffixes: list[str] = []
        for code in _read(path.name).strip().split("\n\n"):
            if code.startswith("// for "):
                suffixes = code.split()[2:]
            elif (name := _defined_name(code)).endswith("_T"):
                table |= {name[:-1] + each: (code, _DTYPES[each]) for each in suffixes}
            elif name:
                table[name] = code, None
    return table


def _defined_name(code: str) -> str:
    """The first name that is called or ends a typedef; none in a lone comment."""
    match = re.search(r"\b(ff_\w+)[(;]", _COMMENT.sub("", code))
    return match[1] if match else ""


def _instantiate(code: str, dtype: np.dtype[Any]) -> str:
    bits, real = 8 * dtype.itemsize, component(dtype)
    words = {
        "T": c_type(dtype),
        "S": f"int{bits}_t",
        "U": f"uint{bits}_t",
        "W": f"uint{max(bits, 32)}_t",
        "R": c_type(real),
        "BITS": str(bits),
        "_T": f"_{suffix(dtype)}",
        "_R": f"_{suffix(real)}",
    }
    ending = "f" if real.itemsize == 4 else ""
    return _PLACEHOLDER.sub(
        lambda match: f"__builtin_{match[1]}{ending}" if match[1] else words[match[0]], code
    )
