"""The CUDA driver: finding a usable GPU, loading kernels on it, and plain allocations."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import attrs

from framefuse.runtime import _cuda
from framefuse.runtime.errors import FramefuseError, ToolchainError

OLDEST_CAPABILITY = 80  # that Triton supports
_OLDEST_TOOLKIT = "12.0"
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 75, 76, 97  # device attributes
_MAX_DYNAMIC_SHARED = 8  # a function attribute
_DEFAULT_SHARED_BYTES = 48 * 1024
_WITHOUT_GPU = "use backend='c', or set TRITON_INTERPRET=1 to check kernels on the CPU"


class CudaError(FramefuseError):
    """The CUDA driver refused a call."""


def _open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = library = _open_library()
        except OSError:
            raise ToolchainError(
                f"No NVIDIA driver was found (libcuda.so.1): install one, or {_WITHOUT_GPU}."
            ) from None
        if result := library.cuInit(0):
            cause = "sees no GPU" if result == _NO_DEVICE else f"did not start (error {result})"
            raise ToolchainError(
                f"The NVIDIA driver {cause}: check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                f"or {_WITHOUT_GPU}."
            )
        self.require(_OLDEST_TOOLKIT)
        _cuda.bind(
            lambda name: ctypes.cast(getattr(library, name, 0), c_void_p).value or 0, CudaError
        )

    def require(self, toolkit: str) -> None:
        """A driver runs the kernel images of any toolkit of its own major version, or an older."""
        major, rest = divmod(self.ask(c_int, "cuDriverGetVersion"), 1000)
        if major < int(toolkit.partition(".")[0]):
            raise ToolchainError(
                f"The NVIDIA driver supports CUDA {major}.{rest // 10} but Triton's kernels need "
                f"CUDA {toolkit}: update the driver, or install a Triton built for an older CUDA."
            )

    def call(self, name: str, *arguments: Any) -> None:
        if result := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(result, byref(text))
            error = MemoryError if result == _OUT_OF_MEMORY else CudaError
            raise error(f"{name}: CUDA error {result}: {(text.value or b'unknown').decode()}")

    def ask(self, cls: Any, name: str, *arguments: Any) -> Any:
        """Call a function that answers through its first parameter."""
        answer = cls()
        self.call(name, byref(answer), *arguments)
        return answer.value


_driver = functools.cache(_Driver)


@attrs.frozen
class Device:
    index: int
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    context: int  # the primary one, which the array libraries use too
    driver: _Driver

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            self.driver.ask(c_void_p, "cuCtxPopCurrent_v2")


@functools.cache
def device(index: int) -> Device:
    """That GPU, or a `ToolchainError` that says in one sentence why it cannot be used."""
    driver = _driver()
    handle = driver.ask(c_int, "cuDeviceGet", index)
    text = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", text, len(text), handle)
    name = text.value.decode(errors="replace")
    major, minor, multiprocessors, shared_bytes = (
        driver.ask(c_int, "cuDeviceGetAttribute", attribute, handle)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_OPT_IN)
    )
    if 10 * major + minor < OLDEST_CAPABILITY:
        raise ToolchainError(
            f"{name} has compute capability {major}.{minor} but Triton needs "
            f"{OLDEST_CAPABILITY / 10} or newer: use a newer GPU, or backend='eager' on this one."
        )
    context = driver.ask(c_void_p, "cuDevicePrimaryCtxRetain", handle)
    return Device(index, name, 10 * major + minor, multiprocessors, shared_bytes, context, driver)


def current_device() -> Device:
    """The GPU that this thread has chosen, or else the first."""
    has_context = _driver().ask(c_void_p, "cuCtxGetCurrent")
    return device(_driver().ask(c_int, "cuCtxGetDevice") if has_context else 0)


def _release(gpu: Device, name: str, handle: Any) -> None:
    with contextlib.suppress(CudaError), gpu.current():  # a forked child has no context
        gpu.driver.call("cuCtxSynchronize")
        gpu.driver.call(name, handle)


class Module:
    """A loaded kernel image with one entry point. It is unloaded with this object."""

    def __init__(self, gpu: Device, image: bytes, entry: str, shared_bytes: int, toolkit: str):
        gpu.driver.require(toolkit)
        with gpu.current():
            handle = c_void_p(gpu.driver.ask(c_void_p, "cuModuleLoadData", image))
            weakref.finalize(self, _release, gpu, "cuModuleUnload", handle).atexit = False
            self.function: int = gpu.driver.ask(
                c_void_p, "cuModuleGetFunction", handle, entry.encode()
            )
            if shared_bytes > _DEFAULT_SHARED_BYTES:
                function = c_void_p(self.function)
                gpu.driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)


class Allocation:
    """Device memory for when no array library has a pool to offer. Freed with this object."""

    def __init__(self, gpu: Device, size: int) -> None:
        with gpu.current():
            self.address: int = gpu.driver.ask(c_uint64, "cuMemAlloc_v2", c_size_t(max(size, 1)))
        weakref.finalize(self, _release, gpu, "cuMemFree_v2", c_uint64(self.address)).atexit = False


def plain_queue(gpu: Device, replays: _cuda.Replays | None) -> _cuda.Queue:
    """A queue on the default stream, with memory straight from the driver."""
    allocate, address = functools.partial(Allocation, gpu), operator.attrgetter("address")
    return _cuda.Queue(gpu.context, 0, allocate, address, address, replays)
