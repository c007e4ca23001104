"""Every test starts with nothing compiled, compiler faults raised, and a private disk cache."""

import pytest

import framefuse

pytest.register_assert_rewrite("checks")


@pytest.fixture(scope="session")
def session_cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("framefuse-cache")


@pytest.fixture(autouse=True)
def clean_compiler(session_cache_dir, monkeypatch):
    monkeypatch.setenv("FRAMEFUSE_CACHE_DIR", str(session_cache_dir))  # for child processes
    framefuse.reset()
    with framefuse.config.patch(suppress_errors=False, cache_dir=session_cache_dir):
        yield
