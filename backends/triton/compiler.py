"""Triton source to a kernel image: in worker processes, through the disk cache, with no GPU."""

from __future__ import annotations

import functools
import importlib.util
import os
import pickle
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from framefuse.backends.triton.source import KernelSource
from framefuse.runtime import diskcache, workers
from framefuse.runtime.errors import ToolchainError

OVERLAPS_FROM = 90  # the compute capability from which a kernel can wait for the one before it
_OLDEST_TRITON = (3, 6)
_REMEDY = "install the extra with pip install 'framefuse[gpu]'"

# The float32 instructions that have a variant which flushes denormals to zero, as CuPy's do.
_FLUSHABLE = re.compile(
    r"(?<![\w.])((?:add|sub|mul|fma|div|sqrt|rcp|min|max|neg|abs|setp|cvt)(?:\.(?:rn|r[zmpn]i|[a-z]{2,3}))?)"
    r"(?<!\.ftz)((?:\.NaN)?(?:\.f32(?:x2|\.f32|\.f64)?|\.f64\.f32))\s"
)


class Image(NamedTuple):
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    toolkit: str  # the CUDA version of the assembler


@functools.cache
def triton_version() -> str:
    """Found without importing Triton, which only the workers and the interpreter need."""
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:
        raise ToolchainError(f"The triton backend needs Triton, which is missing: {_REMEDY}.")
    with open(found.origin, encoding="utf-8") as module:
        match = re.search(r"__version__ = ['\"]((\d+)\.(\d+)[^'\"]*)", module.read())
    if match is None or (int(match[2]), int(match[3])) < _OLDEST_TRITON:
        needed = ".".join(map(str, _OLDEST_TRITON))
        have = match[1] if match else "of an unknown version"
        raise ToolchainError(f"Triton is {have} but {needed} or newer is needed: {_REMEDY}.")
    return match[1]


def compile_sources(sources: Sequence[KernelSource], capability: int) -> list[Image]:
    keys = [("triton", triton_version(), str(capability), repr(source)) for source in sources]

    def build(missing: Sequence[int]) -> list[bytes]:
        jobs = [(sources[position], capability) for position in missing]
        return workers.run_jobs(f"{__name__}:_build", jobs)

    return [Image(*pickle.loads(built)) for built in diskcache.get_or_build_many(keys, build)]


def expect_sources(count: int) -> None:
    """Lets workers import Triton while the kernels are being planned."""
    workers.prepare(f"{__name__}:_import_triton", count)


def _import_triton() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    importlib.import_module("triton.backends.nvidia.compiler")


def _build(source: KernelSource, capability: int) -> bytes:
    try:
        stages, metadata = lower(source, capability)
    except RuntimeError:
        stages, metadata = _lower_with_every_conversion(source, capability)
    from triton.backends.nvidia.compiler import get_ptxas

    threads, toolkit = 32 * metadata.get("num_warps", source.warps), get_ptxas(capability).version
    return pickle.dumps((stages["cubin"], metadata["name"], threads, metadata["shared"], toolkit))


def _lower_with_every_conversion(source: KernelSource, capability: int) -> Any:
    """Slower code. Triton's pass that removes conversions of layout fails on a few kernels."""
    from unittest import mock

    from triton._C.libtriton import passes

    with mock.patch.object(passes.ttgpuir, "add_remove_layout_conversions", lambda manager: None):
        return lower(source, capability)


def lower(source: KernelSource, capability: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The output of each of Triton's stages, and its metadata. Call this only in a worker.

    `triton.compile` would run the same stages, but it first hashes its whole installation, which
    takes a second, and it leaves files in a cache of its own.
    """
    _import_triton()
    import triton
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend
    from triton.language.extra import cuda, libdevice

    names = {"jit": triton.jit, "tl": tl, "libdevice": libdevice}
    names |= {"fold": tl.reduce, "scan": tl.associative_scan, "cuda": cuda}
    names["COMPILED"] = tl.constexpr(True)
    function = source.define(names | {"OVERLAPS": tl.constexpr(capability >= OVERLAPS_FROM)})
    aligned = {(i,): [["tt.divisibility", 16]] for i, known in enumerate(source.aligned) if known}
    program = ASTSource(function, dict(zip(function.arg_names, source.signature)), attrs=aligned)
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {
            "num_warps": source.warps,
            "num_stages": source.pipeline_stages,
            "maxnreg": source.most_registers,
            "enable_fp_fusion": False,
            "enable_reflect_ftz": source.flush_denormals,
            "sanitize_overflow": False,
        }
    )
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    module = program.make_ir(target, options, generators, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, program.language)
    outputs, metadata = {}, {"target": target, **vars(options)}
    for name, stage in stages.items():
        module = stage(module, metadata)
        if name == "ptx" and source.flush_denormals:
            module = _FLUSHABLE.sub(r"\1.ftz\2 ", module)
        outputs[name] = module if isinstance(module, str | bytes) else None
    assert not metadata["global_scratch_size"], "launches pass no scratch memory"
    return outputs, metadata
