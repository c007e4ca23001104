"""Show or clear the disk cache."""

from __future__ import annotations

import argparse
import sys

from framefuse.runtime import diskcache
from framefuse.runtime.config import config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.action == "clear":
            contents = _contents()
            diskcache.clear()
            print(f"removed {contents} from {diskcache.folder()}")
        else:
            print(describe())
    except OSError as error:
        print(f"framefuse cache: {error}", file=sys.stderr)
        return 1
    return 0


def describe() -> str:
    state = f"of at most {config.cache_megabytes} MB" if config.disk_cache else "(turned off)"
    return f"{diskcache.folder()}: {_contents()} {state}"


def _contents() -> str:
    count, size = diskcache.usage()
    return f"{count} {'entry' if count == 1 else 'entries'}, {size / 2**20:.1f} MB"
