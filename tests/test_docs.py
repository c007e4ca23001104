"""The manual's examples run as shown, its tables are complete, and the quick start works."""

import doctest
import re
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


def test_every_file_that_the_manual_names_exists():
    folders = ("api", "backends", "examples", "graph", "runtime", "tests", "tools", "tracer")
    paths = [f"/{path.relative_to(ROOT)}" for name in folders for path in (ROOT / name).rglob("*")]
    named = {
        name
        for page in ROOT.glob("docs/**/*.rst")
        for name in re.findall(r"``([\w/]+\.(?:py|c|h|txt))``", page.read_text("utf-8"))
    }
    assert named
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]
