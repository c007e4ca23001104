"""The command line: ``python -m framefuse``, or ``framefuse``."""

from __future__ import annotations

import sys

from framefuse import __version__
from framefuse._cli import run

# Each is a module in `_cli` with add_arguments(parser) and main(arguments). Only one is imported.
COMMANDS = {
    "run": "Run an unchanged program, and compile its hot functions.",
    "explain": "Run a program, and report what was compiled, what was not, and why.",
    "doctor": "Check this installation, and run a kernel on each backend.",
    "cache": "Show or clear the disk cache.",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"] and (arguments := run.plain_arguments(argv[1:])):
        return run.main(arguments)

    import argparse
    import importlib

    parser = argparse.ArgumentParser(
        prog="framefuse", description="A compiler for array code.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"framefuse {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"framefuse._cli.{name}")
            command.set_defaults(main=module.main, error=command.error)
            module.add_arguments(command)
    if not argv:
        parser.print_help(sys.stderr)
        return 2
    arguments = parser.parse_args(argv)
    return arguments.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
