from collections.abc import Callable
from typing import Any

OPERATIONS: str  # of a `Loop`, in the order of their numbers and between spaces

def bind(address_of: Callable[[str], int], error: type[Exception], /) -> None:
    """Find the driver's functions by name. An absent one is 0. Failures will raise `error`."""

class Buffer:
    """The address of an array's first element. It keeps the memory alive."""

    address: int
    array: Any  # the library's array for it, once there is one
    def view(self, offset: int, /) -> Buffer: ...
    def share(self) -> tuple[Any, int]:
        """The allocation or adopted array, and the offset into it. The queue will not reuse it."""

class Kernel:
    def __init__(
        self,
        module: object,
        function: int,
        threads: int,
        shared_bytes: int,
        kinds: bytes,
        aligned: bytes,
        relax: Callable[[bytes], Kernel],
        /,
    ) -> None:
        """See launch.h. `relax` must keep alive what it returns."""

class Loop:
    def __init__(
        self,
        instructions: bytes,
        lists: bytes,
        kinds: bytes,
        classes: tuple[type, ...],
        initial: tuple[Any, ...],
        staging_bytes: int,
        /,
    ) -> None:
        """See loop.c."""
    def __call__(self, *arguments: Any) -> tuple[Any, ...]: ...

class Replays:
    """The CUDA graphs of one program."""

    replayed: int  # launches that went out in graphs
    updated: int  # those among them that needed new arguments
    def __init__(self, overlap: bool, /) -> None:
        """With `overlap`, a kernel may start before the last has ended, and must wait for it."""

class Queue:
    def __init__(
        self,
        context: int,
        stream: int,
        allocate: Callable[[int], Any],
        memory_address: Callable[[Any], int],
        array_address: Callable[[Any], int],
        replays: Replays | None,
        /,
    ) -> None: ...
    def allocate(self, size: int, /) -> Buffer: ...
    def mailbox(self, size: int, /) -> Buffer:
        """Memory for a kernel's results, which must be the next thing that is downloaded."""
    def adopt(self, array: Any, /) -> Buffer: ...
    def launch(self, kernel: Kernel, blocks: int, /, *arguments: Any) -> None: ...
    def end_pass(self) -> None:
        """A loop's pass is over: a good place to end a batch."""
    def flush(self) -> None:
        """Put every launch on the stream, so that others may use it. Does not wait."""
    def download(self, buffer: Buffer, host: int, size: int, /) -> None: ...
    def upload(self, buffer: Buffer, host: int, size: int, /) -> None: ...
