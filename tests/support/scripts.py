"""Run Python in a fresh process, and see what it leaves behind."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def start_python(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    with process:
        try:
            output = process.communicate(timeout=100)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def run_python(*arguments, **variables):
    return finish(start_python(*arguments, **variables))


def fake_compiler(folder, commands):
    """A shell script to give as CC."""
    path = Path(folder, "fake cc")
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o700)
    return path


def processes_in(folder):
    """The processes whose working directory is beneath `folder`, as a compiler's is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(str(folder)):
                found.append(int(link.parent.name))
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
