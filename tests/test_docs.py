"""The manual's examples run as shown, its tables are complete, and the quick start works."""

import doctest
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import framefuse
from framefuse.runtime.logs import TOPICS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/**/*.rst")) if ">>>" in page.read_text("utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_in_the_manual(page):
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed


def test_the_reference_names_everything_public():
    page = (ROOT / "docs/api.rst").read_text("utf-8")
    settings = [name for name in vars(framefuse.config) if not name.startswith("_")]
    rows = [*settings, *TOPICS, *attrs.asdict(framefuse.stats())]
    assert not [name for name in rows if f"\n``{name}``" not in page]
    documented = {"__version__", "config"}
    assert not [name for name in {*framefuse.__all__} - documented if f":: {name}\n" not in page]


def test_quick_start(monkeypatch):
    monkeypatch.setenv("FRAMEFUSE_SUPPRESS_ERRORS", "0")
    output = subprocess.check_output([sys.executable, ROOT / "examples/quickstart.py"], text=True)
    assert output.count("results agree") == 2
