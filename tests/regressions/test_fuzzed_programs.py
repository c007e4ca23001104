"""Programs on which the fuzzer once found a fault, shrunk. They are in the fuzzer's own form."""

from pathlib import Path

import pytest
from fuzz.oracle import Setup, judge

import framefuse

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_program_agrees(path):
    verdict = judge(path.read_text(encoding="utf-8"), Setup("c", checks=("warnings", "layout")))
    assert verdict.kind == "ok", verdict.detail
    assert framefuse.stats().compile_seconds > 0
