import tempfile

import pytest

import framefuse
from framefuse.runtime import _dispatch


@pytest.fixture(autouse=True)
def nothing_is_left_changed(clean_compiler):
    settings = repr(framefuse.config)
    yield
    assert not _dispatch.hook_is_installed()
    assert repr(framefuse.config) == settings


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache, for this process and its children, at an awkward path."""
    folder = tmp_path / "a 'cache' $(folder) é"
    monkeypatch.setenv("FRAMEFUSE_CACHE_DIR", str(folder))
    with framefuse.config.patch(cache_dir=folder):
        yield folder


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """An empty folder for temporary files, for this process and its children."""
    folder = tmp_path / 'temporary "files" *'
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder
