"""Run a program, and report what was compiled, what was not, and why."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from framefuse._cli import program
from framefuse._settings import settings_for
from framefuse.runtime import hook


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m] program [arguments] [--all] [--html FILE]"
    _add_options(parser)
    program.add_arguments(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    parser.add_argument(
        "--all", action="store_true", help="compile all of the program's functions, marked or not"
    )


def main(arguments: argparse.Namespace) -> int:
    from framefuse._explain.report import Explanation

    trailing = argparse.ArgumentParser("framefuse explain", add_help=False, allow_abbrev=False)
    _add_options(trailing)
    _, arguments.program = trailing.parse_known_args(arguments.program, arguments)
    page = arguments.html and arguments.html.resolve()  # the program may change folder
    if page and (page.is_dir() or not page.parent.is_dir()):
        arguments.error(f"cannot write to {str(arguments.html)!r}")

    report = Explanation()
    try:
        with report.gathering(all_threads=True):
            if arguments.all:
                hook.call_watched(settings_for(), program.execute, (arguments,), {})
            else:
                program.execute(arguments)
    finally:  # also when the program exits or fails, but not when it could not be started
        if page and (report.graphs or report.breaks):
            page.write_text(report.html(), encoding="utf-8", errors="backslashreplace")
            print(f"The report is in {page}", file=sys.stderr)
        elif report.graphs or report.breaks:
            print(report, file=sys.stderr)
    if not report.graphs and not report.breaks:
        hint = "" if arguments.all else " Use @framefuse.compile in the program, or add --all."
        print(f"Nothing was compiled.{hint}", file=sys.stderr)
    return 0
