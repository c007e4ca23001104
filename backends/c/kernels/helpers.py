"""The part of the C library in `library/` that a translation unit uses.

The library is a sequence of definitions between blank lines, which need no declarations. One whose
name ends in `_T` is generic: it exists for each dtype on the last `// for` line above it. One whose
name ends in `_N_T` also exists for each dtype N that a lane of T can hold. `_words` lists what
stands for the dtype in their text.
"""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from framefuse.backends.c.kernels.machine import Machine, this_machine
from framefuse.backends.c.kernels.spelling import DType, c_type, component, suffix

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
_DEFINED_NAME = re.compile(r"\b(ff_\w+)(?:[(;]| __attribute__)")
_COMMENT = re.compile(r"/\*.*?\*/\n?", re.DOTALL)
_WORD = re.compile(r"LIBM\((\w+)\)|\b[A-Z][A-Z_]*\b|(?<=[a-z0-9])(?:_N)?_[TSUR]\b|<\w+>")
_X86_LETTERS = {1: "b", 2: "w", 4: "d", 8: "q"}


class _Source(NamedTuple):
    code: str
    suffixes: tuple[str, ...]
    same_width: bool


def prelude(source: str, machine: Machine | None = None) -> str:
    """The types and functions that `source` names, each after those that it needs."""
    machine = machine or this_machine()
    found: list[str] = []
    seen: set[str] = set()

    def visit(text: str) -> None:
        for name in _NAME.findall(text):
            if name not in seen:
                seen.add(name)
                if (code := _definition(name, machine)) is not None:
                    visit(code)
                    found.append(code)

    visit(source)
    return "\n".join([(_LIBRARY / "preamble.h").read_text(encoding="utf-8"), *found, ""])


@functools.cache
def _definition(name: str, machine: Machine) -> str | None:
    sources = _sources(machine)
    if name in sources:
        return sources[name][-1].code
    if name.startswith("ff_borrowed_"):  # `borrowing.py` fills it in; the units share one
        return f"__attribute__((weak)) ff_inner_loop {name};"
    stem, _, last = name.rpartition("_")
    for source in reversed(sources.get(f"{stem}_T", [])):
        if last in source.suffixes:
            return _instantiate(source.code, _words(_DTYPES[last], _DTYPES[last], machine))
    stem, _, first = stem.rpartition("_")
    for source in reversed(sources.get(f"{stem}_N_T", [])):
        same_width = first[1:] == last[1:]
        if last in source.suffixes and (same_width or not source.same_width):
            return _instantiate(source.code, _words(_DTYPES[last], _DTYPES[first], machine))
    return None


@functools.cache
def _sources(machine: Machine) -> dict[str, list[_Source]]:
    """By name; of two for one dtype, the later one holds."""
    paths = sorted([*_LIBRARY.glob("scalar/*.c"), *_LIBRARY.glob("vector/*.c")])
    sources: dict[str, list[_Source]] = {}
    for path in (*paths, *_LIBRARY.glob(f"machines/{machine.name}.c")):
        heading: tuple[str, ...] = ()
        for block in _COMMENT.sub("", path.read_text(encoding="utf-8")).split("\n\n"):
            code = block.strip()
            if code.startswith("// for "):
                heading = tuple(code.split())
            elif match := _DEFINED_NAME.search(code):
                sources.setdefault(match[1], []).append(_Source(code, heading, "same" in heading))
    return sources


def _instantiate(code: str, words: dict[str, str]) -> str:
    return _WORD.sub(
        lambda match: words["LIBM"] % match[1] if match[1] else words.get(match[0], match[0]), code
    )


@functools.cache
def _words(dtype: DType, narrow: DType, machine: Machine) -> dict[str, str]:
    real = component(dtype)
    bits, single = 8 * real.itemsize, real.itemsize == 4
    lanes = machine.vector_bytes // real.itemsize
    words = {
        "T": c_type(dtype),
        "N": c_type(narrow),
        "R": c_type(real),  # the real part
        "S": f"int{bits}_t",
        "U": f"uint{bits}_t",
        "W": f"uint{max(bits, 32)}_t",  # unsigned, and not promoted by C
        "_T": f"_{suffix(dtype)}",
        "_N_T": f"_{suffix(narrow)}_{suffix(dtype)}",
        "_R": f"_{suffix(real)}",
        "_S": f"_i{bits}",
        "_U": f"_u{bits}",
        "V": f"ff_vector_{suffix(dtype)}",
        "VR": f"ff_vector_{suffix(real)}",
        "VS": f"ff_vector_i{bits}",
        "VU": f"ff_vector_u{bits}",
        "M": f"ff_mask_i{bits}",
        "MASK_BITS": f"uint{lanes}_t",
        "ALL": f"ff_vsplat_{suffix(dtype)}",
        "LANES": str(lanes),
        "IOTA": ", ".join(map(str, range(lanes))),
        "BITS": str(bits),
        "MANTISSA": "23" if single else "52",
        "BIAS": "127" if single else "1023",
        "ROUNDER": "0x1.8p23" if single else "0x1.8p52",  # adding it rounds to a whole number
        "LIBM": "__builtin_%sf" if single else "__builtin_%s",
    }
    return words | _mnemonics(real, component(narrow))


def _mnemonics(lane: DType, narrow: DType) -> dict[str, str]:
    """The parts of the names of instructions that depend on the dtype."""
    letter, narrow_letter = _X86_LETTERS[lane.itemsize], _X86_LETTERS[narrow.itemsize]
    if narrow.itemsize == lane.itemsize:
        load = store = f"vmovdqu{8 * lane.itemsize}"
    else:
        extension = "sx" if narrow.kind == "i" else "zx"
        load = "vcvtps2pd" if lane.kind == "f" else f"vpmov{extension}{narrow_letter}{letter}"
        store = f"vpmov{letter}{narrow_letter}"
    return {
        "<lane>": letter,
        "<float>": "ps" if lane.itemsize == 4 else "pd",
        "<scalar>": "ss" if lane.itemsize == 4 else "sd",
        "<narrow>": "ps" if narrow.itemsize == 4 else "pd",
        "<sign>": "u" if lane.kind == "u" else "s",
        "<u>": "u" if lane.kind == "u" else "",
        "<load>": load,
        "<store>": store,
        "<shape>": "4s" if lane.itemsize == 4 else "2d",
    }
