#!/usr/bin/env python3
"""Run mypy on the source, or on the files and folders given. Other arguments go to mypy.

Five folders install as one package, which neither mypy nor an editor can follow. So this first
makes `.links/framefuse`, a tree of links in the installed shape; point an editor at `.links`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINKS = ROOT / ".links"
PACKAGE = LINKS / "framefuse"
SUBPACKAGES = ("backends", "graph", "runtime", "tracer")


def make_links() -> None:
    PACKAGE.mkdir(parents=True, exist_ok=True)
    for link in PACKAGE.iterdir():
        if not link.exists():
            link.unlink()
    for target in [*(ROOT / "api").iterdir(), *(ROOT / name for name in SUBPACKAGES)]:
        link = PACKAGE / target.name
        if target.name != "__pycache__" and not link.is_symlink():
            link.symlink_to(os.path.relpath(target, PACKAGE))


def linked(path: str) -> str:
    """Where a path of the checkout is, seen from `.links`."""
    parts = Path(path).resolve().relative_to(ROOT).parts
    return str(Path("framefuse", *(parts[1:] if parts[0] == "api" else parts)))


def unlinked(line: str) -> str:
    """A line of mypy's output, with the checkout's own path."""
    line = re.sub(rf"^framefuse/(?={'/|'.join(SUBPACKAGES)}/)", "", line)
    return re.sub("^framefuse/", "api/", line)


def main() -> int:
    make_links()
    paths = [linked(argument) for argument in sys.argv[1:] if os.path.exists(argument)]
    options = [argument for argument in sys.argv[1:] if not os.path.exists(argument)]
    command = [sys.executable, "-m", "mypy", f"--config-file={ROOT / 'pyproject.toml'}"]
    command += [f"--cache-dir={ROOT / '.mypy_cache'}", *options]
    command += ["--follow-imports=silent", *paths] if paths else ["framefuse"]
    mypy = subprocess.run(command, cwd=LINKS, stdout=subprocess.PIPE, text=True)
    print(*map(unlinked, mypy.stdout.splitlines()), sep="\n")
    return mypy.returncode


if __name__ == "__main__":
    sys.exit(main())
