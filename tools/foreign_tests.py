#!/usr/bin/env python3
"""Run CPython's and NumPy's own tests, plain and with the hook tracing every frame.

Lists the tests whose outcomes differ. Compiler faults are raised, not suppressed.
"""

from __future__ import annotations

import argparse
import faulthandler
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CPYTHON = """grammar generators exceptions with descr patma scope class super property decorators
    dictcomps listcomps setcomps genexps yield_from unpack unpack_ex keywordonlyarg fstring
    positional_only_arg named_expressions augassign binop richcmp contains iter raise bool slice
    exception_variations except_star enumerate range opcodes index isinstance funcattrs"""
NUMPY = """_core.tests.test_indexing _core.tests.test_shape_base _core.tests.test_function_base
    _core.tests.test_item_selection _core.tests.test_errstate _core.tests.test_indexerrors
    lib.tests.test_twodim_base lib.tests.test_stride_tricks lib.tests.test_shape_base
    lib.tests.test_arraysetops lib.tests.test_type_check lib.tests.test_index_tricks"""
MODULES = [f"test.test_{name}" for name in CPYTHON.split()] + [f"numpy.{m}" for m in NUMPY.split()]
SECONDS_PER_TEST = 60

Outcomes = dict[str, tuple[str, str]]


class Plugin:
    """Runs under pytest in the child. Writes as it goes, so that a crash loses one test only."""

    def __init__(self, journal: Path, backend: str | None) -> None:
        self.journal, self.backend = journal, backend
        self.stderr = os.dup(2)

    def note(self, test: str, outcome: str, detail: str = "") -> None:
        with self.journal.open("a") as file:
            print(json.dumps([test, outcome, detail]), file=file)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        done = read(self.journal)
        items[:] = [item for item in items if item.nodeid not in done]
        if self.backend is not None:
            from framefuse import config
            from framefuse._settings import settings_for
            from framefuse.runtime import hook

            config.suppress_errors = False
            hook.trace_libraries(True)
            settings = settings_for(self.backend)
            for item in items:
                item.runtest = functools.partial(hook.call_watched, settings, item.runtest, (), {})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.note(nodeid, "crashed or hung")
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=self.stderr)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            detail = f"{Path(crash.path).name}:{crash.lineno}: {crash.message}" if crash else ""
            self.note(report.nodeid, report.outcome, " ".join(detail.split())[:200])


def read(journal: Path) -> Outcomes:
    """Each test's last outcome, or its first failure."""
    outcomes: Outcomes = {}
    for test, outcome, detail in map(json.loads, journal.read_text().splitlines()):
        if outcomes.get(test, ("",))[0] != "failed":
            outcomes[test] = outcome, detail
    return outcomes


def child(module: str, journal: str, backend: str | None = None) -> None:
    import pytest

    options = ["-q", "--assert=plain", "--tb=line", "-p", "no:cacheprovider", "-c", os.devnull]
    pytest.main([*options, "--pyargs", module], [Plugin(Path(journal), backend)])


def outcomes(module: str, *backend: str) -> Outcomes:
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "journal")
        journal.touch()
        command = [sys.executable, os.path.abspath(__file__), "--child", module, journal, *backend]
        while True:
            before = len(read(journal))
            status = subprocess.run(command, cwd=folder, capture_output=True).returncode
            if status == 0 or len(read(journal)) == before:
                return read(journal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, help="such as test.test_with")
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(*args.child)
        return 0
    total = differing = 0
    for module in args.modules:
        if importlib.util.find_spec(module) is None:
            print(f"{module}: not installed")
            continue
        plain, traced = outcomes(module), outcomes(module, args.backend)
        traced = dict.fromkeys(plain, ("not run", "")) | traced
        differences = [test for test in plain if plain[test][0] != traced[test][0]]
        print(f"{module}: {len(differences)} of {len(plain)} differ", flush=True)
        for test in differences:
            print(f"    {test.partition('::')[2]}: {' '.join(traced[test])}", flush=True)
        total, differing = total + len(plain), differing + len(differences)
    print(f"{differing} of {total} outcomes differ")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
