"""Run external compilers: in parallel, within a time limit, leaving nothing behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence

from framefuse.runtime.config import config
from framefuse.runtime.errors import ToolchainError


def run_all(commands: Sequence[Sequence[str]], folder: str) -> None:
    """Run the commands at once in `folder`, or raise `ToolchainError` for the first that fails."""
    deadline = time.monotonic() + config.compile_timeout
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            stack.enter_context(process)
            stack.callback(_kill, process)
            running.append((command[0], process))
        for name, process in running:
            try:
                output = process.communicate(timeout=deadline - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                raise ToolchainError(f"{name} did not finish in time.") from None
            if process.returncode:
                text = output.decode(errors="replace")
                raise ToolchainError(f"{name} failed: {text[:2000]}", text)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
