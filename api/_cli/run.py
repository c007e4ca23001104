"""Run an unchanged program, and compile its hot functions."""

from __future__ import annotations

import argparse
import sys

from framefuse._cli import program
from framefuse._hot import HotFunctions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--summary", action="store_true", help="report to stderr at the end")
    program.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    hot = HotFunctions()
    try:
        with hot:
            program.execute(arguments)
    finally:
        if arguments.summary:
            print(hot.summary(), file=sys.stderr)
    return 0
