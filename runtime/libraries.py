"""Load a shared library from its bytes."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import os
import weakref

from framefuse.runtime.errors import ToolchainError

_CLOSE_ON_EXEC = 1
_serial_numbers = itertools.count(1)


class Library:
    """Loaded native code. It is unloaded with this object, so keep that while the code may run.

    The code is mapped from memory. So it runs where folders are mounted ``noexec``, and nothing
    that happens to the disk cache afterwards can touch it.
    """

    def __init__(self, image: bytes) -> None:
        try:
            self._handle = _load_from_memory(image)
        except (AttributeError, OSError):  # not Linux, no /proc, or a policy against it
            self._handle = _load_from_file(image)
        weakref.finalize(self, _ctypes.dlclose, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        return _ctypes.dlsym(self._handle, symbol)


def _load_from_memory(image: bytes) -> int:
    # Builds of Python for old systems, such as conda's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"framefuse", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("no memory file")
    with open(descriptor, "wb") as file:
        file.write(image)
        file.flush()
        # The loader takes a path that it has seen for the library that it saw there, and
        # descriptors are reused. So spell each path differently: a serial number, in binary.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_serial_numbers):b}")
        return _open(f"{os.path.realpath('/proc/self')}/fd/{detour}{file.fileno()}")


def _load_from_file(image: bytes) -> int:
    import tempfile

    try:
        with tempfile.NamedTemporaryFile(prefix=f"framefuse-{next(_serial_numbers)}-") as file:
            file.write(image)
            file.flush()
            return _open(file.name)
    except OSError as error:
        raise ToolchainError(
            f"compiled code could not be loaded: {error}",
            remedy="set TMPDIR to a folder from which programs may run",
        ) from None


def _open(path: str) -> int:
    return _ctypes.dlopen(path, os.RTLD_NOW | os.RTLD_LOCAL)
