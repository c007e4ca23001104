"""Run a program, and report what was compiled, what was not, and why."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TextIO

from framefuse._cli import program
from framefuse._explain.page import page as as_page
from framefuse._explain.record import Record
from framefuse._explain.text import summary
from framefuse._settings import settings_for
from framefuse.runtime import hook

_USAGE = "%(prog)s [-m] program [arguments] [--all] [--html FILE] [-- arguments]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    _add_options(parser)
    program.add_arguments(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    parser.add_argument(
        "--all", action="store_true", help="compile all of the program's functions, marked or not"
    )


def main(arguments: argparse.Namespace) -> int:
    program.check(arguments)
    _take_trailing_options(arguments)
    page = arguments.html and _checked_page(arguments)
    record, stdout, pid = Record(), sys.stdout, os.getpid()
    try:
        with record.gathering(all_threads=True):
            if arguments.all:
                hook.call_watched(settings_for(), program.execute, (arguments,), {})
            else:
                program.execute(arguments)
    finally:  # also when the program exits or fails
        if os.getpid() == pid:  # and not in each child that it forked
            _deliver(record, page, stdout)
            if not (arguments.all or record.graphs or record.breaks or record.left_plain):
                print("Use @framefuse.compile in the program, or add --all.", file=sys.stderr)
    return 0


def _take_trailing_options(arguments: argparse.Namespace) -> None:
    """Ours may follow the program's name, up to a ``--``."""
    words = arguments.program
    end = words.index("--") if "--" in words else len(words)
    trailing = argparse.ArgumentParser(
        "framefuse explain", _USAGE, add_help=False, allow_abbrev=False
    )
    _add_options(trailing)
    arguments.program = trailing.parse_known_args(words[:end], arguments)[1] + words[end + 1 :]


def _checked_page(arguments: argparse.Namespace) -> Path:
    page, given = arguments.html.resolve(), str(arguments.html)  # the program may change folder
    if page.suffix == ".py":
        arguments.error(f"--html names the page to write, and would overwrite {given!r}")
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        arguments.error(f"cannot write to {given!r}")
    return page


def _deliver(record: Record, page: Path | None, stdout: TextIO) -> None:
    if page is None:
        print(summary(record), file=stdout)
    else:
        page.write_text(as_page(record), encoding="utf-8", errors="backslashreplace")
        print(f"The report is in {page}", file=sys.stderr)
