"""The text of a Triton kernel, and how it becomes a function."""

from __future__ import annotations

import functools
import hashlib
import linecache
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs


@attrs.frozen
class KernelSource:
    """All that the compiler needs.

    text: functions that use `jit`, `tl`, `libdevice`, `cuda`, `fold`, `scan` and the flags of
        `intrinsics`.
    entry: the name of the function that is launched, which profilers show.
    signature: the Triton type of each parameter, such as "*fp32" or "i64".
    aligned: for each parameter, whether it is a multiple of 16 (of 16 bytes, for a pointer).
    """

    text: str
    entry: str
    signature: tuple[str, ...]
    aligned: tuple[bool, ...]
    warps: int
    pipeline_stages: int = 1
    most_registers: int | None = None
    flush_denormals: bool = False

    def __str__(self) -> str:
        return f"# {self.entry}({', '.join(self.signature)}), {self.warps} warps\n{self.text}"

    def define(self, names: Mapping[str, Any]) -> Any:
        """The entry point. Triton reads a function's source again, so `linecache` must have it."""
        filename = f"<framefuse kernel {digest(self.text)}>"
        linecache.cache[filename] = (len(self.text), None, self.text.splitlines(True), filename)
        namespace = {**names, "__name__": "framefuse_kernel"}
        exec(compile(self.text, filename, "exec", dont_inherit=True), namespace)
        return namespace[self.entry]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def function_text(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines) or "    pass\n"
    return f"@jit\ndef {name}({', '.join(parameters)}):\n{body}"


def with_intrinsics(functions: Iterable[str]) -> str:
    """These functions, after the intrinsics that they use."""
    texts = list(functions)
    unused = dict(_intrinsics())
    for text in texts:  # which grows, so that intrinsics bring along their own
        names = re.findall(r"(?<![\w.])\w+", text)
        texts += [unused.pop(name) for name in dict.fromkeys(names) if name in unused]
    return "\n\n".join(reversed(texts))


@functools.cache
def _intrinsics() -> dict[str, str]:
    text = Path(__file__).with_name("intrinsics.py").read_text(encoding="utf-8")
    functions = re.finditer(r"@jit\ndef (\w+).*\n(?: .*\n)+", text)
    return {match[1]: match[0] for match in functions}
