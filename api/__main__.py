"""The command line: ``python -m framefuse``, or ``framefuse``."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from framefuse import __version__
from framefuse._cli import cache, doctor, explain, run

# Each is a module with add_arguments(parser) and main(arguments); its docstring is its help.
COMMANDS = {"run": run, "explain": explain, "doctor": doctor, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="framefuse", description="A compiler for array code.")
    parser.add_argument("--version", action="version", version=f"framefuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(error=command.error)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    return COMMANDS[arguments.command].main(arguments)


if __name__ == "__main__":
    sys.exit(main())
