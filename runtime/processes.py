"""Compilers run in child processes, which end with us however we end and leave nothing behind."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Sequence

from framefuse.runtime.config import config
from framefuse.runtime.errors import ToolchainError

# Runs a command beside a watchdog, which waits for the end of a pipe that only we hold open. No
# code of ours could clean up after SIGKILL, or in a child that hangs in native code.
_SUPERVISOR = """
cd "$TMPDIR" || exit
exec 3<&0
(read -r line <&3; rm -rf -- "$TMPDIR"; kill -KILL 0) >/dev/null 2>&1 &
"$@" </dev/null 3<&-
status=$?
{ kill -KILL $!; wait; } 2>/dev/null
exit $status
"""
_SIGNAL_STATUS = 128  # a shell reports death by a signal as this plus the signal's number

_children: set[Child] = set()
_folders: set[str] = set()
_exiting = False


class Child:
    """A command in a process group of its own, working in `folder` and writing to `output`."""

    def __init__(self, command: Sequence[str], folder: str, output: int, quiet: bool = False):
        _stop_if_exiting()
        self.folder, self.pid = folder, 0
        watched, self._lifeline = os.pipe()
        _children.add(self)  # first, so that `remove_folder` finds it wherever Ctrl-C strikes
        try:
            self.pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SUPERVISOR, "sh", *command],
                os.environ | {"TMPDIR": folder},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, watched, 0),
                    (os.POSIX_SPAWN_DUP2, output, 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
                    if quiet
                    else (os.POSIX_SPAWN_DUP2, output, 2),
                ],
                setpgroup=0,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGCHLD),
            )
        except BaseException:
            self.kill()
            raise
        finally:
            os.close(watched)

    def wait(self) -> str | None:
        """Once its output has ended: how it failed, in words, or None if it did not."""
        status = 0
        with contextlib.suppress(ChildProcessError):  # the application reaps children itself
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.disown()
        _stop_if_exiting()
        number = -status if status < 0 else status - _SIGNAL_STATUS
        if number in signal.valid_signals():
            return f"was ended by a signal ({signal.strsignal(number)})"
        return f"ended with status {status}" if status else None

    def kill(self) -> None:
        if self in _children and self.pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.killpg(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        self.disown()

    def disown(self) -> None:
        with contextlib.suppress(KeyError):
            _children.remove(self)
            os.close(self._lifeline)


def make_folder() -> str:
    _stop_if_exiting()
    folder = tempfile.mkdtemp(prefix="framefuse-")
    _folders.add(folder)
    return folder


def remove_folder(folder: str) -> None:
    """Also ends whatever still works in it."""
    for child in list(_children):
        if child.folder == folder:
            child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    _folders.discard(folder)


def out_of_time(what: str) -> ToolchainError:
    return ToolchainError(
        f"{what} did not finish in {config.compile_timeout:g} s",
        remedy="if it is only slow, raise FRAMEFUSE_COMPILE_TIMEOUT",
    )


def run_all(commands: Sequence[Sequence[str]], folder: str) -> tuple[str, str] | None:
    """Run the commands at once. For the first that fails, return how it ended and its output.

    Any that are left end when the folder is removed.
    """
    deadline = time.monotonic() + config.compile_timeout
    with contextlib.ExitStack() as cleanup:
        running = []
        for command in commands:
            reading, writing = os.pipe()
            cleanup.callback(os.close, reading)
            try:
                child = Child(command, folder, writing)
            finally:
                os.close(writing)
            running.append((command[0], child, reading))
        for name, child, reading in running:
            if (output := _read_until(deadline, reading)) is None:
                raise out_of_time(name)
            if failure := child.wait():
                return failure, output.decode(errors="replace")
    return None


def _read_until(deadline: float, pipe: int) -> bytes | None:
    chunks = []
    ready = select.poll()
    ready.register(pipe, select.POLLIN)
    while ready.poll(1000 * max(deadline - time.monotonic(), 0)) and time.monotonic() < deadline:
        chunks.append(os.read(pipe, 1 << 16))
        if not chunks[-1]:
            return b"".join(chunks)
    return None


def _stop_if_exiting() -> None:
    """Ends a background thread quietly, where it would report the compiler that we killed."""
    if _exiting and threading.current_thread().daemon:
        raise SystemExit


@atexit.register
def _clean_up() -> None:
    global _exiting
    _exiting = True
    for folder in list(_folders):
        remove_folder(folder)


def _leave_to_parent() -> None:
    for child in list(_children):
        child.disown()
    _folders.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
