"""Run an unchanged program, and compile its hot functions.

A program that never imports NumPy must hardly notice, so this loads next to nothing until then.
"""

from __future__ import annotations

import atexit
import os
import sys
from types import SimpleNamespace

from framefuse._cli import program

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    from collections.abc import Sequence
    from typing import Any

    from framefuse._cli.lookout import Lookout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--summary] [-m] program [arguments]"
    parser.add_argument("--summary", action="store_true", help="list the hot functions at the end")
    program.add_arguments(parser)


def plain_arguments(words: Sequence[str]) -> Any:
    """What argparse, which takes as long to load as Python to start, would make of a valid line."""
    start = next((k for k, word in enumerate(words) if word not in ("--summary", "-m")), len(words))
    is_module, rest = "-m" in words[:start], list(words[start:])
    if not rest or rest[0].startswith("-") or not (is_module or os.path.exists(rest[0])):
        return None
    return SimpleNamespace(summary="--summary" in words[:start], is_module=is_module, program=rest)


def main(arguments: argparse.Namespace) -> int:
    program.check(arguments)
    tripwire = _Tripwire(arguments.summary)
    sys.meta_path.insert(0, tripwire)
    atexit.register(tripwire.finish)  # the program's threads may outlive its end
    program.execute(arguments)
    return 0


class _Tripwire:
    """A finder of no modules, which posts the lookout once NumPy is being imported."""

    def __init__(self, summarise: bool) -> None:
        self._summarising_pid = os.getpid() if summarise else None
        self._lookout: Lookout | None = None
        self._is_armed = True
        self.find_spec()

    def find_spec(self, *_: object) -> None:
        if self._is_armed and "numpy" in sys.modules:
            self._is_armed = False
            from framefuse._cli.lookout import Lookout

            self._lookout = Lookout()

    def finish(self) -> None:
        self._is_armed = False
        hot = self._lookout and self._lookout.finish()
        if os.getpid() == self._summarising_pid:
            nothing = "framefuse: the program did no array work that lasted"
            print(hot.summary() if hot else nothing, file=sys.stderr)
